"""`iobench.Loader`: a DataLoader that reads ahead on threads, shards itself, and resumes."""

import dataclasses
import functools
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_convert

from iobench.core.errors import UsageError
from iobench.core.items import Array
from iobench.training import samplers
from iobench.training.batch_samplers import LoaderBatchSampler, OwnSampler, TheirSampler, UnusedSampler
from iobench.training.collation import collate, pad_in_kind
from iobench.training.dataset import Dataset
from iobench.training.devices import Transfer, can_pin
from iobench.training.epochs import Epoch
from iobench.training.feeds import Feed, InTurn, InWorkers, OnThreads, Workers
from iobench.training.fetching import Fetcher, parts_of
from iobench.training.iteration import Iteration, Streamed
from iobench.training.order import Order
from iobench.training.own_schedule import OwnSchedule
from iobench.training.prefetch import SPARE_BATCHES
from iobench.training.runs import InRuns
from iobench.training.sampler_schedule import SamplerSchedule
from iobench.training.schedule import Batching, Schedule, Start
from iobench.training.sharing import Sharing
from iobench.training.state import State

_DRAWN_AHEAD = 16
"""Batches, unless `threads` is given."""
WORKER_OPTIONS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def _lengths_of(dataset: Any) -> Array:
    if isinstance(dataset, Subset):
        return _lengths_of(dataset.dataset)[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate(list(map(_lengths_of, dataset.datasets)))
    if isinstance(dataset, Dataset):
        return dataset._varying_lengths()
    if not hasattr(dataset, "lengths"):
        raise UsageError("bucket=True needs the dataset's attribute `lengths`; or give them as bucket=")
    return np.asarray(dataset.lengths)


def _order_of(dataset: Any, shuffle: bool, bucket: Any, size: int) -> Order:
    if bucket is None:
        return Order(shuffle)
    lengths = _lengths_of(dataset) if bucket is True else np.asarray(bucket)
    if lengths.shape != (size,):
        raise UsageError(f"there are {lengths.size:,} lengths for {size:,} samples")
    return Order(shuffle, lengths)


def _batches_at_once(datasets: list[Dataset], threads: int | None) -> int:
    return threads or max(dataset._batches_at_once for dataset in datasets)


def _check_numbers(**values: tuple[Any, int]) -> None:
    for name, (value, least) in values.items():
        if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= least):
            raise UsageError(f"{name} is a whole number from {least} up, not {value!r}")


@dataclasses.dataclass
class _AsTheyCome:
    """The batching of a sampler that yields whole batches, or of samples that are not batched."""

    batch_size: Any = None
    drop_last: bool = False


class Loader(DataLoader[Any]):
    """Batches as torch's DataLoader gives them. docs/train.md explains each argument."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 32,
        shuffle: bool | None = True,
        seed: int | None = None,
        bucket: bool | Sequence[float] | Array = False,
        device: torch.device | str | int | None = None,
        *,
        batch_length: int | None = None,
        drop_last: bool = False,
        threads: int | None = None,
        shard: bool | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        **options: Any,
    ) -> None:
        is_streamed = isinstance(dataset, IterableDataset)
        if isinstance(dataset, str) or not (is_streamed or hasattr(type(dataset), "__getitem__")):
            raise UsageError(f"a Loader takes a dataset, not {type(dataset).__name__}")
        _check_numbers(
            batch_size=(batch_size, 1), seed=(seed, 0), batch_length=(batch_length, 1), threads=(threads, 1)
        )
        lengths = bucket if np.ndim(bucket) else (bool(bucket or batch_length) or None)
        given = sampler if batch_sampler is None else batch_sampler
        is_rebuilt = any(isinstance(part, OwnSampler) for part in samplers.chain_of(given))
        if lengths is not None and (is_streamed or (given is not None and not is_rebuilt)):
            raise UsageError("bucket and batch_length choose the batches, so they take no sampler or stream")
        if batch_sampler is not None:
            batch_size, drop_last = None, False
        is_batched = bool(batch_size or batch_length or batch_sampler is not None)
        if collate_fn is None and is_batched:
            collate_fn = collate if lengths is None else pad_in_kind
        # Lightning builds a loader again from the attributes that are named like its arguments.
        self.shuffle, self.seed, self.device, self.threads, self.shard = shuffle, seed, device, threads, shard
        self._transfer: tuple[Any, Transfer] | None = None
        self._workers: Workers | None = None
        self._streamed = State(0)
        options |= {"drop_last": drop_last, "collate_fn": collate_fn or default_convert}
        if is_streamed:
            super().__init__(dataset, batch_size, sampler=sampler, batch_sampler=batch_sampler, **options)
            return

        seed, generator = None if seed is None else int(seed), options.get("generator")
        self._schedule: Schedule
        if given is None:
            sharing = Sharing(f"{type(dataset).__name__}/{bool(shuffle)}", shard)
            order_for = functools.partial(_order_of, dataset, bool(shuffle), lengths)
            self._schedule = OwnSchedule(dataset, seed, generator, sharing, order_for, batch_length)
            sampler = heard = OwnSampler(self._schedule)
        else:
            self._schedule = self._schedule_for(dataset, given, generator)
            heard = TheirSampler(self._schedule, given)  # type: ignore[assignment]
        self._batching: Batching = _AsTheyCome()
        if batch_sampler is not None:
            sampler = UnusedSampler(self._schedule)
        elif is_batched:
            batch_sampler = self._batching = LoaderBatchSampler(
                heard, None if batch_length else batch_size, drop_last
            )
        super().__init__(dataset, batch_size and int(batch_size), sampler=sampler, **options)
        self._batch_sampler = batch_sampler
        self._scheduled = self._samplers()

    def _schedule_for(self, dataset: Any, sampler: Any, generator: torch.Generator | None) -> SamplerSchedule:
        wanted = False if self.shard is None and samplers.knows_its_ranks(sampler) else self.shard
        sharing = Sharing(f"{type(dataset).__name__}/{type(sampler).__name__}", wanted)
        return SamplerSchedule(
            dataset, None if self.seed is None else int(self.seed), generator, sharing, sampler
        )

    def _samplers(self) -> tuple[Any, Any]:
        batches = self._batch_sampler
        return batches, batches.sampler if isinstance(batches, LoaderBatchSampler) else None

    def _follow_replaced_sampler(self) -> None:
        """torch reads its batch sampler at each epoch, and some scripts put another in its place."""
        if any(now is not before for now, before in zip(self._samplers(), self._scheduled)):
            self._scheduled, self._batching = self._samplers(), _AsTheyCome()
            self._schedule = self._schedule_for(self.dataset, self._batch_sampler, self.generator)

    @property
    def batch_sampler(self) -> Any:
        """Accelerate shards whatever it prepares, and has no way to be told that it need not."""
        caller = sys._getframe(1).f_globals.get("__name__")
        if caller == "accelerate.data_loader" and sys._getframe(1).f_code.co_name != "skip_first_batches":
            from iobench.training.accelerated import unsharded_batches

            return unsharded_batches(self)
        return self._batch_sampler

    @batch_sampler.setter
    def batch_sampler(self, made_by_torch: Any) -> None:
        self._batch_sampler = made_by_torch

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it would swap the loader for one without threads or a state."""
        if "accelerate" in sys.modules:
            from iobench.training.accelerated import keep_loaders

            keep_loaders()
        return False

    @property
    def _is_streamed(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def __len__(self) -> int:
        if self._is_streamed:
            return super().__len__()
        self._follow_replaced_sampler()
        return self._schedule.count(self._batching)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that comes next. Without this, each iteration is the next one."""
        if not self._is_streamed:
            self._schedule.set_epoch(epoch)
        elif hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that was handed out."""
        return (self._streamed if self._is_streamed else self._schedule.state()).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loaded = State.from_dict(state)
        if not self._is_streamed:
            self._schedule.load(loaded)
        elif loaded.position:
            raise loaded.refusal("an IterableDataset has no order that a loader could repeat")
        else:
            self._streamed = loaded

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # torch keeps memory for each CUDA stream, so one serves all epochs.
        if self._transfer is None or self._transfer[0] != self.device:
            self._transfer = self.device, Transfer(self.device)
        transfer = self._transfer[1]
        if self._is_streamed:
            self._streamed = State(self._streamed.epoch + bool(self._streamed.position))
            return Streamed(super().__iter__(), transfer, self._note_streamed)
        self._follow_replaced_sampler()
        iteration = Iteration(
            self._schedule, functools.partial(self._begin, transfer), transfer, self.__len__
        )
        if self.num_workers and self._schedule.pending is None:  # torch's workers start at once
            iteration.begin()
        return iteration

    def _note_streamed(self, has_ended: bool) -> None:
        epoch, position = self._streamed.epoch, self._streamed.position
        self._streamed = State(epoch + 1) if has_ended else State(epoch, position + 1)

    def _begin(self, transfer: Transfer) -> tuple[Epoch, Feed]:
        schedule, pins = self._schedule, self.pin_memory and can_pin()
        are_running = self.persistent_workers and schedule.entropy is not None
        epoch = schedule.begin(
            self._batching, Start(not are_running, self.num_workers > 0 and not are_running)
        )
        on_threads = not self.num_workers and (self.threads or 0) > 1
        fetcher = Fetcher(
            self.dataset,
            self.collate_fn,
            is_batched=self._batch_sampler is not None,
            seeds_their_code=schedule.is_seed_given or on_threads,
        )
        if self.num_workers:
            return epoch, self._in_workers(epoch, fetcher, transfer, pins=pins)
        send = functools.partial(transfer.send, pins=pins)
        if not (on_threads or (fetcher.reads_alone and epoch.is_settled)):
            return epoch, InTurn(epoch, fetcher, send)
        threads = functools.partial(_batches_at_once, parts_of(self.dataset), self.threads)
        if not on_threads and fetcher.gathered_bytes:
            return epoch, InRuns(epoch, fetcher, send, threads)
        ahead = (self.threads or _DRAWN_AHEAD) + SPARE_BATCHES
        return epoch, OnThreads(epoch, fetcher, send, threads, ahead, runs_their_code=on_threads)

    def _in_workers(self, epoch: Epoch, fetcher: Fetcher, transfer: Transfer, *, pins: bool) -> Feed:
        if self._workers is None or not self.persistent_workers:
            options = {name: getattr(self, name) for name in WORKER_OPTIONS if hasattr(self, name)}
            self._workers = Workers(fetcher, pin_memory=pins or transfer.is_to_cuda, **options)
        if not getattr(self, "in_order", True):
            epoch.start = dataclasses.replace(epoch.start, order="as the workers finished them")
        return InWorkers(epoch, fetcher, functools.partial(transfer.send, pins=False), self._workers)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None, "_transfer": None}
