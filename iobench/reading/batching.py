"""Going through all of a dataset in batches, so that the requests for small items overlap."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from iobench.core.errors import Error, OutageError
from iobench.reading.source import Source
from iobench.system.forks import READING

T = TypeVar("T")
MOST_ITEMS, MOST_BYTES = 64, 16 * 2**20


def in_batches(items: Iterable[T], size_bytes: Callable[[T], int]) -> Iterator[list[T]]:
    """A large item is a batch of its own."""
    batch: list[T] = []
    batch_bytes = 0
    for item in items:
        item_bytes = size_bytes(item)
        if batch and (len(batch) == MOST_ITEMS or batch_bytes + item_bytes > MOST_BYTES):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += item_bytes
    if batch:
        yield batch


def each_item(source: Source, visit: Callable[[int], T]) -> Iterator[T]:
    """Visit every position. `visit` reports its item's failures itself, and may run on any thread."""

    def size_bytes(position: int) -> int:
        try:
            return source.array(position).info.size_bytes
        except OutageError:
            raise
        except Error:
            return 0

    sizing, visiting = (source.fs.concurrency(source.path, activity) for activity in ("sizes", "visits"))
    for first in range(0, source.count, MOST_ITEMS):
        positions = range(source.count)[first : first + MOST_ITEMS]
        with READING:
            sizes = dict(zip(positions, sizing.each(size_bytes, positions)))
        for batch in in_batches(positions, sizes.__getitem__):
            with READING:
                results = visiting.each(visit, batch)
            yield from results
