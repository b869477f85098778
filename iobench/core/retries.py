"""Trying a read again where the storage failed in passing."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from iobench.core.errors import TransientError

T = TypeVar("T")
_PAUSES_S = (0, 0.1, 0.5)


def retried(read: Callable[..., T], *arguments: Any) -> T:
    """A source closes its files after such a failure, so each attempt opens them and their headers afresh."""
    for pause_s in _PAUSES_S:
        try:
            return read(*arguments)
        except TransientError:
            time.sleep(pause_s)
    return read(*arguments)
