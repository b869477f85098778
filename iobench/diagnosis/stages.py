"""The stages of a run. Each spends its rounds on what the figures so far favour."""

import contextlib
import dataclasses
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from iobench.core.errors import Error, TruncatedWarning, blame
from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.diagnosis.advice.ranking import CONFIRMING_ROUNDS, Ranking
from iobench.diagnosis.contenders.contenders import CEILING, LOADER, READER, Contenders
from iobench.diagnosis.contenders.conversions import add_conversions
from iobench.diagnosis.contenders.copies import add_copy
from iobench.diagnosis.contenders.facts import dataset_facts
from iobench.diagnosis.contenders.preparation import prepare
from iobench.diagnosis.contenders.scratch import choose_scratch, nearer_place, same_disk, scratch_in
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.machine import machine_facts
from iobench.diagnosis.nodes import measure_scaling
from iobench.diagnosis.sizes import announce_needs, measure_sizes
from iobench.diagnosis.trials.process import TrialProcess
from iobench.diagnosis.trials.schedule import Schedule
from iobench.reading.source import Source
from iobench.results import Caveat, CaveatKind, Measurements, Scaling
from iobench.storage.eviction import can_evict
from iobench.storage.local import LOCAL
from iobench.storage.remote.file_system import locate
from iobench.system.signals import exiting_on_signals

_CONVERTING_SHARE = 0.3
_EMULATED_STEPS = 8
_STEADY_LIMIT_S = 600
_MOST_FINAL_ROUNDS = 20
_WAITS_BELOW, _MANY_WORKERS = 0.4, (4, 8, 16, 32)
_CAVEATS: dict[CaveatKind, str] = {
    "reading-only": ("This covers reading only. iobench profile train.py times your whole loader."),
    "no-scratch": (
        "There was nowhere to write trial conversions, so only readers were compared; give --scratch."
    ),
    "cold-unverified": (
        "Files were evicted, but no read from the storage was seen, so cold figures are unverified."
    ),
    "lower-caches": (
        "Eviction cannot reach a hypervisor's or server's cache, and leaves file metadata cached."
    ),
}


class Stages:
    def __init__(
        self,
        contenders: Contenders,
        schedule: Schedule,
        budget_s: float,
        folder: str | None,
        report: Callable[[str], None],
    ) -> None:
        self._folder, self._report = folder, report
        self._contenders, self._schedule, self._budget_s = contenders, schedule, budget_s
        self._machine, self._dataset = machine_facts(contenders.data_file), dataset_facts(contenders)
        if "memory_bytes" in contenders.workload.assumed:  # free memory moves, and a page gives one figure
            self._machine = self._machine.model_copy(
                update={"cache_memory_bytes": contenders.workload.memory_bytes}
            )
        self._start = Setup(contenders.workload.baseline, contenders.workload.workers)
        self._rest_s: float | None = None
        self._scaling: list[Scaling] = []

    def measurements(self) -> Measurements:
        return Measurements(
            machine=self._machine,
            dataset=self._dataset,
            workload=self._contenders.workload,
            contenders=list(self._contenders.records.values()),
            trials=self._schedule.trials(),
            curve=self._schedule.curve,
            emulations=self._schedule.emulations,
            storage=self._contenders.storage,
            scaling=self._scaling,
            rest_s_per_sample=self._rest_s,
            caveats=[*self._contenders.caveats, *self._schedule.caveats],
        )

    def _ranking(self) -> Ranking:
        return Ranking(Forecast(self.measurements()), least_rounds=1)

    def _named(self, *roles: str) -> list[str]:
        return [name for name, contender in self._contenders.records.items() if contender.role in roles]

    def _note(self, kind: CaveatKind, text: str | None = None) -> None:
        self._schedule.caveats.append(Caveat(kind=kind, text=text or _CAVEATS[kind]))

    def _needs_cold(self) -> bool:
        largest = max(contender.size_bytes for contender in self._contenders.records.values())
        return largest > self._contenders.workload.memory_bytes

    def _run_round(self, setups: list[Setup], label: str, *, keep: float, cold: bool = True) -> None:
        """`keep` is the share of the budget to leave for later stages; a negative one may overrun it."""
        self._schedule.run_round(setups, label, cold=cold, keep_s=keep * self._budget_s)

    def prepare_eviction(self, evict: bool) -> None:
        reason = None
        if self._dataset.in_memory:
            reason = f"The dataset is on {self._machine.file_system}, in memory, where nothing can be cold"
        elif not evict:
            reason = "--no-evict leaves the cache alone"
        elif not can_evict():
            reason = "This system cannot evict a file from its cache"
        if reason:
            self._schedule.cold = False
            self._note("no-cold", f"{reason}: only warm reads were measured.")
        else:
            self._contenders.evict_sample()
        self._contenders.close()

    def split_own_function(self) -> None:
        for reading in self._named("reading"):
            self._rest_s = self._schedule.charge_the_rest(self._start.contender, reading)
        if dropped := self._contenders.records[self._start.contender].dropped:
            raise Error(f"the baseline {self._start.contender} cannot be run: {dropped}")

    def screen(self) -> None:
        """Try everything without workers. Those that are far behind get no second round."""
        essential = [Setup(self._start.contender, 0), Setup(READER, 0), self._start]
        others = [Setup(name, 0) for name in self._named("library", "copy", "convert", "ceiling")]
        likeliest = [Setup(name, 0) for name in self._named("convert")[:1]]
        others = [setup for setup in others if setup not in likeliest]
        self._schedule.run_round(
            [*essential, *likeliest], "screening", optional=others, keep_s=0.3 * self._budget_s
        )
        self._run_round(
            [*essential, *(Setup(name, 0) for name in self._leaders(3, 1.5))], "screening", keep=0.45
        )

    def _leaders(self, most: int, within: float) -> list[str]:
        """Return the best few of each kind of fix, of those that are not far behind iobench on the source."""
        forecast = self._ranking().forecast
        rates = {setup.contender: forecast.rate(setup) for setup in forecast.setups if not setup.workers}
        leaders = []
        for role in ("library", "copy", "convert"):
            names = sorted(
                (name for name in self._named(role) if name in rates), key=rates.__getitem__, reverse=True
            )
            least = max([rates.get(READER, 0), *(rates[name] for name in names)]) / within
            close = [name for name in names[:most] if rates[name] >= least]
            leaders += close or names[: role == "copy"]
        return leaders

    def sweep_workers(self) -> None:
        if self._dataset.trainer:  # it sets its own
            return
        cpus = self._machine.cpus
        counts = sorted({cpus, *(count for count in (2, 4, 8, 16, 32) if count < cpus)}, reverse=True)
        counts = [0, *counts[:: -(-len(counts) // 3)]]
        names = [self._start.contender, READER, *self._leaders(1, 1.3)]
        setups = [self._start, *(Setup(name, count) for name in names for count in counts)]
        setups += [Setup(LOADER, 0), *self._more_in_flight(names)]
        self._run_round(setups, "sweeping workers", keep=0.15)
        if self._schedule.left_s - self._schedule.cost_s(setups) > 0.35 * self._budget_s:
            self._run_round(setups, "sweeping workers", keep=0.15, cold=self._needs_cold())

    def _more_in_flight(self, names: list[str]) -> Iterator[Setup]:
        """A loader that waits for one request at a time can use more workers than there are cores."""
        forecast, cpus, storage = self._ranking().forecast, self._machine.cpus, self._contenders.storage
        for name in names if storage and storage.is_high_latency and storage.overlaps else ():
            busy_share = forecast.busy_share(Setup(name, 0))
            if busy_share < _WAITS_BELOW and self._contenders.replays[name].is_high_latency:
                counts = [count for count in _MANY_WORKERS if cpus < count <= 2 * cpus / busy_share]
                yield from (Setup(name, count) for count in counts[::-2][:2])

    def _through_own_library(self, converted: Setup) -> list[Setup]:
        """Enter a conversion as its format's library reads it, unless that has been done."""
        is_done = any(other.plain_of == converted.contender for other in self._contenders.records.values())
        if is_done or self._contenders.replays[converted.contender].kind != "iobench":
            return []
        return [Setup(self._contenders.add_plain(converted.contender), converted.workers)]

    def _compared(self, last: Setup | None) -> list[Setup]:
        """Today's loader and the advised one, or iobench's reader where there is no advice."""
        return [self._start, last if last and last != self._start else Setup(READER, 0)]

    def describe_finalists(self) -> None:
        """What the report shows beside the verdict: ceilings, own libraries, the size curve and the step."""
        schedule, keep_s, ranking = self._schedule, 0.2 * self._budget_s, self._ranking()
        last = ranking.end or self._start
        extras = [Setup(CEILING, workers) for workers in {last.workers, self._start.workers}]
        if converted := ranking.best(("convert",), self._start):
            extras += self._through_own_library(converted)
        self._run_round(extras, "comparing", keep=0.1)
        for setup in self._compared(last):
            schedule.grow(setup, self._contenders.tried_bytes(setup.contender), keep_s)
        step_s = self._contenders.workload.step_time_s
        for setup in dict.fromkeys([self._start, last]):
            if step_s and _EMULATED_STEPS * max(1, setup.workers) * step_s < (schedule.left_s - keep_s) / 3:
                schedule.emulate(setup, cold=ranking.forecast.cached_share(setup.contender) < 0.5)

    def confirm(self) -> None:
        """Measure the finalists again and again, at least once after they were picked."""
        schedule = self._schedule
        for played in range(_MOST_FINAL_ROUNDS):
            ranking = self._ranking()
            finalists = ranking.finalists()
            if not finalists:
                return
            least = min(len(ranking.ratios(setup, self._start)) for setup in finalists)
            is_needed = (least < CONFIRMING_ROUNDS or not played) and schedule.can_afford(finalists)
            if not is_needed and schedule.left_s < schedule.cost_s(finalists):
                return
            ceiling = [Setup(CEILING, finalists[-1].workers)] * (played in (1, 3))
            self._run_round([*finalists, *ceiling], "confirming", keep=-1, cold=self._needs_cold())

    def describe_winner(self) -> None:
        """Confirming may have brought another conversion to the front."""
        last = Ranking(Forecast(self.measurements())).end
        if last and self._contenders.records[last.contender].role == "convert":
            self._run_round(self._through_own_library(last), "comparing", keep=-0.1)
        for setup in self._compared(last):
            self._schedule.add_trials_to_curve(setup, self._contenders.tried_bytes(setup.contender))

    def announce_sizes(self, sizes_bytes: list[int]) -> None:
        announce_needs(self._contenders, sizes_bytes, self._folder, self._budget_s)

    def measure_sizes(self, sizes_bytes: list[int]) -> None:
        assert self._folder
        if self._contenders.records[self._start.contender].dropped:
            return
        last = Ranking(Forecast(self.measurements())).end
        if last and self._contenders.records[last.contender].role == "copy":
            last = Setup(READER, last.workers)
        setups = [(name, workers) for name, workers in self._compared(last)]
        measure_sizes(
            self._contenders, self._schedule, setups, sizes_bytes, self._folder, self._budget_s, self._report
        )

    def measure_scaling(self, client: Any) -> None:
        self._scaling = measure_scaling(client, self._contenders, self._budget_s / 30, self._report)

    def settle(self) -> None:
        self._schedule.settle(self._start, self._dataset.size_bytes, _STEADY_LIMIT_S)
        if reader := self._ranking().best(("reader",), self._start):
            self._schedule.settle(reader, self._dataset.size_bytes, _STEADY_LIMIT_S)

    def add_caveats(self) -> None:
        checks = {trial.cache_check for trial in self._schedule.trials() if trial.cache == "cold"}
        if "failed" in checks:
            self._note(
                "no-cold",
                "Evicted files were still read from a cache: another process "
                "may have them mapped, or the file "
                "system keeps its own. Those trials have no cold figure.",
            )
        if "unverified" in checks:
            self._note("cold-unverified")
        if checks - {"failed"} and not self._contenders.source.fs.is_remote:
            self._note("lower-caches")
        if self._folder is None:
            self._note("no-scratch")
        if self._rest_s is None:
            self._note("reading-only")


@contextlib.contextmanager
def staged(
    open_source: Callable[[], Source],
    flags: Flags,
    started_s: float,
    budget_s: float,
    report: Callable[[str], None],
    scratch: str | None = None,
    steady: bool = False,
    evict: bool = True,
) -> Iterator[Stages]:
    """Make the contenders. Their scratch data and their trial process last as long as the context."""
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(exiting_on_signals())
        cleanup.enter_context(warnings.catch_warnings(action="ignore", category=TruncatedWarning))
        source = open_source()
        process = cleanup.enter_context(contextlib.closing(TrialProcess()))
        try:
            contenders = prepare(source, flags, budget_s, may_evict=evict)
            if source.fs.is_remote:
                downloads = cleanup.enter_context(scratch_in(LOCAL, tempfile.gettempdir()))
                contenders.batching = dataclasses.replace(contenders.batching, downloads=downloads)
            contenders.add_readers(steady=steady)
            fs, asked = locate(scratch, source.options.storage_options) if scratch else (LOCAL, None)
            data_file, folder = contenders.data_file, None
            place = choose_scratch(source.path, data_file, asked)
            if place and not (fs.is_remote or same_disk(place, data_file)):
                near: str | None = place
            else:
                near = nearer_place(source.path, data_file) if contenders.is_high_latency else None
            if near:
                report("copying a sample")
                add_copy(contenders, near, cleanup.enter_context(scratch_in(LOCAL, near)))
            if place:
                folder, deadline_s = (
                    cleanup.enter_context(scratch_in(fs, place)),
                    started_s + _CONVERTING_SHARE * budget_s,
                )
                add_conversions(contenders, place, folder, deadline_s, report, evict, fs)
        except OSError as error:
            raise blame(error.filename or source.path, error) from error
        records, replays, workload = contenders.records, contenders.replays, contenders.workload
        schedule = Schedule(records, replays, workload, process, budget_s, started_s + budget_s, report)
        stages = Stages(contenders, schedule, budget_s, folder, report)
        stages.prepare_eviction(evict)
        yield stages
