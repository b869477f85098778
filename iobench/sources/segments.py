"""Items that are a stretch of an audio file. Each is one row of numbers: the arguments of `cut`."""

import math
from enum import IntEnum

import numpy as np

from iobench.core.items import Array
from iobench.formats.base import StoredArray
from iobench.formats.views import Stretch

SLACK_S = 0.05
"""Lists round their times, so a stretch may end this long after its file."""


class Extent(IntEnum):
    """What the number after a stretch's start is. NaN always means the rest of the file."""

    NEMO_DURATION = 0
    """Seconds, where zero or less is the rest of the file too."""
    DURATION = 1
    END = 2
    END_SAMPLE = 3
    """The start counts samples too."""


def segments_of(starts: Array, extents: Array, kind: Extent, *channels: Array) -> Array:
    if kind != Extent.NEMO_DURATION:
        extents = np.where(extents == -1, np.nan, extents)  # Kaldi's and torchaudio's "to the end"
        starts = np.where(np.isnan(starts) & ~np.isnan(extents), 0, starts)
    return np.column_stack((starts, extents, np.full(len(starts), float(kind)), *channels))


def cut(
    audio: StoredArray, start: float, extent: float, kind: float, channel: float = -1, channels: float = 1
) -> StoredArray:
    rate = audio.info.sample_rate
    if math.isnan(start):
        # NeMo reads a line's duration from the file's start. Mostly that is the file's own, rounded.
        if rate is None or not 0 < extent < audio.info.shape[1] / rate - SLACK_S:
            return audio
        start = 0
    if rate is None:
        raise ValueError("is listed with a stretch of time, but is not audio")
    if math.isinf(start) or math.isinf(extent):
        raise ValueError("is listed with an infinite time")
    count, total = audio.info.shape

    def frame(time: float) -> int:
        if kind == Extent.NEMO_DURATION:
            return round(time * rate)
        return math.floor(time * (1 if kind == Extent.END_SAMPLE else rate) + 0.50000001)  # as Kaldi, lhotse

    first = frame(start)
    is_open = math.isnan(extent) or (kind == Extent.NEMO_DURATION and extent <= 0)
    last = total if is_open else frame(extent) + (first if kind < Extent.END else 0)
    is_empty = last <= first and kind != Extent.NEMO_DURATION
    if is_empty or not 0 <= first <= total or last > total + SLACK_S * rate:
        raise ValueError(
            f"is {total / rate:.2f} s long, but is listed from {first / rate:.6g} s to {last / rate:.6g} s"
        )
    if channel + channels > count:
        raise ValueError(f"has {count} channels, but is listed with channel {channel + channels - 1:.0f}")
    if channel >= 0 and channels < count:
        audio = Stretch(audio, 0, int(channel), int(channels))
    return Stretch(audio, 1, first, min(last, total) - first)
