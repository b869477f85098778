"""The random generators that loading may draw from."""

from __future__ import annotations

import contextlib
import random
import sys
from typing import Any, Iterator

from .settings import reachable


def _state(generator: Any) -> Any:
    """Return None for anything but a generator."""
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return generator.getstate()
    if type(generator).__name__ in ("Generator", "RandomState"):
        if hasattr(generator, "bit_generator"):
            return generator.bit_generator.state
        if hasattr(generator, "get_state"):
            return generator.get_state()
    return None


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _global_generators() -> list[Any]:
    """The objects behind `random.random`, `torch.rand` and `numpy.random.rand`."""
    found = [random.random.__self__, sys.modules["torch"].default_generator]  # type: ignore[attr-defined]
    if numpy_random := sys.modules.get("numpy.random"):
        found.append(numpy_random.mtrand._rand)
    return found


class RandomStates:
    """Those of the global generators and of an object's own, as they are now."""

    def __init__(self, owner: Any, without: Any = None) -> None:
        parts = [*_global_generators(), *(part for _, part in reachable(owner, without))]
        self.states = [(part, state) for part in parts if (state := _state(part)) is not None]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put them back for the time being."""
        latest = [(generator, _state(generator)) for generator, _ in self.states]
        try:
            for generator, state in self.states:
                _set_state(generator, state)
            yield
        finally:
            for generator, state in latest:
                _set_state(generator, state)


def own_states(owner: Any) -> dict[str, str]:
    """Return a digest for each generator that an object or a function holds, by its name."""
    from .cache_values import digest_of

    states = {name: _state(part) for name, part in reachable(owner)}
    return {name: digest_of(state) for name, state in states.items() if state is not None}


def random_states(owner: Any) -> str:
    """A digest of the owner's generators and the global ones."""
    from .cache_values import digest_of

    return digest_of([state for _, state in RandomStates(owner).states])


def seed_all() -> None:
    random.seed(0)
    sys.modules["torch"].default_generator.manual_seed(0)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(0)
