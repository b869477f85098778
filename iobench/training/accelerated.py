"""A Loader through Accelerate's `prepare`. Accelerate shards the batches, and a Loader still loads them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate import accelerator, data_loader, utils
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from iobench.training import samplers
from iobench.training.batch_samplers import LoaderBatchSampler, OwnSampler, batches_of
from iobench.training.loader import WORKER_OPTIONS, Loader
from iobench.training.own_schedule import OwnSchedule
from iobench.training.sampler_schedule import SamplerSchedule
from iobench.training.sharing import Sharing


def unsharded_batches(loader: Loader) -> Any:
    """Return the batch sampler of all ranks together. Accelerate asks for it several times."""
    if "_unsharded" not in vars(loader):
        vars(loader)["_unsharded"] = _unsharded(loader)
    return vars(loader)["_unsharded"]


def _unsharded(loader: Loader) -> Any:
    batches = loader._batch_sampler
    if not isinstance(batches, LoaderBatchSampler):
        return batches
    schedule = loader._schedule
    if isinstance(schedule, SamplerSchedule):
        return BatchSampler(schedule.sampler, loader.batch_size or 1, batches.drop_last)
    assert isinstance(schedule, OwnSchedule)
    if schedule.is_seed_given or schedule.order.lengths is not None:
        seed, alone = schedule.agreed_seed(batches), Sharing("", wanted=False)
        whole = OwnSchedule(loader.dataset, seed, None, alone, schedule.order_for, schedule.batch_length)
        return LoaderBatchSampler(OwnSampler(whole), batches.batch_size, batches.drop_last)
    dataset: Any = loader.dataset
    order = (
        RandomSampler(dataset, generator=loader.generator) if loader.shuffle else SequentialSampler(dataset)
    )
    return BatchSampler(order, batches.batch_size, batches.drop_last)


class _Replayed:
    """Accelerate's batch sampler, for its `skip_first_batches`: a resumed epoch comes in the saved order."""

    def __init__(self, prepared: "Prepared") -> None:
        vars(self).update(_prepared=prepared, _batches=prepared.base_dataloader.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        loader = self._prepared.base_dataloader
        self._prepared.iteration += loader._schedule.pending is not None
        return batches_of(loader._schedule, loader._batching)

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._batches, name, value)


class Prepared(data_loader.DataLoaderShard):  # type: ignore[misc]
    """Its base class loads one batch ahead to find the last one, which a state would then count as done."""

    iteration: int

    def __iter__(self) -> Iterator[Any]:
        if self.rng_types is not None:
            utils.synchronize_rng_states(self.rng_types, self.synchronized_generator)
        self.set_epoch(self.iteration)
        return _PreparedIterator(self)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if self.base_dataloader._schedule.next_epoch != epoch:
            self.base_dataloader._schedule.note_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.base_dataloader.state_dict()  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.base_dataloader.load_state_dict(state_dict)
        self.iteration = state_dict["epoch"]
        for part in samplers.chain_of(self.base_dataloader.batch_sampler):
            if isinstance(part, OwnSampler):
                part.schedule._seed = state_dict["seed"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepared_from, ({**vars(self), "batch_sampler": None},)


class _PreparedIterator(Iterator[Any]):
    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self._is_begun = prepared, False
        self._batches = iter(prepared.base_dataloader)

    def __next__(self) -> Any:
        prepared = self._prepared
        if not self._is_begun and self._batches.has_more():
            prepared.begin()
            self._is_begun = True
        try:
            batch = next(self._batches)
        except StopIteration:
            prepared.iteration = prepared.base_dataloader._schedule.next_epoch
            self._end()
            raise
        prepared.end_of_dataloader = not self._batches.has_more()
        epoch, schedule = self._batches.begin()[0], prepared.base_dataloader._schedule
        # Accelerate counts only whole epochs, and a seeded order would repeat after each `break`.
        if prepared.end_of_dataloader or (epoch.handed == 2 and schedule.is_numbered):
            prepared.iteration = schedule.next_epoch
        if prepared.end_of_dataloader or not torch.is_grad_enabled():
            epoch.is_finished = True  # `save_state` is not to resume a validation, or an epoch's empty rest
        if prepared.device is None:
            return batch
        return utils.send_to_device(batch, prepared.device, non_blocking=prepared._non_blocking)

    def _end(self) -> None:
        if self._is_begun:
            self._is_begun = False
            self._prepared.end()

    __del__ = _end


def _prepared_from(attributes: dict[str, Any]) -> Prepared:
    prepared = object.__new__(Prepared)
    prepared.__dict__.update(attributes, use_stateful_dataloader=True)  # so that `save_state` takes its state
    prepared.batch_sampler = _Replayed(prepared)
    return prepared


def _prepare(prepare: Callable[..., Any], loader: Any, *arguments: Any, **options: Any) -> Any:
    if not isinstance(loader, Loader):
        return prepare(loader, *arguments, **options)
    shard = prepare(loader, *arguments, **options | {"use_stateful_dataloader": False})
    unsharded = vars(loader).pop("_unsharded", None)
    if type(shard) is not data_loader.DataLoaderShard or loader._is_streamed or shard.batch_sampler is None:
        return shard
    is_own = isinstance(unsharded, LoaderBatchSampler)
    base = Loader(
        loader.dataset,
        seed=unsharded.sampler.schedule.seed if is_own else loader.seed,
        device=loader.device,
        threads=loader.threads,
        shard=False,
        collate_fn=loader.collate_fn,
        batch_sampler=shard.batch_sampler,
        generator=loader.generator,
        pin_memory=loader.pin_memory,
        **{name: getattr(loader, name) for name in WORKER_OPTIONS if hasattr(loader, name)},
    )
    base._schedule.is_seed_given = loader._schedule.is_seed_given
    prepared = _prepared_from({**vars(shard), "base_dataloader": base})
    if loader._schedule.pending or loader._schedule.next_epoch:
        prepared.load_state_dict(loader.state_dict())
    return prepared


@functools.cache
def keep_loaders() -> None:
    accelerator.prepare_data_loader = functools.partial(_prepare, accelerator.prepare_data_loader)
