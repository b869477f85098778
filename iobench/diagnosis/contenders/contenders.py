"""The contenders of a run, starting with those that read the files as they are."""

import math
from dataclasses import dataclass, field

import numpy as np

from iobench.conversion.settings import Settings
from iobench.core.errors import UsageError
from iobench.diagnosis.contenders.code import Entrant, iobench_code
from iobench.diagnosis.contenders.forms import Form, close_all
from iobench.diagnosis.contenders.samples import Samples
from iobench.diagnosis.contenders.workload import Batching
from iobench.formats.audio.adapted import adapt
from iobench.formats.base import FIELD, SAMPLE, Library
from iobench.reading.source import Source
from iobench.results import Caveat, Contender, Role, Storage, Workload
from iobench.survey.summary import Survey

SAMPLE_BYTES = 400 * 10**6
_RATES_SEEN = 256
_MOST_COLD_BYTES, _MOST_COLD_CHUNKS = 8 * 10**9, 20_000
_NO_AFFINE = (
    "Samples are plain tensors on the stored grid, without the affine: transforms that need orientation or "
    "spacing have to take it from iobench.open(path).attrs(key)."
)
_NO_LABELS = "Samples come without labels until the Dataset gets label=NAME; iobench inspect lists the names."
READER = "iobench"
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


def is_coded(survey: Survey) -> bool:
    """Whether reading it is mostly decoding."""
    arrays = survey.arrays.describe(survey.positions[:_RATES_SEEN].tolist())
    return any(array.codec or not array.seekable for array in arrays)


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
    entrants: dict[str, Entrant] = field(default_factory=dict)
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
        self.dataset_losses = []
        if any("affine" in array.attrs() for array in stored[:8]):
            self.dataset_losses.append(_NO_AFFINE)
        if self.survey.arrays.catalog.labels.keys() - {SAMPLE, FIELD}:
            self.dataset_losses.append(_NO_LABELS)
        changes = self.batching.changes
        self.changes_audio = any(
            adapt(array, changes.sample_rate, changes.mono) is not array for array in stored
        )

    @property
    def is_high_latency(self) -> bool:
        return bool(self.storage and self.storage.is_high_latency)

    def as_read(self, arrays: Source) -> Source:
        return arrays.as_rows() if self.source.options.rows else arrays

    def form_of(self, sample: Source, sample_bytes: float, files: int) -> Form:
        return Form(
            sample.whole_arrays(), self.batching, self.source.options.rows, round(sample_bytes), files
        )

    def _original_form(self) -> Form:
        """The sample is the first of the surveyed items, so cold trials can have the others."""
        survey, fields, sizes_bytes = self.survey, self.samples.fields, self.survey.sizes_bytes()
        stored_share = self.dataset_bytes / max(1, survey.data_bytes * self.unmeasured_factor)
        paths = [survey.arrays.catalog.origin(position).path for position in survey.positions.tolist()]
        files = len(set(paths))
        if files > len(paths) / 2:
            files = round(files * survey.scale)
        form = self.form_of(self.sample, self.sample_bytes * stored_share, files)
        form.is_high_latency = self.is_high_latency
        (info, array), first = survey.typical(), self.sample.count
        most_bytes = _MOST_COLD_BYTES
        if array.chunks:  # each may be a file to evict
            most_bytes = min(most_bytes, _MOST_COLD_CHUNKS * math.prod(array.chunks) * info.dtype.itemsize)
        count = int(np.cumsum(sizes_bytes[first:]).searchsorted(most_bytes)) // fields * fields
        others = slice(first, first + count)
        if count >= first and set(paths[:first]).isdisjoint(paths[others]):
            form.others = self.source.whole_arrays().take(np.sort(survey.positions[others]))
            form.others_bytes = round(sizes_bytes[others].sum() * stored_share)
        return form

    def add(self, name: str, role: Role, entrant: Entrant, **facts: object) -> None:
        defaults = {
            "format": self.format,
            "reader": entrant.library or READER,
            "size_bytes": self.dataset_bytes,
            "is_remote": entrant.form.is_remote and not entrant.reads_nothing,
            "reads_ahead": entrant.is_iobench,
        }
        self.records[name] = Contender.model_validate({"name": name, "role": role, **defaults, **facts})
        self.entrants[name] = entrant
        # Audio is delivered as float32, whatever is stored.
        widths = np.where(
            self.survey.facts["sample_rate"], 4 * self.survey.elements(), self.survey.sizes_bytes()
        )
        delivered_bytes = widths.sum() * self.survey.scale * self.unmeasured_factor
        entrant.stored_share = min(1, self.records[name].size_bytes / max(1, delivered_bytes))

    def code(self, path: str, options: dict[str, object]) -> str:
        """What a report prints for iobench on this path."""
        workload, source = self.workload, repr(path)
        options = dict(options)
        if workload.sampler == "replacement":
            options["length"] = workload.epoch_samples
        if patterns := self.samples.patterns:
            opened = (
                f"\n    {name!r}: iobench.open({path!r}, pattern={p!r})," for name, p in patterns.items()
            )
            source, options["pattern"] = f"{{{''.join(opened)}\n}}", None
        return iobench_code(source, self.batching, workload.batch_size, options)

    def add_readers(self) -> None:
        baseline, libraries, form = self.workload.baseline, libraries_of(self.survey), self._original_form()
        names = [library.name for library in libraries] or [OWN_READ]
        if baseline not in names:
            raise UsageError(
                f"{baseline!r} does not read {self.format}; the baseline "
                f"is {', '.join(names)} or module:function"
            )
        code = "options = dict({workers})\n# DataLoader(dataset, ..., **options)"
        self.add(baseline, "baseline", Entrant(form, baseline), code=code)
        for library in libraries:
            if library.usage and library.name != baseline and not form.is_remote:
                self.add(library.name, "library", Entrant(form, library.name), code=library.usage)
        code = self.code(self.source.path, self.source.options.given())
        self.add(READER, "reader", Entrant(form), code=code, losses=self.dataset_losses)
        nothing = Entrant(form, reads_nothing=True)
        self.add(CEILING, "ceiling", nothing, format="none", reader="nothing", size_bytes=0)

    @property
    def tried_bytes(self) -> float:
        """The size of the sample, as it would be in the source's format."""
        share = self.sample_bytes / max(1, self.survey.data_bytes * self.unmeasured_factor)
        return self.dataset_bytes * min(1, share)

    def close(self) -> None:
        """Mapped pages cannot be evicted, whichever process maps them."""
        for source in (self.source, self.survey.arrays, *(e.form.sample for e in self.entrants.values())):
            close_all(source)

    def add_plain(self, name: str) -> str:
        """Add a conversion as its format's own library reads it, for trainers that cannot import iobench."""
        form, contender = self.entrants[name].form, self.records[name]
        library = best_library(form.sample).name
        plain = f"{name}, through {library}"
        facts = {"format": contender.format, "size_bytes": contender.size_bytes, "plain_of": name}
        self.add(plain, "plain", Entrant(form, library), **facts)
        return plain
