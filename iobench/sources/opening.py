"""From a path to its catalog."""

from pathlib import PurePath

import numpy as np

from iobench.core.errors import Error, NothingToReadError, blame
from iobench.core.hints import option_name
from iobench.core.urls import split
from iobench.formats import registry
from iobench.formats.base import Container, claims_in
from iobench.formats.bundles.tar import TarFormat
from iobench.formats.npy.reader import RawFormat
from iobench.sources import lists
from iobench.sources.accounting import refuse_unserved
from iobench.sources.catalog import Catalog, Skipped
from iobench.sources.classes import add_classes, drop_unless_all_classed
from iobench.sources.conventions import unpacked_twins
from iobench.sources.converted import (
    ConvertedCatalog,
    open_with_manifest,
)
from iobench.sources.file_catalog import FileCatalog, FileCollector
from iobench.sources.folders import EXCLUDED, format_of, list_folder
from iobench.sources.manifest import JOB, PARTIAL_SUFFIX
from iobench.sources.metadata import open_with_metadata
from iobench.sources.options import SourceOptions
from iobench.sources.patterns import is_excluded, matcher
from iobench.sources.results import as_converted, open_indexed
from iobench.sources.shards import NEMO_MANIFEST
from iobench.sources.splits import add_splits, of_split
from iobench.sources.walking import walk
from iobench.storage.base import FileSystem, Kind, kind_at


def open_catalog(fs: FileSystem, path: str, options: SourceOptions, skipped: Skipped) -> Catalog:
    """Return the whole arrays at an absolute path, before they are split into rows."""
    unfinished = f"{path}: is an unfinished conversion; run the same convert command again to finish it"
    if any(part.endswith(PARTIAL_SUFFIX) for part in PurePath(path).parts):
        raise Error(unfinished)
    try:
        fs.status(path)
    except (FileNotFoundError, NotADirectoryError):
        is_begun = not fs.is_remote and fs.find(path + PARTIAL_SUFFIX) is not None
        remark = "; its conversion is unfinished" if is_begun else ""
        raise Error(f"{path}: no such file or folder{remark}") from None
    except (OSError, ValueError) as error:
        raise blame(path, error) from error
    if fs.is_remote and fs.is_optional_file(f"{path}/{PARTIAL_SUFFIX}/{JOB}"):
        raise Error(unfinished)
    classes: list[str] = []
    try:
        catalog = as_converted(path, _open(fs, path, options, skipped, classes), skipped)
    except Exception as error:
        raise blame(getattr(error, "filename", None) or path, error) from error
    if not catalog.keys:
        refuse_unserved(path, skipped, options)
        details = "; ".join(skipped.lines()[:4])
        raise NothingToReadError(
            f"{path}: holds no data that iobench reads ({details})" if details else f"{path}: is empty"
        )
    add_splits(catalog)
    # A result has only what its conversion chose, under names that those options may no longer fit.
    request = catalog.manifest.header.request if isinstance(catalog, ConvertedCatalog) else {}
    converted_with = catalog.manifest.header.pattern if isinstance(catalog, ConvertedCatalog) else None
    if options.pattern and options.pattern != converted_with:
        catalog = _matching(path, catalog, options.pattern, skipped)
    if options.exclude and list(options.exclude) != request.get("exclude"):
        catalog = _without_excluded(path, catalog, options, skipped)
    if options.split and options.split != request.get("split"):
        catalog = of_split(path, catalog, options.split)
    drop_unless_all_classed(catalog, classes, skipped)
    if isinstance(catalog, FileCatalog) and (twins := unpacked_twins(catalog.keys)):
        for position in twins:
            skipped.add(catalog.keys[position], "also there unpacked")
        catalog = catalog.take(np.delete(np.arange(len(catalog.keys)), twins))
    return catalog


def _matching(path: str, catalog: Catalog, pattern: str, skipped: Skipped) -> Catalog:
    """Where a conversion changed the suffixes, a pattern that was written for its source still works."""
    keys, matches = catalog.keys, matcher(pattern)
    chosen = np.fromiter(map(matches, keys), bool)
    if not chosen.any() and isinstance(catalog, ConvertedCatalog):
        chosen = np.fromiter(map(matches, catalog.former_keys()), bool)
    if not chosen.any():
        raise Error(f"{path}: none of its {len(keys):,} keys, such as {keys[0]}, matches {pattern!r}")
    chosen[[place for file in skipped.unlisted for place in keys.find_all(file)]] = True
    return catalog.take(np.flatnonzero(chosen))


def _without_excluded(path: str, catalog: Catalog, options: SourceOptions, skipped: Skipped) -> Catalog:
    excluded = np.fromiter(map(is_excluded(options), catalog.keys), bool)
    if isinstance(catalog, ConvertedCatalog):
        excluded |= np.fromiter(map(is_excluded(options), catalog.former_keys()), bool)
    if excluded.all():
        raise NothingToReadError(f"{path}: all of its {len(excluded):,} items are excluded")
    for position in np.flatnonzero(excluded).tolist():
        skipped.add(catalog.keys.at(position), EXCLUDED)
    return catalog.take(np.flatnonzero(~excluded)) if excluded.any() else catalog


def _open(fs: FileSystem, path: str, options: SourceOptions, skipped: Skipped, classes: list[str]) -> Catalog:
    """`classes` gets the names of the labels that come from class folders."""
    if converted := open_indexed(fs, path, skipped):
        return converted
    raw = options.raw_format()
    if (kind := kind_at(fs, path)) is Kind.FOLDER:
        format = registry.by_content(fs, path)
        if format is None:
            return _open_folder(fs, path, options, skipped, classes)
    elif kind is not Kind.FILE:
        raise ValueError("is not a regular file or a folder")
    elif path.lower().endswith(lists.SUFFIXES):
        return lists.list_files(fs, path, options, skipped)
    else:
        format = format_of(path, raw, options) or raw or registry.by_content(fs, path)
    if format is None:
        if path.lower().endswith(RawFormat.suffixes):
            raise ValueError(
                "has no header; if it is a memmap, "
                f"give its {option_name('dtype')} and perhaps its {option_name('shape')}"
            )
        if b"\0" in fs.open(path).head(4096):
            raise ValueError(f"is in an unknown format; {registry.unknown_format_advice()}")
        return lists.list_files(fs, path, options, skipped)
    if kind is Kind.FILE and not claims_in(format, fs, path):
        if (other := registry.second_choice(path)) is None:
            raise ValueError(
                f"has the suffix of a {format.name} file, but is not one; {registry.unknown_format_advice()}"
            )
        format = other
    opened = open_with_manifest(fs, format := format.for_column(options.column), path)
    if isinstance(opened, ConvertedCatalog):
        return opened
    folder, file = split(path)
    collector = FileCollector(fs, folder, skipped)
    if isinstance(opened, Container):
        collector.add_members(file, format, bare_keys=True)
    else:
        collector.add(file, format)
    classes += add_classes(catalog := collector.catalog(sort=True), skipped)
    return catalog


def _open_folder(
    fs: FileSystem, path: str, options: SourceOptions, skipped: Skipped, classes: list[str]
) -> Catalog:
    found = list(walk(fs, path, skipped))
    if described := open_with_metadata(fs, path, found, options, skipped):
        return described
    catalog = list_folder(fs, path, found, options, skipped)
    has_tars = any(isinstance(format, TarFormat) for format in catalog.formats)
    if has_tars and fs.is_optional_file(manifest := f"{path}/{NEMO_MANIFEST}"):
        return lists.list_files(fs, manifest, options, skipped, catalog)
    classes += add_classes(catalog, skipped)
    return catalog
