"""The planned read of a chunked array: zarr and HDF5 differ only in where they keep the chunk index."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from iobench.formats import codecs
from iobench.formats.base import Finish, PlannedArray
from iobench.items import Array, Box, DType, Shape, array_info
from iobench.ranges.files import File
from iobench.ranges.grid import cover_axis

MAX_CHUNK_BYTES = 2**32
ABSENT = -1
_MERGE_GAP_BYTES = 8 * 1024


class Shard(NamedTuple):
    """A file with a block of the chunk grid in it."""

    file: File
    table: Array
    """int64, the block's shape by (offset, size). `ABSENT` marks a chunk that was never written."""
    unencoded: frozenset[int] = frozenset()
    """The offsets of chunks that skipped the codecs."""


def check_chunks(chunks: Sequence[int], dtype: DType) -> None:
    if min(chunks, default=1) < 1 or math.prod(chunks) * dtype.itemsize > MAX_CHUNK_BYTES:
        raise ValueError(f"claims chunks of {tuple(chunks)}; the limit for one chunk is 4 GiB")


class ChunkedArray(PlannedArray):
    chunks: Shape
    threads_from_bytes = 2**20

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DType,
        chunks: Sequence[int],
        chunks_per_shard: Sequence[int],
        pipeline: tuple[str, ...],
    ) -> None:
        check_chunks(chunks, dtype)
        self.info = array_info(shape, dtype)
        self.chunks = tuple(chunks)
        self.codec = "+".join(pipeline) or None
        self.chunks_per_shard = tuple(chunks_per_shard)
        self._stored_dtype = dtype
        self._pipeline = pipeline
        self._chunk_bytes = math.prod(chunks) * dtype.itemsize
        # An uncompressed chunk is read only between the wanted ends of its outermost real axis.
        self._outer_axis = next((axis for axis, size in enumerate(chunks) if size > 1), 0)
        self._outer_stride = self._chunk_bytes // chunks[self._outer_axis]

    @abstractmethod
    def shard(self, coordinates: Shape) -> Shard | None:
        """Return a shard of the grid, or `None` if it was never written."""

    @abstractmethod
    def fill_value(self) -> Any:
        """Return what an absent chunk reads as."""

    def _announce_run(self, wanted: slice) -> Finish | None:
        """Uncompressed chunks of a flat array that follow each other in a shard are one read."""
        (side,), (per_shard,), dtype = self.chunks, self.chunks_per_shard, self._stored_dtype
        number, first = divmod(wanted.start // side, per_shard)
        count = (wanted.stop - 1) // side - wanted.start // side + 1
        shard = self.shard((number,)) if first + count <= per_shard else None
        if shard is None:
            return None
        places = shard.table[first : first + count].tolist()
        start, size = places[0][0], self._chunk_bytes
        if start < 0 or places != [[offset, size] for offset in range(start, start + count * size, size)]:
            return None
        handle, start = shard.file.handle(), start + wanted.start % side * dtype.itemsize
        size = (wanted.stop - wanted.start) * dtype.itemsize
        handle.announce(start, size)

        def finish(out: Array) -> None:
            if out.dtype == dtype and out.flags.c_contiguous:
                handle.read_into(start, out.view(np.uint8))
            else:
                out[...] = np.frombuffer(handle.read(start, size), dtype)

        return finish

    def announce(self, box: Box) -> Finish:
        if len(box) == 1 and not self._pipeline and (finish := self._announce_run(box[0])):
            return finish
        plans = []
        for covers in product(*map(cover_axis, box, self.chunks, self.chunks_per_shard)):
            coordinates, within, sources, targets = zip(*covers)
            shard = self.shard(coordinates)
            if shard is None:
                places = [[ABSENT, ABSENT]] * math.prod(map(len, targets))
            else:
                places = shard.table[within].reshape(-1, 2).tolist()
            parts = list(zip(places, product(*sources), product(*targets)))
            if shard is not None:
                self._announce_parts(shard.file, parts)
            plans.append((shard, parts))
        return lambda out: self._read_parts(plans, out)

    def _wanted_bytes(self, source: Box) -> tuple[int, int]:
        outer = source[self._outer_axis]
        return outer.start * self._outer_stride, outer.stop * self._outer_stride

    def _announce_parts(self, file: File, parts: list[tuple[list[int], Box, Box]]) -> None:
        spans = []
        for (offset, size), source, _ in parts:
            if offset == ABSENT:
                continue
            if offset < 0 or size < 0 or offset + size > file.size_bytes:
                raise EOFError(f"is truncated or corrupt: a chunk lies outside {file.path}")
            low, high = (0, size) if self._pipeline else self._wanted_bytes(source)
            spans.append((offset + low, offset + high))
        if not spans:
            return
        spans.sort()
        handle = file.handle()
        start, end = spans[0]
        for low, high in spans:
            if low > end + _MERGE_GAP_BYTES:
                handle.announce(start, end - start)
                start = low
            end = high
        handle.announce(start, end - start)

    def _read_parts(self, plans: list[tuple[Shard | None, list[Any]]], out: Array) -> None:
        decode = codecs.decoder(self._pipeline, self._stored_dtype.itemsize)
        most_bytes = codecs.most_stored_bytes(self._chunk_bytes)
        chunk = np.empty(self.chunks, self._stored_dtype)
        chunk_bytes = chunk.reshape(-1).view(np.uint8)
        for shard, parts in plans:
            # Not kept from the announcement: a batch can touch more chunk files than may be open.
            handle = shard and (shard.file.value or shard.file.handle())
            for (offset, size), source, target in parts:
                if offset == ABSENT or not (shard and handle):
                    out[target] = self.fill_value()
                    continue
                if decode and offset not in shard.unencoded and size <= most_bytes:
                    decode(handle.read(offset, size), chunk_bytes)
                elif size == self._chunk_bytes:
                    low, high = self._wanted_bytes(source)
                    handle.read_into(offset + low, chunk_bytes[low:high])
                else:
                    raise ValueError(
                        f"is truncated or corrupt: a chunk in {shard.file.path} has the wrong size"
                    )
                out[target] = chunk[source]
