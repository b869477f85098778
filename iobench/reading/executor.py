"""Carrying plans out: a window of reads asks for all of its bytes before any of it waits."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from iobench.core.items import Array, Box
from iobench.formats.base import StoredArray
from iobench.reading.threads import spread, thread_count
from iobench.storage.plans import ReadPlan
from iobench.storage.pools import DESCRIPTORS

Read: TypeAlias = tuple[int, StoredArray, Box, Array]
"""An item's position, the item, a box of it, and the array to fill."""
Failure: TypeAlias = Callable[[int, Exception], Exception]
"""Returns the error to raise for the item at a position."""

# A window's fetched bytes must still be in the cache when they are decoded.
_WINDOW_BYTES = 128 * 2**20


def run(plan: ReadPlan) -> Array:
    """Carry out a plan that covers a whole batch."""
    batch: Array = plan.decode(plan.fetch(), None)
    return batch


def fill(reads: Iterable[Read], failure: Failure) -> None:
    most_reads = DESCRIPTORS.capacity // 2
    window: list[Read] = []
    window_bytes = 0
    for read in reads:
        if size_bytes := read[3].nbytes:
            window.append(read)
            window_bytes += size_bytes
        if len(window) >= most_reads or window_bytes >= _WINDOW_BYTES:
            _fill_window(window, failure)
            window, window_bytes = [], 0
    _fill_window(window, failure)


def _start(array: StoredArray, box: Box, out: Array) -> Callable[[], Any]:
    plan = array.plan(box)
    return partial(plan.decode, plan.fetch(), out)


def _fill_window(window: list[Read], failure: Failure) -> None:
    is_heavy = len(window) > 1 and all(out.nbytes >= array.threads_from_bytes for _, array, _, out in window)
    if is_heavy and thread_count() > 1:
        _on_threads(
            window, _on_threads(window, [partial(_start, *read[1:]) for read in window], failure), failure
        )
        return
    started, position = [], 0
    try:
        for position, array, box, out in window:
            plan = array.plan(box)
            started.append((position, plan.decode, plan.fetch(), out))
        for position, decode, fetched, out in started:  # noqa: B007 (names the item in an error)
            decode(fetched, out)
    except Exception as error:
        raise failure(position, error) from error


def _on_threads(window: list[Read], jobs: Sequence[Callable[[], Any]], failure: Failure) -> list[Any]:
    results = spread(jobs)
    for (position, *_), result in zip(window, results):
        if isinstance(result, Exception):
            raise failure(position, result) from result
    return results
