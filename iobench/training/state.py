"""A Loader's `state_dict()`: a flat dict of numbers and texts, with a version."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from iobench.core.errors import UsageError
from iobench.training.draws import epoch_entropy
from iobench.training.randomness import States

VERSION = 2
_VERSION_1_FIELDS = ("seed", "epoch", "position", "samples", "batches", "ranks")
_AS_JSON = ("generators", "drawn_from", "step_size", "earlier", "counters")


@dataclass(frozen=True)
class State:
    epoch: int
    position: int = 0
    """Steps of the Loader's own order, or what a sampler has yielded. At 0 the epoch has not begun."""
    seed: int | None = None
    """The seed of later epochs. Without one they draw from torch."""
    is_seed_given: bool = False
    entropy: int | None = None
    """The seed of this epoch's crops and buckets."""
    generators: States = field(default_factory=dict)
    """The current states of the generators that later epochs draw from."""
    rank: int | None = None
    """The rank that saved it, where each has samples of its own."""
    is_for_all_ranks: bool = True
    ranks: int = 1

    # The rest describes an epoch that has begun.
    samples: int | None = None
    batches: int | None = None
    data: str | None = None
    """The dataset's fingerprint. Version 1 has none."""
    order: str | None = None
    drawn_from: States = field(default_factory=dict)
    """The generators that the epoch's order was drawn from, as they were before."""
    step_size: list[int] | None = None
    earlier: list[list[int]] = field(default_factory=list)
    """For each earlier run of this epoch with another step size, that size and the steps that it did."""
    sampler_epoch: int | None = None
    counters: dict[str, int] = field(default_factory=dict)
    """The sampler's whole numbers that had changed by the start of the epoch."""
    digest: int | None = None
    """Of all that the sampler has yielded."""

    @property
    def is_at_end(self) -> bool:
        return self.position == self.batches

    def to_dict(self) -> dict[str, Any]:
        values = {
            name: json.dumps(value) if name in _AS_JSON else value for name, value in vars(self).items()
        }
        return {"version": VERSION, **values}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "State":
        try:
            if stored["version"] == 1:
                numbers: dict[str, Any] = {name: int(stored[name]) for name in _VERSION_1_FIELDS}
                return cls(
                    **numbers, is_seed_given=True, entropy=epoch_entropy(numbers["seed"], numbers["epoch"])
                )
            if stored["version"] == VERSION:
                values = {spec.name: stored[spec.name] for spec in dataclasses.fields(cls)}
                return cls(**values | {name: json.loads(values[name]) for name in _AS_JSON})
        except (KeyError, TypeError, ValueError):
            pass
        raise UsageError("this is not a state_dict() of an iobench.Loader, or it is of a later iobench")

    def refusal(self, cause: str) -> UsageError:
        return UsageError(
            f"the Loader's state was saved in the middle of epoch {self.epoch}, and cannot be resumed "
            f"exactly: {cause}. To give up the rest of that epoch, go on with set_epoch({self.epoch + 1})"
        )
