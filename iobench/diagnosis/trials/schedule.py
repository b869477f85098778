"""Running contenders in interleaved rounds, and keeping what they measured."""

import dataclasses
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from iobench.core.intervals import estimate
from iobench.core.units import format_bytes, format_seconds
from iobench.diagnosis.trials.interface import BatchSource, Failure, Timing, TrialSettings, is_slow
from iobench.diagnosis.trials.process import TrialProcess
from iobench.results import Cache, Caveat, Contender, CurvePoint, Emulation, Repeat, Trial, Workload
from iobench.system.limits import usable_cpus

Setup: TypeAlias = tuple[str, int]
_FIRST_TRIAL_S = 120  # librosa compiles for 20 s on its first call
_USUAL_START_S = 5
_OVERSHOOT = 0.2
_MOST_WORKERS_BYTES = 700 * 10**6
_CURVE_SHARES = (1 / 16, 1 / 4)


class Schedule:
    def __init__(
        self,
        contenders: dict[str, Contender],
        sources: Mapping[str, BatchSource],
        workload: Workload,
        process: TrialProcess,
        budget_s: float,
        deadline_s: float,
        report: Callable[[str], None],
    ) -> None:
        """More may join `contenders` and `sources` later. A contender that fails is marked as dropped."""
        self._contenders, self._sources, self.workload = contenders, sources, workload
        self._process, self._report = process, report
        self.caveats: list[Caveat] = []
        self._budget_s, self._deadline_s = budget_s, deadline_s
        self._seconds = min(max(budget_s / 240, 0.02), 1)
        self._timings: dict[tuple[str, int, Cache], dict[int, Timing]] = defaultdict(dict)
        self._costs_s: dict[Setup, float] = {}
        self._checked: set[str] = set()
        self._probes: dict[str, Timing] = {}
        self._slow: set[str] = set()
        self._failed: set[Setup] = set()
        self.count = 0
        self.cold = True
        self.rest = (0.0, 0.0)
        self.curve: list[CurvePoint] = []
        self.emulations: list[Emulation] = []

    @property
    def left_s(self) -> float:
        return self._deadline_s - time.perf_counter()

    def cost_s(self, setups: Iterable[Setup]) -> float:
        return sum(
            self._costs_s.get(setup, 3 * self._seconds) for setup in setups if setup[0] not in self._slow
        )

    def can_afford(self, setups: Iterable[Setup]) -> bool:
        return self.cost_s(setups) < self.left_s + _OVERSHOOT * self._budget_s

    def _can_be_cold(self, name: str) -> bool:
        return self.cold and self._sources[name].can_be_cold

    def _is_own(self, name: str) -> bool:
        """Whether it does the rest of the user's work itself, or none."""
        contender = self._contenders[name]
        return contender.role in ("baseline", "reading", "ceiling") or ":" in contender.reader

    def _probe(self, name: str) -> None:
        """A contender that is too slow or too hungry for trials keeps this one sample as its figure."""
        settings = TrialSettings(
            name,
            0,
            0,
            max(1.5, self._budget_s / 12),
            is_probe=True,
            slow_from_s=max(0.25, self._budget_s / (40 if self._sources[name].is_high_latency else 120)),
        )
        started_s = time.perf_counter()
        answer = self._process.measure(self._sources[name], settings, _FIRST_TRIAL_S)
        if isinstance(answer, Failure):
            self._fail((name, 0), answer)
            return
        self._probes[name] = probed = answer["warm"]
        # The server's imports, and the baseline's with its compiling, may outlast a budget.
        if len(self._probes) == 1 or self._contenders[name].role == "baseline":
            one_off_s = time.perf_counter() - started_s - 3 * probed.seconds
            self._deadline_s += max(0, one_off_s - max(_USUAL_START_S, self._budget_s / 4))
        if is_slow(probed, settings):
            self._slow.add(name)
            workers = self.workload.workers * (self._contenders[name].role == "baseline")
            lanes = max(1, min(workers, usable_cpus()))
            probed = dataclasses.replace(probed, samples=lanes, is_bound=probed.is_bound or lanes > 1)
            self._timings[name, workers, "warm"][self.count] = self._charged(name, 0, probed)

    def _charged(self, name: str, workers: int, timing: Timing) -> Timing:
        """Add a rest that is too long to be emulated."""
        if self._is_own(name) or (sum(self.rest) <= self._seconds / 8 and name not in self._slow):
            return timing
        (cpu_s, idle_s), lanes = self.rest, max(1, workers)
        more_s = timing.samples * (cpu_s / min(lanes, usable_cpus()) + idle_s / lanes)
        return dataclasses.replace(
            timing, seconds=timing.seconds + more_s, cpu_s=timing.cpu_s + timing.samples * cpu_s
        )

    def _measure(
        self,
        setup: Setup,
        label: str,
        *,
        timeout_s: float = 0,
        source: BatchSource | None = None,
        **details: Any,
    ) -> dict[str, Timing]:
        name, workers = setup
        if self._contenders[name].dropped or name in self._slow:
            return {}
        self._report(f"{label}: {name}, {workers} workers")
        if name not in self._probes:
            self._probe(name)
            return self._measure(setup, label, timeout_s=timeout_s, source=source, **details)
        is_today = self._contenders[name].role == "baseline" and workers == self.workload.workers
        if workers * self._probes[name].growth_bytes > _MOST_WORKERS_BYTES and not is_today:
            return {}
        is_high_latency = self._sources[name].is_high_latency
        is_first = name not in self._checked
        self._checked.add(name)
        cpu_s, idle_s = (0, 0) if self._is_own(name) or sum(self.rest) > self._seconds / 8 else self.rest
        key = f"{name} {self.count} {len(self.curve)}" if source else name
        settings = TrialSettings(
            key, workers, self.count, self._seconds, check=is_first, rest_cpu_s=cpu_s, rest_idle_s=idle_s
        )
        # Workers need longer passes, or filling and draining their queues would weigh too much.
        settings = dataclasses.replace(
            settings, **{"seconds": self._seconds * (1.5 if workers or is_high_latency else 1), **details}
        )
        settings = dataclasses.replace(settings, cold=settings.cold and self._can_be_cold(name))
        allowed_s, left_s = max(10, self._budget_s / 3), max(3, self.left_s + _OVERSHOOT * self._budget_s)
        answer = self._process.measure(
            source or self._sources[name], settings, timeout_s or min(allowed_s, left_s)
        )
        if not isinstance(answer, Failure):
            return {cache: self._charged(name, workers, timing) for cache, timing in answer.items()}
        if not answer.is_late or timeout_s or allowed_s <= left_s:
            self._fail(setup, answer)
        return {}

    def _fail(self, setup: Setup, answer: Failure) -> None:
        (name, workers), contender = setup, self._contenders[setup[0]]
        if workers and (name, 0, "warm") in self._timings and not answer.is_wrong:
            text = f"{name} failed with {workers} workers: {answer.reason}"
            self._failed.add(setup)
        else:
            text = f"{name} was dropped: {answer.reason}"
            self._contenders[name] = contender.model_copy(update={"dropped": answer.reason})
        self.caveats.append(Caveat(kind="dropped", text=text))

    def run_round(
        self,
        setups: Sequence[Setup],
        label: str,
        *,
        cold: bool = True,
        keep_s: float = 0,
        optional: Sequence[Setup] | None = None,
    ) -> None:
        """Measure each setup once, in random order, until only `keep_s` of the budget is left.

        Given `optional` ones, only those are left out then.
        """
        order = [setup for setup in dict.fromkeys([*setups, *(optional or ())]) if setup not in self._failed]
        random.Random(self.count).shuffle(order)
        for setup in order:
            started_s = time.perf_counter()
            if self.left_s < keep_s and (optional is None or setup in optional):
                continue
            if setup in self._costs_s and not self.can_afford([setup]):
                continue
            was_checked = setup[0] in self._checked
            timings = self._measure(setup, label, cold=cold)
            if timings and was_checked:
                self._costs_s[setup] = time.perf_counter() - started_s
            for cache in ("cold", "warm"):
                if cache in timings:
                    self._timings[*setup, cache][self.count] = timings[cache]
        self.count += 1

    def charge_the_rest(self, function: str, reading: str) -> float | None:
        """Split a user's function into reading and the rest, which every other contender then pays too."""
        for number in range(3):  # the first at any cost, as it finds a function that cannot run
            setups = [(function, 0), (reading, 0)]
            self.run_round(setups, "timing your function", cold=False, optional=None if number else ())
        own, plain = (list(self._timings.get((name, 0, "warm"), {}).values()) for name in (function, reading))
        if not own or not plain or plain[0].is_bound:
            return None

        def more(part: str) -> float:
            medians = [statistics.median(getattr(t, part) / t.samples for t in side) for side in (own, plain)]
            return max(0.0, medians[0] - medians[1])

        rest_s = more("seconds")
        self.rest = (min(rest_s, more("cpu_s")), max(0, rest_s - more("cpu_s")))
        return rest_s

    def _add_point(self, setup: Setup, cache: Any, size_bytes: float, samples_per_s: float) -> None:
        contender = self._contenders[setup[0]]
        self.curve.append(
            CurvePoint(
                contender=contender.name,
                format=contender.format,
                reader=contender.reader,
                baseline=contender.role == "baseline",
                workers=setup[1],
                dataset_bytes=round(size_bytes),
                samples_per_s=samples_per_s,
                measured=True,
                cache=cache,
            )
        )

    def grow(self, setup: Setup, full_bytes: float, keep_s: float) -> None:
        """Measure on growing parts of the data that the contender is tried on, which has `full_bytes`."""
        source = self._sources[setup[0]]
        for share in () if source.is_remote else _CURVE_SHARES:
            # A part too small for whole batches would seem slow for that reason alone.
            if self.left_s > keep_s and share * len(source) >= max(1, 2 * setup[1]) * source.batch_size:
                timings = self._measure(
                    setup, "growing sizes", cold=True, share=share, seconds=self._seconds / 2
                )
                for cache, timing in timings.items():
                    if timing.check != "failed":
                        self._add_point(setup, cache, full_bytes * share, timing.rate)

    def add_trials_to_curve(self, setup: Setup, full_bytes: float) -> None:
        for trial in self.trials():
            if (
                (trial.contender, trial.workers) == setup
                and trial.cache_check != "failed"
                and not trial.is_bound
            ):
                self._add_point(setup, trial.cache, full_bytes, trial.samples_per_s)

    def settle(
        self, setup: Setup, dataset_bytes: int, limit_s: float, source: BatchSource | None = None
    ) -> None:
        """Read a whole dataset until the rate holds: the contender's own, or that of `source`."""
        details = {
            "steady": self.workload.sampler,
            "cache_bytes": self.workload.memory_bytes,
            "seconds": limit_s,
        }
        started_s, label = time.perf_counter(), f"{format_bytes(dataset_bytes)} until steady"
        for timing in self._measure(setup, label, timeout_s=2 * limit_s, source=source, **details).values():
            self._add_point(setup, "steady", dataset_bytes, timing.rate)
            if not timing.is_settled:
                text = (
                    f"{setup[0]} had not settled at {format_bytes(dataset_bytes)} "
                    f"after {format_seconds(limit_s)}."
                )
                self.caveats.append(Caveat(kind="unsettled", text=text))
        self._deadline_s += time.perf_counter() - started_s  # it takes what it takes

    def emulate(self, setup: Setup, cold: bool) -> None:
        workload = self.workload
        step_s = (workload.step_time_s or 0) / (workload.batch_size * (workload.gpus if setup[1] else 1))
        for timing in self._measure(
            setup, "emulating the step", cold=cold, step_s_per_sample=step_s
        ).values():
            utilisation = step_s / (step_s + statistics.mean(timing.waits_s))
            cache: Cache = "cold" if cold and self._can_be_cold(setup[0]) else "warm"
            self.emulations.append(
                Emulation(contender=setup[0], workers=setup[1], cache=cache, utilisation=utilisation)
            )

    def trials(self) -> list[Trial]:
        return [self._trial(*key, by_round) for key, by_round in self._timings.items()]

    def _trial(self, name: str, workers: int, cache: Cache, by_round: dict[int, Timing]) -> Trial:
        contender, workload = self._contenders[name], self.workload
        by_round = {
            number: timing for number, timing in by_round.items() if timing.check != "failed"
        } or by_round
        total, rate = _total(by_round.values()), estimate([timing.rate for timing in by_round.values()])
        latencies = np.percentile(total.waits_s, (50, 95, 99)) * workload.batch_size
        return Trial(
            contender=name,
            format=contender.format,
            reader=contender.reader,
            baseline=contender.role == "baseline",
            cache="cold" if contender.is_remote else cache,
            workers=workers,
            samples_per_s=rate.value,
            low=rate.low,
            high=rate.high,
            disk_bytes_per_sample=None if total.disk_bytes is None else total.disk_bytes / total.samples,
            wanted_bytes_per_sample=workload.sample_bytes,
            cpu_s_per_sample=total.cpu_s / total.samples,
            batch_latency_s=dict(zip(("p50", "p95", "p99"), latencies.tolist())),
            cache_check=total.check,
            is_slow=name in self._slow,
            is_bound=total.is_bound,
            requests_per_sample=total.requests / total.samples or None,
            reclaim_s_per_sample=statistics.median(t.reclaim_s / t.samples for t in by_round.values()),
            repeats=[
                Repeat(
                    round=number, samples=t.samples, seconds=t.seconds, cpu_s=t.cpu_s, disk_bytes=t.disk_bytes
                )
                for number, t in by_round.items()
            ],
        )


def _total(timings: Iterable[Timing]) -> Timing:
    total = Timing()
    for timing in timings:
        total.add(timing)
    return total
