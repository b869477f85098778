"""Throughput at sizes that were not measured. docs/method.md has the model and its validation."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from iobench.core.crops import Crop
from iobench.results import Contender, CurvePoint, Measurements, Outlook, Sampler, Trial

FORECAST_ERROR = 0.45
"""The band of a forecast that mixes cold and warm, from benchmarks/forecast.py."""
_CURVE_POINTS = 14
_PLACES = 200
_WHOLE_ITEM_SHARE = 0.9


class Setup(NamedTuple):
    contender: str
    workers: int


@functools.lru_cache(maxsize=4096)
def _random_hit_share(cached_share: float, crop_share: float) -> float:
    """Crops cover an axis's middle more often than its ends, so a cache serves more than its share of them.

    This is Che's approximation of LRU: a place is cached if it was read within one common span of time.
    """
    if not 0 < crop_share < 1 or cached_share >= 1:
        return cached_share
    places = (np.arange(_PLACES) + 0.5) / _PLACES
    reads = np.minimum(np.minimum(places, 1 - places), min(crop_share, 1 - crop_share))
    cached = 1 - np.exp(-np.outer(np.geomspace(1e-4, 1e4, _PLACES), reads / reads.mean()))
    return float(np.interp(cached_share, cached.mean(axis=1), cached @ reads / reads.sum()))


def hit_share(cached_share: float, sampler: Sampler, item_share_read: float, crop_share: float = 1) -> float:
    """Return the share of reads that the cache serves.

    A shuffled epoch returns to an item only after most others, and Linux then holds about the square of
    the cached share. Reads of a small part of an item fall at random even so. `crop_share` is what a crop
    takes of the first axis that it cuts.
    """
    cached_share = min(cached_share, 1)
    reuse = min(item_share_read, 1) if sampler == "shuffle" else 0
    at_random = _random_hit_share(cached_share, crop_share if item_share_read < _WHOLE_ITEM_SHARE else 1)
    return reuse * cached_share**2 + (1 - reuse) * at_random


def mixed_rate(warm_per_s: float, cold_per_s: float, hits: float, reclaim_s: float = 0) -> float:
    return 1 / (hits / warm_per_s + (1 - hits) * (1 / min(cold_per_s, warm_per_s) + reclaim_s))


@dataclass
class Forecast:
    measured: Measurements
    assumes_cached: bool = False
    """Go by the warm figures alone, for want of cold ones."""

    @functools.cached_property
    def contenders(self) -> dict[str, Contender]:
        return {contender.name: contender for contender in self.measured.contenders if not contender.dropped}

    @functools.cached_property
    def _trials(self) -> dict[tuple[Setup, str], Trial]:
        return {
            (Setup(trial.contender, trial.workers), cache): trial
            for trial in self.measured.trials
            if trial.contender in self.contenders and trial.cache_check != "failed"
            for cache in (("cold", "warm") if self.contenders[trial.contender].is_remote else (trial.cache,))
        }

    def trial(self, setup: Setup, cache: str) -> Trial | None:
        return self._trials.get((setup, cache))

    @functools.cached_property
    def setups(self) -> list[Setup]:
        """Those with the figures that their regime needs."""
        return [setup for setup, cache in self._trials if cache == "warm" and self.rounds(setup)]

    def cached_share(self, contender: str, growth: float = 1) -> float:
        candidate = self.contenders[contender]
        if candidate.is_remote:
            return 0
        is_source = candidate.role not in ("convert", "copy", "plain")
        if self.assumes_cached or (self.measured.dataset.in_memory and is_source):
            return 1
        return min(1, self.measured.workload.memory_bytes / max(1, candidate.size_bytes * growth))

    def _hits(self, setup: Setup, growth: float) -> float:
        if self.is_slow(setup):  # it has no cold figure, and the disk would hardly matter
            return 1
        if self.contenders[setup.contender].is_remote:  # its one figure holds at any size
            return 1
        cold = self.trial(setup, "cold")
        item_bytes = self.contenders[setup.contender].size_bytes / self.measured.dataset.items
        read_bytes = cold and (cold.disk_bytes_per_sample or cold.wanted_bytes_per_sample)
        share_read = read_bytes / max(1, item_bytes) if read_bytes else 1
        cached_share = self.cached_share(setup.contender, growth)
        return hit_share(cached_share, self.measured.workload.sampler, share_read, self._crop_share)

    @functools.cached_property
    def _crop_share(self) -> float:
        """Only the first axis that is cut counts, as every layout stores that one in separate pages."""
        lengths, shape = Crop.parse(self.measured.workload.crop).lengths, self.measured.dataset.typical_shape
        sides = list(zip(lengths[::-1], shape[::-1]))[::-1]
        return next((length / size for length, size in sides if length and length < size), 1)

    def busy_share(self, setup: Setup) -> float:
        """Return how much of its time a loading process computes at the full size, rather than waits."""
        trial = self.trial(setup, "warm" if self._hits(setup, 1) == 1 else "cold")
        cpu_s = trial.cpu_s_per_sample if trial else 0
        return min(1, self.rate(setup) * cpu_s / max(1, setup.workers)) or 1

    def is_slow(self, setup: Setup) -> bool:
        return bool((warm := self.trial(setup, "warm")) and warm.is_slow)

    def _modelled(self, setup: Setup, growth: float = 1) -> float | None:
        """From the figures that the report shows, so that they agree."""
        warm, cold, hits = self.trial(setup, "warm"), self.trial(setup, "cold"), self._hits(setup, growth)
        if warm and hits == 1:
            return warm.samples_per_s
        if not (warm and cold):
            return None
        return mixed_rate(warm.samples_per_s, cold.samples_per_s, hits, self.reclaim_s(setup))

    def reclaim_s(self, setup: Setup) -> float:
        """The kernel frees pages on a thread of its own, which slows a loader only if no core is spare."""
        cold = self.trial(setup, "cold")
        is_crowded = max(1, setup.workers) >= self.measured.machine.cpus
        return cold.reclaim_s_per_sample if cold and is_crowded else 0

    def _steady(self, contender: str) -> CurvePoint | None:
        full_bytes = self.measured.dataset.size_bytes
        points = (p for p in self.measured.curve if p.cache == "steady" and p.contender == contender)
        return next((p for p in points if math.isclose(p.dataset_bytes, full_bytes, rel_tol=0.05)), None)

    def _correction(self, contender: str) -> float:
        """A steady measurement at the full size overrules the model."""
        steady = self._steady(contender)
        modelled = steady and self._modelled(Setup(contender, steady.workers))
        return steady.samples_per_s / modelled if steady and modelled else 1

    def rounds(self, setup: Setup) -> dict[int, float]:
        """Return each round's rate at the full size. One that was too slow for rounds counts in all."""
        warm, cold = (
            {repeat.round: repeat.samples / repeat.seconds for repeat in trial.repeats} if trial else {}
            for trial in (self.trial(setup, "warm"), self.trial(setup, "cold"))
        )
        if not warm:
            return {}
        if self.is_slow(setup):
            numbers = (repeat.round for trial in self.measured.trials for repeat in trial.repeats)
            return dict.fromkeys(numbers, *warm.values())
        if (hits := self._hits(setup, 1)) < 1:
            reclaim_s = self.reclaim_s(setup)
            warm = {n: mixed_rate(warm[n], cold[n], hits, reclaim_s) for n in warm.keys() & cold.keys()}
        correction = self._correction(setup.contender)
        return {number: rate * correction for number, rate in warm.items()}

    def rate(self, setup: Setup) -> float:
        return (self._modelled(setup) or 0) * self._correction(setup.contender)

    def step_period_s(self, setup: Setup, rate: float) -> float:
        """Workers load during the step. Without them each rank loads and steps in turn."""
        workload = self.measured.workload
        step_s = workload.step_time_s or 0
        if setup.workers:
            return max(step_s, workload.batch_size * workload.gpus / rate)
        load_s = workload.batch_size * workload.gpus / self._rate_of_ranks(setup, rate)
        return max(step_s, load_s) if self.contenders[setup.contender].reads_ahead else step_s + load_s

    def _rate_of_ranks(self, setup: Setup, rate: float) -> float:
        """Ranks without workers are still a process each, and gain what as many workers would."""
        peers = [other for other in self.setups if other.contender == setup.contender]
        gains = [
            self.rate(other) / self.rate(setup)
            for other in peers
            if 1 < other.workers <= self.measured.workload.gpus
        ]
        return rate * max([1, *gains])

    def outlook(self, setup: Setup) -> Outlook:
        workload, rate = self.measured.workload, self.rate(setup)
        period_s, step_s = self.step_period_s(setup, rate), workload.step_time_s
        step_samples = workload.batch_size * workload.gpus
        cached_share = self.cached_share(setup.contender)
        return Outlook(
            contender=setup.contender,
            workers=setup.workers,
            samples_per_s=rate,
            measured=self._hits(setup, 1) == 1 or self._steady(setup.contender) is not None,
            cached_share=cached_share,
            epoch_s=workload.epoch_samples / step_samples * period_s,
            limit_step_s=step_samples / rate,
            utilisation=step_s and step_s / period_s,
            wait_s=step_s and period_s - step_s,
            is_bound=self._trials[setup, "warm"].is_bound,
        )

    def curve(self, setup: Setup) -> list[CurvePoint]:
        """Carry a setup from well below the dataset's size, to ten times that and over its own cliff."""
        contender, dataset = self.contenders[setup.contender], self.measured.dataset
        cliff = self.measured.workload.memory_bytes / max(1, contender.size_bytes)
        near_cliff = [cliff * factor for factor in (1, 1.1, 1.25, 1.5, 2, 3, 5)]
        near_cliff.append(5.1 * self.measured.workload.memory_bytes / max(1, dataset.size_bytes))
        growths = {*np.geomspace(min(0.1, cliff / 2), 10, _CURVE_POINTS).tolist(), 1, *near_cliff}
        points = []
        for growth in sorted(growths):
            if (rate := self._modelled(setup, growth)) and not self.is_slow(setup):
                rate, warm = rate * self._correction(setup.contender), self._trials[setup, "warm"]
                fits = self._hits(setup, growth) == 1
                points.append(
                    CurvePoint(
                        contender=contender.name,
                        format=contender.format,
                        reader=contender.reader,
                        baseline=contender.role == "baseline",
                        workers=setup.workers,
                        dataset_bytes=round(dataset.size_bytes * growth),
                        samples_per_s=rate,
                        measured=False,
                        low=min(rate, warm.low) if fits else rate / (1 + FORECAST_ERROR),
                        high=max(rate, warm.high)
                        if fits
                        else max(rate, min(warm.high, rate / (1 - FORECAST_ERROR))),
                    )
                )
        return points
