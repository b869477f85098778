"""Encoding chunks, and laying them out as a zarr shard."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from iobench.core.grid import grid_shape, tiles
from iobench.core.items import Array, Box, Shape, box_shape, shift, whole
from iobench.formats import codecs
from iobench.formats.chunked import ABSENT
from iobench.formats.writing import ArrayPlan, Slabs
from iobench.storage.eviction import start_writing_back

_WRITE_BACK_BYTES = 4 * 2**20


def grid_position(box: Box, tile: Shape) -> Shape:
    return tuple([axis.start // size for axis, size in zip(box, tile)])


def encoded_chunks(array: ArrayPlan, slabs: Slabs) -> Iterator[tuple[Box, Any]]:
    """Yield each chunk's box and stored bytes, which are valid until the next is asked for."""
    chunk = np.empty(array.chunks, array.dtype.newbyteorder("<"))
    for slab, values in slabs:
        for box in tiles(slab, array.chunks):
            part = values[shift(box, slab)]
            if part.shape != array.chunks:
                chunk[...] = 0
            chunk[whole(box_shape(box))] = part
            yield box, codecs.encode(chunk, array.codec)


def write_shard(path: str, array: ArrayPlan, block: Box, slabs: Slabs) -> None:
    index = np.full((*grid_shape(array.block, array.chunks), 2), ABSENT, "<i8")
    offset = sent = 0
    with open(path, "wb", buffering=2**20) as stream:
        for box, stored in encoded_chunks(array, slabs):
            index[grid_position(shift(box, block), array.chunks)] = offset, len(stored)
            offset += stream.write(stored)
            if offset - sent >= _WRITE_BACK_BYTES:
                start_writing_back(stream.fileno(), sent, offset - sent)
                sent = offset
        stream.write(codecs.with_crc32c(index.tobytes()))


def read_shard(path: str, array: ArrayPlan, block: Box) -> Iterator[tuple[Box, bytes]]:
    grid = grid_shape(array.block, array.chunks)
    with open(path, "rb") as stream:
        stream.seek(-16 * int(np.prod(grid)) - 4, 2)
        index: Array = np.frombuffer(codecs.check_crc32c(stream.read()), "<i8").reshape(*grid, 2)
        for box in tiles(block, array.chunks):
            offset, size = index[grid_position(shift(box, block), array.chunks)].tolist()
            stream.seek(offset)
            yield box, stream.read(size)
