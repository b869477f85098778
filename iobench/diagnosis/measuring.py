"""The trials of `run`: how each is sized, and what is kept of it."""

import dataclasses
import functools
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from iobench.core.intervals import estimate
from iobench.core.units import format_bytes, format_seconds
from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.diagnosis.advice.gains import SCREENING
from iobench.diagnosis.cold import cold_check
from iobench.diagnosis.contenders.contenders import Contenders
from iobench.diagnosis.contenders.facts import dataset_facts
from iobench.diagnosis.contenders.forms import Part
from iobench.diagnosis.machine import machine_facts
from iobench.diagnosis.scheduling import Budget
from iobench.diagnosis.trials.interface import Failure, Timing, TrialSettings
from iobench.diagnosis.trials.process import TrialProcess
from iobench.reading.source import Source
from iobench.results import Cache, CacheCheck, Caveat, Contender, CurvePoint, Measurements, Repeat, Trial

# Shares of the budget.
_SCREENING_S, _CONFIRMING_S, _LONGEST_BATCH_S, _FILLING_S = 1 / 240, 1 / 40, 1 / 20, 1 / 8
_FIRST_TRIAL_S = 120  # librosa compiles for 20 s on its first call
_USUAL_START_S = 5
_MOST_WORKERS_BYTES, _MOST_QUEUED_BYTES = 700 * 10**6, 2 * 10**9
_LONGEST_EPOCH, _FEW_TURNS = 200_000, 8
# Assumptions about what only a first batch pays for.
_IMPORTS_S, _NEW_MEMORY_BYTES_PER_S, _NEGLIGIBLE_FROM = 0.03, 1e9, 20
_TURNS_WITH_NEW_MEMORY = 2
_TURNOVER = 1.2
"""How many times the cache's size has to be read before it holds what it would in the long run."""


class _Kept(NamedTuple):
    round: int
    batch_size: int
    timing: Timing


class Measuring:
    def __init__(
        self, contenders: Contenders, process: TrialProcess, budget: Budget, *, evicts: bool
    ) -> None:
        """More contenders may join later. One that fails is marked as dropped."""
        self._contenders, self._process, self._budget = contenders, process, budget
        self._workload, self.dataset = contenders.workload, dataset_facts(contenders)
        self._evicts = evicts and not self.dataset.in_memory
        self.machine = machine_facts(contenders.data_file)
        if "memory_bytes" in self._workload.assumed:  # free memory moves, and a page gives one figure
            self.machine = self.machine.model_copy(update={"cache_memory_bytes": self._workload.memory_bytes})
        self.curve: list[CurvePoint] = []
        self.caveats: list[Caveat] = []
        self._kept: dict[tuple[Setup, Cache], list[_Kept]] = defaultdict(list)
        self._trials: dict[tuple[Setup, Cache], Trial] = {}
        self._first_samples: dict[str, Timing] = {}
        self._sample_s: dict[tuple[str, Cache], float] = {}
        """The least that one process has needed for a sample."""
        self._costs_s: dict[tuple[Setup, bool], float] = {}
        self._slow: set[str] = set()
        self._failed: set[Setup] = set()
        self._parts: dict[tuple[int, str], Part] = {}
        self._is_filled = False

    def measurements(self) -> Measurements:
        return Measurements(
            machine=self.machine,
            dataset=self.dataset,
            workload=self._workload,
            contenders=list(self._contenders.records.values()),
            trials=list(self._trials.values()),
            curve=self.curve,
            storage=self._contenders.storage,
            caveats=[*self._contenders.caveats, *self.caveats],
        )

    def periods_s(self, setup: Setup) -> Mapping[int, float]:
        return Forecast(self.measurements()).periods_s(setup)

    def cost_s(self, setup: Setup, round: int) -> float:
        if setup.contender in self._slow:
            return 0
        return self._costs_s.get((setup, round == SCREENING), 2 * self._seconds(setup, round))

    def run(self, setup: Setup, round: int) -> None:
        if not self._is_fit(setup):
            return
        started_s, contender = time.perf_counter(), self._contenders.records[setup.contender]
        outgrows = contender.size_bytes > self._workload.memory_bytes
        if round != SCREENING and outgrows and self._can_read_in_place(setup):
            self._read_in_place(setup, round)
        elif round == SCREENING or (setup, "steady") not in self._trials:
            self._keep(setup, "warm", round, self._warm(setup, round))
            is_first_look = round == SCREENING and not setup.workers and contender.role != "plain"
            if outgrows or (is_first_look and (setup, "cold") not in self._trials):
                self._keep(setup, "cold", round, self._cold(setup, round))
        self._costs_s[setup, round == SCREENING] = time.perf_counter() - started_s

    def _is_fit(self, setup: Setup) -> bool:
        name, workers = setup
        if name not in self._first_samples and not self._contenders.records[name].dropped:
            self._try_first_sample(name)
        if self._contenders.records[name].dropped or name in self._slow or setup in self._failed:
            return False
        is_today = setup == (self._workload.baseline, self._workload.workers)
        return is_today or workers * self._first_samples[name].growth_bytes <= _MOST_WORKERS_BYTES

    def _try_first_sample(self, name: str) -> None:
        """A contender that is too slow or too hungry for trials keeps this one sample as its figure."""
        entrant, budget_s, setup = self._contenders.entrants[name], self._budget.seconds, Setup(name, 0)
        slow_from_s = max(0.25, budget_s / (40 if entrant.form.is_high_latency else 120))
        code, part = Contender.with_workers(entrant.code(1, None), 0), self._warm_part(name)
        settings = TrialSettings(code, "first sample", max(1.5, budget_s / 12), slow_from_s=slow_from_s)
        started_s = time.perf_counter()
        if (first := self._ask(setup, part, settings, _FIRST_TRIAL_S)) is None:
            return
        self._first_samples[name], is_today = first, name == self._workload.baseline
        # The server's imports, and the baseline's with its compiling, may outlast a budget.
        if is_today or len(self._first_samples) == 1:
            one_off_s = time.perf_counter() - started_s - 3 * first.seconds
            self._budget.refund(max(0, one_off_s - max(_USUAL_START_S, budget_s / 4)))
        if first.is_slow(settings):
            self._slow.add(name)
            workers = self._workload.workers if is_today else 0
            lanes = max(1, min(workers, self.machine.cpus))
            first = dataclasses.replace(first, samples=lanes, is_bound=first.is_bound or lanes > 1)
            self._keep(Setup(name, workers), "warm", SCREENING + 1, (1, first))
        elif not entrant.reads_nothing:
            self._ask(setup, part, TrialSettings(entrant.check_code(), "check", 0))

    def _ask(self, setup: Setup, part: Part, settings: TrialSettings, timeout_s: float = 0) -> Timing | None:
        answer = self._process.measure(part, settings, timeout_s or max(10, self._budget.seconds / 3))
        if isinstance(answer, Timing):
            return answer
        self._fail(setup, answer)
        return None

    def _fail(self, setup: Setup, failure: Failure) -> None:
        (name, workers), records = setup, self._contenders.records
        if workers and not failure.is_wrong:
            self._failed.add(setup)
            text = f"{name} failed with {workers} workers: {failure.reason}"
            self.caveats.append(Caveat(kind="dropped", text=text))
        else:
            records[name] = records[name].model_copy(update={"dropped": failure.reason})

    def _warm_part(self, name: str) -> Part:
        form = self._contenders.entrants[name].form
        form.load_into_cache()
        if (id(form), "warm") not in self._parts:
            self._parts[id(form), "warm"] = form.warm_part()
        return self._parts[id(form), "warm"]

    def _seconds(self, setup: Setup, round: int) -> float:
        if round != SCREENING:
            return max(0.05, _CONFIRMING_S * self._budget.seconds)
        is_queued = setup.workers or self._contenders.entrants[setup.contender].form.is_high_latency
        return min(max(_SCREENING_S * self._budget.seconds, 0.02), 1) * (1.5 if is_queued else 1)

    def _expected_s(self, name: str, cache: Cache) -> float:
        """For one sample in one process."""
        if known_s := self._sample_s.get((name, cache)):
            return known_s
        if cache == "warm":
            return max(1e-6, self._first_samples[name].seconds)
        storage = self._contenders.storage
        reading_s = storage.latency_s + self._workload.sample_bytes / storage.bytes_per_s if storage else 0
        return self._sample_s.get((name, "cold")) or self._expected_s(name, "warm") + reading_s

    def _batch_size(self, setup: Setup, cache: Cache, round: int) -> int:
        """The user's, unless it takes too long or does not fit in memory."""
        entrant, workload = self._contenders.entrants[setup.contender], self._workload
        batch_s = self._seconds(setup, round) / 4
        if round != SCREENING:
            batch_s = _LONGEST_BATCH_S * self._budget.seconds
        size = max(2, int(batch_s / self._expected_s(setup.contender, cache)))
        if entrant.is_iobench and entrant.form.is_high_latency:  # its batch is the requests in flight
            size = max(size, 64)
        room_bytes = min(_MOST_QUEUED_BYTES, self.machine.cache_memory_bytes // 2)
        if setup.workers:
            room_bytes = min(room_bytes, self.machine.shared_memory_bytes or room_bytes)
        fitting = room_bytes // ((2 * setup.workers + 2) * workload.sample_bytes)
        return max(1, min(workload.batch_size, size, fitting))

    def _code(self, setup: Setup, part: Part, batch_size: int, samples: int) -> str:
        """Where an epoch is not each item once, the items are drawn at random."""
        length = None if samples == part.source.count // part.batching.fields else samples
        code = self._contenders.entrants[setup.contender].code(batch_size, length)
        return Contender.with_workers(code, setup.workers)

    def _steady_settings(
        self, setup: Setup, part: Part, cache: Cache, round: int
    ) -> tuple[int, TrialSettings]:
        batch_size, seconds = self._batch_size(setup, cache, round), self._seconds(setup, round)
        samples = min(self._workload.epoch_samples // self._workload.gpus or 1, _LONGEST_EPOCH)
        if cache == "steady" and self._workload.sampler == "shuffle":
            samples = part.source.count // part.batching.fields
        # At the end of a short epoch the queues run empty, and some workers may have no batch.
        lanes, batches = max(1, setup.workers), -(-samples // batch_size)
        epoch_s = samples * self._expected_s(setup.contender, cache) / lanes
        in_epochs = batches <= _FEW_TURNS * lanes and epoch_s < seconds * (3 if batches % lanes else 0.5)
        code = self._code(setup, part, batch_size, samples)
        sharing_s = batch_size * self._workload.sample_bytes / _NEW_MEMORY_BYTES_PER_S if setup.workers else 0
        first_stop_from_s = _NEGLIGIBLE_FROM * max(_IMPORTS_S, sharing_s)
        mode: Literal["epochs", "continuous"] = "epochs" if in_epochs else "continuous"
        settings = TrialSettings(code, mode, seconds, first_stop_from_s, round != SCREENING)
        # iobench's workers make shared memory for their first batches, and fill it again ever after.
        is_costly = _NEGLIGIBLE_FROM * sharing_s > epoch_s * lanes / batches
        if is_costly and round != SCREENING and self._contenders.entrants[setup.contender].is_iobench:
            settings = dataclasses.replace(settings, warm_up_turns=_TURNS_WITH_NEW_MEMORY)
        return batch_size, settings

    def _warm(self, setup: Setup, round: int, part: Part | None = None) -> tuple[int, Timing] | None:
        form = self._contenders.entrants[setup.contender].form
        for _ in range(2):
            whole_sample = self._warm_part(setup.contender)
            batch_size, settings = self._steady_settings(setup, part or whole_sample, "warm", round)
            if (timing := self._ask(setup, part or whole_sample, settings)) is None:
                return None
            found = batch_size, timing
            if not form.can_be_cold or self._warm_check(timing) == "verified" or timing.disk_bytes is None:
                break
            form.is_cached = False  # other data has pushed it out
        return found

    def _cold(self, setup: Setup, round: int) -> tuple[int, Timing] | None:
        name, lanes = setup.contender, max(1, setup.workers)
        entrant, seconds = self._contenders.entrants[name], self._seconds(setup, round)
        if not (self._evicts and entrant.form.can_be_cold and self._is_fit(setup)) or entrant.reads_nothing:
            return None
        earlier = self._trials.get((Setup(name, 0), "cold"))
        read_bytes = (earlier and earlier.disk_bytes_per_sample) or 2 * self._workload.sample_bytes
        most = entrant.form.most_cold_samples(read_bytes)
        least_turns = 2 if setup.workers or entrant.is_iobench else 1
        batch_size = max(1, min(self._batch_size(setup, "cold", round), most // (least_turns * lanes)))
        turns = max(least_turns, int(seconds / 3 / (batch_size * self._expected_s(name, "cold"))))
        samples = max(1, min(turns, most // (lanes * batch_size))) * lanes * batch_size
        part, files = entrant.form.cold_part(samples, len(self._kept[setup, "cold"]))
        code = self._code(setup, part, batch_size, samples)
        timing = self._ask(setup, part, TrialSettings(code, "cold", seconds, evicted=files))
        return None if timing is None else (batch_size, timing)

    def _can_read_in_place(self, setup: Setup) -> bool:
        """Whether the budget can bring this machine's cache to its long-run state, on the real dataset.

        Shuffled epochs reach that only after a whole one.
        """
        workload, storage = self._workload, self._contenders.storage
        is_original = self._contenders.records[setup.contender].role in ("baseline", "library", "reader")
        if not (is_original and storage and self._evicts) or storage.is_remote:
            return False
        filling_s = _TURNOVER * workload.memory_bytes / storage.bytes_per_s
        is_quick = filling_s < _FILLING_S * self._budget.seconds
        return is_quick and "memory_bytes" in workload.assumed and workload.sampler == "replacement"

    def _read_in_place(self, setup: Setup, round: int) -> None:
        form = self._contenders.entrants[setup.contender].form
        part = self._parts.setdefault((id(form), "whole"), form.whole_part(self._contenders.source))
        batch_size, settings = self._steady_settings(setup, part, "steady", round)
        # Other trials have taken a part of the cache since.
        settling_bytes = self._contenders.sample_bytes if self._is_filled else self._workload.memory_bytes
        settings = dataclasses.replace(
            settings,
            seconds=2 * settings.seconds,  # a disk's speed swings more than the processor's
            settling_bytes=_TURNOVER * settling_bytes,
            settling_s=2 * _FILLING_S * self._budget.seconds,
        )
        self._is_filled, form.is_cached = True, False
        if timing := self._ask(setup, part, settings):
            self._keep(setup, "steady", round, (batch_size, timing))

    def settle(self, setup: Setup, source: Source, size_bytes: int, limit_s: float) -> None:
        """Read a whole dataset until its rate holds, on top of the budget, and add that to the curve."""
        if not self._is_fit(setup):
            return
        started_s, workload, round = time.perf_counter(), self._workload, SCREENING + 1
        part = self._contenders.entrants[setup.contender].form.whole_part(source)
        batch_size, settings = self._steady_settings(setup, part, "steady", round)
        settings = dataclasses.replace(
            settings,
            seconds=limit_s / 15,
            settling_bytes=_TURNOVER * workload.memory_bytes,
            settling_samples=source.count // part.batching.fields if workload.sampler == "shuffle" else 0,
            settling_s=limit_s,
        )
        if timing := self._ask(setup, part, settings, 2 * limit_s + 10):
            same = (setup.contender, setup.workers, "steady", size_bytes)
            self.curve[:] = [
                p for p in self.curve if (p.contender, p.workers, p.cache, p.dataset_bytes) != same
            ]
            self.add_point(setup, "steady", size_bytes, timing.rate)
            if abs(size_bytes / self.dataset.size_bytes - 1) < 0.05:
                self._kept[setup, "steady"].clear()
                self._keep(setup, "steady", round, (batch_size, timing))
            if not timing.is_settled:
                size, limit = format_bytes(size_bytes), format_seconds(limit_s)
                text = f"{setup.contender} had not settled at {size} after {limit}."
                self.caveats.append(Caveat(kind="unsettled", text=text))
        self._budget.refund(time.perf_counter() - started_s)

    def try_cold(self, setup: Setup) -> None:
        """For its curve beyond the cache."""
        if (setup, "cold") not in self._trials:
            self._keep(setup, "cold", SCREENING, self._cold(setup, SCREENING))

    def try_on_part(self, setup: Setup, share: float) -> None:
        """Add a smaller dataset to the curve."""
        form = self._contenders.entrants[setup.contender].form
        if self._is_fit(setup) and (found := self._warm(setup, SCREENING, form.warm_part(share))):
            self.add_point(setup, "warm", share * self._contenders.tried_bytes, found[1].rate)

    def add_point(self, setup: Setup, cache: Cache, size_bytes: float, rate: float) -> None:
        contender = self._contenders.records[setup.contender]
        self.curve.append(CurvePoint.of(contender, setup.workers, size_bytes, rate, cache=cache))

    def _warm_check(self, timing: Timing) -> CacheCheck:
        most_bytes = 0.05 * timing.samples * self._workload.sample_bytes
        return (
            "verified" if timing.disk_bytes is not None and timing.disk_bytes < most_bytes else "unverified"
        )

    def _check(self, setup: Setup, cache: Cache, timing: Timing) -> CacheCheck:
        entrant = self._contenders.entrants[setup.contender]
        if cache == "steady" or entrant.form.is_remote:
            return "verified"
        if cache == "warm":
            return self._warm_check(timing)
        stored_bytes = timing.samples * self._workload.sample_bytes * entrant.stored_share
        warm = self._trials.get((setup, "warm"))
        slowdown = warm.samples_per_s / timing.rate if warm else 1
        return cold_check(timing.resident, (timing.disk_bytes or 0) / max(1, stored_bytes), slowdown)

    def _keep(self, setup: Setup, cache: Cache, round: int, found: tuple[int, Timing] | None) -> None:
        if found is None:
            return
        self._kept[setup, cache].append(_Kept(round, *found))
        key, sample_s = (setup.contender, cache), max(1, setup.workers) / found[1].rate
        self._sample_s[key] = min(sample_s, self._sample_s.get(key, sample_s))
        self._trials[setup, cache] = self._trial(setup, cache)

    def _trial(self, setup: Setup, cache: Cache) -> Trial:
        contender, check = (
            self._contenders.records[setup.contender],
            functools.partial(self._check, setup, cache),
        )
        kept = self._kept[setup, cache]
        kept = [each for each in kept if check(each.timing) != "failed"] or kept
        kept = [each for each in kept if each.round != SCREENING] or kept
        total, rate = Timing(), estimate([each.timing.rate for each in kept])
        for each in kept:
            total.add(each.timing)
        checks = {check(each.timing) for each in kept}
        latencies = np.percentile(total.waits_s, (50, 95, 99)) * self._workload.batch_size
        disk_bytes = None if total.disk_bytes is None else total.disk_bytes / total.samples
        requests = total.requests / total.samples or None
        if (
            contender.is_remote
            and setup.workers
            and (alone := self._trials.get((Setup(contender.name, 0), cache)))
        ):
            disk_bytes, requests = (
                alone.disk_bytes_per_sample,
                alone.requests_per_sample,
            )  # not seen in workers
        return Trial(
            contender=contender.name,
            format=contender.format,
            reader=contender.reader,
            baseline=contender.role == "baseline",
            cache="cold" if contender.is_remote else cache,
            workers=setup.workers,
            samples_per_s=rate.value,
            low=rate.low,
            high=rate.high,
            disk_bytes_per_sample=disk_bytes,
            wanted_bytes_per_sample=self._workload.sample_bytes,
            cpu_s_per_sample=total.cpu_s / total.samples,
            batch_latency_s=dict(zip(("p50", "p95", "p99"), latencies.tolist())),
            cache_check=checks.pop() if len(checks) == 1 else "unverified",
            is_slow=contender.name in self._slow,
            is_bound=total.is_bound,
            is_screening=kept[0].round == SCREENING,
            batch_size=None if contender.name in self._slow else min(each.batch_size for each in kept),
            requests_per_sample=requests,
            repeats=[
                Repeat(
                    round=round, samples=t.samples, seconds=t.seconds, cpu_s=t.cpu_s, disk_bytes=t.disk_bytes
                )
                for round, _, t in kept
            ],
        )
