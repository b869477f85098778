"""What passes between a run and its child processes."""

import functools
from dataclasses import dataclass, field
from typing import Literal

from iobench.crops import Crop
from iobench.harness.requests import Cells
from iobench.harness.workload import Stacking
from iobench.items import DType, Shape
from iobench.results import CacheCheck, Sampler
from iobench.sources.source import Source
from iobench.system.limits import is_in_memory


@dataclass
class Entry:
    """A way to load, on the data that it is tried on."""

    loader: Literal["iobench", "library", "function", "nothing"]
    cells: Cells
    reader: str = ""
    """The library's name, or `module:function`."""
    original: Source | None = None
    """The items that this data was converted from."""
    whole: Source | None = None
    """The full dataset, for a steady measurement."""

    @functools.cached_property
    def can_be_cold(self) -> bool:
        return self.loader != "nothing" and not is_in_memory(self.cells.source.catalog.origin(0).path)


@dataclass
class Arena:
    entries: dict[str, Entry]
    crop: Crop
    stacking: Stacking
    batch_size: int
    sample_shape: Shape
    sample_dtype: DType
    sample_bytes: int
    dataset_arrays: int
    """How many arrays the whole dataset has, which decides what a loader can keep open."""
    shared_memory_bytes: int | None


@dataclass(frozen=True)
class Order:
    """One visit to a contender."""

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
    steady: Sampler | None = None
    cache_bytes: int = 0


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

    def add(self, other: "Timing") -> None:
        self.samples += other.samples
        self.seconds += other.seconds
        self.cpu_s += other.cpu_s
        self.disk_bytes = None if other.disk_bytes is None else (self.disk_bytes or 0) + other.disk_bytes
        self.waits_s += other.waits_s
        self.check = max(self.check, other.check, key=("verified", "unverified", "failed").index)

    @property
    def rate(self) -> float:
        return self.samples / self.seconds
