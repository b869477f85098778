"""A DataLoader prefers an inherited `__getitems__` to a subclass's own `__getitem__`, and so skips it."""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from iobench.training.draws import each_sample, next_entropy

_being_read: ContextVar[tuple[int, ...]] = ContextVar("being_read", default=())


def honour_getitem(cls: type[Any]) -> None:
    """Give a class whose `__getitem__` is newer than its `__getitems__` one that reads sample by sample."""
    nearest = next(base for base in cls.__mro__ if {"__getitem__", "__getitems__"} & vars(base).keys())
    if "__getitems__" in vars(nearest):
        return

    own = cls.__getitem__

    @functools.wraps(own)
    def __getitem__(self: Any, *args: Any, **options: Any) -> Any:
        token = _being_read.set((*_being_read.get(), id(self)))
        try:
            return own(self, *args, **options)
        finally:
            _being_read.reset(token)

    def __getitems__(self: Any, indices: Sequence[Any]) -> Any:
        if id(self) in _being_read.get():  # its `__getitem__` is itself written with `__getitems__`
            return super(cls, self).__getitems__(indices)
        # Not `self[index]`: a further subclass that overrides both would be applied twice.
        entropy = next_entropy(indices[0]) if len(indices) else None
        return each_sample(functools.partial(cls.__getitem__, self), indices, indices, entropy)

    cls.__getitem__, cls.__getitems__ = __getitem__, __getitems__
