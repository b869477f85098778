"""`iobench.profile`: why the user's own loader is slow."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from iobench.core.errors import Error, UsageError
from iobench.core.units import parse_seconds
from iobench.diagnosis.advice.profile import conclude, is_problem
from iobench.diagnosis.profiling import watching
from iobench.diagnosis.profiling.experiments import Budget, Experiments
from iobench.diagnosis.profiling.files import measure_files
from iobench.diagnosis.profiling.places import Site, calling_site
from iobench.diagnosis.profiling.readers import is_worth_trying, try_readers
from iobench.diagnosis.profiling.script import Script
from iobench.diagnosis.profiling.snapshot import Snapshot
from iobench.diagnosis.profiling.tuning import Tuning
from iobench.report.display import ProfileReport
from iobench.sources.options import PathLike
from iobench.storage.local import LOCAL
from iobench.system.signals import scratch_folder

Progress = Callable[[str, float, float], None]
_READERS_SHARE = 0.4


def profile(
    loader_or_dataset: Any,
    step_time: str | float | None = None,
    data: PathLike | None = None,
    budget: str | float = "60s",
    *,
    progress: Progress | None = None,
) -> ProfileReport:
    """Profile a DataLoader, a Dataset, any iterable of batches, or a function that returns one.

    All work is done in a forked copy of this process, so the loader and the random state stay as they are.
    """
    return profile_object(loader_or_dataset, "", step_time, data, budget, progress)


def profile_object(
    subject: Any,
    name: str,
    step_time: str | float | None,
    data: PathLike | None,
    budget: str | float,
    progress: Progress | None,
) -> ProfileReport:
    with _prepared(step_time, data, budget, progress) as (folder, clock, diagnose):
        clock.report("making the loader")
        snapshot, facts = Snapshot.of(subject, Site() if name else calling_site(), folder, 0.9 * clock.left_s)
        with contextlib.closing(snapshot):
            return diagnose(Experiments(snapshot, clock, name or facts.dataset, facts, None))


def profile_script(
    arguments: Sequence[str],
    step_time: str | float | None,
    data: PathLike | None,
    budget: str | float,
    progress: Callable[[], contextlib.AbstractContextManager[Progress]],
) -> ProfileReport:
    """`progress` is entered only once the script's own output has ended."""
    with (
        _prepared(step_time, data, budget, None) as (folder, clock, diagnose),
        contextlib.closing(Script(arguments, folder)) as script,
    ):
        script.start_listening()
        script.start()
        number, loop = watching.watch(script, clock.started_s, clock.budget_s)
        name = " ".join(arguments[:2]) if arguments[0] == "-m" else arguments[0]
        with progress() as clock.progress:
            return diagnose(
                Experiments(script.snapshots.get(number), clock, name, script.loaders[0][number], loop)
            )


@contextlib.contextmanager
def _prepared(
    step_time: str | float | None, data: PathLike | None, budget: str | float, progress: Progress | None
) -> Iterator[tuple[str, Budget, Callable[[Experiments], ProfileReport]]]:
    clock = Budget(time.perf_counter(), parse_seconds(budget), progress)
    step_s = None if step_time is None else parse_seconds(step_time)
    path = None if data is None else os.path.abspath(os.path.expanduser(data))
    if path and not LOCAL.find(path):
        raise UsageError(f"{path}: no such file or folder")
    if not hasattr(os, "fork"):
        raise Error("profile needs a system that can fork, such as Linux; iobench.watch works everywhere")
    # A socket's path is limited to about a hundred bytes, which a cluster's TMPDIR may use up.
    with scratch_folder("iobench-", "/tmp" if os.access("/tmp", os.W_OK) else None) as folder:
        yield folder, clock, functools.partial(_diagnose, step_s, path)


def _diagnose(step_s: float | None, data: str | None, experiments: Experiments) -> ProfileReport:
    experiments.note(step_time_s=step_s)
    loop, clock = experiments.measured.loop, experiments.clock
    looks_inside = loop is None or step_s is not None or is_problem(loop)
    if looks_inside:
        experiments.look_inside()
    traced = measure_files(experiments, data)
    if looks_inside and experiments.measured.costs:
        tuning, tries_readers = Tuning(experiments), is_worth_trying(experiments.measured, traced)
        tuning.screen(keep_s=(_READERS_SHARE if tries_readers else 0.15) * clock.budget_s)
        if tries_readers and not tuning.is_fed:
            tuning.add_stand_ins(try_readers(experiments, traced, data))
        tuning.confirm()
    experiments.note(duration_s=time.perf_counter() - clock.started_s)
    return ProfileReport.of(conclude(experiments.measured))
