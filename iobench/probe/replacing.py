"""Putting a handler in the place of a function, for the calls from one line."""

from __future__ import annotations

import gc
import itertools
import os
import sys
from types import CodeType, FunctionType
from typing import Any, Callable, Mapping

from .places import outwards

Handler = Callable[[Callable[..., Any], tuple, dict], Any]  # type: ignore[type-arg]
_WRAPPERS = 3
_TRAMPOLINE = """
def outer({free}):
    def call(*arguments, _iobench_call, **options):
        return _iobench_call(arguments, options) if 1 else ({free})
    return call
"""


def function_with(code: CodeType) -> Any:
    return next((found for found in gc.get_referrers(code) if type(found) is FunctionType), None)


def find(call: Mapping[str, Any]) -> Any:
    """Look among what the script has imported itself. A name from a file never imports or runs anything."""
    owner: Any = sys.modules.get(call["module"])
    if "<locals>" in call["name"]:
        functions = (found for found in gc.get_objects() if type(found) is FunctionType)
        wanted = call["module"], call["name"]
        return next((f for f in functions if (f.__module__, f.__qualname__) == wanted), None)
    for name in call["name"].split("."):
        owner = getattr(owner, "__dict__", {}).get(name)
    owner = owner.__func__ if isinstance(owner, (staticmethod, classmethod)) else owner
    while type(owner) is FunctionType and hasattr(owner, "__wrapped__"):
        owner = owner.__wrapped__
    return owner if callable(owner) else None


def _is_from(call: Mapping[str, Any], depth: int) -> bool:
    return any(
        frame.f_lineno == call["line"] and os.path.abspath(frame.f_code.co_filename) == call["file"]
        for frame in itertools.islice(outwards(sys._getframe(depth + 1)), _WRAPPERS)
    )


def replace(function: Any, call: Mapping[str, Any], handler: Handler) -> Callable[[], None]:
    """Return what undoes this. A Python function gets other code, which reaches every reference to it."""
    if type(function) is not FunctionType:
        return _replace_in_module(function, call, handler)
    code, keywords = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__, original.__qualname__ = keywords, function.__qualname__

    def route(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if _is_from(call, 2):
            return handler(original, arguments, options)
        return original(*arguments, **options)

    names: dict[str, Any] = {}
    free = "".join(f"free{number}," for number in range(len(code.co_freevars)))
    exec(compile(_TRAMPOLINE.format(free=free), __file__, "exec"), names)
    function.__kwdefaults__ = {**(keywords or {}), "_iobench_call": route}
    function.__code__ = names["outer"](*code.co_freevars).__code__

    def undo() -> None:
        function.__code__, function.__kwdefaults__ = code, keywords

    return undo


def _replace_in_module(function: Any, call: Mapping[str, Any], handler: Handler) -> Callable[[], None]:
    def route(*arguments: Any, **options: Any) -> Any:
        return handler(function, arguments, options) if _is_from(call, 1) else function(*arguments, **options)

    module = sys.modules[call["module"]]
    setattr(module, call["name"], route)
    return lambda: setattr(module, call["name"], function)


def drafted(image: Any, side: int) -> Any:
    image.draft(None, (side, side))
    return image


def call_in(setup: Mapping[str, Any]) -> Any:
    """A setup never has both, as a cache would not tell drafts from whole pictures."""
    return setup["cached"] or setup["draft"]


class ServedCall:
    """The one call of a process that is served from disk, or whose pictures are decoded as drafts."""

    def __init__(self) -> None:
        self.call: Mapping[str, Any] | None = None
        self.awaited: tuple[Mapping[str, Any], str] | None = None
        """Its function may be imported only by the first sample, as librosa's are."""
        self._undo: Callable[[], None] | None = None

    def serve(self, call: Mapping[str, Any] | None, folder: str) -> None:
        self.awaited = (call, folder) if call and call["module"] not in sys.modules else None
        if call == self.call:
            return
        if self._undo:
            self._undo()
        self.call = self._undo = None
        if call and (function := find(call)):
            from .caching import cached, is_plain

            def from_disk(original: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
                is_cacheable = is_plain((arguments, options))
                return (cached(original, folder) if is_cacheable else original)(*arguments, **options)

            def as_draft(original: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
                return drafted(original(*arguments, **options), call["side"])

            self.call, self._undo = call, replace(function, call, as_draft if "side" in call else from_disk)


served_call = ServedCall()
