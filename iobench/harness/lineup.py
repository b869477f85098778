"""The contenders of a run, starting with those that read the files as they are."""

import math
from dataclasses import dataclass, field

import numpy as np

from iobench.conversion.chunking import chunks_touched
from iobench.crops import Crop
from iobench.errors import UsageError
from iobench.formats.base import Library
from iobench.harness.entries import Entry
from iobench.harness.inspection import Overview
from iobench.harness.requests import Cells, Footprint
from iobench.harness.workload import Stacking
from iobench.ranges.pools import DESCRIPTORS, LIBRARY_HANDLES
from iobench.results import Caveat, Contender, Role, Workload
from iobench.sources.source import Source
from iobench.system.cache import evict

SAMPLE_BYTES = 400 * 10**6
_ENOUGH_CELLS = 64
_WIDE_ITEMS, _WIDE_BYTES = 64, 8 * 10**9
READER = "iobench"
OWN_READ = "plain-read"
CEILING = "nothing (the DataLoader's ceiling)"


def libraries_of(overview: Overview) -> list[Library]:
    catalog = overview.glance.source.whole_arrays().catalog
    formats = [
        catalog.origin(position).format for position in overview.glance.survey.positions[:200].tolist()
    ]
    names = [format.name for format in formats]
    formats.sort(key=lambda format: -names.count(format.name))
    distinct = {format.name: format for format in formats}.values()
    return list({library.name: library for format in distinct for library in format.libraries()}.values())


@dataclass
class Lineup:
    overview: Overview
    workload: Workload
    crop: Crop
    stacking: Stacking
    sample: Source
    sample_bytes: int
    contenders: dict[str, Contender] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    caveats: list[Caveat] = field(default_factory=list)
    unmeasured_factor: float = 1
    """How much larger the dataset is than the part that is measured: masks are converted but not timed."""

    def __post_init__(self) -> None:
        self.source = self.overview.glance.source
        self.format = "+".join(list(self.overview.formats)[:3])

    def as_read(self, arrays: Source) -> Source:
        return arrays.as_rows() if self.source.options.rows else arrays

    def _source_cells(self, *, one_per_item: bool) -> Cells:
        """The sample if it has room for enough cold reads, or else more of the originals."""
        cells = Cells.of(self.as_read(self.sample), self.crop, one_per_item=one_per_item)
        survey = self.overview.glance.survey
        if len(cells) >= _ENOUGH_CELLS and self.sample.count > 1:
            return cells
        count = max(
            self.sample.count,
            min(_WIDE_ITEMS, int(np.cumsum(survey.sizes_bytes()).searchsorted(_WIDE_BYTES))),
        )
        if not survey.facts["seekable"].all():
            count = self.sample.count
        wide = self.source.whole_arrays().take(np.sort(survey.positions[:count]))
        return Cells.of(self.as_read(wide), self.crop, one_per_item=one_per_item)

    def add(self, name: str, role: Role, entry: Entry, **facts: object) -> None:
        defaults = {
            "format": self.format,
            "reader": entry.reader or "iobench",
            "size_bytes": self.overview.size_bytes,
        }
        self.contenders[name] = Contender.model_validate({"name": name, "role": role, **defaults, **facts})
        self.entries[name] = entry

    def code(self, path: str, options: dict[str, object]) -> str:
        workload, crop = self.workload, self.crop
        arguments = {"crop": str(crop) if crop.seconds else crop.lengths} if crop != Crop() else {}
        if workload.sampler == "replacement":
            options = {**options, "length": workload.epoch_samples}
        listed = "".join(f", {name}={value!r}" for name, value in {**arguments, **options}.items())
        collate = {"stack": "iobench.collate", "pad": "iobench.pad_collate", "list": "list"}[self.stacking]
        return (
            f"import iobench, torch\ndataset = iobench.Dataset({path!r}{listed})\n"
            "loader = torch.utils.data.DataLoader(\n    dataset, "
            f"batch_size={workload.batch_size}, shuffle=True, "
            f"collate_fn={collate},\n    {{workers}})"
        )

    def add_readers(self, *, steady: bool) -> None:
        baseline, libraries = self.workload.baseline, libraries_of(self.overview)
        names = [library.name for library in libraries] or [OWN_READ]
        is_function = ":" in baseline
        if not is_function and baseline not in names:
            raise UsageError(
                f"{baseline!r} does not read {self.format}; the baseline "
                f"is {', '.join(names)} or module:function"
            )
        is_audio = bool(self.overview.typical()[0].sample_rate)
        cells = self._source_cells(one_per_item=False)
        # Audio libraries decode, and users' functions may read, a whole file for each sample.
        rereads = (is_audio or is_function) and not self.source.options.rows and self.source.count > 1
        file_cells = self._source_cells(one_per_item=True) if rereads else cells
        whole = self.source if steady else None
        entry = Entry("function" if is_function else "library", file_cells, baseline, whole=whole)
        self.add(
            baseline,
            "baseline",
            entry,
            code="options = dict({workers})\n# DataLoader(dataset, ..., **options)",
        )
        if is_function:
            self.add(f"{names[0]} alone", "reading", Entry("library", file_cells, names[0]))
        for library in libraries:
            if library.usage and library.name != baseline:
                self.add(
                    library.name, "library", Entry("library", file_cells, library.name), code=library.usage
                )
        code = self.code(self.source.path, self.source.options.given())
        self.add(READER, "reader", Entry("iobench", cells, whole=whole), code=code)
        self.add(CEILING, "ceiling", Entry("nothing", cells), format="none", reader="nothing", size_bytes=0)

    def sync_sources(self) -> None:
        """Dirty pages cannot be evicted, and data that was just written has them."""
        cells = self.entries[READER].cells
        evict(Footprint(cells.source, self.crop).files(cells.draw(len(cells), np.random.default_rng(0))))

    def close(self) -> None:
        """Mapped pages cannot be evicted either, whichever process maps them."""
        for entry in self.entries.values():
            entry.cells.source.close()
        DESCRIPTORS.empty()
        LIBRARY_HANDLES.empty()

    def add_plain(self, name: str) -> str:
        """Add a conversion as its format's own library reads it, for trainers that cannot import iobench."""
        entry, contender = self.entries[name], self.contenders[name]
        libraries = entry.cells.source.catalog.origin(0).format.libraries()
        library = next((library for library in libraries[::-1] if library.usage), libraries[0])
        plain = f"{name}, through {library.name}"
        self.add(
            plain,
            "plain",
            Entry("library", entry.cells, library.name, entry.original),
            format=contender.format,
            size_bytes=contender.size_bytes,
            plain_of=name,
        )
        return plain


def chunk_amplification(overview: Overview, crop: Crop) -> float | None:
    info, array = overview.typical()
    if not array.chunks or not info.size_bytes:
        return None
    read = (1,) * overview.glance.source.options.rows + crop.shape_in(info, "")
    chunks = tuple(map(min, array.chunks, array.info.shape))
    return chunks_touched(array.info.shape, read, chunks) * math.prod(chunks) / math.prod(read)
