"""`--sizes`: today's loader and the advised one at several sizes, each until its rate holds."""

import contextlib
import dataclasses
import logging
import math
import shutil
from collections.abc import Callable

from iobench.conversion.job import Job
from iobench.core.errors import Error
from iobench.core.units import format_bytes, format_seconds
from iobench.diagnosis.contenders.contenders import Contenders
from iobench.diagnosis.contenders.growth import grown, part_of
from iobench.diagnosis.trials.schedule import Schedule, Setup
from iobench.reading.source import Source
from iobench.results import Caveat
from iobench.sources.options import SourceOptions
from iobench.sources.segments import has_times
from iobench.system.ballast import leaving_free
from iobench.system.limits import cache_memory_bytes, usable_cpus
from iobench.system.workers import Workers

# Assumptions, for the time that is stated beforehand.
_WRITTEN_BYTES_PER_S, _READ_BYTES_PER_S, _LEAST_POINT_S = 150e6, 250e6, 10
_BUDGETS_FOR_A_POINT = 2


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
            f"{contenders.source.path}: lists stretches of files, which cannot be copied to make it larger; "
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


def measure_sizes(
    contenders: Contenders,
    schedule: Schedule,
    setups: list[Setup],
    sizes_bytes: list[int],
    folder: str,
    budget_s: float,
    report: Callable[[str], None],
) -> None:
    workload, fields, largest_bytes = contenders.workload, contenders.samples.fields, max(sizes_bytes)
    report("making the largest size")
    largest = grown(contenders.source, fields, largest_bytes / contenders.dataset_bytes, f"{folder}/grown")
    forms = dict.fromkeys(setups, largest)
    for setup in setups:
        if settings := contenders.conversions.get(setup[0]):
            report("converting the largest size")
            path = f"{folder}/converted{settings.target.suffix * settings.target.is_container}"
            with Workers(usable_cpus()) as workers:
                Job(largest, path, settings, workers, skip_bad=True, full_bytes=largest_bytes).run()
            forms[setup] = Source.open(path, SourceOptions(rows=largest.options.rows))
    contenders.close()
    with contextlib.ExitStack() as cleanup:
        is_held = None
        if "memory_bytes" not in workload.assumed:
            report("holding memory")
            is_held = cleanup.enter_context(leaving_free(workload.memory_bytes))
        if (free_bytes := cache_memory_bytes()) < 0.8 * workload.memory_bytes:
            text = f"The sizes were measured with the {format_bytes(free_bytes)} that this machine has free."
            schedule.caveats.append(Caveat(kind="unsettled", text=text))
        for size_bytes, setup in ((size, setup) for size in sorted(set(sizes_bytes)) for setup in setups):
            part, replay = (
                part_of(forms[setup], fields, size_bytes / largest_bytes),
                contenders.replays[setup[0]],
            )
            count = part.whole_arrays().count
            batching = dataclasses.replace(replay.batching, dataset_arrays=count, dataset_files=count)
            points = len(schedule.curve)
            schedule.settle(
                setup,
                size_bytes,
                _BUDGETS_FOR_A_POINT * budget_s,
                dataclasses.replace(replay, whole=part, batching=batching),
            )
            if is_held and not is_held():
                del schedule.curve[points:]
                text = (
                    "Memory ran out and the kernel ended its holder, so the larger sizes were not measured."
                )
                schedule.caveats.append(Caveat(kind="unsettled", text=text))
                return
