"""From a source and flags to a lineup that fits the budget, and the facts that a result records."""

import math
import platform
import time
from importlib import metadata

import numpy as np

from iobench.errors import Error
from iobench.harness.entries import Arena
from iobench.harness.inspection import GLANCE_ITEMS, Overview
from iobench.harness.lineup import OWN_READ, SAMPLE_BYTES, Lineup, chunk_amplification, libraries_of
from iobench.harness.workload import Flags, sample_shapes, settle
from iobench.items import FLOAT32
from iobench.results import Caveat, DatasetFacts, Machine
from iobench.sources.ids import case_fields
from iobench.sources.source import Source
from iobench.system import limits
from iobench.units import format_bytes
from iobench.version import __version__

_DEFAULT_BUDGET_S = 60
_LEAST_SAMPLE_BYTES = 8 * 10**6
_LEAST_VISITS = 100
_PLAIN_DISK_BYTES_PER_S = 500e6
_DECODED_BYTES_PER_S = 200e6
_VERSIONED = ("numpy", "torch", "zarr", "numcodecs", "h5py", "soundfile", "av", "librosa")


def prepare(source: Source, flags: Flags, budget_s: float) -> Lineup:
    everything = source
    cases = None if source.options.rows else case_fields(source.catalog.keys, source.path)
    if cases:
        source = source.take(cases[1]["data"])
    overview = Overview.of(source, GLANCE_ITEMS, budget_s / 40)
    glance, libraries = overview.glance, libraries_of(overview)
    workload, crop, stacking = settle(flags, overview, libraries[0].name if libraries else OWN_READ)

    survey = glance.survey
    decoded_bytes = float(np.mean(survey.sizes_bytes() * ~survey.facts["seekable"]))
    sample_s = max(workload.sample_bytes / _PLAIN_DISK_BYTES_PER_S, decoded_bytes / _DECODED_BYTES_PER_S)
    if (needed_s := 3 * _LEAST_VISITS * sample_s) > max(budget_s, _DEFAULT_BUDGET_S / 2):
        raise Error(
            f"{source.path}: one sample reads about "
            f"{format_bytes(max(workload.sample_bytes, decoded_bytes))}, too "
            f"much to measure in {budget_s:.0f} s; give a smaller --crop, "
            f"or --budget {math.ceil(needed_s / 60) + 1}min"
        )
    most_bytes = min(
        SAMPLE_BYTES * min(1, budget_s / _DEFAULT_BUDGET_S), _convertible_bytes(overview, budget_s / 25)
    )
    sample, sample_bytes = glance.sample(int(most_bytes), crop)
    lineup = Lineup(overview, workload, crop, stacking, sample, sample_bytes)
    if cases:
        masks = Overview.of(everything.take(cases[1]["seg"]), 64, budget_s / 100)
        lineup.unmeasured_factor = 1 + masks.glance.data_bytes / max(1, glance.data_bytes)
        overview.size_bytes += masks.size_bytes
        lineup.caveats.append(
            Caveat(kind="masks", text="Images were timed without their _seg masks, which count in the sizes.")
        )
    if glance.errors:
        text = (
            f"{len(glance.errors)} of the items seen cannot be read and "
            f"were left out, such as {glance.errors[0]}"
        )
        lineup.caveats.append(Caveat(kind="unreadable", text=text))
    return lineup


def _convertible_bytes(overview: Overview, seconds: float) -> float:
    """Time the decoding of a few small items. Large ones are cut, and cost what their bytes do."""
    glance = overview.glance
    sizes = glance.survey.sizes_bytes()[:16]
    if glance.survey.facts["seekable"].all() and not overview.typical()[1].codec:
        return math.inf
    arrays = glance.source.whole_arrays()
    started_s, read_bytes = time.perf_counter(), 0
    for position, size_bytes in zip(glance.survey.positions.tolist(), sizes.tolist()):
        if size_bytes < 2**26 and time.perf_counter() - started_s < seconds / 10:
            read_bytes += arrays.take([position]).read_exact(0).nbytes
    rate = read_bytes / (time.perf_counter() - started_s) if read_bytes else math.inf
    return max(rate * seconds / 2, _LEAST_SAMPLE_BYTES)


def arena_of(lineup: Lineup) -> Arena:
    typical = lineup.overview.typical()[0]
    return Arena(
        dict(lineup.entries),
        lineup.crop,
        lineup.stacking,
        lineup.workload.batch_size,
        sample_shapes([typical], lineup.crop, [""])[0],
        FLOAT32 if typical.sample_rate else typical.dtype,
        lineup.workload.sample_bytes,
        lineup.source.whole_arrays().count,
        limits.shared_memory_bytes(),
    )


def data_file(lineup: Lineup) -> str:
    return lineup.sample.catalog.origin(0).path


def dataset_facts(lineup: Lineup) -> DatasetFacts:
    overview, infos = lineup.overview, lineup.overview.infos()
    typical, array = overview.typical()
    return DatasetFacts(
        path=lineup.source.path,
        items=lineup.source.count,
        size_bytes=overview.size_bytes,
        formats=overview.formats,
        dtypes=sorted({info.dtype.name for info in infos}),
        sample_rates=sorted({info.sample_rate for info in infos if info.sample_rate}),
        typical_shape=list(typical.shape),
        chunks=list(array.chunks) if array.chunks else None,
        chunk_amplification=chunk_amplification(overview, lineup.crop),
        unseekable_share=1 - float(overview.glance.survey.facts["seekable"].mean()),
        in_memory=limits.is_in_memory(data_file(lineup)),
        sample_items=lineup.sample.count,
        sample_bytes=lineup.sample_bytes,
    )


def machine_facts(lineup: Lineup) -> Machine:
    versions = {name: metadata.version(name) for name in _VERSIONED}
    return Machine(
        system=f"{platform.system()} {platform.release().partition('-')[0]}",
        processor=platform.machine(),
        cpus=limits.usable_cpus(),
        cache_memory_bytes=limits.cache_memory_bytes(),
        shared_memory_bytes=limits.shared_memory_bytes(),
        file_system=limits.file_system(data_file(lineup)),
        versions={"iobench": __version__, "python": platform.python_version(), **versions},
    )
