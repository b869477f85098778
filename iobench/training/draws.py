"""Random numbers that depend on an epoch and a sample's turn in it, and not on who loads the sample."""

import array
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from iobench.core.items import Array

_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = 2**64 - 1
_MEMBER_BITS = 24


def mix(state: Any, number: Any) -> Any:
    """Return output `number` of SplitMix64 from `state`, for Python's integers or arrays of uint64."""
    value = (state + (number + 1) * _STEP) & _WORD
    value = (value ^ value >> 30) * _FIRST & _WORD
    value = (value ^ value >> 27) * _SECOND & _WORD
    return value ^ value >> 31


def epoch_entropy(seed: int, epoch: int) -> int:
    return int(mix(mix(0, seed), epoch))


def member_tickets(ticket: int) -> range:
    """Return tickets for the members of a group or a batch, which has one ticket as a whole."""
    return range(ticket << _MEMBER_BITS, (ticket + 1) << _MEMBER_BITS)


class Seeds(NamedTuple):
    """Where the random numbers of some samples come from."""

    entropy: int
    tickets: Sequence[int]
    """One for each sample. No other sample of the epoch has it, even of the same item."""

    def part(self, start: int, stop: int | None = None) -> "Seeds":
        return Seeds(self.entropy, self.tickets[start:stop])

    def uniform(self, count: int) -> Array:
        """Return `count` numbers in [0, 1) for each sample."""
        states = mix(self.entropy, np.frombuffer(array.array("Q", self.tickets), np.uint64))[:, None]
        numbers: Array = (mix(states, np.arange(count, dtype=np.uint64)) >> 11) * 2.0**-53
        return numbers


class Generators:
    """One for each sample, made on demand: most crops need none, and making it costs as much as a read."""

    def __init__(self, seeds: Seeds) -> None:
        self._seeds = seeds
        self._made: dict[int, np.random.Generator] = {}

    def __getitem__(self, number: int) -> np.random.Generator:
        if number not in self._made:
            self._made[number] = np.random.default_rng((self._seeds.entropy, self._seeds.tickets[number]))
        return self._made[number]


class Draws(NamedTuple):
    """The random part of a batch."""

    rows: Array
    fractions: Array
    """For each sample, numbers in [0, 1). The last say how far along each of the last axes its crop lies."""
    generators: Generators | list[np.random.Generator]


class Index(int):
    """Carries a sample's seed through a DataLoader that a trainer has built from a Loader's parts."""

    entropy: int
    ticket: int

    def __new__(cls, index: int, entropy: int, ticket: int) -> Self:
        made = super().__new__(cls, index)
        made.entropy, made.ticket = entropy, ticket
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (int(self), self.entropy, self.ticket)


class Drawing:
    """While it is entered, each call of a Dataset on this thread takes its seeds from here."""

    def __init__(self, seeds: Seeds) -> None:
        self._seeds, self._calls = seeds, itertools.count()

    def next_seeds(self, count: int) -> Seeds:
        entropy, tickets = mix(self._seeds.entropy, next(self._calls)), self._seeds.tickets
        return Seeds(entropy, tickets if len(tickets) == count else member_tickets(tickets[0])[:count])

    def __enter__(self) -> None:
        self._token = _DRAWING.set(self)

    def __exit__(self, *exception: object) -> None:
        _DRAWING.reset(self._token)


_DRAWING: ContextVar[Drawing | None] = ContextVar("drawing", default=None)


def given_seeds(indices: Sequence[Any]) -> Seeds | None:
    """Return `None` unless a Loader has chosen the seeds of these samples."""
    if drawing := _DRAWING.get():
        return drawing.next_seeds(len(indices))
    if all(isinstance(index, Index) for index in indices):
        return Seeds(mix(indices[0].entropy, 0), [index.ticket for index in indices])
    return None


def each_sample(
    function: Callable[[Any], Any], values: Iterable[Any], seeds: Seeds | None, name: Callable[[int], object]
) -> list[Any]:
    """Call a function for each sample. With seeds, any Dataset that it reads draws for that sample alone."""
    samples: list[Any] = []
    try:
        for number, value in enumerate(values):
            if seeds is None:
                samples.append(function(value))
                continue
            with Drawing(Seeds(mix(seeds.entropy, seeds.tickets[number]), [0])):
                samples.append(function(value))
    except Exception as error:
        error.add_note(f"while loading the sample {name(len(samples))!r}")
        raise
    return samples
