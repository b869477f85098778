"""Finding the index of a conversion, for the whole of it or for a part that is opened alone."""

import functools
import os
import re
from collections.abc import Iterable

import numpy as np

from iobench.core.errors import DamagedError, Error, UnavailableError
from iobench.core.hints import option
from iobench.core.urls import join, parent, parents
from iobench.formats import registry
from iobench.formats.audio import AudioFormat
from iobench.formats.base import SCALING_ATTRIBUTES
from iobench.formats.targets import TARGETS
from iobench.sources.additions import ADDED
from iobench.sources.catalog import Catalog, Labels, Skipped
from iobench.sources.converted import (
    ConvertedCatalog,
    ResultArrays,
    find_sidecar,
    open_sidecar,
    raise_unless_refused,
)
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.manifest import GROUP, OWN_ARRAY, PICTURE, SIDECAR
from iobench.sources.shards import added_to_shards, indexed, shard_index
from iobench.storage.base import FileSystem, Status

_PACK = re.compile(rb"(?:^|[\0/])(pack-(?:bool|(?:u?int|float|complex)\d+)(?:\.npy|\.b2nd)?)\0")
_MASK = re.compile(rb"[_/]seg\.(?:npy|b2nd|wav|flac)\0")
"""A folder of nnU-Net's cases has its index beside it."""


def open_indexed(fs: FileSystem, path: str, skipped: Skipped) -> Catalog | None:
    """Open a result whose index is a file: in it, or beside it."""
    if sidecar := find_sidecar(fs, path):
        return open_sidecar(fs, path, sidecar)
    if (index := shard_index(fs, path)) is None:
        return None
    skipped.unserved |= added_to_shards(fs, path, index)
    return indexed(fs, path, index)


def as_converted(path: str, catalog: Catalog, skipped: Skipped) -> Catalog:
    """Read whatever a conversion wrote through its index, and account for what the index lacks."""
    if isinstance(catalog, FileCatalog) and catalog.keys:
        catalog = _with_index(path, catalog)
    if isinstance(catalog, ConvertedCatalog) and catalog.is_whole:
        skipped.unserved |= dict.fromkeys(catalog.additions(), ADDED)
    return catalog


def _with_index(path: str, catalog: FileCatalog) -> Catalog:
    """Read files through the index of the conversion that wrote them. Never look above a given URL."""
    fs, (format, file, _) = catalog.fs, catalog.listed_origin(0)
    if format.is_shard:
        return catalog
    is_folder = file != path and not catalog.listing
    pack = _PACK.search(catalog.keys.blob) if is_folder and b"pack-" in catalog.keys.blob else None
    looks_beside = fs.is_remote and is_folder and (pack or _MASK.search(catalog.keys.blob))
    if looks_beside and (sidecar := find_sidecar(fs, path, looks_beside=True)):
        return open_sidecar(fs, path, sidecar)
    if isinstance(format, AudioFormat) and catalog.listing:
        return catalog
    if fs.is_remote:
        result = _result_among(fs, [parent(path)]) if catalog.listing else None
    else:
        result = _result_among(fs, parents(file))
    # A list needs the index only if values differ.
    if result and (not catalog.listing or result.changes_values):
        return _part_of(path, result, catalog)
    if pack and not any(catalog.names or ()):
        raise DamagedError(
            f"{path}: {pack[1].decode()} holds many items of a conversion, and the index that tells them "
            f"apart ({SIDECAR}) is missing; put it back, or convert again"
        )
    return catalog


class _Result:
    """A whole result, for the opening of its parts. A trainer may open each file alone, again and again."""

    def __init__(self, whole: ConvertedCatalog) -> None:
        self.catalog = whole
        own = np.flatnonzero(whole.columns["start"] == OWN_ARRAY)
        self.items = np.full(len(whole.array_names), -1)
        """For each stored array, the item that it is."""
        self.items[whole.columns["array"][own]] = own
        target, attrs = TARGETS[whole.manifest.header.request["to"]], whole.manifest.column("attrs").tobytes()
        self.changes_values = (
            len(own) < len(whole.keys)
            or (not target.is_audio and whole.columns["sample_rate"].any())
            or any(f'"{name}": '.encode() in attrs for name in (*SCALING_ATTRIBUTES, PICTURE))
        )
        """Whether a stored array, read without the index, may be other than its item."""


@functools.lru_cache(maxsize=4)
def _result_at(fs: FileSystem, folder: str, sidecar: str | None, version: Status) -> _Result | None:
    if sidecar:
        return _Result(open_sidecar(fs, folder, sidecar))
    format = registry.by_content(fs, folder)
    return _Result(ConvertedCatalog(ResultArrays(fs, folder, format, None))) if format else None


def _result_among(fs: FileSystem, folders: Iterable[str]) -> _Result | None:
    for folder in folders:
        try:
            if sidecar := find_sidecar(fs, folder):
                return _result_at(fs, folder, sidecar, fs.status(sidecar))
            if not fs.is_remote and (version := fs.find(f"{folder}/{GROUP}/header_checksum")):
                return _result_at(fs, folder, None, version)
        except (PermissionError, UnavailableError) as error:
            raise_unless_refused(error)
    return None


def _part_of(path: str, result: _Result, part: FileCatalog) -> Catalog:
    """Give the part's own keys and labels to the items of the whole."""
    whole, items, root = result.catalog, result.items, result.catalog.stored.path
    origins = (str(part.listed_origin(position)) for position in range(len(part.keys)))
    names = (origin.removeprefix(join(root, "")).replace(os.sep, "/") for origin in origins)
    numbers = list(map(whole.array_names.find, names))
    chosen = np.array([-1 if number is None else items[number] for number in numbers])
    if chosen.min() >= 0 and part.segments is None:
        found = whole.take(chosen)
        labels = part.labels if part.listing else Labels({**found.labels, **part.labels})
        found.keys, found.labels, found.listing, found.segments = part.keys, labels, part.listing, None
        found.renamed = False
        return found
    if any(number is not None for number in numbers) and result.changes_values:
        raise Error(
            f"{path}: is a part of the conversion {root}, and needs its index for the right values; "
            f"open the whole, and choose with {option('pattern')} or by key"
        )
    return part
