"""The result of `iobench run`, as it is stored. Fields may be added; none is ever removed or redefined."""

import json
import os
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from iobench.core.errors import Error, blame

SCHEMA = 1
_HIGH_LATENCY_S = 0.9e-3

Cache = Literal["cold", "warm", "steady"]
"""`steady` is the whole dataset, with whatever the cache holds of it in the long run."""
Basis = Literal["measured", "at_most", "forecast"]
CacheCheck = Literal["verified", "unverified", "failed"]
Sampler = Literal["shuffle", "replacement"]
Bottleneck = Literal["disk", "decode", "workers", "none", "unknown"]
Action = Literal["workers", "reader", "convert", "copy"]
Role = Literal["baseline", "library", "reader", "copy", "convert", "plain", "reading", "ceiling"]
"""`library`: another use of the format's library. `reader`: iobench on the files as they are. `plain`: a
conversion read by its format's own library. `ceiling`: a loader that reads nothing. `reading`, in earlier
results: the reading part of a user's function."""
CaveatKind = Literal[
    "reading-only",
    "no-cold",
    "cold-unverified",
    "lower-caches",
    "forecast",
    "no-scratch",
    "other-disk",
    "dropped",
    "unreadable",
    "masks",
    "sample",
    "outliers",
    "noisy",
    "unsettled",
    "credentials",
]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True)


class Machine(Record):
    system: str
    processor: str
    cpus: int
    cache_memory_bytes: int
    shared_memory_bytes: int | None
    file_system: str
    versions: dict[str, str]


class Storage(Record):
    """Measured on the dataset's own files, cold."""

    latency_s: float
    """Of one small read."""
    requests_per_s: float
    """Small reads, with many in flight."""
    bytes_per_s: float
    """Large reads, with many in flight."""
    is_remote: bool = False

    @property
    def is_high_latency(self) -> bool:
        return self.is_remote or self.latency_s > _HIGH_LATENCY_S

    @property
    def overlaps(self) -> bool:
        """Whether it serves several requests at a time, as a spinning disk does not."""
        return self.requests_per_s * self.latency_s > 2


class Scaling(Record):
    """iobench's reader on several nodes at once, cold."""

    nodes: int
    samples_per_s: float
    """Of all of them together."""
    machines: int


class DatasetFacts(Record):
    """Counts come from the whole dataset; all else from a random part of it, scaled up."""

    path: str
    items: int
    size_bytes: int
    formats: dict[str, int]
    dtypes: list[str]
    sample_rates: list[int]
    typical_shape: list[int]
    chunks: list[int] | None = None
    chunk_amplification: float | None = None
    """The bytes decoded for each byte wanted."""
    unseekable_share: float = 0
    group_rows: int = 0
    """In a table: how many rows are decoded to read one."""
    fields: int = 1
    is_size_estimated: bool = False
    trainer: str = ""
    """`nnU-Net` where the folder is that trainer's own, and so has to stay as it can load it."""
    in_memory: bool = False
    """Whether it lies on a file system such as tmpfs."""
    sample_items: int
    sample_bytes: int


class Workload(Record):
    crop: str
    batch_size: int
    workers: int
    baseline: str
    sampler: Sampler
    epoch_samples: int
    memory_bytes: int
    sample_bytes: int
    step_time_s: float | None = None
    gpus: int = 1
    sample_rate: int | None = None
    mono: bool = False
    resize: str | None = None
    """Of a random resized crop or, with a crop, of the whole picture before it."""
    assumed: list[str] = []
    """The fields above that no flag gave."""


class CostEstimate(Record):
    command: str
    files: int
    duration_s: float
    is_counted: bool = True
    """False where `files` is scaled up from a part of the items."""


class Contender(Record):
    name: str
    role: Role
    format: str
    reader: str
    size_bytes: int
    """The whole dataset on disk in this form."""
    code: str = ""
    """Python that loads this way, with `{workers}` to be filled in."""
    quote: CostEstimate | None = None
    plain_of: str | None = None
    dropped: str | None = None
    losses: list[str] = []
    """What the user no longer has after this fix."""
    is_remote: bool = False
    """Whether it reads from a URL. No cache stands between, so it has a cold figure alone."""
    reads_ahead: bool = False
    """Whether it loads during the step without workers, as `iobench.Loader` does."""

    @staticmethod
    def with_workers(code: str, workers: int) -> str:
        """Fill in the last `{workers}`. Any before it is a part of a path."""
        options = f"num_workers={workers}, persistent_workers=True" if workers else "num_workers=0"
        return options.join(code.rsplit("{workers}", 1))


class Repeat(Record):
    round: int
    samples: int
    seconds: float
    cpu_s: float
    disk_bytes: int | None


class Trial(Record):
    contender: str
    format: str
    reader: str
    baseline: bool
    cache: Cache
    workers: int
    samples_per_s: float
    low: float
    high: float
    """With `low`, the 90% interval."""
    disk_bytes_per_sample: float | None
    wanted_bytes_per_sample: int
    cpu_s_per_sample: float
    batch_latency_s: dict[str, float]
    """`p50`, `p95` and `p99` of the wait for a batch, scaled to the workload's batch size."""
    cache_check: CacheCheck
    """A failed cold trial was not cold: its figure is not used and not shown."""
    repeats: list[Repeat]
    is_slow: bool = False
    """One sample took so much time or memory that no more were loaded."""
    is_bound: bool = False
    """Not even that one was finished, so the rate is an upper bound."""
    is_screening: bool = False
    """A short look, perhaps with smaller batches, which only chose the finalists."""
    batch_size: int | None = None
    reclaim_s_per_sample: float = 0
    """In earlier results: what it took to free the pages that a cold sample loaded."""
    requests_per_sample: float | None = None
    """To a bucket. `disk_bytes_per_sample` is then what those brought."""


class CurvePoint(Record):
    contender: str
    format: str
    reader: str
    baseline: bool
    workers: int
    dataset_bytes: int
    """In the source's own format, so that contenders share one axis."""
    samples_per_s: float
    measured: bool
    cache: Cache | None = None
    """How a measured point was measured."""
    low: float | None = None
    high: float | None = None
    """With `low`, a forecast's range."""

    @classmethod
    def of(cls, contender: Contender, workers: int, size_bytes: float, rate: float, **more: Any) -> Self:
        return cls(
            contender=contender.name,
            format=contender.format,
            reader=contender.reader,
            baseline=contender.role == "baseline",
            workers=workers,
            dataset_bytes=round(size_bytes),
            samples_per_s=rate,
            measured="cache" in more,
            **more,
        )


class Emulation(Record):
    """In earlier results: a loader that fed a sleep of the step's length."""

    contender: str
    workers: int
    cache: Cache
    utilisation: float


class Outlook(Record):
    """One way of loading, at the dataset's full size."""

    contender: str
    workers: int
    samples_per_s: float
    """What the loader alone can deliver."""
    low: float | None = None
    high: float | None = None
    """With `low`, the interval of a measured rate, or the range of a forecast."""
    measured: bool
    """False where this mixes cold and warm figures by a forecast."""
    cached_share: float
    epoch_s: float
    limit_step_s: float
    """A training step shorter than this outruns the loader."""
    utilisation: float | None = None
    wait_s: float | None = None
    """For each step. Like `utilisation`, known only with a step time."""
    is_bound: bool = False
    """Whether it was too slow to finish a sample, and so is slower than this."""


class Fix(Record):
    action: str
    title: str
    basis: Basis
    speedup: float
    """Over the state after the fix before: of training if the step time is known, or else of loading."""
    low: float
    high: float
    total_speedup: float
    command: str
    """A shell line for `convert` and `copy`, and Python for the rest."""
    code: str = ""
    """After a shell line, the Python that loads its result."""
    details: list[str] = []
    is_least: bool = False
    """Whether the state before was too slow to finish a sample."""

    @model_validator(mode="before")
    @classmethod
    def _with_basis(cls, fields: Any) -> Any:
        """Earlier results have none. A profile's readers and conversions were modelled then, not run."""
        if not isinstance(fields, dict) or "basis" in fields:
            return fields
        if isinstance(after := fields.get("after"), dict):
            return {**fields, "basis": "measured" if after.get("measured") else "forecast"}
        bases = {"code": "at_most", "reader": "forecast", "convert": "forecast", "copy": "forecast"}
        return {**fields, "basis": bases.get(fields.get("action", ""), "measured")}

    @property
    def is_shell(self) -> bool:
        return self.action in ("convert", "copy")


class RunFix(Fix):
    action: Action
    after: Outlook


AnyFix = TypeVar("AnyFix", bound=Fix)


class Verdict(Record, Generic[AnyFix]):
    bottleneck: str
    headline: str
    reason: str
    steps: list[AnyFix] = []
    """The fixes, cheapest first."""
    remarks: list[str] = []
    """What only the user can decide."""


class RunVerdict(Verdict[RunFix]):
    bottleneck: Bottleneck
    now: Outlook | None = None
    code: str = ""
    """Where today's loader fails, Python that loads the data."""


class Caveat(Record):
    kind: CaveatKind
    text: str


class Stored(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    kind: str

    def to_json(self) -> str:
        return json.dumps(self.model_dump(by_alias=True), indent=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_text(self.to_json() + "\n")
        except OSError as error:
            raise blame(str(path), error) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls.of_stored(read_stored(path), str(path))

    @classmethod
    def of_stored(cls, stored: dict[str, Any], path: str) -> Self:
        if stored["kind"] != (kind := cls.model_fields["kind"].default):
            raise Error(f"{path}: is a result of iobench {stored['kind']}, not of iobench {kind}")
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            first = error.errors()[0]
            raise Error(
                f"{path}: is not a whole result: {'.'.join(map(str, first['loc']))}: {first['msg']}"
            ) from None


def read_stored(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        stored = json.loads(Path(path).read_bytes())
        if stored["schema"] > SCHEMA:
            raise Error(
                f"{path}: has schema {stored['schema']}, and this iobench reads up to {SCHEMA}; upgrade it"
            )
        return {"kind": "run", **stored}
    except OSError as error:
        raise blame(str(path), error) from error
    except (KeyError, TypeError, ValueError):
        raise Error(f"{path}: is not a result file of iobench run --json") from None


class Measurements(Stored):
    """All that a verdict is drawn from."""

    kind: Literal["run"] = "run"
    machine: Machine
    dataset: DatasetFacts
    workload: Workload
    contenders: list[Contender]
    trials: list[Trial]
    curve: list[CurvePoint] = []
    emulations: list[Emulation] = []
    storage: Storage | None = None
    scaling: list[Scaling] = []
    rest_s_per_sample: float | None = None
    """In earlier results: what the user's own function spent beyond reading."""
    caveats: list[Caveat] = []
    duration_s: float = 0


class Result(Measurements):
    verdict: RunVerdict
