"""`--sizes` and `--steady`: today's loader and the advised one at each size, until its rate holds."""

import contextlib
import itertools
import logging
import math
import shutil

from iobench.conversion.job import Job
from iobench.core.errors import Error
from iobench.core.units import format_bytes, format_seconds
from iobench.diagnosis.advice.forecast import Setup
from iobench.diagnosis.contenders.contenders import READER, Contenders
from iobench.diagnosis.contenders.growth import grown
from iobench.diagnosis.contenders.samples import part_of
from iobench.diagnosis.measuring import Measuring
from iobench.diagnosis.scheduling import Budget
from iobench.reading.source import Source
from iobench.results import Caveat
from iobench.sources.options import SourceOptions
from iobench.sources.segments import has_times
from iobench.system.ballast import leaving_free
from iobench.system.limits import cache_memory_bytes, usable_cpus
from iobench.system.workers import Workers

# Assumptions, for the time that is stated beforehand.
_WRITTEN_BYTES_PER_S, _READ_BYTES_PER_S, _LEAST_POINT_S = 150e6, 250e6, 10
_BUDGETS_FOR_A_POINT, _BUDGETS_FOR_OWN_SIZE = 2, 10


def announce_needs(
    contenders: Contenders, sizes_bytes: list[int], folder: str | None, budget_s: float
) -> None:
    if folder is None:
        raise Error("--sizes needs somewhere to write copies and a conversion; give --scratch")
    own_bytes, memory_bytes = contenders.dataset_bytes, contenders.workload.memory_bytes
    factor = max(sizes_bytes) / own_bytes
    if contenders.source.fs.is_remote:
        raise Error("--sizes shows where data outgrows the cache, and nothing from a URL is cached")
    if factor > 1 and has_times(contenders.source.whole_arrays().catalog.segments):
        raise Error(
            f"{contenders.source.path}: lists segments of files, which cannot be copied to make it larger; "
            f"give --sizes of at most {format_bytes(own_bytes)}"
        )
    converted_bytes = factor * max(contender.size_bytes for contender in contenders.records.values())
    disk_bytes = converted_bytes + (math.ceil(factor) * own_bytes if factor > 1 else 0)
    if disk_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise Error(
            f"--sizes needs up to {format_bytes(disk_bytes)} in {folder}, "
            f"which has {format_bytes(free_bytes)}; "
            "give smaller sizes, or --scratch"
        )
    points_s = (_LEAST_POINT_S + min(size, 5 * memory_bytes) / _READ_BYTES_PER_S for size in sizes_bytes)
    seconds = disk_bytes / _WRITTEN_BYTES_PER_S + 2 * sum(
        min(_BUDGETS_FOR_A_POINT * budget_s, point_s) for point_s in points_s
    )
    held_bytes = cache_memory_bytes() - memory_bytes
    holding = (
        f" Meanwhile it holds {format_bytes(held_bytes)} of memory."
        if "memory_bytes" not in contenders.workload.assumed and held_bytes > 0
        else ""
    )
    logging.getLogger("iobench").warning(
        "%s",
        f"--sizes needs up to {format_bytes(disk_bytes)} in {folder}, and about {format_seconds(seconds)} "
        f"beyond the budget.{holding}",
    )


def measure_own_size(
    contenders: Contenders, measuring: Measuring, setups: list[Setup], budget: Budget
) -> None:
    for setup in setups:
        budget.report(f"reading until steady: {setup.contender}")
        limit_s = _BUDGETS_FOR_OWN_SIZE * budget.seconds
        measuring.settle(setup, contenders.source, contenders.dataset_bytes, limit_s)


def _at_largest_size(
    contenders: Contenders, setups: list[Setup], size_bytes: int, folder: str, budget: Budget
) -> dict[Setup, Source]:
    budget.report("making the largest size")
    factor = size_bytes / contenders.dataset_bytes
    largest, sources = grown(contenders.source, contenders.samples.fields, factor, f"{folder}/grown"), {}
    for setup in setups:
        if contenders.records[setup.contender].role == "copy":
            sources[Setup(READER, setup.workers)] = largest
        elif settings := contenders.conversions.get(setup.contender):
            budget.report("converting the largest size")
            path = f"{folder}/converted{settings.target.suffix if settings.target.is_container else ''}"
            with Workers(usable_cpus()) as workers:
                Job(largest, path, settings, workers, skip_bad=True, full_bytes=size_bytes).run()
            sources[setup] = Source.open(path, SourceOptions(rows=largest.options.rows))
        else:
            sources[setup] = largest
    contenders.close()
    return sources


def measure_sizes(
    contenders: Contenders,
    measuring: Measuring,
    setups: list[Setup],
    sizes_bytes: list[int],
    folder: str,
    budget: Budget,
) -> None:
    workload, largest_bytes = contenders.workload, max(sizes_bytes)
    if contenders.records[workload.baseline].dropped:
        return
    sources = _at_largest_size(contenders, setups, largest_bytes, folder, budget)
    with contextlib.ExitStack() as cleanup:
        is_held = None
        if "memory_bytes" not in workload.assumed:
            budget.report("holding memory")
            is_held = cleanup.enter_context(leaving_free(workload.memory_bytes))
        if (free_bytes := cache_memory_bytes()) < 0.8 * workload.memory_bytes:
            text = f"The sizes were measured with the {format_bytes(free_bytes)} that this machine has free."
            measuring.caveats.append(Caveat(kind="unsettled", text=text))
        for size_bytes, (setup, source) in itertools.product(sorted(set(sizes_bytes)), sources.items()):
            budget.report(f"{format_bytes(size_bytes)} until steady: {setup.contender}")
            part, curve = (
                part_of(source, contenders.samples.fields, size_bytes / largest_bytes),
                [*measuring.curve],
            )
            measuring.settle(setup, part, size_bytes, _BUDGETS_FOR_A_POINT * budget.seconds)
            if is_held and not is_held():
                measuring.curve = curve
                text = (
                    "Memory ran out and the kernel ended its holder, so the larger sizes were not measured."
                )
                measuring.caveats.append(Caveat(kind="unsettled", text=text))
                return
