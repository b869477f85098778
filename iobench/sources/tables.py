"""Reading the table in a file list, however it was saved or typed."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from iobench.sources.dialects import (
    ID_SUFFIX,
    PADDING,
    Exists,
    Layout,
    choose_column,
    find_layout,
    is_content,
    is_data_path,
)

_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_COMMAND = re.compile(r"\s*[^|\s]+\s+[^|\s]+\s.*\|\s*$")
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*(?:[{"]|$))')
_LJSPEECH_NAMES = ("id", "text", "normalized_text")
_BLOCK_ROWS = 512


@dataclass
class Table:
    paths: list[str]
    columns: dict[str, list[Any]]
    path_name: str = ""
    """The header of the column of paths."""
    path_suffix: str = ""
    """What completes an id to a file name, where the list holds ids."""


def read_table(path: str, column: str | None, exists: Exists) -> Table:
    lines = _read_lines(path)
    sample = list(itertools.islice(filter(is_content, lines), 64))
    if not sample:
        raise ValueError("is an empty list")
    if _JSON_START.match(sample[0]) or any(line.startswith('{"') or line == "{" for line in sample):
        return _read_json(lines, column, is_array=sample[0].lstrip()[0] == "[")
    is_scp = path.lower().endswith(".scp")
    if is_scp or not all("|" in line.rstrip("| ") for line in sample[-3:]):
        _refuse_commands(lines)
    layout = find_layout(lines, column, exists)
    columns = _read_columns(lines, layout)
    paths = columns[layout.column]
    labels = _labels(columns, layout, is_scp=is_scp)
    return Table(
        paths, labels, layout.header[layout.column] if layout.header else "", ID_SUFFIX * layout.holds_ids
    )


def _read_lines(path: str) -> list[str]:
    try:
        with open(path, encoding="utf-8-sig") as stream:
            text = stream.read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"is not UTF-8 text (byte {error.start:,}); if it is a file list, save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError("is not UTF-8 text (it holds zero bytes); if it is a file list, save it as UTF-8")
    return text.replace("\n\ufeff", "\n").split("\n")  # lists that were joined keep each one's mark


def _refuse_commands(lines: list[str]) -> None:
    for number, line in enumerate(lines, 1):
        if "|" in line and _COMMAND.match(line) and is_content(line):
            raise ValueError(
                f"line {number} is a shell command (it ends in a pipe), which iobench never runs; "
                "list the audio file itself"
            )


def _json_lines(lines: list[str]) -> Iterator[list[Any]]:
    """Yield blocks of entries. One call for a block is several times faster than one for each line."""
    for start in range(0, len(lines), _BLOCK_ROWS):
        block = lines[start : start + _BLOCK_ROWS]
        try:
            entries = json.loads(f"[{','.join(block)}]")
        except ValueError:
            entries = []
        if len(entries) != len(block) or set(map(type, entries)) != {dict}:
            entries = [_json_line(line, n) for n, line in enumerate(block, start + 1) if is_content(line)]
        yield entries


def _json_line(line: str, number: int) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(entry := json.loads(line), dict):
            return entry
    raise ValueError(f"line {number} is not a JSON object")


def _json_array(lines: list[str]) -> list[Any]:
    try:
        entries = json.loads("\n".join(lines))
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    return [entry if isinstance(entry, dict) else {"path": entry} for entry in entries]


def _read_json(lines: list[str], column: str | None, *, is_array: bool) -> Table:
    columns: dict[str, list[Any]] = {}
    count = 0
    for entries in [_json_array(lines)] if is_array else _json_lines(lines):
        for name in dict.fromkeys(itertools.chain.from_iterable(entries)):
            if name not in columns:
                columns[name] = [None] * count
        for name, values in columns.items():
            values += [entry.get(name) for entry in entries]
        count += len(entries)
    names = list(columns)
    candidates = [place for place, name in enumerate(names) if is_data_path(str(columns[name][0]))]
    name = names[choose_column(names, candidates, column)]
    paths = columns.pop(name)
    for number, cell in enumerate(paths, 1):
        if not isinstance(cell, str) or not cell or "\0" in cell:
            raise ValueError(f"entry {number} has no path in {name!r}")
    return Table(paths, columns, name)


def _read_columns(lines: list[str], layout: Layout) -> list[list[str]]:
    width, place = layout.width, layout.column
    columns: list[list[str]] = [[] for _ in range(width)]
    rows = layout.dialect.rows(lines, layout.first_line)
    while block := list(itertools.islice(rows, _BLOCK_ROWS)):
        kept = [
            cells
            for number, cells in block
            if (len(cells) == width and "." in cells[place][-6:]) or _mend(number, cells, layout)
        ]
        for column, more in zip(columns, zip(*kept)):
            column += [cell.strip(PADDING) for cell in more]
    if layout.dialect.quoted:
        return columns
    return [_unquoted(cells, always=number == place) for number, cells in enumerate(columns)]


def _mend(number: int, cells: list[str], layout: Layout) -> bool:
    """Give an unusual row the table's width, or refuse it. Say whether it is an item."""
    width, place = layout.width, layout.column
    # Editors drop or add empty cells at the end of a row. Any other width would shift the columns.
    if place < len(cells) < width and layout.dialect.separator == "\t":
        cells += [""] * (width - len(cells))
    elif len(cells) > width and not "".join(cells[width:]).strip():
        del cells[width:]
    elif len(cells) != width:
        raise ValueError(f"line {number} has {len(cells)} cells where the others have {width}: {cells}")
    cell = cells[place].strip(PADDING)
    if layout.header and cell == layout.header[place]:
        return False  # lists that were joined repeat it
    if not cell:
        raise ValueError(f"line {number} has no path")
    if not layout.probed and not any(mark in cell for mark in "./\\"):
        raise ValueError(f"line {number} has {cell!r} where the other lines have a path")
    return True


def _unquoted(cells: list[str], *, always: bool) -> list[str]:
    """A spreadsheet quotes a cell that has quotes in it. A sentence may also just be a quotation."""
    return [
        cell[1:-1].replace('""', '"')
        if cell[:1] == '"' and (always or '""' in cell) and _QUOTED.fullmatch(cell)
        else cell
        for cell in cells
    ]


def _labels(columns: list[list[str]], layout: Layout, *, is_scp: bool) -> dict[str, list[str]]:
    header = layout.header or [""] * layout.width
    names = [
        name if name and header.count(name) == 1 else f"column{place + 1}"
        for place, name in enumerate(header)
    ]
    places = [place for place, cells in enumerate(columns) if header[place] or any(cells)]
    others = [place for place in places if place != layout.column]
    if layout.header is None and layout.holds_ids:
        for place, name in zip([layout.column, *others], _LJSPEECH_NAMES):
            names[place] = name
    elif layout.header is None and len(others) == 1:
        names[others[0]] = "label" if others[0] > layout.column else "id" if is_scp else "speaker"
    return {names[place]: columns[place] for place in (places if layout.holds_ids else others)}
