"""`iobench.run`: measure a dataset, and say what to change."""

import contextlib
import dataclasses
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Unpack

from iobench.core.crops import Crop, CropLike
from iobench.core.errors import DamagedError, NothingToReadError, TruncatedWarning, UsageError, blame
from iobench.core.resizing import SizeLike, parse_size
from iobench.core.units import parse_bytes, parse_seconds
from iobench.diagnosis.advice.run import conclude
from iobench.diagnosis.contenders.contenders import Contenders
from iobench.diagnosis.contenders.conversions import add_conversions
from iobench.diagnosis.contenders.copies import add_copy
from iobench.diagnosis.contenders.preparation import prepare
from iobench.diagnosis.contenders.scratch import choose_scratch, nearer_place, same_disk, scratch_in
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.function import profile_function
from iobench.diagnosis.measuring import Measuring
from iobench.diagnosis.nodes import measure_scaling
from iobench.diagnosis.scheduling import Budget
from iobench.diagnosis.sizes import announce_needs, measure_own_size, measure_sizes
from iobench.diagnosis.stages import Stages
from iobench.diagnosis.trials.process import TrialProcess
from iobench.reading.reader import Reader, source_of
from iobench.report.display import ProfileReport, Report
from iobench.results import Caveat, Measurements, Sampler
from iobench.sources.options import PathLike, SourceArguments
from iobench.storage.eviction import can_evict
from iobench.storage.local import LOCAL
from iobench.storage.remote.file_system import locate
from iobench.system.signals import exiting_on_signals
from iobench.system.workers import dask_client

_CONVERTING_SHARE = 0.2


@contextlib.contextmanager
def _pointing_to_profile() -> Iterator[None]:
    try:
        yield
    except (DamagedError, NothingToReadError) as error:
        error.advising("To time your own loader, on any format: iobench profile python train.py ARGS.")
        raise


def _enter_contenders(
    contenders: Contenders, scratch: str | None, budget: Budget, evict: bool, cleanup: contextlib.ExitStack
) -> str | None:
    """Return the scratch folder, if there is one. It lasts as long as `cleanup`."""
    source, data_file = contenders.source, contenders.data_file
    if source.fs.is_remote:
        downloads = cleanup.enter_context(scratch_in(LOCAL, tempfile.gettempdir()))
        contenders.batching = dataclasses.replace(contenders.batching, downloads=downloads)
    contenders.add_readers()
    fs, asked = locate(scratch, source.options.storage_options) if scratch else (LOCAL, None)
    place, near = choose_scratch(source.path, data_file, asked), None
    if place and not (fs.is_remote or same_disk(place, data_file)):
        near = place
    elif contenders.is_high_latency:
        near = nearer_place(source.path, data_file)
    if near:
        budget.report("copying a sample")
        add_copy(contenders, near, cleanup.enter_context(scratch_in(LOCAL, near)))
    if not place:
        text = "There was nowhere to write trial conversions, so only readers were compared; give --scratch."
        contenders.caveats.append(Caveat(kind="no-scratch", text=text))
        return None
    folder = cleanup.enter_context(scratch_in(fs, place))
    deadline_s = time.perf_counter() + budget.left_s - (1 - _CONVERTING_SHARE) * budget.seconds
    add_conversions(contenders, place, folder, deadline_s, budget.report, evict, fs)
    return folder


def _caveats(measured: Measurements, evict: bool) -> Iterator[Caveat]:
    """On what the figures cover."""
    reason = None
    if measured.dataset.in_memory:
        reason = f"The dataset is on {measured.machine.file_system}, in memory, where nothing can be cold"
    elif not evict:
        reason = "--no-evict leaves the cache alone"
    elif not can_evict():
        reason = "This system cannot evict a file from its cache"
    if reason:
        yield Caveat(kind="no-cold", text=f"{reason}: only warm reads were measured.")
    checks = {trial.cache_check for trial in measured.trials if trial.cache == "cold"}
    if "failed" in checks:
        text = (
            "Evicted files were still read from a cache: another process may have them mapped, or the file "
            "system keeps its own. Those trials have no cold figure."
        )
        yield Caveat(kind="no-cold", text=text)
    if "unverified" in checks:
        text = "Files were evicted, but no read from the storage was seen, so cold figures are unverified."
        yield Caveat(kind="cold-unverified", text=text)
    if checks - {"failed"} and not (measured.storage and measured.storage.is_remote):
        text = "Eviction cannot reach a hypervisor's or server's cache, and leaves file metadata cached."
        yield Caveat(kind="lower-caches", text=text)
    text = "This covers reading only. iobench profile python train.py times your whole loader."
    yield Caveat(kind="reading-only", text=text)


def run(
    path: PathLike | Reader,
    crop: CropLike = None,
    *,
    sample_rate: int | None = None,
    mono: bool = False,
    resize: SizeLike | None = None,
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
) -> Report | ProfileReport:
    """Measure how a dataset loads and what would load it faster. The arguments are `iobench run`'s flags."""
    started_s, time_left = time.perf_counter(), Budget(parse_seconds(budget), progress)
    time_left.start()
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
        None if resize is None else parse_size(resize),
    )
    time_left.report("looking at the dataset")
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(_pointing_to_profile())
        cleanup.enter_context(exiting_on_signals())
        cleanup.enter_context(warnings.catch_warnings(action="ignore", category=TruncatedWarning))
        source = source_of(path, options)
        if flags.function:
            profile = profile_function(flags.function, source, flags, time_left, evict)
            if steady or sizes_bytes or scheduler or memory:
                unused = "--memory, --sizes, --steady and --scheduler do not apply to a function."
                profile = profile.model_copy(update={"caveats": [*profile.caveats, unused]})
            return profile
        client = cleanup.enter_context(contextlib.closing(dask_client(scheduler))) if scheduler else None
        process = cleanup.enter_context(contextlib.closing(TrialProcess()))
        try:
            contenders = prepare(source, flags, time_left.seconds, may_evict=evict)
            folder = _enter_contenders(
                contenders, os.fspath(scratch) if scratch else None, time_left, evict, cleanup
            )
        except OSError as error:
            raise blame(error.filename or source.path, error) from error
        if sizes_bytes:
            announce_needs(contenders, sizes_bytes, folder, time_left.seconds)
        measuring = Measuring(contenders, process, time_left, evicts=evict and can_evict())
        contenders.close()
        stages = Stages(contenders, measuring, time_left)
        stages.screen()
        stages.sweep_workers()
        stages.describe()
        stages.confirm()
        if steady:
            measure_own_size(contenders, measuring, stages.on_original(), time_left)
        if sizes_bytes and folder:
            measure_sizes(contenders, measuring, stages.compared(), sizes_bytes, folder, time_left)
        scaling = (
            measure_scaling(client, contenders, time_left.seconds / 30, time_left.report) if client else []
        )
    measured = measuring.measurements()
    added = {
        "scaling": scaling,
        "caveats": [*measured.caveats, *_caveats(measured, evict)],
        "duration_s": time.perf_counter() - started_s,
    }
    return Report.of(conclude(measured.model_copy(update=added)))
