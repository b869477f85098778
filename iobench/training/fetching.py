"""Making a batch from its indices: the part that is iobench's alone, and the part with the user's code."""

import functools
import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate, get_worker_info

from iobench.training.collation import collate, pad_collate, pad_in_kind
from iobench.training.dataset import Dataset
from iobench.training.draws import Drawing, Index, Seeds, each_sample, given_seeds, member_tickets, mix
from iobench.training.fields import SINGLE_FIELD
from iobench.training.prefetch import Reserve
from iobench.training.stacking import Piece

_OUR_COLLATES = (collate, default_collate, pad_collate, pad_in_kind)
_READING_METHODS = ("__getitem__", "__getitems__", "__len__")


def parts_of(dataset: Any) -> list[Any]:
    if type(dataset) is ConcatDataset:
        return [part for inner in dataset.datasets for part in parts_of(inner)]
    return parts_of(dataset.dataset) if type(dataset) is Subset else [dataset]


def _is_ours(dataset: Any) -> bool:
    kind = type(dataset)  # a proxy may claim any `__class__`
    return issubclass(kind, Dataset) and all(
        getattr(kind, name) is getattr(Dataset, name) for name in _READING_METHODS
    )


class _Part(NamedTuple):
    """The samples of a batch that one Dataset serves."""

    dataset: Dataset
    indices: Sequence[Any]
    places: Sequence[int]


def _located(dataset: Any, indices: Sequence[Any], places: Sequence[int]) -> Iterator[_Part]:
    if type(dataset) is Subset:
        yield from _located(dataset.dataset, [dataset.indices[index] for index in indices], places)
    elif type(dataset) is ConcatDataset:
        ends, found = dataset.cumulative_sizes, defaultdict(list)
        wanted = [range(ends[-1])[index] for index in indices]
        for place, index, inner in zip(places, wanted, np.searchsorted(ends, wanted, "right").tolist()):
            found[inner].append((index - ends[inner - 1] if inner else index, place))
        for inner, pairs in found.items():
            yield from _located(dataset.datasets[inner], *zip(*pairs))
    else:
        yield _Part(dataset, indices, places)


class Request(NamedTuple):
    indices: Any
    seeds: Seeds
    """It may have more tickets than there are indices."""


class Fetcher:
    """Its index is a `Request`, so that it can stand in for the dataset in a worker."""

    def __init__(
        self, dataset: Any, collate_fn: Callable[[Any], Any], *, is_batched: bool, seeds_their_code: bool
    ) -> None:
        parts = parts_of(dataset)
        self.dataset, self.collate_fn, self.is_batched = dataset, collate_fn, is_batched
        self.seeds_their_code = seeds_their_code
        self.is_ours = is_batched and all(map(_is_ours, parts))
        """Whether all samples come straight from iobench's Datasets."""
        self.reads_alone = self.is_ours and not any(part._picks_crops for part in parts)
        """Whether `read` runs none of the user's code."""
        self.loads_alone = (
            self.reads_alone
            and any(collate_fn is ours for ours in _OUR_COLLATES)
            and not any(part._calls_back for part in parts)
        )
        """Whether `load` runs none either."""
        self.stacks = self.loads_alone and collate_fn in (collate, default_collate)
        """Whether a batch is its samples, stacked."""

    @functools.cached_property
    def gathered_bytes(self) -> int:
        """The size of a sample where `read_run` can serve, and else 0."""
        first, *others = parts_of(self.dataset)
        return int(first._gathered_bytes) if self.reads_alone and not others else 0

    def read_run(self, requests: Sequence[Request]) -> list[Any] | None:
        """Read several batches in one copy. Return each as `load` does if it `stacks`, and else as `read`."""
        indices: list[Any] = []
        tickets: list[int] = []
        for request in requests:
            if (
                not len(request.indices)
                or isinstance(request.indices[0], Index)
                or _are_groups(request.indices)
            ):
                return None
            indices += list(request.indices)
            tickets += request.seeds.tickets[: len(request.indices)]
        seeds = Seeds(mix(requests[0].seeds.entropy, 0), tickets)
        (part,) = _located(self.dataset, indices, range(len(indices)))
        if (gathered := part.dataset._gather(part.indices, seeds)) is None:
            return None
        reads: list[Any] = []
        (rows, values), stop = gathered, 0
        for request in requests:
            start, stop = stop, stop + len(request.indices)
            # Not a slice of one tensor, or saving a batch would save them all.
            batch = torch.from_numpy(values[start:stop])
            if self.stacks and not part.dataset._labels:
                reads.append(batch)
                continue
            piece = Piece(rows[start:stop].tolist(), {SINGLE_FIELD: batch})
            read = part.dataset, piece, range(stop - start), seeds.part(start, stop)
            reads.append(part.dataset._stacked(piece) if self.stacks else [read])
        return reads

    def load(self, request: Request, reserve: Reserve | None = None) -> Any:
        indices = request.indices
        if not self.is_ours:
            return self.collate_fn(self._as_torch_does(request))
        if self.collate_fn in (collate, default_collate) and len(indices) and not _are_groups(indices):
            flat, seeds = _flattened(request)
            (part, *others) = _located(self.dataset, flat, range(len(flat)))
            if not others and part.dataset._transform is None:
                return part.dataset._batch(part.indices, seeds, reserve)
        return self.finish(request, self.read(request, reserve))

    def read(self, request: Request, reserve: Reserve | None) -> Iterator[Any]:
        indices, seeds = _flattened(request)
        for part in _located(self.dataset, indices, range(len(indices))):
            own = Seeds(seeds.entropy, [seeds.tickets[place] for place in part.places])
            done = 0
            for piece in part.dataset._pieces(part.indices, own, reserve):
                first, done = done, done + len(piece.rows)
                yield part.dataset, piece, part.places[first:done], own.part(first, done)
                del piece

    def finish(self, request: Request, pieces: Iterable[Any]) -> Any:
        samples: dict[int, Any] = {}
        for dataset, piece, places, seeds in pieces:
            samples.update(zip(places, dataset._transformed(piece, seeds if self.seeds_their_code else None)))
            del piece
        in_order = (samples[place] for place in range(len(samples)))
        if _are_groups(request.indices):
            return self.collate_fn([collate([next(in_order) for _ in group]) for group in request.indices])
        return self.collate_fn(list(in_order))

    def _as_torch_does(self, request: Request) -> Any:
        (indices, seeds), dataset = request, self.dataset
        if self.is_batched and not getattr(dataset, "__getitems__", None):
            indices = indices if hasattr(indices, "__getitem__") else list(indices)
            own = seeds if self.seeds_their_code else None
            return each_sample(dataset.__getitem__, indices, own, indices.__getitem__)
        read = dataset.__getitems__ if self.is_batched else dataset.__getitem__
        if not self.seeds_their_code:
            return read(indices)
        with Drawing(seeds.part(0, len(indices) if self.is_batched else 1)):
            return read(indices)


def _are_groups(indices: Sequence[Any]) -> bool:
    return len(indices) > 0 and type(indices[0]) is not int and np.ndim(indices[0]) > 0


def _flattened(request: Request) -> tuple[Sequence[Any], Seeds]:
    indices, (entropy, tickets) = request
    if _are_groups(indices):
        tickets = [
            member % 2**64
            for group, ticket in zip(indices, tickets)
            for member in member_tickets(ticket)[: len(group)]
        ]
        indices = [index for group in indices for index in group]
    elif len(indices) and (carried := given_seeds(indices)):
        return indices, carried
    return indices, Seeds(mix(entropy, 0), tickets[: len(indices)])


@functools.cache
def _spare_inherited_objects() -> None:
    """Each full collection in a worker would go through all of torch's objects, and copy their pages."""
    if get_worker_info() is not None:
        gc.freeze()


class WorkerDataset:
    """Loads whole batches in a worker, and passes for the dataset in a `worker_init_fn`."""

    def __init__(self, fetcher: Fetcher) -> None:
        vars(self)["_fetcher"] = fetcher

    def __getitem__(self, index: Any) -> Any:
        _spare_inherited_objects()
        return self._fetcher.load(index) if isinstance(index, Request) else self._fetcher.dataset[index]

    def __len__(self) -> int:
        return len(self._fetcher.dataset)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._fetcher.dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_fetcher").dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetcher.dataset, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return WorkerDataset, (self._fetcher,)
