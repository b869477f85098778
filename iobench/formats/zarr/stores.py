"""Finding the arrays of a zarr store. Each is described on its own, so that an odd one hides no other."""

import dataclasses
import json
import os
import posixpath
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from iobench.formats.archives import SharedZipFile
from iobench.formats.base import Container, Listing, StoredArray
from iobench.formats.chunked import check_chunks
from iobench.formats.packing import packing_in
from iobench.formats.zarr.metadata import recognise
from iobench.formats.zarr.planned import PlannedZarrArray
from iobench.items import Array, Box, array_info
from iobench.ranges.files import File
from iobench.ranges.pools import LIBRARY_HANDLES, Held

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
_UNSET: tuple[Any, ...] = (None, 0, [0, 0], [])


def _library_store(path: str) -> Any:
    import zarr

    if os.path.isdir(path):
        return zarr.storage.LocalStore(path, read_only=True)
    return zarr.storage.ZipStore(path, mode="r")


def _library_array(store: Any, name: str) -> Any:
    import zarr

    with warnings.catch_warnings(action="ignore"):  # remarks on codecs outside the specification
        return zarr.open_array(store, path=name, mode="r")


def open_with_library(path: str, name: str) -> Any:
    return _library_array(_library_store(path), ZarrStore(path).inner_path(name))


class _LibraryArray(StoredArray):
    def __init__(self, store: Held[Any], name: str, metadata: File | None) -> None:
        self._metadata = metadata
        self._array = Held(LIBRARY_HANDLES, lambda: _library_array(store.get(), name))
        array = self._array.get()
        self.info = array_info(array.shape, array.dtype)
        check_chunks(array.chunks, array.dtype)
        self.chunks = tuple(array.chunks)
        self.codec = "+".join(type(codec).__name__.lower() for codec in array.compressors) or None

    def read(self, box: Box, out: Array) -> None:
        if self._metadata:
            self._metadata.check()
        out[...] = self._array.get()[box]

    def attrs(self) -> dict[str, Any]:
        return dict(self._array.get().attrs)


class ZarrStore(Container):
    def __init__(self, path: str) -> None:
        self._path = path
        self._library_store = Held(LIBRARY_HANDLES, lambda: _library_store(path))
        self._archive = None if os.path.isdir(path) else Held(LIBRARY_HANDLES, lambda: SharedZipFile(path))
        # A store that was zipped from outside has its root one folder down.
        nodes = self._zipped_nodes()
        self._root = posixpath.commonpath(nodes) if nodes else ""

    def inner_path(self, name: str) -> str:
        return posixpath.join(self._root, name).rstrip("/")

    def _zipped_nodes(self) -> list[str]:
        members = map(posixpath.split, self._archive.get().namelist() if self._archive else ())
        return sorted({folder for folder, name in members if name in METADATA_FILES})

    def _json(self, name: str, file_name: str) -> Any:
        inner = posixpath.join(self.inner_path(name), file_name)
        try:
            if self._archive:
                return json.loads(self._archive.get().read(inner))
            with open(os.path.join(self._path, inner), "rb") as stream:
                return json.load(stream)
        except (FileNotFoundError, KeyError):
            return None
        except ValueError as error:
            raise ValueError(f"has a corrupt or truncated {file_name}: {error}") from error

    def _array_metadata(self, name: str) -> Any:
        metadata = self._json(name, "zarr.json")
        if metadata is None:
            return self._json(name, ".zarray")
        return metadata if metadata.get("node_type") == "array" else None

    def is_array(self, name: str) -> bool:
        return self._array_metadata(name) is not None

    def _attrs_of(self, name: str) -> dict[str, Any]:
        metadata = self._json(name, "zarr.json")
        return dict((metadata.get("attributes") if metadata else self._json(name, ".zattrs")) or {})

    def attrs(self) -> dict[str, Any]:
        return self._attrs_of("")

    def _children(self, name: str, ancestors: frozenset[str]) -> Iterator[str]:
        """Yield the arrays below a group, and those nodes whose metadata is broken."""
        folder = os.path.realpath(os.path.join(self._path, name))
        if folder in ancestors:
            return
        for entry in os.scandir(folder):
            if entry.is_dir():
                child = posixpath.join(name, entry.name)
                if self._is_group(child):
                    yield from self._children(child, ancestors | {folder})
                else:
                    yield child

    def _is_group(self, name: str) -> bool:
        try:
            return not self.is_array(name)
        except ValueError:
            return False

    def listing(self) -> Listing:
        if self._archive:
            nodes = (node[len(self._root) :].lstrip("/") for node in self._zipped_nodes())
            names = [node for node in nodes if not self._is_group(node)]
        else:
            names = list(self._children("", frozenset()))
        listing = Listing()
        for name in names:
            reason = self._why_not_numeric(name)
            if reason:
                listing.skipped[name] = reason
            else:
                listing.names.append(name)
        return listing

    def _why_not_numeric(self, name: str) -> str | None:
        """A damaged array stays an item, so that reading it fails aloud."""
        try:
            metadata = self._array_metadata(name)
            data_type = metadata.get("data_type") or metadata["dtype"]
        except (KeyError, ValueError):
            return None
        try:
            if isinstance(data_type, str) and np.dtype(data_type).kind in "biufc":
                return None
        except TypeError:
            pass
        return f"holds strings, objects or another type that is not a plain number ({data_type})"

    def _has_nested_chunks(self, name: str) -> bool:
        """Early v2 writers nested chunk files without saying so, which reads as all fill value."""
        if self._archive:
            prefix = posixpath.join(self.inner_path(name), "")
            keys = (key[len(prefix) :] for key in self._archive.get().namelist() if key.startswith(prefix))
            return any(key[:1].isdigit() and "/" in key for key in keys)
        with os.scandir(os.path.join(self._path, name)) as entries:
            return next((entry.is_dir() for entry in entries if entry.name[0].isdigit()), False)

    def _packing(self, name: str, metadata: dict[str, Any]) -> dict[str, Any]:
        if metadata.get("zarr_format") != 2:
            return packing_in(metadata.get("attributes") or {})
        attrs = self._json(name, ".zattrs") or {}
        if "_ARRAY_DIMENSIONS" in attrs:  # xarray keeps `_FillValue` as the array's own fill value
            attrs = {"_FillValue": metadata.get("fill_value"), **attrs}
        return packing_in(attrs)

    def open(self, name: str) -> StoredArray:
        metadata = self._array_metadata(name)
        if metadata is None:
            raise FileNotFoundError("is damaged: the array's metadata is missing")
        if reason := self._why_not_numeric(name):
            raise ValueError(reason)
        layout = None if self._archive else recognise(metadata)
        is_v2 = metadata.get("zarr_format") == 2
        if is_v2 and not metadata.get("dimension_separator") and self._has_nested_chunks(name):
            if layout is None:
                raise ValueError('has nested chunks; add "dimension_separator": "/" to its .zarray')
            layout = dataclasses.replace(layout, separator="/")
        folder = os.path.join(self._path, name).rstrip("/")
        document = None if self._archive else File.closed(f"{folder}/{'.zarray' if is_v2 else 'zarr.json'}")
        if layout and document:
            array: StoredArray = PlannedZarrArray(folder, layout, document, lambda: self._attrs_of(name))
        elif "pickle" in json.dumps([metadata.get(key) for key in ("codecs", "compressor", "filters")]):
            raise ValueError("is stored as a pickle, and pickled data is never loaded")
        else:
            array = _LibraryArray(self._library_store, self.inner_path(name), document)
        array.packing = self._packing(name, metadata)
        array.other_metadata = tuple(
            key for key in ("dimension_names", "fill_value") if metadata.get(key) not in _UNSET
        )
        return array
