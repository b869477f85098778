"""What trainers see of a Loader's schedule. They build other DataLoaders from it, and tell it the epoch."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from iobench.training.dataset import Dataset
from iobench.training.draws import Index
from iobench.training.own_schedule import OwnSchedule
from iobench.training.ranks import own_place
from iobench.training.schedule import Batching, Schedule, Start


def batches_of(schedule: Schedule, batching: Batching) -> Iterator[Any]:
    """Yield an epoch's indices. A resumed one comes whole, as a trainer that does this skips by itself."""
    epoch = schedule.begin(batching, Start(draws_base_seed=not schedule.is_numbered, skips_done=False))
    try:
        for task in epoch:
            schedule.hand_out(epoch, task)
            if type(schedule.dataset) is Dataset and all(type(index) is int for index in task.indices):
                yield [
                    Index(index, epoch.entropy, ticket) for index, ticket in zip(task.indices, task.tickets)
                ]
            else:
                yield task.indices
        schedule.finish(epoch)
    finally:
        schedule.close(epoch)


class OwnSampler(DistributedSampler[Any]):
    """Its base class tells Lightning that it needs no sharding."""

    def __init__(self, schedule: OwnSchedule) -> None:
        self.schedule, self.dataset = schedule, schedule.dataset
        self.batch_size, self.drop_last = 1, False

    @property
    def shuffle(self) -> bool:  # type: ignore[override]
        return self.schedule.order.shuffle

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return 1 if self.schedule.sharing.wanted is False else own_place().ranks

    @property
    def rank(self) -> int:  # type: ignore[override]
        return own_place().rank if self.num_replicas > 1 else 0

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def data_source(self) -> Any:
        return self.dataset

    def set_epoch(self, epoch: int) -> None:
        self.schedule.set_epoch(self.schedule.counted_on(epoch))

    def __iter__(self) -> Iterator[int]:
        return map(int, itertools.chain.from_iterable(batches_of(self.schedule, self)))

    def __len__(self) -> int:
        return -(-self.schedule.size() // self.schedule.ranks(self))


class TheirSampler:
    """The user's sampler, for trainers that tell the epoch to a loader's samplers alone."""

    def __init__(self, schedule: Schedule, sampler: Any) -> None:
        vars(self).update(schedule=schedule, sampler=sampler)

    def set_epoch(self, epoch: int) -> None:
        self.schedule.note_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        entries: Iterator[Any] = iter(self.sampler)
        return entries

    def __len__(self) -> int:
        return len(self.sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "sampler"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.sampler, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.sampler)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return TheirSampler, (self.schedule, self.sampler)


class UnusedSampler(SequentialSampler):
    """What torch keeps beside a batch sampler. This one hears the epoch from a trainer."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.dataset)
        self.set_epoch = schedule.note_epoch


class LoaderBatchSampler(BatchSampler):
    """Lightning makes this class again around a sampler of its own, and then it is a plain BatchSampler."""

    def __init__(self, sampler: Any, batch_size: int | None, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last  # type: ignore[assignment]

    @property
    def _schedule(self) -> Schedule | None:
        return self.sampler.schedule if isinstance(self.sampler, OwnSampler | TheirSampler) else None

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[int]]:
        return super().__iter__() if self._schedule is None else batches_of(self._schedule, self)

    def __len__(self) -> int:
        return super().__len__() if self._schedule is None else self._schedule.count(self)
