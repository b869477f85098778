"""The datasets that are not one byte range of their file: chunked ones, and those that h5py reads."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from iobench.core.errors import UnavailableError
from iobench.core.grid import grid_shape
from iobench.core.items import MAX_AXES, Array, Box, DType, Shape, array_info
from iobench.formats.base import StoredArray
from iobench.formats.chunked import ABSENT, ChunkedArray, Shard, check_chunks
from iobench.formats.codecs import most_stored_bytes
from iobench.formats.hdf5.filters import BLOSC, require_filters
from iobench.formats.hdf5.links import raw_storage
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan
from iobench.storage.pools import CHUNK_INDEX_BYTES, LIBRARY_HANDLES, Held

_FILTERS = {1: "zlib", 2: "shuffle", BLOSC: "blosc", 32015: "zstd"}
# Listing more chunks than this takes longer than h5py's own look-ups would.
_MAX_INDEXED_CHUNKS = 2**20
_MAX_WEIGHED_CHUNKS = 2**12

Lookup = Callable[[], Any]
"""Returns an `h5py.Dataset`."""


def attrs_of(lookup: Lookup) -> dict[str, Any]:
    return dict(lookup().attrs)


def _check_stored_size(dataset: Any) -> None:
    """HDF5's filters expand a chunk without limit, but one that is stored larger than it may be is wrong."""
    count = math.prod(grid_shape(dataset.shape, dataset.chunks))
    most_bytes = count * most_stored_bytes(math.prod(dataset.chunks) * dataset.id.get_type().get_size())
    if 0 < count <= _MAX_WEIGHED_CHUNKS and dataset.id.get_storage_size() > most_bytes:
        raise ValueError("has a corrupt chunk: it is larger than its shape allows")


class LibraryArray(StoredArray):
    def __init__(self, lookup: Lookup, blob: Blob, dtype: DType) -> None:
        self._dataset, self._blobs = Held(LIBRARY_HANDLES, lookup), [blob]
        dataset = self._dataset.get()
        shape, element = dataset.shape, dataset.dtype
        self._rank = len(shape)
        while element.subdtype:
            shape, element = shape + element.shape, element.base
        self.info = array_info(shape, dtype)
        self.codec = dataset.compression
        if chunks := dataset.chunks:
            self.chunks = chunks + shape[self._rank :]
            check_chunks(self.chunks, dtype)
            _check_stored_size(dataset)
        elif 0 < dataset.id.get_storage_size() < dataset.size * dataset.id.get_type().get_size():
            raise EOFError(f"is corrupt: it is too short for its shape {shape}")
        for path, size_bytes in raw_storage(dataset.id, dataset.id.get_create_plist()):
            if blob.local_path is None:
                raise UnavailableError(
                    f"{blob.path}: keeps its values in {path}, and HDF5 reads only local ones"
                )
            try:
                self._blobs.append(blob.fs.open(path).release())
            except FileNotFoundError as error:
                raise ValueError(f"keeps its values in {path}, which is missing") from error
            if self._blobs[-1].size_bytes < size_bytes:  # HDF5 would read zeros
                raise EOFError(f"is truncated: {path} holds its values, and needs {size_bytes:,} bytes")

    def read(self, box: Box, out: Array) -> None:
        for blob in self._blobs:
            blob.check()
        try:
            values = self._dataset.get()[box[: self._rank]]
        except OSError:
            require_filters(self._dataset.get())
            for blob in self._blobs[1:]:  # HDF5 does not say why it could not open one
                blob.fs.open(blob.path).head(1)
            raise
        if len(box) > self._rank:
            values = values[(..., *box[self._rank :])]
        if values.dtype.names:
            out.real, out.imag = values["real"], values["imag"]
        else:
            out[...] = values

    def attrs(self) -> dict[str, Any]:
        return attrs_of(self._dataset.get)


class EmptyMatrix(StoredArray):
    """MATLAB stores the shape of an empty matrix in place of its values."""

    def __init__(self, lookup: Lookup, dtype: str) -> None:
        dataset, self._lookup = lookup(), lookup
        if dataset.ndim != 1 or dataset.size > MAX_AXES or dataset[...].all():
            raise ValueError("is marked as an empty MATLAB matrix, but does not hold the shape of one")
        self.info = array_info(dataset[...][::-1], np.dtype(dtype))

    def read(self, box: Box, out: Array) -> None:
        """It has no box that is not empty."""

    def attrs(self) -> dict[str, Any]:
        return attrs_of(self._lookup)


class _Index(NamedTuple):
    shard: Shard
    plain_shape: Shape
    """The corner of the array in which every chunk went through all of the filters or none."""


def _load_index(lookup: Lookup, blob: Blob, grid: Shape, filter_count: int) -> _Index:
    dataset = lookup()
    shape, sides = dataset.shape, dataset.chunks
    chunks: list[Any] = []
    dataset.id.chunk_iter(chunks.append)
    table = np.full((*grid, 2), ABSENT, np.int64)
    if chunks:
        corners, _, offsets, sizes = zip(*chunks)
        table[tuple((np.array(corners) // sides).T)] = np.column_stack((offsets, sizes))
    all_filters = (1 << filter_count) - 1
    skipping = [chunk for chunk in chunks if chunk.filter_mask & all_filters]
    shard = Shard(blob, table, frozenset(chunk.byte_offset for chunk in skipping))
    if any(~chunk.filter_mask & all_filters for chunk in skipping):
        return _Index(shard, (0,) * len(shape))
    # A writer may leave the chunks that cross the array's edge unfiltered, and h5py does not tell.
    raw_bytes = math.prod(sides) * dataset.dtype.itemsize
    for axis, (size, side) in enumerate(zip(shape, sides)):
        edge = table.take(-1, axis).reshape(-1, 2)
        if filter_count and size % side and set(edge[edge[:, 1] == raw_bytes, 0].tolist()) - shard.unencoded:
            return _Index(shard, tuple(size - size % side for size, side in zip(shape, sides)))
    return _Index(shard, shape)


class PlannedChunks(ChunkedArray):
    def __init__(self, lookup: Lookup, blob: Blob, shape: Shape, dtype: DType, settings: Any) -> None:
        chunks = settings.get_chunk()
        grid = grid_shape(shape, chunks)
        pipeline = tuple(_FILTERS[settings.get_filter(n)[0]] for n in range(settings.get_nfilters()))
        super().__init__(shape, dtype, chunks, grid, pipeline)
        self._lookup, self._blob = lookup, blob
        load = functools.partial(_load_index, lookup, blob, grid, len(pipeline))
        self._index = Held(CHUNK_INDEX_BYTES, load, 16 * math.prod(grid) + 1024)
        self._fallback: StoredArray | None = None
        self._fill_value = None

    def plan(self, box: Box) -> ReadPlan:
        plain_shape = self._index.get().plain_shape
        if plain_shape == self.info.shape or all(axis.stop <= size for axis, size in zip(box, plain_shape)):
            return super().plan(box)
        self._fallback = self._fallback or LibraryArray(self._lookup, self._blob, self.info.dtype)
        return self._fallback.plan(box)

    def shard(self, coordinates: Shape) -> Shard:
        return self._index.get().shard

    def fill_value(self) -> Any:
        if self._fill_value is None:
            self._fill_value = self._lookup().fillvalue
        return self._fill_value

    def attrs(self) -> dict[str, Any]:
        return attrs_of(self._lookup)


def has_plain_chunks(dataset: Any, settings: Any, shape: Shape, item_bytes: int) -> bool:
    import h5py

    if settings.get_layout() != h5py.h5d.CHUNKED or not hasattr(h5py.h5d.DatasetID, "chunk_iter"):
        return False
    # HDF5 lists such chunks under other coordinates than it reads them from.
    unlimited = [size == h5py.h5s.UNLIMITED for size in dataset.get_space().get_simple_extent_dims(True)]
    if sum(unlimited) == 1 and not unlimited[0]:
        return False
    for place in range(settings.get_nfilters()):
        code, _, values, _ = settings.get_filter(place)
        if code not in _FILTERS or (_FILTERS[code] == "shuffle" and (place or values != (item_bytes,))):
            return False
    return 0 < math.prod(grid_shape(shape, settings.get_chunk())) <= _MAX_INDEXED_CHUNKS
