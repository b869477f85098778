"""The result of `iobench profile`, as it is stored. It shares its schema's version with that of `run`."""

from collections.abc import Mapping
from typing import Literal, Self

from iobench.results import CacheCheck, Contender, Fix, Machine, Record, Stored

Work = Literal["wait", "idle", "decode", "resample", "transform", "collate", "hand-over", "start"]
"""`wait` is for storage, and `idle` any other time off the CPU."""
Cause = Literal["none", "workers", "disk", "decode", "transform", "collate", "startup", "unknown"]
READING: tuple[Work, ...] = ("wait", "decode", "resample")
"""What another reader or format takes the place of."""


class LoaderSetup(Record):
    workers: int
    persistent: bool = False
    prefetch: int = 2
    one_thread: bool = False
    reads_ahead: bool = False
    """Whether it is an `iobench.Loader`, which loads during the step without workers."""
    contender: str = ""
    """What reads in place of the user's own lines."""


class LoaderFacts(Record):
    kind: Literal["DataLoader", "augmenter", "iterable", "dataset"]
    file: str
    line: int
    trainer: str
    dataset: str
    is_iterable: bool
    is_shuffled: bool
    samples: int | None
    batches: int | None
    batch_size: int | None
    start_method: str
    pins: bool
    has_gradients: bool
    setup: LoaderSetup


class Loop(Record):
    """The script's own training loop, on the rank that waits longest."""

    steps: int
    ranks: int
    wait_s: float
    """For each step, with its part of the epoch's start."""
    step_s: float
    fed_step_s: float
    """A step on a batch that was loaded beforehand, with no worker competing for the cores."""
    step_cpu_s: float
    first_batch_s: float
    epoch_start_s: float
    epoch_batches: float | None
    periods_s: list[float]
    """From one step to the next, in consecutive windows."""
    others_share: float
    """Of the time watched, in the loops of other loaders such as validation's."""
    training_loaders: int
    on_cuda: bool


class Cost(Record):
    file: str
    line: int
    name: str
    share: float
    waiting: bool
    parts_s: dict[Work, float]
    """For one batch."""

    @classmethod
    def of(cls, file: str, line: int, name: str, parts_s: Mapping[Work, float]) -> Self:
        is_waiting = 2 * (parts_s.get("wait", 0) + parts_s.get("idle", 0)) > sum(parts_s.values())
        return cls(file=file, line=line, name=name, share=0, waiting=is_waiting, parts_s=dict(parts_s))

    def seconds(self, *works: Work) -> float:
        return sum(seconds for work, seconds in self.parts_s.items() if work in works or not works)


class Pipeline(Record):
    """What was seen of the loader, in one process."""

    batch_samples: float
    batch_bytes: int
    sample_shape: list[int] | None
    """Of a sample's largest array, if that is always the same."""
    one_off_s: float
    helper_threads: float
    """The cores that libraries' own threads kept busy."""
    shared_file: str | None
    """One that was opened before the workers, which then share a position in it."""
    resamples_to: int | None
    is_sharded: bool = True


class Files(Record):
    folder: str
    suffixes: list[str]
    opened_per_sample: float
    held_open: int
    read_bytes_per_sample: float
    used_bytes_per_sample: float
    dataset_bytes: int
    is_lower_bound: bool
    warm_batch_s: float | None = None
    cold_batch_s: float | None = None
    cold_check: CacheCheck | None = None
    disk_bytes_per_sample: float | None = None
    why_not_cold: str = ""


class LoaderTrial(Record):
    setup: LoaderSetup
    periods_s: dict[int, float]
    """From one emulated step to the next, by round. Round 0 chose the finalists."""
    epoch_start_s: float


class ProfileStep(Fix):
    action: Literal[
        "workers", "persistent", "threads", "prefetch", "loader", "reader", "convert", "copy", "code"
    ]

    @property
    def is_shell(self) -> bool:
        return super().is_shell or self.command.startswith("export ")

    @property
    def basis(self) -> str:
        return "estimate" * (self.action == "code")


class ProfileVerdict(Record):
    bottleneck: Cause
    headline: str
    reason: str
    steps: list[ProfileStep] = []
    no_gain: list[str] = []
    remarks: list[str] = []


class ProfileMeasurements(Stored):
    kind: Literal["profile"] = "profile"
    subject: str
    machine: Machine
    loader: LoaderFacts
    loop: Loop | None = None
    step_time_s: float | None = None
    pipeline: Pipeline | None = None
    costs: list[Cost] = []
    files: Files | None = None
    trials: list[LoaderTrial] = []
    finalists: list[LoaderSetup] = []
    """Each builds on the one before, and the first on today's."""
    contenders: list[Contender] = []
    caveats: list[str] = []
    duration_s: float = 0

    @property
    def step_s(self) -> float | None:
        """What a step takes that never waits."""
        return self.step_time_s or (self.loop.fed_step_s if self.loop else None)

    def batch_s(self, *works: Work) -> float:
        """What one process spends on a batch."""
        return sum(cost.seconds(*works) - cost.seconds("start") * (not works) for cost in self.costs)

    def periods_s(self, setup: LoaderSetup) -> dict[int, float]:
        return next((trial.periods_s for trial in self.trials if trial.setup == setup), {})


class Profile(ProfileMeasurements):
    wait_share: float | None
    verdict: ProfileVerdict
