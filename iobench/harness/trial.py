"""One visit to a contender, inside a child process: passes through a real DataLoader, against the clock."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from iobench.harness.entries import Arena, Order, Timing
from iobench.harness.loaders import Counters, IobenchLoader, LibraryLoader, Loader, Roll, Served
from iobench.harness.requests import Footprint, Request
from iobench.ranges.pools import DESCRIPTORS, LIBRARY_HANDLES
from iobench.results import CacheCheck
from iobench.system.cache import evict, resident_share
from iobench.system.limits import disk_bytes_read

_CHECKED_SAMPLES, _CHECKED_BYTES = 8, 16 * 2**20
_TOLERANCE = 1e-4
_PROBED_FILES = 8
_MOST_RESIDENT = 0.1
_LEAST_BATCH = 16
_MOST_PASS_BYTES = 2**30
_SETTLED_SPREAD, _SETTLED_PASSES = 1.15, 3
_STEADY_PASS_S = 2.0


class WrongOutputError(Exception):
    pass


class Visit:
    def __init__(self, arena: Arena, loader: Loader, order: Order) -> None:
        self._arena, self._loader, self._order = arena, loader, order
        self._entry = arena.entries[order.contender]
        self._generator = np.random.default_rng(order.seed)
        self._footprint = Footprint(self._entry.cells.source, arena.crop)
        self._lanes = max(1, order.workers)
        self._batches: list[Any] = []
        # A trainer always holds a batch. With none, malloc gives its memory back between passes.
        self._held: Any = None
        served = Served(loader, order)
        self._data_loader = torch.utils.data.DataLoader(
            served,
            batch_sampler=self._batches,
            collate_fn=served.collate,
            num_workers=order.workers,
            persistent_workers=order.workers > 0,
        )

    def run(self) -> dict[str, Timing]:
        order = self._order
        if order.check:
            self._check_output()
        if order.steady:
            return {"steady": self._steady()}
        rate = self._warm_up()
        timings = {}
        if order.cold:
            timings["cold"], requests = self._cold(rate)
            rate = self._recover(requests, max(rate, timings["cold"].rate))
        else:
            requests = self._draw(rate)
            rate = max(rate, self._pass(requests, rate).rate)
        if order.step_s_per_sample:
            return {"emulated": self._emulate(requests, rate)}
        return {**timings, "warm": self._warm(requests, rate)}

    def _check_output(self) -> None:
        """iobench is held against the format's library, and everything else against iobench on the source."""
        entry, arena = self._entry, self._arena
        if entry.loader not in ("iobench", "library"):
            return
        source = entry.original or entry.cells.source
        is_library = entry.loader == "library"
        reference = (IobenchLoader if is_library or entry.original else LibraryLoader)(arena, source, "")
        count = max(1, min(_CHECKED_SAMPLES, _CHECKED_BYTES // arena.sample_bytes))
        requests = entry.cells.draw(count, np.random.default_rng(0))
        for request, found, expected in zip(requests, self._loader.load(requests), reference.load(requests)):
            array = source.array(request.position)
            if array.lossy and is_library:  # other decoders trim lossy audio differently
                continue
            tolerance = _TOLERANCE if array.lossy else 0
            if found.shape != expected.shape or not np.allclose(
                found.numpy(), expected.numpy(), 0, tolerance, True
            ):
                raise WrongOutputError(
                    f"gave other values than the source holds for {source.catalog.where(request.position)}"
                )
        reference.release(mappings=True)

    def _batch_size(self, count: int, rate: float) -> int:
        """The user's batch, unless sample, time or shared memory is too small for two in each worker."""
        arena = self._arena
        size = min(arena.batch_size, max(_LEAST_BATCH, int(rate / self._lanes * self._order.seconds / 2)))
        if self._order.workers:
            room = (arena.shared_memory_bytes or 2**62) // (4 * self._lanes * arena.sample_bytes)
            size = min(size, room, count // (2 * self._lanes))
        return max(1, min(size, _MOST_PASS_BYTES // (4 * self._lanes * arena.sample_bytes)))

    def _wanted(self, rate: float, seconds: float) -> int:
        turn = self._batch_size(2**62, rate) * self._lanes
        return turn * max(2 if self._order.workers else 1, round(rate * seconds / turn))

    def _draw(self, rate: float) -> list[Request]:
        count = min(
            self._wanted(rate, self._order.seconds), max(1, _MOST_PASS_BYTES // self._arena.sample_bytes)
        )
        return self._entry.cells.draw(count, self._generator, self._order.share)

    def _roll(self, roll: Roll) -> Counters:
        """Workers take batches in turn, so as many batches as workers reach each one once."""
        self._batches[:] = [roll] * self._lanes
        counters = list(self._data_loader)
        if self._order.workers:
            counters.append(Counters(time.process_time(), disk_bytes_read()))
        cpu_s, disk_bytes = zip(*counters)
        return Counters(sum(cpu_s), None if None in disk_bytes else sum(disk_bytes))

    def _pass(self, requests: list[Request], rate: float, step_s_per_sample: float = 0) -> Timing:
        size = self._batch_size(len(requests), rate)
        turn = size * self._lanes
        requests = requests[: len(requests) // turn * turn or None]
        before = self._roll(Roll(False, False))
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
        after = self._roll(Roll(False, False))
        timing.cpu_s = after.cpu_s - before.cpu_s
        timing.disk_bytes = None if after.disk_bytes is None else after.disk_bytes - (before.disk_bytes or 0)
        return timing

    def _warm_up(self) -> float:
        """Discarded passes of growing size pay for imports and first allocations. Return a rough rate."""
        count, rate = self._lanes, 1e9
        started_s = time.perf_counter()
        for turn in itertools.count():
            requests = self._entry.cells.draw(count, self._generator, self._order.share)
            rate = self._pass(list(itertools.islice(itertools.cycle(requests), count)), 1e9).rate
            is_late = time.perf_counter() - started_s > self._order.seconds * (0.3 if turn else 1)
            if is_late or count >= 2 * self._lanes * self._arena.batch_size:
                break
            count = min(4 * count, 2 * self._lanes * self._arena.batch_size)
        return rate

    def _evict(self, requests: list[Request]) -> float | None:
        files = self._footprint.files(requests)
        self._roll(Roll(True, True))
        DESCRIPTORS.empty()
        LIBRARY_HANDLES.empty()
        evict(files, sync=False)
        return resident_share(files[:: -(-len(files) // _PROBED_FILES)])

    def _cold(self, rate: float) -> tuple[Timing, list[Request]]:
        total, seconds = Timing(), self._order.seconds
        deadline_s = time.perf_counter() + 2 * seconds
        while True:
            requests = self._draw(
                rate / 2 if not total.samples else total.rate * (1 - total.seconds / seconds)
            )
            resident = self._evict(requests)
            timing = self._pass(requests, rate)
            timing.check = _cold_check(resident, timing.disk_bytes)
            total.add(timing)
            if total.seconds > 0.6 * seconds or time.perf_counter() > deadline_s:
                break
        return total, requests[: timing.samples]

    def _repeated(self, requests: list[Request], count: int) -> list[Request]:
        """Requests come round again within a pass only if the whole dataset would stay open too."""
        if self._arena.dataset_arrays > DESCRIPTORS.capacity:
            return requests
        return list(itertools.islice(itertools.cycle(requests), max(count, len(requests))))

    def _recover(self, requests: list[Request], rate: float) -> float:
        """Discard the slow reads that follow a cold pass. Return a warm rate to size passes by."""
        until_s = time.perf_counter() + 0.4 * self._order.seconds
        while (left_s := until_s - time.perf_counter()) > 0.1 * self._order.seconds:
            rate = max(rate, self._pass(self._repeated(requests, self._wanted(rate, left_s)), rate).rate)
        return rate

    def _warm(self, requests: list[Request], rate: float) -> Timing:
        total, seconds = Timing(), 0.6 * self._order.seconds
        deadline_s = time.perf_counter() + 2 * seconds
        while total.seconds < 0.7 * seconds and (not total.samples or time.perf_counter() < deadline_s):
            self._roll(Roll(True, False))
            total.add(self._pass(self._repeated(requests, self._wanted(rate, seconds - total.seconds)), rate))
            rate = total.rate
        is_warm = (
            total.disk_bytes is not None
            and total.disk_bytes < 0.05 * total.samples * self._arena.sample_bytes
        )
        total.check = "verified" if is_warm else "unverified"
        return total

    def _emulate(self, requests: list[Request], rate: float) -> Timing:
        """Feed a sleeping step. The first batch of each worker is an epoch's start, and is left out."""
        count = 6 * self._lanes * self._batch_size(2**62, rate)
        if self._order.cold:
            self._evict(requests := self._entry.cells.draw(count, self._generator))
        else:
            requests = list(itertools.islice(itertools.cycle(requests), count))
        timing = self._pass(requests, rate, self._order.step_s_per_sample)
        timing.waits_s = timing.waits_s[1:] or timing.waits_s
        return timing

    def _epochs(self, count: int) -> Iterator[Request]:
        axes = self._entry.cells.spans.shape[1]
        while True:
            if self._order.steady == "shuffle":
                positions = self._generator.permutation(count)
            else:
                positions = self._generator.integers(count, size=4096)
            yield from (
                Request(int(position), self._generator.random((int(axes),)).tolist())
                for position in positions
            )

    def _steady(self) -> Timing:
        """Read the whole dataset as training would, until the cache has turned over and the rate holds."""
        order, count = self._order, self._loader.source.count
        requests, rate = self._epochs(count), 1.0
        deadline_s = time.perf_counter() + order.seconds
        total, settled = Timing(), []
        while True:
            timing = self._pass(list(itertools.islice(requests, self._wanted(rate, _STEADY_PASS_S))), 1e9)
            rate = timing.rate
            # Whatever filled the cache before, and a first shuffled epoch, have other hit rates.
            has_turned = (total.disk_bytes or 0) > 1.5 * order.cache_bytes or not timing.disk_bytes
            has_cycled = (
                order.steady != "shuffle"
                or total.samples >= count
                or (total.disk_bytes or 0) > 5 * order.cache_bytes
            )
            total.add(timing)
            if has_turned and has_cycled and timing.seconds > _STEADY_PASS_S / 2:
                settled.append(timing)
            rates = [recent.rate for recent in settled[-_SETTLED_PASSES:]]
            holds = len(rates) == _SETTLED_PASSES and max(rates) < _SETTLED_SPREAD * min(rates)
            if holds or len(settled) >= 3 * _SETTLED_PASSES or time.perf_counter() > deadline_s:
                break
        result = Timing(is_settled=len(settled) >= _SETTLED_PASSES)
        for recent in (settled[-_SETTLED_PASSES:] if holds else settled) or [timing]:
            result.add(recent)
        return result


def _cold_check(resident: float | None, disk_bytes: int | None) -> CacheCheck:
    """Network and FUSE file systems count no disk bytes, so there only residency can speak."""
    if resident is not None and resident > _MOST_RESIDENT:
        return "failed"
    return "verified" if disk_bytes else "unverified"
