"""A file list becomes a catalog with labels. Its files are not touched."""

import json
import os
import posixpath
import re
from typing import Any

import numpy as np

from iobench.formats import registry
from iobench.formats.base import Format
from iobench.items import Array
from iobench.sources.catalog import Labels
from iobench.sources.dialects import is_data_path
from iobench.sources.files import FileCatalog
from iobench.sources.folders import format_of
from iobench.sources.keys import Strings
from iobench.sources.options import SourceOptions
from iobench.sources.tables import read_table

SUFFIXES = (".csv", ".flist", ".json", ".jsonl", ".list", ".lst", ".scp", ".tsv", ".txt")
MAX_LIST_BYTES = 2**32
# Where Common Voice and LJSpeech keep the audio that their lists name.
_AUDIO_FOLDERS = ("clips/", "wavs/")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)
_DECIMAL = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]\d+)?|", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:,\d+)?|")
_MAYBE_THOUSANDS = re.compile(r"-?(?:[1-9]\d{0,2},\d{3}|\d*)")
_UNKNOWN = registry.UnknownFormat()


def label_column(cells: list[Any]) -> Array:
    """Make numbers of a column only if that loses nothing: `007` stays text."""
    kinds = set(map(type, cells))
    if kinds == {float} or (kinds == {int, float} and max(map(abs, cells)) < 2**53):
        return np.array(cells, np.float64)
    texts = [cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell) for cell in cells]
    if all(map(_INTEGER.fullmatch, texts)):
        return np.array(list(map(int, texts)), np.int64)
    if any(texts) and (
        all(map(_DECIMAL.fullmatch, texts))
        or (all(map(_DECIMAL_COMMA.fullmatch, texts)) and not all(map(_MAYBE_THOUSANDS.fullmatch, texts)))
    ):
        return np.array([float(text.replace(",", ".") or "nan") for text in texts])
    if any("\0" in text for text in texts):
        raise ValueError("has a label with a zero byte in it")
    return np.array(texts, np.dtypes.StringDType())


def _clean(cells: list[str], folder: str, suffix: str, root: str) -> Strings:
    """Return paths with forward slashes, relative to the root where they lie below it."""
    text = "\0" + folder + f"{suffix}\0{folder}".join(cells) + f"{suffix}\0"
    text = text.replace("\\", "/")
    if "./" in text or "//" in text:  # `..` stays: through a link it leads elsewhere
        text = "\0".join(
            posixpath.normpath(path) if path and ".." not in path else path for path in text.split("\0")
        )
    text = text.replace("\0" + os.path.join(root, "").replace("\\", "/"), "\0")
    return Strings(text[1:].encode("utf-8", "surrogateescape"))


def _catalog(root: str, files: Strings, options: SourceOptions) -> FileCatalog:
    raw = options.raw_format()
    formats: list[Format] = []

    def number_of(file: str) -> int:
        format = format_of(file, raw, options) or raw or _UNKNOWN
        if format not in formats:
            formats.append(format)
        return formats.index(format)

    # Nearly every list has one suffix, which a count shows without a look at each path.
    first = files.at(0)
    ending = first[first.rfind(".") :]
    if registry.by_suffix(ending) and files.blob.count(f"{ending}\0".encode()) == len(files):
        numbers = np.full(len(files), number_of(first), np.uint8)
    else:
        numbers = np.fromiter(map(number_of, files), np.uint8, len(files))
    return FileCatalog(root, files, files, formats, numbers)


def list_files(path: str, options: SourceOptions) -> FileCatalog:
    if os.path.getsize(path) > MAX_LIST_BYTES:
        raise ValueError("is in an unknown format, and over the limit of 4 GiB for a file list")
    if options.root is not None and not os.path.isdir(options.root):
        raise ValueError(f"its root {options.root} is not a folder")
    root = os.path.abspath(options.root or os.path.dirname(path))

    def locate(cell: str) -> tuple[str, str] | None:
        # Kaldi's paths are relative to the working folder.
        places = [(root, ""), *((root, folder) for folder in _AUDIO_FOLDERS)]
        for base, folder in places if options.root else [*places, (os.getcwd(), "")]:
            file = os.path.join(base, folder, cell.replace("\\", "/"))
            if os.path.isfile(file) or (is_data_path(cell) and os.path.isdir(file)):
                return base, folder
        return None

    table = read_table(path, options.column, lambda cell: locate(cell) is not None)
    found = (locate(cell + table.path_suffix) for cell in table.paths[:3])
    root, folder = next(filter(None, found), (root, ""))
    files = _clean(table.paths, folder, table.path_suffix, root)
    catalog = _catalog(root, files, options)
    catalog.labels = Labels({name: label_column(cells) for name, cells in table.columns.items()})
    if "offset" in catalog.labels and ("duration" in catalog.labels or table.path_name == "audio_filepath"):
        _add_segments(catalog)
    return catalog


def _seconds(catalog: FileCatalog, name: str) -> Array:
    """Return a column of times, with NaN where there is none."""
    if name not in catalog.labels:
        return np.full(len(catalog.keys), np.nan)
    column = catalog.labels[name]
    try:
        return (np.where(column == "", "nan", column) if column.dtype.kind == "T" else column).astype(float)
    except ValueError as error:
        raise ValueError(f"its column {name!r} must hold seconds, as in 1.5 ({error})") from None


def _add_segments(catalog: FileCatalog) -> None:
    """A NeMo line with an offset stands for a stretch of its file."""
    offsets, durations = (_seconds(catalog, name) for name in ("offset", "duration"))
    catalog.segments = np.column_stack((offsets, durations))
    catalog.keys = Strings.of(
        f"{key}@{offset:.10g}" if offset > 0 else key for key, offset in zip(catalog.files, offsets.tolist())
    )
