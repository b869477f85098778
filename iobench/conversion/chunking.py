"""Choosing chunks, slabs and blocks: pure arithmetic."""

import functools
import math

from iobench.core.grid import grid_shape
from iobench.core.items import Shape

MAX_CHUNK_BYTES = 2**20
_ROW_COPY_BYTES = 32  # what one more run costs in the copy out of a chunk
_SMALLEST_CHUNK_BYTES, _GROUPED_CHUNK_BYTES = 256, 4096
_DEFAULT_READ_ELEMENTS = {1: 2**15, 2: 2**18}
_DEFAULT_PATCH_ELEMENTS = 2**21
_SHORT_AXIS = 8


def assumed_read(shape: Shape) -> Shape:
    """Without a crop, expect reads that are about as long on every long axis."""
    long_axes = max(1, sum(size > _SHORT_AXIS for size in shape))
    side = round(_DEFAULT_READ_ELEMENTS.get(long_axes, _DEFAULT_PATCH_ELEMENTS) ** (1 / long_axes))
    return tuple(min(size, side) for size in shape)


def chunks_touched(shape: Shape, read: Shape, chunks: Shape) -> float:
    """Return how many chunks a read at a random place touches on average."""
    return math.prod(
        min((length + chunk - 1) / chunk, -(-size // chunk)) if length < size else -(-size // chunk)
        for size, length, chunk in zip(shape, read, chunks)
    )


def _doubled(side: int, size: int, length: int) -> int:
    """An axis that is read whole is split evenly, which leaves no padding to store and read."""
    if length >= size:
        return -(-size // max(1, size // (2 * side)))
    return size if 3 * side > size else 2 * side


@functools.lru_cache(maxsize=4096)
def choose_chunks(shape: Shape, item_bytes: int, read: Shape, overhead_bytes: int) -> Shape:
    """Double one axis at a time while that makes a read cheaper: fewer chunks against more wasted bytes."""
    shape = tuple(max(1, size) for size in shape)

    def cost(chunks: Shape) -> float:
        per_chunk = overhead_bytes + math.prod(chunks) * item_bytes + math.prod(chunks[:-1]) * _ROW_COPY_BYTES
        return chunks_touched(shape, read, chunks) * per_chunk

    chunks = (1,) * len(shape)
    while True:
        options = [
            (*chunks[:axis], _doubled(chunks[axis], size, read[axis]), *chunks[axis + 1 :])
            for axis, size in reversed(list(enumerate(shape)))
            if chunks[axis] < size
        ]
        best = min(
            (c for c in options if math.prod(c) * item_bytes <= MAX_CHUNK_BYTES), key=cost, default=chunks
        )
        if cost(best) >= cost(chunks):
            break
        chunks = best
    if math.prod(chunks) * item_bytes < _SMALLEST_CHUNK_BYTES:  # its index entry would outweigh it
        return grow(chunks, shape, item_bytes, _GROUPED_CHUNK_BYTES)
    return chunks


def grow(
    unit: Shape, shape: Shape, item_bytes: int, most_bytes: int, *, first_axes_first: bool = False
) -> Shape:
    """Return the largest whole multiple of `unit` within `most_bytes`, filling the fastest axes first."""
    grown = list(unit)
    units = grid_shape(tuple(max(1, size) for size in shape), unit)
    for axis in range(len(shape)) if first_axes_first else reversed(range(len(shape))):
        fitting = max(1, most_bytes // (math.prod(grown) * item_bytes))
        parts = -(-units[axis] // fitting)
        grown[axis] *= -(-units[axis] // parts)  # equal parts, so that no task is left with a sliver
        if parts > 1:
            break
    return tuple(grown)
