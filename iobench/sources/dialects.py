"""How a list's lines split into cells, where its table starts, and which column names the files."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from iobench.core.hints import option
from iobench.core.urls import split_query
from iobench.formats import registry
from iobench.formats.npy.reader import RawFormat

Exists = Callable[[str], bool]
"""Says whether a cell names a file. It is asked about a few cells only."""

PADDING = " \t\xa0"
ID_SUFFIX = ".wav"
SPAN = re.compile(r":(\d+):(\d+)$")
"""fairseq writes a part of a file as `path:offset:length`."""
_SAMPLE_ROWS = 64
_PROBED_ROWS = 4
_EMPTY_ROW = f'{PADDING},;|"'
_COMMENTS = ("# ", "##")
_PATH_HEADER = re.compile(r"(?:(?:audio|wav)[ _.-]?)?(?:file|path|file[ _.-]?(?:path|name))", re.I)
_KNOWN_HEADER = re.compile(rf"{_PATH_HEADER.pattern}|audio|wav|name|(?:utt[ _-]?)?id", re.I)
_ANY_FILE = re.compile(r"\S*(?:[/\\]\S+|\S\.[A-Za-z]\w{0,7})")
_NUMBER = re.compile(r"-?\d[\d.,:/ -]*")
_ENDING = re.compile(r"\.(?<=[^\0]\.)(?:(?i:nii|tar)\.)?[A-Za-z]\w*(?::\d+:\d+)?(?=\0|\?)")
_DIGIT = re.compile(r"\d")


class TextRow(NamedTuple):
    line: int
    """Counted from 1."""
    cells: list[str]


def is_content(line: str) -> bool:
    return line.strip(_EMPTY_ROW) not in ("", "#") and not line.startswith(_COMMENTS)


def is_data_path(cell: str, *, any_kind: bool = True) -> bool:
    """A suffix alone, as in a column of formats, is no path."""
    if span := SPAN.search(cell):
        cell = cell[: span.start()]
    if "?" in cell:
        cell = split_query(cell)[0]
    if "." not in cell[1:] or cell.lower().lstrip(".") == "nii.gz":
        return False
    suffixes = (*RawFormat.suffixes, ".zip") if span else RawFormat.suffixes
    by_suffix = registry.by_any_suffix if any_kind else registry.by_suffix
    return by_suffix(cell) is not None or cell.lower().endswith(suffixes)


def path_endings(cells: Sequence[Any]) -> Counter[str]:
    """Count the paths in a column by their suffix, without a call for each."""
    text = "\0".join([cell for cell in cells if type(cell) is str]) + "\0"
    counts = Counter(_ENDING.findall(text))
    return Counter({end: count for end, count in counts.items() if is_data_path(f"a{end}")})


def holds_paths(cells: Sequence[Any]) -> bool:
    """Whether most of the cells that are not empty name files."""
    count = path_endings(cells).total()
    return count > 0 and 2 * count > sum(map(bool, cells))


@dataclass(frozen=True)
class Dialect:
    separator: str | None
    """`None` is any white space. A line never holds "\\n", so that one leaves it whole."""
    quoted: bool = False
    max_splits: int = -1
    from_right: bool = False

    def rows(self, lines: list[str], first_line: int = 1) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and its cells, which may be padded."""
        separator, quoted, max_splits = self.separator, self.quoted, self.max_splits
        split = str.rsplit if self.from_right else str.split
        numbered = enumerate(itertools.islice(lines, first_line - 1, None), first_line)
        for number, line in numbered:
            if not is_content(line):
                continue
            if quoted and '"' in line:
                yield number, self._quoted_row(number, line, numbered)
            else:
                yield number, split(line, separator, max_splits)

    def _quoted_row(self, number: int, line: str, following: Iterator[tuple[int, str]]) -> list[str]:
        assert self.separator

        def lines_of_row(separator: str) -> Iterator[str]:
            yield f"{line}\n"
            # Asked for only while a quote is open. One that was never closed must not swallow rows.
            for _, more in following:
                before, quote, _ = more.partition('"')
                if any(is_data_path(cell.strip(PADDING)) for cell in (before + quote).split(separator)):
                    break
                yield f"{more}\n"
            raise ValueError(f"line {number} opens a quote that is not closed")

        return next(csv.reader(lines_of_row(self.separator), delimiter=self.separator, skipinitialspace=True))

    def sample(self, lines: list[str]) -> list[TextRow]:
        """Return the first rows, without padding."""
        rows: list[TextRow] = []
        try:
            for number, cells in itertools.islice(self.rows(lines), _SAMPLE_ROWS):
                rows.append(TextRow(number, [cell.strip(PADDING) for cell in cells]))
        except (csv.Error, ValueError):  # reading the table reports it
            rows += [
                row for row in Dialect(self.separator).sample(lines) if not rows or row.line > rows[-1].line
            ]
        width = 0
        for _, cells in rows if self.separator == "\t" else ():  # editors trim the tabs at a line's end
            cells += [""] * (width - len(cells))
            if not width and any(map(_PATH_HEADER.fullmatch, cells)):
                width = len(cells)
        return rows


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    first_line: int
    width: int
    column: int
    """Where paths are. If they are in several columns, `choose_column` decides."""
    header: list[str] | None
    probed: bool = False
    """Whether the column was found by its files, as its cells have no known suffix."""
    holds_ids: bool = False
    path_columns: int = 1


def choose_column(header: list[str] | None, columns: Sequence[Sequence[Any]], column: str | None) -> int:
    """Return which column names the items: the one that is asked for, or the only one that can."""
    names = [name.casefold() for name in header or ()]
    if column is not None and column.casefold() in names:
        return header.index(column) if header and column in header else names.index(column.casefold())
    candidates = [place for place, cells in enumerate(columns) if holds_paths(cells)]
    candidates = candidates or [place for place, cells in enumerate(columns) if path_endings(cells)]
    if column is not None:
        if column.isdecimal() and int(column) - 1 in candidates:
            return int(column) - 1
        raise ValueError(
            f"has no path column {column!r}; its columns are {header or 'unnamed: count from 1'}"
        )
    if not candidates:
        raise ValueError(
            f"is in an unknown format, and has no column of paths; {registry.unknown_format_advice()}"
        )
    preferred = {place for place in candidates if names and _PATH_HEADER.fullmatch(names[place])}
    if len(candidates) > 1:  # a recording goes before its cover, or the shard that it came from
        formats = {
            p: [registry.by_any_suffix(SPAN.sub("", end)) for end in path_endings(columns[p])]
            for p in candidates
        }
        firm = [p for p in candidates if not all(format and format.is_auxiliary for format in formats[p])]
        if len(firm) == 1 and all(format and format.kind == "audio" for format in formats[firm[0]]):
            preferred.add(firm[0])
    if len(candidates) == 1 or len(preferred) == 1:
        return min(preferred or candidates)
    raise _several(header, candidates)


def _several(header: list[str] | None, places: list[int]) -> ValueError:
    shown = ", ".join(header[place] if header else str(place + 1) for place in places)
    return ValueError(f"has several columns of paths ({shown}); choose one with {option('column')}")


def _is_quoted(lines: list[str], separator: str) -> bool:
    """Tabs and bars come with stray quotes (Common Voice, LJSpeech), unless a CSV writer set them all."""
    text = "\n".join([line for line in lines if '"' in line])
    if separator not in text:
        return False
    quoted = re.compile(rf'(?<![^{separator}\n])"((?:[^"]|"")*+)"(?![^{separator}\n])')
    cells = quoted.findall(text)
    spans_rows = (
        is_data_path(part) for cell in cells if "\n" in cell for part in re.split(f"[{separator}\n]", cell)
    )
    if '"' in quoted.sub("", text) or any(spans_rows):
        return False
    return any(is_data_path(cell) or any(mark in cell for mark in f'"\n{separator}') for cell in cells)


def _dialects(lines: list[str]) -> Iterator[Dialect]:
    last_lines = list(itertools.islice(filter(is_content, lines), _SAMPLE_ROWS))[-3:]
    for separator in "\t|":
        is_all_quoted = all(f'"{separator}' in line and line[0] == '"' for line in last_lines)
        yield Dialect(separator, is_all_quoted or _is_quoted(lines, separator))
    yield from (Dialect(separator, quoted=True) for separator in ";,")
    yield Dialect(None, max_splits=1)
    if len(words := last_lines[-1].split()) > 2:
        last_path = max((place for place, word in enumerate(words) if is_data_path(word)), default=0)
        yield Dialect(None, max_splits=min(len(words) - 1, last_path + 1))
    yield Dialect(None, max_splits=1, from_right=True)
    yield Dialect("\n")


def _header(above: list[TextRow], dialect: Dialect, width: int, place: int) -> list[str] | None:
    """Tell the header from the titles and notes above a table."""
    rows = [cells for _, cells in reversed(above) if len(cells) == width and cells[place]]
    for cells in rows:
        if _KNOWN_HEADER.fullmatch(cells[place]):
            return cells
    for cells in rows if dialect.separator else ():
        if sum(map(bool, cells)) > 1 and not any(map(_NUMBER.fullmatch, cells)):
            return cells
    return None


def _layout_of_paths(rows: list[TextRow], dialect: Dialect, exists: Exists) -> Layout | None:
    with_paths = [cells for _, cells in rows if any(is_data_path(cell.strip('"')) for cell in cells)]
    if not with_paths:
        return None
    ((width, count),) = Counter(map(len, with_paths)).most_common(1)
    body = [cells for cells in with_paths if len(cells) == width]
    candidates = [p for p in range(width) if 2 * sum(is_data_path(c[p].strip('"')) for c in body) > count]
    if not candidates or (width == 1 and dialect.separator != "\n"):
        return None
    place = candidates[0]

    def is_data(cells: list[str]) -> bool:
        """In doubt a line is data: a wrong item fails aloud, where a dropped one would not."""
        if cells in with_paths:
            return True
        if len(cells) != width or not cells[place] or _KNOWN_HEADER.fullmatch(cells[place]):
            return False
        return bool(_ANY_FILE.fullmatch(cells[place])) or (" " in cells[place] and exists(cells[place]))

    first = next(number for number, row in enumerate(rows) if is_data(row.cells))
    header = _header(rows[:first], dialect, width, place)
    # Whatever lies between the header and the first path is a row too, unless it has no cell there.
    for number in range(first - 1, -1, -1) if header else ():
        cells = rows[number].cells
        if cells is header:
            break
        if len(cells) == width and (cells[place] or any(map(_NUMBER.fullmatch, cells))):
            first = number
    while not header and first and dialect.separator and _is_row_like(rows[first - 1].cells, body[0]):
        first -= 1  # it has lost its path, which reading the table reports
    return Layout(dialect, rows[first].line, width, place, header, path_columns=len(candidates))


def _is_row_like(cells: list[str], row: list[str]) -> bool:
    numbered = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    is_title = " " in cells[0] and " " not in row[0]
    return any(numbered) and not is_title and numbered == [bool(_NUMBER.fullmatch(cell)) for cell in row]


def _layout_of_ids(
    rows: list[TextRow], dialect: Dialect, column: str | None, exists: Exists
) -> Layout | None:
    """LJSpeech lists ids in place of paths. Files with an unknown suffix are found in the same way."""
    for first, (_, cells) in enumerate(rows[: 4 * _PROBED_ROWS]):
        if len(cells) == 1 and dialect.separator != "\n":
            continue
        layouts = []
        for place, cell in enumerate(cells[:8]):
            if not cell or _KNOWN_HEADER.fullmatch(cell):
                continue
            if (holds_ids := exists(cell + ID_SUFFIX)) or (cell.strip("./") and exists(cell)):
                top = first
                while top and _is_like(rows[top - 1].cells, cells, place):
                    top -= 1  # rows whose files are missing are still rows
                header = _header(rows[:top], dialect, len(cells), place)
                names = (str(place + 1), header[place].casefold() if header else "id")
                if column is None or column.casefold() in names:
                    layouts.append(
                        Layout(dialect, rows[top].line, len(cells), place, header, True, holds_ids)
                    )
        # A speaker's number may happen to be a clip's name too, but it repeats.
        found = {
            layout.column: [row.cells[layout.column : layout.column + 1] for row in rows]
            for layout in layouts
        }
        counts = {place: len(set(map(tuple, cells))) for place, cells in found.items()}
        layouts = [
            layout
            for layout in layouts
            if counts[layout.column] == max(counts.values()) or not cells[layout.column].isdecimal()
        ]
        if len(layouts) > 1:
            raise _several(layouts[0].header, [layout.column for layout in layouts])
        if layouts:
            return layouts[0]
    return None


def _is_like(cells: list[str], row: list[str], place: int) -> bool:
    if len(cells) != len(row) or not cells[place] or _KNOWN_HEADER.fullmatch(cells[place]):
        return False
    is_title = " " in cells[place] and " " not in row[place] and sum(map(bool, cells)) == 1
    return not is_title and (bool(_DIGIT.search(cells[place])) or not _DIGIT.search(row[place]))


def find_layout(lines: list[str], column: str | None, exists: Exists) -> Layout:
    """The first rows propose a layout, and reading the table holds every row against it."""
    samples = {dialect: dialect.sample(lines) for dialect in _dialects(lines)}
    layouts: list[tuple[Layout, list[str]]] = []
    for dialect, rows in samples.items():
        if layout := _layout_of_paths(rows, dialect, exists):
            body = [cells for line, cells in rows if line >= layout.first_line and len(cells) == layout.width]
            # A faulty row must not hand the list to a worse dialect that happens to pass over it.
            paths = [cells[layout.column].strip('"') for cells in body]
            layouts.append((layout, list(filter(is_data_path, paths)) or paths))
    # A header says how its rows split, even if some of them are faulty.
    headed = [fit for fit in layouts if fit[0].header and fit[0].dialect.separator and fit[0].width > 1]
    layouts = headed or layouts
    most = max((len(paths) for _, paths in layouts), default=0)
    fitting = [layout for layout, paths in layouts if 4 * len(paths) >= 3 * most]
    if several := [layout for layout in fitting if layout.path_columns > 1]:
        return several[0]  # prefer two columns of paths to a path and a label that contains a path
    if len({tuple(paths) for _, paths in layouts}) > 1 and (found := _settle_by_files(layouts, exists)):
        return found
    if fitting:
        return fitting[0]
    for dialect, rows in samples.items():
        if layout := _layout_of_ids(rows, dialect, column, exists):
            return layout
    raise ValueError(
        "is in an unknown format: as a file list it has no column of paths, nor of ids with a wavs folder; "
        + registry.unknown_format_advice()
    )


def _settle_by_files(layouts: list[tuple[Layout, list[str]]], exists: Exists) -> Layout | None:
    """`old a.wav` is a path, or a label and a path. The longest reading whose files are there wins."""

    def merit(fit: tuple[Layout, list[str]]) -> tuple[int, int]:
        found = [path for path in fit[1][:_PROBED_ROWS] if exists(path)]
        # A URL's query could take in the other cells.
        return len(found), sum(len(split_query(path)[0]) for path in found)

    best = max(layouts, key=merit, default=None)
    return best[0] if best and merit(best)[0] else None
