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
from iobench.diagnosis.trials.interface import BatchSource, Failure, Timing, TrialSettings
from iobench.diagnosis.trials.process import TrialProcess
from iobench.results import Cache, Caveat, Contender, CurvePoint, Emulation, Repeat, Trial, Workload

Setup: TypeAlias = tuple[str, int]
_FIRST_TRIAL_S = 60  # librosa compiles for 20 s on its first call
_STEADY_LIMIT_S = 600
_CURVE_SHARES = (1 / 16, 1 / 4, 1)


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
        return sum(self._costs_s.get(setup, 3 * self._seconds) for setup in setups)

    def _can_be_cold(self, name: str) -> bool:
        return self.cold and self._sources[name].can_be_cold

    def _measure(
        self, setup: Setup, label: str, *, timeout_s: float = 0, **details: Any
    ) -> dict[str, Timing]:
        name, workers = setup
        contender = self._contenders[name]
        if contender.dropped:
            return {}
        self._report(f"{label}: {name}, {workers} workers")
        is_first = name not in self._checked
        self._checked.add(name)
        rest = (0, 0) if contender.role in ("baseline", "reading", "ceiling") else self.rest
        settings = TrialSettings(
            name, workers, self.count, self._seconds, check=is_first, rest_cpu_s=rest[0], rest_idle_s=rest[1]
        )
        # Workers need longer passes, or filling and draining their queues would weigh too much.
        settings = dataclasses.replace(
            settings, **{"seconds": self._seconds * (1.5 if workers else 1), **details}
        )
        settings = dataclasses.replace(settings, cold=settings.cold and self._can_be_cold(name))
        timeout_s = timeout_s or max(
            10, self._budget_s / 3, _FIRST_TRIAL_S * (is_first and contender.role == "baseline")
        )
        answer = self._process.measure(self._sources[name], settings, timeout_s)
        if not isinstance(answer, Failure):
            return answer
        if workers and (name, 0, "warm") in self._timings and not answer.is_wrong:
            text = f"{name} failed with {workers} workers: {answer.reason}"
            self._failed.add(setup)
        else:
            text = f"{name} was dropped: {answer.reason}"
            self._contenders[name] = contender.model_copy(update={"dropped": answer.reason})
        self.caveats.append(Caveat(kind="dropped", text=text))
        return {}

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
        for _ in range(3):
            self.run_round([(function, 0), (reading, 0)], "timing your function", cold=False)
        own, plain = (list(self._timings.get((name, 0, "warm"), {}).values()) for name in (function, reading))
        if not own or not plain:
            return None

        def more(part: str) -> float:
            medians = [statistics.median(getattr(t, part) / t.samples for t in side) for side in (own, plain)]
            return max(0.0, medians[0] - medians[1])

        rest_s = more("seconds")
        self.rest = (min(rest_s, more("cpu_s")), max(0, rest_s - more("cpu_s")))
        return rest_s

    def _add_point(self, setup: Setup, cache: Any, size_bytes: float, timing: Timing) -> None:
        contender = self._contenders[setup[0]]
        self.curve.append(
            CurvePoint(
                contender=contender.name,
                format=contender.format,
                reader=contender.reader,
                baseline=contender.role == "baseline",
                workers=setup[1],
                dataset_bytes=round(size_bytes),
                samples_per_s=timing.rate,
                measured=True,
                cache=cache,
            )
        )

    def grow(self, setup: Setup, full_bytes: float, keep_s: float) -> None:
        """Measure on growing parts of the data that the contender is tried on, which has `full_bytes`."""
        for share in _CURVE_SHARES:
            if share == 1:
                timings = {
                    cache: _total(self._timings.get((*setup, cache), {}).values())
                    for cache in ("cold", "warm")
                }
            elif self.left_s > keep_s and share * len(self._sources[setup[0]]) >= 2 * max(1, setup[1]):
                timings = self._measure(
                    setup, "growing sizes", cold=True, share=share, seconds=self._seconds / 2
                )
            else:
                continue
            for cache, timing in timings.items():
                if timing.samples and timing.check != "failed":
                    self._add_point(setup, cache, full_bytes * share, timing)

    def settle(self, setup: Setup, dataset_bytes: int) -> None:
        workload = self.workload
        details = {
            "steady": workload.sampler,
            "cache_bytes": workload.memory_bytes,
            "seconds": _STEADY_LIMIT_S,
        }
        started_s = time.perf_counter()
        for timing in self._measure(setup, "until steady", timeout_s=2 * _STEADY_LIMIT_S, **details).values():
            self._add_point(setup, "steady", dataset_bytes, timing)
            if not timing.is_settled:
                text = f"{setup[0]} had not settled after {_STEADY_LIMIT_S // 60} minutes."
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
            cache=cache,
            workers=workers,
            samples_per_s=rate.value,
            low=rate.low,
            high=rate.high,
            disk_bytes_per_sample=None if total.disk_bytes is None else total.disk_bytes / total.samples,
            wanted_bytes_per_sample=workload.sample_bytes,
            cpu_s_per_sample=total.cpu_s / total.samples,
            batch_latency_s=dict(zip(("p50", "p95", "p99"), latencies.tolist())),
            cache_check=total.check,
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
