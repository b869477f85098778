"""A profile from the first step on: watch, look inside the loader, check it, and try what may help."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

from iobench.core.units import format_bytes, format_seconds
from iobench.diagnosis.advice.fixes import in_words
from iobench.diagnosis.advice.profile import is_problem
from iobench.diagnosis.machine import machine_facts
from iobench.diagnosis.profiling import watching
from iobench.diagnosis.profiling.candidates import Candidates
from iobench.diagnosis.profiling.checks import Checks, identity_of
from iobench.diagnosis.profiling.costs import loading_costs, loading_sources, step_costs
from iobench.diagnosis.profiling.files import files_of, pipeline_of
from iobench.diagnosis.profiling.observation import LOADER_KINDS, Observation
from iobench.diagnosis.profiling.timeline import Timeline
from iobench.diagnosis.profiling.trainer import Finished, Trainer
from iobench.diagnosis.profiling.tuning import Tuning
from iobench.diagnosis.profiling.windows import Windows
from iobench.results.profile import CacheCost, LoaderSetup, Obstacle, Problem, ProfileMeasurements
from iobench.system.limits import file_system

_TRACING_SHARE = 0.008
_LEAST_TIMEOUT_S = 20
_TRIALS_OF_A_FIX = 6
"""Three rounds, each beside today's setup."""


def cache_home() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "iobench")


class Experiments:
    def __init__(
        self, trainer: Trainer, seen: Observation, subject: str, step_s: float | None, cache_folder: str
    ) -> None:
        """`cache_folder` is the trials' own."""
        self._trainer, self._seen, self._cache_folder = trainer, seen, cache_folder
        self._inspected: dict[str, Any] = {}
        self._checks: Checks | None = None
        machine = machine_facts(os.getcwd())
        versions = {
            "iobench": machine.versions["iobench"],
            **{n: v for n, v in seen.process.versions.items() if v},
        }
        self.measured = ProfileMeasurements(
            subject=subject,
            machine=machine.model_copy(update={"versions": versions}),
            loader=seen.facts,
            step_time_s=step_s,
            costs=loading_costs(seen),
            idle_workers=seen.idle_workers(),
            sources={
                file: hashlib.sha256(Path(file).read_bytes()).hexdigest()
                for file in sorted(loading_sources(seen))
                if os.path.isfile(file)
            },
        )
        self._account(None, None)

    def _note(self, **fields: Any) -> None:
        self.measured = self.measured.model_copy(update=fields)

    def doubt(self, text: str) -> None:
        self._note(caveats=[*self.measured.caveats, text])

    def _account(self, at_feeds: Timeline | None, everywhere: Timeline | None) -> None:
        seen = self._seen
        phases_s = seen.phases_s(at_feeds)
        self._note(
            loop=seen.loop(phases_s, self.measured.costs),
            phases={phase: seconds / seen.timeline.wall_s for phase, seconds in phases_s.items()},
            step_costs=step_costs(seen, everywhere or seen.timeline),
        )

    def _inspect(self, data: str | None) -> None:
        trainer, seen, facts = self._trainer, self._seen, self._seen.facts
        trainer.budget.report("looking inside the loader")
        timeout_s = max(_LEAST_TIMEOUT_S, trainer.budget.seconds / 2, 30 * self.measured.batch_s())
        answer = trainer.ask(
            "inspect",
            timeout_s,
            feed=identity_of(seen),
            seconds=_TRACING_SHARE * trainer.budget.seconds,
            cache_folder=self._cache_folder,
            data=data,
        )
        if "failure" in answer:
            self.doubt(f"No fix was tried, as the loader failed apart from the script: {answer['failure']}.")
            return
        self._inspected, pipeline = answer, pipeline_of(answer, facts.batch_size)
        self._note(pipeline=pipeline, files=files_of(answer, pipeline, facts.samples, data))
        if files := self.measured.files:
            self._note(
                machine=self.measured.machine.model_copy(update={"file_system": file_system(files.example)})
            )
        if facts.kind != "iterable":
            self._checks = Checks(trainer, seen, answer, timeout_s)
            self._note(problems=self._checks.problems())

    def _cache_bytes(self) -> int:
        """Where files come again within an epoch, each needs only one entry."""
        pipeline, files, opened = self.measured.pipeline, self.measured.files, self._inspected["opened"]
        assert pipeline
        size_bytes = pipeline.cached_sample_bytes * (self.measured.loader.samples or 0)
        if files and opened and not files.is_lower_bound:
            sample_bytes = sum(
                os.path.getsize(path) * count for path, count in opened.items() if os.path.isfile(path)
            )
            sample_bytes /= self._inspected["batches"] * pipeline.batch_samples
            size_bytes = min(
                size_bytes, files.dataset_bytes * pipeline.cached_sample_bytes / max(1, sample_bytes)
            )
        return round(size_bytes)

    def _against_cache(self, setup: LoaderSetup) -> Obstacle | None:
        """Its gain would last only as long as the trial."""
        size_bytes, files = self._cache_bytes(), self.measured.files
        memory_bytes, size = self.measured.machine.cache_memory_bytes, format_bytes(size_bytes)
        if size_bytes > shutil.disk_usage(self._cache_folder).free:
            return Obstacle(
                setup=setup, text=f"The cache would need {size}, more than {cache_home()} has free."
            )
        if size_bytes > memory_bytes and not (files and files.dataset_bytes > size_bytes):
            text = f"The cache would need {size} and outgrow the memory, so its gain depends on the disk."
            return Obstacle(setup=setup, text=text)
        return None

    def _obstacle(self, setup: LoaderSetup) -> Obstacle | None:
        if self._checks:
            return self._checks.obstacle(setup) or (self._against_cache(setup) if setup.cached else None)
        source = next(
            source for source in self._seen.process.sources if source.get("feed") == self._seen.feed
        )
        reason = source["unsafe_ahead"]
        return (
            Obstacle(setup=setup, text=f"That would change the batches, as {reason}.", is_wrong=True)
            if reason
            else None
        )

    def _tune(self) -> None:
        trainer, seen, loop = self._trainer, self._seen, self.measured.loop
        assert loop and loop.wall_s
        restarts = bool(self._checks and self._checks.restarts_each_step())
        candidates = Candidates(self.measured, self._inspected, seen.burst(), restarts)
        windows = Windows(trainer, seen, self._cache_folder)
        tuning = Tuning(trainer, windows, seen.facts.setup, loop.wall_s, self._obstacle)
        waits_s = (
            self.measured.phases["wait" if seen.facts.has_gradients else "validation_wait"] * loop.wall_s
        )
        try:
            tuning.screen(candidates.families(), loop.wall_s - waits_s - loop.contention_s)
            tuning.confirm()
        finally:
            tuning.check_again()
            self._note(trials=tuning.trials(), finalists=tuning.finalists, obstacles=tuning.obstacles)
        today = seen.facts.setup
        for setup, reason in tuning.failures().items():
            self.doubt(f"The trial of {in_words(today, setup)} was given up: {reason}.")
        if unaffordable := tuning.scheduler.unaffordable:
            names = "; ".join(in_words(today, setup) for setup in unaffordable)
            needed_s = trainer.budget.seconds + _TRIALS_OF_A_FIX * sum(unaffordable.values())
            self.doubt(f"The budget left no time to try {names}. About {format_seconds(needed_s)} would.")
        if windows.first_fill_s and any(setup.cached for setup in tuning.finalists):
            first_epoch = max(1, windows.first_fill_s * seen.batches_per_step / loop.wall_s)
            self._note(cache_cost=CacheCost(size_bytes=self._cache_bytes(), first_epoch=first_epoch))

    def _watch_device(self) -> None:
        self._trainer.budget.report("telling the device's time from the host's")
        self._account(
            *(watching.watch_drained(self._trainer, self._seen, where) for where in ("feeds", "everywhere"))
        )

    def run(self, data: str | None) -> None:
        seen, facts = self._seen, self._seen.facts
        name = hashlib.sha256(facts.file.encode()).hexdigest()[:8]
        self._note(cache_folder=os.path.join(cache_home(), f"{Path(facts.file).stem or 'loader'}-{name}"))
        if watching.left_loader_s(seen.process):
            text = (
                "The loop goes on without its loader, as with itertools.cycle, so each epoch repeats the "
                "first one's order and augmentations. Iterate the loader again."
            )
            self._note(problems=[Problem(kind="repeated_augmentations", text=text)])
        try:
            if seen.on_cuda:
                self._watch_device()
            self._trainer.order(samples=False)
            if facts.kind in LOADER_KINDS and not facts.setup.reads_ahead:
                self._inspect(data)
            is_wrapped_function = facts.kind == "function" and isinstance(seen.feed, int)
            if (self._checks or is_wrapped_function) and (is_problem(self.measured) or seen.on_cuda):
                self._tune()
        except Finished:
            self.doubt("The script ended before all was tried. Give it more epochs for the rest.")
