"""Which epoch of a Loader comes next, where its randomness comes from, and how far it has come."""

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from iobench.training.draws import epoch_entropy, mix
from iobench.training.epochs import Epoch, Task
from iobench.training.fingerprints import Detail, fingerprint
from iobench.training.randomness import (
    GLOBAL_GENERATORS,
    DefaultSeed,
    StandIn,
    States,
    draw_seed,
    restore,
    states_of,
)
from iobench.training.ranks import ALONE, Place, own_place
from iobench.training.sharing import Sharing
from iobench.training.state import State

_PEEKS_BEFORE_RESUMING = 3


class Batching(Protocol):
    """Read at each epoch, as a script may change a batch sampler's size."""

    batch_size: Any
    drop_last: bool


class Start(NamedTuple):
    """How an epoch is begun. What is drawn from torch is what its DataLoader would draw."""

    draws_base_seed: bool = True
    starts_workers: bool = False
    skips_done: bool = True
    """False for a trainer that resumes by skipping batches itself."""


class Schedule(ABC):
    def __init__(
        self, dataset: Any, seed: int | None, generator: torch.Generator | None, sharing: Sharing
    ) -> None:
        self.dataset, self.generator, self.sharing = dataset, generator, sharing
        self.next_epoch = 0
        self.pending: State | None = None
        """A loaded state from the middle of an epoch, until that epoch is begun."""
        self.is_seed_given = self._is_numbered = seed is not None
        self._seed, self._default_seed = seed, DefaultSeed(generator)
        self.entropy: int | None = None
        self._current: Epoch | None = None
        self._epochs_before = 0
        self._stand_in = StandIn({})
        self._loaded: State | None = None
        self._seed_at_load = 0
        self._values = self.size(), fingerprint(dataset, self.size(), Detail.VALUES)
        self._peeks = 0

    @abstractmethod
    def count(self, batching: Batching) -> int:
        """Return the batches in a whole epoch of this rank."""

    @abstractmethod
    def _draw(self, batching: Batching, start: Start, resumed: State | None) -> Epoch: ...

    @abstractmethod
    def _between_epochs(self) -> State:
        """Return the state before the next epoch, with what the subclass adds to it."""

    def _sampler_generators(self) -> dict[str, Any]:
        return {}

    def size(self) -> int:
        """A dataset that is served through a sampler needs no length."""
        try:
            return len(self.dataset)
        except (AttributeError, NotImplementedError, TypeError):
            return 0

    def _values_now(self) -> str:
        """Taken before training, which may fill the dataset's caches, and again when the dataset grows."""
        if (size := self.size()) != self._values[0]:
            self._values = size, fingerprint(self.dataset, size, Detail.VALUES)
        return self._values[1]

    def _data_now(self) -> str:
        return f"{self._values_now()} {fingerprint(self.dataset, self.size(), Detail.NAMES)}"

    @property
    def is_numbered(self) -> bool:
        """Whether an epoch depends on one seed and its number, and not on torch's state when it begins."""
        return self._is_numbered or self.sharing.is_shared

    @property
    def seed(self) -> int:
        return self._default_seed.value() if self._seed is None else self._seed

    def set_epoch(self, epoch: int) -> None:
        """Trainers call this after a state is loaded, which must not lose the place in that epoch."""
        self._is_numbered = True
        self.note_epoch(epoch)

    def note_epoch(self, epoch: int) -> None:
        current = self._current
        if self.pending is None and current and current.is_peek:
            self.pending = current.resumed
        if self.pending and self.pending.epoch != epoch:
            self.pending = None
        self.next_epoch, self._current = int(epoch), None

    def counted_on(self, epoch: int) -> int:
        """Return the epoch that a trainer means, which may count from 0 again after a state was loaded."""
        if self._loaded and epoch < self._loaded.epoch:
            self._epochs_before = self._loaded.epoch - epoch
        return epoch + self._epochs_before

    def begin(self, batching: Batching, start: Start) -> Epoch:
        outer = self._current
        self._peeks = self._peeks + 1 if outer and outer.is_peek else 0
        if outer and self._forgets(outer):
            self.next_epoch, self.pending, outer = outer.start.epoch, outer.resumed, None
        DefaultSeed.forget_twins()
        self._choose_stand_in()
        epoch = self._draw(batching, start, self.pending)
        self.pending, self.next_epoch, self._current = None, epoch.start.epoch + 1, epoch
        self.entropy = epoch.start.entropy
        epoch.is_aside = not (start.skips_done and torch.is_grad_enabled())
        if outer and outer.is_open:
            epoch.outer, outer.outer = outer, None
        return epoch

    def _forgets(self, last: Epoch) -> bool:
        """Whether to ignore an iterator that only peeked: it must not use up a resume or count as an epoch.

        Many in a row are a loop that takes each batch from a new iterator.
        """
        if last.resumed:
            return 0 < self._peeks <= _PEEKS_BEFORE_RESUMING
        return self._peeks == 1 and own_place() != ALONE

    def hand_out(self, epoch: Epoch, task: Task) -> None:
        epoch.last, epoch.handed = task, epoch.handed + 1
        self._return_to(epoch)

    def finish(self, epoch: Epoch) -> None:
        epoch.is_finished = True
        epoch.on_finish()
        self._return_to(epoch)

    def close(self, epoch: Epoch) -> None:
        """After a peek or an evaluation inside an epoch, the state is that epoch's again."""
        epoch.is_open = False
        if epoch.meeting:
            epoch.meeting.end(has_loaded_all=epoch.is_finished)
        outer = epoch.outer
        is_inside = outer and outer.is_open and not outer.is_peek and (epoch.is_peek or epoch.is_aside)
        if self._current is epoch and is_inside:
            self._current = outer

    def _return_to(self, epoch: Epoch) -> None:
        """Make this epoch the current one again, after other iterators were started during it."""
        if self.pending is None:
            if self._current is not None or self.next_epoch == epoch.start.epoch:
                self.next_epoch = epoch.start.epoch + 1
            self._current, self.entropy = epoch, epoch.start.entropy

    def state(self) -> State:
        if self._loaded:
            return self.pending or dataclasses.replace(self._loaded, epoch=self.next_epoch, position=0)
        current = self._current
        if self.pending:
            state = self.pending
        elif current is None or current.is_finished:
            state = self._between_epochs()
        elif current.last or current.resumed:
            current.data = current.data or self._data_now()
            state = dataclasses.replace(current.state(), data=current.data)
        else:
            state = dataclasses.replace(self._between_epochs(), epoch=current.start.epoch)
        return dataclasses.replace(
            state,
            seed=self.seed if self.is_numbered else None,
            is_seed_given=self.is_seed_given,
            generators=self._generator_states(),
        )

    def _generator_states(self) -> States:
        generators = self._sampler_generators()
        if self.sharing.is_shared:  # the order depends only on the sampler's own generators
            return states_of(generators)
        generators |= {name: GLOBAL_GENERATORS[name] for name in self._global_generators_in_use()}
        if self.generator is not None:
            generators["loader"] = self.generator
        return states_of(generators) | self._stand_in.states()

    def _global_generators_in_use(self) -> set[str]:
        return set() if self.is_numbered else {"torch"}

    def load(self, state: State) -> None:
        place = own_place()
        is_own = (state.rank or 0) == (int(os.environ.get("RANK", 0)) if place == ALONE else place.rank)
        if is_own or state.is_for_all_ranks:
            restore(self._sampler_generators(), state.generators)
            self._seed, self._is_numbered = state.seed, state.seed is not None
            self.is_seed_given, self.entropy = state.is_seed_given, state.entropy
        if is_own and self.generator is not None:
            restore({"loader": self.generator}, state.generators)
        self.next_epoch, self.pending = state.epoch, state if state.position else None
        self._current, self._epochs_before, self._loaded = None, 0, state
        self._seed_at_load = torch.initial_seed()

    def _choose_stand_in(self) -> None:
        """Where a resumed script has not restored torch's state, the order goes on from the saved one."""
        if self._loaded:
            state, self._loaded = self._loaded, None
            now = states_of(GLOBAL_GENERATORS)
            if Place(state.rank or 0, state.ranks) != own_place():  # only what all ranks have to draw alike
                now = {name: now[name] for name in now if name in state.drawn_from and state.is_for_all_ranks}
            saved = state.generators
            self._stand_in = StandIn(
                {name: saved[name] for name in now if saved.get(name, now[name]) != now[name]}
            )
        if self._stand_in.states() and torch.initial_seed() != self._seed_at_load:
            self._stand_in = StandIn({})  # the script seeds torch itself

    def _meet(self, description: str) -> None:
        data = fingerprint(self.dataset, self.size(), Detail.ALL)
        meeting = self.sharing.meet(f"{data} {description}", self.seed)
        if meeting.seed is not None and (self.sharing.is_shared or not self.is_seed_given):
            self._seed = meeting.seed
        elif self._seed is None and self.sharing.is_shared:  # the ranks cannot tell each other
            self._seed = self._default_seed.torch_seed()

    def _expected_ranks(self, describe: Callable[[], str], *, by_default: bool) -> int:
        return self.sharing.expected_ranks(
            lambda: f"{fingerprint(self.dataset, self.size(), Detail.ALL)} {describe()}",
            by_default=by_default,
        )

    def _base_seed(self, start: Start, resumed: State | None) -> tuple[int, torch.Generator]:
        """Return the epoch's base seed, and a generator from which torch draws it for its workers."""
        if resumed or not start.draws_base_seed:
            seed = int(mix(self.entropy or 0, resumed.position if resumed else 0))
            return seed, torch.Generator().manual_seed(mix(seed, own_place().rank))
        with self._stand_in:
            source = self.generator or torch.default_generator
            (copy := torch.Generator(source.device)).set_state(source.get_state())
            return draw_seed(self.generator), copy

    def _entropy_of(self, epoch: int, base_seed: int, resumed: State | None) -> int:
        if resumed and resumed.entropy is not None:
            return resumed.entropy
        return epoch_entropy(self.seed, epoch) if self.is_numbered else base_seed

    def _new_state(self, epoch: int, **fields: Any) -> State:
        place = own_place()
        rank = None if place == ALONE or self.sharing.is_shared else place.rank
        return State(epoch, rank=rank, ranks=place.ranks, **fields)

    def _check_ranks(self, resumed: State) -> None:
        place = own_place()
        if resumed.rank is None:
            if place != ALONE and not self.sharing.is_shared:
                raise resumed.refusal("it is of one order for all ranks, and now each rank has its own")
        elif self.sharing.is_shared or place.ranks != resumed.ranks:
            raise resumed.refusal(
                f"each of {resumed.ranks} ranks had an order of its own, and these have not"
            )
        elif resumed.rank != place.rank and not resumed.is_for_all_ranks:
            raise resumed.refusal(
                f"it holds the random order of rank {resumed.rank} alone, so each rank has to save its own"
            )

    def _check_data(self, resumed: State, *, with_names: bool = True) -> None:
        """A script may arrange its files for the epoch after it has loaded the state."""
        if resumed.rank not in (None, own_place().rank):
            return
        if resumed.samples != self.size():
            raise resumed.refusal(f"the dataset had {resumed.samples:,} samples, and has {self.size():,}")
        now = self._data_now() if with_names else self._values_now()
        if resumed.data and not resumed.data.startswith(now):
            raise resumed.refusal("the dataset holds other samples now, or has them in another order")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_current": None}
