"""The trials of `profile`: each family of setups is screened on top of the best so far."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

from iobench.core.intervals import typical
from iobench.diagnosis.advice.fixes import in_words
from iobench.diagnosis.advice.gains import SCREENING, TIE
from iobench.diagnosis.profiling.candidates import Family
from iobench.diagnosis.profiling.trainer import Trainer
from iobench.diagnosis.profiling.windows import Window, Windows
from iobench.diagnosis.scheduling import Scheduler
from iobench.results.profile import LoaderSetup, LoaderTrial, Obstacle

_PROMISING, _NO_WAITING = 1.05, 1.07
_SLOW_WINDOW_SHARE = 0.2


class Tuning:
    def __init__(
        self,
        trainer: Trainer,
        windows: Windows,
        today: LoaderSetup,
        period_s: float,
        obstacle: Callable[[LoaderSetup], Obstacle | None],
    ) -> None:
        self._trainer, self._windows, self._today, self._obstacle = trainer, windows, today, obstacle
        self._watched_s = self._hoped_s = period_s
        """The time from step to step: today's, and that expected of a setup which has not been tried."""
        self._opened: list[tuple[int, Window]] = []
        self.finalists: list[LoaderSetup] = []
        self.obstacles: list[Obstacle] = []
        self.scheduler = Scheduler(self, trainer.budget)

    def trials(self) -> list[LoaderTrial]:
        periods_s: dict[LoaderSetup, dict[int, float]] = defaultdict(dict)
        starts_s = {}
        failures = self.failures()
        for round, window in self._opened:
            if window.setup not in failures and (timing := self._windows.timing(window)):
                periods_s[window.setup][round], starts_s[window.setup] = timing
        if periods_s:  # with steps of seconds, what was watched stands in for a first window
            periods_s[self._today].setdefault(SCREENING, self._watched_s)
        return [
            LoaderTrial(setup=s, periods_s=p, epoch_start_s=starts_s.get(s, 0)) for s, p in periods_s.items()
        ]

    def failures(self) -> dict[LoaderSetup, str]:
        reasons = self._trainer.events.failures
        return {window.setup: reasons[window.task] for _, window in self._opened if window.task in reasons}

    def _typical_s(self) -> dict[LoaderSetup, float]:
        found = {trial.setup: typical(list(trial.periods_s.values())) for trial in self.trials()}
        return {self._today: self._watched_s, **found}

    def periods_s(self, setup: LoaderSetup) -> Mapping[int, float]:
        return next((trial.periods_s for trial in self.trials() if trial.setup == setup), {})

    def cost_s(self, setup: LoaderSetup, round: int) -> float:
        filling_s = 16 * self._watched_s if setup.cached and not self._windows.in_epochs else 0
        return self._windows.cost_s(setup, self._typical_s().get(setup, self._hoped_s)) + filling_s

    def run(self, setup: LoaderSetup, round: int) -> None:
        if setup not in self.failures():
            is_likeliest = all(window.setup == self._today for _, window in self._opened)
            self._opened.append((round, self._windows.open(setup, may_overrun=is_likeliest)))

    def _may_try(self, setup: LoaderSetup) -> bool:
        obstacle = self._obstacle(setup)
        if not obstacle and not self._windows.can_swap(setup):
            text = f"Not tried: only whole epochs can time it{self._windows.budget_for_epochs()}."
            obstacle = Obstacle(setup=setup, text=text)
        if obstacle:
            self.obstacles.append(obstacle)
        return obstacle is None

    def _screen(self, family: Family, best: LoaderSetup) -> LoaderSetup:
        budget, base, tried = self._trainer.budget, best, []
        for setup in filter(self._may_try, family(base)):
            # The likeliest fix is always tried. Any other has to leave time for a round of the finalists.
            today_s = self.cost_s(self._today, SCREENING)
            keep_s = self.cost_s(setup, SCREENING) + today_s if self._opened else -math.inf
            if not self._opened and today_s < _SLOW_WINDOW_SHARE * budget.seconds:
                self.scheduler.screen(self._today)
            if self.scheduler.screen(setup, f"trying {in_words(base, setup)}", keep_s):
                tried.append(setup)
        if tried:
            self._windows.close(self._opened[-1][1])
        periods_s = self._typical_s()
        for setup in tried:
            if setup not in periods_s and setup not in self.failures():  # its window was cut short
                self.scheduler.unaffordable[setup] = 2 * self.cost_s(setup, SCREENING)
            if periods_s.get(setup, math.inf) * (_PROMISING if best == base else TIE) < periods_s[best]:
                best = setup
        return best

    def screen(self, families: list[Family], least_s: float) -> None:
        """`least_s` is a step that does not wait."""
        base = self._today
        for family in families:
            period_s = self._typical_s()[base]
            if period_s < _NO_WAITING * least_s and base != self._today:
                break
            self._hoped_s = max(least_s, period_s / 2)
            if (best := self._screen(family, base)) != base:
                self.finalists.append(base := best)

    def confirm(self) -> None:
        self.scheduler.confirm(lambda round: [self._today, *self.finalists])
        if self._opened:
            self._windows.close(self._opened[-1][1])

    def check_again(self) -> None:
        """The loop may have changed its dataset only after a setup was first checked."""
        for place, setup in enumerate(self.finalists):
            if obstacle := self._obstacle(setup):
                self.obstacles.append(obstacle)
                del self.finalists[place:]
