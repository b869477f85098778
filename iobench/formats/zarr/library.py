"""The zarr arrays that zarr-python reads. Importing this module imports zarr, which is slow."""

import asyncio
import itertools
import json
import math
import posixpath
import warnings
from typing import Any

import zarr
from zarr.core.buffer.cpu import Buffer

from iobench.formats import codecs
from iobench.formats.archives import drain
from iobench.formats.base import StoredArray
from iobench.formats.chunked import check_chunks
from iobench.formats.zarr.completeness import MAYBE_LOST, expects_every_file, public_attrs, refuse_broken_link
from iobench.formats.zarr.entries import Entries
from iobench.formats.zarr.metadata import recognise
from iobench.formats.zarr.planned import MAX_INDEX_BYTES
from iobench.items import Array, Box, array_info
from iobench.ranges.files import File
from iobench.ranges.grid import grid_shape
from iobench.ranges.pools import LIBRARY_HANDLES, Held

_WIDEST_ELEMENT_BYTES = 16  # a filter may store values in another type


def _open(store: Any, name: str = "", **options: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # remarks on codecs outside the specification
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


class _Expanded(dict[str, Any]):
    """An array's metadata without its compressors, and its chunks as they then would be.

    zarr-python would expand a chunk whole before it looks at the size.
    """

    def __init__(self, entries: Entries, name: str, metadata: dict[str, Any], array: Any) -> None:
        metadata, self._codecs = _without_compressors(metadata)
        self._entries, self._name = entries, name
        element_bytes = _WIDEST_ELEMENT_BYTES if array.filters else array.dtype.itemsize
        self._most_bytes = codecs.most_stored_bytes(math.prod(array.chunks) * element_bytes)
        document = ".zarray" if metadata["zarr_format"] == 2 else "zarr.json"
        super().__init__({document: Buffer.from_bytes(json.dumps(metadata).encode())})

    def __missing__(self, key: str) -> Any:
        entries, key = self._entries, posixpath.join(self._name, key)
        found = None if key.endswith(".zattrs") else entries.read(key, self._most_bytes)
        if found is None:
            if not entries.archive:
                refuse_broken_link(entries.path, key)
            raise KeyError(key)
        data = found[0]
        for name in self._codecs:
            data = codecs.expand(name, data, self._most_bytes)
        return Buffer.from_bytes(data)


class _ThreadedStore(zarr.storage.MemoryStore):
    """Fetches the chunks of a read side by side, as zarr-python's own stores do."""

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        try:
            return await asyncio.to_thread(self._store_dict.__getitem__, key)
        except KeyError:
            return None


class LibraryArray(StoredArray):
    def __init__(
        self, entries: Entries, name: str, metadata: dict[str, Any], document: File, attrs: dict[str, Any]
    ) -> None:
        if "pickle" in json.dumps([metadata.get(key) for key in ("codecs", "compressor", "filters")]):
            raise ValueError("is stored as a pickle, and pickled data is never loaded")
        self._entries, self._name, self._document, self._attrs = entries, name, document, attrs
        version = metadata["zarr_format"]
        key = ".zarray" if version == 2 else "zarr.json"
        array = _open({key: Buffer.from_bytes(json.dumps(metadata).encode())}, zarr_format=version)
        self.info = array_info(array.shape, array.dtype)
        check_chunks(array.chunks, array.dtype)
        self.chunks = tuple(array.chunks)
        self.codec = "+".join(type(codec).__name__.lower() for codec in array.compressors) or None
        if "sharding_indexed" in json.dumps(metadata.get("codecs")):
            if 16 * math.prod(grid_shape(array.shards or self.chunks, self.chunks)) > MAX_INDEX_BYTES:
                raise ValueError("claims more chunks in a shard than the limit of 16 million")
            self._array = Held(LIBRARY_HANDLES, lambda: open_plainly(entries, name))
        else:
            chunks = _Expanded(entries, name, metadata, array)
            store = _ThreadedStore(chunks, read_only=True)
            self._array = Held(LIBRARY_HANDLES, lambda: _open(store, zarr_format=version))
        layout = recognise(metadata)
        if (layout or not array.shape) and expects_every_file(layout, attrs) and self._has_gap(array):
            self.caveats = (MAYBE_LOST,)

    def _has_gap(self, array: Any) -> bool:
        """A conversion's array is read here only if it has been zipped, or is a scalar."""
        grid = grid_shape(array.shape, array.shards or array.chunks)
        if not self._entries.archive:
            key = posixpath.join(self._name, array.metadata.encode_chunk_key(()))
            return self._entries.read(key, MAX_INDEX_BYTES) is None
        present = set(self._entries.zipped_keys(self._name))
        if not 0 < math.prod(grid) <= len(present):
            return 0 not in grid
        return not present.issuperset(
            map(array.metadata.encode_chunk_key, itertools.product(*map(range, grid)))
        )

    def read(self, box: Box, out: Array) -> None:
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
