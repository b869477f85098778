"""`iobench.Loader`: a DataLoader that reads ahead on threads, shards itself, and resumes."""

import contextlib
import itertools
import numbers
import sys
import tarfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from iobench.core.errors import UsageError
from iobench.core.items import Array
from iobench.training.collation import collate, pad_collate
from iobench.training.dataset import Dataset
from iobench.training.devices import Transfer
from iobench.training.draws import Drawing, each_sample
from iobench.training.order import Batches, Order
from iobench.training.prefetch import Width, ahead

REMOTE_THREADS = 4
_WORKER_OPTIONS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


def _parts(dataset: Any) -> list[Any]:
    if isinstance(dataset, ConcatDataset):
        return [part for inner in dataset.datasets for part in _parts(inner)]
    return _parts(dataset.dataset) if isinstance(dataset, Subset) else [dataset]


def _shares_a_file(dataset: Any) -> bool:
    """Threads that seek in one open file would read each other's bytes."""
    held = [value for part in _parts(dataset) for value in getattr(part, "__dict__", {}).values()]
    groups = [
        value.values() if type(value) is dict else value for value in held if type(value) in (dict, list)
    ]
    held += [value for group in groups for value in itertools.islice(group, 4)]
    return any(hasattr(type(value), "seek") or isinstance(value, tarfile.TarFile) for value in held)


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


class WholeBatches:
    """A dataset whose index is an epoch's entropy and a batch's indices."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any]) -> None:
        self._dataset, self._collate = dataset, collate_fn

    def __getitem__(self, task: tuple[int, Sequence[Any]]) -> Any:
        (entropy, indices), dataset = task, self._dataset
        if not getattr(type(dataset), "__getitems__", None):  # not one that a wrapper merely forwards to
            return self._collate(each_sample(dataset.__getitem__, indices, indices, entropy))
        with Drawing(entropy):
            if self._collate is collate and type(dataset).__getitems__ is Dataset.__getitems__:
                return dataset._batch(indices)
            return self._collate(dataset.__getitems__(indices))

    def __getattr__(self, name: str) -> Any:
        """A `worker_init_fn` takes this for its dataset."""
        return getattr(object.__getattribute__(self, "_dataset"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_dataset", "_collate"):
            vars(self)[name] = value
        else:
            setattr(self._dataset, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return WholeBatches, (self._dataset, self._collate)


class _Tasks:
    remaining: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.remaining


def _pad_in_kind(samples: Sequence[Any]) -> Any:
    """`for x, y in loader` goes on working with buckets."""
    batch = pad_collate(samples)
    return batch["data"] if type(samples[0]) is tuple else batch


def _as_it_is(batch: Any) -> Any:
    return batch


class Loader(DataLoader[Any]):
    """Batches of any map-style dataset. docs/loader.md explains each argument.

    With an `iobench.Dataset`, order and crops depend on the seed, the epoch and the sample alone.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 32,
        shuffle: bool | None = True,
        seed: int = 0,
        bucket: bool | Sequence[float] | Array = False,
        device: torch.device | str | int | None = None,
        *,
        batch_length: int | None = None,
        drop_last: bool = False,
        threads: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset | str) or not hasattr(dataset, "__getitem__"):
            raise UsageError(f"a Loader takes a map-style dataset, not {type(dataset).__name__}")
        limits = [("batch_size", batch_size, 1), ("seed", seed, 0)]
        limits += [
            (n, v, 1) for n, v in (("batch_length", batch_length), ("threads", threads)) if v is not None
        ]
        for name, value, least in limits:
            if not (isinstance(value, numbers.Integral) and value >= least):
                raise UsageError(f"{name} is a whole number from {least} up, not {value!r}")
        if options.get("generator") is not None and shuffle and sampler is None and batch_sampler is None:
            warnings.warn("a Loader's order follows seed=; a generator only seeds workers", stacklevel=2)
        given = sampler if batch_sampler is None else batch_sampler
        lengths = None
        if given is not None and not isinstance(given, Sized):
            raise UsageError("a Loader's sampler needs a length, to give each rank as many batches")
        size = len(dataset) if given is None else len(given)
        if batch_length or (bucket is not False and bucket is not None):
            if given is not None:
                raise UsageError("bucket and batch_length choose the batches, so they take no sampler")
            lengths = _lengths_of(dataset) if np.ndim(bucket) == 0 else np.asarray(bucket)
            if lengths.shape != (size,):
                raise UsageError(f"there are {lengths.size:,} lengths for {size:,} samples")
        count = None if batch_length or batch_sampler is not None else int(batch_size)
        order = Order(size, count, bool(shuffle), int(seed), drop_last, lengths, batch_length, given)
        # Lightning builds a loader again from the attributes that are named like its arguments.
        self.shuffle, self.seed, self.device, self.threads = shuffle, seed, device, threads
        self._order, self._batches, self._workers = order, Batches(order), None
        is_remote = any(isinstance(part, Dataset) and part._is_remote for part in _parts(dataset))
        self._first_threads = threads or (REMOTE_THREADS if is_remote else 1)
        self._width: Width | None = None
        collate_fn = collate_fn or (collate if lengths is None else _pad_in_kind)
        super().__init__(
            dataset, batch_size, sampler=order, drop_last=drop_last, collate_fn=collate_fn, **options
        )

    @property
    def batch_sampler(self) -> Any:
        """Accelerate shards whatever it prepares, and has no way to be told that it need not."""
        caller = sys._getframe(1)
        if caller.f_code.co_name == "prepare_data_loader" and "accelerate" in caller.f_globals["__name__"]:
            return Batches(self._order, of_all_ranks=True)
        # Lightning's predict looks for the wrapper that it has passed.
        given = self._order.given
        return given if isinstance(getattr(given, "sampler", None), Order) else self._batches

    @batch_sampler.setter
    def batch_sampler(self, made_by_torch: Any) -> None:
        pass

    def __len__(self) -> int:
        return len(self._batches)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that comes next. Without this, each iteration is the next one."""
        self._order.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Return the place after the last batch that was handed out. It is the same on every rank."""
        return self._order.state()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._order.restore(state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        order = self._order
        batches = order.begin(order.rank, order.num_replicas)
        epoch, tasks = order.epoch, zip(itertools.repeat(order.entropy), batches)
        transfer = Transfer(None if self.device is None else torch.device(self.device), self.pin_memory)
        with contextlib.closing(self._loaded(tasks, transfer)) as loaded:
            for sent in loaded:
                order.position += order.epoch == epoch
                yield transfer.receive(sent)
        if order.epoch == epoch:
            order.set_epoch(epoch + 1)

    def _loaded(self, tasks: Iterator[Any], transfer: Transfer) -> Any:
        served = WholeBatches(self.dataset, self.collate_fn)
        if not self.num_workers:
            dataset, is_fixed = self.dataset, bool(self.threads)
            self._width = self._width or Width(
                self._first_threads, lambda: not is_fixed and not _shares_a_file(dataset)
            )
            yield from ahead(lambda task: transfer.send(served[task]), tasks, self._width)
            return
        if self._workers is None or not self.persistent_workers:
            options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
            self._workers = DataLoader(served, None, sampler=_Tasks(), collate_fn=_as_it_is, **options)  # type: ignore[arg-type, assignment]
        workers: Any = self._workers
        workers.sampler.remaining = tasks
        batches = iter(workers)
        try:
            if self.device is None and not self.pin_memory:
                yield from map(transfer.send, batches)
            else:
                yield from ahead(transfer.send, batches, Width(1, bool))
        finally:
            if not self.persistent_workers:  # a traceback would keep them alive
                batches._shutdown_workers()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None, "_width": None}
