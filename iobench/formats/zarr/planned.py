"""A zarr array in a folder, on the planned path."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from iobench.formats.base import Finish
from iobench.formats.chunked import ChunkedArray, Shard
from iobench.formats.codecs import check_crc32c
from iobench.formats.zarr.metadata import PlainLayout, Sharding
from iobench.items import Box, Shape
from iobench.ranges.files import File
from iobench.ranges.pools import CHUNK_INDEX_BYTES, Held

COMPLETE_ATTRIBUTE = "iobench_complete"
"""Marks arrays whose every chunk was written, where a missing one is damage and not the fill value."""
MAX_INDEX_BYTES = 2**28
_MAX_KNOWN_SHARDS = 16384
_SHARD_OVERHEAD_BYTES = 1024


def _index_bytes(sharding: Sharding) -> int:
    return 16 * math.prod(sharding.chunks_per_shard) + 4 * sharding.index_has_checksum


def _load_shard(path: str, sharding: Sharding, metadata: File) -> Shard:
    metadata.check()  # new chunks must never be read by an old layout
    file = File(path)
    size = _index_bytes(sharding)
    if file.size_bytes < size:
        raise EOFError(f"is truncated: {path} is too short for its index")
    offset = file.size_bytes - size if sharding.index_at_end else 0
    handle = file.handle()
    handle.announce(offset, size)  # keeps the kernel from reading ahead into chunks
    index = handle.read(offset, size)
    if sharding.index_has_checksum:
        index = check_crc32c(index)
    return Shard(file, np.frombuffer(index, "<i8").reshape(*sharding.chunks_per_shard, 2))


class PlannedZarrArray(ChunkedArray):
    def __init__(
        self, folder: str, layout: PlainLayout, metadata: File, attrs: Callable[[], dict[str, Any]]
    ) -> None:
        sharding = layout.sharding
        if sharding and _index_bytes(sharding) > MAX_INDEX_BYTES:
            raise ValueError("claims more chunks in a shard than the limit of 16 million")
        per_shard = sharding.chunks_per_shard if sharding else (1,) * len(layout.shape)
        super().__init__(layout.shape, layout.dtype, layout.chunks, per_shard, layout.pipeline)
        self._folder, self._layout, self._metadata, self._attrs = folder, layout, metadata, attrs
        self._shards: dict[Shape, Held[Shard]] = {}

    def _path(self, coordinates: Shape) -> str:
        layout = self._layout
        return f"{self._folder}/{layout.key_prefix}{layout.separator.join(map(str, coordinates))}"

    def announce(self, box: Box) -> Finish:
        if self._layout.sharding is None:  # shards stay open, and so notice a change themselves
            self._metadata.check()
        return super().announce(box)

    def shard(self, coordinates: Shape) -> Shard | None:
        sharding = self._layout.sharding
        try:
            if sharding is None:
                file = File(self._path(coordinates))
                return Shard(file, np.array([0, file.size_bytes]).reshape(*self.chunks_per_shard, 2))
            held = self._shards.get(coordinates)
            if held is None:
                if len(self._shards) >= _MAX_KNOWN_SHARDS:
                    self._shards.clear()
                load = functools.partial(_load_shard, self._path(coordinates), sharding, self._metadata)
                weight = _index_bytes(sharding) + _SHARD_OVERHEAD_BYTES
                held = self._shards[coordinates] = Held(CHUNK_INDEX_BYTES, load, weight)
            return held.get()
        except FileNotFoundError:
            path = self._path(coordinates)
            if self._is_complete or os.path.islink(path) or not os.path.isdir(self._folder):
                raise FileNotFoundError(f"is damaged: {path} is missing") from None
            return None

    @functools.cached_property
    def _is_complete(self) -> bool:
        return COMPLETE_ATTRIBUTE in self._attrs()

    def fill_value(self) -> Any:
        if self._is_complete:
            raise ValueError("is damaged: a chunk is missing")
        return self._layout.fill_value

    def attrs(self) -> dict[str, Any]:
        return {name: value for name, value in self._attrs().items() if name != COMPLETE_ATTRIBUTE}
