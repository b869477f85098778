"""What every kind of stand-in provides."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

Floats = NDArray[np.float32]


class Kind(BaseModel):
    """A kind of dataset. Its fields are the settings that a recipe may give."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    default_count: ClassVar[int]

    @abstractmethod
    def item_bytes(self) -> float:
        """The mean size of an item on disk, which turns a size into a count."""

    @abstractmethod
    def run_flags(self) -> list[str]:
        """The flags of `iobench run` that read the data as its trainer does."""

    @abstractmethod
    def write(self, folder: Path, count: int, rng: np.random.Generator) -> Iterator[int]:
        """Write `count` items, and yield now and then how many are done."""


def ordered(span: tuple[float, float]) -> tuple[float, float]:
    if span[0] > span[1]:
        raise ValueError("give the lower end first")
    return span


def excerpt(bank: Floats, length: int, rng: np.random.Generator) -> Floats:
    """Cut `length` rows from a random place, since drawing fresh numbers is slower than the disk."""
    if length <= len(bank) // 2:
        start = int(rng.integers(len(bank) - length))
        return bank[start : start + length]
    step = len(bank) // 2
    return np.concatenate([excerpt(bank, min(step, length - done), rng) for done in range(0, length, step)])
