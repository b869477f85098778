"""How `run` and `profile` spend a budget: a look at each setup, and then rounds of the best."""

import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from iobench.diagnosis.advice.gains import SCREENING, paired_gain
from iobench.probe.channel import now

Progress = Callable[[str, float, float], None]
Setup = TypeVar("Setup", bound=Hashable, contravariant=True)
_ENOUGH_ROUNDS, _MOST_ROUNDS, _NARROW = 4, 12, 1.05


@dataclass
class Budget:
    seconds: float
    progress: Progress | None = None
    started_s: float = math.inf

    def start(self) -> None:
        self.started_s = now()

    @property
    def left_s(self) -> float:
        return self.seconds - max(0, now() - self.started_s)

    def refund(self, seconds: float) -> None:
        """For work that comes on top of the budget."""
        self.started_s += seconds

    def report(self, activity: str) -> None:
        if self.progress:
            self.progress(activity, self.seconds - max(0, self.left_s), self.seconds)


class Trials(Protocol[Setup]):
    def cost_s(self, setup: Setup, round: int) -> float:
        """About how long a trial would take."""

    def run(self, setup: Setup, round: int) -> None: ...

    def periods_s(self, setup: Setup) -> Mapping[int, float]:
        """The time from step to step, by round."""


Tried = TypeVar("Tried", bound=Hashable)


class Scheduler(Generic[Tried]):
    def __init__(self, trials: Trials[Tried], budget: Budget) -> None:
        self._trials, self._budget = trials, budget
        self.unaffordable: dict[Tried, float] = {}
        """The setups that were left out, with the seconds that a trial of each would take."""

    def screen(self, setup: Tried, activity: str = "", keep_s: float = -math.inf) -> bool:
        """Try a setup once, unless that would leave less than `keep_s` of the budget. Say whether it ran."""
        cost_s = self._trials.cost_s(setup, SCREENING)
        if self._budget.left_s - cost_s < keep_s:
            self.unaffordable[setup] = cost_s
            return False
        if activity:
            self._budget.report(activity)
        self._trials.run(setup, SCREENING)
        return True

    def confirm(self, finalists: Callable[[int], Sequence[Tried]], *, overrun_s: float = 0) -> None:
        """Time each round's finalists in random order, until their gains over the first are certain.

        With `overrun_s` there is always one round, and the first few may take that much beyond the budget.
        """
        order = random.Random(0)
        for round in range(SCREENING + 1, _MOST_ROUNDS + 1):
            setups = finalists(round)
            cost_s = sum(self._trials.cost_s(setup, round) for setup in setups)
            left_s = self._budget.left_s + (overrun_s if round < _ENOUGH_ROUNDS else 0)
            is_needed = overrun_s and round == SCREENING + 1
            if not is_needed and (left_s < 0.8 * cost_s or self._are_certain(setups)):
                return
            self._budget.report("confirming")
            for setup in order.sample(setups, len(setups)):
                self._trials.run(setup, round)

    def _are_certain(self, setups: Sequence[Tried]) -> bool:
        periods_s = [self._trials.periods_s(setup) for setup in setups]
        gains = (paired_gain(periods_s[0], other) for other in periods_s[1:])
        return all(
            gain and gain.rounds >= _ENOUGH_ROUNDS and gain.high < _NARROW * gain.low for gain in gains
        )
