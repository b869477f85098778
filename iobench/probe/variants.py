"""A DataLoader with other settings, over the indices that the user's own would have had."""

from __future__ import annotations

import copy
import functools
import itertools
import sys
import time
from collections import deque
from typing import Any, Callable, Iterable, Iterator, Mapping

from .randomness import RandomStates
from .settings import Settings, reachable

Setup = Mapping[str, Any]
"""The fields of iobench's `LoaderSetup`."""
_OF_THE_LOADER = (
    "workers",
    "persistent",
    "prefetch",
    "one_thread",
    "pins",
    "whole_batches",
    "cached",
    "draft",
    "on_thread",
)
_COMPARED_BATCHES = 8


def setup_of(loader: Any) -> dict[str, Any]:
    return {
        "workers": loader.num_workers,
        "persistent": bool(getattr(loader, "persistent_workers", False)),
        "prefetch": getattr(loader, "prefetch_factor", None) or 2,
        "one_thread": False,
        "pins": bool(loader.pin_memory),
        "whole_batches": False,
        "keeps_iterator": False,
        "on_thread": False,
        "cached": None,
        "draft": None,
    }


def need_other_loaders(first: Setup, second: Setup) -> bool:
    return any(first[name] != second[name] for name in _OF_THE_LOADER)


def batches_ahead(setup: Setup) -> int:
    """How many batches' indices are drawn before the loop asks for them."""
    return int(setup["workers"] * setup["prefetch"] + setup["on_thread"])


def shifts_changes(today: Setup, setup: Setup) -> bool:
    """Whether the batches would show a change to the dataset sooner or later than they do today."""
    if today["workers"]:
        return not setup["workers"]
    return bool(setup["workers"] or setup["on_thread"])


def is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)


def has_default_collate(loader: Any) -> bool:
    return loader.collate_fn is sys.modules["torch.utils.data._utils.collate"].default_collate


def _with_one_thread(own: Callable[[int], None] | None, worker: int) -> None:
    import threadpoolctl

    if own:
        own(worker)
    threadpoolctl.threadpool_limits(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)


class Indices:
    """Stands in for a loader's sampler, so that another loader can take over in mid-epoch.

    It remembers the indices of batches that the loop has yet to get, and notices changes to the sampler.
    """

    def __init__(self, source: Iterable[Any], loader: Any) -> None:
        self._source, self._sampler, self._dataset = source, loader._index_sampler, loader.dataset
        self._rest: Iterator[Any] = iter(())
        self.pending: deque[Any] = deque()
        self._drawn = 0
        self._latest: deque[Any] = deque(maxlen=_COMPARED_BATCHES)
        self._settings, self._change = Settings(), ""
        self._random_states: RandomStates | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Indices:
        self._rest, self._drawn, self._change = iter(self._source), 0, ""
        self._settings = Settings()
        self.pending.clear()
        self._latest.clear()
        return self

    def __next__(self) -> Any:
        if self._drawn:
            self.changed()
        else:
            self._settings = Settings(self._sampler, without=self._dataset)
            self._random_states = RandomStates(self._sampler, without=self._dataset)
        try:
            indices = next(self._rest)
        finally:
            self._settings.changed()  # what the sampler does to itself is not the loop's change
        self._drawn += 1
        self.pending.append(indices)
        return indices

    def hand_out(self) -> None:
        if self.pending:
            self._latest.append(self.pending.popleft())

    def take_back(self) -> None:
        """The latest batch was loaded, but the loop will not get it."""
        self.pending.appendleft(self._latest.pop())

    def changed(self) -> str:
        """Return the name of something in the sampler that the loop has changed during this epoch."""
        self._change = self._change or self._settings.changed()
        return self._change

    def unused(self) -> Iterator[Any]:
        return itertools.chain(list(self.pending), remainder_of(self._rest))

    def drawn_again(self, ahead: int) -> Iterator[Any] | None:
        """Return the unused indices as they would be had only `ahead` batches been drawn before the change.

        A sampler cannot go back, so the epoch is drawn again from its start, with the values and random
        states of that time. Return None if that gives other indices than the first time.
        """
        from .cache_values import digest_of

        if self._source is not self._sampler or self._random_states is None:
            return None
        parts = [self._sampler, *(part for _, part in reachable(self._sampler, self._dataset))]
        if any(hasattr(type(part), "__next__") for part in parts):  # drawing again would use it up
            return None
        used = self._drawn - len(self.pending)
        with self._settings.as_at_first(), self._random_states.restored():
            rest = remainder_of(iter(self._sampler))
            latest = deque(itertools.islice(rest, used), maxlen=len(self._latest))
            early = list(itertools.islice(rest, ahead))
        if digest_of(latest) != digest_of(self._latest):
            return None
        return itertools.chain(early, rest)


def remainder_of(iterator: Iterator[Any]) -> Iterator[Any]:
    """`iter` would make some samplers start again."""
    return map(next, itertools.repeat(iterator))


def variant_of(loader: Any, setup: Setup, indices: Iterable[Any] | None = None) -> Any:
    variant = copy.copy(loader)
    has_workers = setup["workers"] > 0
    changed = {
        "num_workers": setup["workers"],
        "persistent_workers": setup["persistent"] and has_workers,
        "prefetch_factor": setup["prefetch"] if has_workers else 2,
        "timeout": loader.timeout if has_workers else 0,
        "pin_memory": setup["pins"],
        "_iterator": None,
        "check_worker_number_rationality": lambda: None,  # it warns of more workers than cores
    }
    if setup["one_thread"]:
        changed["worker_init_fn"] = functools.partial(_with_one_thread, loader.worker_init_fn)
    if not is_iterable(loader):
        sampler = Indices(loader._index_sampler if indices is None else indices, loader)
        if setup["whole_batches"]:
            convert = sys.modules["torch.utils.data._utils.collate"].default_convert
            changed.update(sampler=sampler, batch_sampler=None, batch_size=None, collate_fn=convert)
        else:
            changed["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler
    vars(variant).update(changed)
    return variant


def some_indices(loader: Any, count: int, seconds: float = 0) -> list[Any]:
    """Return batches of indices, at least one. Only for a fork, which has its own copy of the sampler."""
    found, deadline_s = [], time.monotonic() + seconds
    for indices in itertools.islice(loader._index_sampler, count):
        found.append(indices)
        if time.monotonic() > deadline_s:
            break
    return found


def alone(loader: Any, own_iter: Callable[[Any], Any], indices: list[Any] | None = None) -> Iterator[Any]:
    setup = {**setup_of(loader), "workers": 0, "pins": False}
    batches: Iterator[Any] = own_iter(variant_of(loader, setup, indices))
    return batches
