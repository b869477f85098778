"""What passes between a run and its trial process."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from iobench.core.errors import Error
from iobench.core.urls import redacted


class WrongOutputError(Error):
    """A contender's samples are not the source's, so its speed means nothing."""


class Data(ABC):
    """What a trial's code finds under the name `data`. It is pickled to the trial process."""

    is_remote = False

    @abstractmethod
    def prepare(self) -> None:
        """Do once, outside any timer, what a real loader has done by its second epoch."""

    @abstractmethod
    def release(self) -> None:
        """Close all files, as mapped pages cannot be evicted."""

    def enter(self) -> None:  # noqa: B027
        """Called in a trial's own process, before its code runs."""


@dataclass(frozen=True)
class TrialSettings:
    code: str
    """Python that makes a `dataset` and a `loader`."""
    mode: Literal["first sample", "check", "continuous", "epochs", "cold"]
    """`continuous` is timed between batches, `epochs` between epochs, and `cold` evicts before each epoch."""
    seconds: float
    first_stop_from_s: float = 0
    """A first batch or epoch that is this long counts, as its one-off costs are small beside it."""
    collects_garbage: bool = False
    """As a trainer does. A full collection goes through all of torch's objects, so screening skips it."""
    warm_up_turns: int = 1
    """The least that is discarded. In a turn, each worker delivers one batch."""
    evicted: list[str] = field(default_factory=list)
    settling_bytes: float = 0
    """The clock starts once the storage has delivered this much, or all comes from the cache."""
    settling_samples: int = 0
    settling_s: float = 0
    """After this it starts anyway."""
    slow_from_s: float = 0


@dataclass
class Timing:
    samples: int = 0
    seconds: float = 0
    cpu_s: float = 0
    disk_bytes: int | None = 0
    requests: int = 0
    waits_s: list[float] = field(default_factory=list)
    """For each batch, the wait divided by its samples."""
    resident: float | None = None
    """The most that an eviction left in the cache, as a share."""
    is_settled: bool = True
    growth_bytes: int = 0
    is_bound: bool = False

    def add(self, other: "Timing") -> None:
        self.samples += other.samples
        self.seconds += other.seconds
        self.cpu_s += other.cpu_s
        self.requests += other.requests
        self.disk_bytes = None if other.disk_bytes is None else (self.disk_bytes or 0) + other.disk_bytes
        self.waits_s += other.waits_s
        self.is_bound |= other.is_bound

    @property
    def rate(self) -> float:
        return self.samples / self.seconds

    def is_slow(self, settings: TrialSettings) -> bool:
        """Of a first sample: whether it is unfit for trials."""
        return self.is_bound or self.seconds > settings.slow_from_s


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
