"""The contenders of a run, starting with those that read the files as they are."""

import math
from dataclasses import dataclass, field

import numpy as np

from iobench.conversion.settings import Settings
from iobench.core.crops import Crop
from iobench.core.errors import UsageError
from iobench.diagnosis.contenders.replay import Replay
from iobench.diagnosis.contenders.requests import Cells
from iobench.diagnosis.contenders.samples import Samples
from iobench.diagnosis.contenders.workload import Batching
from iobench.formats.audio.adapted import adapt
from iobench.formats.base import FIELD, SAMPLE, Library
from iobench.reading.source import Source
from iobench.results import Caveat, Contender, Role, Storage, Workload
from iobench.storage.eviction import evict
from iobench.storage.pools import DESCRIPTORS, LIBRARY_HANDLES
from iobench.survey.summary import Survey

SAMPLE_BYTES = 400 * 10**6
_ENOUGH_CELLS = 64
_RATES_SEEN = 256
_WIDE_ITEMS, _WIDE_BYTES = 64, 8 * 10**9
_NO_AFFINE = (
    "Samples are plain tensors on the stored grid, without the affine: transforms that need orientation or "
    "spacing have to take it from iobench.open(path).attrs(key)."
)
_NO_LABELS = "Samples come without labels until the Dataset gets label=NAME; iobench inspect lists the names."
READER, LOADER = "iobench", "iobench.Loader"
OWN_READ = "plain-read"
CEILING = "nothing (the DataLoader's ceiling)"


def libraries_of(survey: Survey) -> list[Library]:
    arrays, positions = survey.arrays, survey.positions[:200].tolist()
    formats = [
        origin.format
        for origin in arrays.fs.concurrency(arrays.path, "origins").each(arrays.catalog.origin, positions)
    ]
    names = [format.name for format in formats]
    formats.sort(key=lambda format: -names.count(format.name))
    distinct = {format.name: format for format in formats}.values()
    return list({library.name: library for format in distinct for library in format.libraries()}.values())


def best_library(source: Source) -> Library:
    libraries = source.catalog.origin(0).format.libraries()
    return next((library for library in libraries[::-1] if library.usage), libraries[0])


@dataclass
class Contenders:
    survey: Survey
    whole_survey: Survey
    """Also of what is converted but not timed, such as coordinates and outliers."""
    samples: Samples
    workload: Workload
    batching: Batching
    sample: Source
    sample_bytes: int
    dataset_bytes: int
    records: dict[str, Contender] = field(default_factory=dict)
    replays: dict[str, Replay] = field(default_factory=dict)
    caveats: list[Caveat] = field(default_factory=list)
    conversions: dict[str, Settings] = field(default_factory=dict)
    is_size_estimated: bool = False
    storage: Storage | None = None

    def __post_init__(self) -> None:
        self.source, self.crop = self.survey.source, self.batching.crop
        self.format = "+".join(list(self.survey.formats)[:3])
        self.unmeasured_factor = self.dataset_bytes / max(1, self.survey.size_on_disk_bytes)
        self.data_file = self.sample.catalog.origin(0).path
        stored = self.survey.arrays.describe(self.survey.positions[:_RATES_SEEN].tolist())
        self.stored_rates = sorted({array.info.sample_rate or 0 for array in stored} - {0})
        self.dataset_losses = [_NO_AFFINE] * (b'"affine": ' in self.survey.attrs.blob)
        self.dataset_losses += [_NO_LABELS] * bool(self.survey.arrays.catalog.labels.keys() - {SAMPLE, FIELD})
        changes = self.batching.changes
        self.changes_audio = any(
            adapt(array, changes.sample_rate, changes.mono) is not array for array in stored
        )

    @property
    def is_high_latency(self) -> bool:
        return bool(self.storage and self.storage.is_high_latency)

    def as_read(self, arrays: Source) -> Source:
        return arrays.as_rows() if self.source.options.rows else arrays

    def cells(self, source: Source, *, one_per_item: bool = False) -> Cells:
        return Cells.of(source, self.crop, self.samples.fields, one_per_item=one_per_item)

    def _source_cells(self, *, one_per_item: bool) -> Cells:
        """The sample if it has room for enough cold reads, or else more of the originals."""
        cells = self.cells(self.as_read(self.sample), one_per_item=one_per_item)
        survey = self.survey
        if len(cells) >= _ENOUGH_CELLS and self.sample.count > self.samples.fields:
            return cells
        count = max(
            self.sample.count,
            min(_WIDE_ITEMS, int(np.cumsum(survey.sizes_bytes()).searchsorted(_WIDE_BYTES))),
        )
        if not survey.facts["seekable"].all():
            count = self.sample.count
        wide = self.source.whole_arrays().take(
            np.sort(survey.positions[: count - count % self.samples.fields])
        )
        return self.cells(self.as_read(wide), one_per_item=one_per_item)

    def add(self, name: str, role: Role, replay: Replay, **facts: object) -> None:
        defaults = {
            "format": self.format,
            "reader": replay.reader or "iobench",
            "size_bytes": self.dataset_bytes,
            "is_remote": replay.is_remote,
        }
        self.records[name] = Contender.model_validate({"name": name, "role": role, **defaults, **facts})
        self.replays[name] = replay
        replay.is_high_latency = self.is_high_latency and role not in ("copy", "ceiling")
        # Audio is delivered as float32, whatever is stored.
        widths = np.where(
            self.survey.facts["sample_rate"], 4 * self.survey.elements(), self.survey.sizes_bytes()
        )
        delivered_bytes = widths.sum() * self.survey.scale * self.unmeasured_factor
        replay.stored_share = min(1, self.records[name].size_bytes / max(1, delivered_bytes))

    def code(self, path: str, options: dict[str, object], *, reads_ahead: bool = False) -> str:
        workload, crop = self.workload, self.crop
        arguments = {"crop": str(crop) if crop.seconds else crop.lengths} if crop != Crop() else {}
        if workload.sampler == "replacement":
            options = {**options, "length": workload.epoch_samples}
        changes = {name: value for name, value in vars(self.batching.changes).items() if value}
        source = repr(path)
        if patterns := self.samples.patterns:
            opened = (
                f"\n    {name!r}: iobench.open({path!r}, pattern={p!r})," for name, p in patterns.items()
            )
            source = f"{{{''.join(opened)}\n}}"
            options = {name: value for name, value in options.items() if name != "pattern"}
        listed = "".join(f", {name}={value!r}" for name, value in {**arguments, **changes, **options}.items())
        collate = {"stack": "iobench.collate", "pad": "iobench.pad_collate", "list": "list"}[
            self.batching.stacking
        ]
        if reads_ahead:
            collating = f", collate_fn={collate}" * (collate != "iobench.collate")
            return (
                f"import iobench\ndataset = iobench.Dataset({source}{listed})\n"
                f"loader = iobench.Loader(dataset, batch_size={workload.batch_size}{collating})"
            )
        return (
            f"import iobench, torch\ndataset = iobench.Dataset({source}{listed})\n"
            "loader = torch.utils.data.DataLoader(\n    dataset, "
            f"batch_size={workload.batch_size}, shuffle=True, "
            f"collate_fn={collate},\n    {{workers}})"
        )

    def add_readers(self, *, steady: bool) -> None:
        baseline, libraries = self.workload.baseline, libraries_of(self.survey)
        names = [library.name for library in libraries] or [OWN_READ]
        is_function = ":" in baseline
        if not is_function and baseline not in names:
            raise UsageError(
                f"{baseline!r} does not read {self.format}; the baseline "
                f"is {', '.join(names)} or module:function"
            )
        is_audio = bool(self.survey.typical()[0].sample_rate)
        cells = self._source_cells(one_per_item=False)
        # Audio libraries decode, and users' functions may read, a whole file for each sample.
        rereads = (is_audio or is_function) and not self.source.options.rows and self.source.count > 1
        file_cells = self._source_cells(one_per_item=True) if rereads else cells
        whole = self.source if steady else None
        replay = Replay(
            self.batching, "function" if is_function else "library", file_cells, baseline, whole=whole
        )
        self.add(
            baseline,
            "baseline",
            replay,
            code="options = dict({workers})\n# DataLoader(dataset, ..., **options)",
        )
        if is_function:
            self.add(f"{names[0]} alone", "reading", Replay(self.batching, "library", file_cells, names[0]))
        for library in libraries:
            if library.usage and library.name != baseline and not replay.is_remote:
                self.add(
                    library.name,
                    "library",
                    Replay(self.batching, "library", file_cells, library.name),
                    code=library.usage,
                )
        code = self.code(self.source.path, self.source.options.given())
        self.add(
            READER,
            "reader",
            Replay(self.batching, "iobench", cells, whole=whole),
            code=code,
            losses=self.dataset_losses,
        )
        self.add(
            LOADER,
            "reader",
            Replay(self.batching, "iobench", cells, whole=whole, reads_ahead=True),
            code=self.code(self.source.path, self.source.options.given(), reads_ahead=True),
            reader=LOADER,
            losses=self.dataset_losses,
            reads_ahead=True,
        )
        self.add(
            CEILING,
            "ceiling",
            Replay(self.batching, "nothing", cells),
            format="none",
            reader="nothing",
            size_bytes=0,
        )

    def tried_bytes(self, name: str) -> float:
        """Return the size of the data that a contender is tried on, as it would be in the source's format."""
        arrays = self.batching.changes.applied_to(self.replays[name].cells.source.whole_arrays())
        described = arrays.describe(range(arrays.count))
        size_bytes = sum(math.prod(array.info.shape) * array.exact_dtype.itemsize for array in described)
        arrays.close()
        return self.dataset_bytes * min(
            1, size_bytes / max(1, self.survey.data_bytes * self.unmeasured_factor)
        )

    def evict_sample(self) -> None:
        """Dirty pages cannot be evicted, and data that was just written has them."""
        replay = self.replays[READER]
        if not replay.is_remote:
            evict(replay.files(replay.draw(len(replay), np.random.default_rng(0))))

    def close(self) -> None:
        """Mapped pages cannot be evicted either, whichever process maps them."""
        for replay in self.replays.values():
            replay.cells.source.close()
        DESCRIPTORS.empty()
        LIBRARY_HANDLES.empty()

    def add_plain(self, name: str) -> str:
        """Add a conversion as its format's own library reads it, for trainers that cannot import iobench."""
        replay, contender = self.replays[name], self.records[name]
        library = best_library(replay.cells.source)
        plain = f"{name}, through {library.name}"
        self.add(
            plain,
            "plain",
            Replay(self.batching, "library", replay.cells, library.name, replay.original),
            format=contender.format,
            size_bytes=contender.size_bytes,
            plain_of=name,
        )
        return plain
