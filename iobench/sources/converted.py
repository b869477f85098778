"""The result of a conversion, read through its manifest."""

import copy
import functools
import json
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.formats import registry
from iobench.formats.base import Container, Format, StoredArray
from iobench.formats.views import Stored
from iobench.items import Array, whole
from iobench.sources.catalog import Catalog, Origin
from iobench.sources.keys import Strings
from iobench.sources.manifest import GROUP, OWN_ARRAY, SIDECAR, Manifest, check_version

_ITEM_COLUMNS = ("array", "start", "ndim", "shape", "sample_rate", "pcm_bits")


@dataclass
class Store:
    """The stored arrays of a result: in a container, or as files at and below a path."""

    path: str
    format: Format
    sidecar: str | None

    def __post_init__(self) -> None:
        self.close()

    def close(self) -> None:
        self._container: Container | None = None

    def origin(self, name: str) -> Origin:
        if self.sidecar is None:
            return Origin(self.format, self.path, name)
        return Origin(self.format, os.path.join(self.path, name) if name else self.path)

    def open(self, name: str, dtype: str | None = None) -> StoredArray:
        """Checksums cover bytes alone, so a header that reads them as another dtype is caught here."""
        opened = self._container or self.format.open(self.origin(name).path)
        if not isinstance(opened, StoredArray):
            self._container, opened = opened, opened.open(name)
        if dtype and opened.exact_dtype != dtype:
            raise ValueError(f"has the dtype {opened.exact_dtype}, but was converted with {dtype}")
        return opened

    def column(self, name: str) -> Array:
        if self.sidecar:
            return _sidecar_column(self.sidecar, name)
        array = self.open(f"{GROUP}/{name}")
        column = np.empty(array.info.shape, array.info.dtype)
        if column.size:
            array.read(whole(column.shape), column)
        return column

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path, self.format, self.sidecar)


def _sidecar_column(sidecar: str, name: str) -> Array:
    with np.load(sidecar) as columns:
        return np.asarray(columns[name])


class ConvertedCatalog(Catalog):
    keys: Strings

    def __init__(self, store: Store) -> None:
        self.store = store
        self.manifest = Manifest(store.column)
        self.renamed = self.manifest.header["renamed"]
        self.keys = self.manifest.strings("keys")
        self.labels = self.manifest.labels()
        self.array_names = self.manifest.strings("array_names")
        self.array_dtypes = self.manifest.strings("array_dtypes")
        self.columns = {name: self.manifest.column(name) for name in _ITEM_COLUMNS}
        self._attrs = self.manifest.strings("attrs")
        self._packs: dict[int, StoredArray] = {}

    def open(self, position: int) -> StoredArray:
        array, start, ndim, shapes, rate, pcm_bits = self.columns.values()
        number, first = array.item(position), start.item(position)
        base = self._packs.get(number) or self.store.open(
            self.array_names.at(number), self.array_dtypes.at(number)
        )
        shape = tuple(shapes[position, : ndim.item(position)].tolist())
        if first != OWN_ARRAY:
            self._packs[number] = base
            if first + math.prod(shape) > base.info.shape[0]:
                raise ValueError("is damaged: its pack is too short")
            return Stored(base, first, shape, rate.item(position), pcm_bits.item(position))
        if base.info.shape != shape:
            raise ValueError(f"has the shape {base.info.shape}, but was converted with {shape}")
        if base.info.sample_rate or not rate.item(position):
            return base
        return Stored(base, None, shape, rate.item(position), pcm_bits.item(position))

    def origin(self, position: int) -> Origin:
        return self.store.origin(self.array_names.at(self.columns["array"].item(position)))

    def where(self, position: int) -> str:
        if self.columns["start"][position] == OWN_ARRAY:
            return super().where(position)
        return f"{self.store.path}/{self.keys.at(position)}"

    def attrs(self, position: int) -> dict[str, Any]:
        return dict(json.loads(self._attrs.at(position) or "{}"))

    def former_keys(self) -> Strings:
        """Return the keys that all of the result's items had in the source, where those were kept."""
        is_stored = "former_keys" in self.manifest.header["checksums"]
        return self.manifest.strings("former_keys" if is_stored else "keys")

    def take(self, positions: Array) -> Catalog:
        part = copy.copy(self)
        part.keys, part._attrs = self.keys.take(positions), self._attrs.take(positions)
        part.labels = self.labels.take(positions)
        part.columns = {name: column[positions] for name, column in self.columns.items()}
        arrays, part.columns["array"] = np.unique(part.columns["array"], return_inverse=True)
        part.array_names, part.array_dtypes = self.array_names.take(arrays), self.array_dtypes.take(arrays)
        return part

    def close(self) -> None:
        self._packs.clear()
        self.store.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packs": {}}


def is_listed(path: str, catalog: Catalog) -> bool:
    """Whether a file list chose these items, directly or before a conversion."""
    if isinstance(catalog, ConvertedCatalog):
        return bool(catalog.manifest.header["listed"])
    return os.path.isfile(path) and catalog.origin(0).path != path


def find_sidecar(path: str) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(path, SIDECAR), f"{path}.{SIDECAR}")), None)


def open_sidecar(path: str, sidecar: str) -> ConvertedCatalog:
    header = Manifest(functools.partial(_sidecar_column, sidecar)).header
    return ConvertedCatalog(Store(path, registry.by_name(header["format"]), sidecar))


def open_store(format: Format | None, path: str) -> StoredArray | Container | ConvertedCatalog:
    """Open a file or store, through its manifest if a conversion wrote it."""
    if sidecar := find_sidecar(path):
        return open_sidecar(path, sidecar)
    if format is None:
        raise FileNotFoundError(f"its {SIDECAR} file is missing")
    opened = format.open(path)
    if isinstance(opened, Container) and (version := opened.attrs().get(GROUP)) is not None:
        check_version(int(version))
        return ConvertedCatalog(Store(path, format, None))
    return opened
