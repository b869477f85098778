"""The contenders that need scratch space: trial conversions of the sample, and a plain copy."""

import dataclasses
import math
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator

from iobench.conversion.chunking import choose_chunks
from iobench.conversion.settings import Settings
from iobench.conversion.trial import Trial, convert_sample
from iobench.crops import Crop
from iobench.errors import Error
from iobench.formats.writers import TARGETS
from iobench.harness import preparation
from iobench.harness.entries import Entry
from iobench.harness.lineup import SAMPLE_BYTES, Lineup
from iobench.harness.requests import Cells
from iobench.harness.scratch import choose_scratch, destination_for, same_disk
from iobench.results import Caveat, Quote
from iobench.sources.source import Source
from iobench.system.cache import evict, files_below
from iobench.system.limits import is_in_memory, usable_cpus

_LARGER_CHUNKS = 8
_COMPRESSES_BELOW = 0.9


def _candidates(lineup: Lineup) -> Iterator[Settings]:
    """Yield the likeliest first, as the budget may end early. Each sees the trials before it."""
    crop = lineup.crop
    info, array = lineup.overview.typical()
    yield Settings("zarr", crop, codec="none")
    yield Settings("zarr", crop, codec="lz4")
    sizes = [c.size_bytes for c in lineup.contenders.values() if c.role == "convert"]
    compresses = len(sizes) == 2 and sizes[1] < _COMPRESSES_BELOW * sizes[0]
    codec = "lz4" if compresses else "none"
    if not lineup.source.options.rows and (
        array.codec or not lineup.overview.glance.survey.facts["seekable"].all()
    ):
        yield Settings("wav" if info.sample_rate else "npy", crop)
    yield Settings("hdf5", crop, codec=codec)
    yield Settings("zarr", crop, codec="zstd")
    if not info.sample_rate and not lineup.source.options.rows and crop != Crop():
        overhead = _LARGER_CHUNKS * TARGETS["zarr"].chunk_overhead_bytes
        larger = choose_chunks(info.shape, info.dtype.itemsize, crop.shape_in(info, ""), overhead)
        if info.size_bytes > 8 * math.prod(larger) * info.dtype.itemsize:
            yield Settings("zarr", crop, chunks=Crop(larger), codec=codec)


def add_conversions(
    lineup: Lineup, place: str, folder: str, deadline_s: float, report: Callable[[str], None]
) -> None:
    glance, first = lineup.overview.glance, None
    data_file = preparation.data_file(lineup)
    if not same_disk(folder, data_file):
        _add_copy(lineup, place, folder)
    if is_in_memory(place) and not is_in_memory(data_file):
        text = "Scratch is in memory, so conversions were measured warm only; give --scratch on a disk."
        lineup.caveats.append(Caveat(kind="no-cold", text=text))
        # The advised destination has to outlive a reboot.
        place = choose_scratch(lineup.source.path, data_file, None) or place
    for number, settings in enumerate(_candidates(lineup)):
        if first and time.perf_counter() + first.sample.duration_s / 2 > deadline_s:
            return
        if shutil.disk_usage(folder).free < 4 * lineup.sample_bytes:
            lineup.caveats.append(Caveat(kind="no-scratch", text="Scratch space ran out; give --scratch."))
            return
        target = settings.target
        suffix = (
            target.suffix
            if target.is_container or lineup.source.whole_arrays().count == 1
            else f"-{target.name}"
        )
        destination = destination_for(lineup.source.path, place, suffix)
        report(f"converting a sample to {target.name}")
        # Slow decoding is paid once: later candidates are made from the first.
        is_slow = first and not glance.survey.facts["seekable"].all()
        sample = first.source.whole_arrays() if first and is_slow else lineup.sample
        try:
            trial = convert_sample(
                glance,
                sample,
                lineup.sample_bytes,
                settings,
                f"{folder}/{number}",
                destination,
                usable_cpus(),
            )
        except Error as error:
            lineup.caveats.append(
                Caveat(kind="dropped", text=f"A trial conversion to {target.name} failed: {error}")
            )
            continue
        first = first or trial
        _add_conversion(
            lineup, trial, settings, max(trial.whole.duration_s, first.whole.duration_s * bool(is_slow))
        )


def _add_conversion(lineup: Lineup, trial: Trial, settings: Settings, duration_s: float) -> None:
    whole, options = trial.whole, lineup.source.options
    words = [
        "iobench",
        "convert",
        lineup.source.path,
        whole.destination,
        "--to",
        settings.to,
        *options.flags(),
    ]
    flags = {
        "crop": lineup.crop != Crop() and lineup.crop,
        "chunks": settings.chunks,
        "codec": settings.codec,
    }
    if settings.target.is_chunked:
        words += [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
    words += ["--skip-bad"] * bool(lineup.overview.glance.errors)
    if whole.layout not in lineup.contenders:
        entry = Entry("iobench", Cells.of(trial.source, lineup.crop), original=lineup.as_read(lineup.sample))
        lineup.add(
            whole.layout,
            "convert",
            entry,
            format=settings.target.format_name,
            size_bytes=round(whole.size_bytes * lineup.unmeasured_factor),
            code=lineup.code(whole.destination, {"rows": True} if options.rows else {}),
            quote=Quote(
                command=shlex.join(words),
                files=whole.files,
                duration_s=duration_s * lineup.unmeasured_factor,
            ),
        )


def _add_copy(lineup: Lineup, place: str, folder: str) -> None:
    """On another disk a conversion must be told apart from the disk, so a plain copy there competes too."""
    catalog = lineup.sample.catalog
    paths = sorted({catalog.origin(position).path for position in range(lineup.sample.count)})
    size_bytes = sum(os.path.getsize(file) for path in paths for file in files_below(path))
    lineup.caveats.append(
        Caveat(
            kind="other-disk",
            text="Scratch is on another file system; conversions are held against a copy there.",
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
            lineup.source.options, pattern=lineup.source.options.dtype and "*", root=None, column=None
        )
        copied = Source.open(copies, options)
    else:  # a file too large to copy is stood in for by its cut sample, uncompressed and in one piece
        glance, size_bytes = lineup.overview.glance, lineup.sample_bytes
        copied = convert_sample(
            glance, lineup.sample, size_bytes, Settings("npy", pack=False), copies, f"{copies}/x", 1
        ).source
    duration_s = (time.perf_counter() - started_s) * lineup.overview.size_bytes / max(1, size_bytes)
    root = getattr(lineup.source.whole_arrays().catalog, "root", "")
    is_list = not os.path.isdir(lineup.source.path) and not all(path == lineup.source.path for path in paths)
    original = root if is_list else lineup.source.path
    destination = destination_for(
        original, place, "" if os.path.isdir(original) else os.path.splitext(original)[1]
    )
    given = lineup.source.options.given()
    lineup.add(
        "a copy on the scratch disk",
        "copy",
        Entry("iobench", Cells.of(copied, lineup.crop)),
        code=lineup.code(lineup.source.path, {**given, "root": destination})
        if is_list
        else lineup.code(destination, given),
        quote=Quote(
            command=shlex.join(["cp", "-RL", original, destination]),
            files=round(len(paths) * lineup.source.whole_arrays().count / lineup.sample.count),
            duration_s=duration_s,
        ),
    )
