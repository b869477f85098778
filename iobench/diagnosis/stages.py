"""The stages of a run. Each spends its trials on what the figures so far favour."""

import math
from collections.abc import Iterable, Iterator

from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.diagnosis.advice.ranking import Ranking
from iobench.diagnosis.contenders.contenders import CEILING, READER, Contenders
from iobench.diagnosis.measuring import Measuring
from iobench.diagnosis.scheduling import Budget, Scheduler
from iobench.results import Role

_WAITS_BELOW, _MANY_WORKERS = 0.4, (4, 8, 16, 32)
_CURVE_SHARES = (1 / 16, 1 / 4)
_ROUNDS_WITH_RIVALS, _OVERRUN_SHARE = 2, 0.15


class Stages:
    def __init__(self, contenders: Contenders, measuring: Measuring, budget: Budget) -> None:
        self._contenders, self._measuring, self._budget = contenders, measuring, budget
        self._scheduler = Scheduler(measuring, budget)
        self._today = Setup(contenders.workload.baseline, contenders.workload.workers)

    def _ranking(self, *, is_screening: bool = True) -> Ranking:
        return Ranking(Forecast(self._measuring.measurements()), is_screening)

    def _named(self, *roles: Role) -> list[str]:
        return [name for name, contender in self._contenders.records.items() if contender.role in roles]

    def _screen(self, activity: str, setups: Iterable[Setup], keep: float = -math.inf) -> None:
        """`keep` is the share of the budget to leave for later stages."""
        for setup in dict.fromkeys(setups):
            what = f"{activity}: {setup.contender}, {setup.workers} workers"
            self._scheduler.screen(setup, what, keep * self._budget.seconds)

    def screen(self) -> None:
        """Try everything without workers. The leading conversions get a second look."""
        alone = [
            Setup(name, 0) for name in (self._today.contender, READER, *self._named("copy", "convert")[:1])
        ]
        self._screen("screening", [*alone, self._today])
        others = [Setup(name, 0) for name in self._named("library", "copy", "convert")]
        self._screen("screening", [setup for setup in others if setup not in alone], keep=0.45)
        if len(leaders := self._leaders("convert", 3, 1.3)) > 1:
            self._screen("screening", [Setup(name, 0) for name in leaders], keep=0.55)

    def _leaders(self, role: Role, most: int, within: float) -> list[str]:
        """Return the best few of a role, of those that are not far behind iobench on the source."""
        forecast = self._ranking().forecast
        rates = {setup.contender: forecast.rate(setup) for setup in forecast.setups if not setup.workers}
        names = sorted(filter(rates.__contains__, self._named(role)), key=rates.__getitem__, reverse=True)
        least = max([rates.get(READER, 0), *map(rates.__getitem__, names)]) / within
        return [name for name in names[:most] if rates[name] >= least or role == "copy"]

    def sweep_workers(self) -> None:
        names = [self._today.contender, READER]
        for role in ("convert", "copy", "library"):
            names += self._leaders(role, 1, 1.3)
        if self._measuring.dataset.trainer:  # it sets its own
            counts = [self._today.workers] if self._today.workers else []
        else:
            cpus = self._measuring.machine.cpus
            counts = sorted({cpus, *(count for count in (2, 4, 8, 16, 32) if count < cpus)}, reverse=True)
            counts = counts[:: -(-len(counts) // 3)]
        setups = [Setup(name, count) for count in counts for name in names]
        setups = [setup for setup in (*setups, *self._more_in_flight(names)) if setup != self._today]
        self._screen("sweeping workers", setups[:1])
        self._screen("sweeping workers", setups[1:], keep=0.25)

    def _more_in_flight(self, names: list[str]) -> Iterator[Setup]:
        """A loader that waits for one request at a time can use more workers than there are cores."""
        forecast, cpus, storage = (
            self._ranking().forecast,
            self._measuring.machine.cpus,
            self._contenders.storage,
        )
        if not (storage and storage.overlaps):
            return
        for name in names:
            entrant = self._contenders.entrants[name]
            if entrant.form.is_high_latency and not entrant.is_iobench and Setup(name, 0) in forecast.setups:
                busy_share = forecast.busy_share(Setup(name, 0))
                counts = [count for count in _MANY_WORKERS if cpus < count <= 2 * cpus / busy_share]
                if busy_share < _WAITS_BELOW:
                    yield from (Setup(name, count) for count in counts[::-2][:2])

    def compared(self, *, is_screening: bool = False) -> list[Setup]:
        """Today's loader and the advised one, or iobench's reader where there is no advice."""
        return [self._today, self._ranking(is_screening=is_screening).end or Setup(READER, 0)]

    def on_original(self) -> list[Setup]:
        """Today's loader, and the advised ones that read the files as they are."""
        advised = self._ranking(is_screening=False).advised
        setups = [candidate.setup for candidate in advised if candidate.action in ("workers", "reader")]
        return [self._today, *(setups or [Setup(READER, 0)])]

    def describe(self) -> None:
        """What a report shows beside the verdict: the ceiling, a format's own library, smaller sizes."""
        last = self.compared(is_screening=True)[1]
        extras = [Setup(CEILING, last.workers)] if last.workers else []
        if (
            last.contender in self._contenders.conversions
            and self._contenders.entrants[last.contender].is_iobench
        ):
            extras.append(Setup(self._contenders.add_plain(last.contender), last.workers))
        self._screen("comparing", extras, keep=0.3)
        for setup in (self._today, last):
            self._measuring.try_cold(setup)
            for share in _CURVE_SHARES:
                is_remote = self._contenders.records[setup.contender].is_remote
                if self._budget.left_s > 0.45 * self._budget.seconds and not is_remote:
                    self._measuring.try_on_part(setup, share)

    def confirm(self) -> None:
        """Only these rounds can lead to advice: whole batches, long enough to be steady."""
        chosen = self._ranking().finalists(with_rivals=True)

        def finalists(round: int) -> list[Setup]:
            if round <= _ROUNDS_WITH_RIVALS:
                return chosen
            return self._ranking(is_screening=False).finalists(with_rivals=False)

        self._scheduler.confirm(finalists, overrun_s=_OVERRUN_SHARE * self._budget.seconds)
        compared, measured = self.compared(), self._measuring.measurements()
        for trial in measured.trials:
            setup = Setup(trial.contender, trial.workers)
            if setup in compared and trial.cache_check != "failed" and not trial.is_bound:
                is_whole = trial.cache == "steady"
                size_bytes = measured.dataset.size_bytes if is_whole else self._contenders.tried_bytes
                self._measuring.add_point(setup, trial.cache, size_bytes, trial.samples_per_s)
