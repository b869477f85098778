"""Bounded, per-process homes for what is costly to open and cannot be pickled."""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from iobench.storage.overlap import taking_turns
from iobench.system.descriptors import after_fork, descriptor_limit

T = TypeVar("T")


class Slot(Generic[T]):
    """A place for a value that its pool may take away at any time.

    A pool only drops its reference, so a thread that is still using the value keeps it open.
    """

    __slots__ = ("__weakref__", "value")
    value: T | None


class Pool:
    """Empties the oldest slots once their weights pass the capacity. A slot dies with its owner."""

    def __init__(self, capacity: int, *, survives_fork: bool = False) -> None:
        self.capacity = capacity
        self._survives_fork = survives_fork
        self._slots: deque[tuple[weakref.ref[Slot[Any]], int]] = deque()
        self._weight = 0
        self._lock = threading.RLock()
        after_fork(self._restart)

    def admit(self, slot: Slot[Any], weight: int = 1) -> None:
        with self._lock:
            self._shrink_to(self.capacity - weight)
            self._slots.append((weakref.ref(slot), weight))
            self._weight += weight

    def empty(self) -> None:
        with self._lock:
            self._shrink_to(0)

    def _shrink_to(self, weight: int) -> None:
        while self._weight > weight and self._slots:
            reference, released = self._slots.popleft()
            self._weight -= released
            slot = reference()
            if slot is not None:
                slot.value = None

    def _restart(self) -> None:
        self._lock = threading.RLock()  # another thread may have held it at the fork
        if not self._survives_fork:
            self.empty()


class Held(Slot[T]):
    """A value that is made on first use, and again after its pool or a fork has dropped it."""

    __slots__ = ("_make", "_pool", "_weight")

    def __init__(self, pool: Pool, make: Callable[[], T], weight: int = 1) -> None:
        self.value = None
        self._pool, self._make, self._weight = pool, make, weight

    def get(self) -> T:
        value = self.value
        if value is None:
            with taking_turns(self):
                if (value := self.value) is None:
                    value = self._make()
                    self._pool.admit(self, self._weight)
                    self.value = value
        return value


# The rest of the limit is left to the trainer: a DataLoader needs a descriptor for each batch in flight.
DESCRIPTORS = Pool(max(8, min(descriptor_limit() // 4, 1024)))
LIBRARY_HANDLES = Pool(max(4, min(descriptor_limit() // 16, 64)))
CHUNK_INDEX_BYTES = Pool(256 * 2**20, survives_fork=True)
DECODED_BYTES = Pool(256 * 2**20)
LISTED_ITEMS = Pool(4_000_000, survives_fork=True)
READ_AHEAD_BYTES = Pool(256 * 2**20)
ROW_GROUPS = Pool(4)

# A handle that is left to the interpreter's teardown may outlive the library that has to close it.
atexit.register(DESCRIPTORS.empty)
atexit.register(LIBRARY_HANDLES.empty)
