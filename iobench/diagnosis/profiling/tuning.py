"""Trying other settings on the user's loader: one kind after the other, each on top of the best so far."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from iobench.core.intervals import typical
from iobench.diagnosis.advice.settings import changes_in_words
from iobench.diagnosis.profiling.emulation import StandIn, Training, time_setup
from iobench.diagnosis.profiling.experiments import Experiments
from iobench.diagnosis.trials.interface import Failure
from iobench.results.profile import LoaderSetup, LoaderTrial

_PROMISING, _TIE, _FED = 1.07, 1.05, 1.08
_MOST_WORKERS = 32
_HEADROOM = 1.25
_WAITS_MUCH = 0.25
_BUSY_HELPERS = 0.15
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 7


class Tuning:
    def __init__(self, experiments: Experiments) -> None:
        self._experiments, self._clock = experiments, experiments.clock
        self._measured = measured = experiments.measured
        loop, self._today = measured.loop, measured.loader.setup
        self._training = Training(
            measured.step_s or 0,
            loop.step_cpu_s if loop and not measured.step_time_s else 0,
            loop.epoch_batches if loop else measured.loader.batches,
            loop.ranks if loop else 1,
            experiments.one_off_s,
        )
        self._cpus = max(1, measured.machine.cpus // self._training.ranks)
        self._periods_s: dict[LoaderSetup, dict[int, float]] = defaultdict(dict)
        self._starts_s: dict[LoaderSetup, float] = {}
        self._durations_s: dict[LoaderSetup, float] = {}
        self._stand_ins: Mapping[str, StandIn] = {}
        self._chain = [self._today]

    def _try(self, setup: LoaderSetup, round: int) -> None:
        words, started_s = changes_in_words(self._today, setup) or "today's settings", time.perf_counter()
        seed, seconds = 2 + sum(map(len, self._periods_s.values())), max(0.2, self._clock.budget_s / 80)
        answer = self._experiments.call(
            f"{'confirming' if round else 'trying settings'}: {words}",
            time_setup,
            setup,
            self._training,
            seed,
            seconds,
            self._stand_ins.get(setup.contender),
        )
        self._durations_s[setup] = time.perf_counter() - started_s
        if isinstance(answer, Failure):
            self._experiments.doubt(f"A trial with {words} failed: {answer.reason}")
            self._chain = [other for other in self._chain if other != setup or other == self._today]
            return
        self._periods_s[setup][round], self._starts_s[setup] = answer
        trials = [
            LoaderTrial(setup=tried, periods_s=periods_s, epoch_start_s=self._starts_s[tried])
            for tried, periods_s in self._periods_s.items()
            if periods_s
        ]
        self._experiments.note(trials=trials)

    def _period_s(self, setup: LoaderSetup) -> float:
        return typical(list(periods.values())) if (periods := self._periods_s[setup]) else math.inf

    @property
    def is_fed(self) -> bool:
        return self._period_s(self._chain[-1]) < _FED * self._training.step_s

    def _advance(self, setups: list[LoaderSetup], keep_s: float) -> None:
        """Add the best of these to the chain if it is promising: the first, of those that tie."""
        for number, setup in enumerate(setups):
            # One trial of workers is worth overrunning for.
            has_time = self._clock.left_s > keep_s or (not number and len(self._durations_s) == 1)
            if setup not in self._durations_s and has_time:
                self._try(setup, 0)
            if self._period_s(setup) < _FED * self._training.step_s:
                break
        best_s = min(map(self._period_s, setups), default=math.inf)
        if best_s * _PROMISING < self._period_s(self._chain[-1]):
            self._chain.append(next(setup for setup in setups if self._period_s(setup) <= _TIE * best_s))

    def _persistent(self, now: LoaderSetup) -> list[LoaderSetup]:
        epoch_s = self._period_s(now) * (self._training.epoch_batches or math.inf)
        is_costly = now.workers and not now.persistent and self._starts_s[now] > 0.04 * epoch_s
        return [now.model_copy(update={"persistent": True})] * bool(is_costly)

    def _threads(self, now: LoaderSetup) -> list[LoaderSetup]:
        pipeline = self._measured.pipeline
        has_helpers = pipeline and pipeline.helper_threads > _BUSY_HELPERS
        return [now.model_copy(update={"one_thread": True})] * bool(now.workers and has_helpers)

    def _counts(self, batch_s: float, waiting_s: float) -> list[int]:
        """Workers that wait leave their cores to others, so there may be more of them than cores."""
        needed = math.ceil(_HEADROOM * batch_s / max(self._training.step_s, 1e-9))
        counts = {min(needed, self._cpus), min(2 * needed, self._cpus)}
        if waiting_s > _WAITS_MUCH * batch_s:
            room = math.ceil(_HEADROOM * self._cpus * batch_s / max(batch_s - waiting_s, 1e-9))
            most = min(room, max(_MOST_WORKERS, self._cpus), self._measured.loader.batches or room)
            counts |= {min(needed, most), min(2 * needed, most), min(needed, most // 2)}
            counts -= {count for count in counts if count < min(needed, most) / 2}
        return sorted(counts - {0})

    def _workers(self, now: LoaderSetup) -> list[LoaderSetup]:
        measured = self._measured
        counts = self._counts(measured.batch_s(), measured.batch_s("wait", "idle"))
        # An epoch of few batches would spend its gain on starting the workers.
        new = now.model_copy(update={"persistent": now.persistent or not now.workers})
        setups = [new.model_copy(update={"workers": count}) for count in counts if count != now.workers]
        if not now.workers:
            return setups + [threaded for setup in setups[-1:] for threaded in self._threads(setup)]
        may_do_without = self._period_s(now) > measured.batch_s() - measured.batch_s("hand-over")
        return setups + [LoaderSetup(workers=0)] * (may_do_without and measured.loader.kind == "DataLoader")

    def _prefetch(self, now: LoaderSetup) -> list[LoaderSetup]:
        is_settable = now.workers and self._measured.loader.kind != "augmenter"
        return [now.model_copy(update={"prefetch": 2 * now.prefetch})] * bool(is_settable)

    def _read_ahead(self, now: LoaderSetup) -> None:
        """It has to beat the workers, as a setting is the smaller change."""
        facts, setup = self._measured.loader, LoaderSetup(workers=0, reads_ahead=True)
        is_batched = facts.kind in ("DataLoader", "dataset") and facts.batch_size and not facts.is_iterable
        if is_batched and not (facts.trainer or facts.setup.reads_ahead) and self._clock.left_s > 0:
            self._try(setup, 0)
            if self._period_s(setup) * _PROMISING < self._period_s(now):
                self._chain[1:] = [setup]

    def screen(self, keep_s: float) -> None:
        self._try(self._today, 0)
        if not self._periods_s[self._today] or self._measured.loader.kind == "iterable":
            return
        kinds: list[Callable[[LoaderSetup], list[LoaderSetup]]]
        kinds = [
            self._persistent,
            self._threads,
            self._workers,
            self._threads,
            self._persistent,
            self._prefetch,
        ]
        for kind in kinds:
            if not self.is_fed:
                self._advance(kind(self._chain[-1]), keep_s)
        if not self.is_fed:
            self._read_ahead(self._chain[-1])

    def add_stand_ins(self, stand_ins: Mapping[str, StandIn]) -> None:
        self._stand_ins = stand_ins
        for name in stand_ins:
            if not self.is_fed:
                self._advance(
                    [self._chain[-1].model_copy(update={"contender": name})], -0.1 * self._clock.budget_s
                )

    def confirm(self) -> None:
        """The round that chose the finalists flatters them, so they are measured afresh."""
        for round in range(1, _MOST_ROUNDS + 1):
            needed_s = sum(map(self._durations_s.__getitem__, self._chain))
            spare_s = self._clock.left_s + 0.25 * self._clock.budget_s * (round <= _LEAST_ROUNDS)
            is_known = len(self._chain) == 1 and (round > _LEAST_ROUNDS or self._measured.loop)
            if needed_s > spare_s or is_known or not self._periods_s[self._today]:
                break
            for setup in random.Random(round).sample(self._chain, len(self._chain)):
                self._try(setup, round)
        self._experiments.note(finalists=self._chain[1:])
