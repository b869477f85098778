"""The parent's side of a profile: its budget, its snapshot, and what has been measured so far."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate

from torch.utils.data import DataLoader

from iobench.core.errors import Error
from iobench.diagnosis.contenders.facts import machine_facts
from iobench.diagnosis.profiling import passes
from iobench.diagnosis.profiling.places import Site
from iobench.diagnosis.profiling.snapshot import Answer, Arguments, Snapshot, warm_up
from iobench.diagnosis.trials.interface import Failure
from iobench.results.profile import LoaderFacts, Loop, ProfileMeasurements

_SAMPLING_SHARE = 0.08
_WARM_UP_FROM_S = 0.3
_LEAST_TIMEOUT_S = 5


@dataclass
class Budget:
    started_s: float
    budget_s: float
    progress: Callable[[str, float, float], None] | None

    @property
    def left_s(self) -> float:
        return self.started_s + self.budget_s - time.perf_counter()

    def report(self, activity: str) -> None:
        if self.progress:
            self.progress(activity, min(self.budget_s, self.budget_s - self.left_s), self.budget_s)


class Experiments:
    def __init__(
        self, snapshot: Snapshot | None, clock: Budget, subject: str, facts: LoaderFacts, loop: Loop | None
    ) -> None:
        self._snapshot, self.clock = snapshot, clock
        self.measured = ProfileMeasurements(
            subject=subject, machine=machine_facts(os.getcwd()), loader=facts, loop=loop
        )
        self.one_off_s = 0.0
        """What a new process pays in the user's script, but no longer in an experiment."""

    def note(self, **fields: Any) -> None:
        self.measured = self.measured.model_copy(update=fields)

    def doubt(self, text: str) -> None:
        self.note(caveats=list(dict.fromkeys([*self.measured.caveats, text])))

    def call(
        self,
        activity: str,
        work: Callable[Concatenate[DataLoader[Any], Arguments], Answer],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Answer | Failure:
        if self._snapshot is None:
            return Failure("could not be copied")
        self.clock.report(activity)
        budget_s, left_s = self.clock.budget_s, self.clock.left_s
        # Until a first batch has come, nothing tells a hang from a slow start.
        timeout_s = min(budget_s / 3, left_s + budget_s / 5) if self.measured.costs else left_s
        return self._snapshot.call(max(_LEAST_TIMEOUT_S, timeout_s), work, *arguments, **options)

    def look_inside(self) -> None:
        facts, seconds = self.measured.loader, _SAMPLING_SHARE * self.clock.budget_s
        answer = self.call("timing your lines", passes.sample_lines, Site(facts.file, facts.line), seconds)
        if isinstance(answer, Failure):
            if self.measured.loop is None:
                raise Error(f"the loader failed: {answer.reason}")
            self.doubt(f"The loader could not be run apart from the script: {answer.reason}")
            self._snapshot = None
            return
        costs, pipeline = answer
        self.note(costs=costs)
        if pipeline.one_off_s > _WARM_UP_FROM_S:
            self.call("warming up", warm_up)
            self.one_off_s = pipeline.one_off_s
        if facts.is_iterable and facts.kind in ("DataLoader", "dataset"):
            asks = self.call("timing your lines", passes.asks_which_worker)
            pipeline = pipeline.model_copy(update={"is_sharded": asks is not False})
        self.note(pipeline=pipeline)
