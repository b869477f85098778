"""Timing a loader in a trial's own process, as a training loop would iterate it."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

from iobench.diagnosis.trials.interface import Data, Timing, TrialSettings
from iobench.storage.eviction import evict, residency, resident_share
from iobench.storage.remote.exchange import TRAFFIC
from iobench.system.limits import disk_bytes_read

_WARM_UP_SHARE = 0.3
_PROBED_FILES = 8
_SETTLING_LOOK_S, _CACHED_SHARE = 0.25, 0.01


class _Counters(NamedTuple):
    """Of this process and its workers."""

    cpu_s: float
    disk_bytes: int | None
    requests: int

    @classmethod
    def now(cls, is_remote: bool) -> "_Counters":
        cpu_s, disk_bytes = time.process_time(), TRAFFIC.size_bytes if is_remote else disk_bytes_read()
        for worker in multiprocessing.active_children():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(worker.pid)
                cpu_s += sum(process.cpu_times()[:2])
                if disk_bytes is not None and not is_remote:
                    disk_bytes += process.io_counters().read_bytes
        return cls(cpu_s, disk_bytes, TRAFFIC.requests)


class _Stopwatch:
    def __init__(self, is_remote: bool) -> None:
        self._is_remote = is_remote
        self.restart()

    def restart(self) -> None:
        self._before, self._timing = _Counters.now(self._is_remote), Timing()
        self._started_s = self._last_s = time.perf_counter()

    @property
    def seconds(self) -> float:
        return self._last_s - self._started_s

    def note_batch(self, samples: int) -> None:
        now_s = time.perf_counter()
        self._timing.samples += samples
        self._timing.waits_s.append((now_s - self._last_s) / samples)
        self._last_s = now_s

    def read(self) -> Timing:
        timing, before, after = self._timing, self._before, _Counters.now(self._is_remote)
        timing.seconds, timing.cpu_s = self.seconds, after.cpu_s - before.cpu_s
        timing.requests = after.requests - before.requests
        timing.disk_bytes = None if after.disk_bytes is None else after.disk_bytes - (before.disk_bytes or 0)
        return timing


def _turns(loader: Any, batches: Iterator[Any], stopwatch: _Stopwatch) -> Iterator[None]:
    """Go through an epoch. Workers deliver in turns, so only the end of a turn is a fair place to stop."""
    left = len(loader.dataset)
    for number, _ in enumerate(batches, 1):
        stopwatch.note_batch(min(left, loader.batch_size))
        left -= loader.batch_size
        if number % max(1, loader.num_workers) == 0 or left <= 0:
            yield


def _stops(loader: Any, stopwatch: _Stopwatch, *, in_epochs: bool) -> Iterator[None]:
    for epoch in itertools.count():
        batches = iter(loader)
        if not epoch:  # workers start once in a training
            stopwatch.restart()
        for _ in _turns(loader, batches, stopwatch):
            if not in_epochs:
                yield
        if in_epochs:
            yield


def _settle(stops: Iterator[None], stopwatch: _Stopwatch, settings: TrialSettings) -> bool:
    """Read until the cache holds what it would in the long run. Say whether it came to that."""
    total = Timing()
    for _ in stops:
        if stopwatch.seconds < _SETTLING_LOOK_S:
            continue
        total.add(recent := stopwatch.read())
        stopwatch.restart()
        disk_bytes = total.disk_bytes or 0
        is_cached = (recent.disk_bytes or 0) / recent.samples <= _CACHED_SHARE * disk_bytes / total.samples
        has_turned = is_cached or disk_bytes >= settings.settling_bytes
        has_cycled = total.samples >= settings.settling_samples or disk_bytes > 3 * settings.settling_bytes
        if has_turned and has_cycled:
            return True
        if total.seconds > settings.settling_s:
            break
    return False


def time_steadily(loader: Any, data: Data, settings: TrialSettings) -> Timing:
    """The first part is discarded: it pays for imports and for the memory that later batches use again."""
    stopwatch, in_epochs = _Stopwatch(data.is_remote), settings.mode == "epochs"
    stops = _stops(loader, stopwatch, in_epochs=in_epochs)
    is_settled = not settings.settling_bytes or _settle(stops, stopwatch, settings)
    for turns, _ in enumerate(stops, 1):
        if stopwatch.seconds >= _WARM_UP_SHARE * settings.seconds and turns >= settings.warm_up_turns:
            break
    if turns > 1 or stopwatch.seconds < max(settings.seconds, settings.first_stop_from_s):
        stopwatch.restart()
        for _ in stops:
            if stopwatch.seconds >= (1 - _WARM_UP_SHARE) * settings.seconds:
                break
    timing = stopwatch.read()
    timing.is_settled = is_settled
    return timing


def _evict(files: list[str], data: Data) -> float | None:
    """Return the share that is still cached."""
    data.release()
    for worker in multiprocessing.active_children():
        os.kill(worker.pid or 0, signal.SIGUSR1)
    for wait_s in (0.003, 0.02):  # for the workers to let go, and for a read-ahead that is under way
        time.sleep(wait_s)
        evict(files, sync=False)
        if not (resident := resident_share(files[:: -(-len(files) // _PROBED_FILES)])):
            break
    return resident


def time_cold(loader: Any, data: Data, settings: TrialSettings) -> Timing:
    """Time short epochs, each after an eviction. The first only starts the workers and their threads."""
    signal.signal(signal.SIGUSR1, lambda *_: data.release())  # forked workers inherit this
    files, total, residents = settings.evicted, Timing(), []
    stopwatch, deadline_s = _Stopwatch(data.is_remote), time.perf_counter() + 3 * settings.seconds
    for epoch in itertools.count():
        resident = _evict(files, data)
        stopwatch.restart()
        turns = _turns(loader, iter(loader), stopwatch)
        is_too_long = any(stopwatch.seconds > 2 * settings.seconds for _ in turns)
        if not epoch and not is_too_long:
            continue
        timing = stopwatch.read()
        if resident is not None:
            residents.append(resident)
            if not timing.disk_bytes:  # network and FUSE file systems count none
                cached_bytes, all_bytes = residency(files) or (0, 0)
                timing.disk_bytes = max(0, round(cached_bytes - resident * all_bytes))
        total.add(timing)
        if is_too_long or total.seconds > 0.6 * settings.seconds or time.perf_counter() > deadline_s:
            break
    total.resident = max(residents, default=None)
    return total
