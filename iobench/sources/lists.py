"""A file list becomes a catalog with labels. Its files are not touched."""

import json
import os
import posixpath
import re
from typing import Any

import numpy as np

from iobench.formats.registry import UnknownFormat
from iobench.items import Array
from iobench.sources.catalog import Labels, Skipped
from iobench.sources.files import FileCatalog, FileCollector
from iobench.sources.folders import format_of
from iobench.sources.keys import Strings
from iobench.sources.options import SourceOptions
from iobench.sources.tables import read_table

SUFFIXES = (".csv", ".flist", ".json", ".jsonl", ".list", ".lst", ".scp", ".tsv", ".txt")
MAX_LIST_BYTES = 2**32
# Where Common Voice and LJSpeech keep the audio that their lists name.
_AUDIO_FOLDERS = ("clips/", "wavs/")
_INTEGER = re.compile(r"-?(?:0|[1-9]\d{0,17})")
_DECIMAL = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]\d+)?|")
_DECIMAL_COMMA = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:,\d+)?|")
_MAYBE_THOUSANDS = re.compile(r"-?(?:[1-9]\d{0,2},\d{3}|\d*)")
_UNKNOWN = UnknownFormat()


def label_column(cells: list[Any]) -> Array:
    """Make numbers of a column only if that loses nothing: `007` stays text."""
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


def _clean(path: str, root_prefix: str) -> str:
    path = path.replace("\\", "/")
    if "./" in path or "//" in path:
        path = posixpath.normpath(path) if ".." not in path else path
    return path.removeprefix(root_prefix)


def list_files(path: str, options: SourceOptions, skipped: Skipped) -> FileCatalog:
    if os.path.getsize(path) > MAX_LIST_BYTES:
        raise ValueError("is in an unknown format, and over the limit of 4 GiB for a file list")
    if options.root is not None and not os.path.isdir(options.root):
        raise ValueError(f"its root {options.root} is not a folder")
    root = os.path.abspath(options.root or os.path.dirname(path))

    def locate(cell: str) -> tuple[str, str] | None:
        # Kaldi's paths are relative to the working folder.
        places = [(root, ""), *((root, folder) for folder in _AUDIO_FOLDERS)]
        for base, folder in places if options.root else [*places, (os.getcwd(), "")]:
            if os.path.exists(os.path.join(base, folder, cell.replace("\\", "/"))):
                return base, folder
        return None

    table = read_table(path, options.column, lambda cell: locate(cell) is not None)
    found = (locate(cell + table.path_suffix) for cell in table.paths[:3])
    root, folder = next(filter(None, found), (root, ""))
    collector, raw = FileCollector(root, skipped), options.raw_format()
    root_prefix = os.path.join(root, "").replace("\\", "/")
    formats: dict[str, Any] = {}
    for cell in table.paths:
        file = _clean(folder + cell + table.path_suffix, root_prefix)
        ending = file[file.rfind(".") :]
        format = formats.get(ending)
        if format is None:
            format = format_of(file, raw, options) or raw or _UNKNOWN
            if len(formats) < 256 and ending.lower() != ".gz":
                formats[ending] = format
        collector.add(file, format)
    catalog = collector.catalog(sort=False)
    catalog.labels = Labels({name: label_column(cells) for name, cells in table.columns.items()})
    _add_segments(catalog)
    return catalog


def _add_segments(catalog: FileCatalog) -> None:
    """A NeMo line with an offset stands for a stretch of its file."""
    offsets, durations = catalog.labels.get("offset"), catalog.labels.get("duration")
    if offsets is None or durations is None or offsets.dtype.kind == "T" or durations.dtype.kind == "T":
        return
    catalog.segments = np.column_stack((offsets, durations)).astype(np.float64)
    catalog.keys = Strings.of(
        f"{key}@{offset:.10g}" if offset > 0 else key for key, offset in zip(catalog.files, offsets.tolist())
    )
