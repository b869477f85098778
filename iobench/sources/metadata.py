"""Hugging Face's imagefolder and audiofolder: `metadata` files name a folder's items, and label them."""

import csv
import importlib
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from iobench.core.errors import blame, require
from iobench.core.hints import option
from iobench.core.items import Array
from iobench.core.urls import join
from iobench.formats.base import FIELD, IMAGES, SAMPLE, Format
from iobench.sources import kinds
from iobench.sources.catalog import Labels, Skipped
from iobench.sources.dialects import holds_paths
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.folders import EXCLUDED, NOT_DATA, format_of
from iobench.sources.keys import Strings, distinct
from iobench.sources.labels import label_column, typed_column
from iobench.sources.lists import apply_segments, catalog_of
from iobench.sources.options import SourceOptions
from iobench.sources.patterns import is_excluded
from iobench.sources.segment_columns import list_segments
from iobench.sources.splits import ALL
from iobench.sources.tables import Table, json_columns, json_lines, read_lines
from iobench.storage.base import Blob, FileSystem, as_file

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_COLUMN = re.compile(r"(?:(.*)_)?file_name", re.IGNORECASE)
_HEAD_BYTES, _TITLE_LINES = 2**20, 16
_SPLITS = {
    split: re.compile(rf"(?<![^-._ 0-9/])(?:{words})[-._ 0-9/]")
    for split, words in (
        ("train", "train|training"),
        ("validation", "validation|valid|dev|val"),
        ("test", "test|testing|eval|evaluation"),
    )
}
# `datasets` reads a CSV with pandas, which takes these for no value in any column.
_NULLS = {
    *("", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>"),
    *("N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"),
}
_INTEGER = re.compile(r" *[-+]?\d+ *", re.ASCII)
_FLOAT = re.compile(r" *[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|infinity) *", re.ASCII | re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"\A(-?\d+),(\d+)\Z")
_UNLISTED = "not named by the folder's metadata (without the metadata file, every file is an item)"

_Columns = dict[str, list[Any]]


def _as_pandas(texts: list[str]) -> list[Any]:
    values = set(texts) - _NULLS
    parse: Any = str
    if all(map(_INTEGER.fullmatch, values)):
        parse = int
    elif all(map(_FLOAT.fullmatch, values)):
        parse = float
    elif {value.lower() for value in values} <= {"true", "false"}:
        parse = {value: value.lower() == "true" for value in values}.get
    return [parse(text) if text in values else None for text in texts]


def _header(lines: list[str]) -> tuple[int, str] | None:
    """Return the number of the line that names the columns, and its separator."""
    for number, line in enumerate(lines[:_TITLE_LINES]):
        if any(_FILE_COLUMN.fullmatch(cell.strip('" ')) for cell in re.split("[,;\t]", line)):
            return number, max(",;\t", key=line.count)
    return None


def _csv_columns(lines: list[str]) -> _Columns:
    if (found := _header(lines)) is None:
        return {}
    first, separator = found
    reader = csv.reader((f"{line}\n" for line in lines[first:]), delimiter=separator, strict=True)
    header, rows = [name.strip() for name in next(reader)], []
    for cells in reader:
        if "".join(cells[len(header) :]).strip():
            raise ValueError(
                f"line {first + reader.line_num} has {len(cells)} cells under {len(header)} names"
            )
        if "".join(cells).strip():
            rows.append(cells + [""] * (len(header) - len(cells)))
    names = [
        f"{name}.{count}" if name and (count := header[:place].count(name)) else name or f"Unnamed: {place}"
        for place, name in enumerate(header)
    ]
    if separator == ";":  # as a spreadsheet writes where numbers have a decimal comma
        rows = [[_DECIMAL_COMMA.sub(r"\1.\2", cell) for cell in row] for row in rows]
    return {name: _as_pandas([row[place] for row in rows]) for place, name in enumerate(names)}


def _read(blob: Blob) -> _Columns:
    if blob.path.endswith(".parquet"):
        require("pyarrow", "tables")
        file = importlib.import_module("pyarrow.parquet").ParquetFile(
            as_file(blob), page_checksum_verification=True
        )
        return (
            file.read(use_threads=False).to_pydict()
            if any(map(_names_files, file.schema_arrow.names))
            else {}
        )
    if b"file_name" not in blob.read(0, min(blob.size_bytes, _HEAD_BYTES)).lower():
        return {}
    lines = read_lines(blob)
    return _csv_columns(lines) if blob.path.endswith(".csv") else json_columns(json_lines(lines))


def _names_files(column: str) -> bool:
    return bool(_FILE_COLUMN.fullmatch(column.removesuffix("s")))


def _tables(fs: FileSystem, root: str, files: list[str], present: set[str]) -> Iterator[tuple[str, _Columns]]:
    """Yield the metadata files that name files of this folder, with their paths made relative to it."""
    for file in files:
        try:
            columns = _read(fs.open(join(root, file)))
        except Exception as error:
            raise blame(join(root, file), error) from error
        named = set[str]()
        for name in filter(_names_files, columns):
            paths = [
                [_below(file, path) for path in np.ravel(np.array(cell, object))] for cell in columns[name]
            ]
            named.update(itertools.chain.from_iterable(paths))
            if _FILE_COLUMN.fullmatch(name):
                columns[name] = ["".join(path) if len(path) == 1 else "" for path in paths]
        if not named.isdisjoint(present):
            yield file, columns


def _below(metadata: str, cell: Any) -> str:
    if not isinstance(cell, str) or not cell.strip() or "\0" in cell:
        return ""
    if cell.startswith("/") or ":/" in cell.replace("\\", "/"):
        return ".."
    return posixpath.normpath(posixpath.join(posixpath.dirname(metadata), cell.replace("\\", "/")))


def _split_of(file: str) -> str:
    folder = file[: file.rfind("/") + 1]
    return next((split for split, mark in _SPLITS.items() if mark.search(folder)), "")


def _splits(metadata: list[str], paths: list[str]) -> list[str]:
    """A row is in the split of its metadata file. One file for all splits leaves that to the paths."""
    splits = {file: _split_of(file) for file in set(metadata)}
    if any(splits.values()):
        return [splits[file] or posixpath.dirname(file) or "." for file in metadata]
    by_path = list(map(_split_of, paths))
    return by_path if all(by_path) else []


def _field(column: str, format: Format) -> str:
    return column[: -len("_file_name")] or ("image" if format.kind == IMAGES else format.kind)


def open_with_metadata(
    fs: FileSystem,
    root: str,
    found: list[tuple[str, Format | None]],
    options: SourceOptions,
    skipped: Skipped,
) -> FileCatalog | None:
    """`found` is the walk of the folder. Return nothing if it has no such metadata."""
    excluded = is_excluded(options)
    files = sorted(
        file
        for file, _ in found
        if file.endswith(_NAMES) and posixpath.basename(file) in _NAMES and not excluded(file)
    )
    tables = dict(_tables(fs, root, files, {file for file, _ in found})) if files else {}
    if not tables:
        return None
    if len({posixpath.dirname(file) for file in tables}) < len(tables):
        raise ValueError(
            f"has its metadata twice ({', '.join(tables)}); leave one out with {option('exclude')}"
        )
    counts = [len(next(iter(table.values()))) for table in tables.values()]
    origins = [file for file, count in zip(tables, counts) for _ in range(count)]
    columns: _Columns = {
        name: [
            cell for table, count in zip(tables.values(), counts) for cell in table.get(name, [None] * count)
        ]
        for name in dict.fromkeys(itertools.chain.from_iterable(tables.values()))
    }
    named = {
        cell if _names_files(name) else _below(origin, cell)
        for name, cells in columns.items()
        if holds_paths(cells) or _FILE_COLUMN.fullmatch(name)
        for origin, cell in zip(origins, cells)
    }
    catalog = _catalog(fs, root, columns, origins, options)
    if options.kinds and not any(kinds.is_among(format, options.kinds) for format in catalog.formats):
        return None
    listed_kinds, splits = {format.kind for format in catalog.formats}, set(map(_split_of, named | {*tables}))
    for file, container in found:
        if file in named or file in tables:
            continue
        format = container or format_of(file, None, options)
        is_of_other_split = options.split not in (None, ALL) and _split_of(file) not in ("", options.split)
        if excluded(file) or (is_of_other_split and options.split in splits):
            skipped.add(file, EXCLUDED)
        elif format is None or (
            format.kind not in listed_kinds
            and (kinds.is_by_product(file, format.kind) or kinds.is_in_training_output(file, format.kind))
        ):
            skipped.add(file, NOT_DATA)
        else:
            skipped.add_unserved(file, _UNLISTED)
    if (
        options.split
        and "split" not in catalog.labels
        and {*map(_split_of, catalog.files)} == {options.split}
    ):
        catalog.labels["split"] = typed_column([options.split] * len(catalog.keys))
    return catalog


def _catalog(
    fs: FileSystem, root: str, columns: _Columns, origins: list[str], options: SourceOptions
) -> FileCatalog:
    """Several columns of files are the fields of each row's sample, unless `column` chooses one."""
    names = list(filter(_FILE_COLUMN.fullmatch, columns))
    if not names:
        raise ValueError(
            f"{origins[0]} gives each row a list of files, which iobench does not read; to read each file by "
            f"itself, leave that out with {option('exclude', posixpath.basename(origins[0]))}"
        )
    if options.column is not None:
        wanted = options.column.casefold()
        spellings = [wanted, f"{wanted}_file_name", *(["file_name"] if wanted in ("image", "audio") else [])]
        if not (chosen := [name for spelt in spellings for name in names if name.casefold() == spelt]):
            raise ValueError(f"has no column of files {options.column!r}; {origins[0]} has {names}")
        names = chosen[:1]
    for name in names:
        for row in (
            row for row, cell in enumerate(columns[name]) if cell in ("", "..") or cell.startswith("../")
        ):
            number = row - origins.index(origins[row]) + 1
            raise ValueError(f"row {number} of {origins[row]} has no file of this folder in {name!r}")
    paths = [columns.pop(name) for name in names]
    catalog = catalog_of(fs, root, Strings.of(itertools.chain.from_iterable(zip(*paths))), options)
    labels = Labels({name: label_column(cells, are_typed=True) for name, cells in columns.items()})
    if "split" not in labels and len(set(splits := _splits(origins, paths[0]))) > 1:
        labels["split"] = typed_column(splits)
    rows: Array = np.repeat(np.arange(len(origins)), len(names))
    catalog.labels = labels.take(rows)
    if len(names) > 1:
        formats = [catalog.formats[number] for number in catalog.format_numbers[: len(names)]]
        samples = distinct(Strings.of(paths[0]), [np.arange(len(origins))])
        catalog.labels[SAMPLE] = typed_column(list(samples))[rows]
        catalog.labels[FIELD] = typed_column(list(map(_field, names, formats)) * len(origins))
    segments = None
    if options.segments:  # `datasets` gives whole files, whatever the other columns say
        cells = {name: [column[row] for row in rows.tolist()] for name, column in columns.items()}
        segments = list_segments(Table(list(catalog.files), cells, names[0]), catalog, options.segments)
    apply_segments(catalog, segments)
    return catalog
