"""`iobench.run`: measure a dataset, and say what to change."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable
from typing import Unpack

from iobench.core.crops import Crop, CropLike
from iobench.core.errors import TruncatedWarning, UsageError, blame
from iobench.core.units import parse_bytes, parse_seconds
from iobench.diagnosis.advice import conclude
from iobench.diagnosis.contenders.conversions import add_conversions
from iobench.diagnosis.contenders.preparation import prepare
from iobench.diagnosis.contenders.scratch import choose_scratch
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.stages import Stages
from iobench.diagnosis.trials.process import TrialProcess
from iobench.diagnosis.trials.schedule import Schedule
from iobench.reading.reader import Reader, source_of
from iobench.report.display import Report
from iobench.results import Sampler
from iobench.sources.options import PathLike, SourceArguments
from iobench.system.signals import exiting_on_signals, scratch_folder

_CONVERTING_SHARE = 0.3


def run(
    path: PathLike | Reader,
    crop: CropLike = None,
    *,
    batch_size: int | None = None,
    workers: int | None = None,
    baseline: str | None = None,
    step_time: str | float | None = None,
    gpus: int = 1,
    sampler: Sampler | None = None,
    epoch_samples: int | None = None,
    memory: str | int | None = None,
    budget: str | float = "60s",
    scratch: PathLike | None = None,
    evict: bool = True,
    steady: bool = False,
    progress: Callable[[str, float, float], None] | None = None,
    **options: Unpack[SourceArguments],
) -> Report:
    """Measure how a dataset loads and what would load it faster. The arguments are `iobench run`'s flags."""
    started_s, budget_s = time.perf_counter(), parse_seconds(budget)
    if steady and memory is not None:
        raise UsageError("--steady measures with this machine's own memory, so it does not go with --memory")
    flags = Flags(
        None if crop is None else Crop.parse(crop),
        batch_size,
        workers,
        baseline,
        None if step_time is None else parse_seconds(step_time),
        gpus,
        sampler,
        epoch_samples,
        None if memory is None else parse_bytes(memory),
    )

    def report(activity: str) -> None:
        if progress:
            progress(activity, time.perf_counter() - started_s, budget_s)

    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(exiting_on_signals())
        cleanup.enter_context(warnings.catch_warnings(action="ignore", category=TruncatedWarning))
        report("looking at the dataset")
        source = source_of(path, options)
        process = cleanup.enter_context(contextlib.closing(TrialProcess()))
        try:
            contenders = prepare(source, flags, budget_s)
            contenders.add_readers(steady=steady)
            asked = None if scratch is None else os.fspath(scratch)
            if place := choose_scratch(source.path, contenders.data_file, asked):
                folder = cleanup.enter_context(scratch_folder("iobench-scratch-", place))
                add_conversions(contenders, place, folder, started_s + _CONVERTING_SHARE * budget_s, report)
        except OSError as error:
            raise blame(error.filename or source.path, error) from error

        schedule = Schedule(
            contenders.records,
            contenders.replays,
            contenders.workload,
            process,
            budget_s,
            started_s + budget_s,
            report,
        )
        stages = Stages(contenders, schedule, budget_s)
        stages.prepare_eviction(evict)
        stages.split_own_function()
        stages.screen()
        stages.sweep_workers()
        stages.describe_finalists()
        stages.confirm()
        stages.describe_winner()
        if steady:
            stages.settle()
        stages.add_caveats(had_scratch=place is not None)
    measured = stages.measurements().model_copy(update={"duration_s": time.perf_counter() - started_s})
    return Report.of(conclude(measured))
