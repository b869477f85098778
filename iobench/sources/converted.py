"""The result of a conversion, read through its manifest."""

import contextlib
import copy
import functools
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from iobench.core.errors import DamagedError, OutageError, TransientError, UnavailableError, kind_of
from iobench.core.items import Array, Box, whole
from iobench.core.urls import base_name, join
from iobench.formats import registry
from iobench.formats.base import Container, Encoding, Format, StoredArray, open_in
from iobench.formats.scaling import XARRAY_ATTRIBUTES, scaling_in
from iobench.formats.targets import TARGETS
from iobench.formats.views import Stored
from iobench.formats.zarr import ZarrFormat
from iobench.formats.zarr.completeness import ZarrArray
from iobench.formats.zarr.entries import Entries
from iobench.sources.additions import added_arrays, added_files
from iobench.sources.catalog import Catalog, Origin
from iobench.sources.keys import Strings
from iobench.sources.manifest import (
    BACKGROUND,
    DIMENSIONS,
    GROUP,
    OWN_ARRAY,
    PICTURE,
    SCALING,
    SIDECAR,
    Manifest,
    check_version,
    picture_from,
)
from iobench.storage.base import Blob, FileSystem, as_file
from iobench.storage.overlap import overlap, taking_turns

_ITEM_COLUMNS = ("array", "start", "ndim", "shape", "sample_rate", "pcm_bits")
CONVERTED = "converted"
"""The name of the format that a listing gives to what has an index in or beside it."""
_LONE_SUFFIXES = tuple(t.suffix for t in TARGETS.values() if not (t.is_container or t.keeps_bytes))


@dataclass
class ResultArrays:
    """The stored arrays of a result: in a container, or as files at and below a path."""

    fs: FileSystem
    path: str
    format: Format
    sidecar: str | None
    """The file with the index, which is the result itself where that is one zarr array in a zip."""

    def __post_init__(self) -> None:
        self.close()

    def close(self) -> None:
        self._container: Container | None = None

    def origin(self, name: str) -> Origin:
        if self.sidecar is None:
            return Origin(self.format, self.path, name)
        return Origin(self.format, join(self.path, name) if name else self.path)

    def open(self, name: str, dtype: str | None = None) -> StoredArray:
        """Checksums cover bytes alone, so a header that reads them as another dtype is caught here."""
        opened = self._container or open_in(self.format, self.fs, self.origin(name).path)
        if not isinstance(opened, StoredArray):
            self._container, opened = opened, opened.open(name)
        if dtype and opened.exact_dtype != dtype:
            raise ValueError(f"has the dtype {opened.exact_dtype}, but was converted with {dtype}")
        return opened

    def column(self, name: str) -> Array:
        if self.sidecar == self.path and (zipped := Entries(self.fs, self.path).open(SIDECAR)):
            with NpzFile(zipped[0]) as columns:
                return np.asarray(columns[name])
        if self.sidecar:
            return sidecar_column(self.fs, self.sidecar, name)
        array = self.open(f"{GROUP}/{name}")
        column = np.empty(array.info.shape, array.info.dtype)
        if column.size:
            array.read(whole(column.shape), column)
        return column

    def __reduce__(self) -> tuple[Any, ...]:
        return ResultArrays, (self.fs, self.path, self.format, self.sidecar)


def sidecar_column(fs: FileSystem, sidecar: str, name: str) -> Array:
    with NpzFile(as_file(fs.open(sidecar))) as columns:
        return np.asarray(columns[name])


def _is_new(name: str, value: Any, known: dict[str, Any]) -> bool:
    if name not in known:
        return True
    before = known[name]
    if not isinstance(before, int | float | str) or before != before:  # HDF5 respells lists and nested values
        return False
    return not np.array_equal(value, before) and str(value) != json.dumps(before)


class ConvertedCatalog(Catalog):
    keys: Strings
    _version: tuple[int, int] | None
    _rows: Array | None = None
    """Where its items are in the index, if it has only some of them."""

    def __init__(self, stored: ResultArrays) -> None:
        self.stored, self.fs = stored, stored.fs
        self.manifest = Manifest(stored.column)
        manifest, self._witness = self.manifest, stored.sidecar or stored.path
        if self.fs.is_remote and not stored.sidecar:  # each column is several requests
            names = [name for name in manifest.header.checksums if not name.startswith(("file_", "former_"))]
            manifest = copy.copy(manifest)
            manifest.load = dict(zip(names, overlap(stored.column, names))).__getitem__
            # A folder in a bucket has no version.
            chunks = (f"{stored.path}/{GROUP}/header_checksum/{key}" for key in ("c/0", "0"))
            self._witness = next(filter(self.fs.is_optional_file, chunks), stored.path)
        self.renamed = manifest.header.renamed
        self._is_container = TARGETS[manifest.header.request["to"]].is_container
        self.keys = manifest.strings("keys")
        self.labels = manifest.labels()
        self.array_names = manifest.strings("array_names")
        self.array_dtypes = manifest.strings("array_dtypes")
        self.columns = {name: manifest.column(name) for name in _ITEM_COLUMNS}
        self._attrs = manifest.strings("attrs")
        self.listing, self.segments = manifest.listing()
        self._load_checksums(manifest)
        self.close()

    def _load_checksums(self, manifest: Manifest) -> None:
        """Most items have one checksum, which goes into a column. Those of the others are kept by item."""
        items, hashes = (manifest.column(f"check_{name}") for name in ("item", "hash"))
        counts = np.bincount(items, minlength=len(self.keys))
        self.columns["hash"] = np.zeros(len(self.keys), np.uint64)
        self.columns["hash"][items] = hashes
        self._pieces: dict[int, list[tuple[Box | None, int]]] = {}
        if len(rows := np.flatnonzero(counts[items] > 1)):
            starts, stops = (manifest.column(f"check_{name}")[rows].tolist() for name in ("start", "stop"))
            for item, start, stop, expected in zip(
                items[rows].tolist(), starts, stops, hashes[rows].tolist()
            ):
                ndim = self.columns["ndim"][item] if self.columns["start"][item] == OWN_ARRAY else 1
                self._pieces.setdefault(item, []).append((tuple(map(slice, start[:ndim], stop)), expected))

    def _check_same_result(self) -> None:
        """The places of one result's items must never be used in another that has taken its name."""
        status = self.fs.status(self._witness)
        if (version := (status.inode, status.modified_ns)) == self._version:
            return
        with taking_turns(id(self)):
            if version != self._version:
                self.close()
                if self.stored.column("header_checksum")[0] != self.manifest.checksum:
                    raise UnavailableError(
                        f"{self.stored.path}: has been replaced by another conversion; open it again"
                    )
                self._version = version

    def _open_base(self, number: int, *, is_pack: bool) -> StoredArray:
        with taking_turns((id(self), number)):
            if (base := self._packs.get(number)) is None:
                self._check_same_result()
                base = self.stored.open(self.array_names.at(number), self.array_dtypes.at(number))
                if isinstance(base, ZarrArray):
                    base.expect_every_chunk()
                if is_pack:
                    self._packs[number] = base
        return base

    def open(self, position: int) -> StoredArray:
        array, start, ndim, shapes, rate, pcm_bits, hashes = self.columns.values()
        number, first = array.item(position), start.item(position)
        base = self._packs.get(number) or self._open_base(number, is_pack=first != OWN_ARRAY)
        shape = tuple(shapes[position, : ndim.item(position)].tolist())
        if first != OWN_ARRAY:
            if first + math.prod(shape) > base.info.shape[0]:
                raise ValueError("is damaged: its pack is too short")
        elif base.info.shape != shape:
            raise ValueError(f"has the shape {base.info.shape}, but was converted with {shape}")
        item = Stored(
            base, None if first == OWN_ARRAY else first, shape, rate.item(position), pcm_bits.item(position)
        )
        if 0 not in shape:
            item.checksums = self._pieces.get(position) or ((None, hashes.item(position)),)
        if text := self._attrs.at(position):
            attrs = json.loads(text)
            item.encoding = Encoding(attrs.get(SCALING) or scaling_in(attrs), attrs.get(BACKGROUND))
            if PICTURE in attrs:
                item.picture = picture_from(*attrs[PICTURE])
            if DIMENSIONS in attrs:
                item.dimensions = tuple(attrs[DIMENSIONS])
        if base.encoding.scaling:
            known = json.loads(text or "{}")
            scaling = {**item.encoding.scaling, **scaling_in(self._edits(base, known))}
            item.encoding = Encoding(scaling, item.encoding.background)
        return item

    def origin(self, position: int) -> Origin:
        return self.stored.origin(self.array_names.at(self.columns["array"].item(position)))

    def file_of(self, position: int) -> tuple[Blob, str] | None:
        """Return the item's file, if that gives the same without the index."""
        target = TARGETS[self.manifest.header.request["to"]]
        if target.is_container or self.columns["start"][position] != OWN_ARRAY or self.segments is not None:
            return None
        if self._attrs.at(position) or (self.columns["sample_rate"][position] and not target.is_audio):
            return None
        return self.fs.open(self.origin(position).path), ""

    def where(self, position: int) -> str:
        if self.columns["start"][position] == OWN_ARRAY:
            return super().where(position)
        return f"{self.stored.path}/{self.keys.at(position)}"

    def attrs(self, position: int) -> dict[str, Any]:
        attrs = json.loads(self._attrs.at(position) or "{}")
        if self._is_container and self.columns["start"][position] == OWN_ARRAY:
            attrs |= self._edits(self._open_base(self.columns["array"].item(position), is_pack=False), attrs)
        return {
            name: value
            for name, value in attrs.items()
            if name not in (SCALING, DIMENSIONS, BACKGROUND, PICTURE)
        }

    def _edits(self, base: StoredArray, known: dict[str, Any]) -> dict[str, Any]:
        """Return the attributes that another program has since written into a zarr or HDF5 result."""
        respelled = () if base.dimensions is None else XARRAY_ATTRIBUTES
        stored = base.attrs() if self._is_container else {}
        return {
            name: value
            for name, value in stored.items()
            if name not in respelled and _is_new(name, value, known)
        }

    def additions(self) -> list[str]:
        """Return the data in the result that its conversion did not write."""
        stored = self.stored
        if self.array_names == [""]:
            return []
        if stored.sidecar:
            return added_files(self.fs, stored.path, self.array_names)
        container = open_in(stored.format, self.fs, stored.path)
        assert isinstance(container, Container)
        try:
            return added_arrays(container, self.array_names, self.manifest.groups())
        except Exception as error:
            if kind_of(error) is not DamagedError:
                raise
            return []  # reading reports it

    def former_keys(self) -> Strings:
        """Return the keys that the items had in the source, where those were kept."""
        is_stored = "former_keys" in self.manifest.header.checksums
        keys = self.manifest.strings("former_keys" if is_stored else "keys")
        return keys if self._rows is None else keys.take(self._rows)

    @property
    def is_whole(self) -> bool:
        return self._rows is None

    def take(self, positions: Array) -> "ConvertedCatalog":
        part = copy.copy(self)
        part._rows = positions if self._rows is None else self._rows[positions]
        part.keys, part._attrs = self.keys.take(positions), self._attrs.take(positions)
        part.labels = self.labels.take(positions)
        part.listing = self.listing and self.listing.take(positions)
        part.segments = None if self.segments is None else self.segments[positions]
        part.columns = {name: column[positions] for name, column in self.columns.items()}
        arrays, part.columns["array"] = np.unique(part.columns["array"], return_inverse=True)
        part.array_names, part.array_dtypes = self.array_names.take(arrays), self.array_dtypes.take(arrays)
        part._pieces = {
            new: self._pieces[old] for new, old in enumerate(positions.tolist()) if old in self._pieces
        }
        return part

    def close(self) -> None:
        self._packs: dict[int, StoredArray] = {}
        self._version = None
        self.stored.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packs": {}, "_version": None}


def is_listed(path: str, catalog: Catalog) -> bool:
    """Whether a file list chose these items, directly or before a conversion."""
    if isinstance(catalog, ConvertedCatalog):
        return catalog.manifest.header.listed or catalog.listing is not None
    return catalog.listing is not None or (catalog.fs.is_file(path) and catalog.origin(0).path != path)


def find_sidecar(fs: FileSystem, path: str, *, looks_beside: bool = False) -> str | None:
    """Look for a conversion's index. Beside a URL may lie another's data, so look there only if needed."""
    if fs.is_optional_file(inside := join(path, SIDECAR)):
        return inside
    if base_name(path) and (looks_beside or not fs.is_remote or path.lower().endswith(_LONE_SUFFIXES)):
        try:
            return beside if fs.is_optional_file(beside := f"{path}.{SIDECAR}") else None
        except (PermissionError, UnavailableError) as error:
            raise_unless_refused(error)
    return None


def raise_unless_refused(error: Exception) -> None:
    """A user's rights may end at what was named. A failure that will pass is no answer."""
    if isinstance(error, OutageError | TransientError):
        raise error


def open_sidecar(fs: FileSystem, path: str, sidecar: str) -> ConvertedCatalog:
    header = Manifest(functools.partial(sidecar_column, fs, sidecar)).header
    return ConvertedCatalog(ResultArrays(fs, path, registry.by_name(header.format), sidecar))


def _version_of(container: Container) -> Any:
    """Return the index's version. A result for xarray has it on the index's group, not on the root."""
    version = container.attrs().get(GROUP)
    if version is None:
        with contextlib.suppress(NotADirectoryError, ValueError):  # something else of that name
            return container.group_attrs(GROUP).get(GROUP)
    return version


def open_with_manifest(
    fs: FileSystem, format: Format, path: str, *, lacks_sidecar: bool = False
) -> StoredArray | Container | ConvertedCatalog:
    """Open a file or container, through its manifest if a conversion wrote it."""
    if format.is_auxiliary:  # no conversion has its manifest in or beside one of these
        return open_in(format, fs, path)
    if not lacks_sidecar and (sidecar := find_sidecar(fs, path, looks_beside=format.name == CONVERTED)):
        return open_sidecar(fs, path, sidecar)
    opened = open_in(format, fs, path)
    is_zipped_array = (
        isinstance(format, ZarrFormat) and isinstance(opened, StoredArray) and path.lower().endswith(".zip")
    )
    if is_zipped_array and Entries(fs, path).open(SIDECAR):
        return ConvertedCatalog(ResultArrays(fs, path, format, path))
    if isinstance(opened, Container) and (version := _version_of(opened)) is not None:
        check_version(int(version))
        return ConvertedCatalog(ResultArrays(fs, path, format, None))
    return opened
