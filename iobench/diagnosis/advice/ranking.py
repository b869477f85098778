"""The fixes that are worth making, cheapest first: workers, then the reader, then a copy or a conversion."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from iobench.core.intervals import Estimate, estimate, typical
from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.results import Action

ADVISE_FROM, CERTAIN_FROM = 1.3, 1.1
FED_UTILISATION = 0.9
MOST_PAYBACK_EPOCHS = 300
TIE = 1.15
CONFIRMING_ROUNDS = 3
DECISIVE_FROM = 3
"""No noise explains such a gain, so one round is enough."""
_ACTIONS: tuple[tuple[Action, tuple[str, ...]], ...] = (
    ("workers", ("baseline",)),
    ("reader", ("library", "reader")),
    ("copy", ("copy",)),
    ("convert", ("convert",)),
)


class Candidate(NamedTuple):
    action: Action
    setup: Setup
    gain: Estimate
    is_advised: bool


@dataclass
class Ranking:
    forecast: Forecast
    least_rounds: int = CONFIRMING_ROUNDS

    @property
    def start(self) -> Setup | None:
        """What the user runs today."""
        contenders = self.forecast.contenders.values()
        name = next((contender.name for contender in contenders if contender.role == "baseline"), "")
        setup = Setup(name, self.forecast.measured.workload.workers)
        return setup if setup in self.forecast.setups else None

    def _speeds(self, setup: Setup) -> dict[int, float]:
        return {
            n: 1 / self.forecast.step_period_s(setup, rate) for n, rate in self.forecast.rounds(setup).items()
        }

    def ratios(self, setup: Setup, reference: Setup) -> list[float]:
        """Pair by round, which cancels the machine's drift."""
        speeds, others = self._speeds(setup), self._speeds(reference)
        return [speeds[number] / others[number] for number in sorted(speeds.keys() & others.keys())]

    def gain(self, setup: Setup, reference: Setup) -> Estimate:
        """The ratio of the rates that the report shows, with the spread of the paired rounds."""
        before_s, after_s = (
            self.forecast.step_period_s(s, self.forecast.rate(s)) for s in (reference, setup)
        )
        value = before_s / after_s
        paired = estimate(self.ratios(setup, reference) or [value])
        return Estimate(value, paired.low * value / paired.value, paired.high * value / paired.value)

    def is_fed(self, setup: Setup) -> bool:
        return (self.forecast.outlook(setup).utilisation or 0) >= FED_UTILISATION

    def best(
        self,
        roles: tuple[str, ...],
        reference: Setup,
        workers: Collection[int] | None = None,
        keeps_data_loader: bool = False,
    ) -> Setup | None:
        """Of those that tie with the fastest, take the simplest: listed first, with the fewest workers."""
        contenders = self.forecast.contenders
        ratios = {
            setup: found
            for setup in self.forecast.setups
            if contenders[setup.contender].role in roles
            and (workers is None or setup.workers in workers)
            and not (keeps_data_loader and contenders[setup.contender].reads_ahead)
            and (found := self.ratios(setup, reference))
        }
        gains = {setup: typical(found) for setup, found in ratios.items() if len(found) >= self.least_rounds}
        decisive = DECISIVE_FROM * max([1, *gains.values()])
        gains |= {setup: typical(found) for setup, found in ratios.items() if min(found) >= decisive}
        if not gains:
            return None
        gains = {setup: gain for setup, gain in gains.items() if self.is_fed(setup)} or gains
        tied = [setup for setup, gain in gains.items() if gain * TIE >= max(gains.values())]
        order = list(contenders)

        def effort(setup: Setup) -> tuple[int, bool, int, int]:
            """iobench's Loader is its reader too, and simpler than new workers."""
            is_loader, place = contenders[setup.contender].reads_ahead, order.index(setup.contender)
            return place - is_loader, setup.workers != reference.workers, setup.workers or is_loader, place

        return min(tied, key=effort)

    def _beats(self, setup: Setup, rival: Setup) -> bool:
        ratios, shown = self.ratios(setup, rival), self.gain(setup, rival)
        if len(ratios) < self.least_rounds:
            return min(ratios, default=0) >= DECISIVE_FROM
        gain = Estimate(*map(min, estimate(ratios), shown))
        # The last stretch up to a busy accelerator is worth less than 1.3x, and still wanted.
        feeds = self.is_fed(setup) and not self.is_fed(rival) and gain.low > 1.03
        return feeds or (gain.value >= ADVISE_FROM and gain.low > CERTAIN_FROM)

    def _pays_back(self, setup: Setup, current: Setup) -> bool:
        quote = self.forecast.contenders[setup.contender].quote
        saved_s = self.forecast.outlook(current).epoch_s - self.forecast.outlook(setup).epoch_s
        return quote is None or quote.duration_s <= MOST_PAYBACK_EPOCHS * saved_s

    def _candidates(
        self, end_workers: int | None, keeps_reader: bool = False, keeps_data_loader: bool = False
    ) -> Iterator[Candidate]:
        current = self.start
        rivals: list[Setup] = []
        for action, roles in _ACTIONS:
            if current is None or self.is_fed(current):
                return
            if self.forecast.measured.dataset.trainer and action in ("workers", "reader"):
                continue  # the stock trainer has its own
            workers = None if end_workers is None else {current.workers, end_workers}
            setup = self.best(roles, current, workers, keeps_data_loader)
            before = current
            if setup is not None and setup != current:
                is_advised = self._beats(setup, current) and not (keeps_reader and action == "reader")
                if action in ("copy", "convert"):  # it has to earn its disk against every way that needs none
                    beats_all = all(self._beats(setup, rival) for rival in rivals)
                    is_advised = is_advised and beats_all and self._pays_back(setup, current)
                yield Candidate(action, setup, self.gain(setup, current), is_advised)
                current = setup if is_advised else current
            rivals += filter(None, [self.best(("reader",) if action == "reader" else roles, before)])

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """The best setup for each action, whether or not it earns a place in the advice.

        The workers change once at most, to the number that the last step wants. No reader is advised
        where the last step goes back to today's.
        """
        measured = self.forecast.measured
        free = list(self._candidates(measured.workload.workers if measured.dataset.trainer else None))
        if not (advised := [candidate.setup for candidate in free if candidate.is_advised]):
            return free
        last = self.forecast.contenders[advised[-1].contender]
        keeps_reader = last.reader == measured.workload.baseline
        return list(self._candidates(advised[-1].workers, keeps_reader, last.role in ("copy", "convert")))

    @property
    def advised(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.is_advised]

    @property
    def end(self) -> Setup | None:
        """Where the advice leads, if there is any."""
        return self.advised[-1].setup if self.advised else None

    def finalists(self) -> list[Setup]:
        """Return the setups that the advice hangs on, which deserve the remaining rounds."""
        start = self.start
        if start is None:
            return []
        setups = [start, *(candidate.setup for candidate in self.candidates)]
        for roles in (("baseline",), ("reader",)):
            setups += filter(None, [self.best(roles, start)])
        return list(dict.fromkeys(setups))
