"""Which samples make up each batch of an epoch, on each rank, and how far the epoch has come."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from iobench.core.errors import UsageError
from iobench.core.items import Array
from iobench.training.draws import Index, mix

_STATE_VERSION = 1
# Lengths within these ratios count as alike, so that batches differ from epoch to epoch.
_JITTER, _CLASS_RATIO = 0.1, 1.05


def _is_sharded(sampler: Any) -> bool:
    return any(hasattr(part, "num_replicas") for part in (sampler, getattr(sampler, "sampler", None)))


@dataclass(eq=False)
class Order(DistributedSampler[Any]):
    """An epoch is a row of steps, and the ranks deal each step's samples among them.

    Its base class tells Lightning that it is sharded already.
    """

    size: int
    batch_size: int | None
    """`None` where `given` yields whole batches, or `batch_length` decides."""
    shuffle: bool
    seed: int
    drop_last: bool
    lengths: Array | None = None
    batch_length: int | None = None
    given: Any = None
    """The user's sampler or batch sampler."""

    def __post_init__(self) -> None:
        self.epoch, self.position, self._is_begun = 0, 0, False
        self._counts: dict[int, int] = {}

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """Looked up late, as trainers start their process group after the loader is made."""
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return torch.distributed.get_world_size() if is_distributed and not _is_sharded(self.given) else 1

    @property
    def rank(self) -> int:  # type: ignore[override]
        return torch.distributed.get_rank() if self.num_replicas > 1 else 0

    @property
    def entropy(self) -> int:
        return int(mix(mix(0, self.seed), self.epoch))

    def set_epoch(self, epoch: int) -> None:
        """Trainers call this after a state is loaded, which must not lose the place in that epoch."""
        if epoch != self.epoch or self._is_begun:
            self.epoch, self.position, self._is_begun = int(epoch), 0, False

    def begin(self, rank: int, ranks: int) -> Iterator[Any]:
        """Return the batches that remain. An epoch that was left early is over."""
        self.set_epoch(self.epoch + self._is_begun)
        self._is_begun = True
        return self._batches(rank, ranks, self.position)

    def state(self) -> dict[str, int]:
        ranks = self.num_replicas
        place = {"version": _STATE_VERSION, "seed": self.seed, "epoch": self.epoch, "position": self.position}
        return place | {"samples": self.size, "batches": self.count(ranks), "ranks": ranks}

    def restore(self, state: Mapping[str, int]) -> None:
        now = self.state()
        if now.keys() - state.keys() or state["version"] > _STATE_VERSION:
            raise UsageError("this is not a state_dict() of an iobench.Loader, or it is of a later iobench")
        # Before its process group has started, a loader cannot tell how many batches it will have.
        names = ("samples", "ranks", "batches") if now["ranks"] > 1 or state["ranks"] == 1 else ("samples",)
        for name in names if 0 < state["position"] < state["batches"] else ():
            if state[name] != now[name]:
                raise UsageError(
                    f"the state was saved in mid-epoch with {state[name]:,} {name}, and this loader has "
                    f"{now[name]:,}; go on with set_epoch({state['epoch'] + 1}) instead"
                )
        self.seed, self.epoch, self._is_begun = int(state["seed"]), int(state["epoch"]), False
        self.position = self.size if state["position"] == state["batches"] else int(state["position"])

    def count(self, ranks: int) -> int:
        if not self.batch_length:
            size, step = self.size if self.given is None else len(self.given), (self.batch_size or 1) * ranks
            return size // step if self.drop_last else -(-size // step)
        if ranks not in self._counts:
            self._counts[ranks] = len(self._by_total_length(np.arange(self.size), ranks))
        return self._counts[ranks]

    def _batches(self, rank: int, ranks: int, first: int) -> Iterator[Any]:
        """A last step that does not go round is filled up with repeats."""
        for step in itertools.islice(self._steps(ranks), first, self.count(ranks)):
            mine = np.resize(step, len(step) + -len(step) % ranks)[rank::ranks].tolist()
            yield mine if self.batch_size or self.batch_length else mine[0]

    def _steps(self, ranks: int) -> Iterator[Array]:
        rng, step = np.random.default_rng(self.entropy), (self.batch_size or 1) * ranks
        if self.given is not None:
            for part in (self.given, getattr(self.given, "sampler", None)):
                getattr(part, "set_epoch", int)(self.epoch)
            given = itertools.chain(self.given)  # Lightning's starts again at each `iter`
            return (np.fromiter(itertools.islice(given, step), object) for _ in itertools.count())
        order = rng.permutation(self.size) if self.shuffle else np.arange(self.size)
        if self.lengths is None:
            return (order[start : start + step] for start in range(0, self.size, step))
        if self.batch_length:
            steps, rest = self._by_total_length(order, ranks), []
        else:  # the rest is split off first, or drop_last would always drop the shortest
            order, *rest = np.split(order, [self.size - self.size % step])
            jittered = self.lengths[order] * (1 + _JITTER * self.shuffle * rng.random(len(order)))
            steps = list(order[np.argsort(-jittered, kind="stable")].reshape(-1, step))
        if self.shuffle:
            rng.shuffle(steps)
        return iter(steps + rest)

    def _by_total_length(self, order: Array, ranks: int) -> list[Array]:
        """Items trade places only within fixed classes of length, so each epoch has as many batches."""
        assert self.lengths is not None and self.batch_length
        lengths = np.maximum(self.lengths[order], 1)
        classes = (np.log(lengths) / np.log(_CLASS_RATIO)).astype(np.int64)
        longest = np.ones(classes.max(initial=0) + 1)
        np.maximum.at(longest, classes, lengths)
        places, steps, start = np.argsort(-classes, kind="stable"), [], 0
        while start < len(order):
            step = ranks * max(1, int(self.batch_length // longest[classes[places[start]]]))
            steps.append(order[places[start : start + step]])
            start += step
        return steps

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._batches(self.rank, self.num_replicas, 0))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Batches:
    """A Loader's batch sampler, for trainers that build another DataLoader from its parts."""

    def __init__(self, sampler: Order, *, of_all_ranks: bool = False, **as_in_the_order: Any) -> None:
        self.sampler, self._of_all_ranks = sampler, of_all_ranks
        self.batch_size, self.drop_last = sampler.batch_size, sampler.drop_last

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def _place(self) -> tuple[int, int]:
        return (0, 1) if self._of_all_ranks else (self.sampler.rank, self.sampler.num_replicas)

    def __len__(self) -> int:
        return self.sampler.count(self._place()[1])

    def __iter__(self) -> Iterator[Sequence[Any]]:
        batches, entropy = self.sampler.begin(*self._place()), self.sampler.entropy
        for batch in batches:
            yield [Index(index, entropy) if type(index) is int else index for index in batch]
