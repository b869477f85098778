"""The safeguards of trials, on batch sources that misbehave."""

import contextlib
import time

import numpy as np
import pytest
import soundfile

from iobench.core.crops import Crop
from iobench.diagnosis.contenders.preparation import prepare
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.trials.interface import Failure, TrialSettings
from iobench.diagnosis.trials.passes import Passes, cold_check
from iobench.diagnosis.trials.process import TrialProcess
from iobench.diagnosis.trials.schedule import Schedule
from iobench.reading.reader import source_of

SOURCES = """
import os, time
from iobench.diagnosis.trials.interface import BatchSource

class Numbers(BatchSource):
    batch_size, sample_bytes = 4, 8
    def __init__(self, fault=None): self.fault = fault
    def __len__(self): return 100
    def draw(self, count, generator, share=1): return list(range(min(count, 100)))
    def collate(self, samples): return samples
    def load(self, requests):
        if self.fault == "hangs": time.sleep(600)
        if self.fault == "crashes": os._exit(3)
        if self.fault == "grows":
            held = [b"1" * 10**7 for _ in range(100)]
            time.sleep(600)
        return requests
"""


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    (folder / "odd_sources.py").write_text(SOURCES)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield __import__("odd_sources").Numbers


@pytest.fixture(scope="module")
def process(numbers):
    with contextlib.closing(TrialProcess()) as process:
        yield process


@pytest.mark.slow
def test_a_trial_that_hangs_or_crashes_is_a_failure_and_the_next_one_runs(process, numbers):
    def measure(fault, timeout_s=60):
        return process.measure(numbers(fault), TrialSettings(str(fault), 0, 0, 0.02), timeout_s)

    assert measure("crashes") == Failure("crashed with exit code 3")
    assert measure("hangs", 1) == Failure("did not finish a trial in 1 s", is_late=True)
    assert measure(None)["warm"].samples > 0


def test_a_contender_with_wrong_samples_is_dropped(process, clips, tmp_path):
    contenders = prepare(source_of(clips, {}), Flags(crop=Crop.parse("0.25s")), 60)
    contenders.add_readers(steady=False)
    for path in clips.rglob("*.wav"):
        (other := tmp_path / "other" / path.relative_to(clips)).parent.mkdir(exist_ok=True, parents=True)
        soundfile.write(other, np.roll(soundfile.read(path)[0], 1), 8000)
    contenders.replays["iobench"].original = source_of(tmp_path / "other", {})
    deadline_s = time.perf_counter() + 60
    schedule = Schedule(
        contenders.records, contenders.replays, contenders.workload, process, 5, deadline_s, str
    )
    schedule.run_round([("iobench", 0), ("soundfile", 0)], "", cold=False)
    assert "other values than the source holds" in contenders.records["iobench"].dropped
    assert {trial.contender for trial in schedule.trials()} == {"soundfile"}


@pytest.mark.parametrize(("fault", "limit_s"), [("hangs", 0.2), ("grows", 50)])
def test_a_first_sample_is_stopped_at_a_limit_on_time_or_memory(fault, limit_s, process, numbers):
    settings = TrialSettings(f"probed {fault}", 0, 0, limit_s, is_probe=True)
    timing = process.measure(numbers(fault), settings, 40)["warm"]
    assert timing.is_bound
    assert (timing.growth_bytes > 6e8) == (fault == "grows")


@pytest.mark.parametrize(
    ("resident", "disk_bytes", "check"),
    [
        (0, 90, "verified"),
        (None, 90, "verified"),
        (0, 0, "unverified"),
        (None, 5, "failed"),
        (None, 0, "failed"),
        (0.9, 90, "failed"),
    ],
)
def test_a_pass_is_cold_only_if_the_device_or_the_residency_says_so(resident, disk_bytes, check):
    assert cold_check(resident, disk_bytes, 100) == check


def test_workers_keep_one_batch_size_whatever_the_rate(numbers):
    source = numbers()
    source.batch_size, source.may_repeat = 1000, True
    passes = Passes(source, TrialSettings("numbers", 1, 0, 0.05, cold=False))
    passes.run()
    assert passes._batch_size(10**6, 1) == passes._batch_size(10**6, 1e9) <= len(source) // 2
