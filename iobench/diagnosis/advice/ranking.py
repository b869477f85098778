"""The fixes that `run` advises, cheapest first: workers, then the reader, then a copy or a conversion."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.diagnosis.advice.gains import MOST_PAYBACK_EPOCHS, REWRITE, SETTING, TIE, Gain, paired_gain
from iobench.results import Action, Role
from iobench.stalls import WAITING_SHARE

_ROLES: dict[Action, tuple[Role, ...]] = {
    "workers": ("baseline",),
    "reader": ("library", "reader"),
    "copy": ("copy",),
    "convert": ("convert",),
}


class Candidate(NamedTuple):
    action: Action
    setup: Setup
    gain: Gain
    is_advised: bool

    @property
    def is_promising(self) -> bool:
        return self.gain.value >= (SETTING if self.action == "workers" else REWRITE).value


@dataclass
class Ranking:
    forecast: Forecast
    is_screening: bool = False
    """Whether it picks finalists. Only their later rounds can lead to advice."""

    @functools.cached_property
    def setups(self) -> list[Setup]:
        return [s for s in self.forecast.setups if self.is_screening or self.forecast.is_confirmed(s)]

    @property
    def today(self) -> Setup | None:
        workload = self.forecast.measured.workload
        setup = Setup(workload.baseline, workload.workers)
        return setup if setup in self.setups else None

    def gain(self, setup: Setup, reference: Setup) -> Gain:
        """The ratio of the rates that the report shows, with the spread of the paired rounds."""
        forecast = self.forecast
        value = forecast.period_s(reference) / forecast.period_s(setup)
        paired = paired_gain(forecast.periods_s(reference), forecast.periods_s(setup))
        if paired is None:
            return Gain(value, value, value, 1)
        return Gain(value, min(value, paired.low), max(value, paired.high), paired.rounds)

    def keeps_up(self, setup: Setup) -> bool:
        return (self.forecast.outlook(setup).utilisation or 0) >= 1 - WAITING_SHARE

    def best(
        self, roles: tuple[Role, ...], reference: Setup, workers: Collection[int] | None = None
    ) -> Setup | None:
        """Of those that tie with the fastest, take the simplest: listed first, with the fewest workers."""
        forecast, order = self.forecast, list(self.forecast.contenders)
        setups = [
            setup
            for setup in self.setups
            if forecast.contenders[setup.contender].role in roles
            and (workers is None or setup.workers in workers)
        ]
        setups = list(filter(self.keeps_up, setups)) or setups
        if not setups:
            return None
        least_s = min(map(forecast.period_s, setups))
        return min(
            (setup for setup in setups if forecast.period_s(setup) <= TIE * least_s),
            key=lambda setup: (
                order.index(setup.contender),
                setup.workers != reference.workers,
                setup.workers,
            ),
        )

    def _beats(self, action: Action, setup: Setup, rival: Setup) -> bool:
        # A small gain is worth a rewrite if it ends the waiting.
        ends_waiting = self.keeps_up(setup) and not self.keeps_up(rival)
        threshold = SETTING if action == "workers" or ends_waiting else REWRITE
        gain = self.gain(setup, rival)
        return gain.value >= threshold.value if self.is_screening else threshold.is_met_by(gain)

    def _pays_back(self, setup: Setup, current: Setup) -> bool:
        cost = self.forecast.contenders[setup.contender].quote
        saved_s = self.forecast.outlook(current).epoch_s - self.forecast.outlook(setup).epoch_s
        return cost is None or cost.duration_s <= MOST_PAYBACK_EPOCHS * saved_s

    def _candidates(self, last_workers: int | None) -> Iterator[Candidate]:
        current = self.today
        rivals: list[Setup] = []
        for action, roles in _ROLES.items():
            if current is None or self.keeps_up(current):
                return
            if self.forecast.measured.dataset.trainer and action in ("workers", "reader"):
                continue  # the stock trainer has its own
            workers = None if last_workers is None else {current.workers, last_workers}
            setup, rival = self.best(roles, current, workers), self.best(roles, current)
            if setup is not None and setup != current:
                is_advised = self._beats(action, setup, current)
                if action in ("copy", "convert"):  # it has to earn its disk against every way that needs none
                    beats_all = all(self._beats(action, setup, other) for other in rivals)
                    is_advised = is_advised and beats_all and self._pays_back(setup, current)
                yield Candidate(action, setup, self.gain(setup, current), is_advised)
                current = setup if is_advised else current
            if rival:
                rivals.append(rival)

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """The best setup for each action. The workers change once at most, to what the last fix wants."""
        measured = self.forecast.measured
        free = list(self._candidates(measured.workload.workers if measured.dataset.trainer else None))
        advised = [candidate for candidate in free if candidate.is_advised]
        return list(self._candidates(advised[-1].setup.workers)) if advised else free

    @property
    def advised(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.is_advised]

    @property
    def end(self) -> Setup | None:
        """Where the advice leads, if there is any."""
        return self.advised[-1].setup if self.advised else None

    def finalists(self, *, with_rivals: bool) -> list[Setup]:
        """Return today's setup, and those that the advice hangs on."""
        if self.today is None:
            return []
        setups = [self.today]
        for candidate in self.candidates:
            is_close = with_rivals and candidate.gain.value >= SETTING.value
            if candidate.is_advised or candidate.is_promising or is_close:
                setups.append(candidate.setup)
        has_reader = any(self.forecast.contenders[setup.contender].role == "reader" for setup in setups)
        if (
            not has_reader
            and (with_rivals or len(setups) == 1)
            and (reader := self.best(("reader",), self.today))
        ):
            setups.append(reader)
        return list(dict.fromkeys(setups))
