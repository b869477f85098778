"""Finding the arrays of a zarr store. Each is described on its own, so that an odd one hides no other."""

import dataclasses
import json
import posixpath
import re
from typing import Any, NamedTuple

import numpy as np

from iobench.core.urls import base_name, join, parent
from iobench.formats.base import Container, Encoding, Listing, StoredArray
from iobench.formats.listings import Revisits, despite_damage
from iobench.formats.scaling import plain_number, scaling_in
from iobench.formats.zarr.entries import MAX_DOCUMENT_BYTES, METADATA_FILES, Entries
from iobench.formats.zarr.metadata import recognise
from iobench.formats.zarr.planned import PlannedZarrArray
from iobench.storage.base import Blob, Kind, kind_at
from iobench.storage.local import LOCAL

_UNSET: tuple[Any, ...] = (None, 0, [0, 0], [])
_TEXT_OR_TIME = re.compile(r"[<>|][SUMm]\d|string$|fixed_length_|null_terminated_bytes$|numpy\.(date)?time")


class _Document(NamedTuple):
    content: dict[str, Any]
    blob: Blob
    """As it was when this content was read from it."""


def open_with_library(path: str, name: str) -> Any:
    from iobench.formats.zarr.library import open_plainly

    return open_plainly(Entries(LOCAL, path), name)


def open_remote_with_library(file_system: Any, url: str, name: str) -> Any:
    import zarr

    options = {**file_system.storage_options, "skip_instance_cache": True}
    return zarr.open_array(url, path=name, mode="r", storage_options=options)


def _why_not_numeric(metadata: dict[str, Any]) -> str | None:
    data_type = metadata.get("data_type") or metadata.get("dtype")
    try:
        if data_type is None or (isinstance(data_type, str) and np.dtype(data_type).kind in "biufc"):
            return None
    except (SyntaxError, TypeError, ValueError):
        pass
    return f"holds strings, objects or another type that is not a plain number ({data_type})"


def _is_text_or_time(metadata: dict[str, Any]) -> bool:
    """These, and JSON objects, describe other arrays. Ragged arrays, records and blobs may be data."""
    data_type = metadata.get("data_type") or metadata.get("dtype")
    name = data_type.get("name") if isinstance(data_type, dict) else data_type
    if name == "|O":
        return not re.search("vlen-array|vlen-bytes", json.dumps(metadata.get("filters")))
    return isinstance(name, str) and _TEXT_OR_TIME.match(name) is not None


class ZarrContainer(Container):
    def __init__(self, entries: Entries) -> None:
        self._entries, self._fs = entries, entries.fs

    def _json(self, name: str, file_name: str) -> _Document | None:
        found = self._entries.read(posixpath.join(name, file_name), MAX_DOCUMENT_BYTES)
        if found is None:
            return None
        try:
            content = json.loads(found[0])
            if not isinstance(content, dict):
                raise ValueError("it is not a JSON object")
        except (RecursionError, ValueError) as error:
            found[1].check()
            raise ValueError(f"has a corrupt or truncated {file_name}: {error}") from error
        return _Document(content, found[1])

    def _array_metadata(self, name: str) -> _Document | None:
        document = self._json(name, "zarr.json")
        if document is None:
            return self._json(name, ".zarray")
        return (
            document if document.content.get("node_type") == "array" or "shape" in document.content else None
        )

    def root_array(self) -> StoredArray | None:
        document = self._array_metadata("")
        return self._open("", document) if document else None

    def _attrs_of(self, name: str, metadata: dict[str, Any] | None) -> dict[str, Any]:
        if metadata and metadata.get("zarr_format") != 2:
            return dict(metadata.get("attributes") or {})
        document = self._json(name, ".zattrs")
        return document.content if document else {}

    def attrs(self) -> dict[str, Any]:
        return self.group_attrs("")

    def group_attrs(self, name: str) -> dict[str, Any]:
        document = self._json(name, "zarr.json")
        return self._attrs_of(name, document.content if document else None)

    def group(self, name: str) -> tuple[list[str], list[str]]:
        if self._entries.archive:
            nodes = map(posixpath.split, self._entries.zipped_nodes())
            members = [inner for parent, inner in nodes if inner and parent == name]
        else:
            entries = self._fs.entries(join(self._entries.path, name))
            members = [inner for inner, _ in entries if inner[0] != "." and inner not in METADATA_FILES]
        return members, list(self.group_attrs(name))

    def listing(self) -> Listing:
        listing = Listing()
        if self._entries.archive:
            self._list(self._entries.zipped_nodes(), listing)
        else:
            self._list_folder("", (self._fs.real_path(self._entries.path),), listing, Revisits())
        return listing

    def _list(self, names: list[str], listing: Listing) -> list[str]:
        """Return the groups among them."""

        def metadata_of(name: str) -> dict[str, Any] | None:
            with despite_damage():
                document = self._array_metadata(name)
                return document.content if document else None
            return {}  # a damaged array stays, so that reading it fails

        groups: list[str] = []
        for name, found in zip(
            names, self._fs.concurrency(self._entries.path, "nodes").each(metadata_of, names)
        ):
            if found is None:
                groups.append(name)
            elif reason := _why_not_numeric(found):
                (listing.skipped if _is_text_or_time(found) else listing.unserved)[name] = reason
            else:
                listing.names.append(name)
        listing.groups += filter(None, groups)
        return groups

    def _list_folder(self, name: str, lineage: tuple[str, ...], listing: Listing, revisits: Revisits) -> None:
        *ancestors, folder = lineage
        if folder in ancestors:
            return
        entries = list(self._fs.entries(folder))
        revisits.enter(folder, len(entries))
        children = {}
        for inner, listed in entries:
            child, path = posixpath.join(name, inner), f"{folder}/{inner}"
            if (kind := kind_at(self._fs, path) if listed is Kind.LINK else listed) is None:
                listing.unserved[child] = "is a broken link: its target is missing"
            elif kind is Kind.FOLDER:
                children[child] = self._fs.real_path(path) if listed is Kind.LINK else path
        for group in self._list(list(children), listing):
            self._list_folder(group, (*lineage, children[group]), listing, revisits)

    def _has_nested_chunks(self, name: str) -> bool:
        """Early v2 writers nested chunk files without saying so, which reads as all fill value."""
        if self._entries.archive:
            return any(key[:1].isdigit() and "/" in key for key in self._entries.zipped_keys(name))
        folder = join(self._entries.path, name).rstrip("/")
        chunks = (f"{folder}/{inner}" for inner, _ in self._fs.entries(folder) if inner[0].isdigit())
        return next(map(self._fs.is_folder, chunks), False)

    def _xarray_fill_value(self, name: str, metadata: dict[str, Any], attrs: dict[str, Any]) -> Any:
        """In v2, xarray keeps `_FillValue` as the array's own. OME-Zarr borrows only its names for axes."""
        if metadata.get("zarr_format") != 2 or "_ARRAY_DIMENSIONS" not in attrs:
            return None
        value = metadata.get("fill_value")
        is_image = value == 0 and "multiscales" in self._attrs_above(name)
        return None if is_image else value

    def _attrs_above(self, name: str) -> dict[str, Any]:
        path = self._entries.path
        if name:
            return self._attrs_of(posixpath.dirname(name), None)
        if self._entries.archive or not base_name(path):
            return {}
        return ZarrContainer(Entries(self._fs, parent(self._fs.real_path(path))))._attrs_of("", None)

    def open(self, name: str) -> StoredArray:
        document = self._array_metadata(name)
        if document is None:
            raise FileNotFoundError("is damaged: the array's metadata is missing")
        return self._open(name, document)

    def _open(self, name: str, document: _Document) -> StoredArray:
        metadata = document.content
        if reason := _why_not_numeric(metadata):
            raise ValueError(reason)
        layout = None if self._entries.archive else recognise(metadata)
        is_v2 = metadata.get("zarr_format") == 2
        if is_v2 and not metadata.get("dimension_separator") and self._has_nested_chunks(name):
            if layout is None:
                raise ValueError('has nested chunks; add "dimension_separator": "/" to its .zarray')
            layout = dataclasses.replace(layout, separator="/")
        attrs = self._attrs_of(name, metadata)
        scaling = scaling_in({"_FillValue": self._xarray_fill_value(name, metadata, attrs), **attrs})
        if (fill_value := scaling.get("_FillValue")) is not None and fill_value == fill_value:
            attrs["_FillValue"] = fill_value  # so that a conversion keeps it; NaN stands for itself
        if layout:
            folder = join(self._entries.path, name).rstrip("/")
            array: StoredArray = PlannedZarrArray(folder, layout, document.blob, attrs)
        else:
            from iobench.formats.zarr.library import LibraryArray

            array = LibraryArray(self._entries, name, metadata, document.blob, attrs)
        background = None if metadata.get("fill_value") in _UNSET else plain_number(metadata["fill_value"])
        if scaling or background is not None:
            array.encoding = Encoding(scaling, background)
        # v3 does not tell a scalar that xarray wrote from any other.
        names = metadata.get("dimension_names") or attrs.get("_ARRAY_DIMENSIONS", None if is_v2 else [])
        if isinstance(names, list) and [*map(type, names)] == [str] * len(array.info.shape):
            array.dimensions = tuple(names)
        elif metadata.get("dimension_names"):
            array.other_metadata = ("dimension_names",)
        return array
