"""Intervals for noisy measurements."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

_CONFIDENCE = 0.9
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
    interval = stats.bootstrap(
        (np.log(values),),
        lambda logs, axis: stats.trim_mean(logs, TRIMMED, axis),
        n_resamples=999,
        confidence_level=_CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(value, min(value, float(np.exp(interval.low))), max(value, float(np.exp(interval.high))))
