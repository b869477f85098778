"""A zarr array in a folder, on the planned path."""

import functools
import math
from typing import Any

import numpy as np

from iobench.core.items import Box, Shape
from iobench.formats.chunked import ChunkedArray, Shard
from iobench.formats.codecs import check_crc32c, most_stored_bytes
from iobench.formats.zarr.completeness import (
    LOST,
    ZarrArray,
    expects_every_file,
    public_attrs,
    refuse_broken_link,
)
from iobench.formats.zarr.metadata import PlainLayout, Sharding
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan
from iobench.storage.pools import CHUNK_INDEX_BYTES, Held

MAX_INDEX_BYTES = 2**28
_MAX_KNOWN_SHARDS = 16384
_SHARD_OVERHEAD_BYTES = 1024


def _index_bytes(sharding: Sharding) -> int:
    checksum_bytes = 4 if sharding.index_has_checksum else 0
    return 16 * math.prod(sharding.chunks_per_shard) + checksum_bytes


def _load_shard(path: str, sharding: Sharding, metadata: Blob) -> Shard:
    size = _index_bytes(sharding)
    try:
        blob = metadata.fs.open_at(path, -size if sharding.index_at_end else 0, size)
    finally:
        metadata.check()  # new chunks must never be read by an old layout
    if blob.size_bytes < size:
        raise EOFError(f"is truncated: {path} is too short for its index")
    offset = blob.size_bytes - size if sharding.index_at_end else 0
    index = blob.fetch([offset], [size]).read(offset, size)  # the hint keeps the kernel from reading ahead
    if sharding.index_has_checksum:
        index = check_crc32c(index)
    return Shard(blob, np.frombuffer(index, "<i8").reshape(*sharding.chunks_per_shard, 2))


class PlannedZarrArray(ChunkedArray, ZarrArray):
    def __init__(self, folder: str, layout: PlainLayout, metadata: Blob, attrs: dict[str, Any]) -> None:
        sharding = layout.sharding
        if sharding and _index_bytes(sharding) > MAX_INDEX_BYTES:
            raise ValueError("claims more chunks in a shard than the limit of 16 million")
        per_shard = sharding.chunks_per_shard if sharding else (1,) * len(layout.shape)
        super().__init__(layout.shape, layout.dtype, layout.chunks, per_shard, layout.pipeline)
        self._folder, self._layout, self._metadata, self._attrs = folder, layout, metadata, attrs
        self._shards: dict[Shape, Held[Shard]] = {}
        self._opening_bytes = most_stored_bytes(self._chunk_bytes)
        self._has_every_file = expects_every_file(layout, attrs)

    def expect_every_chunk(self) -> None:
        self._has_every_file = True

    def _path(self, coordinates: Shape) -> str:
        return f"{self._folder}/{self._layout.key(coordinates)}"

    def plan(self, box: Box) -> ReadPlan:
        try:
            return super().plan(box)
        finally:
            if self._layout.sharding is None:  # shards stay open, and so notice a change themselves
                self._metadata.check()

    def _are_unopened(self, places: list[Shape]) -> bool:
        return any(place not in self._shards for place in places)

    def shard(self, coordinates: Shape) -> Shard | None:
        sharding = self._layout.sharding
        try:
            if sharding is None:
                blob = self._metadata.fs.open_at(self._path(coordinates), 0, self._opening_bytes)
                return Shard(blob, np.array([0, blob.size_bytes]).reshape(*self.chunks_per_shard, 2))
            held = self._shards.get(coordinates)
            if held is None:
                if len(self._shards) >= _MAX_KNOWN_SHARDS:
                    self._shards.clear()
                load = functools.partial(_load_shard, self._path(coordinates), sharding, self._metadata)
                weight = _index_bytes(sharding) + _SHARD_OVERHEAD_BYTES
                held = self._shards.setdefault(coordinates, Held(CHUNK_INDEX_BYTES, load, weight))
            return held.get()
        except FileNotFoundError:
            refuse_broken_link(self._metadata.fs, self._folder, self._layout.key(coordinates))
        if self._has_every_file:
            raise ValueError(LOST)
        return None

    def fill_value(self) -> Any:
        return self._layout.fill_value

    def attrs(self) -> dict[str, Any]:
        return public_attrs(self._attrs)
