"""Which columns of a list mean a stretch, and in what unit. Each such column is applied or named."""

import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from iobench.core.errors import DamagedError, blame, kind_of, warn
from iobench.core.items import Array
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.labels import numbers, paths_in
from iobench.sources.segments import SLACK_S, Extent, segments_of


def _meanings(**words: str) -> dict[str, str]:
    return {word: meaning for meaning, text in words.items() for word in text.split()}


_ROLES = _meanings(
    start="start begin beg onset from tmin xmin",
    end="end stop finish until to tmax xmax",
    offset="offset",
    length="duration dur length len num n",
    channel="channel chan ch",
)
_UNITS = _meanings(
    seconds="s sec secs second seconds",
    milliseconds="ms msec millis millisecond milliseconds",
    samples="sample samples samp",
    frames="frame frames",
)
_FILLERS = {"t", "ts", "time", "timestamp", "in", "at", "audio", "seg", "segment", "chunk", "utt", "selector"}
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_GLUED = re.compile(
    r"^(t|time|seg|utt|audio|clip|sample|frame)?(start|begin|onset|end|stop|offset|channel)s??"
    r"(time|ms|secs?|samples?|frames?|pos|position|point|id|idx|index|\d+)?$"
)
_CLOCK, _EDGE = "(?:t|ts|time|secs?|ms|sample|frame|pos)", "(?:[012seb]|st|ed|min|max|first|last|in|out)"
_TERSE_EDGE = re.compile(rf"(?!ts$)(?:{_CLOCK} ?{_EDGE}|{_EDGE} ?{_CLOCK})(?: s| {_CLOCK})?")
_NESTED_START = re.compile(r"""[\[{].*["'][\w ]*(?:start|begin|onset|offset)[\w ]*["']: *["']?\d""", re.I)
_ALIGNMENTS = {"words", "phones", "tokens", "alignment", "alignments"}
_OTHER_SCALES = {"year", "month", "week", "day", "date", "age", "page", "char"}
_ASIDE = {"context", "prompt", "enroll", "enrollment", "enrolment"}
_IN_STEP = {"clean", "noisy", "input", "target", "mix", "mixture"}
"""Words in the name of a column of other recordings than the row's, and of other takes of the row's."""
_SPAN_NAME = re.compile(r"(?:time.?)?(?:segment|span|interval|range|stamp|time|offset|crop|window)s?", re.I)
_TWO_NUMBERS = re.compile(r"[\[( ]*(\d+(?:\.\d+)?)[-,;\s]+(\d+(?:\.\d+)?)(?:[\])\s].*)?")
_TIME = re.compile(r"(?!\d+[-/.]\d+[-/.]\d)[\[(]*\d")  # not a date
_PROBED_ROWS = 6
_MANY = 101
"""More than a score, so perhaps samples or milliseconds."""
_RENAME = (
    "for a stretch, call the columns start_s and end_s, start_ms and end_ms, or start_sample and end_sample"
)


class _Column(NamedTuple):
    name: str
    role: str
    """Empty for one that only looks like a part of a stretch."""
    unit: str
    values: Array


class _Unclear(Exception):
    """Why a pair of columns is not applied."""


def _words(name: str) -> list[str]:
    parts = _WORD_BREAK.split(name)
    return " ".join(_GLUED.sub(r"\1 \2 \3", part.lower()) for part in parts).split()


def _own_words(name: str) -> set[str]:
    """Return the words that tie a column to one of a list's columns of paths."""
    return set(_words(name)) - {*_ROLES, *_UNITS, *_FILLERS, "file", "path", "filepath", "wav"}


def _column(name: str, cells: Array, path_name: str) -> _Column | None:
    # `mix_start` belongs to `mix_wav`, and `noise_start` does not.
    words = [word for word in _words(name) if word in _ROLES or word not in {*_FILLERS, *_words(path_name)}]
    roles, units = ([table[word] for word in words if word in table] for table in (_ROLES, _UNITS))
    if roles == ["channel"] and not {"n", "num", "count"} & {*words} and name.casefold() != "channels":
        values = numbers(cells)
        return _Column(name, "channel", "", np.where(cells == "", np.nan, 0) if values is None else values)
    if _OTHER_SCALES & {*words} or name in _ALIGNMENTS:
        return None
    if cells.dtype.kind == "T" and any(_NESTED_START.match(cell[:1000]) for cell in cells[:1000]):
        return _Column(name, "", "", cells)
    is_plain = len(roles) + len(units) == len(words) and "channel" not in roles
    is_edge = any(_ROLES.get(word) in ("start", "end", "offset") for word in {*words} - {"from", "to"})
    is_terse = bool(_TERSE_EDGE.fullmatch(" ".join(_words(name))))
    is_span = bool(_SPAN_NAME.fullmatch(name))
    if not (is_edge or is_terse or is_span or (is_plain and roles)):
        return None
    values = numbers(cells)
    if values is None:
        text = next(filter(re.compile(r"\d").search, cells[:1000]), "") or next(filter(None, cells), "")
        is_named = is_terse or ((is_edge or is_plain) and roles not in ([], ["length"]))
        is_time = is_named and _TIME.match(text) and not paths_in(cells)
        return _Column(name, "", "", cells) if is_time or (is_span and _TWO_NUMBERS.match(text)) else None
    if is_plain and len(roles) == 1 and len(units) < 2 and (units or not {"n", "num"} & {*words}):
        return _Column(name, roles[0], "".join(units), values)
    return _Column(name, "", "", values) if is_edge or is_terse else None


def is_edge_column(name: str, cells: Array, path_name: str) -> bool:
    """Whether a label would be read as where a stretch starts or ends."""
    column = _column(name, cells, path_name)
    return column is not None and column.role in ("start", "end", "offset")


@dataclass
class Stretches:
    """Reads the columns of the list at `path`. `catalog` holds its labels and its whole files."""

    path: str
    path_name: str
    titles: dict[str, str]
    catalog: FileCatalog

    def _columns(self) -> list[_Column]:
        """Return the columns that may be about a stretch, with those that are named after ours first."""
        columns, own = [], _own_words(self.path_name)
        for name, cells in self.catalog.labels.items():
            if column := _column(self.titles.get(name, name), cells, self.path_name):
                is_clear = name not in self.titles or column.role in ("length", "channel")
                columns.append(column if is_clear else column._replace(role=""))
        return sorted(
            columns, key=lambda c: not (c.name.startswith(f"{self.path_name}.") or own & _own_words(c.name))
        )

    def segments(self, given: Array | None) -> Array | None:
        """Return each item's stretch, if any. `given` are those that the list's format itself defines."""
        columns, labels, own = self._columns(), self.catalog.labels, _own_words(self.path_name)
        # NeMo's `offset` and `duration` are about `audio_filepath`, and not about a recording beside it.
        others = [_own_words(name) for name, cells in labels.items() if paths_in(cells)]
        is_aside = bool(others and own & _ASIDE) or ("audio_filepath" in labels and not own & _IN_STEP)
        ours = [column for column in columns if not is_aside or own & _own_words(column.name)]
        segments, used, reason = given, list[_Column](), ""
        try:
            if given is None and not is_aside and (nemo := self._nemo(ours)):
                segments, used = nemo
            elif given is None and (used := self._pair(ours)):
                segments = self._measured(*used)
        except _Unclear as unclear:
            used, reason = [], f" ({unclear})"
        # Another file's stretch may be meant for ours too, unless ours has its own.
        others = [words for words in others if used or words & _ASIDE]
        names = {column.name for column in used}
        unused = [
            column.name
            for column in (ours if used else columns)
            if column.name not in names
            and column.role not in ("length", "channel")
            and (column.values.dtype.kind == "T" or np.nan_to_num(column.values).any())
            and not any(set() < _own_words(column.name) - own <= words for words in others)
        ]
        if unused and segments is None:
            self._name(unused, f"each item is its whole file{reason}; {_RENAME}")
        elif unused:
            self._name(unused, "other columns say which stretch an item is; remove those if these are meant")
        elif segments is None:
            self._check_durations(ours)
        for column in columns:
            if column.role == "channel" and (self._probe(column.values)[3] > 1).any():
                self._name([column.name], "each item has all of its file's channels; index them when reading")
        return segments

    def _name(self, names: list[str], outcome: str) -> None:
        warn(f"{self.path}: iobench keeps {' and '.join(map(repr, names))} as labels only, as {outcome}")

    def _probe(self, ends: Array) -> tuple[Array, Array, Array, Array]:
        """Open a few files, the one with the latest end too. Return rows, rates, seconds and channels."""
        stated = np.flatnonzero(~np.isnan(ends))
        spread = stated[:: max(1, -(-len(stated) // _PROBED_ROWS))].tolist()
        facts = []
        for row in dict.fromkeys([*spread, int(np.nanargmax(ends))] if spread else ()):
            try:
                info = self.catalog.open(row).info
            except Exception as error:
                if kind_of(error) is DamagedError:
                    continue  # reading the item reports it
                raise blame(self.catalog.where(row), error) from error
            rate = info.sample_rate
            facts.append((row, rate, info.shape[1] / rate, info.shape[0]) if rate else (row, 0, 0, 0))
        self.catalog.close()
        rows, rates, seconds, channels = np.array(facts, float).reshape(-1, 4).T
        return rows.astype(int), rates, seconds, channels

    def _nemo(self, columns: list[_Column]) -> tuple[Array, list[_Column]] | None:
        """`offset` with `duration` counts seconds, unless an onset makes the offset an end."""
        labels = self.catalog.labels
        if "offset" not in labels or not ("duration" in labels or self.path_name.endswith("_filepath")):
            return None
        pair = self._pair(columns)
        if pair and (pair[1].role == "offset" or ("duration" not in labels and pair[0].role == "offset")):
            return None
        times = []
        for name in ("offset", "duration"):
            values = numbers(labels[name]) if name in labels else np.full(len(self.catalog.keys), np.nan)
            if values is None:
                raise ValueError(f"its column {name!r} must hold seconds, as in 1.5")
            times.append(values)
        offsets, durations = times
        used = [
            column
            for column in columns
            if column.name.casefold() == "offset"
            or (column.role == "end" and np.allclose(column.values, offsets + durations, 0, SLACK_S, True))
        ]
        return segments_of(offsets, durations, Extent.NEMO_DURATION), used

    def _pair(self, columns: list[_Column]) -> list[_Column]:
        """Return the column that starts the stretch and the one that ends it, or none."""
        starts, ends, offsets, lengths = (
            [column for column in columns if column.role == role]
            for role in ("start", "end", "offset", "length")
        )
        closing = [
            (start, offset)
            for start, offset in itertools.product(starts, offsets)
            if "onset" in start.name.casefold()
            or any(np.allclose(offset.values - start.values, c.values, 0, SLACK_S, True) for c in lengths)
        ]
        pairs = [
            *closing,
            *itertools.product(starts or offsets, ends),
            *itertools.product(starts or offsets, lengths),
        ]
        return list(min(pairs, key=lambda pair: pair[0].unit != pair[1].unit, default=()))

    def _measured(self, start: _Column, other: _Column) -> Array | None:
        """Settle the unit, and hold the stretches against a few of their files."""
        starts, extents, is_length = start.values, other.values, other.role == "length"
        unit = start.unit or other.unit
        if {start.unit, other.unit} == {"seconds", "milliseconds"}:
            starts, extents = (c.values / (1 if c.unit == "seconds" else 1000) for c in (start, other))
            unit = "seconds"
        elif start.unit != other.unit and {start.unit, other.unit} != {"", "seconds"}:
            raise _Unclear(f"{start.name!r} and {other.name!r} may count in different units")
        is_speechbrain = self._is_speechbrain(start, other)
        is_open = (extents == -1) | ((extents == starts) & ((starts == 0) | is_speechbrain))
        extents = np.where(is_open, np.nan, extents)
        ends = np.nan_to_num(starts) * is_length + extents
        if 2 * (ends <= starts).sum() > len(ends):
            raise _Unclear("most rows do not end after their start")
        reach = np.fmax(starts, ends)
        if not (reach > 0).any():
            return None
        rows, rates, seconds, _ = self._probe(reach)
        if len(rows) and not rates.any():
            raise _Unclear("the files are not audio")
        rows, rates, seconds = rows[rates > 0], rates[rates > 0], seconds[rates > 0]
        per_second: dict[str, Array | int] = {"seconds": 1, "milliseconds": 1000, "samples": rates}
        fits = {name: reach[rows] / scale <= seconds + SLACK_S for name, scale in per_second.items()}
        is_guess = False
        if unit not in fits:
            fitting = [name for name, fit in fits.items() if len(fit) and fit.all()]
            unit, is_guess = self._unit(start, other, fitting)
        if unit == "samples" and self._has_points(start, other) and np.nanmax(reach) < 1000:
            raise _Unclear("their points may mark thousands")
        was_cut = np.isclose((ends - starts)[rows] / per_second[unit], seconds, 0, SLACK_S) & ~fits[unit]
        if was_cut.any():
            raise _Unclear("the files seem to be cut already")
        if 2 * fits[unit].sum() < len(rows):
            raise _Unclear(f"in {unit} they lie outside the files")
        if is_guess:
            warn(
                f"{self.path}: {start.name!r} and {other.name!r} name no unit, and are read as {unit}, which "
                f"suits the files; {_RENAME}"
            )
        if (np.isnan(starts) & ~np.isnan(ends)).any():
            warn(f"{self.path}: rows with nothing in {start.name!r} are read from their file's start")
        if unit == "samples":
            return segments_of(starts, ends, Extent.END_SAMPLE)
        scale = per_second[unit]
        return segments_of(starts / scale, extents / scale, Extent.DURATION if is_length else Extent.END)

    def _is_speechbrain(self, start: _Column, other: _Column) -> bool:
        own, names = self.path_name.casefold(), (start.name.casefold(), other.name.casefold())
        return names == (f"{own}.start", f"{own}.stop") or (
            names in (("start", "stop"), (f"{own}_start", f"{own}_stop"))
            and "id" in self.catalog.labels
            and "wav" in own
        )

    def _has_points(self, *columns: _Column) -> bool:
        """One gap in a column of whole numbers makes floats of them all, which says nothing."""
        return any(
            self.catalog.labels[column.name].dtype.kind == "f" and not np.isnan(column.values).any()
            for column in columns
        )

    def _unit(self, start: _Column, other: _Column, fitting: list[str]) -> tuple[str, bool]:
        """Return the unit of columns that name none, and whether it is a guess."""
        times = np.concatenate((start.values, other.values))
        labels = self.catalog.labels
        if not (start.unit or other.unit):
            if (np.modf(times)[0] > 0).any() or (self._has_points(start, other) and "seconds" in fitting):
                return "seconds", False
            if self._is_speechbrain(start, other) and "seconds" not in fitting:
                return "samples", False
            if "seconds" in fitting and start.name.casefold() != "from":  # which may name a speaker
                return "seconds", True
        if fitting == ["samples"] and labels[start.name].dtype == labels[other.name].dtype:
            return "samples", True
        raise _Unclear("their unit is not clear")

    def _check_durations(self, columns: list[_Column]) -> None:
        """NeMo reads no more of a file than its duration."""
        for column in columns if self.path_name.endswith("_filepath") else ():
            if column.name.endswith("duration") and column.role:
                rows, _, seconds, _ = self._probe(column.values)
                if ((column.values[rows] > 0) & (column.values[rows] < 0.9 * seconds - SLACK_S)).any():
                    self._name([column.name], "each item is its whole file, which is longer; add an offset")

    def check_unnamed(self, above: str, *, repeats_files: bool) -> None:
        """Two numbers without a header, or beside a repeated file, may be a stretch by any name."""
        has_header, labels = bool(self.path_name), self.catalog.labels
        if not labels or (has_header and not repeats_files):
            return
        if len({_ROLES.get(word) for word in {*_words(above)} - {"from", "to", "n", "num"}} - {None}) > 1:
            self._name(list(labels), f"the line above the table is not read as its header; {_RENAME}")
            return
        sample = {name: cells[:64] for name, cells in labels.items() if not _OTHER_SCALES & {*_words(name)}}
        if any(column.role not in ("length", "channel") for column in self._columns()):
            return  # named already
        pairs = [
            ([a, b], np.column_stack((sample[a], sample[b])))
            for a, b in itertools.pairwise(sample)
            if "T" not in (sample[a].dtype.kind, sample[b].dtype.kind)
        ]
        for name, cells in sample.items():
            if cells.dtype.kind == "T" and all(matches := list(map(_TWO_NUMBERS.fullmatch, cells))):
                pairs.append(([name], np.array([match.groups() for match in matches if match], float)))
        for names, values in pairs:
            first, second = values.T
            is_rising = ((first >= 0) & ((first < second) | (second == -1))).all()
            varies = repeats_files and np.ptp(first) > 0
            if has_header:
                is_stretch = is_rising and varies
            elif (np.modf(first)[0] > 0).any() or np.median(second) >= _MANY:
                is_stretch = is_rising or varies  # the second may be a length
            elif is_rising:  # a listener and a score look the same, but take no heed of the file's length
                is_stretch = (varies or np.modf(second)[0].any()) and self._fits(second)
            else:  # starts with lengths are windows, or follow one another
                steps = np.diff(first)
                is_tiling = not np.ptp(second) or ((steps <= 0) | (steps >= second[:-1])).all()
                is_stretch = varies and is_tiling and self._fits(first + second)
            if is_stretch:
                self._name(names, f"each item is its whole file; {_RENAME}")
                return

    def _fits(self, ends: Array) -> bool:
        rows, rates, seconds, _ = self._probe(ends)
        return bool(((rates == 0) | (ends[rows] <= seconds + SLACK_S)).all())
