"""The formats that are installed, and which of them a path belongs to."""

import functools
import re
from collections.abc import Collection

from iobench.core.hints import option_name
from iobench.formats.base import Container, Format, StoredArray, StoredPath, open_in
from iobench.formats.bundles.tar import CompressedTarFormat, TarFormat
from iobench.formats.bundles.zip import ZipFormat
from iobench.formats.item_formats import ARRAY_FORMATS, TENSOR_FORMATS, plugins, suffix_lookup, suffix_table
from iobench.formats.npy.reader import RawFormat
from iobench.formats.tables.arrow import ArrowFormat
from iobench.formats.tables.parquet import ParquetFormat
from iobench.storage.base import FileSystem

_SHARD_FORMATS = (TarFormat(), CompressedTarFormat(), ZipFormat(), ParquetFormat(), ArrowFormat())


@functools.cache
def formats() -> tuple[Format, ...]:
    return (*ARRAY_FORMATS, *_SHARD_FORMATS, *TENSOR_FORMATS, *plugins())


by_any_suffix = suffix_lookup(formats)


def second_choice(path: str) -> Format | None:
    """Return the format of a file that its suffix's own does not claim: not every zip holds a zarr store."""
    first, name = by_any_suffix(path), path.lower()
    return next(
        (f for f in formats() if f.is_auxiliary and f is not first and name.endswith(f.suffixes)), None
    )


def by_name(name: str) -> Format:
    return next(format for format in formats() if format.name == name)


def by_suffix(path: str) -> Format | None:
    """Return the format only if such a file is data wherever it lies."""
    format = by_any_suffix(path)
    return None if format is None or format.is_auxiliary else format


def by_entries(names: Collection[str]) -> Format | None:
    """Return the format of a folder that is a store."""
    return next((format for format in formats() if format.claims_folder(names)), None)


def by_content(fs: FileSystem, path: str) -> Format | None:
    if fs.is_folder(path):
        return by_entries(dict(fs.entries(path)))
    head = fs.open(path).head(64)
    return next((format for format in formats() if head.startswith(format.magic)), None)


def unknown_format_advice() -> str:
    names = ", ".join(format.name for format in formats() if not isinstance(format, CompressedTarFormat))
    return f"iobench reads {names}, and headerless memmaps when given their {option_name('dtype')}"


@functools.cache
def suffix_pattern(*, with_auxiliary: bool = True) -> re.Pattern[str]:
    """Match the data suffixes at the end of each part of a key."""
    known = (
        suffix
        for suffix, format in suffix_table(formats()).items()
        if with_auxiliary or not format.is_auxiliary
    )
    suffixes = sorted({*known, *RawFormat.suffixes}, key=len, reverse=True)
    return re.compile(f"(?<=[^/])(?:{'|'.join(map(re.escape, suffixes))})+(?=/|$)", re.IGNORECASE)


class UnknownFormat(Format):
    """A listed file whose suffix says nothing: its content decides when it is read."""

    reads_urls = True
    name = "unknown"

    def open(self, path: StoredPath) -> StoredArray | Container:
        format = by_content(path.fs, str(path))
        if format is None:
            raise ValueError(f"is in an unknown format; {unknown_format_advice()}")
        return open_in(format, path.fs, str(path))
