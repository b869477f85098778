"""Converting a sample of a dataset, and scaling what that took up to the whole."""

import contextlib
import dataclasses
import importlib
import time
from dataclasses import dataclass

import numpy as np

from iobench.conversion.destination import (
    check_place,
    check_room,
    is_free,
    is_one_tar,
    nearest_folder,
    room_needed,
)
from iobench.conversion.job import Job
from iobench.conversion.losses import lost_metadata, other_files, remarks
from iobench.conversion.outcomes import Conversion
from iobench.conversion.plan import Plan
from iobench.conversion.relisting import has_list
from iobench.conversion.settings import Settings
from iobench.conversion.sharding import shard_count
from iobench.conversion.sidecars import sidecar_files
from iobench.conversion.staging import close_files
from iobench.conversion.tree_output import remarks_on_tree
from iobench.core.errors import DamagedError, Error, blame
from iobench.core.items import Array
from iobench.formats.targets import TREE_TARGET
from iobench.reading.source import Source
from iobench.storage.base import FileSystem
from iobench.storage.local import LOCAL
from iobench.survey.headers import read_headers
from iobench.survey.sampling import take_sample
from iobench.survey.summary import Survey
from iobench.system.signals import scratch_folder
from iobench.system.workers import Workers

_DRY_RUN_BYTES = 128 * 2**20
_DRY_RUN_ITEMS, _DRY_RUN_HEADERS_S = 2000, 3.0
_DRY_RUN_ROWS = 512
_MOST_PLANNED_ITEMS = 10_000
# Assumptions: further jobs share the disk and the coordinator, and the command has to import its libraries.
_JOB_EFFICIENCY = 0.7
_START_UP_S = 1.5
_REREADING_SHARE = 0.25  # reading the source again, beside reading, writing and reading back


@dataclass(frozen=True)
class ConvertedSample:
    source: Source
    sample: Conversion
    whole: Conversion
    """The estimate that follows from it."""


def estimate(
    source: Source, fs: FileSystem, destination: str, settings: Settings, jobs: int, skip_bad: bool
) -> Conversion:
    """A dry run: convert a sample on the destination's file system, and remove it again."""
    check_place(source, destination)
    if fs.find(destination) if fs.is_remote else not is_free(destination):
        raise Error(f"{destination}: already exists")
    survey = _survey_of_some(settings.changes.applied_to(source))
    survey = dataclasses.replace(survey, source=source)
    sample, sample_bytes = take_sample(
        survey, _DRY_RUN_BYTES, settings.crop, cuts=not settings.target.keeps_bytes
    )
    parent = nearest_folder(destination)
    try:
        with scratch_folder(".iobench-", parent) as folder:
            tried = convert_sample(
                survey, sample, sample_bytes, settings, folder, destination, jobs, skip_bad
            )
            tried.source.close()
            close_files()
    except OSError as error:
        raise blame(parent, error) from error
    if settings.target.keeps_bytes:
        losses = tried.sample.losses
        if settings.target is TREE_TARGET:
            notes = [*losses, *remarks_on_tree(source, sidecar_files(source, settings.target))]
        else:
            notes = [*losses, *other_files(source, 0)]
    else:
        plan = Plan(survey, settings, destination)
        losses = list(lost_metadata(plan))
        notes = [*losses, *remarks(plan, len(sidecar_files(survey.arrays, settings.target)))]
    notes += [f"Cannot be read: {e}" for e in [*survey.errors.values(), *tried.sample.skipped.values()][:3]]
    if source.options.dtype:
        notes.append(_first_values(source))
    if fs.is_remote:
        notes.append("The sample was converted on this machine, so the time leaves out the upload.")
    else:
        check_room(destination, room_needed(settings.target, tried.whole.size_bytes), tried.whole.files)
    return dataclasses.replace(tried.whole, notes=notes, losses=losses)


def _survey_of_some(source: Source) -> Survey:
    """Survey random items, or a table's first rows: each random row would decode a whole row group."""
    arrays = source.whole_arrays()
    with contextlib.suppress(DamagedError):
        if arrays.array(0).group_rows:
            first = range(min(arrays.count, _DRY_RUN_ROWS))
            return Survey.join(source, [read_headers(arrays.take(first), first, (Error,))])
    return Survey.at_random(source, _DRY_RUN_ITEMS, _DRY_RUN_HEADERS_S)


def _plan_of_whole(survey: Survey, settings: Settings, destination: str) -> Plan:
    """Plan as if the source had many items like those surveyed, in the source's order."""
    count = min(survey.arrays.count, _MOST_PLANNED_ITEMS)
    alike = survey.take(np.resize(np.argsort(survey.positions), count))
    if len(alike) > len(survey):
        alike.positions = np.arange(len(alike))
    return Plan(alike, settings, destination, survey.data_bytes)


def convert_sample(
    survey: Survey,
    sample: Source,
    sample_bytes: int,
    settings: Settings,
    folder: str,
    destination: str,
    jobs: int,
    skip_bad: bool = False,
    fs: FileSystem = LOCAL,
) -> ConvertedSample:
    """Convert a sample inside `folder`, in the layout that the whole would get at `destination`."""
    options, count, target = survey.source.options, survey.arrays.count, settings.target
    path = f"{folder}/sample"
    plan = None if target.keeps_bytes else _plan_of_whole(survey, settings, destination)
    if plan:
        if plan.is_packed and settings.pack is None:
            settings = dataclasses.replace(settings, pack=True)
        if target.is_container or plan.is_bare:
            path += target.suffix
    source = sample.as_rows() if options.rows else sample
    full_bytes = survey.data_bytes if plan else survey.size_on_disk_bytes
    job = Job(source, path, settings, Workers(1), skip_bad, full_bytes=full_bytes, fs=fs)
    for library in ("filelock", *target.libraries):  # paid once, so their time must not be scaled up
        importlib.import_module(library)
    before_s = time.process_time()
    converted = job.run()
    cpu_s = min(converted.duration_s, time.process_time() - before_s)
    scale = survey.data_bytes / max(1, sample_bytes)
    if plan:
        files = converted.files - job.output.file_count  # such as the index, which do not grow in number
        files += round(plan.file_count() * count / len(plan.survey))
        if has_list(plan):
            files += 1
    elif target is TREE_TARGET:
        files = count + len(sidecar_files(survey.arrays, target)) + 1  # and the index
    elif is_one_tar(destination, target):
        files = 1
    else:
        files = shard_count(int(converted.size_bytes * scale), count) + 1  # and the index
    # Jobs share the computing and the round trips to a server, but one disk makes them all wait.
    unshared_s = 0 if fs.is_remote or source.fs.is_remote else converted.duration_s - cpu_s
    duration_s = scale * (
        unshared_s + (converted.duration_s - unshared_s) / (1 + _JOB_EFFICIENCY * (jobs - 1))
    )
    if job.reads_twice and sample.path == survey.source.path:
        duration_s *= 1 + _REREADING_SHARE
    whole = dataclasses.replace(
        converted,
        destination=destination,
        items=round(len(survey) * survey.scale * converted.items / sample.count),
        size_bytes=int(converted.size_bytes * scale),
        files=files,
        duration_s=_START_UP_S + max(duration_s, min(converted.duration_s, converted.duration_s * scale)),
    )
    result = Source.open(path, type(options)(rows=options.rows), fs)
    return ConvertedSample(result, converted, whole)


def _first_values(source: Source) -> str:
    """A wrong dtype of the right width verifies perfectly, so a person has to look at the numbers."""
    arrays = source.whole_arrays()
    shape = arrays.array(0).info.shape

    def values_at(share: float) -> Array:
        corner = [int(size * share) for size in shape]
        box = [
            *(slice(low, low + 1) for low in corner[:-1]),
            slice(corner[-1], min(corner[-1] + 6, shape[-1])),
        ]
        return arrays.read_exact(0, tuple(box)).ravel()

    start, middle = (np.array2string(values_at(share), precision=4, max_line_width=200) for share in (0, 0.5))
    return f"Read as {source.options.dtype} {shape}, it starts {start} and has {middle} in the middle."
