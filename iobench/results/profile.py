"""The result of `iobench profile`, as it is stored. It shares its schema's version with that of `run`."""

from typing import Literal

from iobench.probe.variants import shifts_changes
from iobench.results import CacheCheck, Contender, Fix, Machine, Record, Stored, Verdict

Work = Literal[
    "wait", "idle", "decode", "resample", "transform", "collate", "hand-over", "start", "sampler", "list"
]
"""`wait` is for storage, `idle` any other time off the CPU, and `list` is listing a folder."""
Cause = Literal["none", "workers", "disk", "decode", "transform", "collate", "startup", "sampler", "unknown"]
Phase = Literal["step", "wait", "validation", "validation_wait", "other"]


class Call(Record):
    """A function, and the line that calls it."""

    file: str
    line: int
    module: str
    name: str
    """Qualified, as in `Clips.load`."""


class Draft(Call):
    """A call of Pillow's `open`, whose JPEGs are decoded at a reduced scale."""

    side: int
    """The least that their shorter side may then be."""
    distance: float
    """How far that moves the resized pixels on average, out of 255."""
    objection: str = ""
    """Why it may change more than that."""


class LoaderSetup(Record):
    workers: int
    persistent: bool = False
    prefetch: int = 2
    one_thread: bool = False
    """Whether each worker limits OpenMP, BLAS and OpenCV to one thread."""
    pins: bool = False
    whole_batches: bool = False
    """Whether the dataset is indexed with a batch's indices at once."""
    keeps_iterator: bool = False
    """In place of `next(iter(loader))` at each step."""
    on_thread: bool = False
    """Whether a thread loads the next batch during the step."""
    cached: Call | None = None
    """The call that `iobench.cached` serves."""
    draft: Draft | None = None
    reads_ahead: bool = False
    """Whether it is an `iobench.Loader`."""
    contender: str = ""
    """In an earlier result, what was to read in place of the user's own lines."""

    @property
    def saves_work(self) -> bool:
        """Whether a sample costs less, rather than being loaded elsewhere."""
        return bool(self.cached or self.draft)


class LoaderFacts(Record):
    kind: Literal["DataLoader", "augmenter", "iterable", "dataset", "function", "queue", "loop", "keras"]
    """`loop` reads in the loop's body."""
    file: str
    line: int
    """Where a DataLoader is made, in the user's own code if that is on the stack."""
    trainer: str = ""
    """The package that makes it for the user, such as `transformers`."""
    dataset: str = ""
    is_iterable: bool = False
    is_shuffled: bool = False
    samples: int | None = None
    batches: int | None = None
    batch_size: int | None = None
    start_method: str = ""
    pins: bool = False
    has_gradients: bool = True
    """False for a validation loader."""
    setup: LoaderSetup = LoaderSetup(workers=0)
    taken: Call | None = None
    """The user's line that takes each batch, and the function that gives it."""
    flags: dict[str, str] = {}
    """The script's argparse options, as `{"workers": "--workers"}`."""


class Rank(Record):
    rank: int
    wait_s: float
    compute_s: float
    """Of a step, outside the backward pass, in which the ranks wait for each other."""


class Loop(Record):
    """The script's own training loop, on the rank that waits longest."""

    steps: int
    ranks: int
    wait_s: float
    """For each step, with its part of the epoch's start. Time in which a device works is left out."""
    step_s: float
    fed_step_s: float
    """The least that a step could take."""
    step_cpu_s: float
    first_batch_s: float
    epoch_start_s: float
    epoch_batches: float | None
    periods_s: list[float]
    """From one step to the next, in consecutive windows."""
    others_share: float
    """Of the time watched, in validation."""
    training_loaders: int
    on_cuda: bool
    each_rank: list[Rank] = []
    wall_s: float | None = None
    """The wall clock for each step, with its part of validation and all else."""
    contention_s: float = 0
    """How long a step waits for a core that the loader holds."""
    unseen: list[str] = []
    """What did not happen while it was watched, such as `validation`."""
    debug_switches: list[str] = []


class Cost(Record):
    file: str
    line: int
    name: str
    share: float
    waiting: bool
    parts_s: dict[Work, float]
    """For one batch."""
    same_file: str = ""
    """The one file that this line reads for every sample."""
    builds: bool = False
    """Whether its time goes to making an object."""

    def seconds(self, *works: Work) -> float:
        return sum(seconds for work, seconds in self.parts_s.items() if work in works or not works)


class StepCost(Record):
    """A line of the training thread, outside its waits for batches."""

    file: str
    line: int
    name: str
    share: float
    """Of the wall clock."""
    kind: Literal["model", "device", "host", "saving", "sleep", "ranks"]
    """`model` includes the optimizer. `device` waits for queued work, and `ranks` for each other."""


class Problem(Record):
    kind: str
    text: str


class Pipeline(Record):
    """What was seen of the loader, in one process."""

    batch_samples: float
    batch_bytes: int
    sample_shape: list[int] | None
    """Of a sample's largest array, if that is always the same."""
    one_off_s: float = 0
    helper_threads: float
    """The cores that libraries' own threads kept busy."""
    shared_file: str | None
    """One that was opened before the workers, which then share a position in it."""
    resamples_to: int | None = None
    is_sharded: bool = True
    batch_arrays: int = 0
    decodes_all: bool = False
    """Whether each worker of a stream does the work of all."""
    cacheable: Call | None = None
    """The outermost costly call whose result repeats."""
    cached_sample_bytes: float = 0
    draftable: Draft | None = None


class Obstacle(Record):
    """A setup that was not tried, as it would change the samples or cannot be swapped in."""

    setup: LoaderSetup
    text: str
    code: str = ""
    is_wrong: bool = False
    """Whether it would change the samples, unless the user first does as `text` says."""


class CacheCost(Record):
    size_bytes: int
    first_epoch: float
    """Its length, over that of today's epochs."""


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
    example: str = ""
    """The file that is read most."""
    as_source: list[str] = []
    """Where these are arrays that iobench reads: their path, and the flags that describe a sample."""


class LoaderTrial(Record):
    setup: LoaderSetup
    periods_s: dict[int, float]
    """The wall clock for each step, by round. Round 0 chose the finalists."""
    epoch_start_s: float = 0


class ProfileFix(Fix):
    action: Literal[
        "workers", "persistent", "threads", "prefetch", "pin", "ahead", "iterator", "batches", "cache",
        "draft", "loader", "reader", "convert", "copy", "code",
    ]  # fmt: skip


class ProfileVerdict(Verdict[ProfileFix]):
    bottleneck: Cause
    no_gain: list[str] = []


class ProfileMeasurements(Stored):
    kind: Literal["profile"] = "profile"
    subject: str
    machine: Machine
    loader: LoaderFacts
    loop: Loop | None = None
    step_time_s: float | None = None
    pipeline: Pipeline | None = None
    phases: dict[Phase, float] = {}
    """Shares of the wall clock."""
    costs: list[Cost] = []
    step_costs: list[StepCost] = []
    problems: list[Problem] = []
    obstacles: list[Obstacle] = []
    idle_workers: int = 0
    cache_cost: CacheCost | None = None
    cache_folder: str = ""
    sources: dict[str, str] = {}
    """The SHA-256 of each of the user's files that loading runs."""
    files: Files | None = None
    trials: list[LoaderTrial] = []
    finalists: list[LoaderSetup] = []
    """Each builds on the one before, and the first on today's."""
    contenders: list[Contender] = []
    caveats: list[str] = []
    duration_s: float = 0

    def batch_s(self, *works: Work) -> float:
        """What one process spends on a batch."""
        return sum(cost.seconds(*works) for cost in self.costs)

    def periods_s(self, setup: LoaderSetup) -> dict[int, float]:
        return next((trial.periods_s for trial in self.trials if trial.setup == setup), {})


class Profile(ProfileMeasurements):
    wait_share: float | None
    verdict: ProfileVerdict
    advised: LoaderSetup | None = None
    """With all of the measured fixes, as `iobench apply` keeps it in force."""

    @property
    def can_be_applied(self) -> bool:
        """`apply` moves no stream into or out of workers or threads, as it could not move it back."""
        today, advised = self.loader.setup, self.advised
        if advised is None or self.step_time_s is not None:
            return False
        return not (self.loader.is_iterable and shifts_changes(dict(today), dict(advised)))
