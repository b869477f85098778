"""Throughput at the dataset's full size, measured or forecast. docs/method.md has the model."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from iobench.core.crops import Crop
from iobench.core.intervals import Estimate
from iobench.results import Cache, Contender, CurvePoint, Measurements, Outlook, Sampler, Trial

_CURVE_POINTS = 14
_PLACES = 200
_WHOLE_ITEM_SHARE = 0.9
# The ends of a forecast's range. Free memory moves; a full cache makes misses dearer than an evicted one
# does; and a sample of which a part is missing costs nearly a whole miss.
_MEMORY_ERROR, _WARM_ERROR, _DEARER_MISS, _CHEAPER_MISS, _PARTIAL_HITS = 1.15, 1.25, 2, 1.25, 2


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


def mixed_rate(warm_per_s: float, cold_per_s: float, hits: float) -> float:
    return 1 / (hits / warm_per_s + (1 - hits) / min(cold_per_s, warm_per_s))


def _rates(trial: Trial) -> dict[int, float]:
    return {repeat.round: repeat.samples / repeat.seconds for repeat in trial.repeats}


@dataclass
class Forecast:
    measured: Measurements
    assumes_cached: bool = False
    """Go by the warm figures alone, for want of cold ones."""

    @functools.cached_property
    def contenders(self) -> dict[str, Contender]:
        return {contender.name: contender for contender in self.measured.contenders if not contender.dropped}

    @functools.cached_property
    def _trials(self) -> dict[tuple[Setup, Cache], Trial]:
        return {
            (Setup(trial.contender, trial.workers), trial.cache): trial
            for trial in self.measured.trials
            if trial.contender in self.contenders and trial.cache_check != "failed"
        }

    def trial(self, setup: Setup, cache: Cache) -> Trial | None:
        return self._trials.get((setup, cache))

    def best_case(self, setup: Setup) -> Trial | None:
        """The trial in which nothing is missing from the cache or, from a URL, the only one."""
        return self.trial(setup, "cold" if self.contenders[setup.contender].is_remote else "warm")

    def _deciding(self, setup: Setup) -> list[Trial]:
        """The one trial that measures the full size, or the warm and the cold one that forecast it."""
        if steady := self.trial(setup, "steady"):
            return [steady]
        warm, cold = self.best_case(setup), self.trial(setup, "cold")
        if warm and self._hits(setup) == 1:
            return [warm]
        return [warm, cold] if warm and cold else []

    @functools.cached_property
    def setups(self) -> list[Setup]:
        """Those with the trials that their size calls for."""
        return list(filter(self._deciding, dict.fromkeys(setup for setup, _ in self._trials)))

    def is_confirmed(self, setup: Setup) -> bool:
        return not any(trial.is_screening for trial in self._deciding(setup))

    def is_slow(self, setup: Setup) -> bool:
        return any(trial.is_slow for trial in self._deciding(setup))

    def cached_share(self, contender: str, growth: float = 1) -> float:
        candidate = self.contenders[contender]
        if candidate.is_remote:
            return 0
        is_source = candidate.role not in ("convert", "copy", "plain")
        if self.assumes_cached or (self.measured.dataset.in_memory and is_source):
            return 1
        return min(1, self.measured.workload.memory_bytes / max(1, candidate.size_bytes * growth))

    def _hits(self, setup: Setup, growth: float = 1) -> float:
        warm, contender = self.best_case(setup), self.contenders[setup.contender]
        if contender.is_remote or (warm and warm.is_slow):  # its one figure holds at any size
            return 1
        share_read = 1.0
        if cold := self.trial(setup, "cold"):
            item_bytes = max(1, contender.size_bytes / self.measured.dataset.items)
            share_read = (cold.disk_bytes_per_sample or cold.wanted_bytes_per_sample) / item_bytes
        cached_share = self.cached_share(setup.contender, growth)
        return hit_share(cached_share, self.measured.workload.sampler, share_read, self._crop_share)

    @functools.cached_property
    def _crop_share(self) -> float:
        """Only the first axis that is cropped counts, as every layout stores that one in separate pages."""
        lengths, shape = Crop.parse(self.measured.workload.crop).lengths, self.measured.dataset.typical_shape
        sides = list(zip(lengths[::-1], shape[::-1]))[::-1]
        return next((length / size for length, size in sides if length and length < size), 1)

    def modelled(self, setup: Setup, growth: float = 1) -> Estimate | None:
        """Forecast the rate at a multiple of the dataset's size."""
        warm, cold, hits = self.best_case(setup), self.trial(setup, "cold"), self._hits(setup, growth)
        if warm is None or (cold is None and hits < 1):
            return None
        warm_per_s, cold_per_s = warm.samples_per_s, (cold or warm).samples_per_s
        fewest_hits = self._hits(setup, growth * _MEMORY_ERROR) ** _PARTIAL_HITS
        most_hits = self._hits(setup, growth / _MEMORY_ERROR)
        return Estimate(
            mixed_rate(warm_per_s, cold_per_s, hits),
            mixed_rate(warm_per_s / _WARM_ERROR, cold_per_s / _DEARER_MISS, fewest_hits),
            mixed_rate(warm_per_s * _WARM_ERROR, cold_per_s * _CHEAPER_MISS, most_hits),
        )

    def estimate(self, setup: Setup) -> Estimate:
        trial, *cold = self._deciding(setup)
        modelled = self.modelled(setup) if cold else None
        return modelled or Estimate(trial.samples_per_s, trial.low, trial.high)

    def rate(self, setup: Setup) -> float:
        return self.estimate(setup).value

    def busy_share(self, setup: Setup) -> float:
        """Return how much of its time a loading process computes at the full size, rather than waits."""
        cpu_s = self._deciding(setup)[-1].cpu_s_per_sample
        return min(1, self.rate(setup) * cpu_s / max(1, setup.workers)) or 1

    def periods_s(self, setup: Setup) -> dict[int, float]:
        """Return each round's time from step to step, at the full size."""
        if setup not in self.setups:
            return {}
        trial, *cold = self._deciding(setup)
        rates = _rates(trial)
        if cold:
            hits, cold_rates = self._hits(setup), _rates(cold[0])
            rates = {n: mixed_rate(rates[n], cold_rates[n], hits) for n in rates.keys() & cold_rates.keys()}
        elif trial.is_slow or (trial.cache == "steady" and len(rates) == 1):  # it stands for every round
            rounds = {repeat.round for other in self.measured.trials for repeat in other.repeats}
            rates = dict.fromkeys(rounds, trial.samples_per_s)
        return {round: self.period_s(setup, rate) for round, rate in rates.items()}

    def period_s(self, setup: Setup, rate: float | None = None) -> float:
        """Workers and threads load during the step. Without them each rank loads and steps in turn."""
        workload, rate = self.measured.workload, rate or self.rate(setup)
        step_s, step_samples = workload.step_time_s or 0, workload.batch_size * workload.gpus
        if setup.workers:
            return max(step_s, step_samples / rate)
        load_s = step_samples / (rate * self._gain_of_ranks(setup))
        return max(step_s, load_s) if self.contenders[setup.contender].reads_ahead else step_s + load_s

    def _gain_of_ranks(self, setup: Setup) -> float:
        """Ranks without workers are still a process each, and gain what as many workers would."""
        peers = (Setup(setup.contender, workers) for workers in range(2, self.measured.workload.gpus + 1))
        return max([1, *(self.rate(peer) / self.rate(setup) for peer in peers if peer in self.setups)])

    def outlook(self, setup: Setup) -> Outlook:
        workload, rate, trials = self.measured.workload, self.estimate(setup), self._deciding(setup)
        period_s, step_s = self.period_s(setup), workload.step_time_s
        step_samples = workload.batch_size * workload.gpus
        return Outlook(
            contender=setup.contender,
            workers=setup.workers,
            samples_per_s=rate.value,
            low=rate.low,
            high=rate.high,
            measured=len(trials) == 1,
            cached_share=self.cached_share(setup.contender),
            epoch_s=workload.epoch_samples / step_samples * period_s,
            limit_step_s=step_samples / rate.value,
            utilisation=step_s and step_s / period_s,
            wait_s=step_s and period_s - step_s,
            is_bound=trials[0].is_bound,
        )

    def curve(self, setup: Setup) -> list[CurvePoint]:
        """Carry a setup from well below the dataset's size, to ten times that and over its own cliff."""
        contender, own_bytes = self.contenders[setup.contender], self.measured.dataset.size_bytes
        memory_bytes = self.measured.workload.memory_bytes
        cliff = memory_bytes / max(1, contender.size_bytes)
        growths = {1, 5.1 * memory_bytes / max(1, own_bytes)}
        growths.update(cliff * factor for factor in (1, 1.1, 1.25, 1.5, 2, 3, 5))
        growths.update(np.geomspace(min(0.1, cliff / 2), 10, _CURVE_POINTS).tolist())
        return [
            CurvePoint.of(
                contender, setup.workers, own_bytes * growth, rate.value, low=rate.low, high=rate.high
            )
            for growth in sorted(growths)
            if not self.is_slow(setup) and (rate := self.modelled(setup, growth))
        ]


def gain_range(forecast: Forecast, gain: float, before: Setup, after: Setup) -> tuple[float, float]:
    """The range of a gain that rests on a forecast. The errors of its two rates are taken as independent."""

    def errors(setup: Setup) -> list[float]:
        _, *ends = forecast.estimate(setup)
        return [math.log(forecast.period_s(setup, rate) / forecast.period_s(setup)) for rate in ends]

    (slower_before, faster_before), (slower_after, faster_after) = errors(before), errors(after)
    return (
        gain / math.exp(math.hypot(slower_after, faster_before)),
        gain * math.exp(math.hypot(faster_after, slower_before)),
    )
