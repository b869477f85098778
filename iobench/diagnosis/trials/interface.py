"""What trials know of a contender, and what passes between a run and its trial process."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from iobench.core.errors import Error
from iobench.core.urls import redacted
from iobench.results import CacheCheck, Sampler


class WrongOutputError(Error):
    """A contender's samples are not the source's, so its speed means nothing."""


class BatchSource(ABC):
    """Anything that serves batches. It is pickled to the trial process, and may be forked there.

    A request stands for one sample, and only the batch source knows what it is.
    """

    batch_size: int
    sample_bytes: int
    can_be_cold = False
    is_remote = False
    """Whether every read is a request, so that a pass is neither warm nor can be made colder."""
    is_high_latency = False
    overlaps = False
    """Whether a batch's requests are in flight together. On far storage its size then decides the rate."""
    reads_ahead = False
    """Whether its batches go through `iobench.Loader`, and not torch's DataLoader."""
    stored_share: float = 1
    """What a sample takes on the disk, as a share of `sample_bytes`."""
    may_repeat = True
    """Whether a request that comes again within a pass costs what it would in training."""

    @abstractmethod
    def __len__(self) -> int:
        """Return how many requests there are that share no data."""

    @abstractmethod
    def draw(self, count: int, generator: np.random.Generator, share: float = 1) -> list[Any]:
        """Return up to `count` of them, from the first `share`."""

    @abstractmethod
    def load(self, requests: Sequence[Any]) -> Sequence[Any]: ...

    @abstractmethod
    def collate(self, samples: Any) -> Any: ...

    def prepare(self) -> None:  # noqa: B027
        """Do once, outside any timer, what a real loader has done by its second epoch."""

    def warm_up(self) -> None:  # noqa: B027
        """Import and compile what loading needs, once for all trials."""

    def check(self) -> None:  # noqa: B027
        """Raise `WrongOutputError` unless a few samples are right."""

    def release(self, *, mappings: bool) -> None:  # noqa: B027
        """Forget what a loader of the whole dataset would have lost, and mappings before an eviction."""

    def files(self, requests: list[Any]) -> list[str]:
        """Return what to evict so that these requests are cold."""
        return []

    def whole_dataset(self, sampler: Sampler, generator: np.random.Generator) -> tuple[int, Iterator[Any]]:
        """Serve the whole dataset from now on. Return an epoch's length, and requests without end."""
        raise NotImplementedError


@dataclass(frozen=True)
class TrialSettings:
    """How to measure a contender once."""

    contender: str
    workers: int
    seed: int
    seconds: float
    cold: bool = False
    check: bool = False
    share: float = 1
    """Of the sample's cells."""
    rest_cpu_s: float = 0
    rest_idle_s: float = 0
    """With `rest_cpu_s`, what each sample is charged in place of the user's augmentation."""
    step_s_per_sample: float = 0
    slow_from_s: float = 0
    steady: Sampler | None = None
    cache_bytes: int = 0
    is_probe: bool = False
    """Load one sample, for at most `seconds`."""


@dataclass
class Timing:
    samples: int = 0
    seconds: float = 0
    cpu_s: float = 0
    disk_bytes: int | None = 0
    waits_s: list[float] = field(default_factory=list)
    """For each batch, the wait divided by its samples."""
    check: CacheCheck = "verified"
    is_settled: bool = True
    growth_bytes: int = 0
    is_bound: bool = False
    reclaim_s: float = 0
    requests: int = 0

    def add(self, other: "Timing") -> None:
        self.samples += other.samples
        self.seconds += other.seconds
        self.cpu_s += other.cpu_s
        self.reclaim_s += other.reclaim_s
        self.requests += other.requests
        self.disk_bytes = None if other.disk_bytes is None else (self.disk_bytes or 0) + other.disk_bytes
        self.waits_s += other.waits_s
        self.is_bound |= other.is_bound
        self.check = max(self.check, other.check, key=("verified", "unverified", "failed").index)

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


def is_slow(probed: Timing, settings: TrialSettings) -> bool:
    return probed.is_bound or probed.seconds > settings.slow_from_s


@dataclass(frozen=True)
class Failure:
    reason: str
    is_wrong: bool = False
    """Whether the contender gave wrong samples, where others gave none."""
    is_late: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        last_line = ["no message", *filter(None, redacted(str(error)).strip().splitlines())][-1]
        if isinstance(error, WrongOutputError):
            return cls(last_line, is_wrong=True)
        return cls(f"{type(error).__name__}: {last_line}")
