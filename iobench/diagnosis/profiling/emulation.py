"""A trial of the user's loader with other settings, feeding a step that takes what theirs takes."""

import functools
import itertools
import math
import operator
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from iobench.diagnosis.profiling.loaders import rebuilt, reseed
from iobench.diagnosis.trials.passes import spend
from iobench.results.profile import LoaderSetup

_MATRIX_SIDE = 256
_SEVERAL_THREADS = 1.25
_WIDENING_PASSES = 2
_kept: list[Any] = []


@dataclass(frozen=True)
class Load:
    """So much computing, and so much time off the CPU."""

    cpu_s: float = 0
    idle_s: float = 0

    @property
    def seconds(self) -> float:
        return self.cpu_s + self.idle_s


@dataclass(frozen=True)
class Training:
    step_s: float
    step_cpu_s: float
    epoch_batches: float | None
    ranks: int
    one_off_s: float = 0
    """What each new worker pays in the user's script, and does not in a snapshot that has been warmed up."""

    def step(self) -> Callable[[], None]:
        """The step competes for the cores as the real one does: on one thread, or on all of torch's."""
        if self.step_cpu_s <= _SEVERAL_THREADS * self.step_s:
            cpu_s = min(self.step_cpu_s, self.step_s)
            return functools.partial(spend, cpu_s, self.step_s - cpu_s)
        matrix, product = torch.ones(2, _MATRIX_SIDE, _MATRIX_SIDE)

        def multiply(count: int) -> float:
            started_s = time.perf_counter()
            for _ in range(count):
                torch.mm(matrix, matrix, out=product)
            return (time.perf_counter() - started_s) / count

        each_s = sorted(multiply(20) for _ in range(9))[4]
        return functools.partial(multiply, max(1, round(self.step_s / each_s)))  # type: ignore[return-value]


@dataclass(frozen=True)
class StandIn(torch.utils.data.IterableDataset[Any]):
    """Batches that cost what the user's would with another reader."""

    load: Load
    batch_bytes: int

    def __iter__(self) -> Any:
        while True:
            spend(self.load.cpu_s, self.load.idle_s)
            yield torch.zeros(self.batch_bytes, dtype=torch.uint8)


@dataclass(frozen=True)
class _Numbered(torch.utils.data.Dataset[Any]):
    stand_in: StandIn

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> Any:
        return next(iter(self.stand_in))


def _keep_to_a_ranks_share(ranks: int) -> None:
    """The other ranks stand still now, but would use their cores."""
    if ranks > 1 and hasattr(os, "sched_setaffinity"):
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cpus[: max(1, len(cpus) // ranks)])


def _time(
    loader: DataLoader[Any], step: Callable[[], object], seconds: float, epoch_batches: float
) -> tuple[float, float, bool]:
    """Return the time from batch to batch, the wait for an epoch's first, and whether that is included.

    Short epochs are timed whole. Otherwise whole turns of the workers are, as those deliver in bursts.
    """
    lanes, count, began = max(1, loader.num_workers), 0, None
    for epoch in itertools.count():
        asked_s, iterator, number = time.perf_counter(), iter(loader), -1
        _kept[:] = [iterator]  # shutting its workers down would wait for their batches
        for number, _ in enumerate(iterator):
            now_s = time.perf_counter()
            if not number:
                start_s, began = now_s - asked_s, began or now_s
                if epoch == 1 and loader.persistent_workers:  # some were still starting in the first
                    began, count = now_s, 0
                elif epoch and now_s - began > 0.7 * seconds:
                    return (now_s - began) / count, start_s, True
            if number == loader.num_workers:
                steady_s = now_s
            elif (
                not epoch
                and number > loader.num_workers
                and not number % lanes
                and now_s - steady_s > seconds
            ):
                period_s = (now_s - steady_s) / (number - loader.num_workers)
                if period_s * epoch_batches > 2 * seconds or now_s - steady_s > 3 * seconds:
                    return period_s, start_s, False
            count += 1
            step()
        if number < 0:  # an iterable that can be read only once
            break
    if count < 2 or began is None:
        raise ValueError("the loader gives too few batches")
    return (now_s - began) / (count - 1), start_s, False


def time_setup(
    loader: DataLoader[Any],
    setup: LoaderSetup,
    training: Training,
    seed: int,
    seconds: float,
    stand_in: StandIn | None = None,
) -> tuple[float, float]:
    """Return the mean time from one step to the next with each epoch's start, and that start."""
    _keep_to_a_ranks_share(training.ranks)
    reseed(loader, seed)
    if stand_in and setup.reads_ahead:
        loader = DataLoader(_Numbered(stand_in), collate_fn=operator.itemgetter(0))
    elif stand_in:
        loader = DataLoader(stand_in, batch_size=None)
    lanes, batches = max(1, setup.workers), training.epoch_batches or math.inf
    # A turn of long steps would take the whole budget. Those leave cores to spare, so they are added instead.
    is_emulated = lanes * training.step_s <= seconds
    step = training.step() if is_emulated else lambda: None
    tried = rebuilt(loader, setup)
    for _ in range(_WIDENING_PASSES * setup.reads_ahead):  # it finds its number of threads as it goes
        _time(tried, step, seconds, math.inf)
    period_s, start_s, has_starts = _time(tried, step, seconds, batches)
    if setup.reads_ahead and not setup.workers:
        return (period_s if is_emulated else max(period_s, training.step_s)), start_s
    if not setup.workers:
        return period_s + (0 if is_emulated else training.step_s), start_s
    if setup.persistent:
        start_s = min(start_s, lanes * period_s)
    period_s += 0 if has_starts else start_s / batches
    period_s = period_s if is_emulated else max(period_s, training.step_s + start_s / batches)
    one_off_s = 0 if setup.persistent else training.one_off_s
    return period_s + one_off_s / batches, start_s + one_off_s
