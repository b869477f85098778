"""One trial of a contender, inside a child process: passes through a real DataLoader, against the clock."""

import functools
import itertools
import time
from typing import Any, NamedTuple

import numpy as np
import torch

from iobench.diagnosis.trials.interface import BatchSource, Timing, TrialSettings
from iobench.diagnosis.trials.traffic import count_drivers_requests
from iobench.results import CacheCheck, Sampler
from iobench.storage.eviction import evict, residency, resident_share
from iobench.storage.remote.exchange import TRAFFIC
from iobench.system.limits import disk_bytes_read, shared_memory_bytes
from iobench.training.concurrency import Concurrency
from iobench.training.loader import REMOTE_THREADS, Loader

_PROBED_FILES = 8
_MOST_RESIDENT = 0.1
_LEAST_BATCH = 16
_BATCHES_IN_FLIGHT, _AHEAD_BATCHES = 4, 8
_MOST_PASS_BYTES, _MOST_HELD_BYTES = 2**30, 2**29
_LEAST_FROM_DISK, _PROVEN_BY_SLOWNESS = 0.25, 3
_SETTLED_SPREAD, _SETTLED_PASSES = 1.15, 3
_STEADY_PASS_S = 2.0


class CounterQuery(NamedTuple):
    """In place of a batch: asks a worker for its counters, and to release."""

    releases: bool
    mappings: bool


class Counters(NamedTuple):
    cpu_s: float
    disk_bytes: int | None
    requests: int

    @classmethod
    def now(cls, source: BatchSource) -> "Counters":
        size_bytes = TRAFFIC.size_bytes if source.is_remote else disk_bytes_read()
        return cls(time.process_time(), size_bytes, TRAFFIC.requests)


def spend(cpu_s: float, idle_s: float) -> None:
    """Stand in for work. On a busy machine the computing takes longer, as the real one would."""
    until_s = time.thread_time() + cpu_s
    while time.thread_time() < until_s:
        pass
    if idle_s > 0:
        time.sleep(idle_s)


class _Served(torch.utils.data.Dataset[Any]):
    def __init__(self, source: BatchSource, settings: TrialSettings) -> None:
        self._source, self._settings = source, settings

    def __getitem__(self, request: Any) -> Any:
        return self.__getitems__([request])[0]

    def __getitems__(self, requests: Any) -> Any:
        if isinstance(requests, CounterQuery):
            if requests.releases:
                self._source.release(mappings=requests.mappings)
            # A child's bytes reach its parent only once it has exited, so each worker reports its own.
            return Counters.now(self._source)
        samples = self._source.load(requests)
        spend(self._settings.rest_cpu_s * len(requests), self._settings.rest_idle_s * len(requests))
        return samples

    def collate(self, samples: Any) -> Any:
        return samples if isinstance(samples, Counters) else self._source.collate(samples)


class Passes:
    def __init__(self, source: BatchSource, settings: TrialSettings) -> None:
        self._source, self._settings = source, settings
        self._generator = np.random.default_rng(settings.seed)
        self._shared_memory_bytes = shared_memory_bytes()
        self._lanes = max(1, settings.workers)
        self._batches: list[Any] = []
        self._kept_size: int | None = None
        self._needs_whole_batches = source.is_high_latency and source.overlaps
        self._is_unseen = False
        """Whether neither counters nor the cache tell what a cold pass has read."""
        # A trainer always holds a batch. With none, malloc gives its memory back between passes.
        self._held: Any = None
        served = _Served(source, settings)
        loader: Any = (
            functools.partial(Loader, shard=False) if source.reads_ahead else torch.utils.data.DataLoader
        )
        self._data_loader = loader(
            served,
            batch_sampler=self._batches,
            collate_fn=served.collate,
            num_workers=settings.workers,
            persistent_workers=settings.workers > 0,
        )
        if source.reads_ahead:  # it serves an iobench.Dataset
            self._data_loader._trusts_dataset_on_threads = True
            self._data_loader._concurrency = Concurrency(
                REMOTE_THREADS if source.is_remote else 1, may_grow=True
            )
        self._least_turns = _AHEAD_BATCHES if source.reads_ahead else 2 if settings.workers else 1

    def run(self) -> dict[str, Timing]:
        settings = self._settings
        if self._source.is_remote:
            count_drivers_requests()
        if settings.check:
            self._source.check()
        if settings.steady:
            return {"steady": self._steady(settings.steady)}
        rate = self._warm_up()
        if settings.workers:  # a batch of a new size needs new shared memory, which training pays for once
            self._kept_size = self._batch_size(int(len(self._source) * settings.share), rate)
        timings = {}
        if settings.cold:
            if self._needs_whole_batches:  # the reader has yet to see the latency
                self._evict(requests := self._source.draw(2 * self._lanes * _LEAST_BATCH, self._generator))
                for part in (requests[::2], requests[1::2]):
                    self._pass(part or requests, rate)
            timings["cold"], requests = self._cold(rate)
            rate = self._recover(requests, max(rate, timings["cold"].rate))
        else:
            requests = self._draw(rate)
            rate = max(rate, self._pass(requests, rate).rate)
        if settings.step_s_per_sample:
            return {"emulated": self._emulate(requests, rate)}
        timings["warm"] = self._warm(requests, self._fill_queues(requests, rate))
        if cold := timings.get("cold"):
            if not self._source.is_high_latency:  # there it is lost in the cost of opening the files
                cold.reclaim_s = self._freeing_s(requests) * cold.samples / len(requests)
            if self._is_unseen and _PROVEN_BY_SLOWNESS * cold.rate < timings["warm"].rate:
                cold.check = "verified"
        return timings

    def _batch_size(self, count: int, rate: float) -> int:
        """The user's batch, unless sample, time or shared memory is too small for two in each worker."""
        if self._kept_size:
            return max(1, min(self._kept_size, count // (2 * self._lanes)))
        source = self._source
        in_a_pass = rate / self._lanes * self._settings.seconds
        size = min(source.batch_size, int(max(min(_LEAST_BATCH, 2 * in_a_pass), in_a_pass / 2)))
        size = source.batch_size if self._needs_whole_batches else size
        if self._settings.workers:
            room = (self._shared_memory_bytes or 2**62) // (4 * self._lanes * source.sample_bytes)
            size = min(size, room, count // (2 * self._lanes))
        return max(1, min(size, _MOST_HELD_BYTES // (4 * self._lanes * source.sample_bytes)))

    def _wanted(self, rate: float, seconds: float) -> int:
        turn = self._batch_size(2**62, rate) * self._lanes
        return turn * max(self._least_turns, round(rate * seconds / turn))

    def _draw(self, rate: float) -> list[Any]:
        count = min(
            self._wanted(rate, self._settings.seconds), max(1, _MOST_PASS_BYTES // self._source.sample_bytes)
        )
        return self._source.draw(count, self._generator, self._settings.share)

    def _ask_workers(self, query: CounterQuery) -> Counters:
        """Workers take batches in turn, so as many batches as workers reach each one once."""
        self._batches[:] = [query] * self._lanes
        counters = list(self._data_loader)
        if self._settings.workers:
            counters.append(Counters.now(self._source))
        cpu_s, disk_bytes, requests = zip(*counters)
        return Counters(sum(cpu_s), None if None in disk_bytes else sum(disk_bytes), sum(requests))

    def _pass(self, requests: list[Any], rate: float, step_s_per_sample: float = 0) -> Timing:
        size = self._batch_size(len(requests), rate)
        turn = size * self._lanes
        requests = requests[: len(requests) // turn * turn or None]
        before = self._ask_workers(CounterQuery(False, False))
        batches = self._batches[:] = [
            requests[first : first + size] for first in range(0, len(requests), size)
        ]
        timing = Timing(len(requests))
        # The workers are up, and start to prefetch only now, as the iterator is made.
        started_s = asked_s = time.perf_counter()
        for batch, loaded in zip(batches, self._data_loader, strict=True):
            self._held = loaded
            timing.waits_s.append((time.perf_counter() - asked_s) / len(batch))
            if step_s_per_sample:
                time.sleep(step_s_per_sample * len(batch))
            asked_s = time.perf_counter()
        timing.seconds = asked_s - started_s
        after = self._ask_workers(CounterQuery(False, False))
        timing.cpu_s, timing.requests = after.cpu_s - before.cpu_s, after.requests - before.requests
        timing.disk_bytes = None if after.disk_bytes is None else after.disk_bytes - (before.disk_bytes or 0)
        return timing

    def _warm_up(self) -> float:
        """Discarded passes of growing size pay for imports and first allocations. Return a rough rate."""
        count, rate = self._lanes, 1e9
        started_s = time.perf_counter()
        for turn in itertools.count():
            requests = self._source.draw(count, self._generator, self._settings.share)
            rate = self._pass(list(itertools.islice(itertools.cycle(requests), count)), 1e9).rate
            is_late = time.perf_counter() - started_s > self._settings.seconds * (0.3 if turn else 1)
            if is_late or count >= 2 * self._lanes * self._source.batch_size:
                break
            count = min(4 * count, 2 * self._lanes * self._source.batch_size)
        return rate

    def _evict(self, requests: list[Any]) -> float | None:
        files = self._source.files(requests)
        self._ask_workers(CounterQuery(True, True))
        self._source.release(mappings=True)
        for wait_s in (0, 0.02):  # the pages of a read-ahead stay while it is under way
            time.sleep(wait_s)
            evict(files, sync=False)
            if not (resident := resident_share(files[:: -(-len(files) // _PROBED_FILES)])):
                break
        return resident

    def _freeing_s(self, requests: list[Any]) -> float:
        """A full cache frees a page for each that it loads, which a pass after an eviction is spared."""
        files, seconds = self._source.files(requests), []
        self._ask_workers(CounterQuery(True, True))
        for _ in range(2):  # the second only opens and closes
            started_s = time.process_time()
            evict(files, sync=False)
            seconds.append(time.process_time() - started_s)
        return max(0, seconds[0] - seconds[1])

    def _cold(self, rate: float) -> tuple[Timing, list[Any]]:
        total, seconds, residents = Timing(), self._settings.seconds, []
        deadline_s = time.perf_counter() + 2 * seconds
        while True:
            requests = self._draw(
                rate / 2 if not total.samples else total.rate * (1 - total.seconds / seconds)
            )
            residents.append(self._evict(requests))
            timing = self._pass(requests, rate)
            if (
                not timing.disk_bytes and residents[-1] is not None
            ):  # network and FUSE file systems count none
                timing.disk_bytes = self._entered_bytes(requests[: timing.samples], residents[-1])
            total.add(timing)
            if total.seconds > 0.6 * seconds or time.perf_counter() > deadline_s:
                break
        stored_bytes = total.samples * self._source.sample_bytes * self._source.stored_share
        known = [resident for resident in residents if resident is not None]
        total.check = cold_check(max(known, default=None), total.disk_bytes, stored_bytes)
        self._is_unseen = not known and not total.disk_bytes and self._source.is_high_latency
        return total, requests[: timing.samples]

    def _entered_bytes(self, requests: list[Any], share_before: float) -> int:
        """Return what these requests have brought into the cache."""
        resident_bytes, all_bytes = residency(self._source.files(requests)) or (0, 0)
        return max(0, round(resident_bytes - share_before * all_bytes))

    def _repeated(self, requests: list[Any], count: int) -> list[Any]:
        if not self._source.may_repeat:
            return requests
        return list(itertools.islice(itertools.cycle(requests), max(count, len(requests))))

    def _recover(self, requests: list[Any], rate: float) -> float:
        """Discard the slow reads that follow a cold pass. Return a warm rate to size passes by."""
        until_s = time.perf_counter() + 0.4 * self._settings.seconds
        while (left_s := until_s - time.perf_counter()) > 0.1 * self._settings.seconds:
            rate = max(rate, self._pass(self._repeated(requests, self._wanted(rate, left_s)), rate).rate)
        return rate

    def _fill_queues(self, requests: list[Any], rate: float) -> float:
        """Discard a pass that makes all the shared batches which the workers will use in turn."""
        count = _BATCHES_IN_FLIGHT * self._lanes * (self._kept_size or 0)
        if self._source.may_repeat and 0 < count < rate * self._settings.seconds:
            return max(rate, self._pass(self._repeated(requests, count), rate).rate)
        return rate

    def _warm(self, requests: list[Any], rate: float) -> Timing:
        total, seconds = Timing(), 0.6 * self._settings.seconds
        deadline_s = time.perf_counter() + 2 * seconds
        while total.seconds < 0.7 * seconds and (not total.samples or time.perf_counter() < deadline_s):
            self._ask_workers(CounterQuery(True, False))
            total.add(self._pass(self._repeated(requests, self._wanted(rate, seconds - total.seconds)), rate))
            rate = total.rate
        is_warm = self._source.is_remote or (
            total.disk_bytes is not None
            and total.disk_bytes < 0.05 * total.samples * self._source.sample_bytes
        )
        total.check = "verified" if is_warm else "unverified"
        return total

    def _emulate(self, requests: list[Any], rate: float) -> Timing:
        """Feed a sleeping step. The first batch of each worker is an epoch's start, and is left out."""
        count = 6 * self._lanes * self._batch_size(2**62, rate)
        if self._settings.cold:
            self._evict(requests := self._source.draw(count, self._generator))
        else:
            requests = list(itertools.islice(itertools.cycle(requests), count))
        timing = self._pass(requests, rate, self._settings.step_s_per_sample)
        timing.waits_s = timing.waits_s[1:] or timing.waits_s
        return timing

    def _steady(self, sampler: Sampler) -> Timing:
        """Read the whole dataset as training would, until the cache has turned over and the rate holds."""
        settings, rate = self._settings, 1.0
        count, requests = self._source.whole_dataset(sampler, self._generator)
        deadline_s = time.perf_counter() + settings.seconds
        total, settled, pass_s = Timing(), [], min(_STEADY_PASS_S, settings.seconds / 60)
        while True:
            timing = self._pass(list(itertools.islice(requests, self._wanted(rate, pass_s))), 1e9)
            rate = timing.rate
            # Whatever filled the cache before, and a first shuffled epoch, have other hit rates.
            is_cached = (timing.disk_bytes or 0) < 0.01 * timing.samples * self._source.sample_bytes
            has_turned = (total.disk_bytes or 0) > 1.5 * settings.cache_bytes or is_cached
            has_cycled = (
                settings.steady != "shuffle"
                or total.samples >= count
                or (total.disk_bytes or 0) > 5 * settings.cache_bytes
            )
            total.add(timing)
            if has_turned and has_cycled and timing.seconds > pass_s / 2:
                settled.append(timing)
            rates = [recent.rate for recent in settled[-_SETTLED_PASSES:]]
            holds = len(rates) == _SETTLED_PASSES and max(rates) < _SETTLED_SPREAD * min(rates)
            if holds or len(settled) >= 3 * _SETTLED_PASSES or time.perf_counter() > deadline_s:
                break
        result = Timing(is_settled=len(settled) >= _SETTLED_PASSES)
        for recent in (settled[-_SETTLED_PASSES:] if holds else settled) or [timing]:
            result.add(recent)
        return result


def cold_check(resident: float | None, disk_bytes: float | None, stored_bytes: float) -> CacheCheck:
    if resident is not None and resident > _MOST_RESIDENT:
        return "failed"
    if disk_bytes and disk_bytes >= _LEAST_FROM_DISK * stored_bytes:
        return "verified"
    return "failed" if resident is None else "unverified"
