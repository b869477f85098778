"""Running contenders in interleaved rounds, and keeping what they measured."""

import dataclasses
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from iobench.harness.entries import Order, Timing
from iobench.harness.lineup import Lineup
from iobench.harness.referee import Referee
from iobench.intervals import estimate
from iobench.results import Cache, Caveat, CurvePoint, Emulation, Repeat, Trial

Setup: TypeAlias = tuple[str, int]
_FIRST_VISIT_S = 60  # librosa compiles for 20 s on its first call
_STEADY_LIMIT_S = 600
_CURVE_SHARES = (1 / 16, 1 / 4, 1)


class Rounds:
    def __init__(
        self,
        lineup: Lineup,
        referee: Referee,
        budget_s: float,
        deadline_s: float,
        report: Callable[[str], None],
    ) -> None:
        self._lineup, self._referee, self._report = lineup, referee, report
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
        return self.cold and self._lineup.entries[name].can_be_cold

    def _visit(self, setup: Setup, label: str, *, timeout_s: float = 0, **details: Any) -> dict[str, Timing]:
        name, workers = setup
        contender = self._lineup.contenders[name]
        if contender.dropped:
            return {}
        self._report(f"{label}: {name}, {workers} workers")
        is_first = name not in self._checked
        self._checked.add(name)
        rest = (0, 0) if contender.role in ("baseline", "reading", "ceiling") else self.rest
        order = Order(
            name, workers, self.count, self._seconds, check=is_first, rest_cpu_s=rest[0], rest_idle_s=rest[1]
        )
        # Workers need longer passes, or filling and draining their queues would weigh too much.
        order = dataclasses.replace(order, **{"seconds": self._seconds * (1.5 if workers else 1), **details})
        order = dataclasses.replace(order, cold=order.cold and self._can_be_cold(name))
        timeout_s = timeout_s or max(
            10, self._budget_s / 3, _FIRST_VISIT_S * (is_first and contender.role == "baseline")
        )
        answer = self._referee.visit(order, timeout_s)
        if not isinstance(answer, str):
            return answer
        if workers and (name, 0, "warm") in self._timings and "other values" not in answer:
            text = f"{name} failed with {workers} workers: {answer}"
            self._failed.add(setup)
        else:
            text = f"{name} was dropped: {answer}"
            self._lineup.contenders[name] = contender.model_copy(update={"dropped": answer})
        self._lineup.caveats.append(Caveat(kind="dropped", text=text))
        return {}

    def enter(self, name: str) -> str:
        """Tell the server of a contender that has joined the lineup since the briefing."""
        self._referee.enter(name, self._lineup.entries[name])
        return name

    def play(
        self,
        setups: Sequence[Setup],
        label: str,
        *,
        cold: bool = True,
        keep_s: float = 0,
        optional: Sequence[Setup] | None = None,
    ) -> None:
        """Visit each setup once, in random order, until only `keep_s` of the budget is left.

        Given `optional` ones, only those are left out then.
        """
        order = [setup for setup in dict.fromkeys([*setups, *(optional or ())]) if setup not in self._failed]
        random.Random(self.count).shuffle(order)
        for setup in order:
            started_s = time.perf_counter()
            if self.left_s < keep_s and (optional is None or setup in optional):
                continue
            was_checked = setup[0] in self._checked
            timings = self._visit(setup, label, cold=cold)
            if timings and was_checked:
                self._costs_s[setup] = time.perf_counter() - started_s
            for cache in ("cold", "warm"):
                if cache in timings:
                    self._timings[*setup, cache][self.count] = timings[cache]
        self.count += 1

    def charge_the_rest(self, function: str, reading: str) -> float | None:
        """Split a user's function into reading and the rest, which every other contender then pays too."""
        for _ in range(3):
            self.play([(function, 0), (reading, 0)], "timing your function", cold=False)
        own, plain = (list(self._timings.get((name, 0, "warm"), {}).values()) for name in (function, reading))
        if not own or not plain:
            return None

        def more(part: str) -> float:
            medians = [statistics.median(getattr(t, part) / t.samples for t in side) for side in (own, plain)]
            return max(0.0, medians[0] - medians[1])

        rest_s = more("seconds")
        self.rest = (min(rest_s, more("cpu_s")), max(0, rest_s - more("cpu_s")))
        return rest_s

    def _add_point(self, setup: Setup, cache: Any, share: float, timing: Timing) -> None:
        contender = self._lineup.contenders[setup[0]]
        self.curve.append(
            CurvePoint(
                contender=contender.name,
                format=contender.format,
                reader=contender.reader,
                baseline=contender.role == "baseline",
                workers=setup[1],
                dataset_bytes=round(self._lineup.overview.size_bytes * share),
                samples_per_s=timing.rate,
                measured=True,
                cache=cache,
            )
        )

    def grow(self, setup: Setup, keep_s: float) -> None:
        """Measure on growing parts of the data that the contender is tried on."""
        arrays = self._lineup.entries[setup[0]].cells.source.whole_arrays()
        size_bytes = sum(
            array.info.size_bytes // array.info.dtype.itemsize * array.exact_dtype.itemsize
            for array in arrays.describe(range(arrays.count))
        )
        arrays.close()
        of_whole = min(1, size_bytes / max(1, self._lineup.overview.glance.data_bytes))
        for share in _CURVE_SHARES:
            if share == 1:
                timings = {
                    cache: _total(self._timings.get((*setup, cache), {}).values())
                    for cache in ("cold", "warm")
                }
            elif self.left_s > keep_s and share * len(self._lineup.entries[setup[0]].cells) >= 2 * max(
                1, setup[1]
            ):
                timings = self._visit(
                    setup, "growing sizes", cold=True, share=share, seconds=self._seconds / 2
                )
            else:
                continue
            for cache, timing in timings.items():
                if timing.samples and timing.check != "failed":
                    self._add_point(setup, cache, of_whole * share, timing)

    def settle(self, setup: Setup) -> None:
        workload = self._lineup.workload
        details = {
            "steady": workload.sampler,
            "cache_bytes": workload.memory_bytes,
            "seconds": _STEADY_LIMIT_S,
        }
        started_s = time.perf_counter()
        for timing in self._visit(setup, "until steady", timeout_s=2 * _STEADY_LIMIT_S, **details).values():
            self._add_point(setup, "steady", 1, timing)
            if not timing.is_settled:
                text = f"{setup[0]} had not settled after {_STEADY_LIMIT_S // 60} minutes."
                self._lineup.caveats.append(Caveat(kind="unsettled", text=text))
        self._deadline_s += time.perf_counter() - started_s  # it takes what it takes

    def emulate(self, setup: Setup, cold: bool) -> None:
        workload = self._lineup.workload
        step_s = (workload.step_time_s or 0) / (workload.batch_size * (workload.gpus if setup[1] else 1))
        for timing in self._visit(setup, "emulating the step", cold=cold, step_s_per_sample=step_s).values():
            utilisation = step_s / (step_s + statistics.mean(timing.waits_s))
            cache: Cache = "cold" if cold and self._can_be_cold(setup[0]) else "warm"
            self.emulations.append(
                Emulation(contender=setup[0], workers=setup[1], cache=cache, utilisation=utilisation)
            )

    def trials(self) -> list[Trial]:
        return [self._trial(*key, by_round) for key, by_round in self._timings.items()]

    def _trial(self, name: str, workers: int, cache: Cache, by_round: dict[int, Timing]) -> Trial:
        contender, workload = self._lineup.contenders[name], self._lineup.workload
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
