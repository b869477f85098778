"""From a source and flags to a sample that fits the budget."""

import dataclasses
import math
import time

import numpy as np

from iobench.conversion.settings import Changes
from iobench.core.errors import Error, UsageError
from iobench.core.units import format_bytes
from iobench.diagnosis.contenders.contenders import OWN_READ, SAMPLE_BYTES, Contenders, libraries_of
from iobench.diagnosis.contenders.workload import SURVEYED_ITEMS, Flags, settle
from iobench.reading.source import Source
from iobench.results import Caveat
from iobench.sources.conventions import case_fields
from iobench.survey.sampling import take_sample
from iobench.survey.summary import Survey

_DEFAULT_BUDGET_S = 60
_LEAST_SAMPLE_BYTES = 8 * 10**6
_LEAST_TRIALS = 100
_PLAIN_DISK_BYTES_PER_S = 500e6
_DECODED_BYTES_PER_S = 200e6


def prepare(source: Source, flags: Flags, budget_s: float) -> Contenders:
    everything = source
    cases = None if source.options.rows else case_fields(source.catalog.keys, source.path)
    if cases:
        source = source.take(cases[1]["data"])
    survey = Survey.at_random(flags.changes.applied_to(source), SURVEYED_ITEMS, budget_s / 40)
    survey = dataclasses.replace(survey, source=source)
    if flags.changes != Changes() and not survey.facts["sample_rate"].any():
        raise UsageError(f"{source.path}: holds no audio, so --sample-rate and --mono do not apply")
    workload, batching = settle(
        flags, survey, next((library.name for library in libraries_of(survey)), OWN_READ)
    )
    decoded_bytes = float(np.mean(survey.sizes_bytes() * ~survey.facts["seekable"]))
    sample_s = max(workload.sample_bytes / _PLAIN_DISK_BYTES_PER_S, decoded_bytes / _DECODED_BYTES_PER_S)
    if (needed_s := 3 * _LEAST_TRIALS * sample_s) > max(budget_s, _DEFAULT_BUDGET_S / 2):
        raise Error(
            f"{source.path}: one sample reads about "
            f"{format_bytes(max(workload.sample_bytes, decoded_bytes))}, too "
            f"much to measure in {budget_s:.0f} s; give a smaller --crop, "
            f"or --budget {math.ceil(needed_s / 60) + 1}min"
        )
    most_bytes = min(
        SAMPLE_BYTES * min(1, budget_s / _DEFAULT_BUDGET_S), _convertible_bytes(survey, budget_s / 25)
    )
    sample, sample_bytes = take_sample(survey, int(most_bytes), batching.crop)
    contenders = Contenders(survey, workload, batching, sample, sample_bytes, survey.size_on_disk_bytes)
    if cases:
        masks = Survey.at_random(everything.take(cases[1]["seg"]), 64, budget_s / 100)
        contenders.unmeasured_factor = 1 + masks.data_bytes / max(1, survey.data_bytes)
        contenders.dataset_bytes += masks.size_on_disk_bytes
        contenders.caveats.append(
            Caveat(kind="masks", text="Images were timed without their _seg masks, which count in the sizes.")
        )
    if survey.errors:
        text = (
            f"{len(survey.errors)} of the items seen cannot be read and "
            f"were left out, such as {next(iter(survey.errors.values()))}"
        )
        contenders.caveats.append(Caveat(kind="unreadable", text=text))
    return contenders


def _convertible_bytes(survey: Survey, seconds: float) -> float:
    """Time the decoding of a few small items. Large ones are cut, and cost what their bytes do."""
    sizes = survey.sizes_bytes()[:16]
    if survey.facts["seekable"].all() and not survey.typical()[1].codec:
        return math.inf
    started_s, read_bytes = time.perf_counter(), 0
    for position, size_bytes in zip(survey.positions.tolist(), sizes.tolist()):
        if size_bytes < 2**26 and time.perf_counter() - started_s < seconds / 10:
            read_bytes += survey.arrays.take([position]).read_exact(0).nbytes
    rate = read_bytes / (time.perf_counter() - started_s) if read_bytes else math.inf
    return max(rate * seconds / 2, _LEAST_SAMPLE_BYTES)
