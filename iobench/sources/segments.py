"""Items that are a segment of an audio file. Each is one row of numbers: the arguments of `segment_of`."""

import math
from enum import IntEnum

import numpy as np

from iobench.core.hints import option
from iobench.core.items import Array
from iobench.formats.base import StoredArray
from iobench.formats.views import SegmentView

SLACK_S = 0.05
"""Lists round their times, so a segment may end this long after its file."""


class LimitKind(IntEnum):
    """What the number after a segment's start is. NaN always means the rest of the file."""

    NEMO_DURATION = 0
    """Seconds, where zero or less is the rest of the file too."""
    DURATION = 1
    END = 2
    END_SAMPLE = 3
    """The start counts samples too."""


def whole_files_hint() -> str:
    return f"with {option('segments', 'none')} for whole files"


def segments_of(starts: Array, limits: Array, kind: LimitKind, *channels: Array) -> Array:
    if kind != LimitKind.NEMO_DURATION:
        limits = np.where(limits == -1, np.nan, limits)  # Kaldi's and torchaudio's "to the end"
        starts = np.where(np.isnan(starts) & ~np.isnan(limits), 0, starts)
    return np.column_stack((starts, limits, np.full(len(starts), float(kind)), *channels))


def has_times(segments: Array | None) -> bool:
    """Rows without a start mean whole files, or their channels."""
    return segments is not None and not np.isnan(segments[:, 0]).all()


def segment_of(
    audio: StoredArray, start: float, limit: float, kind: float, channel: float = -1, channels: float = 1
) -> StoredArray:
    rate = audio.info.sample_rate
    if rate is None:
        if math.isnan(start):
            return audio
        raise ValueError(f"is listed with times, but is not audio; open the list {whole_files_hint()}")
    if channel != -1:
        audio = _of_channels(audio, channel, channels)
    total = audio.info.shape[1]
    if math.isnan(start):
        seconds = limit / rate if kind == LimitKind.END_SAMPLE else limit
        if not 0 < seconds < total / rate - SLACK_S:
            return audio
        if kind != LimitKind.NEMO_DURATION:
            raise ValueError(
                f"is {total / rate:.2f} s long and listed as {seconds:.6g} s, where other files of its "
                f"list are cut already; cut this one too, or open the list {whole_files_hint()}"
            )
        start = 0  # NeMo reads a line's duration from the file's start
    if math.isinf(start) or math.isinf(limit):
        raise ValueError("is listed with an infinite time")

    def frame(time: float) -> int:
        if kind == LimitKind.NEMO_DURATION:
            return round(time * rate)
        return math.floor(
            time * (1 if kind == LimitKind.END_SAMPLE else rate) + 0.50000001
        )  # as Kaldi, lhotse

    first = frame(start)
    is_open = math.isnan(limit) or (kind == LimitKind.NEMO_DURATION and limit <= 0)
    if is_open:
        last = total
    elif kind < LimitKind.END:
        last = first + frame(limit)
    else:
        last = frame(limit)
    is_empty = min(last, total) <= first and not (is_open and first == 0)
    if is_empty or first < 0 or last > total + SLACK_S * rate:
        raise ValueError(
            f"is {total / rate:.2f} s long, but is listed from {first / rate:.6g} s to {last / rate:.6g} s; "
            f"mend the row, or if the list's times are not of these files, open it {whole_files_hint()}"
        )
    return SegmentView(audio, 1, first, min(last, total) - first)


def _of_channels(audio: StoredArray, channel: float, channels: float) -> StoredArray:
    """A NaN channel is one that the list leaves unclear. NaN `channels` are one, if the file has several."""
    count = audio.info.shape[0]
    if count == 1 and (math.isnan(channel) or math.isnan(channels)):
        return audio
    if math.isnan(channel):
        raise ValueError(
            f"has {count} channels, and its list does not say clearly which is meant; open the list with "
            f"{option('segments', 'channel=COLUMN')} if that counts from 0, with "
            f"{option('segments', 'channel_from_1=COLUMN')}, or with "
            f"{option('segments', 'channel=none')} for all channels"
        )
    taken = 1 if math.isnan(channels) else int(channels)
    if channel + taken > count:
        raise ValueError(f"has {count} channels, but is listed with channel {channel + taken - 1:.0f}")
    return SegmentView(audio, 0, int(channel), taken) if taken < count else audio
