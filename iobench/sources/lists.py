"""A file list becomes a catalog with labels. Only a few of its files are touched."""

import os
import posixpath
import re

import numpy as np
import xxhash

from iobench.core.hints import option
from iobench.core.items import Array
from iobench.core.urls import absolute, base_name, is_url, is_web, join, parent
from iobench.formats import registry
from iobench.formats.base import Format, claims_in
from iobench.sources import kaldi
from iobench.sources.catalog import Labels, ListRows, Skipped
from iobench.sources.dialects import SPAN, is_data_path
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.folders import format_of
from iobench.sources.keys import Strings, distinct
from iobench.sources.labels import label_column
from iobench.sources.options import SourceOptions
from iobench.sources.segment_columns import NONE, is_edge_column, list_segments
from iobench.sources.segments import LimitKind, has_times, segments_of, whole_files_hint
from iobench.sources.shards import NEMO_COLUMN, expanded, in_tars
from iobench.sources.tables import MAX_LIST_BYTES, Table, read_lines, read_table
from iobench.storage.base import FileSystem, Kind, kind_at
from iobench.storage.remote.file_system import UrlFileSystem

_PLAIN_SUFFIXES = (".csv", ".flist", ".json", ".jsonl", ".list", ".lst", ".scp", ".tsv", ".txt")
SUFFIXES = (*_PLAIN_SUFFIXES, *(f"{suffix}.gz" for suffix in _PLAIN_SUFFIXES))
# Where Common Voice and LJSpeech keep the audio that their lists name.
AUDIO_FOLDERS = ("clips/", "wavs/")
PLACEHOLDER = re.compile(r"(?:\$?\{\w+\}|\$\w+)[/\\]+")
_FOLDER_NAME = re.compile(r"(?:[/\\]|[A-Za-z]:[/\\]).*|\S*[/\\]\S*")
_PROBED_ROWS = 8
_UNKNOWN = registry.UnknownFormat()

_Place = tuple[str, str]
"""A root, and the folder in it that a list's paths leave out."""


def _clean(cells: list[str], folder: str, suffix: str, root: str) -> Strings:
    """Return paths with forward slashes, relative to the root where they lie below it."""
    text = "\0" + folder + f"{suffix}\0{folder}".join(cells) + f"{suffix}\0"
    text = text.replace("\\", "/")
    if "./" in text or "//" in text:  # `..` stays: through a link it leads elsewhere
        text = "\0".join(
            posixpath.normpath(path) if path and ".." not in path and not is_url(path) else path
            for path in text.split("\0")
        )
    text = text.replace("\0" + join(root, "").replace("\\", "/"), "\0")
    return Strings(text[1:].encode("utf-8", "surrogateescape"))


def catalog_of(fs: FileSystem, root: str, files: Strings, options: SourceOptions) -> FileCatalog:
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
    if registry.by_any_suffix(ending) and files.blob.count(f"{ending}\0".encode()) == len(files):
        numbers = np.full(len(files), number_of(first), np.uint8)
    else:
        numbers = np.fromiter(map(number_of, files), np.uint8, len(files))
    if len(formats) == 1 and (other := registry.second_choice(first)):
        probed = [join(root, file) for file in files[:3]]
        if all(fs.is_file(path) and not claims_in(formats[0], fs, path) for path in probed):
            formats = [other]
    return FileCatalog(fs, root, files, files, formats, numbers)


def locate(fs: FileSystem, cell: str, places: list[_Place]) -> _Place | None:
    for place in places:
        path = SPAN.sub("", cell).replace("\\", "/")
        if is_url(path):  # no server is asked about a cell that may only be a label
            return place if is_data_path(path) else None
        found = kind_at(fs, join(*place, path))
        if found is Kind.FILE or (found is Kind.FOLDER and is_data_path(cell)):
            return place
    return None


def _holding(fs: FileSystem, table: Table, places: list[_Place]) -> _Place | None:
    """Return the place that holds the listed files. Where several hold some, all rows decide."""

    def count(place: _Place, cells: list[str]) -> int:
        return sum(bool(locate(fs, cell + table.path_suffix, [place])) for cell in cells)

    relative = [cell for cell in table.paths if cell[0] != "/" and ":/" not in cell and ":\\" not in cell]
    for cell in relative[:: len(relative) // _PROBED_ROWS + 1]:
        found = [place for place in dict.fromkeys(places) if count(place, [cell])]
        if len(found) > 1 and count(found[0], relative) < len(relative):
            return max(found, key=lambda place: count(place, relative))
        if found:
            return found[0]
    return None


def _place(fs: FileSystem, table: Table, places: list[_Place], *, has_root: bool) -> _Place:
    """Return where the list's paths start from."""
    if (mark := PLACEHOLDER.match(table.paths[0])) and not _holding(fs, table, places):
        if not has_root:
            raise ValueError(f"does not say where {mark[0]} is; give that folder with {option('root')}")
        table.paths = [cell.removeprefix(mark[0]) or cell for cell in table.paths]
    if has_root or not table.root_line:
        return _holding(fs, table, places) or places[0]
    line = table.root_line.replace("\\", "/")
    named = [(absolute(join(base, line)), "") for base, folder in places if not folder]
    if place := _holding(fs, table, named):
        return place
    place = _holding(fs, table, places)
    if not _FOLDER_NAME.fullmatch(line):  # a title
        return place or places[0]
    if place:
        raise ValueError(
            f"its files are not in {line}, which its first line names; if those in {place[0]} are meant, "
            f"say so with {option('root')}"
        )
    return named[0]


def _take_spans(table: Table) -> None:
    """fairseq's `path:offset:length` counts samples of audio, but bytes of a zip."""
    if not re.search(r":\d+:\d+\0", "\0".join([*table.paths, ""])):
        return
    spans = np.full((len(table.paths), 2), np.nan)
    for row, cell in enumerate(table.paths):
        if (span := SPAN.search(cell)) and is_data_path(cell):
            table.paths[row], spans[row] = cell[: span.start()], (float(span[1]), float(span[2]))
            if table.paths[row].lower().endswith(".zip"):
                raise ValueError(f"names bytes in a zip ({cell}); unpack the zip, and list its files")
    if not np.isnan(spans).all():
        table.segments = segments_of(spans[:, 0], spans.sum(axis=1), LimitKind.END_SAMPLE)


def _lines_beside(fs: FileSystem, path: str, name: str) -> list[str] | None:
    for suffix in ("", ".gz"):
        kind = kind_at(fs, file := join(parent(path), name + suffix))
        if kind is Kind.FILE:
            return read_lines(fs.open(file))
        if kind is Kind.SPECIAL or (kind is None and fs.is_link(file)):
            raise ValueError("is not a regular file" if kind else "is a link that leads nowhere")
    return None


def _with_urls(fs: FileSystem, options: SourceOptions) -> UrlFileSystem:
    return fs if isinstance(fs, UrlFileSystem) else UrlFileSystem(options.storage_options)


def _admitted(fs: UrlFileSystem, cell: str) -> str:
    return fs.admit(absolute(cell)) if is_url(cell) else cell


def list_files(
    fs: FileSystem, path: str, options: SourceOptions, skipped: Skipped, shards: FileCatalog | None = None
) -> FileCatalog:
    """`shards` are the tars that hold the listed files, if they have been indexed already."""
    if fs.status(path).size_bytes > MAX_LIST_BYTES:
        raise ValueError("is in an unknown format, and over the limit of 4 GiB for a file list")
    root = absolute(options.root or parent(path))
    if is_url(root) and options.root:
        fs = _with_urls(fs, options)
        root = fs.admit(root, is_given=True)
    if options.root is not None and not is_web(root) and not fs.is_folder(root):
        raise ValueError(f"its root {options.root} is not a folder")
    if base_name(path) == kaldi.SEGMENTS:
        recordings = join(parent(path), kaldi.RECORDINGS)
        path = recordings if fs.is_file(recordings) else path
    places = [(root, ""), *((root, folder) for folder in AUDIO_FOLDERS)]
    places += [] if options.root else [(os.getcwd(), "")]  # where Kaldi's paths start

    lines, is_scp = read_lines(fs.open(path)), path.lower().endswith((".scp", ".scp.gz"))
    digest = xxhash.xxh3_128_hexdigest("\n".join(lines).encode())
    table = read_table(lines, options.column, lambda cell: bool(locate(fs, cell, places)), is_scp=is_scp)
    del lines
    _take_spans(table)
    if is_scp:
        kaldi.join(
            path,
            table,
            lambda name: _lines_beside(fs, path, name),
            skipped,
            uses_segments=options.segments != NONE,
        )
    if any("://" in cell for cell in (table.root_line, *table.paths)):
        fs = _with_urls(fs, options)
        table.root_line, *table.paths = (_admitted(fs, cell) for cell in (table.root_line, *table.paths))
    root, folder = _place(fs, table, places, has_root=bool(options.root))
    catalog = catalog_of(fs, root, _clean(table.paths, folder, table.path_suffix, root), options)
    catalog.labels = Labels(
        {name: label_column(cells, are_typed=table.is_typed) for name, cells in table.columns.items()}
    )
    if all(format.is_shard for format in catalog.formats):
        edges = [name for name, cells in catalog.labels.items() if is_edge_column(name, cells)]
        if edges and options.segments != NONE:
            raise ValueError(
                f"has times in {edges[0]!r}, but a shard stands for all its items; "
                f"open it {whole_files_hint()}"
            )
        return expanded(catalog, skipped)
    if NEMO_COLUMN in catalog.labels and (shards or not locate(fs, table.paths[0], [(root, folder)])):
        catalog = in_tars(catalog, shards)
    catalog.listing = ListRows(
        digest, f"{table.place} {table.path_name}", is_scp, np.arange(len(table.paths))
    )
    apply_segments(catalog, list_segments(table, catalog, options.segments))
    return catalog


def apply_segments(catalog: FileCatalog, segments: Array | None) -> None:
    """Give the catalog its segments, and give rows that differ keys that differ."""
    keys, facts = catalog.keys, list(catalog.labels.values())
    if has_times(segments):
        assert segments is not None
        starts = segments[:, 0].tolist()
        keys = Strings.of(f"{key}@{start:.10g}" if start > 0 else key for key, start in zip(keys, starts))
    if segments is not None:
        facts += list(segments.T)
    catalog.segments, catalog.keys = segments, distinct(keys, facts)
