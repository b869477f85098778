"""The contenders: what the user runs, the readers, and trial conversions of a sample."""

import dataclasses
import math
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from iobench.conversion.chunking import choose_chunks, chunks_touched
from iobench.conversion.settings import Settings
from iobench.conversion.trial import Trial, convert_sample
from iobench.crops import Crop
from iobench.errors import Error, UsageError
from iobench.formats.base import Library
from iobench.formats.writers import TARGETS
from iobench.harness.entries import Entry
from iobench.harness.inspection import Overview
from iobench.harness.requests import Cells, Footprint
from iobench.harness.scratch import destination_for, same_disk
from iobench.harness.workload import Stacking
from iobench.ranges.pools import DESCRIPTORS, LIBRARY_HANDLES
from iobench.results import Caveat, Contender, Quote, Role, Workload
from iobench.sources.source import Source
from iobench.system.cache import evict, files_below
from iobench.system.limits import usable_cpus

SAMPLE_BYTES = 400 * 10**6
MOST_CONVERSIONS = 6
_ENOUGH_CELLS = 64
_WIDE_ITEMS, _WIDE_BYTES = 64, 8 * 10**9
_LARGER_CHUNKS = 8
_COMPRESSES_BELOW = 0.9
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

    def _as_read(self, arrays: Source) -> Source:
        return arrays.as_rows() if self.source.options.rows else arrays

    def _source_cells(self, *, one_per_item: bool) -> Cells:
        """The sample if it has room for enough cold reads. Otherwise more of the originals, which costs nothing."""
        cells = Cells.of(self._as_read(self.sample), self.crop, one_per_item=one_per_item)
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
        return Cells.of(self._as_read(wide), self.crop, one_per_item=one_per_item)

    def _add(self, name: str, role: Role, entry: Entry, **facts: object) -> None:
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
            f"loader = torch.utils.data.DataLoader(\n    dataset, batch_size={workload.batch_size}, shuffle=True, "
            f"collate_fn={collate},\n    {{workers}})"
        )

    def add_readers(self, *, steady: bool) -> None:
        baseline, libraries = self.workload.baseline, libraries_of(self.overview)
        names = [library.name for library in libraries] or [OWN_READ]
        is_function = ":" in baseline
        if not is_function and baseline not in names:
            raise UsageError(
                f"{baseline!r} does not read {self.format}; the baseline is {', '.join(names)} or module:function"
            )
        is_audio = bool(self.overview.typical()[0].sample_rate)
        cells = self._source_cells(one_per_item=False)
        # Audio libraries decode, and users' functions may read, a whole file for each sample.
        rereads = (is_audio or is_function) and not self.source.options.rows and self.source.count > 1
        file_cells = self._source_cells(one_per_item=True) if rereads else cells
        whole = self.source if steady else None
        entry = Entry("function" if is_function else "library", file_cells, baseline, whole=whole)
        self._add(
            baseline,
            "baseline",
            entry,
            code="loader_options = dict({workers})  # DataLoader(..., **loader_options)",
        )
        if is_function:
            self._add(f"{names[0]} alone", "reading", Entry("library", file_cells, names[0]))
        for library in libraries:
            if library.usage and library.name != baseline:
                self._add(
                    library.name, "library", Entry("library", file_cells, library.name), code=library.usage
                )
        code = self.code(self.source.path, self.source.options.given())
        self._add("iobench", "reader", Entry("iobench", cells, whole=whole), code=code)
        self._add(CEILING, "ceiling", Entry("nothing", cells), format="none", reader="nothing", size_bytes=0)

    def _candidates(self) -> Iterator[Settings]:
        """Yield the likeliest first, as the budget may end early. Each sees the trials before it."""
        crop = self.crop
        info, array = self.overview.typical()
        yield Settings("zarr", crop, codec="none")
        yield Settings("zarr", crop, codec="lz4")
        sizes = [c.size_bytes for c in self.contenders.values() if c.role == "convert"]
        compresses = len(sizes) == 2 and sizes[1] < _COMPRESSES_BELOW * sizes[0]
        codec = "lz4" if compresses else "none"
        if not self.source.options.rows and (
            array.codec or not self.overview.glance.survey.facts["seekable"].all()
        ):
            yield Settings("wav" if info.sample_rate else "npy", crop)
        yield Settings("hdf5", crop, codec=codec)
        yield Settings("zarr", crop, codec="zstd")
        if not info.sample_rate and not self.source.options.rows and crop != Crop():
            overhead = _LARGER_CHUNKS * TARGETS["zarr"].chunk_overhead_bytes
            larger = choose_chunks(info.shape, info.dtype.itemsize, crop.shape_in(info, ""), overhead)
            if info.size_bytes > 8 * math.prod(larger) * info.dtype.itemsize:
                yield Settings("zarr", crop, chunks=Crop(larger), codec=codec)

    def add_conversions(
        self, place: str, folder: str, deadline_s: float, report: Callable[[str], None]
    ) -> None:
        glance, first = self.overview.glance, None
        if not same_disk(folder, self.sample.catalog.origin(0).path):
            self._add_copy(place, folder)
        for number, settings in enumerate(self._candidates()):
            if first and time.perf_counter() + first.sample.duration_s / 2 > deadline_s:
                return
            if shutil.disk_usage(folder).free < 4 * self.sample_bytes:
                self.caveats.append(Caveat(kind="no-scratch", text="Scratch space ran out; give --scratch."))
                return
            target = settings.target
            suffix = (
                target.suffix
                if target.is_container or self.source.whole_arrays().count == 1
                else f"-{target.name}"
            )
            destination = destination_for(self.source.path, place, suffix)
            report(f"converting a sample to {target.name}")
            # Slow decoding is paid once: later candidates are made from the first.
            is_slow = first and not glance.survey.facts["seekable"].all()
            sample = first.source.whole_arrays() if first and is_slow else self.sample
            try:
                trial = convert_sample(
                    glance,
                    sample,
                    self.sample_bytes,
                    settings,
                    f"{folder}/{number}",
                    destination,
                    usable_cpus(),
                )
            except Error as error:
                self.caveats.append(
                    Caveat(kind="dropped", text=f"A trial conversion to {target.name} failed: {error}")
                )
                continue
            first = first or trial
            self._add_conversion(
                trial, settings, max(trial.whole.duration_s, first.whole.duration_s * bool(is_slow))
            )

    def _add_conversion(self, trial: Trial, settings: Settings, duration_s: float) -> None:
        whole, options = trial.whole, self.source.options
        words = [
            "iobench",
            "convert",
            self.source.path,
            whole.destination,
            "--to",
            settings.to,
            *options.flags(),
        ]
        flags = {
            "crop": self.crop != Crop() and self.crop,
            "chunks": settings.chunks,
            "codec": settings.codec,
        }
        if settings.target.is_chunked:
            words += [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
        words += ["--skip-bad"] * bool(self.overview.glance.errors)
        if whole.layout not in self.contenders:
            entry = Entry("iobench", Cells.of(trial.source, self.crop), original=self._as_read(self.sample))
            self._add(
                whole.layout,
                "convert",
                entry,
                format=settings.target.format_name,
                size_bytes=round(whole.size_bytes * self.unmeasured_factor),
                code=self.code(whole.destination, {"rows": True} if options.rows else {}),
                quote=Quote(
                    command=shlex.join(words),
                    files=whole.files,
                    duration_s=duration_s * self.unmeasured_factor,
                ),
            )

    def _add_copy(self, place: str, folder: str) -> None:
        """On another disk a conversion must be told apart from the disk, so a plain copy there competes too."""
        catalog = self.sample.catalog
        paths = sorted({catalog.origin(position).path for position in range(self.sample.count)})
        size_bytes = sum(os.path.getsize(file) for path in paths for file in files_below(path))
        self.caveats.append(
            Caveat(
                kind="other-disk",
                text="Scratch is on another disk; conversions are held against a copy there.",
            )
        )
        started_s = time.perf_counter()
        os.mkdir(copies := f"{folder}/copy")
        if size_bytes <= 2 * SAMPLE_BYTES:
            for number, path in enumerate(paths):
                (shutil.copytree if os.path.isdir(path) else shutil.copyfile)(
                    path, f"{copies}/{number}-{os.path.basename(path)}"
                )
            evict(files_below(copies))
            options = dataclasses.replace(
                self.source.options, pattern=self.source.options.dtype and "*", root=None, column=None
            )
            copied = Source.open(copies, options)
        else:  # a file too large to copy is stood in for by its cut sample, uncompressed and in one piece
            glance, size_bytes = self.overview.glance, self.sample_bytes
            copied = convert_sample(
                glance, self.sample, size_bytes, Settings("npy", pack=False), copies, f"{copies}/x", 1
            ).source
        duration_s = (time.perf_counter() - started_s) * self.overview.size_bytes / max(1, size_bytes)
        root = getattr(self.source.whole_arrays().catalog, "root", "")
        is_list = not os.path.isdir(self.source.path) and not all(path == self.source.path for path in paths)
        original = root if is_list else self.source.path
        destination = destination_for(
            original, place, "" if os.path.isdir(original) else os.path.splitext(original)[1]
        )
        given = self.source.options.given()
        self._add(
            "a copy on the scratch disk",
            "copy",
            Entry("iobench", Cells.of(copied, self.crop), original=copied),
            code=self.code(self.source.path, {**given, "root": destination})
            if is_list
            else self.code(destination, given),
            quote=Quote(
                command=shlex.join(["cp", "-RL", original, destination]),
                files=round(len(paths) * self.source.whole_arrays().count / self.sample.count),
                duration_s=duration_s,
            ),
        )

    def sync_sources(self) -> None:
        """Dirty pages cannot be evicted, and data that was just written has them."""
        cells = self.entries["iobench"].cells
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
        self._add(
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
