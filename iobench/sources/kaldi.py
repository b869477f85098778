"""Kaldi's data folder: `segments` cuts the recordings of `wav.scp` into utterances, which others label."""

import os
import re
from collections.abc import Callable

import numpy as np

from iobench.core.errors import warn
from iobench.core.items import Array
from iobench.sources.dialects import is_content
from iobench.sources.segments import Extent, segments_of
from iobench.sources.tables import Table

RECORDINGS, SEGMENTS = "wav.scp", "segments"
_LABEL_FILES = {"text": "text", "speaker": "utt2spk"}
_TIME = r"(-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_SEGMENT = re.compile(rf"\s*(\S+)\s+(\S+)\s+{_TIME}\s+{_TIME}(?:\s+(\d+))?\s*")


def join(path: str, table: Table, lines_beside: Callable[[str], list[str] | None]) -> None:
    """Give the table of an scp file the utterances and the labels that lie beside it."""
    is_main = os.path.basename(path).lower().removesuffix(".gz") == RECORDINGS
    try:
        if (lines := lines_beside(SEGMENTS)) is not None:
            _cut(path, table, *_segments(lines), is_main=is_main)
    except ValueError as error:
        warn(f"{path}: each item is a whole recording, as the file {SEGMENTS!r} beside it {error}")
    if "id" not in table.columns or not (is_main or table.segments is not None):
        return
    for label, file in _LABEL_FILES.items():
        try:
            lines = lines_beside(file) or []
        except ValueError as error:
            warn(f"{path}: has no label {label!r}, as the file {file!r} beside it {error}")
            continue
        rows = (line.split(None, 1) for line in lines if line.strip())
        values = {id: "".join(rest).strip() for id, *rest in rows}
        if not values.keys().isdisjoint(table.columns["id"]):
            table.columns.setdefault(label, [values.get(id) for id in table.columns["id"]])


def _segments(lines: list[str]) -> tuple[list[str], list[str], Array]:
    utterances, recordings, numbers = [], [], list[float]()
    for number, line in enumerate(lines, 1):
        if match := _SEGMENT.fullmatch(line):
            utterances.append(match[1])
            recordings.append(match[2])
            numbers += (float(match[3]), float(match[4]), float(match[5] or -1))
        elif is_content(line):
            raise ValueError(f"has no utterance, recording, start and end in line {number}")
    return utterances, recordings, np.array(numbers).reshape(-1, 3)


def _cut(
    path: str, table: Table, utterances: list[str], recordings: list[str], numbers: Array, *, is_main: bool
) -> None:
    ids = table.columns.get("id", [])
    row_of = {id: row for row, id in enumerate(ids)}
    kept = [place for place, recording in enumerate(recordings) if recording in row_of]
    if not is_main and (not kept or row_of.keys() <= set(utterances)):
        return  # a list of utterances, such as feats.scp
    if not kept:
        raise ValueError("names none of its recordings")
    if len(row_of) < len(ids):
        raise ValueError("cannot tell its recordings apart: two have one id")
    if len(kept) < len(recordings):
        lacking = next(recording for recording in recordings if recording not in row_of)
        warn(
            f"{path}: lacks recordings that {SEGMENTS!r} names, such as {lacking!r}, so "
            f"{len(recordings) - len(kept):,} utterances are left out"
        )
    table.paths = [table.paths[row_of[recordings[place]]] for place in kept]
    table.columns = {
        name: [cells[place] for place in kept]
        for name, cells in (("id", utterances), ("recording", recordings))
    }
    starts, ends, channels = numbers[kept].T
    table.segments = segments_of(starts, ends, Extent.END, *([channels] if channels.max() >= 0 else []))
