"""`iobench.run`: measure a dataset, and say what to change."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Unpack

from iobench.core.crops import Crop, CropLike
from iobench.core.errors import DamagedError, NothingToReadError, UsageError
from iobench.core.units import parse_bytes, parse_seconds
from iobench.diagnosis.advice import conclude
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.stages import staged
from iobench.reading.reader import Reader, source_of
from iobench.report.display import Report
from iobench.results import Sampler
from iobench.sources.options import PathLike, SourceArguments
from iobench.system.workers import dask_client


@contextlib.contextmanager
def _pointing_to_profile() -> Iterator[None]:
    try:
        yield
    except (DamagedError, NothingToReadError) as error:
        raise type(error)(
            f"{error}\nTo time your own loader, on any format: iobench profile train.py ARGS."
        ) from error


def run(
    path: PathLike | Reader,
    crop: CropLike = None,
    *,
    sample_rate: int | None = None,
    mono: bool = False,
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
    sizes: str | Sequence[str | int] | None = None,
    scheduler: str | None = None,
    progress: Callable[[str, float, float], None] | None = None,
    **options: Unpack[SourceArguments],
) -> Report:
    """Measure how a dataset loads and what would load it faster. The arguments are `iobench run`'s flags."""
    started_s, budget_s = time.perf_counter(), parse_seconds(budget)
    if steady and memory is not None:
        raise UsageError("--steady measures with this machine's own memory, so it does not go with --memory")
    sizes_bytes = list(map(parse_bytes, sizes.split(",") if isinstance(sizes, str) else sizes or ()))
    if steady and sizes_bytes:
        raise UsageError("--sizes does what --steady does, at each size: give one of them")
    if scheduler and not evict:
        raise UsageError("--scheduler measures cold reads, so it does not go with --no-evict")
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
        sample_rate,
        mono,
    )

    def report(activity: str) -> None:
        if progress:
            progress(activity, time.perf_counter() - started_s, budget_s)

    report("looking at the dataset")
    asked = None if scratch is None else os.fspath(scratch)
    with (
        _pointing_to_profile(),
        contextlib.closing(dask_client(scheduler)) if scheduler else contextlib.nullcontext() as client,
        staged(
            lambda: source_of(path, options), flags, started_s, budget_s, report, asked, steady, evict
        ) as stages,
    ):
        if sizes_bytes:
            stages.announce_sizes(sizes_bytes)
        stages.split_own_function()
        stages.screen()
        stages.sweep_workers()
        stages.describe_finalists()
        stages.confirm()
        stages.describe_winner()
        if steady:
            stages.settle()
        if sizes_bytes:
            stages.measure_sizes(sizes_bytes)
        if client:
            stages.measure_scaling(client)
        stages.add_caveats()
    measured = stages.measurements().model_copy(update={"duration_s": time.perf_counter() - started_s})
    return Report.of(conclude(measured))
