"""Whole runs on tiny data. They assert what is reported and left behind, never a speed."""

import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import iobench
from iobench.storage.eviction import can_evict
from iobench.system.limits import is_in_memory
from tests.training.test_resizing import photo, saved


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def on_disk(tmp_path):
    if not can_evict() or is_in_memory(str(tmp_path)):
        pytest.skip("nothing can be cold here")


@pytest.fixture
def unhurried(monkeypatch):
    """A number of rounds ends the run in place of the clock, so that a slow machine reaches a verdict too."""
    monkeypatch.setattr("iobench.diagnosis.scheduling.Budget.left_s", 1000)
    monkeypatch.setattr("iobench.diagnosis.scheduling._MOST_ROUNDS", 2)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def kinds(result):
    return {caveat.kind for caveat in result.caveats}


@pytest.mark.slow
def test_a_run_proves_its_cold_trials_and_prints_commands_that_work(
    on_disk, unhurried, tmp_path, scratch, rng
):
    folder = tmp_path / "<b>[red]=1+1 $(x)'"
    folder.mkdir()
    for number in range(8):
        rng.integers(0, 9, (40, 64, 64), np.int16).tofile(folder / f"{number}.bin")
    before, options = snapshot(folder), {"dtype": "int16", "shape": (-1, 64, 64)}
    result = iobench.run(
        folder, (8, 16, 16), memory="1M", budget=12, scratch=scratch, step_time="1ms", **options
    )
    assert (snapshot(folder), os.listdir(scratch)) == (before, [])
    assert result.verdict.bottleneck not in ("unknown", "none") or result.verdict.now.utilisation >= 0.9
    assert not [contender for contender in result.contenders if contender.dropped]
    cold = [trial for trial in result.trials if trial.cache == "cold"]
    assert {"numpy", "iobench"} <= {trial.contender for trial in cold}
    assert all(trial.cache_check == "verified" and trial.disk_bytes_per_sample > 0 for trial in cold)
    assert {point.measured for point in result.curve} == {True, False}
    assert result.workload.assumed == ["batch_size", "workers", "baseline", "sampler", "epoch_samples"]
    stored = json.loads(result.to_json())
    assert stored["schema"] == 1
    assert {"format", "reader", "baseline", "dataset_bytes", "samples_per_s", "measured"} <= set(
        stored["curve"][0]
    )

    conversion = next(contender for contender in result.contenders if contender.role == "convert")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(conversion.quote.command, shell=True, check=True, env={**os.environ, "PATH": path})
    iobench.verify(folder, shlex.split(conversion.quote.command)[3])
    for contender in (conversion, next(c for c in result.contenders if c.role == "reader")):
        exec(contender.code.replace("{workers}", "num_workers=0"), names := {})
        assert next(iter(names["loader"])).shape[1:] == (8, 16, 16)


@pytest.mark.slow
def test_real_recordings_get_a_verdict_with_verified_cold_trials(on_disk, unhurried, corpus, scratch):
    result = iobench.run(corpus / "datasets/fsdd", "0.25s", budget=12, scratch=scratch)
    assert result.verdict.bottleneck != "unknown"
    assert {trial.cache_check for trial in result.trials if trial.cache == "cold"} == {"verified"}


@pytest.mark.slow
def test_a_dataset_in_memory_gets_no_cold_figure_and_a_fair_copy(on_disk, clips, scratch):
    if not is_in_memory("/dev/shm"):
        pytest.skip("there is no tmpfs here")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        subprocess.run(["cp", "-r", clips, folder], check=True)
        result = iobench.run(folder, "0.25s", budget=8, scratch=scratch)
    assert {trial.cache for trial in result.trials} == {"warm"}
    assert any("nothing can be cold" in caveat.text for caveat in result.caveats)
    assert [contender.dropped for contender in result.contenders if contender.role == "copy"] == [None]


@pytest.mark.slow
def test_scratch_in_memory_is_named_and_is_no_place_for_a_result(on_disk, clips):
    if not is_in_memory("/dev/shm"):
        pytest.skip("needs a tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        result = iobench.run(clips, "0.25s", budget=4, scratch=folder)
    (note,) = (caveat.text for caveat in result.caveats if caveat.kind == "no-cold")
    assert note.startswith("Scratch is in memory")
    commands = [contender.quote.command for contender in result.contenders if contender.role == "convert"]
    assert commands
    assert not any(folder in command for command in commands)


@pytest.mark.slow
def test_an_eviction_that_fails_is_reported_and_decides_nothing(on_disk, tmp_path, scratch, rng):
    np.save(tmp_path / "a.npy", rng.random((2000, 256)))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    assert mapped.sum() > 0
    result = iobench.run(tmp_path / "a.npy", rows=True, memory="1M", budget=6, scratch=scratch)
    assert {t.cache_check for t in result.trials if t.cache == "cold" and t.baseline} == {"failed"}
    assert "no-cold" in kinds(result)
    # A gain of tenfold from the cache is advised all the same, and says that it has no cold figure.
    assert result.verdict.bottleneck == "unknown" or "cold reads could not be" in result.verdict.reason


@pytest.mark.slow
def test_the_users_function_is_profiled(clips, tmp_path, scratch, monkeypatch):
    code = (
        "import time, soundfile\ndef load(path):\n    time.sleep(0.02)\n "
        "   return soundfile.read(path)[0][:9]\n"
    )
    (tmp_path / "mine.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    result = iobench.run(
        clips, "0.25s", baseline="mine:load", evict=False, budget=10, scratch=scratch, batch_size=2
    )
    assert (result.kind, result.subject, result.loader.batch_size) == ("profile", "mine:load", 2)
    assert (Path(result.costs[0].file).name, result.costs[0].line) == ("mine.py", 3)
    assert result.files.cold_batch_s is None
    assert not any(ours in str(result) for ours in ("baselines.py", "driver.py", "runpy", "self.function"))
    with pytest.raises(iobench.Error, match=r"mine:missing cannot be run.*missing"):
        iobench.run(clips, baseline="mine:missing", budget=3, scratch=scratch)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_run_leaves_no_file_and_no_process(ending, clips, scratch):
    command = [sys.executable, "-m", "iobench", "run", clips, "--scratch", scratch]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert any("screening" in line for line in run.stderr)
        assert os.listdir(scratch)
        children = run.children(recursive=True)
        run.send_signal(ending)
        assert "Traceback" not in run.stderr.read()
    assert os.listdir(scratch) == []
    assert children
    assert psutil.wait_procs(children, timeout=10)[1] == []


def test_a_scratch_folder_inside_the_dataset_is_refused(clips):
    with pytest.raises(iobench.Error, match="outside the dataset"):
        iobench.run(clips, scratch=clips / "id0")


def test_steady_does_not_go_with_another_machines_memory(clips):
    with pytest.raises(iobench.Error, match="this machine's own memory"):
        iobench.run(clips, steady=True, memory="1G")


def test_a_sample_too_large_to_measure_is_refused(tmp_path):
    np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", "f4", (1000, 1000, 1000))
    with pytest.raises(iobench.Error, match=r"huge\.npy: one sample reads about 4 GB.*a smaller --crop"):
        iobench.run(tmp_path / "huge.npy", crop=":")


@pytest.mark.slow
def test_warm_measuring_works_without_what_windows_lacks(clips, tmp_path, scratch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nfor name in ('pread', 'preadv', 'posix_fadvise', 'fork'):\n    vars(os).pop(name, None)\n"
    )
    code = f"""if True:
        import sys, iobench, psutil  # on Linux, psutil needs `resource`
        sys.modules["resource"] = None
        from iobench.diagnosis import scheduling
        scheduling.Budget.left_s, scheduling._MOST_ROUNDS = 1000, 2
        result = iobench.run({str(clips)!r}, "0.25s", budget=10, scratch={str(scratch)!r})
        print(*{{trial.cache for trial in result.trials}}, result.verdict.bottleneck != "unknown")
    """
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "warm True\n"


@pytest.mark.slow
def test_sizes_are_measured_on_a_part_and_on_copies(clips, scratch, caplog):
    result = iobench.run(clips, "0.25s", budget=3, scratch=scratch, sizes="100k,600k")
    assert "--sizes needs up to" in caplog.text
    points = [(point.dataset_bytes, point.baseline) for point in result.curve if point.cache == "steady"]
    assert points == list(itertools.product([10**5, 6 * 10**5], [True, False]))
    assert "Each size was read until its rate held" in str(result)
    assert os.listdir(scratch) == []
    with pytest.raises(iobench.Error, match="give smaller sizes"):
        iobench.run(clips, "0.25s", budget=3, scratch=scratch, sizes="900T")


@pytest.mark.slow
@pytest.mark.parametrize("crop, sides", [(None, (32, 32)), ((24, 20), (24, 20))])
def test_a_run_on_resized_pictures_prints_a_copy_and_code_that_work(
    unhurried, tmp_path, scratch, crop, sides
):
    for item in range(24):
        saved(photo(150, 200, item), tmp_path / f"photos/train/{item % 2}/{item}.jpg")
    result = iobench.run(tmp_path / "photos", crop, resize=32, batch_size=4, budget=8, scratch=scratch)
    assert not any(contender.dropped for contender in result.contenders)
    assert result.workload.sample_bytes == 3 * sides[0] * sides[1]
    (copy,) = (contender for contender in result.contenders if contender.role == "convert")
    assert {"Pillow", "iobench", copy.name} <= {trial.contender for trial in result.trials}
    assert "lossy" in copy.losses[0] and "of 255" in copy.losses[1]
    subprocess.run([sys.executable, "-m", *shlex.split(copy.quote.command)], check=True)
    exec(copy.with_workers(copy.code, 0), names := {})
    assert next(iter(names["loader"])).shape == (4, 3, *sides)
