"""Putting a setup in force inside the running trainer, and timing its real steps.

Short epochs are timed whole, from start to start, with validation and all. In a long epoch the feed is
swapped at once and timed once it is steady, and what an epoch adds is spread over its steps.
"""

import bisect
import itertools
import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from iobench.core.units import format_seconds
from iobench.diagnosis.profiling.checks import identity_of
from iobench.diagnosis.profiling.events import Take
from iobench.diagnosis.profiling.observation import Observation
from iobench.diagnosis.profiling.timeline import step_times
from iobench.diagnosis.profiling.trainer import Trainer
from iobench.probe.channel import now
from iobench.results.profile import LoaderSetup

_WINDOW_SHARE, _SHORT_EPOCH_SHARE, _AFFORDABLE_EPOCH_SHARE = 1 / 60, 1 / 40, 1 / 8
"""Of the budget."""
_LEAST_BATCHES, _FEW_BATCHES = 4, 32
_START_SHARE = 0.08
_CACHED_BATCHES = 12


@dataclass
class Window:
    setup: LoaderSetup
    task: int
    first_take: int
    """Where in the process's takes to start looking."""
    most_batches: float = math.inf
    """How many the cache holds."""


class Timing(NamedTuple):
    period_s: float
    epoch_start_s: float


class Windows:
    def __init__(self, trainer: Trainer, seen: Observation, cache_folder: str) -> None:
        self._trainer, self._seen, self._cache_folder = trainer, seen, cache_folder
        timeline, facts, budget_s = seen.timeline, seen.facts, trainer.budget.seconds
        self._window_s, self._burst = _WINDOW_SHARE * budget_s, seen.burst()
        self.epoch_s = self._epoch_s()
        epoch_batches = self.epoch_s / timeline.wall_s * seen.batches_per_step
        needs_epochs = facts.is_iterable or not facts.has_gradients or epoch_batches < _FEW_BATCHES
        needs_epochs |= seen.start_s() > _START_SHARE * timeline.wall_s
        self.in_epochs = (
            self.epoch_s < (_AFFORDABLE_EPOCH_SHARE if needs_epochs else _SHORT_EPOCH_SHARE) * budget_s
        )
        self._needs_epochs = needs_epochs
        self._epoch_steps = self.epoch_s / timeline.wall_s
        self._added_s = max(0, timeline.wall_s - timeline.ordinary_s() - seen.start_s())
        self.first_fill_s = self._fill_s = 0.0
        """For a batch."""
        self._is_filled = False
        first = next(
            (take for take in seen.process.takes if take.feed == seen.feed and take.gives_batch), None
        )
        self._starting_s = first.seconds if first and facts.setup.workers else 0

    def _epoch_s(self) -> float:
        seen = self._seen
        if seen.facts.has_gradients:
            has_epochs = seen.facts.kind != "function" and seen.timeline.epoch_steps
            return (seen.timeline.epoch_steps or 0) * seen.timeline.wall_s if has_epochs else math.inf
        starts_s = [take.asked_s for take in seen.takes if take.kind == "start"]
        if len(starts_s) > 1:
            return (starts_s[-1] - starts_s[0]) / (len(starts_s) - 1)
        return (seen.timeline.epoch_steps or math.inf) * seen.timeline.wall_s

    def budget_for_epochs(self) -> str:
        if self.epoch_s == math.inf:
            return ", and their length is unknown"
        share = _AFFORDABLE_EPOCH_SHARE if self._needs_epochs else _SHORT_EPOCH_SHARE
        return f", which needs a budget of over {format_seconds(self.epoch_s / share)}"

    def can_swap(self, setup: LoaderSetup) -> bool:
        facts = self._seen.facts
        if self.in_epochs:
            return True
        if not facts.has_gradients or (setup.persistent and not facts.setup.persistent):
            return False
        if facts.is_iterable:
            return setup.model_copy(update={"on_thread": False}) == facts.setup
        return 4 * setup.workers <= self._epoch_steps * self._seen.batches_per_step

    def _unit(self, setup: LoaderSetup) -> int:
        """Workers deliver in turns, and a loop may take several batches at once."""
        return math.lcm(max(1, setup.workers), self._burst)

    def _settling(self, setup: LoaderSetup) -> int:
        return max(2, self._unit(setup))

    def cost_s(self, setup: LoaderSetup, period_s: float) -> float:
        """About how long one window takes, if a step takes that long."""
        if self.in_epochs:
            epoch_s = self._epoch_steps * period_s
            return max(self._window_s, epoch_s) + (2 * epoch_s if setup.persistent else 0)
        batch_s = period_s / self._seen.batches_per_step
        measured_s = max(self._window_s, max(_LEAST_BATCHES, self._unit(setup)) * batch_s)
        return (
            measured_s + (self._settling(setup) + setup.prefetch * setup.workers) * batch_s + self._starting_s
        )

    def _takes(self, window: Window) -> list[Take]:
        takes = self._seen.process.takes[window.first_take :]
        return [take for take in takes if take.feed == self._seen.feed]

    def _epoch_starts_s(self, window: Window) -> tuple[list[float], float | None]:
        """Return the starts of the epochs that count, and of the epoch after those."""
        starts = [
            take for take in self._takes(window) if take.kind == "start" and take.version >= window.task
        ]
        own = [take.asked_s for take in starts if take.version == window.task]
        skipped = (
            self._settling(window.setup) if window.setup.keeps_iterator else int(window.setup.persistent)
        )
        if window.setup.persistent:  # its last epoch ends with its workers, as no real one does
            return own[skipped:], None
        return own[skipped:], next((take.asked_s for take in starts if take.version > window.task), None)

    def _steady_intervals_s(self, window: Window) -> tuple[list[float], float]:
        """Return the times from batch to batch, and how long the first few batches took together."""
        takes = [take for take in self._takes(window) if take.version == window.task]
        if window.most_batches < math.inf:  # the cache holds nothing of the next epoch
            cached = itertools.islice(takes, int(window.most_batches))
            takes = list(itertools.takewhile(lambda take: take.gives_batch, cached))
        later, validation = (
            self._seen.process.takes[window.first_take :],
            self._seen.timeline.validation_feeds,
        )
        others_s = [take.asked_s for take in later if take.feed in validation]
        settling, unit = self._settling(window.setup), self._unit(window.setup)
        intervals_s: list[float] = []
        starting_s = 0.0
        for gives_batch, group in itertools.groupby(takes, lambda take: take.gives_batch):
            asked_s = [take.asked_s for take in group]
            if gives_batch and len(asked_s) > settling:
                starting_s = starting_s or asked_s[settling] - asked_s[0]
                pairs = itertools.pairwise(asked_s[settling:])
                steady = [b - a for a, b in pairs if bisect.bisect(others_s, a) == bisect.bisect(others_s, b)]
                intervals_s += steady[: len(steady) // unit * unit]
        return intervals_s, starting_s

    def _has_enough(self, window: Window) -> bool:
        if window.task in self._trainer.events.failures:
            return True
        if self.in_epochs:
            starts_s, _ = self._epoch_starts_s(window)
            epoch_s = starts_s[-1] - starts_s[-2] if len(starts_s) > 1 else self.epoch_s / 2
            under_way_s = 0 if window.setup.persistent else epoch_s
            return bool(starts_s) and starts_s[-1] + under_way_s - starts_s[0] >= self._window_s
        if window.most_batches < math.inf:
            takes = [take for take in self._takes(window) if take.version == window.task]
            return len(takes) >= window.most_batches or any(not take.gives_batch for take in takes)
        intervals_s, _ = self._steady_intervals_s(window)
        return len(intervals_s) >= _LEAST_BATCHES and sum(intervals_s) >= self._window_s

    def _fill(self, window_fields: dict[str, object], setup: LoaderSetup) -> tuple[int, float]:
        """Return the task, and the batches that it has cached."""
        trainer = self._trainer
        filling = setup.model_copy(update={"on_thread": False}).model_dump()
        batches = self._settling(setup) + max(_CACHED_BATCHES, 2 * self._unit(setup)) + 1
        if self._fill_s:  # a small dataset is soon cached whole
            batches = max(batches, min(4 * batches, int(self._window_s / self._fill_s)))
        seconds = max(trainer.budget.seconds / 2, trainer.budget.left_s) / 2
        task = trainer.assign(
            "fill",
            **window_fields,
            filling=filling,
            batches=batches,
            seconds=seconds,
            timeout_s=seconds + trainer.budget.seconds,
        )
        trainer.wait(
            lambda: task in self._seen.process.done and task in trainer.events.answers,
            2 * trainer.budget.seconds,
        )
        answer = trainer.events.answers.get(task, {"failure": "the cache could not be filled"})
        if not answer.get("batches") or (self.in_epochs and answer["is_cut"]):
            trainer.events.failures[task] = answer.get(
                "failure", "the cache was not filled within the budget"
            )
            return task, 0
        self._fill_s = answer["batch_s"]
        self.first_fill_s = self.first_fill_s or self._fill_s
        self._is_filled = self.in_epochs
        return task, math.inf if self.in_epochs else answer["batches"]

    def open(self, setup: LoaderSetup, *, may_overrun: bool) -> Window:
        """Put a setup in force, and return once enough of its steps are under way."""
        trainer, first_take = self._trainer, len(self._seen.process.takes)
        fields: dict[str, object] = {
            "feed": identity_of(self._seen),
            "setup": setup.model_dump(),
            "at_once": not self.in_epochs,
            "cache_folder": self._cache_folder,
            "on_all_ranks": True,
        }
        if setup.cached and not self._is_filled:
            task, batches = self._fill(fields, setup)
        else:
            task, batches = trainer.assign("use", **fields), math.inf
        window = Window(setup, task, first_take, batches)
        patience_s = 4 * self.cost_s(setup, self._seen.timeline.wall_s) + trainer.budget.seconds / 5
        overrun_s = trainer.budget.seconds / (2 if may_overrun else 10)
        trainer.wait(lambda: self._has_enough(window), min(patience_s, trainer.budget.left_s + overrun_s))
        return window

    def close(self, window: Window) -> None:
        """Wait for the end of the epoch that is under way."""
        if self.in_epochs and window.task not in self._trainer.events.failures:
            count, since_s = len(self._epoch_starts_s(window)[0]), now()
            self._trainer.wait(
                lambda: (
                    count > 1 or any(t.kind == "start" and t.got_s > since_s for t in self._takes(window))
                ),
                3 * self.epoch_s,
            )

    def timing(self, window: Window) -> Timing | None:
        """The wall clock for each step."""
        if window.task in self._trainer.events.failures:
            return None
        if self.in_epochs:
            starts_s, closing_s = self._epoch_starts_s(window)
            starts_s += [closing_s] if closing_s and starts_s else []
            steps_s = step_times(self._seen.process)
            steps = starts_s and bisect.bisect(steps_s, starts_s[-1]) - bisect.bisect(steps_s, starts_s[0])
            return Timing((starts_s[-1] - starts_s[0]) / steps, 0) if steps else None
        intervals_s, starting_s = self._steady_intervals_s(window)
        if len(intervals_s) < _LEAST_BATCHES:
            return None
        batch_s, setup = statistics.fmean(intervals_s), window.setup
        start_s = max(0, starting_s - self._settling(setup) * batch_s) if not setup.persistent else 0
        return Timing(
            batch_s * self._seen.batches_per_step + start_s / self._epoch_steps + self._added_s, start_s
        )
