"""The arithmetic of a regular grid of chunks."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from iobench.core.items import Box, Shape


class AxisCover(NamedTuple):
    """Along one axis, the chunks of one shard that a box touches."""

    shard: int
    chunks: slice  # within the shard
    sources: list[slice]  # the wanted part of each chunk
    targets: list[slice]  # where that part goes in the result


def cover_axis(wanted: slice, chunk: int, chunks_per_shard: int) -> list[AxisCover]:
    start, stop = wanted.start, wanted.stop
    covers = []
    first, end = start // chunk, -(-stop // chunk)
    while first < end:
        shard, within = divmod(first, chunks_per_shard)
        count = min(end - first, chunks_per_shard - within)
        sources, targets = [], []
        for edge in range(first * chunk, (first + count) * chunk, chunk):
            low = start if start > edge else edge
            high = stop if stop < edge + chunk else edge + chunk
            sources.append(slice(low - edge, high - edge))
            targets.append(slice(low - start, high - start))
        covers.append(AxisCover(shard, slice(within, within + count), sources, targets))
        first += count
    return covers


def grid_shape(shape: Shape, chunks: Shape) -> Shape:
    return tuple(-(-size // chunk) for size, chunk in zip(shape, chunks))


def tiles(box: Box, tile: Shape) -> Iterator[Box]:
    """Cut a box into tiles from its own corner, in C order. The last ones may be smaller."""
    return itertools.product(
        *(
            [slice(low, min(low + step, axis.stop)) for low in range(axis.start, axis.stop, step)]
            for axis, step in zip(box, tile)
        )
    )
