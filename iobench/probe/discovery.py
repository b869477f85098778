"""Finding the calls that give the training thread its batches, by following a few steps.

Such a call returns arrays, gets none that are new in this step, and runs no model.
"""

from __future__ import annotations

import os
import sys
import weakref
from dataclasses import dataclass, field
from inspect import CO_GENERATOR, CO_VARARGS, CO_VARKEYWORDS
from types import CodeType, FrameType
from typing import Any, Iterator

from .feeds import comparable
from .places import is_probe, module_of, outwards, package_of, qualified_name, waiting_codes
from .replacing import function_with
from .settings import Settings

_MODEL_MODULES = ("torch.nn.modules.module", "torch.optim", "torch.autograd", "keras.src.layers")
_MODEL_FUNCTIONS = ("_call_impl", "backward", "step", "__call__")
_NEVER_FEEDS = ("torch", "numpy", "copy", "contextlib", "logging", "importlib")
RESEEDING = ("set_rng_state", "manual_seed", "seed", "set_state", "setstate")
_DEEPEST, _MOST_PARTS = 16, 32


def arrays_in(value: Any, depth: int = 3) -> Iterator[Any]:
    if hasattr(type(value), "shape") and hasattr(type(value), "dtype"):
        yield value
    elif depth and type(value) not in (str, int, float, bool, bytes):
        parts = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", ())
        if isinstance(parts, dict):
            parts = list(parts.values())
        if isinstance(parts, (list, tuple)):
            for part in parts[:_MOST_PARTS]:
                yield from arrays_in(part, depth - 1)


def _rows(array: Any) -> int | None:
    try:
        return int(array.shape[0]) if len(array.shape) else None
    except (TypeError, RuntimeError):
        return None


def _parameters(code: CodeType) -> tuple[str, ...]:
    """A generator is entered again for each batch, and gets no arguments then."""
    if code.co_flags & CO_GENERATOR:
        return ()
    starred = [flag for flag in (CO_VARARGS, CO_VARKEYWORDS) if code.co_flags & flag]
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + len(starred)]


def address_of(array: Any) -> int:
    try:
        return int(array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data)
    except (AttributeError, RuntimeError):
        return id(array)


@dataclass
class _Call:
    frame: FrameType
    line: int
    """Of its caller."""
    arguments: list[Any]
    has_new_arrays: bool
    runs_model: bool = False
    reseeds: bool = False
    uses_loader: bool = False
    inner: list[tuple[_Call, list[Any]]] = field(default_factory=list)


@dataclass
class Source:
    code: CodeType
    facts: dict[str, Any]
    steps: set[int] = field(default_factory=set)
    last: tuple[Any, ...] = ()


class Discovery:
    """A profile function."""

    def __init__(self) -> None:
        self.step = 0
        self.sources: dict[tuple[Any, ...], Source] = {}
        self._calls: list[_Call] = []
        self._loading: FrameType | None = None
        self._seen: dict[int, tuple[Any, int]] = {}

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        if self._loading is not None:  # what a DataLoader calls is no feed of its own
            if event == "return" and frame is self._loading:
                self._loading = None
            return
        try:
            if event == "call":
                self._enter(frame)
            elif event == "return":
                self._leave(frame, value)
            elif event == "c_call" and getattr(value, "__name__", "") in RESEEDING and self._calls:
                self._calls[-1].reseeds = True
        except Exception:  # an odd object is no reason to disturb the script
            pass

    def _is_new(self, array: Any) -> bool:
        reference, step = self._seen.get(id(array), (None, self.step))
        if reference is None or reference() is not array:
            self._seen[id(array)] = weakref.ref(array), self.step
            return True
        return step == self.step

    def _enter(self, frame: FrameType) -> None:
        calls, code, module = self._calls, frame.f_code, module_of(frame)
        if calls and code.co_name in RESEEDING:
            calls[-1].reseeds = True
        if is_probe(frame):
            if code in waiting_codes:
                self._loading = frame
                for call in calls:
                    call.uses_loader = True
            return
        is_model = module.startswith(_MODEL_MODULES) and code.co_name in _MODEL_FUNCTIONS
        if len(calls) > _DEEPEST or (package_of(module) in _NEVER_FEEDS and not is_model):
            return
        if calls and calls[-1].runs_model and module_of(calls[-1].frame).startswith(_MODEL_MODULES):
            return
        names = _parameters(code)
        arguments = [frame.f_locals.get(name) for name in names]
        # The arrays that `self` holds are its state, and not a batch that it was given.
        arrays = list(arrays_in([value for name, value in zip(names, arguments) if name != "self"]))
        line = frame.f_back.f_lineno if frame.f_back else 0
        new_arrays = [array for array in arrays if self._is_new(array)]
        calls.append(_Call(frame, line, arguments, bool(new_arrays)))
        if is_model:
            for call in calls:
                call.runs_model = True

    def _leave(self, frame: FrameType, value: Any) -> None:
        if not self._calls or self._calls[-1].frame is not frame:
            return
        call = self._calls.pop()
        found = call.inner
        if not (call.runs_model or call.has_new_arrays):
            arrays = [a for a in arrays_in(value) if _rows(a) and not getattr(a, "requires_grad", False)]
            found = [(call, arrays)] if arrays else found
        if self._calls:
            self._calls[-1].reseeds |= call.reseeds
        if self._calls and not self._calls[-1].runs_model:
            self._calls[-1].inner += found
        else:
            for source, arrays in found:
                self._record(source, arrays)

    def _record(self, call: _Call, arrays: list[Any]) -> None:
        frame, caller = call.frame, call.frame.f_back
        code = frame.f_code
        # A generator's frame has no caller once it has yielded.
        caller = caller or next((f for f in outwards(sys._getframe()) if not is_probe(f)), frame)
        file = os.path.abspath(caller.f_code.co_filename)
        if (key := (code, file, call.line)) not in self.sources:
            taken = {
                "file": file,
                "line": call.line,
                "module": module_of(frame),
                "name": qualified_name(frame),
            }
            facts = {
                "taken": taken,
                "code": [os.path.abspath(code.co_filename), code.co_firstlineno],
                "is_generator": bool(code.co_flags & CO_GENERATOR),
                "uses_loader": False,
                "unsafe_ahead": "",
            }
            self.sources[key] = Source(code, facts)
        source = self.sources[key]
        source.steps.add(self.step)
        source.facts["uses_loader"] |= call.uses_loader
        self._compare_with_last(source, call, arrays)

    def _compare_with_last(self, source: Source, call: _Call, arrays: list[Any]) -> None:
        """Note why the next call could not be made during the step. The last arrays are kept for that."""
        code = call.frame.f_code
        inputs = comparable(call.arguments)
        changed = source.last[1].changed() if source.last else ""
        if call.reseeds:
            source.facts["unsafe_ahead"] = "it sets a random state that the step draws from too"
        elif source.last and inputs != source.last[0]:
            source.facts["unsafe_ahead"] = "its arguments change from step to step"
        elif changed:
            source.facts["unsafe_ahead"] = (
                f"{changed} changes from step to step, and the loop may use or reset it"
            )
        elif source.last and {*map(address_of, arrays)} & {*map(address_of, source.last[2])}:
            source.facts["unsafe_ahead"] = "it fills the same memory again for each batch"
        settings = source.last[1] if source.last else Settings(function_with(code), *call.arguments)
        source.last = inputs, settings, arrays

    def found(self) -> list[Source]:
        return [source for source in self.sources.values() if len(source.steps) > 1]
