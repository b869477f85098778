"""Choosing between one thread and many by the waiting that is seen, never by a file system's name."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from iobench.storage.overlap import MANNER, overlap
from iobench.system.limits import times_blocked

T = TypeVar("T")
R = TypeVar("R")
# A shorter wait for an item is less than handing it to a thread costs.
_LONG_WAIT_S = 0.25e-3
_SEEK_S = 2e-3
_ENOUGH_SEEN_S, _ENOUGH_SEEN_AGAIN_S = 0.02, 0.003
_REQUIRED_COST = 0.8
_PATIENCE_RANGE = (4, 256)
_COMPARABLE_ITEMS, _TELLING_ITEMS = 4, 16
BATCHES_WHILE_WAITING = 4


@dataclass
class _Seen:
    items: int = 0
    wall_s: float = 0
    waited_s: float = 0

    def time(self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        blocked, cpu_s, started_s = times_blocked(), time.thread_time(), time.perf_counter()
        results = work(items)
        wall_s = time.perf_counter() - started_s
        if times_blocked() != blocked:  # and not just pushed off its core
            self.waited_s += wall_s - (time.thread_time() - cpu_s)
        self.items, self.wall_s = self.items + len(items), self.wall_s + wall_s
        return results

    @property
    def waits_for_storage(self) -> bool:
        """Longer than it could have waited for the GIL, with that many batches under way."""
        return self.is_slow and self.waited_s > (BATCHES_WHILE_WAITING - 1) * (self.wall_s - self.waited_s)

    @property
    def is_slow(self) -> bool:
        return self.waited_s > max(_LONG_WAIT_S * self.items, self.wall_s / 2)


class Concurrency:
    """One activity on one dataset. Threads are tried where it mostly waits, and kept while they pay."""

    def __init__(self, *, is_high_latency: bool = False, reads_heads: bool = False) -> None:
        """With `reads_heads`, an item is the header of one file, whose data will be wanted next."""
        self._is_high_latency, self._reads_heads = is_high_latency, reads_heads
        self._is_unknown, self._is_quick, self._overlaps, self._seeks = True, False, False, False
        self._has_gained, self._inline_s = False, 0.0
        self._patience, self._countdown = _PATIENCE_RANGE[0], 0
        """Batches between looks at the other way, and until the next."""
        self._waits, self._largest_items = False, 0
        self._futile_items = 0
        """The size of the largest batch on which threads gained nothing. It says nothing of a larger one."""

    @property
    def batches_at_once(self) -> int:
        """For a Loader. Several keep the storage busy while one waits for its slowest request."""
        return BATCHES_WHILE_WAITING if self._is_high_latency or (self._waits and not self._seeks) else 1

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self.map(lambda part: list(map(function, part)), items)

    def call(self, function: Callable[[], R], requests: int) -> R:
        """For one call that makes many requests. Waiting for the GIL must not pass for slow storage."""
        started_s = time.perf_counter()
        (result,) = self.map(lambda _: [function()], [function])
        if not self._has_gained and time.perf_counter() - started_s < _LONG_WAIT_S * requests / 4:
            self._is_quick, self._overlaps, self._waits = True, False, False
        return result

    def map(self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        """`work` does any part of the items on one thread, and returns a result for each, or none at all."""
        if not items:
            return []
        if self._is_high_latency or MANNER.overlaps:
            return _side_by_side(work, items)
        if len(items) >= max(_TELLING_ITEMS, 2 * self._largest_items + 1) and not self._overlaps:
            # The few items that a Dataset looks at as it is made may be the only ones in the cache.
            self._is_unknown, self._is_quick = True, False
        self._largest_items = max(self._largest_items, len(items))
        if self._is_quick:  # here even the thread's own clock would cost too much
            started_s = time.perf_counter()
            results = work(items)
            self._is_quick = time.perf_counter() - started_s < _LONG_WAIT_S * len(items)
            return results
        if 0 < 2 * self._futile_items <= len(items):
            self._look_anew()
        seen, results = _Seen(), []
        # Growing parts show a long wait early, where a whole batch would sit through all of them.
        self._is_unknown |= self._has_gained and not self._overlaps
        enough_s = _ENOUGH_SEEN_AGAIN_S if self._has_gained else _ENOUGH_SEEN_S
        while self._is_unknown and seen.items < len(items) and seen.waited_s < enough_s:
            results += seen.time(work, items[seen.items : 2 * seen.items + 1])
        if seen.items:
            self._is_unknown = False
            self._judge_inline(seen)
        if not (rest := items[seen.items :]):
            return results
        if not self._overlaps:
            return results + self._inline(work, rest)
        is_telling = not seen.items or len(rest) >= _COMPARABLE_ITEMS  # a batch's last few are not
        results += (self._overlapped if is_telling else _side_by_side)(work, rest)
        if not self._overlaps:
            self._futile_items = max(self._futile_items, len(items))
        return results

    def _look_anew(self) -> None:
        self._is_unknown, self._futile_items = True, 0
        self._patience, self._countdown = _PATIENCE_RANGE[0], 0

    def _inline(self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        seen, MANNER.is_ordered = _Seen(), self._seeks
        try:
            results = seen.time(work, items)
        finally:
            MANNER.is_ordered = False
        self._countdown -= 1
        self._judge_inline(seen)
        return results

    def _judge_inline(self, seen: _Seen) -> None:
        self._inline_s = seen.wall_s / seen.items
        self._seeks &= seen.is_slow or seen.items < _COMPARABLE_ITEMS
        self._is_quick = self._inline_s < _LONG_WAIT_S and not (self._has_gained or self._seeks)
        self._waits = seen.waits_for_storage if self._waits else seen.is_slow
        is_due = self._countdown <= 0
        if seen.is_slow and is_due:
            self._countdown = self._patience
            self._patience = min(4 * self._patience, _PATIENCE_RANGE[1])
        self._overlaps = seen.is_slow and (is_due or self._has_gained)

    def _overlapped(self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        started_s, cpu_s = time.perf_counter(), time.process_time()
        results = _side_by_side(work, items)
        wall_s, cpu_s = time.perf_counter() - started_s, time.process_time() - cpu_s
        # Threads hide the work between a disk's seeks, but leave each file a second seek for its data.
        is_queued = len(items) >= 2 * _COMPARABLE_ITEMS and wall_s - cpu_s > _SEEK_S * len(items)
        may_seek = self._seeks or (self._reads_heads and is_queued)
        # In order, opening a file fetches its data too, so threads would seem to gain where they do not.
        required_cost = _REQUIRED_COST / 2 if may_seek else _REQUIRED_COST
        had_gained, self._has_gained = self._has_gained, wall_s / len(items) < required_cost * self._inline_s
        if had_gained and not self._has_gained:  # the storage may have slowed down, so both are timed anew
            self._look_anew()
        elif not self._has_gained:
            self._overlaps = False
            # A few items, such as a new Dataset's first, say nothing against what is known.
            self._seeks = self._inline_s > _SEEK_S and (self._seeks or len(items) >= _COMPARABLE_ITEMS)
        else:
            # A process that is busy throughout, or a batch that beats one wait, may mean cached data.
            self._countdown -= 8 if cpu_s > wall_s else 1
            self._is_unknown = self._countdown <= 0 or wall_s < 0.7 * self._inline_s
            self._seeks = False
        return results


def _side_by_side(work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
    return [result for results in overlap(lambda item: work([item]), items) for result in results]


ALWAYS_CONCURRENT = Concurrency(is_high_latency=True)
