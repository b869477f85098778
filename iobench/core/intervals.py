"""Intervals for noisy measurements."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CONFIDENCE = 0.9
_RESAMPLES = 999
TRIMMED = 0.2


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def typical(values: Sequence[float]) -> float:
    """A trimmed geometric mean: as robust as a median against a stalled round, and steadier."""
    logs = np.sort(np.log(values))
    cut = int(TRIMMED * len(logs))
    return float(np.exp(logs[cut : len(logs) - cut].mean()))


def estimate(values: Sequence[float]) -> Estimate:
    """Bootstrap positive values, such as rates or paired ratios. Fewer than four give their range."""
    value = typical(values)
    if len(values) < 4 or min(values) == max(values):
        return Estimate(value, min(value, *values), max(value, *values))
    count, cut = len(values), int(TRIMMED * len(values))
    resamples = np.log(values)[np.random.default_rng(0).integers(0, count, (_RESAMPLES, count))]
    means = np.sort(resamples)[:, cut : count - cut].mean(axis=1)
    low, high = np.exp(np.quantile(means, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])).tolist()
    return Estimate(value, min(value, low), max(value, high))
