"""Finding the table in a file list, however it was saved or typed."""

import csv
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from iobench.formats import registry
from iobench.formats.npy import RawFormat

PATH_HEADERS = (
    "audio_filepath",
    "path",
    "filepath",
    "file_path",
    "audio_path",
    "wav_path",
    "file",
    "filename",
)
_ID_HEADERS = (*PATH_HEADERS, "file_name", "audio", "wav", "id", "name", "utt_id")
_SAMPLE_LINES = 64
_SPACE, _NO_SEPARATOR = " ", ""
_SEPARATORS = ("\t", "|", ";", ",", _SPACE, _NO_SEPARATOR)
_EMPTY_ROW = ' \t,;|"\xa0'
_ANY_FILE = re.compile(r"\S\.[A-Za-z]\w{0,7}$")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_COMMAND = re.compile(r"[^|\s]+\s+[^|\s]+\s.*\|\s*$")
_PADDING = " \t\xa0"


@dataclass
class Table:
    paths: list[str]
    columns: dict[str, list[Any]]
    path_suffix: str = ""
    """What completes an id to a file name, where the list holds ids."""


@dataclass
class _Reading:
    """One way to split the lines."""

    separator: str
    quoted: bool
    width: int
    column: int
    """Where the path is."""
    first_row: int = 0
    header: list[str] | None = None
    holds_ids: bool = False
    from_right: bool = False
    """For `path label` lines whose paths have spaces."""


def is_data_path(cell: str) -> bool:
    return registry.by_suffix(cell) is not None or cell.lower().endswith(RawFormat.suffixes)


def _is_content(line: str) -> bool:
    return bool(line.strip(_EMPTY_ROW)) and not (line[0] == "#" and line[1:2] in " #\t")


def read_table(path: str, column: str | None, exists: Callable[[str], bool]) -> Table:
    """`exists` says whether a cell names a file. It is asked only about a few, where the text is ambiguous."""
    try:
        with open(path, encoding="utf-8-sig") as stream:
            text = stream.read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"is not UTF-8 text (byte {error.start:,}); if it is a file list, save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError("is not UTF-8 text (it holds zero bytes); if it is a file list, save it as UTF-8")
    lines = text.split("\n")
    sample = list(itertools.islice(filter(_is_content, lines), _SAMPLE_LINES))
    if not sample:
        raise ValueError("is an empty list")
    if sample[-1].lstrip().startswith(("{", "]")) or sample[0].lstrip().startswith(("[{", '{"')):
        return _read_json(text, lines, column)
    is_scp = path.lower().endswith(".scp")
    if is_scp or not all("|" in line.rstrip("| ") for line in sample[-3:]):
        _refuse_commands(lines)
    reading = _choose_reading(sample, column, exists)
    return _read_rows(lines, reading, is_scp=is_scp)


def _refuse_commands(lines: list[str]) -> None:
    for number, line in enumerate(lines, 1):
        if "|" in line and _COMMAND.match(line):
            raise ValueError(
                f"line {number} is a shell command (it ends in a pipe), which iobench never runs; "
                "list the audio file itself"
            )


def _read_json(text: str, lines: list[str], column: str | None) -> Table:
    columns: dict[str, list[Any]] = {}
    is_array = text.lstrip().startswith("[")
    count = 0
    for number, line in enumerate(json.loads(text) if is_array else lines, 1):
        if not is_array and not _is_content(line):
            continue
        try:
            for name, value in (line if is_array else json.loads(line)).items():
                values = columns.get(name) or columns.setdefault(name, [])
                if len(values) < count:
                    values += [None] * (count - len(values))
                values.append(value)
        except (AttributeError, ValueError):
            raise ValueError(f"{'entry' if is_array else 'line'} {number} is not a JSON object") from None
        count += 1
    for values in columns.values():
        values += [None] * (count - len(values))
    names = list(columns)
    candidates = [place for place, name in enumerate(names) if is_data_path(str(columns[name][0]))]
    name = names[_choose_column(names, candidates, column)]
    paths = columns.pop(name)
    for number, cell in enumerate(paths, 1):
        if not isinstance(cell, str) or not cell or "\0" in cell:
            raise ValueError(f"entry {number} has no path in {name!r}")
    return Table(paths, columns)


def _choose_column(header: list[str] | None, candidates: list[int], column: str | None) -> int:
    names = [name.casefold() for name in header or ()]
    if column is not None:
        if column.casefold() in names:
            return names.index(column.casefold())
        if column.isdigit() and int(column) - 1 in candidates:
            return int(column) - 1
        raise ValueError(
            f"has no path column {column!r}; its columns are {header or 'unnamed: count from 1'}"
        )
    preferred = [place for place in candidates if names and names[place] in PATH_HEADERS]
    if len(candidates) == 1 or len(preferred) == 1:
        return (preferred or candidates)[0]
    if not candidates:
        raise ValueError(
            f"is in an unknown format, and has no column of paths; {registry.unknown_format_advice()}"
        )
    shown = ", ".join(header[place] if header else str(place + 1) for place in candidates)
    raise ValueError(f"has several columns of paths ({shown}); choose one with column=")


def _split(lines: Iterable[str], reading: _Reading) -> Iterator[list[str]]:
    separator = reading.separator
    if reading.quoted:
        return csv.reader((f"{line}\n" for line in lines), delimiter=separator or "\0", skipinitialspace=True)
    if separator == _NO_SEPARATOR:
        return ([line] for line in lines)
    if separator == _SPACE and reading.from_right:
        return (line.rsplit(None, 1) for line in lines)
    if separator == _SPACE:
        return (line.split(None, reading.width - 1) for line in lines)
    return (line.split(separator) for line in lines)


def _readings(sample: list[str]) -> Iterator[_Reading]:
    for separator in _SEPARATORS:
        # Tabs and bars come with stray quotes (Common Voice, LJSpeech), unless a spreadsheet quoted the rows.
        quoted = separator in (",", ";") or all(line.startswith('"') for line in sample[-3:])
        if separator != _SPACE:
            yield _Reading(separator, quoted, 0, 0)
            continue
        words = sample[-1].split()
        yield _Reading(separator, False, 2, 0)
        yield _Reading(separator, False, 2, 0, from_right=True)
        if len(words) > 2:
            last_path = max((place for place, word in enumerate(words) if is_data_path(word)), default=0)
            yield _Reading(separator, False, min(len(words), last_path + 2), last_path)


def _fit(sample: list[str], reading: _Reading, column: str | None) -> tuple[_Reading, list[str]] | None:
    """Complete a reading that makes a table of the sample, and return it with a few of its path cells."""
    try:
        rows = [[cell.strip(_PADDING) for cell in row] for row in _split(sample, reading)]
    except csv.Error:
        return None
    with_paths = [row for row in rows if any(map(is_data_path, row))]
    if not with_paths:
        return None
    width = reading.width = max({len(row) for row in with_paths}, key=[len(row) for row in with_paths].count)
    if width == 1 and reading.separator != _NO_SEPARATOR:
        return None
    body = [row for row in with_paths if len(row) == width]
    candidates = [p for p in range(width) if 2 * sum(is_data_path(row[p]) for row in body) > len(body)]
    if not candidates or 4 * len(body) < 3 * len(with_paths):
        return None

    def is_data(row: list[str]) -> bool:
        cell = row[candidates[0]] if len(row) > candidates[0] else ""
        return is_data_path(cell) or (bool(_ANY_FILE.search(cell)) and " " not in cell)

    first = reading.first_row = next(place for place, row in enumerate(rows) if is_data(row))
    if first and len(above := rows[first - 1]) == width and width > 1:
        is_named = above[candidates[0]].casefold() in _ID_HEADERS
        if is_named or (reading.separator != _SPACE and above[candidates[0]] and sum(map(bool, above)) > 1):
            reading.header = above
    reading.column = _choose_column(reading.header, candidates, column)
    return reading, [row[reading.column] for row in body[:3]]


def _choose_reading(sample: list[str], column: str | None, exists: Callable[[str], bool]) -> _Reading:
    fits, refusal = [], None
    for reading in _readings(sample):
        try:
            if fit := _fit(sample, reading, column):
                fits.append(fit)
        except ValueError as error:
            refusal = refusal or error
    if len({tuple(cells) for _, cells in fits}) > 1 or refusal:
        for reading, cells in fits:
            if any(map(exists, cells)):
                return reading
    if refusal:
        raise refusal
    return fits[0][0] if fits else _reading_of_ids(sample, exists)


def _reading_of_ids(sample: list[str], exists: Callable[[str], bool]) -> _Reading:
    """LJSpeech lists ids in place of paths."""
    for separator in ("|", "\t", ";", ",", _NO_SEPARATOR):
        quoted = separator in (",", ";") or all(line.startswith('"') for line in sample[-3:])
        reading = _Reading(separator, quoted, 0, 0)
        rows = list(_split(sample, reading))
        for first, row in enumerate(rows[:8]):
            cell = row[0].strip(_PADDING)
            if (len(row) > 1 or not separator) and cell and (exists(f"{cell}.wav") or exists(cell)):
                above = [name.strip(_PADDING) for name in rows[first - 1]] if first else []
                is_header = bool(above) and above[0].casefold() in _ID_HEADERS
                if len(above) == len(row) and all(above) and not is_header and " " not in above[0]:
                    first = 0  # rows whose files are missing are still rows
                reading.width, reading.first_row = len(row), first
                reading.header, reading.holds_ids = above if is_header else None, not exists(cell)
                return reading
    raise ValueError(
        "is in an unknown format: as a file list it has no column of paths, nor of ids with a wavs folder; "
        + registry.unknown_format_advice()
    )


def _column_names(reading: _Reading) -> list[str]:
    numbered = [f"column{place + 1}" for place in range(reading.width)]
    if reading.header:
        return [
            name if name and reading.header.count(name) == 1 else n
            for name, n in zip(reading.header, numbered)
        ]
    if reading.holds_ids:
        return [*("id", "text", "normalized_text"), *numbered[3:]][: reading.width]
    return numbered


def _read_rows(lines: list[str], reading: _Reading, *, is_scp: bool) -> Table:
    width, place = reading.width, reading.column
    content = lines if reading.quoted else filter(_is_content, lines)
    rows = _split(content, reading)
    if reading.quoted:  # a quoted cell may hold empty lines
        rows = (row for row in rows if _is_content("".join(row[:1]) or "".join(row)))
    columns: list[list[str]] = [[] for _ in range(width)]
    rows = itertools.islice(rows, reading.first_row, None)
    while block := list(itertools.islice(rows, 512)):
        for row in block:
            if len(row) != width:
                _mend_width(row, reading, lines)
        for cells, more in zip(columns, zip(*block)):
            cells += [cell.strip(_PADDING) for cell in more]
    if not reading.quoted:
        columns = [_unquoted(cells, always=number == place) for number, cells in enumerate(columns)]
    if reading.header:
        _drop_repeated_headers(columns, place, reading.header[place])
    _check_paths(columns[place], reading, lines)
    names = _column_names(reading)
    named = {
        name: cells for name, cells in zip(names, columns) if any(cells) or name in (reading.header or ())
    }
    if not reading.holds_ids:
        named.pop(names[place])
    if not reading.header and not reading.holds_ids and len(named) == 1:
        named = {"label" if place == 0 else "id" if is_scp else "speaker": next(iter(named.values()))}
    return Table(columns[place], named, ".wav" * reading.holds_ids)


def _line_number(lines: list[str], cell: str) -> int:
    first_line = cell.partition("\n")[0]
    return next((number for number, line in enumerate(lines, 1) if first_line in line), 0)


def _mend_width(row: list[str], reading: _Reading, lines: list[str]) -> None:
    """Editors drop or add empty cells at the end of a row. Any other width would shift the columns."""
    if len(row) > reading.column and len(row) < reading.width and reading.separator == "\t":
        row += [""] * (reading.width - len(row))
    elif len(row) > reading.width and not "".join(row[reading.width :]).strip():
        del row[reading.width :]
    else:
        number = _line_number(lines, max(row, key=len))
        raise ValueError(f"line {number} has {len(row)} cells where the others have {reading.width}: {row}")


def _unquoted(cells: list[str], *, always: bool) -> list[str]:
    """A spreadsheet quotes a cell that has quotes in it. A sentence may also just be a quotation."""
    return [
        cell[1:-1].replace('""', '"')
        if cell[:1] == '"' and (always or '""' in cell) and _QUOTED.fullmatch(cell)
        else cell
        for cell in cells
    ]


def _drop_repeated_headers(columns: list[list[str]], place: int, name: str) -> None:
    if name in columns[place]:
        keep = [cell != name for cell in columns[place]]
        columns[:] = [list(itertools.compress(cells, keep)) for cells in columns]


def _check_paths(paths: list[str], reading: _Reading, lines: list[str]) -> None:
    for number, cell in enumerate(paths):
        if cell and (reading.holds_ids or "." in cell[-9:] or os.sep in cell):
            continue
        if not cell:
            raise ValueError(f"row {number + 1} of its table has no path")
        raise ValueError(f"line {_line_number(lines, cell)} has {cell!r} where the other lines have a path")
