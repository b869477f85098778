"""The epochs of a Loader with the user's sampler. To resume one, the sampler has to go through it again."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

import torch
import xxhash

from iobench.core.errors import UsageError
from iobench.training import samplers
from iobench.training.draws import epoch_entropy, member_tickets, mix
from iobench.training.epochs import Epoch, Task
from iobench.training.order import count_steps
from iobench.training.randomness import (
    GLOBAL_GENERATORS,
    StandIn,
    States,
    generators_in,
    noting,
    restore,
    states_of,
)
from iobench.training.ranks import Place, own_place
from iobench.training.schedule import Batching, Schedule, Start
from iobench.training.sharing import Sharing
from iobench.training.state import State

_COMPARED_ENTRIES, _SKIPPED_AT_ONCE = 64, 4096
_NOT_REPEATED = "the sampler does not repeat the order that it had"


class _Stream:
    """What a sampler yields in one epoch, counted and digested."""

    def __init__(self, entries: Iterator[Any], *, is_settled: bool) -> None:
        self._entries, self.is_settled = entries, is_settled
        self._peeked: deque[Any] = deque()
        self._stand_in = StandIn({})
        self.position, self.digest = 0, xxhash.xxh64()

    def draw_from(self, stand_in: StandIn) -> None:
        self._stand_in = self._stand_in if self.is_settled else stand_in

    def peek(self, count: int) -> list[Any]:
        # `iter` would make Lightning's batch sampler start again.
        drawn = map(next, itertools.repeat(self._entries, max(0, count - len(self._peeked))))
        with self._stand_in:
            self._peeked.extend(drawn if self.is_settled else map(_kept, drawn))
        return list(itertools.islice(self._peeked, count))

    def take(self, count: int) -> list[Any]:
        entries = [self._peeked.popleft() for _ in self.peek(count)]
        self.position += len(entries)
        samplers.update(self.digest, entries)
        return entries


def _kept(entry: Any) -> Any:
    """A batch sampler may fill one list again and again."""
    return entry.copy() if type(entry) is list else entry


class SamplerSchedule(Schedule):
    def __init__(
        self,
        dataset: Any,
        seed: int | None,
        generator: torch.Generator | None,
        sharing: Sharing,
        sampler: Any,
    ) -> None:
        super().__init__(dataset, seed, generator, sharing)
        self.sampler = sampler
        self._first_counters = samplers.counters_of(sampler)
        self._drawn_from: States = {}
        self._epoch_left_at: int | None = None
        self._head, self._long_epochs = "", 0

    def _sampler_generators(self) -> dict[str, Any]:
        return generators_in(samplers.attributes_of(self.sampler))

    def _global_generators_in_use(self) -> set[str]:
        return super()._global_generators_in_use() | (self._drawn_from.keys() & GLOBAL_GENERATORS.keys())

    def count(self, batching: Batching) -> int:
        """Before its first epoch, only a sampler whose code is known can be asked for its order."""
        size, ranks = len(self.sampler), self.sharing.place.ranks
        if samplers.is_settled(self.sampler, None):
            ranks = self._expected_ranks(lambda: self._describe_start(batching), by_default=False)
        return count_steps(size, (batching.batch_size or 1) * ranks, drop_last=batching.drop_last)

    def _describe_start(self, batching: Batching) -> str:
        generators = GLOBAL_GENERATORS | self._sampler_generators()
        before = states_of(generators)
        try:
            head = list(itertools.islice(self.sampler, _COMPARED_ENTRIES))
        finally:
            restore(generators, before)
        return f"{batching.batch_size} {samplers.digest_of(head)}"

    def _changed_counters(self) -> dict[str, int]:
        now = samplers.counters_of(self.sampler)
        return {name: value for name, value in now.items() if value != self._first_counters.get(name)}

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        samplers.set_epoch(self.sampler, epoch)

    def load(self, state: State) -> None:
        super().load(state)
        if state.rank in (None, own_place().rank) or state.is_for_all_ranks:
            samplers.set_counters(self.sampler, state.counters)
        is_version_1 = state.batches is not None
        if (epoch := state.epoch if is_version_1 else state.sampler_epoch) is not None:
            samplers.set_epoch(self.sampler, epoch)
        self._epoch_left_at = None

    def _new_state(self, epoch: int, **fields: Any) -> State:
        state = super()._new_state(epoch, **fields)
        is_random = bool(self._drawn_from or self._sampler_generators())
        is_alike = not is_random or samplers.is_dealt_by_trainer(self.sampler)
        return dataclasses.replace(state, is_for_all_ranks=state.rank is None or is_alike)

    def _between_epochs(self) -> State:
        return self._new_state(
            self.next_epoch,
            entropy=self.entropy,
            sampler_epoch=samplers.epoch_of(self.sampler),
            counters=self._changed_counters(),
            drawn_from=self._drawn_from,
        )

    def _still_resumed(self, resumed: State | None) -> State | None:
        """A script that sets its sampler to a later epoch has left the saved one."""
        now = samplers.epoch_of(self.sampler)
        if resumed is None or now is None:
            return resumed
        saved = resumed.epoch if resumed.sampler_epoch is None else resumed.sampler_epoch
        if now == self._epoch_left_at:  # the sampler counts epochs itself, and a peek advanced it
            samplers.set_epoch(self.sampler, saved)
        elif now > saved:
            self.next_epoch += now - saved
            return None
        return resumed

    def _draw(self, batching: Batching, start: Start, resumed: State | None) -> Epoch:
        resumed, meets = self._still_resumed(resumed), self.sharing.is_open
        if meets and self.sharing.wanted:
            self._meet("")
        if resumed:
            samplers.set_counters(self.sampler, resumed.counters)
            restore(self._sampler_generators(), resumed.drawn_from)
        number = resumed.epoch if resumed else self.next_epoch
        before = {"sampler_epoch": samplers.epoch_of(self.sampler), "counters": self._changed_counters()}
        stream, base_seed, worker_generator = self._open(batching, start, resumed, number)
        if meets and not self.sharing.wanted:
            self._meet(f"{batching.batch_size} {self._head}")
            if self.sharing.is_shared and not resumed:  # from here on the ranks have to draw alike
                stream.draw_from(StandIn(states_of(GLOBAL_GENERATORS) | self._stand_in.states()))
        if resumed:
            self._epoch_left_at = samplers.epoch_of(self.sampler)
            if start.skips_done:
                self._skip(stream, resumed, batching)
            if not self.sharing.is_shared:
                stream.draw_from(self._stand_in)
        if self._drawn_from and own_place().ranks > 1 and samplers.is_dealt_by_trainer(self.sampler):
            # One rank's state resumes all, so crops follow what the ranks have in common.
            base_seed = xxhash.xxh64_intdigest(repr(sorted(self._drawn_from.items())).encode()) >> 1
        entropy = self._entropy_of(number, base_seed, resumed)
        state = self._new_state(
            number,
            position=stream.position,
            digest=stream.digest.intdigest(),
            entropy=entropy,
            samples=self.size(),
            order=self._kind(batching),
            drawn_from=self._drawn_from,
            step_size=[batching.batch_size or 1],
            **before,
        )
        tasks = _Tasks(stream, batching.batch_size, self.sharing.place, batching.drop_last)
        crops = entropy if state.rank is None else int(mix(entropy, state.rank))
        epoch = Epoch(state, tasks, crops, worker_generator, stream.is_settled, resumed)
        epoch.meeting = self.sharing.meeting if meets else None
        return epoch

    def _open(
        self, batching: Batching, start: Start, resumed: State | None, number: int
    ) -> tuple[_Stream, int, torch.Generator]:
        """Take torch's steps, in its order: it asks a batch sampler twice where it starts workers."""
        if resumed:
            stand_in = StandIn(resumed.drawn_from)
        elif self.sharing.is_shared:  # the ranks' own random states may have drifted apart
            stand_in = StandIn.seeded(epoch_entropy(self.seed, number))
        else:
            stand_in = self._stand_in
        generators, drawn_from, entries = GLOBAL_GENERATORS | self._sampler_generators(), States(), None
        if not batching.batch_size and not resumed:
            with stand_in, noting(generators, drawn_from):
                entries = iter(self.sampler)
        base_seed, worker_generator = self._base_seed(start, resumed)
        if start.starts_workers:
            drawn_from, entries = {}, None
        with stand_in, noting(generators, drawn_from):
            entries = iter(self.sampler) if entries is None else entries
            stream = _Stream(entries, is_settled=samplers.is_settled(self.sampler, entries))
            head = stream.peek(_COMPARED_ENTRIES if stream.is_settled else batching.batch_size or 1)
        stream.draw_from(stand_in)
        self._drawn_from, self._head = drawn_from, samplers.digest_of(head)
        return stream, base_seed, worker_generator

    def _kind(self, batching: Batching) -> str:
        return "from a sampler" if batching.batch_size else "from a batch sampler"

    def _skip(self, stream: _Stream, resumed: State, batching: Batching) -> None:
        position, width = resumed.position, batching.batch_size or 1
        if resumed.order is None:
            position *= width * self._check_version_1(resumed, batching)
        else:
            self._check_ranks(resumed)
            self._check_data(resumed)
            if resumed.order != self._kind(batching):
                raise resumed.refusal(
                    f"its samples came {resumed.order}, and now come {self._kind(batching)}"
                )
        while stream.position < position and stream.take(min(_SKIPPED_AT_ONCE, position - stream.position)):
            pass
        if resumed.digest is None:
            return
        is_comparable = resumed.rank in (None, own_place().rank)
        if is_comparable and (stream.position, stream.digest.intdigest()) != (position, resumed.digest):
            raise resumed.refusal(_NOT_REPEATED)

    def _check_version_1(self, resumed: State, batching: Batching) -> int:
        """Such a state counts steps, and has nothing to check the order against. Return its ranks."""
        size = len(self.sampler) if isinstance(self.sampler, Sized) else None
        now = size, self.sharing.place.ranks, size and self.count(batching)
        if resumed.is_at_end:
            return size or 0
        if now != (resumed.samples, resumed.ranks, resumed.batches):
            raise resumed.refusal("an earlier iobench saved it with other samples, ranks or batches")
        if self._drawn_from:
            raise resumed.refusal(_NOT_REPEATED)
        return resumed.ranks

    def hand_out(self, epoch: Epoch, task: Task) -> None:
        super().hand_out(epoch, task)
        meeting = self.sharing.meeting
        if epoch.handed == 2 and self.sharing.is_shared and meeting:  # one batch may be just one rank's peek
            self._long_epochs += 1
            if not meeting.is_first_or_same(self._long_epochs, self._head):
                raise UsageError(
                    "the ranks share out this sampler's order, but in this epoch they have drawn different "
                    "ones; seed it alike on all ranks, or give the Loader shard=False"
                )


@dataclasses.dataclass
class _Tasks(Iterator[Task]):
    """Not a generator, which an error of the sampler would end."""

    stream: _Stream
    batch_size: int | None
    place: Place
    drop_last: bool

    def __next__(self) -> Task:
        """If the last step does not divide among the ranks, it is filled up with repeats."""
        (rank, ranks), stream = self.place, self.stream
        step = stream.take(wanted := (self.batch_size or 1) * ranks)
        if not step or (self.drop_last and len(step) < wanted):
            raise StopIteration
        first, padded = stream.position - len(step), len(step) + -len(step) % ranks
        mine = step if ranks == 1 else [step[turn % len(step)] for turn in range(rank, padded, ranks)]
        tickets, mark = (
            range(first + rank, first + padded, ranks),
            (stream.position, stream.digest.intdigest()),
        )
        if self.batch_size:
            return Task(mine, tickets, *mark)
        return Task(mine[0], member_tickets(tickets[0]), *mark)
