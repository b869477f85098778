"""The safeguards of trials, and the scheduler."""

import contextlib
import math

import numpy as np
import pytest
import soundfile

from iobench.core.crops import Crop
from iobench.diagnosis.advice.forecast import Setup
from iobench.diagnosis.cold import cold_check
from iobench.diagnosis.contenders.preparation import prepare
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.measuring import Measuring
from iobench.diagnosis.scheduling import Budget, Scheduler
from iobench.diagnosis.trials.interface import Failure, TrialSettings
from iobench.diagnosis.trials.process import TrialProcess
from iobench.reading.reader import source_of

CODE = """
import os, time, torch
class Numbers:
    def __len__(self): return 10
    def __getitem__(self, index):
        {}
        return index
dataset = Numbers()
loader = torch.utils.data.DataLoader(dataset, 4, num_workers={})
"""
HANGS, GROWS = "time.sleep(600)", "held = [b'1' * 10**7 for _ in range(100)]; time.sleep(600)"


@pytest.fixture(scope="module")
def process():
    with contextlib.closing(TrialProcess()) as process:
        yield process


@pytest.fixture
def contenders(clips):
    contenders = prepare(source_of(clips, {}), Flags(crop=Crop.parse("0.25s"), batch_size=5), 60)
    contenders.add_readers()
    return contenders


@pytest.fixture
def measure(process, contenders):
    part = contenders.entrants["iobench"].form.warm_part()

    def measure(line, mode="continuous", seconds=0.02, timeout_s=60, workers=0):
        return process.measure(part, TrialSettings(CODE.format(line, workers), mode, seconds), timeout_s)

    return measure


@pytest.mark.slow
def test_a_trial_that_hangs_or_crashes_is_a_failure_and_the_next_one_runs(measure):
    assert measure("os._exit(3)") == Failure("crashed with exit code 3")
    assert measure(HANGS, timeout_s=1) == Failure("did not finish a trial in 1 s", is_late=True)
    assert measure("pass").samples > 0


@pytest.mark.parametrize("workers", [0, 2])
def test_short_epochs_are_timed_whole(workers, measure):
    timing = measure("pass", "epochs", workers=workers)
    assert (timing.samples % 10, len(timing.waits_s)) == (0, timing.samples // 10 * 3)


@pytest.mark.parametrize("turns, samples", [(1, 4), (2, 2)])
def test_the_turns_of_a_warm_up_are_not_timed(turns, samples, process, contenders):
    settings = TrialSettings(CODE.format("pass", 0), "continuous", 0, math.inf, warm_up_turns=turns)
    timing = process.measure(contenders.entrants["iobench"].form.warm_part(), settings, 60)
    assert timing.samples == samples  # an epoch has batches of 4, 4 and 2


def test_a_contender_with_wrong_samples_is_dropped(process, contenders, clips, tmp_path):
    for path in clips.rglob("*.wav"):
        (other := tmp_path / "other" / path.relative_to(clips)).parent.mkdir(exist_ok=True, parents=True)
        soundfile.write(other, np.roll(soundfile.read(path)[0], 1), 8000)
    contenders.entrants["iobench"].form.original = source_of(tmp_path / "other", {})
    measuring = Measuring(contenders, process, Budget(5), evicts=False)
    measuring.run(Setup("iobench", 0), 0)
    assert "other values than the source holds" in contenders.records["iobench"].dropped
    assert measuring.measurements().trials == []


def test_later_rounds_have_whole_batches_and_replace_the_screening(process, contenders):
    measuring = Measuring(contenders, process, Budget(5), evicts=False)
    for round in range(3):
        measuring.run(Setup("soundfile", 0), round)
        (trial,) = measuring.measurements().trials
        assert trial.is_screening == (round == 0)
    assert (trial.batch_size, [repeat.round for repeat in trial.repeats]) == (5, [1, 2])


@pytest.mark.parametrize(("line", "limit_s"), [(HANGS, 0.2), (GROWS, 50)])
def test_a_first_sample_is_stopped_at_a_limit_on_time_or_memory(line, limit_s, measure):
    timing = measure(line, "first sample", limit_s)
    assert timing.is_bound
    assert (timing.growth_bytes > 6e8) == (line == GROWS)


@pytest.mark.parametrize(
    ("resident", "disk_share", "slowdown", "check"),
    [
        (0, 0.9, 1, "verified"),
        (None, 0.9, 1, "verified"),
        (0, 0, 1, "unverified"),
        (None, 0, 3, "unverified"),
        (None, 0.05, 1, "failed"),
        (0.9, 0.9, 3, "failed"),
    ],
)
def test_reads_are_cold_only_if_something_shows_it(resident, disk_share, slowdown, check):
    assert cold_check(resident, disk_share, slowdown) == check


class MadeUp:
    """Each trial takes a second of the budget."""

    def __init__(self, budget, noise):
        self.budget, self.noise, self.periods = budget, noise, {"today": {}, "fix": {}}

    def cost_s(self, setup, round):
        return 1

    def run(self, setup, round):
        self.budget.seconds -= 1
        self.periods[setup][round] = 2 + self.noise * math.sin(round) if setup == "today" else 1

    def periods_s(self, setup):
        return self.periods[setup]


@pytest.mark.parametrize(
    ("seconds", "noise", "rounds"), [(100, 0, 4), (100, 1, 12), (7, 1, 3), (5, 1, 3), (0, 1, 1)]
)
def test_rounds_end_with_certainty_or_with_the_budget(seconds, noise, rounds):
    trials = MadeUp(budget := Budget(seconds), noise)
    Scheduler(trials, budget).confirm(lambda _: ["today", "fix"], overrun_s=1)
    assert list(trials.periods["today"]) == list(trials.periods["fix"]) == list(range(1, rounds + 1))


def test_screening_leaves_the_time_that_it_is_told_to():
    scheduler = Scheduler(MadeUp(budget := Budget(3), 0), budget)
    assert [scheduler.screen(setup, keep_s=2) for setup in ("today", "fix")] == [True, False]
    assert scheduler.unaffordable == {"fix": 1}
