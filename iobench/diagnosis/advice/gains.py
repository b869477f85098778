"""What a fix has gained, and the thresholds from which `run` and `profile` advise it."""

from collections.abc import Mapping
from typing import NamedTuple

from iobench.core.intervals import estimate

SCREENING = 0
"""The round that chooses the finalists. Luck may have put them ahead there, so later rounds count."""
TIE = 1.1
"""Of two setups that are closer than this, the simpler wins."""
MOST_PAYBACK_EPOCHS = 300


class Gain(NamedTuple):
    value: float
    low: float
    high: float
    rounds: int


class Threshold(NamedTuple):
    value: float
    low: float
    """For the lower end of the interval."""
    single_round: float
    """For a gain that has no interval."""

    def is_met_by(self, gain: Gain | None) -> bool:
        if gain is None:
            return False
        if gain.rounds == 1:
            return gain.value >= self.single_round
        return gain.value >= self.value and gain.low > self.low


SETTING = Threshold(1.1, 1.03, 1.3)
"""For a fix of a line or two."""
REWRITE = Threshold(1.3, 1.1, 2)
"""For one that takes a new Dataset, or a copy of the data."""


def paired_gain(before_s: Mapping[int, float], after_s: Mapping[int, float]) -> Gain | None:
    """Compare times of the same rounds, which cancels the machine's drift."""
    rounds = before_s.keys() & after_s.keys()
    if len(rounds) > 2:
        rounds -= {SCREENING}
    if not rounds:
        return None
    return Gain(*estimate([before_s[round] / after_s[round] for round in sorted(rounds)]), len(rounds))
