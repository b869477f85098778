"""The zarr arrays that zarr-python reads. Importing this module imports zarr, which is slow."""

import asyncio
import itertools
import json
import math
import posixpath
import warnings
from collections.abc import Callable
from typing import Any

import zarr
from zarr.abc.store import Store as ZarrStore
from zarr.core.buffer.cpu import Buffer

from iobench.core.grid import grid_shape
from iobench.core.items import Array, Box, array_info
from iobench.formats import codecs
from iobench.formats.archives import drain
from iobench.formats.base import StoredArray
from iobench.formats.chunked import check_chunks
from iobench.formats.zarr.completeness import LOST, ZarrArray, expects_every_file, public_attrs
from iobench.formats.zarr.entries import Entries
from iobench.formats.zarr.metadata import recognise
from iobench.formats.zarr.planned import MAX_INDEX_BYTES
from iobench.storage.base import Blob
from iobench.storage.overlap import taking_turns
from iobench.storage.pools import LIBRARY_HANDLES, Held

_AnyStore: Any = ZarrStore
_WIDEST_ELEMENT_BYTES = 16  # a filter may store values in another type


def _open(store: Any, name: str = "", **options: Any) -> Any:
    # It remarks on codecs outside the specification. Filters are shared by all threads.
    with taking_turns(warnings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="zarr|numcodecs|asyncio|iobench.formats.zarr")
        return zarr.open_array(store, path=name, mode="r", **options)


def open_plainly(entries: Entries, name: str) -> Any:
    if entries.archive:
        return _open(zarr.storage.ZipStore(entries.path, mode="r"), entries.inner_path(name))
    return _open(zarr.storage.LocalStore(entries.path, read_only=True), name)


def _without_compressors(metadata: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Split off the last codecs, as far as they can be undone within a limit. Those come last first."""
    is_v2 = metadata["zarr_format"] == 2
    kept = [*(metadata.get("filters") or ()), metadata["compressor"]] if is_v2 else list(metadata["codecs"])
    kept, names = [codec for codec in kept if codec is not None], []
    while kept and isinstance(kept[-1], dict):
        name = kept[-1]["id" if is_v2 else "name"].removeprefix("numcodecs.")
        settings = kept[-1].get("configuration", kept[-1])
        if name not in codecs.BOUNDED or settings.get("format") == 3 or "location" in settings:
            break  # raw LZMA, or a checksum that may come first
        names.append(name)
        kept.pop()
    return metadata | ({"filters": kept or None, "compressor": None} if is_v2 else {"codecs": kept}), names


class _Chunks(_AnyStore):  # type: ignore[misc]
    """Serves zarr-python one array: its metadata from memory, and each chunk through a function."""

    def __init__(
        self, metadata: dict[str, Any], read: Callable[[str, Any], bytes | None] | None = None
    ) -> None:
        super().__init__(read_only=True)
        self._metadata, self._read = metadata, read

    def array(self) -> Any:
        return _open(self, zarr_format=self._metadata["zarr_format"])

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        if key in (".zarray", "zarr.json"):
            return Buffer.from_bytes(json.dumps(self._metadata).encode())
        if key == ".zattrs" or self._read is None:
            return None
        data = await asyncio.to_thread(self._read, key, byte_range)  # side by side, as in zarr's own stores
        return None if data is None else Buffer.from_bytes(data)


_Chunks.__abstractmethods__ = frozenset()  # reading an array needs only `get`


def _expanded(entries: Entries, name: str, metadata: dict[str, Any], array: Any) -> _Chunks:
    """Undo the compressors here, as zarr-python would expand a chunk whole before it looks at the size."""
    metadata, compressors = _without_compressors(metadata)
    element_bytes = _WIDEST_ELEMENT_BYTES if array.filters else array.dtype.itemsize
    most_bytes = codecs.most_stored_bytes(math.prod(array.chunks) * element_bytes)

    def read(key: str, byte_range: None) -> bytes | None:
        if (found := entries.read(posixpath.join(name, key), most_bytes)) is None:
            return None
        data = found[0]
        for compressor in compressors:
            data = codecs.expand(compressor, data, most_bytes)
        return data

    return _Chunks(metadata, read)


def _in_ranges(entries: Entries, name: str, metadata: dict[str, Any]) -> _Chunks:
    def read(key: str, wanted: Any) -> bytes | None:
        if (found := entries.open(posixpath.join(name, key))) is None:
            return None
        with found[0] as stream:
            size_bytes = found[1]
            start = getattr(wanted, "start", size_bytes - getattr(wanted, "suffix", size_bytes))
            stream.seek(start := min(max(0, start), size_bytes))
            return stream.read(min(getattr(wanted, "end", size_bytes), size_bytes) - start)

    return _Chunks(metadata, read)


class LibraryArray(StoredArray, ZarrArray):
    def __init__(
        self, entries: Entries, name: str, metadata: dict[str, Any], document: Blob, attrs: dict[str, Any]
    ) -> None:
        if "pickle" in json.dumps([metadata.get(key) for key in ("codecs", "compressor", "filters")]):
            raise ValueError("is stored as a pickle, and pickled data is never loaded")
        self._entries, self._name, self._document, self._attrs = entries, name, document, attrs
        array = _Chunks(metadata).array()
        self.info = array_info(array.shape, array.dtype)
        check_chunks(array.chunks, array.dtype)
        self.chunks = tuple(array.chunks)
        self.codec = "+".join(type(codec).__name__.lower() for codec in array.compressors) or None
        if "sharding_indexed" in json.dumps(metadata.get("codecs")):
            if 16 * math.prod(grid_shape(array.shards or self.chunks, self.chunks)) > MAX_INDEX_BYTES:
                raise ValueError("claims more chunks in a shard than the limit of 16 million")
            chunks = _in_ranges(entries, name, metadata)
        else:
            chunks = _expanded(entries, name, metadata, array)
        self._array = Held(LIBRARY_HANDLES, chunks.array)
        layout, self._is_incomplete = recognise(metadata), False
        if (layout or not array.shape) and expects_every_file(layout, attrs):
            self.expect_every_chunk()

    def expect_every_chunk(self) -> None:
        self._is_incomplete = self._has_gap(self._array.get())

    def _has_gap(self, array: Any) -> bool:
        """A conversion's array is read here only if it has been zipped, or is a scalar."""
        grid = grid_shape(array.shape, array.shards or array.chunks)
        if not self._entries.archive:
            key = posixpath.join(self._name, array.metadata.encode_chunk_key(()))
            return not array.shape and self._entries.read(key, MAX_INDEX_BYTES) is None
        present = set(self._entries.zipped_keys(self._name))
        if not 0 < math.prod(grid) <= len(present):
            return 0 not in grid
        return not present.issuperset(
            map(array.metadata.encode_chunk_key, itertools.product(*map(range, grid)))
        )

    def read(self, box: Box, out: Array) -> None:
        if self._is_incomplete:
            raise ValueError(LOST)
        try:
            out[...] = self._array.get()[box]
        finally:
            self._document.check()  # new chunks must never be read by an old layout

    def check(self) -> None:
        """A part of a shard is read without the checksum that a zip file has for all of it."""
        if (archive := self._entries.archive) and self._array.get().shards:
            for key in self._entries.zipped_keys(self._name):
                with archive.get().open(self._entries.inner_path(posixpath.join(self._name, key))) as stream:
                    drain(stream)

    def attrs(self) -> dict[str, Any]:
        return public_attrs(self._attrs)
