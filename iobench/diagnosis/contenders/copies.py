"""The contender that only moves the data: a plain copy on another disk."""

import os
import shlex
import shutil
import time

from iobench.conversion.estimate import convert_sample
from iobench.conversion.settings import Settings
from iobench.core.units import format_bytes
from iobench.core.urls import is_url
from iobench.diagnosis.contenders.code import Entrant
from iobench.diagnosis.contenders.contenders import Contenders
from iobench.diagnosis.contenders.growth import copy_files, open_copies
from iobench.diagnosis.contenders.samples import samples_of
from iobench.diagnosis.contenders.scratch import destination_for
from iobench.formats.targets import target_that
from iobench.reading.source import Source
from iobench.results import Caveat, CostEstimate
from iobench.sources.segments import has_times
from iobench.storage.base import measure_tree
from iobench.storage.local import LOCAL

_DOWNLOAD = "import sys, fsspec; fsspec.url_to_fs(sys.argv[1])[0].get(*sys.argv[1:], recursive=True)"


def _copied_sample(contenders: Contenders, folder: str, paths: list[str]) -> tuple[Source, float]:
    """Return it, and the seconds that a byte takes."""
    sample, fs = contenders.sample, contenders.source.fs
    size_bytes = sum(fs.concurrency(sample.path, "sizes").each(lambda path: measure_tree(fs, path)[0], paths))
    if size_bytes <= 2 * contenders.sample_bytes and not has_times(sample.catalog.segments):
        seconds = copy_files(sample, folder)
        return samples_of(open_copies(contenders.source, folder)).source, seconds / max(1, size_bytes)
    # A file too large to copy is stood in for by its shortened sample, uncompressed and in one piece.
    started_s, size_bytes = time.perf_counter(), contenders.sample_bytes
    settings = Settings(target_that(is_chunked=False).name, pack=False)
    copied = convert_sample(contenders.survey, sample, size_bytes, settings, folder, f"{folder}/x", 1).source
    return copied, (time.perf_counter() - started_s) / max(1, size_bytes)


def add_copy(contenders: Contenders, place: str, folder: str) -> None:
    source, sample, fs = contenders.source, contenders.sample, contenders.source.fs
    paths = sorted({sample.catalog.origin(position).path for position in range(sample.count)})
    is_list = not fs.is_folder(source.path) and not all(path == source.path for path in paths)
    original = getattr(source.whole_arrays().catalog, "root", "") if is_list else source.path
    if is_url(paths[0]) and not paths[0].startswith(original):  # they lie all over; a conversion gathers them
        return
    if (free_bytes := shutil.disk_usage(folder).free) < contenders.dataset_bytes:
        text = f"A copy was not tried: {place} has {format_bytes(free_bytes)} free. Give a larger --scratch."
        contenders.caveats.append(Caveat(kind="no-scratch", text=text))
        return
    copied, byte_s = _copied_sample(contenders, folder, paths)
    suffix = "" if fs.is_folder(original) else os.path.splitext(original)[1]
    destination, given = destination_for(original, place, suffix), source.options.given()
    duration_s = byte_s * contenders.dataset_bytes
    if is_url(original) and contenders.storage:  # fsspec downloads many at once
        count, storage = source.whole_arrays().count, contenders.storage
        duration_s = contenders.dataset_bytes / storage.bytes_per_s + count / storage.requests_per_s
    program = ["python", "-c", _DOWNLOAD] if is_url(original) else ["cp", "-RL"]
    path, options = (source.path, {**given, "root": destination}) if is_list else (destination, given)
    files = round(len(paths) * source.whole_arrays().count / sample.count)
    contenders.add(
        "a copy on the scratch disk",
        "copy",
        Entrant(contenders.form_of(copied, measure_tree(LOCAL, folder)[0], files)),
        code=contenders.code(path, options),
        quote=CostEstimate(
            command=shlex.join([*program, original, destination]),
            files=files,
            duration_s=duration_s,
            is_counted=False,
        ),
    )
