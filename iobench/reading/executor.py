"""Carrying plans out: a window of reads asks for all of its bytes before any of it waits."""

import functools
import multiprocessing
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from iobench.core.items import Array, Box
from iobench.formats.base import StoredArray
from iobench.storage.concurrency import Concurrency
from iobench.storage.overlap import MANNER, overlap
from iobench.storage.plans import ReadPlan
from iobench.storage.pools import DESCRIPTORS
from iobench.system.descriptors import after_fork
from iobench.system.limits import usable_cpus

Read: TypeAlias = tuple[int, StoredArray, Box, Array]
"""An item's position, the item, a box of it, and the array to fill."""
Failure: TypeAlias = Callable[[int, Exception], Exception]
"""Returns the error to raise for the item at a position."""

# A window's fetched bytes must still be in the cache when they are decoded.
_WINDOW_BYTES = 128 * 2**20
_MOST_THREADS, _MANY_READS = 16, 16
_HEAVY_SHARE = 1 / 8
"""Of a batch: so many heavy reads save more on threads than the light ones lose."""


def run(plan: ReadPlan, concurrency: Concurrency) -> Array:
    """Carry out a plan that covers a whole batch."""
    requests = sum(len(starts) for _, starts, _ in plan.fetches)
    batch: Array = concurrency.call(lambda: plan.decode(plan.fetch(), None), requests)
    return batch


def fill(reads: Iterable[Read], failure: Failure, concurrency: Concurrency) -> None:
    most_reads, work = DESCRIPTORS.capacity // 2, partial(_fill_window, failure)
    window: list[Read] = []
    window_bytes = 0
    for read in reads:
        if size_bytes := read[3].nbytes:
            window.append(read)
            window_bytes += size_bytes
        if len(window) >= most_reads or window_bytes >= _WINDOW_BYTES:
            concurrency.map(work, window)
            window, window_bytes = [], 0
    concurrency.map(work, window)


@functools.cache
def thread_count() -> int:
    """For heavy reads. A child process is one of several workers already."""
    if (asked := os.environ.get("IOBENCH_THREADS", "")).isdigit():
        return max(1, int(asked))
    return 1 if multiprocessing.parent_process() else min(_MOST_THREADS, usable_cpus())


after_fork(thread_count.cache_clear)


def _disk_order(plan: ReadPlan) -> tuple[int, int]:
    return next(((blob.disk_order, starts[0]) for blob, starts, _ in plan.fetches if len(starts)), (0, 0))


def _fill_window(failure: Failure, window: Sequence[Read]) -> list[None]:
    heavy = sum(out.nbytes >= array.threads_from_bytes for _, array, _, out in window)
    is_heavy = heavy > max(1, _HEAVY_SHARE * len(window))
    if is_heavy and thread_count() > 1 and not MANNER.is_ordered:
        _fill_on_cores(failure, window)
        return []
    planned, started, position, seems_cached = [], [], 0, not (MANNER.overlaps or MANNER.is_ordered)
    try:
        for position, array, box, out in window:
            if not (seems_cached := seems_cached and array.read_cached(box, out)):
                planned.append((position, array.plan(box), out))
        if MANNER.is_ordered:
            planned.sort(key=lambda read: _disk_order(read[1]))
        for position, plan, out in planned:
            started.append((position, plan.decode, plan.fetch(), out))
        for position, decode, fetched, out in started:  # noqa: B007 (names the item in an error)
            decode(fetched, out)
    except Exception as error:
        raise failure(position, error) from error
    return []


def _fill_on_cores(failure: Failure, window: Sequence[Read]) -> None:
    def start(read: Read) -> Callable[[], None]:
        position, array, box, out = read
        plan = _blamed(failure, position, array.plan, box)
        return partial(_blamed, failure, position, plan.decode, _blamed(failure, position, plan.fetch), out)

    # Starting many reads is mostly Python, for which threads would only take turns.
    starters = thread_count() if len(window) < _MANY_READS else 1
    overlap(operator.call, overlap(start, window, on_cores=starters), on_cores=thread_count())


def _blamed(failure: Failure, position: int, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise failure(position, error) from error
