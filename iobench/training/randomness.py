"""The states of the generators that samplers draw from, so that a sampler can be made to repeat its order."""

import base64
import contextlib
import json
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
import xxhash

from iobench.training.draws import mix

States: TypeAlias = dict[str, str]
GLOBAL_GENERATORS: dict[str, Any] = {"torch": torch.default_generator, "numpy": np.random, "python": random}
_GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.getstate()


def _set(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1]), state[2]))


def _as_text(state: Any) -> str:
    if isinstance(state, torch.Tensor):
        return base64.b64encode(state.numpy().tobytes()).decode()
    return json.dumps(state, default=np.ndarray.tolist)


def _from_text(generator: Any, text: str) -> Any:
    if isinstance(generator, torch.Generator):
        return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
    return json.loads(text)


def generators_in(values: Iterable[Any]) -> dict[str, Any]:
    """Name the generators among some values, each once."""
    found = {
        id(value): value
        for value in values
        if isinstance(value, _GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)
    }
    return {f"{type(value).__module__} {number}": value for number, value in enumerate(found.values())}


def states_of(generators: Mapping[str, Any]) -> States:
    return {name: _as_text(_get(generator)) for name, generator in generators.items()}


def restore(generators: Mapping[str, Any], states: States) -> None:
    for name in generators.keys() & states.keys():
        _set(generators[name], _from_text(generators[name], states[name]))


@contextlib.contextmanager
def noting(generators: Mapping[str, Any], drawn_from: States) -> Iterator[None]:
    """Add to `drawn_from` the earlier state of each generator that is first drawn from in the block."""
    before = states_of(generators)
    yield
    for name, state in states_of(generators).items():
        if state != before[name]:
            drawn_from.setdefault(name, before[name])


class StandIn:
    """While it is entered, the global generators have these states, which advance, in place of their own."""

    def __init__(self, states: States) -> None:
        self._states = {
            name: _from_text(generator, states[name])
            for name, generator in GLOBAL_GENERATORS.items()
            if name in states
        }

    @classmethod
    def seeded(cls, entropy: int) -> "StandIn":
        seeded = torch.Generator().manual_seed(entropy), np.random.RandomState(entropy % 2**32)
        return cls(states_of(dict(zip(GLOBAL_GENERATORS, (*seeded, random.Random(entropy))))))

    def states(self) -> States:
        return {name: _as_text(state) for name, state in self._states.items()}

    def _swap(self, *exception: object) -> None:
        for name, state in self._states.items():
            self._states[name] = _get(GLOBAL_GENERATORS[name])
            _set(GLOBAL_GENERATORS[name], state)

    __enter__ = __exit__ = _swap


class DefaultSeed:
    """A seed that follows torch's without drawing from it, and is the same when a script is run again."""

    _last: tuple[str, int] = ("", 0)

    def __init__(self, generator: torch.Generator | None) -> None:
        self._generator = generator
        state = _as_text(_get(generator or torch.default_generator))
        # Loaders that are made one after the other must not share their order.
        self._twin = DefaultSeed._last[1] + 1 if DefaultSeed._last[0] == state else 0
        DefaultSeed._last = state, self._twin
        self._seed_then, self._by_state = self.torch_seed(), xxhash.xxh64_intdigest(state.encode())

    def torch_seed(self) -> int:
        return (self._generator or torch.default_generator).initial_seed()

    @classmethod
    def forget_twins(cls) -> None:
        """Call once a loader has run: a later one with the same torch state then gets the same seed again."""
        cls._last = ("", 0)

    def value(self) -> int:
        is_seeded_since = self.torch_seed() != self._seed_then
        return int(mix(self.torch_seed() if is_seeded_since else self._by_state, self._twin))


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw as torch's DataLoader and RandomSampler do, so that the rest of the run is as with those."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))
