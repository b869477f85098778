"""Reading the table in a file list, however it was saved or typed."""

import contextlib
import dataclasses
import gzip
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from iobench.core.items import Array
from iobench.sources import lhotse
from iobench.sources.dialects import (
    ID_SUFFIX,
    PADDING,
    Exists,
    Layout,
    choose_column,
    find_layout,
    holds_paths,
    is_content,
    is_data_path,
)
from iobench.storage.base import Blob, as_file

MAX_LIST_BYTES = 2**32
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_COMMAND = re.compile(r"\s*[^|\s]+\s+[^|\s]+\s.*\|\s*$")
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*(?:[{"]|$))')
_LJSPEECH_NAMES = ("id", "text", "normalized_text")
_COUNTED_ROW = re.compile(r".*\S(?:\t.*|\s\d+\s*)")
_BLOCK_ROWS = 512
_BLOCK_CHARACTERS = 2**22


@dataclass
class Table:
    paths: list[str]
    columns: dict[str, list[Any]]
    path_name: str = ""
    """The header of the column of paths."""
    path_suffix: str = ""
    """What completes an id to a file name, where the list holds ids."""
    root_line: str = ""
    """What may be the folder that the paths start from."""
    segments: Array | None = None
    """The segments that the list's format defines, whatever its columns are called."""
    is_typed: bool = False
    """Whether its cells have types of their own, as in JSON."""
    place: int = 0
    """Which column holds the paths, where they have no header of their own."""
    titles: dict[str, str] = field(default_factory=dict)
    """The headers of the columns that are numbered because they share one."""


def read_table(lines: list[str], column: str | None, exists: Exists, *, is_scp: bool) -> Table:
    sample = list(itertools.islice(filter(is_content, lines), 64))
    if not sample:
        raise ValueError("is an empty list")
    if _JSON_START.match(sample[0]) or any(line.startswith('{"') or line == "{" for line in sample):
        return _read_json(lines, column, sample)
    if is_scp or not all("|" in line.rstrip("| ") for line in sample[-3:]):
        _refuse_commands(lines)
    root_line = _take_root_line(lines, sample)
    layout = find_layout(lines, column, exists)
    columns = _read_columns(lines, layout)
    if not layout.probed and (layout.width > 1 or column is not None):
        layout = dataclasses.replace(layout, column=choose_column(layout.header, columns, column))
    _check_paths(lines, layout, columns[layout.column])
    paths = columns[layout.column]
    labels = _labels(columns, layout, is_scp=is_scp)
    table = Table(paths, labels, path_suffix=ID_SUFFIX if layout.holds_ids else "", place=layout.column)
    if header := layout.header:
        table.path_name = header[layout.column]
        table.titles = {f"column{n}": name for n, name in enumerate(header, 1) if header.count(name) > 1}
    else:
        table.root_line = root_line
    return table


def read_lines(blob: Blob) -> list[str]:
    blocks: list[str] = []
    file: Any = gzip.GzipFile(fileobj=as_file(blob)) if blob.path.lower().endswith(".gz") else as_file(blob)
    try:
        with io.TextIOWrapper(file, "utf-8-sig") as stream:
            while block := stream.read(_BLOCK_CHARACTERS):
                if "\0" in block:
                    raise ValueError(
                        "is not UTF-8 text (it holds zero bytes); if it is a file list, save it as UTF-8"
                    )
                if len(blocks) * _BLOCK_CHARACTERS >= MAX_LIST_BYTES:
                    raise ValueError("unpacks to more than the limit of 4 GiB for a file list")
                blocks.append(block)
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise ValueError(f"is not UTF-8 text (at {near!r}); if it is a file list, save it as UTF-8") from None
    text = "".join(blocks)
    blocks.clear()
    return text.replace("\n\ufeff", "\n").split("\n")  # lists that were joined keep each one's mark


def _take_root_line(lines: list[str], sample: list[str]) -> str:
    """fairseq names a folder on a line of its own, above rows of a path and a count."""
    for above, line in itertools.pairwise(sample):
        if any(map(is_data_path, re.split(r'[\s,;|"]', above))):
            break
        if _COUNTED_ROW.fullmatch(line) and any(map(is_data_path, re.split(r'[\s"]', line))):
            root = above.strip(f'{PADDING}"')
            if len(root.split("\t" if "\t" in line else None)) > 1:  # a header, or a row
                break
            if "/" in root or "\\" in root:
                lines[lines.index(above)] = ""
            return root
    return ""


def _refuse_commands(lines: list[str]) -> None:
    for number, line in enumerate(lines, 1):
        if "|" in line and _COMMAND.match(line) and is_content(line):
            raise ValueError(
                f"line {number} is a shell command (it ends in a pipe), which iobench never runs; "
                "list the audio file itself"
            )


def json_lines(lines: list[str]) -> Iterator[list[Any]]:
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


def _json_by_id(lines: list[str], sample: list[str]) -> list[Any] | None:
    """SpeechBrain writes one object, with an entry under each id."""
    if len(sample) > 1 and sample[0].rstrip().endswith("}") and sample[1].lstrip().startswith("{"):
        return None
    outermost: list[tuple[str, Any]] = []

    def remember(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        outermost[:] = pairs  # a dict would drop the first of two entries with one id
        return dict(pairs)

    with contextlib.suppress(ValueError):
        json.loads("\n".join(filter(is_content, lines)), object_pairs_hook=remember)
        if outermost and all(isinstance(entry, dict) for _, entry in outermost):
            return [{"id": id, **entry} for id, entry in outermost]
    return None


def _read_json(lines: list[str], column: str | None, sample: list[str]) -> Table:
    whole = _json_array(lines) if sample[0].lstrip()[0] == "[" else _json_by_id(lines, sample)
    blocks: Iterator[list[Any]] = filter(None, json_lines(lines) if whole is None else [whole])
    first = next(blocks, None)
    if first is None:
        raise ValueError("is an empty list")
    blocks = itertools.chain([first], blocks)
    if not lhotse.is_manifest(first[0]):
        return _json_table(blocks, column)
    rows = map(lhotse.flatten, itertools.chain.from_iterable(blocks))
    table = _json_table(iter(lambda: list(itertools.islice(rows, _BLOCK_ROWS)), []), column or "path")
    table.segments = lhotse.take_segments(table.columns)
    return table


def _paths_in(cells: list[Any]) -> list[Any]:
    """SpeechBrain may give `{"file": ..., "start": ..., "stop": ...}` in place of a path."""
    return [cell.get("file", cell.get("path")) if isinstance(cell, dict) else cell for cell in cells]


def json_columns(blocks: Iterable[list[Any]]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    count = 0
    for entries in blocks:
        for name in dict.fromkeys(itertools.chain.from_iterable(entries)):
            if name not in columns:
                columns[name] = [None] * count
        for name, values in columns.items():
            values += [entry.get(name) for entry in entries]
        count += len(entries)
    return columns


def _json_table(blocks: Iterable[list[Any]], column: str | None) -> Table:
    columns = json_columns(blocks)
    names = list(columns)
    if "recording_id" in columns and not any(map(holds_paths, map(_paths_in, columns.values()))):
        raise ValueError("holds lhotse's supervisions, which name no files; open the cuts made from them")
    name = names[choose_column(names, list(map(_paths_in, columns.values())), column)]
    paths = columns.pop(name)
    if dict in set(map(type, paths)):
        nested = [cell if isinstance(cell, dict) else {} for cell in paths]
        for key in dict.fromkeys(itertools.chain.from_iterable(nested)):
            if key not in ("file", "path"):
                columns[f"{name}.{key}"] = [cell.get(key) for cell in nested]
        paths = _paths_in(paths)
    for number, cell in enumerate(paths, 1):
        if not isinstance(cell, str) or not cell or "\0" in cell:
            raise ValueError(f"entry {number} has no path in {name!r}")
    return Table(paths, columns, name, is_typed=True)


def _read_columns(lines: list[str], layout: Layout) -> list[list[str]]:
    width, place = layout.width, layout.column
    columns: list[list[str]] = [[] for _ in range(width)]
    rows = layout.dialect.rows(lines, layout.first_line)
    heading = layout.header[place] if layout.header else "\0"
    while block := list(itertools.islice(rows, _BLOCK_ROWS)):
        kept = [
            cells
            for number, cells in block
            if (len(cells) == width and heading not in cells[place]) or _mend(number, cells, layout)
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
    # Lists that were joined repeat their header.
    return not (layout.header and cells[place].strip(f'{PADDING}"') == layout.header[place])


def _check_paths(lines: list[str], layout: Layout, paths: list[str]) -> None:
    for row, cell in enumerate(paths):
        if "." not in cell and not (cell and (layout.probed or "/" in cell or "\\" in cell)):
            numbers = (
                n for n, cells in layout.dialect.rows(lines, layout.first_line) if _mend(n, cells, layout)
            )
            number = next(itertools.islice(numbers, row, None))
            if not cell:
                raise ValueError(f"line {number} has no path")
            raise ValueError(f"line {number} has {cell!r} where the other lines have a path")


def _unquoted(cells: list[str], *, always: bool) -> list[str]:
    """A spreadsheet quotes a cell that has quotes in it. A sentence may also just be a quotation."""
    return [
        cell[1:-1].replace('""', '"')
        if cell[:1] == '"'
        and (always or '""' in cell or is_data_path(cell[1:-1]))
        and _QUOTED.fullmatch(cell)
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
        if others[0] > layout.column:
            names[others[0]] = "label"
        else:
            names[others[0]] = "id" if is_scp else "speaker"
    return {names[place]: columns[place] for place in (places if layout.holds_ids else others)}
