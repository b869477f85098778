"""Which part of its file each row of a list means. Times and channels are applied, or the list is refused."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iobench.core.errors import DamagedError, blame, kind_of
from iobench.core.hints import option
from iobench.core.items import Array
from iobench.formats.base import IMAGES
from iobench.sources import times
from iobench.sources.channels import channels_of, refuse_other_channels, varies_within
from iobench.sources.dialects import holds_paths
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.segments import SLACK_S, LimitKind, segments_of, whole_files_hint
from iobench.sources.tables import Table
from iobench.sources.times import EDGES, Column

NONE = "none"
ASIDE = {"context", "prompt", "enroll", "enrollment", "enrolment"}
_IN_STEP = {"clean", "noisy", "input", "target", "mix", "mixture"}
"""Words in the name of a column of other recordings than the row's, and of other takes of the row's."""
_SPAN_NAME = re.compile(r"(?:time.?)?(?:segment|span|interval|range|stamp|time|offset|crop|window)s?", re.I)
_NUMBER = r"(\d[\d:]*(?:\.\d+)?)"
_TWO_NUMBERS = re.compile(rf"(?<![^\s\[(]){_NUMBER}[-,;>\s]+{_NUMBER}(?![^\s\])])")
_ONE_SPAN = re.compile(
    r"""\[?\{[^{}]*["']\w*(?:start|begin|onset|offset)\w*["']: *["']?\d[^{}]*\}\]?""", re.I
)
_FEWEST_SAMPLES = 100


def is_edge_column(name: str, cells: Array) -> bool:
    """Whether a label would be taken for where a segment starts or ends."""
    column = times.column_of(name, cells.tolist())
    return column is not None and column.role in EDGES


def list_segments(table: Table, catalog: FileCatalog, chosen: str | None) -> Array | None:
    """Return the arguments of `segment_of` for each row. `chosen` is the option `segments`."""
    if chosen == NONE or (chosen is None and all(format.kind == IMAGES for format in catalog.formats)):
        return None
    if not table.columns and chosen is None:
        return table.segments
    # Whichever of times and channel the option leaves out is found as it is without it.
    named, found = _chosen(table, chosen) if chosen else [], _found(table)
    named_times = [column for column in named if column.role != "channel"]
    named_channels = [column for column in named if column.role == "channel"]
    files, segments = _file_numbers(catalog), table.segments
    if segments is None:
        segments = _times(table, named_times or found, is_chosen=bool(named_times))
        if segments is None and not named_times:
            _refuse_unread(table, files)
            segments = _nemo_durations(table, found)
        elif segments is not None and files.max() + 1 == len(files):
            segments = _unless_files_are_segments(segments, catalog)
    elif named_times or (named and segments.shape[1] > 3):
        raise ValueError(
            f"states its own segments, so it can only be opened as it is, or {whole_files_hint()}"
        )
    channels = named_channels or [column for column in found if column.role == "channel"]
    if not channels:
        refuse_other_channels(table, files)
    if (segments is None or segments.shape[1] == 3) and (
        picked := channels_of(channels, files, is_chosen=bool(named_channels))
    ):
        whole = np.tile([np.nan, np.nan, LimitKind.NEMO_DURATION], (len(files), 1))
        segments = np.column_stack((whole if segments is None else segments, *picked))
    return segments


def _file_numbers(catalog: FileCatalog) -> Array:
    return np.unique(np.fromiter(map(hash, catalog.files), np.int64), return_inverse=True)[1]


def _ask(problem: str, start: str = "START", end: str = "END", role: str = "end") -> ValueError:
    return ValueError(
        f"{problem}; to read segments, open it with {option('segments', f'start_s={start},{role}_s={end}')} "
        f"(_s is seconds; _ms and _sample are the other units), or else {whole_files_hint()}"
    )


def _ask_about(problem: str, start: Column, other: Column) -> ValueError:
    role = "duration" if other.role == "length" else "end"
    return _ask(f"its columns {start.name!r} and {other.name!r} {problem}", start.name, other.name, role)


def _chosen(table: Table, chosen: str) -> list[Column]:
    """`start_s=t0` has the column `t0` read as if it were called `start_s`."""
    names, columns = {name.casefold(): name for name in table.columns}, []
    for part in chosen.split(","):
        meaning, _, name = (word.strip() for word in part.partition("="))
        column = times.column_of(meaning, [0])
        if column is None or column.owner or column.role == "edge" or not name:
            raise _ask(f"{part!r} does not say what a column holds")
        if (column.role, name) == ("channel", NONE):
            columns.append(column._replace(cells=[None] * len(table.paths)))
            continue
        if name.casefold() not in names:
            raise ValueError(f"has no column {name!r}; besides the paths it has {list(table.columns)}")
        cells = table.columns[name if name in table.columns else names[name.casefold()]]
        columns.append(column._replace(name=meaning if column.role == "channel" else name, cells=cells))
    return columns


def _columns(table: Table) -> Iterator[Column]:
    is_of_boxes = "ymin" in map(str.casefold, table.columns)
    for name, cells in table.columns.items():
        column = times.column_of(table.titles.get(name, name), cells)
        if column and name in table.titles and column.role in EDGES:
            yield column._replace(name=name, role="edge")
        elif column and not (is_of_boxes and name.casefold() in ("xmin", "xmax")):
            yield column


def _found(table: Table) -> list[Column]:
    """Return the columns that are about these files: `src_start` for `src_wav`, or else a plain `start`."""
    own = times.own_words(table.path_name)
    columns = [column for column in _columns(table) if column.role != "edge"]
    named = [column for column in columns if column.owner and column.owner <= own]
    plain = [column for column in columns if not column.owner]
    if own & ASIDE and any(map(holds_paths, table.columns.values())):
        return named
    if "audio_filepath" in table.columns and not own & _IN_STEP:  # NeMo's times are that column's
        return named
    roles = {column.role for column in named}
    if roles & {*EDGES}:
        roles = {*roles, *EDGES, "length"}
    return named + [column for column in plain if column.role not in roles]


def _times(table: Table, columns: list[Column], *, is_chosen: bool) -> Array | None:
    starts, ends, offsets, lengths = (
        [column for column in columns if column.role == role] for role in ("start", "end", "offset", "length")
    )
    if starts and not ends and offsets and _closes(offsets[0], starts[0], lengths):
        ends, offsets = offsets, []
    starts += offsets
    if not starts:
        if is_chosen and ends + lengths:
            raise _ask(f"{option('segments')} names no start")
        return None
    is_nemo = table.path_name.endswith("_filepath") and bool(offsets)
    others = ends + [column for column in lengths if offsets and _is_called(column, "duration")] or lengths
    if not others and (is_nemo or is_chosen):
        others = [Column("duration", "length", starts[0].unit, frozenset(), [None] * len(table.paths))]
    pairs = [
        (start, other, _units(table, start, other)) for start, other in itertools.product(starts, others)
    ]
    if pairs and not any(units for *_, units in pairs):
        raise _ask_about("do not say in which unit they count", *pairs[0][:2])
    # Where a list states its times twice, the choice must not hang on the order of its columns.
    clear = sorted(
        (pair for pair in pairs if pair[2]), key=lambda p: (not _is_nemos(*p[:2]), p[2], p[0].name)
    )
    readings = [_measured(table, *pair) for pair in clear]
    for pair, reading in zip(clear[1:], readings[1:]):
        if not _agree(readings[0], reading):
            raise _ask_about(
                f"state other times than {clear[0][0].name!r} and {clear[0][1].name!r}", *pair[:2]
            )
    return readings[0] if readings and (readings[0][:, :2] > 0).any() else None


def _is_called(column: Column, name: str) -> bool:
    return column.name.casefold().endswith(name)


def _is_nemos(start: Column, other: Column) -> bool:
    return _is_called(start, "offset") and _is_called(other, "duration")


def _closes(offset: Column, start: Column, lengths: list[Column]) -> bool:
    """After an onset, an offset is an end."""
    spans = times.values_of(offset) - times.values_of(start)
    return "onset" in start.name.casefold() or any(
        np.allclose(spans, times.values_of(length), 0, SLACK_S, True) for length in lengths
    )


def _is_speechbrains(table: Table, start: Column, other: Column) -> bool:
    own, names = table.path_name, (start.name, other.name)
    is_flat = (
        "ID" in table.columns
        and "wav" in own
        and names in (("start", "stop"), (f"{own}_start", f"{own}_stop"))
    )
    return is_flat or names == (f"{own}.start", f"{own}.stop")


def _units(table: Table, start: Column, other: Column) -> tuple[str, ...]:
    """Return the unit of each of the two columns, or nothing if the list does not state them."""
    units = tuple("s" if times.is_clock(column) else column.unit for column in (start, other))
    if units == ("", "") and _is_speechbrains(table, start, other):
        firsts, lasts = times.values_of(start), times.values_of(other)
        is_whole = not (np.modf(np.concatenate((firsts, lasts)))[0] > 0).any()
        if is_whole and (np.fmax(firsts, lasts) >= _FEWEST_SAMPLES).any():
            return "sample", "sample"
    is_seconds = _is_nemos(start, other) or any(map(times.has_fractions, (start, other)))
    if {*units} == {"", "s"} or (units == ("", "") and is_seconds):
        return "s", "s"
    return units if {*units} <= {"s", "ms"} or units == ("sample", "sample") else ()


def _measured(table: Table, start: Column, other: Column, units: tuple[str, ...]) -> Array:
    starts, limits = times.values_of(start), times.values_of(other)
    if _is_nemos(start, other) and units == ("s", "s"):
        return segments_of(starts, limits, LimitKind.NEMO_DURATION)
    if len(lacking := np.flatnonzero(np.isnan(starts) & (limits > 0))):
        raise ValueError(
            f"its row for {table.paths[lacking[0]]} has {other.name!r} but no {start.name!r}; write 0 "
            "for the file's start"
        )
    is_length = other.role == "length"
    is_open = (limits == -1) | ((limits == starts) & ((starts == 0) | _is_speechbrains(table, start, other)))
    limits = np.where(is_open, np.nan, limits)
    if units[0] == "sample":
        ends = np.nan_to_num(starts) + limits if is_length else limits
        return segments_of(starts, ends, LimitKind.END_SAMPLE)
    starts, limits = (values / (1000 if unit == "ms" else 1) for values, unit in zip((starts, limits), units))
    return segments_of(starts, limits, LimitKind.DURATION if is_length else LimitKind.END)


def _edges(segments: Array) -> Array:
    starts = np.nan_to_num(segments[:, 0])
    ends = np.where(segments[:, 2] < LimitKind.END, starts + segments[:, 1], segments[:, 1])
    return np.column_stack((starts, ends))


def _agree(first: Array, second: Array) -> bool:
    edges = [np.nan_to_num(_edges(reading)) for reading in (first, second)]
    if (first[0, 2] == LimitKind.END_SAMPLE) != (second[0, 2] == LimitKind.END_SAMPLE):  # by some sample rate
        in_seconds, in_samples = edges[::-1] if first[0, 2] == LimitKind.END_SAMPLE else edges
        edges = [in_seconds, in_samples * in_seconds.max() / max(in_samples.max(), 1)]
    return bool(np.allclose(edges[0], edges[1], 0, SLACK_S))


def _unless_files_are_segments(segments: Array, catalog: FileCatalog) -> Array:
    """Files may be the segments already, as in UrbanSound8K and AudioSet. Each read checks the choice."""
    starts, ends = _edges(segments).T
    row, is_samples = int(starts.argmax()), segments[0, 2] == LimitKind.END_SAMPLE
    try:
        info = catalog.open(row).info
    except Exception as error:
        if kind_of(error) is DamagedError:
            return segments  # reading the item reports it
        raise blame(catalog.where(row), error) from error
    finally:
        catalog.close()
    if not info.sample_rate:
        return segments
    seconds, scale = info.shape[1] / info.sample_rate, info.sample_rate if is_samples else 1
    if ends[row] / scale <= seconds + SLACK_S or not abs((ends - starts)[row] / scale - seconds) <= SLACK_S:
        return segments
    if np.isnan(ends[starts > 0]).any():
        return segments
    kind = LimitKind.END_SAMPLE if is_samples else LimitKind.DURATION
    return np.column_stack((np.full(len(starts), np.nan), ends - starts, np.full(len(starts), kind)))


def _nemo_durations(table: Table, columns: list[Column]) -> Array | None:
    """NeMo reads no more of a file than its duration."""
    for column in columns if table.path_name.endswith("_filepath") else ():
        if _is_called(column, "duration"):
            return segments_of(
                np.full(len(table.paths), np.nan), times.values_of(column), LimitKind.NEMO_DURATION
            )
    return None


def _refuse_unread(table: Table, files: Array) -> None:
    """No times were applied, so nothing that looks like them may be left."""
    is_aside = times.own_words(table.path_name) & ASIDE and any(map(holds_paths, table.columns.values()))
    if is_aside:
        return
    columns = [column for column in _columns(table) if column.role != "channel" and not column.owner & ASIDE]
    edges = [c for c in columns if c.role in EDGES and any(re.search("[1-9]", str(cell)) for cell in c.cells)]
    for start, other in itertools.permutations(columns, 2):
        is_pair = start.role == other.role == "edge" or (
            start.role in ("start", "offset")
            and other.role not in ("start", "edge")
            and start.owner <= other.owner
        )
        if is_pair and (start in edges or other in edges):
            raise _ask_about("may be where each row's segment lies", start, other)
    for column in edges:
        if column.role != "edge" and not column.owner and column.name.casefold() not in ("from", "to"):
            raise _ask(f"its column {column.name!r} may be where each row's segment starts or ends")
    for name, cells in table.columns.items():
        if all(_ONE_SPAN.fullmatch(str(cell)) for cell in cells):
            raise _ask(f"its column {name!r} may hold each row's times, which need a column each")
    _refuse_unnamed(table, files, {column.name for column in columns if column.role == "length"})


def _numbers(cells: Sequence[Any]) -> Array | None:
    try:
        return times.numbers(cells)
    except ValueError:
        return None


def _two_numbers(cells: Sequence[Any]) -> list[Array | None]:
    matches = list(itertools.takewhile(bool, (_TWO_NUMBERS.search(str(cell)) for cell in cells)))
    if len(matches) < len(cells):
        return [None, None]
    return [_numbers([match[side] for match in matches if match]) for side in (1, 2)]


def _refuse_unnamed(table: Table, files: Array, lengths: set[str]) -> None:
    """Two numbers may be times by any name, if the list has no header or gives one file several pairs."""
    has_header, has_repeats = bool(table.path_name), files.max() + 1 < len(files)
    names = [
        name
        for name in table.columns
        if (has_repeats or not has_header or _SPAN_NAME.fullmatch(name))
        and not times.is_of_other_scale(name)
        and "id" not in times.words_of(name)
    ]
    values = {name: _numbers(table.columns[name]) for name in names}
    pairs = [((a, b), values[a], values[b]) for a, b in itertools.pairwise(names)]
    pairs += [((name,), *_two_numbers(table.columns[name])) for name in names if values[name] is None]  # type: ignore[misc]
    for pair, first, second in pairs:
        if first is None or second is None or not (first >= 0).all():
            continue
        is_rising = bool(((first < second) | (second == -1)).all())
        varies = varies_within(files, first)
        if has_header:
            is_times = (is_rising or pair[-1] in lengths) and (varies or bool(_SPAN_NAME.fullmatch(pair[0])))
        else:
            # Real segments are equally long or do not overlap, unlike pairs such as id and score.
            steps = np.diff(first)
            is_tiling = not np.ptp(second) or bool(((steps <= 0) | (steps >= second[:-1] - SLACK_S)).all())
            is_times = is_rising or (varies and is_tiling)
        if is_times and len(pair) == 1:
            raise _ask(f"its column {pair[0]!r} may hold each row's times, which need a column each")
        if is_times:
            raise _ask(f"its columns {pair[0]!r} and {pair[1]!r} may be where each row's segment lies", *pair)
