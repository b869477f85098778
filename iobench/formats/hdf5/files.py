"""Listing an HDF5 file, and choosing how each of its datasets is read."""

import functools
import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from iobench.formats.base import Container, Finish, Listing, StoredArray
from iobench.formats.chunked import ABSENT, ChunkedArray, Shard, check_chunks
from iobench.formats.contiguous import ContiguousArray
from iobench.items import Array, Box, DType, Shape, array_info
from iobench.ranges.files import File
from iobench.ranges.grid import grid_shape
from iobench.ranges.pools import CHUNK_INDEX_BYTES, LIBRARY_HANDLES, Held

_FILTERS = {1: "zlib", 2: "shuffle", 32001: "blosc", 32015: "zstd"}
# Listing more chunks than this takes longer than h5py's own look-ups would.
_MAX_INDEXED_CHUNKS = 2**20
_MATLAB_INTERNALS = (b"#refs#", b"#subsystem#")

Lookup = Callable[[], Any]
"""Returns an `h5py.Dataset`."""


def open_with_h5py(path: str) -> Any:
    import h5py
    import hdf5plugin  # noqa: F401 (registers its filters)

    try:
        return h5py.File(path, "r")
    except OSError as error:
        # Some mounts cannot lock, and all handles of a file in one process must agree on locking.
        if isinstance(error, BlockingIOError) or "lock" not in str(error).replace("block", ""):
            raise
        return h5py.File(path, "r", locking=False)


@functools.lru_cache(maxsize=256)
def _decode_type(encoded: bytes) -> tuple[DType, bool]:
    """Return a type's dtype, and whether its bytes on disk are numpy's own."""
    import h5py

    stored = h5py.h5t.decode(encoded)
    return stored.dtype, stored.dtype.kind in "biufc" and stored == h5py.h5t.py_create(
        stored.dtype, logical=True
    )


def _attrs(lookup: Lookup) -> dict[str, Any]:
    return dict(lookup().attrs)


class _LibraryArray(StoredArray):
    def __init__(self, lookup: Lookup, file: File) -> None:
        self._dataset, self._file = Held(LIBRARY_HANDLES, lookup), file
        dataset = self._dataset.get()
        self.info = array_info(dataset.shape, dataset.dtype)
        check_chunks(dataset.chunks or (), dataset.dtype)
        self.chunks, self.codec = dataset.chunks, dataset.compression
        if dataset.is_virtual:
            self._check_sources(dataset)

    @staticmethod
    def _check_sources(dataset: Any) -> None:
        """HDF5 reads the fill value in place of a virtual dataset's missing source."""
        folder = os.path.dirname(dataset.file.filename)
        for name in {source.file_name for source in dataset.virtual_sources()}:
            places = (name, os.path.join(folder, name), os.path.join(folder, os.path.basename(name)))
            if "%" not in name and not any(map(os.path.exists, places)):
                raise FileNotFoundError(f"is a virtual dataset whose source {name} is missing")

    def read(self, box: Box, out: Array) -> None:
        self._file.check()
        out[...] = self._dataset.get()[box]

    def attrs(self) -> dict[str, Any]:
        return _attrs(self._dataset.get)


class _PartlyFilteredError(Exception):
    """A chunk skipped only some of its filters."""


def _load_index(lookup: Lookup, file: File, grid: Shape, filter_count: int) -> Shard:
    dataset = lookup()
    chunks: list[Any] = []
    dataset.id.chunk_iter(chunks.append)
    table = np.full((*grid, 2), ABSENT, np.int64)
    if chunks:
        corners, _, offsets, sizes = zip(*chunks)
        table[tuple((np.array(corners) // dataset.chunks).T)] = np.column_stack((offsets, sizes))
    all_filters = (1 << filter_count) - 1
    skipping = [chunk for chunk in chunks if chunk.filter_mask & all_filters]
    if any(~chunk.filter_mask & all_filters for chunk in skipping):
        raise _PartlyFilteredError
    return Shard(file, table, frozenset(chunk.byte_offset for chunk in skipping))


class _PlannedChunks(ChunkedArray):
    def __init__(self, lookup: Lookup, file: File, shape: Shape, dtype: DType, settings: Any) -> None:
        chunks = settings.get_chunk()
        grid = grid_shape(shape, chunks)
        pipeline = tuple(_FILTERS[settings.get_filter(n)[0]] for n in range(settings.get_nfilters()))
        super().__init__(shape, dtype, chunks, grid, pipeline)
        self._lookup, self._file = lookup, file
        load = functools.partial(_load_index, lookup, file, grid, len(pipeline))
        self._index = Held(CHUNK_INDEX_BYTES, load, 16 * math.prod(grid) + 1024)
        self._fallback: StoredArray | None = None

    def announce(self, box: Box) -> Finish:
        if self._fallback is None:
            try:
                return super().announce(box)
            except _PartlyFilteredError:
                self._fallback = _LibraryArray(self._lookup, self._file)
        return self._fallback.announce(box)

    def shard(self, coordinates: Shape) -> Shard:
        return self._index.get()

    @functools.cached_property
    def _fill_value(self) -> Any:
        return self._lookup().fillvalue

    def fill_value(self) -> Any:
        return self._fill_value

    def attrs(self) -> dict[str, Any]:
        return _attrs(self._lookup)


def _has_plain_chunks(dataset: Any, settings: Any, shape: Shape, item_bytes: int) -> bool:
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


def _look_up(owner: "weakref.ref[Hdf5File]", file: File, name: str) -> Any:
    """Arrays do not keep their file open in h5py, where it would block a later writer."""
    file.check()  # offsets from a newer file must never meet the bytes of the old one
    container = owner()
    return (container.h5.get() if container else open_with_h5py(file.path))[name]


def _open_unchanged(file: File) -> Any:
    file.check()
    h5 = open_with_h5py(file.path)
    # HDF5 checks this only if the process does not have the file open yet, and reads zeros past the end.
    if h5.id.get_filesize() > file.size_bytes + h5.userblock_size and h5.mode == "r":
        raise EOFError("is truncated: it is shorter than its header states")
    return h5


class Hdf5File(Container):
    def __init__(self, path: str) -> None:
        self._file = file = File(path)
        self.h5 = Held(LIBRARY_HANDLES, lambda: _open_unchanged(file))
        self._has_user_block = bool(self.h5.get().userblock_size)
        self._stamp = file.stamp

    def attrs(self) -> dict[str, Any]:
        return _attrs(self.h5.get)

    def listing(self) -> Listing:
        listing = Listing()
        self._list_group(self.h5.get()["/"].id, "", [], listing)
        return listing

    def _list_group(self, group: Any, prefix: str, ancestors: list[Any], listing: Listing) -> None:
        import h5py

        links: list[bytes] = []
        group.links.iterate(links.append)
        for link in links:
            if link in _MATLAB_INTERNALS:
                continue
            name = prefix + os.fsdecode(link)
            try:
                node = h5py.h5o.open(group, link)
            except (KeyError, OSError, RuntimeError):
                if group.links.get_info(link).type == h5py.h5l.TYPE_HARD:
                    listing.names.append(name)  # damage: reading it must fail aloud
                else:
                    listing.skipped[name] = "is a broken link: its target is missing"
                continue
            if isinstance(node, h5py.h5g.GroupID) and node != group and node not in ancestors:
                self._list_group(node, f"{name}/", [*ancestors, group], listing)
            elif isinstance(node, h5py.h5d.DatasetID):
                try:
                    if (shape := node.shape) is None:
                        raise ValueError("has a null dataspace, which holds no array")
                    dtype, is_plain = _decode_type(node.get_type().encode())
                    array_info((), dtype)
                    listing.names.append(name)
                except (TypeError, ValueError) as error:
                    listing.skipped[name] = str(error)
                    continue
                if is_plain and self._has_own_offsets(node) and (offset := node.get_offset()) is not None:
                    listing.hints[name] = " ".join(map(str, (self._stamp, dtype.str, offset, *shape)))

    def _has_own_offsets(self, dataset: Any) -> bool:
        """An external link leads into another file, and the offsets of a user block vary by version."""
        return not self._has_user_block and dataset.fileno == self.h5.get().id.fileno

    def _lookup(self, name: str) -> Lookup:
        return functools.partial(_look_up, weakref.ref(self), self._file, name)

    def _contiguous(self, name: str, offset: int, shape: Shape, dtype: DType) -> StoredArray:
        return ContiguousArray(
            self._file, offset, shape, dtype, attrs=functools.partial(_attrs, self._lookup(name))
        )

    def open_hinted(self, name: str, hint: str) -> StoredArray:
        """Looking a dataset up again would cost several times what reading a crop of it does."""
        stamp, dtype, offset, *shape = hint.split()
        if stamp != self._stamp:
            return self.open(name)
        return self._contiguous(name, int(offset), tuple(map(int, shape)), np.dtype(dtype))

    def open(self, name: str) -> StoredArray:
        import h5py

        dataset, lookup = h5py.h5d.open(self.h5.get().id, os.fsencode(name)), self._lookup(name)
        dtype, is_plain = _decode_type(dataset.get_type().encode())
        if is_plain and self._has_own_offsets(dataset):
            shape = dataset.shape
            offset = dataset.get_offset()
            if offset is not None:
                return self._contiguous(name, offset, shape, dtype)
            settings = dataset.get_create_plist()
            if _has_plain_chunks(dataset, settings, shape, dtype.itemsize):
                return _PlannedChunks(lookup, self._file, shape, dtype, settings)
        return _LibraryArray(lookup, self._file)
