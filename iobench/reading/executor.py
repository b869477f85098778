"""Carrying plans out: a window of reads asks for all of its bytes before any of it waits."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from iobench.core.items import Array, Box
from iobench.formats.base import StoredArray
from iobench.reading.threads import spread, thread_count
from iobench.storage.overlap import MANNER
from iobench.storage.pace import Pace
from iobench.storage.plans import ReadPlan
from iobench.storage.pools import DESCRIPTORS

Read: TypeAlias = tuple[int, StoredArray, Box, Array]
"""An item's position, the item, a box of it, and the array to fill."""
Failure: TypeAlias = Callable[[int, Exception], Exception]
"""Returns the error to raise for the item at a position."""

# A window's fetched bytes must still be in the cache when they are decoded.
_WINDOW_BYTES = 128 * 2**20


def run(plan: ReadPlan, pace: Pace) -> Array:
    """Carry out a plan that covers a whole batch."""
    batch: Array = pace.map(lambda _: [plan.decode(plan.fetch(), None)], [plan])[0]
    return batch


def fill(reads: Iterable[Read], failure: Failure, pace: Pace) -> None:
    most_reads, work = DESCRIPTORS.capacity // 2, partial(_fill_window, failure)
    window: list[Read] = []
    window_bytes = 0
    for read in reads:
        if size_bytes := read[3].nbytes:
            window.append(read)
            window_bytes += size_bytes
        if len(window) >= most_reads or window_bytes >= _WINDOW_BYTES:
            pace.map(work, window)
            window, window_bytes = [], 0
    pace.map(work, window)


def _start(array: StoredArray, box: Box, out: Array) -> Callable[[], Any]:
    plan = array.plan(box)
    return partial(plan.decode, plan.fetch(), out)


def _disk_order(plan: ReadPlan) -> tuple[int, int]:
    return next(((blob.disk_order, starts[0]) for blob, starts, _ in plan.fetches if len(starts)), (0, 0))


def _fill_window(failure: Failure, window: Sequence[Read]) -> list[None]:
    is_heavy = len(window) > 1 and all(out.nbytes >= array.threads_from_bytes for _, array, _, out in window)
    if is_heavy and thread_count() > 1 and not MANNER.is_ordered:
        _on_threads(
            window, _on_threads(window, [partial(_start, *read[1:]) for read in window], failure), failure
        )
        return []
    planned, started, position = [], [], 0
    try:
        for position, array, box, out in window:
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


def _on_threads(window: Sequence[Read], jobs: Sequence[Callable[[], Any]], failure: Failure) -> list[Any]:
    results = spread(jobs)
    for (position, *_), result in zip(window, results):
        if isinstance(result, Exception):
            raise failure(position, result) from result
    return results
