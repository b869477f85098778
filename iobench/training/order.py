"""The Loader's own order: which samples make up each step of an epoch."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from iobench.core.items import Array

# Lengths within these ratios count as alike, so that batches differ from epoch to epoch.
_JITTER, _CLASS_RATIO = 0.1, 1.05


Samples: TypeAlias = Array | range


class StepSize(NamedTuple):
    batch_size: int
    batch_length: int
    """The total length of a batch. Unless it is 0, it replaces the batch size."""
    ranks: int

    @property
    def samples(self) -> int:
        return self.batch_size * self.ranks


class Steps(NamedTuple):
    """The ranks deal each step's samples among them."""

    samples: Samples
    starts: Samples
    """Where each step starts in `samples`, and then where the last one ends."""

    @property
    def total(self) -> int:
        return len(self.starts) - 1

    def after(self, step: int) -> Samples:
        return self.samples[self.starts[min(step, self.total)] :]

    def share(self, step: int, rank: int, ranks: int) -> list[int]:
        """Return a rank's samples of a step. Repeats fill up a step that does not divide among the ranks."""
        samples = np.asarray(self.samples[self.starts[step] : self.starts[step + 1]])
        if len(samples) % ranks:
            samples = np.resize(samples, len(samples) + -len(samples) % ranks)
        return samples[rank::ranks].tolist()  # type: ignore[no-any-return]


def count_steps(samples: int, step: int, *, drop_last: bool) -> int:
    return samples // step if drop_last else -(-samples // step)


@dataclass(frozen=True)
class Order:
    shuffle: bool
    lengths: Array | None = None
    """Of all samples, where batches are to hold similar ones."""

    def describe(self) -> str:
        order = "shuffled" if self.shuffle else "in order"
        if self.lengths is None:
            return order
        return f"{order}, by the lengths {xxhash.xxh32_hexdigest(self.lengths.astype(np.float64).tobytes())}"

    def count(self, samples: int, size: StepSize, *, drop_last: bool) -> int:
        if size.batch_length:
            return len(self._by_total_length(np.arange(samples), size))
        return count_steps(samples, size.samples, drop_last=drop_last)

    def steps(self, samples: Samples, size: StepSize, rng: np.random.Generator, *, drop_last: bool) -> Steps:
        """Divide samples that are shuffled already. Stored states depend on each draw that this makes."""
        if size.batch_length:
            steps = self._by_total_length(np.asarray(samples), size)
            if self.shuffle:
                rng.shuffle(steps)
            return Steps(np.concatenate([np.arange(0), *steps]), np.cumsum([0, *map(len, steps)]))
        if self.lengths is not None:
            samples = self._by_length(np.asarray(samples), size.samples, rng)
        count = count_steps(len(samples), size.samples, drop_last=drop_last)
        return Steps(samples, range(0, count * size.samples + 1, size.samples))

    def _by_length(self, samples: Array, step: int, rng: np.random.Generator) -> Array:
        """The rest is split off first, or drop_last would always drop the shortest."""
        assert self.lengths is not None
        samples, rest = np.split(samples, [len(samples) - len(samples) % step])
        jittered = self.lengths[samples] * (1 + _JITTER * self.shuffle * rng.random(len(samples)))
        steps = list(samples[np.argsort(-jittered, kind="stable")].reshape(-1, step))
        if self.shuffle:
            rng.shuffle(steps)
        return np.concatenate([*steps, rest])

    def _by_total_length(self, samples: Array, size: StepSize) -> list[Array]:
        """Items trade places only within fixed classes of length, so each epoch has as many batches."""
        assert self.lengths is not None
        lengths = np.maximum(self.lengths[samples], 1)
        classes = (np.log(lengths) / np.log(_CLASS_RATIO)).astype(np.int64)
        longest = np.ones(classes.max(initial=0) + 1)
        np.maximum.at(longest, classes, lengths)
        places, steps, start = np.argsort(-classes, kind="stable"), [], 0
        while start < len(samples):
            step = size.ranks * max(1, int(size.batch_length // longest[classes[places[start]]]))
            steps.append(samples[places[start : start + step]])
            start += step
        return steps
