"""Finding the outermost costly call of a dataset whose result could be kept on disk."""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections import Counter, defaultdict
from types import FrameType
from typing import Any, Callable

from .caching import digest_of, is_plain, is_storable, size_of
from .discovery import RESEEDING
from .files import is_data, watch
from .places import is_own, is_probe, module_of, outwards, package_of, qualified_name
from .randomness import random_states, seed_all
from .replacing import find, replace, served_call

_LEAST_SHARE, _MOST_CANDIDATES = 0.2, 6
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "fetch")


class Calls:
    """A profile function that times each call from the dataset's own code, and sees paths among arguments."""

    def __init__(self, package: str) -> None:
        self.seconds: dict[tuple[Any, ...], float] = defaultdict(float)
        self.paths: Counter[str] = Counter()
        self.of_sample: set[str] = set()
        self.reseeds, self._package = False, package
        self._open: list[tuple[Any, tuple[Any, ...], float]] = []

    def _is_datasets(self, frame: FrameType) -> bool:
        return is_own(frame.f_code.co_filename) or package_of(module_of(frame)) == self._package

    def see(self, value: Any) -> None:
        is_path = isinstance(value, (str, os.PathLike)) and len(str(value)) < 1024 and "\0" not in str(value)
        if is_path and os.path.isfile(value) and is_data(path := os.path.abspath(value)):
            self.of_sample.add(path)

    def next_sample(self) -> None:
        self.paths.update(self.of_sample)
        self.of_sample.clear()

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "call" and not is_probe(frame):
            self._enter(frame)
        elif event == "c_call" and self._is_datasets(frame):
            self.reseeds |= value.__name__ in RESEEDING
            modules = (found for found in frame.f_globals.values() if type(found) is type(sys))
            if home := next((m for m in modules if vars(m).get(value.__name__) is value), None):
                self._start(value, frame, home.__name__, value.__name__)
        elif self._open and self._open[-1][0] is (frame if event == "return" else value):
            _, key, started_s = self._open.pop()
            self.seconds[key] += time.perf_counter() - started_s

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        self.reseeds |= code.co_name in RESEEDING
        callers = itertools.islice(outwards(frame.f_back), 2)
        caller = next(filter(self._is_datasets, callers), None)
        if code.co_name == "__getitem__" and not any(
            key[3].endswith("__getitem__") for _, key, _ in self._open
        ):
            self.next_sample()
        if caller is not None or self._is_datasets(frame):
            for name in code.co_varnames[: code.co_argcount]:
                self.see(frame.f_locals.get(name))
            self._start(frame, caller or frame, module_of(frame), qualified_name(frame))

    def _start(self, token: Any, caller: FrameType, module: str, name: str) -> None:
        key = os.path.abspath(caller.f_code.co_filename), caller.f_lineno, module, name
        self._open.append((token, key, time.perf_counter()))


class _Repeats:
    """A handler that makes each call twice, to see whether its result could be kept."""

    def __init__(self) -> None:
        self.calls, self.size_bytes, self.is_fit = 0, 0, True
        self.arguments: set[str] = set()

    def __call__(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        self.is_fit = self.is_fit and is_plain((arguments, options))
        if not self.is_fit:
            return function(*arguments, **options)
        opened: list[str] = []
        before, watch.listener = random_states(function), opened.append
        result = function(*arguments, **options)
        named = {
            os.path.abspath(v) for v in (*arguments, *options.values()) if isinstance(v, (str, os.PathLike))
        }
        watch.listener = None
        # The cache notices a change only in the files that are named by the arguments.
        reads_named_files = named.issuperset(opened) and bool(opened or any(map(os.path.isfile, named)))
        self.is_fit = (
            reads_named_files
            and is_storable(result)
            and size_of(result) > 0
            and before == random_states(function)
            and digest_of(result) == digest_of(function(*arguments, **options))
        )
        self.calls, self.size_bytes = self.calls + 1, self.size_bytes + size_of(result)
        self.arguments.add(digest_of((arguments, options)))
        return result


def _seeded_digest(load: Callable[[], Any]) -> str:
    seed_all()
    return digest_of(load())


def _serves_the_same(call: dict[str, Any], load: Callable[[], Any], folder: str) -> bool:
    """Where seeds do not fix the samples, it is enough that they still load."""
    plain = {_seeded_digest(load) for _ in range(2)}
    served_call.serve(call, folder)
    try:
        served = {_seeded_digest(load) for _ in range(3)}
    except Exception:
        return False
    finally:
        served_call.serve(None, folder)
    return len(plain) > 1 or served == plain


def cacheable(calls: Calls, total_s: float, load: Callable[[], Any], folder: str) -> dict[str, Any]:
    """Return the call that passes, with the bytes that one `load` keeps."""
    costly = [key for key, seconds in calls.seconds.items() if seconds > _LEAST_SHARE * total_s]
    costly.sort(key=calls.seconds.__getitem__, reverse=True)
    for key in [key for key in costly if key[3].rpartition(".")[2] not in _ENTRIES][:_MOST_CANDIDATES]:
        call = dict(zip(("file", "line", "module", "name"), key))
        if (function := find(call)) is None:
            continue
        undo = replace(function, call, (repeats := _Repeats()))
        load()
        first = set(repeats.arguments)
        load()
        undo()
        is_fit = repeats.calls and repeats.is_fit and repeats.arguments == first
        if is_fit and _serves_the_same(call, load, folder):
            return {"cacheable": call, "cached_bytes": repeats.size_bytes / 2}
    return {}
