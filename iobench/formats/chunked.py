"""The planned read of a chunked array: zarr and HDF5 differ only in where they keep the chunk index."""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from iobench.core.grid import cover_axis
from iobench.core.items import Array, Box, DType, Shape, array_info
from iobench.formats import codecs
from iobench.formats.base import MERGE_GAP_BYTES, PlannedArray
from iobench.storage.base import Blob
from iobench.storage.overlap import MANNER, overlap
from iobench.storage.plans import Fetch, ReadPlan

MAX_CHUNK_BYTES = 2**32
ABSENT = -1
_MAPPED_FROM_CHUNKS = 8
_Part = tuple[list[int], Box, Box]
"""A chunk's offset and size, the wanted part of it, and where that goes."""


class Shard(NamedTuple):
    """A file with a block of the chunk grid in it."""

    blob: Blob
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

    def _are_unopened(self, places: list[Shape]) -> bool:
        return False

    def _plan_run(self, wanted: slice) -> ReadPlan | None:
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
        start += wanted.start % side * dtype.itemsize
        size = (wanted.stop - wanted.start) * dtype.itemsize

        def decode(fetched: Sequence[Blob], out: Array) -> None:
            if out.dtype == dtype and out.flags.c_contiguous:
                fetched[0].read_into(start, out.view(np.uint8))
            else:
                out[...] = np.frombuffer(fetched[0].read(start, size), dtype)

        return ReadPlan([(shard.blob, (start,), size)], decode)

    def plan(self, box: Box) -> ReadPlan:
        if len(box) == 1 and not self._pipeline and (plan := self._plan_run(box[0])):
            return plan
        fetches, reads, absent = [], [], list[Box]()
        covers = [tuple(zip(*c)) for c in product(*map(cover_axis, box, self.chunks, self.chunks_per_shard))]
        places = [cover[0] for cover in covers]
        shards = (
            overlap(self.shard, places)
            if MANNER.overlaps and self._are_unopened(places)
            else map(self.shard, places)
        )
        for shard, (_, within, sources, targets) in zip(shards, covers):
            if shard is None:
                absent += product(*targets)
                continue
            parts = list(
                zip(shard.table[within].reshape(-1, 2).tolist(), product(*sources), product(*targets))
            )
            fetches.append(self._fetch_of(shard.blob, parts))
            reads.append((shard.unencoded, parts, self._is_worth_mapping(shard.blob, fetches[-1], parts)))
        return ReadPlan(fetches, functools.partial(self._decode, reads, absent))

    def _is_worth_mapping(self, blob: Blob, fetch: Fetch, parts: list[_Part]) -> bool:
        """A mapping spares cached, uncompressed chunks one copy. Faulting new pages in costs more."""
        starts = fetch[1]
        if self._pipeline or len(parts) < _MAPPED_FROM_CHUNKS or not len(starts) or MANNER.overlaps:
            return False
        probe = np.empty(1, np.uint8)
        return all(blob.read_cached(starts[at], probe) for at in (len(starts) // 2, 0, -1))

    def _wanted_bytes(self, source: Box) -> tuple[int, int]:
        outer = source[self._outer_axis]
        return outer.start * self._outer_stride, outer.stop * self._outer_stride

    def _fetch_of(self, blob: Blob, parts: list[_Part]) -> Fetch:
        spans = []
        for (offset, size), source, _ in parts:
            if offset == ABSENT:
                continue
            if offset < 0 or size < 0 or offset + size > blob.size_bytes:
                raise EOFError(f"is truncated or corrupt: a chunk lies outside {blob.path}")
            low, high = (0, size) if self._pipeline else self._wanted_bytes(source)
            spans.append((offset + low, offset + high))
        starts, sizes, end = [], [], -math.inf
        for low, high in sorted(spans):
            if low > end + MERGE_GAP_BYTES:
                starts.append(low)
                sizes.append(0)
            end = high
            sizes[-1] = high - starts[-1]
        return blob, starts, sizes

    def _decode(
        self,
        reads: list[tuple[frozenset[int], list[_Part], bool]],
        absent: list[Box],
        fetched: Sequence[Blob],
        out: Array,
    ) -> None:
        decode = codecs.decoder(self._pipeline, self._stored_dtype.itemsize)
        most_bytes = codecs.most_stored_bytes(self._chunk_bytes)
        chunk = np.empty(self.chunks, self._stored_dtype)
        chunk_bytes = chunk.reshape(-1).view(np.uint8)
        for target in absent:
            out[target] = self.fill_value()
        for blob, (unencoded, parts, is_mapped) in zip(fetched, reads):
            mapping = blob.mapping() if is_mapped and blob.is_mappable else None
            for (offset, size), source, target in parts:
                if offset == ABSENT:
                    out[target] = self.fill_value()
                    continue
                if mapping is not None and size == self._chunk_bytes:
                    out[target] = np.ndarray(self.chunks, chunk.dtype, mapping, offset)[source]
                    continue
                if decode and offset not in unencoded and size <= most_bytes:
                    decode(blob.read(offset, size), chunk_bytes)
                elif size == self._chunk_bytes:
                    low, high = self._wanted_bytes(source)
                    blob.read_into(offset + low, chunk_bytes[low:high])
                else:
                    raise ValueError(f"is truncated or corrupt: a chunk in {blob.path} has the wrong size")
                out[target] = chunk[source]
