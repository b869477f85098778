"""The experiments that look inside the user's loader. Each runs in one process, a child of the snapshot."""

import itertools
import math
import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from iobench.core.items import Shape
from iobench.diagnosis.profiling import lines
from iobench.diagnosis.profiling.loaders import batch_size_of, rebuilt, reseed, served_by
from iobench.diagnosis.profiling.places import Site, package_of
from iobench.diagnosis.profiling.sampling import Sampler, Stack
from iobench.diagnosis.profiling.tracing import FileTracer
from iobench.results.profile import Cost, LoaderSetup, Pipeline
from iobench.storage.eviction import evict, resident_share
from iobench.system.limits import bytes_read, disk_bytes_read
from iobench.system.processes import open_files, own_file_positions
from iobench.training.batches import arrays_in, size_bytes

_PROBED_FILES = 8


class _WorkerInfo:
    """Stands in for torch's, and notes whether the dataset asks which worker it is in."""

    def __init__(self, dataset: Any, workers: int) -> None:
        self.dataset, self.seed, self._workers, self.was_asked = dataset, 0, workers, False

    def __getattr__(self, name: str) -> Any:
        self.was_asked |= name in ("id", "num_workers")
        return {"id": 0, "num_workers": self._workers}.get(name)


class _Alone:
    """The loader without workers. Where the user has some, this process behaves as the first of them."""

    def __init__(self, loader: DataLoader[Any], seed: int, workers: int) -> None:
        reseed(loader, seed)
        self._own_collate, self._is_batched = loader.collate_fn, loader.batch_sampler is not None
        self._samples_in_one = batch_size_of(loader) or 1
        self.samples, self.shapes = 0, set[Shape]()
        self.worker = _WorkerInfo(loader.dataset, workers)
        if workers:
            torch.set_num_threads(1)
            torch.utils.data._utils.worker._worker_info = self.worker  # type: ignore[assignment]
            if loader.worker_init_fn:
                loader.worker_init_fn(0)
        self._batches = self._epochs(rebuilt(loader, LoaderSetup(workers=0), collate_fn=self.collate))
        self.epoch = 0

    def _epochs(self, loader: DataLoader[Any]) -> Iterator[Any]:
        for self.epoch in itertools.count():
            is_empty = True
            for batch in loader:
                is_empty = False
                yield batch
            if is_empty:
                return

    def next_batch(self) -> Any:
        return next(self._batches, None)

    def collate(self, samples: Any) -> Any:
        self._note(samples if self._is_batched else [samples] * self._samples_in_one)
        return self._own_collate(samples)

    def _note(self, samples: Any) -> None:
        self.samples += len(samples) if hasattr(samples, "__len__") else 1
        if len(self.shapes) < 2 and isinstance(samples, list):
            largest = max(arrays_in(samples[-1]), key=lambda array: math.prod(array.shape), default=None)
            self.shapes.add(tuple(getattr(largest, "shape", ())))

    def start(self) -> None:
        """The first batch pays for imports, compilation and first allocations."""
        if self.next_batch() is None:
            raise ValueError("the loader gives no batch")
        self.samples = 0

    def batches(self, seconds: float, most: float = math.inf) -> Iterator[Any]:
        deadline_s, count = time.perf_counter() + seconds, 0
        while count < most and (not count or time.perf_counter() < deadline_s):
            if (batch := self.next_batch()) is None:
                if not count:
                    raise ValueError("the loader gives only one batch")
                return
            count += 1
            yield batch


def _hand_over_s(batch: Any) -> float:
    started_s = time.perf_counter()
    pickle.loads(ForkingPickler.dumps(batch))
    return time.perf_counter() - started_s


def _is_collating(stack: Stack) -> bool:
    return any(place.code is _Alone.collate.__code__ for place in stack.places)


def _innermost(dataset: Any) -> Any:
    return _innermost(dataset.dataset) if isinstance(dataset, Subset) else dataset


def sample_lines(loader: DataLoader[Any], site: Site, seconds: float) -> tuple[list[Cost], Pipeline]:
    positions, alone = own_file_positions(), _Alone(loader, 1, loader.num_workers)
    started_s = time.perf_counter()
    alone.start()
    first_s = time.perf_counter() - started_s
    cpu_s, thread_cpu_s, started_s = time.process_time(), time.thread_time(), time.perf_counter()
    count, hand_overs_s, batch_bytes = 0, [], 0
    with Sampler(_Alone.next_batch.__code__) as sampler:
        for count, batch in enumerate(alone.batches(seconds), 1):
            if count <= 16:
                batch_bytes += size_bytes(batch)
                hand_overs_s += [_hand_over_s(batch)] if loader.num_workers else []
    loading_s = time.perf_counter() - started_s - sum(hand_overs_s)
    helpers_cpu_s = time.process_time() - cpu_s - (time.thread_time() - thread_cpu_s) - sampler.own_cpu_s
    scale = loading_s / max(1e-9, sum(spent.seconds for spent in sampler.times.values())) / count
    recurring = {stack: spent for stack, spent in sampler.times.items() if not lines.is_one_off(stack)}
    costs = lines.costs(
        recurring, _is_collating, package_of(type(_innermost(served_by(loader))).__module__), site, scale
    )
    if hand_overs_s:
        median_s = sorted(hand_overs_s)[(len(hand_overs_s) - 1) // 2]
        costs.append(Cost.of(site.file, site.line, "hand-over from workers", {"hand-over": median_s}))
    files = open_files()
    moved = [
        files[n] for n, place in positions.items() if n in files and os.lseek(n, 0, os.SEEK_CUR) != place
    ]
    (shape,) = alone.shapes if len(alone.shapes) == 1 else (None,)
    return costs, Pipeline(
        batch_samples=alone.samples / count,
        batch_bytes=batch_bytes // min(count, 16),
        sample_shape=list(shape) if shape else None,
        one_off_s=max(0, first_s - loading_s / count),
        helper_threads=max(0, helpers_cpu_s / loading_s),
        shared_file=next(iter(moved), None),
        resamples_to=min(sampler.resamples_to) if len(sampler.resamples_to) == 1 else None,
    )


def asks_which_worker(loader: DataLoader[Any]) -> bool:
    """An iterable dataset that never asks gives its whole stream once in each worker."""
    if not isinstance(loader.dataset, IterableDataset):
        return True
    alone = _Alone(loader, 1, max(2, loader.num_workers))
    alone.next_batch()
    return alone.worker.was_asked


@dataclass(frozen=True)
class Traced:
    opened: dict[str, int]
    held: list[str]
    batches: int
    samples: int
    read_bytes: int
    """Through system calls. What is mapped into memory is not counted."""
    delivered_bytes: int


def trace_files(loader: DataLoader[Any], seconds: float) -> Traced:
    alone = _Alone(loader, 0, loader.num_workers)
    alone.start()
    count, delivered_bytes, before = 0, 0, bytes_read() or 0
    with FileTracer(_innermost(loader.dataset)) as tracer:
        for batch in alone.batches(seconds):
            count, delivered_bytes = count + 1, delivered_bytes + size_bytes(batch)
            tracer.next_sample()
            if alone.epoch:  # from here on a cold pass would meet its own files again
                break
    return Traced(
        tracer.opened, tracer.held, count, alone.samples, (bytes_read() or 0) - before, delivered_bytes
    )


@dataclass(frozen=True)
class Replayed:
    batch_s: float
    disk_bytes: float | None
    """For one batch."""
    resident_share: float | None


def replay_traced(loader: DataLoader[Any], batches: int, seconds: float, evicted: list[str]) -> Replayed:
    """Load the samples that were traced again, after evicting these files."""
    alone = _Alone(loader, 0, loader.num_workers)
    alone.start()
    evict(evicted)
    resident = resident_share(evicted[:: -(-len(evicted) // _PROBED_FILES)]) if evicted else None
    before, started_s = disk_bytes_read(), time.perf_counter()
    count = sum(1 for _ in alone.batches(seconds, batches))
    batch_s, after = (time.perf_counter() - started_s) / count, disk_bytes_read()
    return Replayed(batch_s, None if after is None else (after - (before or 0)) / count, resident)
