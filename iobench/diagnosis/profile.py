"""`iobench.profile`: why the user's own trainer is slow."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from iobench.core.errors import UsageError
from iobench.core.units import parse_seconds
from iobench.diagnosis.advice.profile import conclude
from iobench.diagnosis.profiling import launch, startup, watching
from iobench.diagnosis.profiling.checks import identity_of
from iobench.diagnosis.profiling.ending import Ending
from iobench.diagnosis.profiling.experiments import Experiments, cache_home
from iobench.diagnosis.profiling.observation import Observation
from iobench.diagnosis.profiling.trainer import Finished, Trainer
from iobench.diagnosis.scheduling import Budget, Progress
from iobench.probe.channel import now
from iobench.probe.places import calling_site
from iobench.report.display import ProfileReport
from iobench.results.profile import ProfileMeasurements
from iobench.system.signals import scratch_folder

_STARTUP = "15min"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Options:
    budget_s: float
    startup_s: float
    step_s: float | None
    data: str | None
    progress: Progress | None

    @classmethod
    def parse(
        cls,
        budget: str | float,
        step_time: str | float | None,
        data: str | os.PathLike[str] | None,
        progress: Progress | None,
        startup: str | float = _STARTUP,
    ) -> "Options":
        path = None if data is None else os.path.realpath(os.path.expanduser(data))
        if path and not os.path.exists(path):
            raise UsageError(f"{path}: no such file or folder")
        step_s = None if step_time is None else parse_seconds(step_time)
        return cls(parse_seconds(budget), parse_seconds(startup), step_s, path, progress)


def profile(
    loader_or_dataset: Any,
    step_time: str | float | None = None,
    data: str | os.PathLike[str] | None = None,
    budget: str | float = "60s",
    *,
    progress: Progress | None = None,
) -> ProfileReport:
    """Profile a DataLoader, a Dataset, any iterable of batches, or a function that returns one.

    All work is done in a forked copy of this process, so the loader and the random state stay as they are.
    """
    options = Options.parse(budget, step_time, data, progress)
    start = functools.partial(launch.Fork, loader_or_dataset, calling_site(), options.step_s or 0)
    return _profile(start, "", options, has_loop=False)


def profile_object(module: str, name: str, options: Options) -> ProfileReport:
    words = [sys.executable, "-m", launch.DRIVER, module, name, str(options.step_s or 0)]
    return _profile(functools.partial(launch.Command, words), f"{module}:{name}", options, has_loop=False)


def profile_command(words: Sequence[str], name: str, options: Options) -> ProfileReport:
    return _profile(functools.partial(launch.Command, words), name, options, has_loop=True)


def _watch_with_given_step(trainer: Trainer, step_s: float) -> Observation | None:
    """The script's own loop only shows which loader it trains on."""
    if not (seen := watching.watch(trainer, since_s=trainer.budget.started_s)):
        return None
    if seen.facts.kind != "DataLoader":
        raise UsageError("--step-time needs a loop that takes its batches from a DataLoader; leave it out")
    task = trainer.assign("drive", feed=identity_of(seen), step_s=step_s, on_all_ranks=True)
    trainer.wait(lambda: task in seen.process.done, trainer.budget.left_s)
    return watching.watch(trainer, since_s=now() + step_s)


def _measure(
    trainer: Trainer, name: str, options: Options, cache: str, has_loop: bool
) -> ProfileMeasurements:
    seen = None
    with contextlib.suppress(Finished):
        startup.await_training(trainer, options.startup_s, _say)
        if has_loop and options.step_s is not None:
            seen = _watch_with_given_step(trainer, options.step_s)
        else:
            seen = watching.watch(trainer, since_s=None if has_loop else trainer.budget.started_s)
    if seen is None and trainer.launched.poll() == 0 and not trainer.events.errors:
        seen = watching.observe(trainer, 0)
    if seen is None or trainer.events.errors or trainer.launched.poll():
        raise startup.failure(trainer)
    step_s = options.step_s if has_loop else options.step_s or 0
    experiments = Experiments(trainer, seen, name or seen.facts.dataset, step_s, cache)
    experiments.run(options.data)
    if status := trainer.launched.poll():
        experiments.doubt(f"The script failed with exit code {status}; its output above may say why.")
    return experiments.measured


def _cache_place() -> str | None:
    """A trial's cache lies on the disk that the real one would."""
    with contextlib.suppress(OSError):
        os.makedirs(cache_home(), 0o700, exist_ok=True)
    return cache_home() if os.access(cache_home(), os.W_OK) else None


def _profile(
    start: Callable[[str], launch.Launched], name: str, options: Options, *, has_loop: bool
) -> ProfileReport:
    with scratch_folder("iobench-", None) as folder, scratch_folder("trial-", _cache_place()) as cache:
        trainer = Trainer(folder, start, Budget(options.budget_s, options.progress))
        try:
            measured = _measure(trainer, name, options, cache, has_loop)
        finally:
            Ending(trainer, _say).end()
    duration_s = max(0, now() - trainer.budget.started_s)
    return ProfileReport.of(conclude(measured.model_copy(update={"duration_s": duration_s})))
