"""Telling the user's own code from libraries, and describing stacks in few bytes."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from types import CodeType, FrameType
from typing import Any, Callable, Iterator, Sequence, TypeVar

from ..stalls import Clock
from .channel import emit

PROBE, DRAINING = "probe", "probe.draining"
"""In place of a module: the probe's own code, and its wait for a device."""
_HERE = os.path.dirname(os.path.abspath(__file__))
_NOT_OWN = tuple(
    os.path.join(folder, "")
    for folder in (os.path.dirname(os.__file__), os.path.dirname(_HERE), os.path.dirname(sys.executable))
)
_PLUMBING = ("runpy", "torch", "iobench", "functools", "threading", "contextlib", "_iobench")
_CALLING = ("__call__", "forward", "__getitem__", "__iter__", "__next__")
_MOST_MEMBERS = 64
QUEUE_PACKAGES = ("queue", "multiprocessing", "concurrent")
"""A call into these may wait for a batch from another thread or process."""
Function = TypeVar("Function", bound=Callable[..., Any])
waiting_codes: set[CodeType] = set()


def waits_for_feed(function: Function) -> Function:
    """Mark a function of the probe in which the training thread waits for a feed."""
    waiting_codes.add(function.__code__)
    return function


@functools.lru_cache(maxsize=None)
def is_own(file: str) -> bool:
    """A console script such as nnUNetv2_train only calls its package."""
    if file.startswith("<"):
        return file.startswith(("<string>", "<ipython", "<stdin"))
    return not file.startswith(_NOT_OWN) and "-packages" + os.sep not in file


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_probe(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_HERE)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_site(frame: FrameType | None = None) -> dict[str, Any]:
    """Return the user's innermost line, or else their trainer's, and the package between it and torch."""
    frames = (f for f in outwards(frame or sys._getframe()) if not is_probe(f))  # its driver is `__main__`
    callers = [f for f in frames if package_of(module_of(f)) not in _PLUMBING]
    if not callers:
        return {"file": "", "line": 0, "trainer": ""}
    site = next((f for f in callers if is_own(f.f_code.co_filename)), callers[0])
    trainer = "" if is_own(callers[0].f_code.co_filename) else package_of(module_of(callers[0]))
    return {"file": os.path.abspath(site.f_code.co_filename), "line": site.f_lineno, "trainer": trainer}


def qualified_name(frame: FrameType) -> str:
    code = frame.f_code
    if hasattr(code, "co_qualname"):
        return code.co_qualname
    is_method = code.co_argcount and code.co_varnames[0] == "self"
    owners = type(frame.f_locals.get("self")).__mro__ if is_method else ()
    owner = next((kind for kind in owners if code.co_name in vars(kind)), None)
    return f"{owner.__name__}.{code.co_name}" if owner else code.co_name


def _end_of(code: CodeType, instruction: int) -> list[int | None]:
    """Where the expression that is being evaluated ends, which tells apart the calls on one line."""
    if not hasattr(code, "co_positions"):
        return [None, None]
    position = next(itertools.islice(code.co_positions(), max(0, instruction) // 2, None))
    return [position[1], position[3]]


def _name(member: Any) -> str:
    """A wrapper that applies one transform at random goes by that one's name."""
    inner = getattr(member, "__dict__", {}).get("transform")
    member = inner if callable(inner) else member
    return member.__name__ if hasattr(type(member), "__code__") else type(member).__name__


def _lists_of_transforms(owner: Any) -> list[Any]:
    attributes = getattr(owner, "__dict__", {})
    is_sequential = type(owner).__name__ == "Sequential" and "_modules" in attributes
    lists = [list(attributes["_modules"].values())] if is_sequential else list(attributes.values())
    short = (found for found in lists if type(found) in (list, tuple) and 0 < len(found) <= _MOST_MEMBERS)
    return [members for members in short if all(map(callable, members))]


def transform_member(frames: list[FrameType]) -> str:
    """Return the innermost member of a list of transforms, such as a `Compose`."""
    names: dict[int, str] = {}
    found = ""
    for frame in frames:
        code = frame.f_code
        owner = frame.f_locals.get("self") if code.co_name in _CALLING else None
        found = names.get(id(owner)) or names.get(id(code)) or found
        if owner is None:
            continue
        for members in _lists_of_transforms(owner):
            plain = list(map(_name, members))
            for number, (member, name) in enumerate(zip(members, plain), 1):
                key = id(member.__code__ if hasattr(type(member), "__code__") else member)
                names[key] = f"{name} #{number}" if plain.count(name) > 1 else name
    return found


class Stacks:
    """Gives each place and each stack a number, and tells iobench of it once."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, int], int] = {}
        self._stacks: dict[tuple[Any, ...], int] = {}
        self._codes: list[CodeType] = []  # kept, so that no other gets the same id
        self._numbers = itertools.count()

    def _place(self, frame: FrameType, instruction: int) -> int:
        code = frame.f_code
        number = next(self._numbers)
        self._codes.append(code)
        module = PROBE if is_probe(frame) else module_of(frame)
        if code is Clock.drain.__code__:
            module = DRAINING
        file, is_users = code.co_filename, is_own(code.co_filename)
        file = os.path.abspath(file) if is_users and not file.startswith("<") else file
        lines = code.co_firstlineno, _line_of(code, instruction), *_end_of(code, instruction)
        emit("place", number, file, module, qualified_name(frame), is_users, *lines)
        self._places[id(code), instruction] = number  # only now may another thread refer to it
        return number

    def number(self, frames: list[FrameType], member: str = "", instructions: Sequence[int] = ()) -> int:
        """Outermost frames come first."""
        known, places = self._places, []
        for frame, instruction in zip(frames, instructions or [frame.f_lasti for frame in frames]):
            place = known.get((id(frame.f_code), instruction))
            places.append(self._place(frame, instruction) if place is None else place)
        key = (member, *places)
        if key not in self._stacks:
            number = next(self._numbers)
            emit("stack", number, places, member)
            self._stacks[key] = number
        return self._stacks[key]


def _line_of(code: CodeType, instruction: int) -> int:
    import dis

    starts = itertools.takewhile(lambda start: start[0] <= instruction, dis.findlinestarts(code))
    lines = [line for _, line in starts if line]
    return lines[-1] if lines else code.co_firstlineno


def frames_of(frame: FrameType | None) -> list[FrameType]:
    """Outermost first. A forked worker's stack goes on into its parent's, which is cut off."""
    frames = []
    while frame is not None and frame.f_code.co_name != "_bootstrap":
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]
