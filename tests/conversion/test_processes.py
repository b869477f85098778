"""Conversions whose processes are killed, run out of disk, or lie on a cluster."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import iobench
from iobench.formats.audio.writer import WavTarget

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals and resource limits")

PRELUDE = """
import json, os, random, resource, signal, sys, time
import iobench
from iobench.conversion import plan
from iobench.system import workers
plan._TASK_BYTES, plan._BLOCK_BYTES_RANGE = 1, (40_000, 40_000)
source, result, target = sys.argv[1:]
"""

# Forks, so that the imports are paid for once. Counting file operations spreads kills over all stages.
KILLS = """
iobench.convert(source, result + "-warm", target, jobs=1)

def attempt(fatal_step):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    steps = iter(range(10**9))
    def step(event, arguments):
        is_step = event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if is_step and result in str(arguments[0]) and next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(step)
    iobench.convert(source, result, target, jobs=1)
    with open(result + "-steps", "w") as stream:
        stream.write(str(next(steps)))
    os._exit(0)

assert attempt(-1) == 0
total, base, rng = int(open(result + "-steps").read()), result, random.Random(target)
rounds = int(os.environ.get("IOBENCH_KILLS", 5))
for number in range(rounds):
    result = f"{base}{number}"
    assert attempt(int((number + rng.random()) / rounds * (total - 1))) in (0, -9)
    if os.path.exists(result):
        iobench.verify(source, result, jobs=1)
    attempt(rng.randrange(total // 2))
    iobench.convert(source, result, target, jobs=1)
    assert iobench.verify(source, result, jobs=1).items == len(iobench.open(source))
    assert not os.path.exists(result + ".iobench-partial")
"""

FULL_DISK = """
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
for size_bytes in (300, 6000, 15_000, 100_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        iobench.convert(source, result, target, jobs=1)
    except iobench.Error as error:
        assert not os.path.exists(result)
        print(json.dumps(str(error)))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
iobench.convert(source, result, target, jobs=1)
"""

POOL = """
workers._HEAVY_BYTES = 0
def progress(stage, done, total):
    if stage == "writing" and 0 < done < total / 2:
        print(flush=True)
        sys.stdin.readline()
try:
    iobench.convert(source, result, target, jobs=2, progress=progress)
except (iobench.Error, KeyboardInterrupt) as error:
    sys.exit(repr(error))
"""

AS_ON_WINDOWS = """
import os, sys
import loky, psutil
for name in "pread preadv posix_fadvise POSIX_FADV_WILLNEED POSIX_FADV_DONTNEED fork fdatasync".split():
    delattr(os, name)
sys.modules["resource"] = None
import iobench
for target in ("zarr", "hdf5", "npy", "flac"):
    iobench.convert(sys.argv[1], sys.argv[2] + target, target, jobs=1)
    print(iobench.verify(sys.argv[1], sys.argv[2] + target, jobs=1).items)
"""

QUIET_POOL = """
workers._HEAVY_BYTES = 0
iobench.convert(source, result, target, jobs=2, codec="lz4")
"""

TARGETS = ["zarr", "zarr2", "hdf5", "npy", "blosc2", "wav", "flac"]


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("target", ["zarr", "hdf5", "npy", "wav"])
@pytest.mark.slow
def test_the_same_command_finishes_after_kills_at_any_moment(target, clips, cases, tmp_path):
    run(PRELUDE + KILLS, cases if target == "npy" else clips, tmp_path / "result", target)
    assert iobench.verify(tmp_path / "result0").items


@pytest.mark.parametrize("target", TARGETS)
def test_a_failed_write_is_named_and_can_be_resumed(target, clips, tmp_path):
    errors = list(map(json.loads, run(PRELUDE + FULL_DISK, clips, tmp_path / "result", target).splitlines()))
    assert len(errors) >= 3
    assert all("result: " in error and "File too large" in error for error in errors), errors
    assert iobench.verify(clips, tmp_path / "result").items == 12


def test_a_pool_of_workers_ends_without_a_warning(clips, tmp_path):
    command = [sys.executable, "-c", PRELUDE + QUIET_POOL, clips, tmp_path / "result", "zarr"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""


@pytest.mark.parametrize("victim", ["workers", "parent", "ctrl-c"])
@pytest.mark.slow
def test_no_worker_outlives_a_broken_conversion(victim, clips, tmp_path):
    arguments = clips, tmp_path / "result", "wav"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", PRELUDE + POOL, *arguments]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        parent.stdout.readline()
        workers = [
            child for child in psutil.Process(parent.pid).children() if "popen_loky" in str(child.cmdline())
        ]
        assert len(workers) == 2
        if victim == "ctrl-c":
            os.killpg(parent.pid, signal.SIGINT)
        else:
            (parent if victim == "parent" else workers[0]).kill()
        stderr = parent.communicate(timeout=30)[1]  # the pipes close when the last worker has gone
    if victim == "parent":
        assert parent.returncode == -signal.SIGKILL
    else:
        assert {"workers": "worker process died", "ctrl-c": "KeyboardInterrupt()"}[victim] in stderr
    assert not (tmp_path / "result").exists()
    run(PRELUDE + "iobench.convert(source, result, target)", *arguments)
    assert iobench.verify(clips, tmp_path / "result").items == 12


def test_converting_needs_nothing_that_windows_lacks(clips, tmp_path):
    assert run(AS_ON_WINDOWS, clips, tmp_path / "result").split() == ["12"] * 4


@pytest.mark.slow
def test_a_dask_cluster_finishes_without_one_of_its_workers(clips, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("iobench.conversion.plan._TASK_BYTES", 1)
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "scheduler_port": 0}
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=0, **loopback, **quiet) as cluster:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--host=127.0.0.1", "--nthreads=1", "--no-nanny", "--no-dashboard"]
        command += ["--dashboard-address=127.0.0.1:0", f"--local-directory={tmp_path / 'dask'}"]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]

        def progress(stage, done, total):
            if stage == "writing" and done:
                workers[0].kill()

        try:
            deadline = time.monotonic() + 60
            while len(cluster.scheduler.workers) < 2:
                assert time.monotonic() < deadline
                time.sleep(0.05)
            iobench.convert(
                clips, tmp_path / "result", "flac", executor=cluster.scheduler_address, progress=progress
            )
            assert workers[0].wait(5) == -signal.SIGKILL
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert iobench.verify(clips, tmp_path / "result").items == 12


@pytest.mark.slow
def test_dask_says_that_it_has_no_workers_and_writes_nothing_after_an_interrupt(
    clips, tmp_path, monkeypatch, caplog
):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("iobench.conversion.plan._TASK_BYTES", 1)
    monkeypatch.setattr("iobench.system.workers._PATIENCE_S", 0.05)
    writing, write = [], WavTarget.write

    def slow_write(*arguments):
        writing.append(True)
        try:
            time.sleep(0.3)
            return write(*arguments)
        finally:
            writing.pop()

    def progress(stage, done, total):
        if stage == "writing" and done:
            raise KeyboardInterrupt

    monkeypatch.setattr(WavTarget, "write", slow_write)
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    settings = {"processes": False, "threads_per_worker": 2, "local_directory": tmp_path / "dask"}
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", protocol="tcp://", **settings, **quiet
    ) as cluster:
        caplog.handler.addFilter(lambda record: record.name == "iobench" and (cluster.scale(1) or True))
        with pytest.raises(KeyboardInterrupt):
            iobench.convert(
                clips, tmp_path / "result", "wav", executor=cluster.scheduler_address, progress=progress
            )
        assert writing == []
    assert "has no workers" in caplog.text
