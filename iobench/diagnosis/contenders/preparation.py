"""From a source and flags to a sample that fits the budget."""

import dataclasses
import itertools
import math
import time

import numpy as np

from iobench.conversion.settings import Changes
from iobench.core.crops import Crop
from iobench.core.errors import Error, UsageError
from iobench.core.hints import option
from iobench.core.units import format_bytes
from iobench.diagnosis.contenders.contenders import OWN_READ, SAMPLE_BYTES, Contenders, is_coded, libraries_of
from iobench.diagnosis.contenders.samples import Samples, samples_of
from iobench.diagnosis.contenders.storage import measure_storage
from iobench.diagnosis.contenders.workload import SURVEYED_ITEMS, Batching, Flags, settle
from iobench.reading.source import Source
from iobench.results import Caveat, Workload
from iobench.sources.splits import ALL, names_in, refuse_mixed_splits
from iobench.sources.targets import target_and_input
from iobench.storage.remote.file_system import UrlFileSystem
from iobench.survey.sampling import take_sample
from iobench.survey.summary import Survey

_DEFAULT_BUDGET_S = 60
_LEAST_SAMPLE_BYTES, _TIMED_BYTES = 8 * 10**6, 4 * 10**6
_HUGE_BYTES, _HUGE_FACTOR = 50 * 10**6, 20
_MOST_SAMPLE_BYTES = 200 * 10**6
_LISTED_ITEMS, _PICTURES_SEEN = 20_000, 64


def _survey(source: Source, flags: Flags, budget_s: float, fields: int) -> Survey:
    survey = Survey.at_random(flags.changes.applied_to(source), SURVEYED_ITEMS, budget_s / 40, fields)
    return dataclasses.replace(survey, source=source)


def _usual_library(survey: Survey) -> str:
    return next((library.name for library in libraries_of(survey)), OWN_READ)


def _one_split(source: Source) -> Source:
    """A Dataset mixes no splits unless it is told to."""
    if source.options.split or (column := source.catalog.labels.get("split")) is None:
        return source
    try:
        refuse_mixed_splits(source.path, column)
    except UsageError:
        return source.of_split("train" if "train" in names_in(column) else ALL)
    return source


def _holds_pictures(survey: Survey) -> bool:
    arrays = survey.arrays.describe(survey.positions[:_PICTURES_SEEN].tolist())
    return all(array.picture.colour_model for array in arrays)


def describe_workload(
    source: Source, flags: Flags, budget_s: float
) -> tuple[Samples, Survey, Workload, Batching]:
    samples = samples_of(_one_split(source))
    survey = _survey(samples.source, flags, budget_s, samples.fields)
    if flags.changes != Changes() and not survey.facts["sample_rate"].any():
        raise UsageError(f"{source.path}: holds no audio, so --sample-rate and --mono do not apply")
    if flags.resize and not _holds_pictures(survey):
        raise UsageError(f"{source.path}: holds other items than pictures, so --resize does not apply")
    return samples, survey, *settle(flags, survey, samples, _usual_library(survey))


def prepare(source: Source, flags: Flags, budget_s: float, *, may_evict: bool = False) -> Contenders:
    samples, survey, workload, batching = describe_workload(source, flags, budget_s)
    is_split_assumed = samples.source.options.split != source.options.split
    source, fields, catalog = samples.source, samples.fields, samples.source.whole_arrays().catalog
    if fields == 1 and not catalog.listing and (pair := target_and_input(catalog.keys)):
        raise UsageError(
            f"{source.path}: {pair[0]} looks like the target of {pair[1]}; choose the inputs with "
            f"{option('pattern')}"
        )
    whole_survey = survey if samples.whole is source else _survey(samples.whole, flags, budget_s, 1)
    caveats = [Caveat(kind="sample", text=samples.note)] if samples.note else []
    if is_split_assumed:
        text = f"This is for the split {source.options.split}; {option('split')} chooses another."
        caveats.append(Caveat(kind="sample", text=text))
    if not (flags.resize or flags.crop) and _holds_pictures(survey):
        text = (
            "The pictures were timed at their stored size. If you shrink them, give --resize 224 or the like."
        )
        caveats.append(Caveat(kind="sample", text=text))
    is_whole = (batching.crop == Crop() or bool(batching.resize)) and not source.options.rows
    sizes = survey.sizes_bytes().reshape(-1, fields).sum(axis=1)
    if is_whole and (is_huge := sizes > max(_HUGE_BYTES, _HUGE_FACTOR * np.median(sizes))).any():
        text = (
            f"Items of up to {format_bytes(sizes.max())} ({is_huge.sum():,} of {len(sizes):,} seen) are too "
            "large to time whole, and were left out. If you crop them, give --crop."
        )
        caveats.append(Caveat(kind="outliers", text=text))
        survey = survey.take(np.flatnonzero(~is_huge.repeat(fields)))
        workload, batching = settle(flags, survey, samples, _usual_library(survey))
    if workload.sample_bytes > _MOST_SAMPLE_BYTES:
        raise Error(
            f"{source.path}: one sample reads about {format_bytes(workload.sample_bytes)}, and at most "
            f"{format_bytes(_MOST_SAMPLE_BYTES)} can be measured; give a smaller --crop"
        )
    most_bytes = min(
        SAMPLE_BYTES * min(1, budget_s / _DEFAULT_BUDGET_S), _convertible_bytes(survey, budget_s / 25)
    )
    storage = measure_storage(survey, budget_s / 240) if may_evict or source.fs.is_remote else None
    if storage and storage.is_high_latency:  # the sample is read many times, and written several times
        item_bytes = float(np.mean(sizes))
        rate = min(storage.bytes_per_s / 3, item_bytes * storage.requests_per_s)
        most_bytes = min(most_bytes, max(_LEAST_SAMPLE_BYTES, rate * budget_s / 40))
    sample, sample_bytes = take_sample(survey, int(most_bytes), batching.crop, fields, cuts=not is_whole)
    size_bytes = _size_on_disk(samples.whole, max(2, budget_s / 20))
    contenders = Contenders(
        survey,
        whole_survey,
        samples,
        workload,
        batching,
        sample,
        sample_bytes,
        size_bytes or survey.size_on_disk_bytes,
    )
    contenders.is_size_estimated, contenders.caveats = size_bytes is None and survey.scale > 1, caveats
    contenders.storage = storage
    if isinstance(source.fs, UrlFileSystem) and source.fs.has_secrets:
        text = (
            "Commands and code leave out your storage options and the signatures of URLs; add them yourself."
        )
        contenders.caveats.append(Caveat(kind="credentials", text=text))
    if survey.errors:
        text = (
            f"{len(survey.errors)} of the items seen cannot be read and "
            f"were left out, such as {next(iter(survey.errors.values()))}"
        )
        contenders.caveats.append(Caveat(kind="unreadable", text=text))
    return contenders


def _size_on_disk(source: Source, seconds: float) -> int | None:
    """Count every file if there is time: one huge item among small ones would escape a sample."""
    deadline_s, sizes = time.perf_counter() + seconds, {}
    fs, files = source.fs, source.whole_arrays().files()
    with fs.remembering():
        if fs.is_remote and source.whole_arrays().count < _LISTED_ITEMS and fs.is_folder(source.path):
            fs.list_below(source.path)
        while block := list(itertools.islice(files, 256)):
            for path, status in zip(block, fs.concurrency(source.path, "status").each(fs.find, block)):
                sizes[path] = status.size_bytes if status else 0
            if time.perf_counter() > deadline_s:
                return None
    return sum(sizes.values())


def _convertible_bytes(survey: Survey, seconds: float) -> float:
    """Time the decoding of a few items, or of a part of each."""
    if not is_coded(survey):
        return math.inf
    started_s, read_bytes = time.perf_counter(), 0
    for item in range(min(16, len(survey))):
        if time.perf_counter() - started_s < seconds / 10:
            first, _ = take_sample(survey.take(np.array([item])), _TIMED_BYTES, Crop())
            read_bytes += first.read_exact(0).nbytes
    rate = read_bytes / (time.perf_counter() - started_s) if read_bytes else math.inf
    return max(rate * seconds, _LEAST_SAMPLE_BYTES)
