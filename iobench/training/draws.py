"""Random numbers that depend on a Loader's seed, the epoch and the sample, and not on who loads it."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from iobench.core.items import Array

_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = 2**64 - 1


def mix(state: Any, number: Any) -> Any:
    """Return that output of SplitMix64, for Python's integers or arrays of uint64."""
    value = (state + (number + 1) * _STEP) & _WORD
    value = (value ^ value >> 30) * _FIRST & _WORD
    value = (value ^ value >> 27) * _SECOND & _WORD
    return value ^ value >> 31


def uniform(entropy: int, rows: Sequence[int], count: int) -> Array:
    """Return `count` numbers in [0, 1) for each row."""
    states = mix(entropy, np.array(rows, np.uint64))[:, None]
    numbers: Array = (mix(states, np.arange(count, dtype=np.uint64)) >> 11) * 2.0**-53
    return numbers


class Generators:
    """One for each row, made on demand: most crops need none, and making it costs as much as a read."""

    def __init__(self, entropy: int, rows: Sequence[int]) -> None:
        self._entropy, self._rows = entropy, rows
        self._made: dict[int, np.random.Generator] = {}

    def __getitem__(self, number: int) -> np.random.Generator:
        if number not in self._made:
            self._made[number] = np.random.default_rng((self._entropy, self._rows[number]))
        return self._made[number]


class Index(int):
    """Carries an epoch's entropy through a DataLoader that was rebuilt from a Loader's parts."""

    entropy: int

    def __new__(cls, index: int, entropy: int) -> Self:
        made = super().__new__(cls, index)
        made.entropy = entropy
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (int(self), self.entropy)


class Drawing:
    """While it is entered, each call of a Dataset on this thread takes the next entropy from it."""

    def __init__(self, entropy: int) -> None:
        self.entropy, self.calls = entropy, itertools.count()

    def __enter__(self) -> None:
        self._token = _DRAWING.set(self)

    def __exit__(self, *exception: object) -> None:
        _DRAWING.reset(self._token)


_DRAWING: ContextVar[Drawing | None] = ContextVar("drawing", default=None)


def next_entropy(index: object) -> int | None:
    """Return `None` unless a Loader has asked for this index."""
    if drawing := _DRAWING.get():
        return int(mix(drawing.entropy, next(drawing.calls)))
    return int(mix(index.entropy, 0)) if isinstance(index, Index) else None


def each_sample(
    function: Callable[[Any], Any],
    values: Iterable[Any],
    indices: Sequence[Any],
    entropy: int | None,
    name: Callable[[Any], object] = int,
) -> list[Any]:
    """Call a function on each sample's value. Any Dataset that it reads draws for that sample alone."""
    if entropy is None:
        return list(map(function, values))
    samples: list[Any] = []
    for value, index in zip(values, indices):
        is_number = isinstance(index, int | np.integer)
        try:
            with Drawing(mix(entropy, int(index) % _WORD if is_number else len(samples))):
                samples.append(function(value))
        except Exception as error:
            error.add_note(f"while loading the sample {name(index) if is_number else index!r}")
            raise
    return samples
