"""The copy of a file list that names the converted files, for the user's own trainer."""

import contextlib
import csv
import gzip
import io
import json
import os
import posixpath
import re
from collections.abc import Callable
from typing import Any

from iobench.conversion.plan import Plan
from iobench.core.urls import base_name, is_url, without_signatures
from iobench.formats.staging_folder import StagingFolder
from iobench.sources import kaldi
from iobench.sources.dialects import is_content
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.ids import file_stem
from iobench.sources.label_texts import as_json
from iobench.sources.lists import AUDIO_FOLDERS, PLACEHOLDER, locate
from iobench.sources.segment_columns import is_edge_column
from iobench.sources.segments import LimitKind, has_times
from iobench.sources.tables import Table, read_table
from iobench.storage.base import as_file

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_OFFSET = re.compile(r'("offset"\s*:\s*)[-+.\deE]+')


def _is_of_a_list(plan: Plan) -> bool:
    catalog = plan.survey.arrays.catalog
    return (
        isinstance(catalog, FileCatalog) and bool(catalog.listing) and not (plan.is_bare or plan.keeps_files)
    )


def has_list(plan: Plan) -> bool:
    return _is_of_a_list(plan) and plan.renames


def write_list(plan: Plan, bad: set[int], folder: StagingFolder, destination: str) -> str | None:
    """If a list's items each became a file, write the new list. Return what to tell the user."""
    if not has_list(plan):
        if _is_of_a_list(plan) and not plan.settings.target.is_container:
            return "No list is written, as the items are packed; --no-pack gives one."
        return None
    source = plan.survey.arrays
    catalog = source.catalog
    assert isinstance(catalog, FileCatalog) and catalog.listing
    items = [item for item in range(len(plan.survey)) if item not in bad]
    files = [plan.array_names.at(number) for number in plan.array_numbers[items].tolist()]
    kept, name, form = catalog.take(plan.survey.positions[items]), base_name(source.path), ""
    if catalog.listing.is_kaldi and catalog.segments is not None and "id" in kept.labels:
        name = kaldi.RECORDINGS if name == kaldi.SEGMENTS else name
        text = "".join(f"{id} {destination}/{file}\n" for id, file in zip(kept.labels["id"], files))
        form = " Each utterance is a file, so it needs no segments."
    elif not (text := _edited(plan, kept, files, destination) or ""):
        name, text = f"{name.removesuffix('.gz').rsplit('.', 1)[0]}.csv", _as_csv(kept, files)
        form = " It is a plain CSV of paths and labels, as the list's own form could not be kept."
    while any(file.partition("/")[0] == name for file in files):
        name = f"list-{name}"
    data = text.encode(errors="surrogateescape")
    with folder.creating(folder.path(name)) as temporary, open(temporary, "wb") as stream:
        stream.write(gzip.compress(data) if name.lower().endswith(".gz") else data)
    folder.make_durable([folder.path(name)])
    return f"The list of the converted files is {destination}/{name}.{form}"


def _as_cell(label: Any) -> Any:
    if isinstance(label, list | dict):
        return json.dumps(as_json(label))
    return label if label == label else ""


def _as_csv(kept: FileCatalog, files: list[str]) -> str:
    assert kept.listing
    has_segments = has_times(kept.segments)
    labels = {
        f"source_{name}" if name.casefold() == "path" else name: list(map(_as_cell, cells.tolist()))
        for name, cells in kept.labels.items()
        if not (has_segments and is_edge_column(name, cells))
    }
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [["path", *labels], *zip(files, *labels.values())]
    )
    return text.getvalue()


def _edited(plan: Plan, kept: FileCatalog, files: list[str], destination: str) -> str | None:
    """Replace the paths in the list's own text. Return `None` unless the new text parses as expected."""
    source, listing, has_segments = plan.survey.arrays, kept.listing, has_times(kept.segments)
    assert listing

    def parse(lines: list[str], exists: Callable[[str], bool]) -> Table:
        bare = [line.rstrip("\r\n").removeprefix("\ufeff") for line in lines]
        return read_table(bare, source.options.column, exists, is_scp=listing.is_kaldi)

    if has_segments and kept.segments is not None and (kept.segments[:, 2] != LimitKind.NEMO_DURATION).any():
        return None
    with as_file(source.fs.open(source.path)) as stream:
        data = stream.read()
    lines = _LINE.findall((gzip.decompress(data) if source.path.lower().endswith(".gz") else data).decode())
    places = [(kept.root, folder) for folder in ("", *AUDIO_FOLDERS)]
    with contextlib.suppress(LookupError, ValueError):
        old = parse(lines, lambda cell: bool(locate(source.fs, cell, places)))
        has_root = "/" in old.root_line
        if old.segments is not None or (has_root and plan.settings.changes.sample_rate):  # stale lengths
            return None
        base = "" if has_root else destination
        cells = {
            row: _cell(old.paths[row], old.path_suffix, file, base, is_kaldi=listing.is_kaldi)
            for row, file in zip(listing.rows.tolist(), files)
        }
        lines = _replaced(lines, old.paths, cells, has_segments=has_segments)
        if has_root:
            first = next(number for number, line in enumerate(lines) if old.root_line in line)
            lines[first] = lines[first].replace(old.root_line, destination)
        new = parse(lines, {cell + old.path_suffix for cell in cells.values()}.__contains__)
        if has_segments and any(float(offset or 0) for offset in new.columns.get("offset", ())):
            return None
        if new.paths == list(cells.values()) and all(
            repr(new.columns.get(name, [None] * len(cells))) == repr([column[row] for row in cells])
            for name, column in old.columns.items()
            if not (has_segments and name == "offset")
        ):
            text = "".join(lines)
            return text if without_signatures(text) == text else None
    return None


def _cell(old: str, implied_suffix: str, file: str, base: str, *, is_kaldi: bool) -> str:
    """Spell a path as the list did: as an id, absolute, after a placeholder, or without `clips/`."""
    # Kaldi resolves relative paths from wherever the trainer runs, so its lists get absolute ones.
    if is_kaldi or os.path.isabs(old) or is_url(old):
        return posixpath.join(base, file)
    if mark := PLACEHOLDER.match(old):
        return mark[0] + file
    folder = next((name for name in AUDIO_FOLDERS if file_stem(name + old) == file_stem(file)), "")
    if not file.endswith(implied_suffix):
        raise ValueError("an id cannot name this file")
    return file.removeprefix(folder).removesuffix(implied_suffix)


def _replaced(lines: list[str], paths: list[str], cells: dict[int, str], *, has_segments: bool) -> list[str]:
    """Give each row its new cell, and drop the line of a row that has none."""
    lines, number, start = list(lines), 0, 0
    for row, path in enumerate(paths):
        while not (found := is_content(lines[number]) and _find(lines[number], path, start)):
            number, start = number + 1, 0
        line, (first, last) = lines[number], found
        cell = cells.get(row, "")
        if line[first:last] != path:
            cell = json.dumps(cell)[1:-1]
        line = line[:first] + cell + line[last:] if cell else ""
        lines[number] = _OFFSET.sub(r"\g<1>0.0", line) if has_segments else line
        # Only a JSON document has several rows on a line.
        number, start = (number, first + len(cell)) if len(lines) < len(paths) else (number + 1, 0)
    return [line for line in lines if line]


def _find(line: str, path: str, start: int) -> tuple[int, int] | None:
    """Return where a path is a whole cell, as it is or with JSON's escapes."""
    for spelled in dict.fromkeys((path, escaped := json.dumps(path)[1:-1], escaped.replace("/", "\\/"))):
        first = start - 1
        while (first := line.find(spelled, first + 1)) >= 0:
            last = first + len(spelled)
            if not (line[first - 1 : first] + line[last : last + 1]).strip(' \t\r\n\xa0\ufeff,;|"'):
                return first, last
    return None
