"""`iobench.run`: measure a dataset, and say what to change."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable
from typing import Unpack

from iobench.advice import conclude
from iobench.advice.forecast import Forecast, Setup
from iobench.advice.ladder import CONFIRMING_ROUNDS, Ladder
from iobench.crops import Crop, CropLike
from iobench.errors import Error, TruncatedWarning
from iobench.harness import preparation
from iobench.harness.lineup import CEILING, Lineup
from iobench.harness.referee import Referee
from iobench.harness.rounds import Rounds
from iobench.harness.scratch import choose_scratch, scratch_folder
from iobench.harness.workload import Flags
from iobench.reader import Reader, source_of
from iobench.report.display import Report
from iobench.results import Caveat, CaveatKind, Measurements, Sampler
from iobench.sources.options import PathLike, SourceArguments
from iobench.system.cache import can_evict
from iobench.system.signals import exiting_on_sigterm
from iobench.units import parse_bytes, parse_seconds

_MOST_FINAL_ROUNDS = 20
_CAVEATS: dict[CaveatKind, str] = {
    "reading-only": "This covers reading only. To time your augmentation too, give --baseline module:function.",
    "no-scratch": "There was nowhere to write trial conversions, so only readers were compared; give --scratch.",
    "cold-unverified": "Files were evicted, but no read from a device was counted, so cold figures are unverified.",
    "lower-caches": "Eviction cannot reach a hypervisor's or server's cache, and leaves file metadata cached.",
}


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

    with (
        exiting_on_sigterm(),
        warnings.catch_warnings(action="ignore", category=TruncatedWarning),
        contextlib.closing(Referee()) as referee,
    ):
        report("looking at the dataset")
        lineup = preparation.prepare(source_of(path, options), flags, budget_s)
        lineup.add_readers(steady=steady)
        place = choose_scratch(
            lineup.source.path, preparation.data_file(lineup), scratch and os.fspath(scratch)
        )
        with scratch_folder(place) as folder:
            if place and folder:
                lineup.add_conversions(place, folder, started_s + 0.3 * budget_s, report)
            referee.brief(preparation.arena_of(lineup))
            study = _Study(
                lineup, referee, Rounds(lineup, referee, budget_s, started_s + budget_s, report), budget_s
            )
            study.prepare_eviction(evict)
            study.split_own_function()
            study.screen()
            study.sweep_workers()
            study.describe_finalists()
            study.confirm()
            if steady:
                study.settle()
            study.add_caveats(had_scratch=folder is not None)
    measured = study.measurements().model_copy(update={"duration_s": time.perf_counter() - started_s})
    return Report.of(conclude(measured))


class _Study:
    """The stages of a run. Each spends its rounds on what the figures so far favour."""

    def __init__(self, lineup: Lineup, referee: Referee, rounds: Rounds, budget_s: float) -> None:
        self._lineup, self._referee, self._rounds, self._budget_s = lineup, referee, rounds, budget_s
        self._machine, self._dataset = preparation.machine_facts(lineup), preparation.dataset_facts(lineup)
        self._start = Setup(lineup.workload.baseline, lineup.workload.workers)
        self._rest_s: float | None = None

    def measurements(self) -> Measurements:
        return Measurements(
            machine=self._machine,
            dataset=self._dataset,
            workload=self._lineup.workload,
            contenders=list(self._lineup.contenders.values()),
            trials=self._rounds.trials(),
            curve=self._rounds.curve,
            emulations=self._rounds.emulations,
            rest_s_per_sample=self._rest_s,
            caveats=self._lineup.caveats,
        )

    def _ladder(self) -> Ladder:
        return Ladder(Forecast(self.measurements()), least_rounds=1)

    def _named(self, *roles: str) -> list[str]:
        return [name for name, contender in self._lineup.contenders.items() if contender.role in roles]

    def _note(self, kind: CaveatKind, text: str | None = None) -> None:
        self._lineup.caveats.append(Caveat(kind=kind, text=text or _CAVEATS[kind]))

    def prepare_eviction(self, evict: bool) -> None:
        reasons = {
            f"The dataset is on {self._machine.file_system}, in memory, where nothing can be cold": self._dataset.in_memory,
            "--no-evict leaves the cache alone": not evict,
            "This system cannot evict a file from its cache": not can_evict(),
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            self._rounds.cold = False
            self._note("no-cold", f"{reason}: only warm reads were measured.")
        else:
            self._lineup.sync_sources()
        self._lineup.close()

    def split_own_function(self) -> None:
        for reading in self._named("reading"):
            self._rest_s = self._rounds.charge_the_rest(self._start.contender, reading)
        if dropped := self._lineup.contenders[self._start.contender].dropped:
            raise Error(f"the baseline {self._start.contender} cannot be run: {dropped}")

    def screen(self) -> None:
        """Try everything without workers. Those that are far behind get no second round."""
        essential = [Setup(name, 0) for name in self._named("baseline", "reader")]
        others = [Setup(name, 0) for name in self._named("library", "copy", "convert", "ceiling")]
        self._rounds.play([*essential, self._start], "screening", keep_s=-self._budget_s)
        self._rounds.count -= 1  # the same round goes on
        self._rounds.play(others, "screening", keep_s=0.3 * self._budget_s)
        again = [*essential, self._start, *(Setup(name, 0) for name in self._leaders(3, 1.5))]
        self._rounds.play(again, "screening", keep_s=0.45 * self._budget_s)

    def _leaders(self, most: int, within: float) -> list[str]:
        """Return the best few of each kind of fix, of those that are not far behind iobench on the source."""
        forecast = self._ladder().forecast
        rates = {setup.contender: forecast.rate(setup) for setup in forecast.setups if not setup.workers}
        leaders = []
        for role in ("library", "copy", "convert"):
            names = sorted(
                (name for name in self._named(role) if name in rates), key=rates.__getitem__, reverse=True
            )
            least = max([rates.get("iobench", 0), *(rates[name] for name in names)]) / within
            close = [name for name in names[:most] if rates[name] >= least]
            leaders += close or names[: role == "copy"]
        return leaders

    def _worker_counts(self) -> list[int]:
        cpus = self._machine.cpus
        counts = sorted({cpus, *(count for count in (2, 4, 8, 16, 32) if count < cpus)})
        return counts if len(counts) <= 3 else counts[::-1][:: -(-len(counts) // 3)]

    def sweep_workers(self) -> None:
        names = [self._start.contender, "iobench", *self._leaders(1, 1.3)]
        setups = [
            self._start,
            *(Setup(name, count) for name in names for count in (0, *self._worker_counts())),
        ]
        for keep in (0.2, 0.35):
            if self._rounds.left_s - self._rounds.cost_s(setups) > keep * self._budget_s or keep == 0.2:
                self._rounds.play(
                    setups,
                    "sweeping workers",
                    cold=self._needs_cold() or keep == 0.2,
                    keep_s=0.15 * self._budget_s,
                )

    def _needs_cold(self) -> bool:
        largest = max(contender.size_bytes for contender in self._lineup.contenders.values())
        return largest > self._lineup.workload.memory_bytes

    def _advised(self) -> list[Setup]:
        return [rung.setup for rung in self._ladder().climb() if rung.is_advised]

    def describe_finalists(self) -> None:
        """What the report shows beside the verdict: ceilings, own libraries, the size curve and the step."""
        rounds, keep_s, advised = self._rounds, 0.2 * self._budget_s, self._advised()
        last = advised[-1] if advised else self._start
        extras = [Setup(CEILING, workers) for workers in {last.workers, self._start.workers} - {0}]
        if converted := self._ladder().best(("convert",), self._start):
            plain = self._lineup.add_plain(converted.contender)
            self._referee.enter(plain, self._lineup.entries[plain])
            extras.append(Setup(plain, converted.workers))
        rounds.play(extras, "comparing", keep_s=keep_s / 2)
        for setup in dict.fromkeys(
            [self._start, last if last.contender != self._start.contender else Setup("iobench", 0)]
        ):
            rounds.grow(setup, keep_s)
        step_s = self._lineup.workload.step_time_s
        for setup in dict.fromkeys([self._start, last]) if step_s else ():
            if (
                8 * max(1, setup.workers) * (step_s or 0) < rounds.left_s - keep_s > 0
                and (step_s or 0) < self._budget_s / 100
            ):
                rounds.emulate(setup, cold=self._ladder().forecast.cached_share(setup.contender) < 0.5)

    def confirm(self) -> None:
        """Measure the finalists again and again, in pairs. The verdict takes no step on fewer than three rounds."""
        rounds = self._rounds
        for played in range(_MOST_FINAL_ROUNDS):
            ladder = self._ladder()
            finalists = ladder.finalists()
            least = min(
                (len(ladder.ratios(setup, self._start)) for setup in finalists), default=CONFIRMING_ROUNDS
            )
            is_needed = (least < CONFIRMING_ROUNDS or not played) and rounds.left_s > -0.25 * self._budget_s
            if not finalists or not (is_needed or rounds.left_s > rounds.cost_s(finalists)):
                return
            rounds.play(finalists, "confirming", cold=self._needs_cold(), keep_s=-self._budget_s)

    def settle(self) -> None:
        self._rounds.settle(self._start)
        if reader := self._ladder().best(("reader",), self._start):
            self._rounds.settle(reader)

    def add_caveats(self, *, had_scratch: bool) -> None:
        checks = {trial.cache_check for trial in self._rounds.trials() if trial.cache == "cold"}
        if "failed" in checks:
            self._note(
                "no-cold",
                "Eviction failed, perhaps as another process has the files mapped: no cold figure is shown.",
            )
        if "unverified" in checks:
            self._note("cold-unverified")
        if checks - {"failed"}:
            self._note("lower-caches")
        if not had_scratch:
            self._note("no-scratch")
        if self._rest_s is None:
            self._note("reading-only")
