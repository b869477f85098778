"""The stages of a run. Each spends its rounds on what the figures so far favour."""

from iobench.advice.forecast import Forecast, Setup
from iobench.advice.ladder import CONFIRMING_ROUNDS, Ladder
from iobench.errors import Error
from iobench.harness import preparation
from iobench.harness.lineup import CEILING, READER, Lineup
from iobench.harness.rounds import Rounds
from iobench.results import Caveat, CaveatKind, Measurements
from iobench.system.cache import can_evict

_EMULATED_STEPS = 8
_MOST_FINAL_ROUNDS = 20
_CAVEATS: dict[CaveatKind, str] = {
    "reading-only": (
        "This covers reading only. To time your augmentation too, give --baseline module:function."
    ),
    "no-scratch": (
        "There was nowhere to write trial conversions, so only readers were compared; give --scratch."
    ),
    "cold-unverified": (
        "Files were evicted, but no read from a device was counted, so cold figures are unverified."
    ),
    "lower-caches": (
        "Eviction cannot reach a hypervisor's or server's cache, and leaves file metadata cached."
    ),
}


class Stages:
    def __init__(self, lineup: Lineup, rounds: Rounds, budget_s: float) -> None:
        self._lineup, self._rounds, self._budget_s = lineup, rounds, budget_s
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

    def _needs_cold(self) -> bool:
        largest = max(contender.size_bytes for contender in self._lineup.contenders.values())
        return largest > self._lineup.workload.memory_bytes

    def _play(self, setups: list[Setup], label: str, *, keep: float, cold: bool = True) -> None:
        """`keep` is the share of the budget to leave for later stages; a negative one may overrun it."""
        self._rounds.play(setups, label, cold=cold, keep_s=keep * self._budget_s)

    def prepare_eviction(self, evict: bool) -> None:
        reason = None
        if self._dataset.in_memory:
            reason = f"The dataset is on {self._machine.file_system}, in memory, where nothing can be cold"
        elif not evict:
            reason = "--no-evict leaves the cache alone"
        elif not can_evict():
            reason = "This system cannot evict a file from its cache"
        if reason:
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
        essential = [Setup(self._start.contender, 0), Setup(READER, 0), self._start]
        others = [Setup(name, 0) for name in self._named("library", "copy", "convert", "ceiling")]
        self._rounds.play(essential, "screening", optional=others, keep_s=0.3 * self._budget_s)
        self._play([*essential, *(Setup(name, 0) for name in self._leaders(3, 1.5))], "screening", keep=0.45)

    def _leaders(self, most: int, within: float) -> list[str]:
        """Return the best few of each kind of fix, of those that are not far behind iobench on the source."""
        forecast = self._ladder().forecast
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
        cpus = self._machine.cpus
        counts = sorted({cpus, *(count for count in (2, 4, 8, 16, 32) if count < cpus)}, reverse=True)
        counts = [0, *counts[:: -(-len(counts) // 3)]]
        names = [self._start.contender, READER, *self._leaders(1, 1.3)]
        setups = [self._start, *(Setup(name, count) for name in names for count in counts)]
        self._play(setups, "sweeping workers", keep=0.15)
        if self._rounds.left_s - self._rounds.cost_s(setups) > 0.35 * self._budget_s:
            self._play(setups, "sweeping workers", keep=0.15, cold=self._needs_cold())

    def _through_own_library(self, converted: Setup) -> list[Setup]:
        """Enter a conversion as its format's library reads it, unless that has been done."""
        if any(contender.plain_of == converted.contender for contender in self._lineup.contenders.values()):
            return []
        return [Setup(self._rounds.enter(self._lineup.add_plain(converted.contender)), converted.workers)]

    def describe_finalists(self) -> None:
        """What the report shows beside the verdict: ceilings, own libraries, the size curve and the step."""
        rounds, keep_s, ladder = self._rounds, 0.2 * self._budget_s, self._ladder()
        last = [self._start, *(rung.setup for rung in ladder.climb() if rung.is_advised)][-1]
        extras = [Setup(CEILING, workers) for workers in {last.workers, self._start.workers}]
        if converted := ladder.best(("convert",), self._start):
            extras += self._through_own_library(converted)
        self._play(extras, "comparing", keep=0.1)
        rounds.grow(self._start, keep_s)
        rounds.grow(Setup(READER, 0) if last.contender == self._start.contender else last, keep_s)
        step_s = self._lineup.workload.step_time_s
        for setup in dict.fromkeys([self._start, last]):
            if step_s and _EMULATED_STEPS * max(1, setup.workers) * step_s < (rounds.left_s - keep_s) / 3:
                rounds.emulate(setup, cold=ladder.forecast.cached_share(setup.contender) < 0.5)

    def confirm(self) -> None:
        """Measure the finalists again and again, at least once after they were picked."""
        rounds = self._rounds
        for played in range(_MOST_FINAL_ROUNDS):
            ladder = self._ladder()
            finalists = ladder.finalists()
            if not finalists:
                return
            least = min(len(ladder.ratios(setup, self._start)) for setup in finalists)
            is_needed = (least < CONFIRMING_ROUNDS or not played) and rounds.left_s > -0.25 * self._budget_s
            if not is_needed and rounds.left_s < rounds.cost_s(finalists):
                return
            ceiling = [Setup(CEILING, finalists[-1].workers)] * (played in (1, 3))
            self._play([*finalists, *ceiling], "confirming", keep=-1, cold=self._needs_cold())

    def describe_winner(self) -> None:
        """Confirming may have brought another conversion to the front."""
        for rung in Ladder(Forecast(self.measurements())).climb():
            if rung.action == "convert" and rung.is_advised:
                self._play(self._through_own_library(rung.setup), "comparing", keep=-0.1)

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
