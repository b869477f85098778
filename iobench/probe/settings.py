"""The values that a dataset or a function depends on, so that a change to them can be noticed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections import ChainMap
from types import CodeType, FunctionType, MethodType
from typing import Any, Iterator, Mapping, Tuple

from .places import is_own

_PLAIN = (bool, int, float, str)
_DEPTH, _MOST_PARTS, _MOST_SLOTS = 4, 64, 1024
Slot = Tuple[Any, Any]
"""A container and a key."""


@functools.lru_cache(maxsize=1024)
def globals_read_by(code: CodeType) -> frozenset[str]:
    import dis

    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return frozenset(own.union(*(globals_read_by(c) for c in code.co_consts if type(c) is CodeType)))


def _globals_of(function: FunctionType) -> list[Slot]:
    names = function.__globals__
    read = globals_read_by(function.__code__) if is_own(function.__code__.co_filename) else ()
    return [(names, name) for name in read if name in names]


class _Closure:
    """The variables that a function shares with the one around it, as a container."""

    def __init__(self, function: FunctionType) -> None:
        self.cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))

    def __getitem__(self, name: str) -> Any:
        try:
            return self.cells[name].cell_contents
        except ValueError:  # not set yet
            return None

    def __setitem__(self, name: str, value: Any) -> None:
        self.cells[name].cell_contents = value


def _attributes_of(value: Any) -> list[Slot]:
    own, of_class = getattr(value, "__dict__", {}), vars(type(value))
    slots: list[Slot] = [(own, name) for name in itertools.islice(own, _MOST_PARTS)]
    for name, member in of_class.items():
        if type(member) is FunctionType:
            slots += _globals_of(member)
        elif (member is None or type(member) in _PLAIN) and name not in own and not name.startswith("__"):
            slots.append((ChainMap(own, of_class), name))
    return slots


def _slots_of(value: Any) -> list[Slot]:
    if type(value) is FunctionType:
        closure = _Closure(value)
        names = closure.cells if is_own(value.__code__.co_filename) else ()
        return _globals_of(value) + [(closure, name) for name in names]
    if type(value) in (list, tuple, dict):
        if len(value) > _MOST_PARTS:
            return []
        return [(value, key) for key in (value if type(value) is dict else range(len(value)))]
    if type(value) is MethodType:
        return _slots_of(value.__self__)
    if isinstance(value, type) or type(value).__name__ == "module":
        return []
    return _attributes_of(value)


def _walk(
    value: Any, without: Any = None, depth: int = _DEPTH, prefix: str = ""
) -> Iterator[tuple[str, Slot, Any]]:
    for container, key in _slots_of(value):
        yield f"{prefix}{key}", (container, key), (part := container[key])
        if depth and type(part) not in _PLAIN and part is not without:
            yield from _walk(part, without, depth - 1, f"{prefix}{key}.")


def reachable(value: Any, without: Any = None) -> Iterator[tuple[str, Any]]:
    return ((name, part) for name, _, part in itertools.islice(_walk(value, without), _MOST_SLOTS))


class Settings:
    """Those of some objects. They are found once, so that each step can afford to look for a change."""

    def __init__(self, *owners: Any, without: Any = None) -> None:
        """`without` is an object that is not looked into."""
        found = [each for owner in owners for each in itertools.islice(_walk(owner, without), _MOST_SLOTS)]
        self._names, self._slots = [each[0] for each in found], [each[1] for each in found]
        self._first = self._values = [each[2] for each in found]

    def changed(self, kind: type = object) -> str:
        """Return the name of one that has changed since the last call, to a value of that kind."""
        before = self._values
        try:
            self._values = [container[key] for container, key in self._slots]
        except LookupError:
            gone = [n for n, (container, key) in enumerate(self._slots) if not _has(container, key)]
            for number in gone:
                self._slots[number] = [None], 0
            self._values = [container[key] for container, key in self._slots]
            return self._names[gone[0]]
        if all(map(operator.is_, before, self._values)):
            return ""
        for name, old, new in zip(self._names, before, self._values):
            if _differ(old, new) and kind in (object, type(new)):
                return name
        return ""

    @contextlib.contextmanager
    def as_at_first(self) -> Iterator[None]:
        """Put back, for the time being, the values that were found at first."""
        self.changed()
        try:
            self._set(self._first)
            yield
        finally:
            self._set(self._values)

    def _set(self, values: list[Any]) -> None:
        for (container, key), value in zip(self._slots, values):
            if container[key] is not value:
                container[key] = value


def _has(container: Any, key: Any) -> bool:
    if isinstance(container, Mapping):
        return key in container
    return isinstance(container, _Closure) or key < len(container)


def _differ(old: Any, new: Any) -> bool:
    return old is not new and not (type(old) in _PLAIN and type(new) is type(old) and old == new)
