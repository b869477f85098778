"""The fixes that are worth making, cheapest first: workers, then the reader, then a copy or a conversion."""

from collections.abc import Iterator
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

    def is_fed(self, setup: Setup) -> bool:
        return (self.forecast.outlook(setup).utilisation or 0) >= FED_UTILISATION

    def best(self, roles: tuple[str, ...], reference: Setup) -> Setup | None:
        """Of those that tie with the fastest, take the simplest: listed first, with the fewest workers."""
        contenders = self.forecast.contenders
        gains = {
            setup: typical(ratios)
            for setup in self.forecast.setups
            if contenders[setup.contender].role in roles
            and len(ratios := self.ratios(setup, reference)) >= self.least_rounds
        }
        if not gains:
            return None
        gains = {setup: gain for setup, gain in gains.items() if self.is_fed(setup)} or gains
        tied = [setup for setup, gain in gains.items() if gain * TIE >= max(gains.values())]
        order = list(contenders)
        return min(tied, key=lambda s: (order.index(s.contender), s.workers != reference.workers, s.workers))

    def _beats(self, setup: Setup, rival: Setup) -> bool:
        ratios = self.ratios(setup, rival)
        if len(ratios) < self.least_rounds:
            return False
        gain = estimate(ratios)
        # The last stretch up to a busy accelerator is worth less than 1.3x, and still wanted.
        feeds = self.is_fed(setup) and not self.is_fed(rival) and gain.low > 1.03
        return feeds or (gain.value >= ADVISE_FROM and gain.low > CERTAIN_FROM)

    def _pays_back(self, setup: Setup, current: Setup) -> bool:
        quote = self.forecast.contenders[setup.contender].quote
        saved_s = self.forecast.outlook(current).epoch_s - self.forecast.outlook(setup).epoch_s
        return quote is None or quote.duration_s <= MOST_PAYBACK_EPOCHS * saved_s

    def candidates(self) -> Iterator[Candidate]:
        """Yield the best setup for each action, whether or not it earns a place in the advice."""
        current = self.start
        rivals: list[Setup] = []
        for action, roles in _ACTIONS:
            if current is None or self.is_fed(current):
                return
            setup = self.best(roles, current)
            if setup is None or setup == current:
                continue
            is_advised = self._beats(setup, current)
            if action in ("copy", "convert"):  # it has to earn its disk against every way that needs none
                beats_all = all(self._beats(setup, rival) for rival in rivals)
                is_advised = is_advised and beats_all and self._pays_back(setup, current)
            yield Candidate(action, setup, estimate(self.ratios(setup, current)), is_advised)
            rivals += filter(None, [self.best(("reader",) if action == "reader" else roles, current)])
            if is_advised:
                current = setup

    def finalists(self) -> list[Setup]:
        """Return the setups that the advice hangs on, which deserve the remaining rounds."""
        start = self.start
        if start is None:
            return []
        setups = [start, *(candidate.setup for candidate in self.candidates())]
        for roles in (("baseline",), ("reader",)):
            setups += filter(None, [self.best(roles, start)])
        return list(dict.fromkeys(setups))
