"""The setups that are worth trying, in families, the likeliest first.

Within a family torch's own settings and fewer workers come first, and win a tie.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from iobench.diagnosis.advice.profile import is_problem
from iobench.results.profile import LoaderSetup, ProfileMeasurements

Family = Callable[[LoaderSetup], Iterator[LoaderSetup]]
_MOST_WORKERS, _SPARE = 32, 1.3
_WAITING_SHARE, _START_SHARE, _HAND_OVER_SHARE, _HELPER_THREADS = 0.3, 0.05, 0.3, 0.2
_MOST_MEMORY_SHARE, _MOST_CACHED_FACTOR = 0.5, 4


def _with(setup: LoaderSetup, **changes: Any) -> LoaderSetup:
    changed = setup.model_copy(update=changes)
    return (
        changed
        if changed.workers
        else changed.model_copy(update={"persistent": False, "one_thread": False, "prefetch": 2})
    )


class Candidates:
    def __init__(
        self, measured: ProfileMeasurements, inspected: dict[str, Any], burst: int, restarts: bool
    ) -> None:
        assert measured.loop
        self._measured, self._loop, self._inspected = measured, measured.loop, inspected
        self._burst, self._restarts = burst, restarts
        self._has_threads = bool(measured.pipeline and measured.pipeline.helper_threads > _HELPER_THREADS)
        self._cores = max(1, measured.machine.cpus // self._loop.ranks)

    def families(self) -> list[Family]:
        if self._measured.loader.kind == "function":
            return [self._on_thread]
        if not is_problem(self._measured):
            return [self._pinning]
        has_workers = self._measured.loader.setup.workers > 0
        return [
            *(self._kept_iterator, self._whole_batches, self._one_thread),
            *((self._persistent, self._overlap) if has_workers else (self._overlap, self._persistent)),
            *(self._cached, self._drafted, self._prefetching, self._pinning),
        ]

    def _share(self, *works: Any) -> float:
        return self._measured.batch_s(*works) / (self._measured.batch_s() or 1)

    def _fits_in_memory(self, setup: LoaderSetup) -> bool:
        machine = self._measured.machine
        room_bytes = (
            min(machine.shared_memory_bytes or math.inf, machine.cache_memory_bytes) / self._loop.ranks
        )
        queued_bytes = (setup.workers * setup.prefetch + 2) * self._inspected.get("batch_bytes", 0)
        return bool(queued_bytes < _MOST_MEMORY_SHARE * room_bytes)

    def _worker_counts(self, now: LoaderSetup) -> list[int]:
        loader_s = self._measured.batch_s() - self._measured.batch_s("start", "sampler")
        needed = max(1, math.ceil(_SPARE * loader_s / max(self._loop.fed_step_s, 1e-4)))
        waiting = self._share("wait", "idle")
        most = min(_MOST_WORKERS, max(self._cores, round(self._cores / max(1 - waiting, 0.05))))
        most = most if waiting > _WAITING_SHARE else min(self._cores, _MOST_WORKERS)
        if self._measured.loader.start_method != "fork":  # each worker then imports all by itself
            most = min(most, max(2 * self._cores, now.workers))
        counts = [min(needed, most)]
        if counts[0] > 2 * self._cores:
            counts.append(counts[0] // 2)
        elif needed < self._cores and not now.workers:
            counts.append(min(2 * needed, self._cores))
        if now.workers and (
            self._share("hand-over", "start") > _HAND_OVER_SHARE or self._measured.idle_workers
        ):
            counts.append(0)
        if now.workers > 1 and self._loop.contention_s > 0.1 * self._loop.step_s:
            counts.append(now.workers // 2)
        return [count for count in dict.fromkeys(counts) if count != now.workers]

    def _overlap(self, now: LoaderSetup) -> Iterator[LoaderSetup]:
        for workers in self._worker_counts(now):
            setup = _with(now, workers=workers)
            if self._fits_in_memory(setup):
                yield setup
                if self._has_threads and workers and not now.workers:
                    yield _with(setup, one_thread=True)
        if not now.workers or self._share("sampler", "hand-over") > _HAND_OVER_SHARE:
            yield from self._on_thread(now)

    def _on_thread(self, now: LoaderSetup) -> Iterator[LoaderSetup]:
        if self._measured.step_time_s != 0:
            yield _with(now, on_thread=True)

    def _kept_iterator(self, now: LoaderSetup) -> Iterator[LoaderSetup]:
        if self._restarts:
            yield _with(now, keeps_iterator=True)

    def _whole_batches(self, now: LoaderSetup) -> Iterator[LoaderSetup]:
        if self._inspected.get("whole_batches"):
            yield _with(now, whole_batches=True)

    def _one_thread(self, now: LoaderSetup) -> Iterator[LoaderSetup]:
        if now.workers and self._has_threads:
            yield _with(now, one_thread=True)

    def _persistent(self, now: LoaderSetup) -> Iterator[LoaderSetup]:
        loop, is_new = self._loop, not self._measured.loader.setup.workers
        epoch_s = (loop.epoch_batches or math.inf) * (loop.wall_s or 0)
        # Workers take about a tenth of a second to start.
        start_s = 0.1 + self._measured.batch_s() if is_new else loop.epoch_start_s
        if now.workers and not now.persistent and not now.keeps_iterator and start_s > _START_SHARE * epoch_s:
            yield _with(now, persistent=True)

    def _cached(self, now: LoaderSetup) -> Iterator[LoaderSetup]:
        """A cache of whole photos would be many times their size, so those get a draft instead."""
        if (pipeline := self._measured.pipeline) and pipeline.cacheable:
            kept_bytes = pipeline.cached_sample_bytes * pipeline.batch_samples
            may_draft = pipeline.draftable and not pipeline.draftable.objection
            if not may_draft or kept_bytes <= _MOST_CACHED_FACTOR * pipeline.batch_bytes:
                yield _with(now, cached=pipeline.cacheable)

    def _drafted(self, now: LoaderSetup) -> Iterator[LoaderSetup]:
        if (pipeline := self._measured.pipeline) and pipeline.draftable and not now.cached:
            yield _with(now, draft=pipeline.draftable)

    def _prefetching(self, now: LoaderSetup) -> Iterator[LoaderSetup]:
        """It helps where the workers keep up on average, but batches come or are taken in bursts."""
        if now.workers and self._measured.batch_s() < now.workers * self._loop.fed_step_s:
            setup = _with(now, prefetch=max(2 * now.prefetch, math.ceil(self._burst / now.workers)))
            if self._fits_in_memory(setup):
                yield setup

    def _pinning(self, now: LoaderSetup) -> Iterator[LoaderSetup]:
        if self._loop.on_cuda and not now.pins:
            yield _with(now, pins=True)
