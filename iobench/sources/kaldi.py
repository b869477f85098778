"""Kaldi's data folder: `segments` cuts the recordings of `wav.scp` into utterances, which others label."""

import re
from collections.abc import Callable

import numpy as np

from iobench.core.items import Array
from iobench.core.urls import base_name
from iobench.sources.catalog import Skipped
from iobench.sources.dialects import is_content
from iobench.sources.segments import LimitKind, segments_of, whole_files_hint
from iobench.sources.tables import Table

RECORDINGS, SEGMENTS = "wav.scp", "segments"
_LABEL_FILES = {"text": "text", "speaker": "utt2spk"}
_TIME = r"(-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_SEGMENT = re.compile(rf"\s*(\S+)\s+(\S+)\s+{_TIME}\s+{_TIME}(?:\s+(\d+))?\s*")


def join(
    path: str,
    table: Table,
    lines_beside: Callable[[str], list[str] | None],
    skipped: Skipped,
    *,
    uses_segments: bool,
) -> None:
    """Give the table of an scp file the utterances and the labels that lie beside it."""
    is_main = base_name(path).lower().removesuffix(".gz") == RECORDINGS
    try:
        if uses_segments and (lines := lines_beside(SEGMENTS)) is not None:
            _apply_segments(table, *_segments(lines), skipped, is_main=is_main)
    except ValueError as error:
        raise ValueError(
            f"the file {SEGMENTS!r} beside it {error}; mend that, or open the list {whole_files_hint()}"
        ) from None
    if "id" not in table.columns or not (is_main or table.segments is not None):
        return
    for label, file in _LABEL_FILES.items():
        try:
            values = _by_id(lines_beside(file) or [])
        except ValueError as error:
            raise ValueError(
                f"the file {file!r} beside it, which holds its label {label!r}, {error}"
            ) from None
        if not values.keys().isdisjoint(table.columns["id"]):
            table.columns.setdefault(label, [values.get(id) for id in table.columns["id"]])


def _by_id(lines: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for id, *rest in (line.split(None, 1) for line in lines if line.strip()):
        value = "".join(rest).strip()
        if values.setdefault(id, value) != value:
            raise ValueError(f"has two different lines for {id!r}")
    return values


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


def _apply_segments(
    table: Table,
    utterances: list[str],
    recordings: list[str],
    numbers: Array,
    skipped: Skipped,
    *,
    is_main: bool,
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
    if is_main and len(kept) < len(recordings):  # any other list may choose among the recordings
        lacking = next(recording for recording in recordings if recording not in row_of)
        raise ValueError(
            f"has {len(recordings) - len(kept):,} utterances of recordings that are not listed, such as "
            f"{lacking!r} (Kaldi's fix_data_dir.sh removes them)"
        )
    for id in sorted(row_of.keys() - set(recordings)):
        skipped.add(table.paths[row_of[id]], f"a recording without {SEGMENTS}")
    table.paths = [table.paths[row_of[recordings[place]]] for place in kept]
    table.columns = {
        name: [cells[place] for place in kept]
        for name, cells in (("id", utterances), ("recording", recordings))
    }
    starts, ends, channels = numbers[kept].T
    table.segments = segments_of(starts, ends, LimitKind.END, *([channels] if channels.max() >= 0 else []))
