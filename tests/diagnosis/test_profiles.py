"""Whole profiles. Planted costs are sleeps and loops of very unequal length; no speed is asserted."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import iobench
from iobench.diagnosis.profiling.launch import STARTUP
from iobench.storage.eviction import resident_share

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


class Compose:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, sample):
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class Spin:
    def __init__(self, seconds):
        self.seconds = seconds

    def __call__(self, sample):
        until_s = time.thread_time() + self.seconds
        while time.thread_time() < until_s:
            pass
        return sample


class Made(torch.utils.data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 500

    def __getitem__(self, index):
        return self.make(index)


@pytest.mark.slow
def test_each_member_of_a_compose_has_a_row_and_waiting_is_told_from_computing():
    def fetch(index):
        time.sleep(0.03)  # long beside the wait for a core when it wakes
        return index

    loader = DataLoader(Made(Compose(fetch, Spin(0.003), Spin(0.018))), 2)
    costs = {cost.name: cost for cost in iobench.profile(loader, "1ms", budget="5s").costs}
    assert costs["fetch"].waiting and not costs["Spin #3"].waiting
    assert costs["fetch"].file == __file__


@pytest.mark.slow
def test_a_line_that_holds_the_gil_is_seen_beside_one_that_releases_it_often():
    def load(index):
        for _ in range(50):
            sum(range(6000))
            os.stat(".")
        return index

    costs = iobench.profile(DataLoader(Made(load), 2), "1ms", budget="5s").costs
    shares = {cost.name: cost.share for cost in costs}
    # With no core to spare the sampler wakes late, and then other lines may get more than either.
    assert shares["sum(range(6000))"] > shares.get("os.stat", 0)


class Stream(IterableDataset):
    def __iter__(self):
        return map(Spin(0.002), range(60))


class OwnGenerator(Made):
    def __init__(self):
        self.generator = np.random.default_rng()

    def __getitem__(self, index):
        return Spin(0.002)(self.generator.random())


class Cursor(Made):
    def __init__(self):
        self.cursor = 0

    def __getitem__(self, index):
        self.cursor += 1
        return Spin(0.002)(self.cursor)


class OpenFile(Made):
    def __init__(self):
        self.file = open(__file__, "rb", buffering=0)  # noqa: SIM115

    def __getitem__(self, index):
        self.file.seek(index)
        return Spin(0.002)(len(self.file.read(1)))


TRAPS = {
    Stream: "repeated_samples",
    OwnGenerator: "repeated_augmentations",
    Cursor: "repeated_samples",
    OpenFile: "shared_file",
}


@pytest.mark.slow
@pytest.mark.parametrize("trap", TRAPS)
def test_workers_that_would_change_the_samples_are_never_tried_and_todays_are_reported(trap):
    without = iobench.profile(lambda: DataLoader(trap(), 4), "2ms", budget="8s")
    assert not without.problems and not any(trial.setup.workers for trial in without.trials)
    assert [obstacle.is_wrong for obstacle in without.obstacles if obstacle.setup.workers][:1] == [True]
    today = iobench.profile(lambda: DataLoader(trap(), 4, num_workers=2), "50ms", budget="8s")
    assert [problem.kind for problem in today.problems] == [TRAPS[trap]]


def load_text(path):
    return Spin(0.004)(Path(path).read_bytes())


def load_text_and_augment(path):
    return load_text(path)[: 9 if random.random() < 0.01 else None]


@pytest.mark.slow
@pytest.mark.parametrize("load", [load_text, load_text_and_augment])
def test_the_outermost_call_that_draws_nothing_is_the_one_that_is_cached(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (path := tmp_path / "text.bin").write_bytes(bytes(99))
    loader = DataLoader(Made(lambda index: len(load(str(path))) + random.random()), 4, num_workers=2)
    assert iobench.profile(loader, "0.1ms", budget="5s").pipeline.cacheable.name == "load_text"
    assert not list((tmp_path / "cache/iobench").iterdir())


@pytest.mark.slow
def test_a_profile_leaves_the_loader_the_random_state_and_other_files_as_they_were(tmp_path):
    for folder in ("data", "other"):
        (tmp_path / folder).mkdir()
        for number in range(4):
            (tmp_path / f"{folder}/{number}.jpg").write_bytes(bytes(50_000))
    others = sorted(map(str, (tmp_path / "other").iterdir()))

    def read(index):
        both = [(tmp_path / f"{folder}/{index % 4}.jpg").read_bytes() for folder in ("data", "other")]
        return Spin(0.003)(np.frombuffer(both[0], np.uint8)[:1000].copy())

    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            dict(vars(loader)),
        )

    loader, children = DataLoader(Made(read), 4, shuffle=True), psutil.Process().children()
    before = states()
    result = iobench.profile(loader, "0.1ms", tmp_path / "data", budget="6s")
    assert (states(), psutil.Process().children()) == (before, children)
    assert resident_share(others) in (None, 1)
    assert (result.wait_share, result.files.opened_per_sample, result.files.used_bytes_per_sample) == (
        None,
        2,
        1000,
    )
    assert result.files.read_bytes_per_sample == pytest.approx(100_000, rel=0.05)
    assert result.verdict.bottleneck in ("transform", "workers")
    assert any(trial.setup.workers for trial in result.trials)


def test_a_loader_that_fails_or_cannot_be_one_gets_a_clear_error():
    with pytest.raises(iobench.Error, match="the loader failed: ZeroDivisionError"):
        iobench.profile(Made(lambda index: 1 / 0))
    with pytest.raises(iobench.Error, match=r"for a folder use iobench\.run"):
        iobench.profile("clips")


SCRIPT = """
import os, sys, time, torch
from torch.utils.data import DataLoader

class Slow:
    def __len__(self):
        return 1000
    def __getitem__(self, index):
        time.sleep(0.005)
        return index

if __name__ == "__main__":
    print(sys.argv[1:], os.getsid(0), file=open("started", "w"))
    weight = torch.zeros(1, requires_grad=True)
    for batch in DataLoader(range(8), 2):
        pass
    for batch in DataLoader(Slow(), 4, num_workers=1):
        weight.sum().backward()
"""


def profile(folder, script, *words):
    (folder / "train.py").write_text(script)
    return iobench_command(folder, "profile", *words)


def iobench_command(folder, *words):
    environment = {**os.environ, "PYTHONPATH": str(Path(iobench.__file__).parents[1])}
    command = [sys.executable, "-m", "iobench", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=100)


@pytest.mark.slow
def test_a_script_gets_its_arguments_is_diagnosed_and_leaves_no_process(tmp_path):
    ran = profile(tmp_path, SCRIPT, "--budget", "8s", "--json", "train.py", "--html", "-v")
    assert ran.stderr.startswith("iobench really runs train.py"), ran.stderr
    result = json.loads(ran.stdout)
    arguments, session = (tmp_path / "started").read_text().rsplit(maxsplit=1)
    assert (arguments, (tmp_path / "train.py").read_text()) == ("['--html', '-v']", SCRIPT)
    assert (result["loader"]["dataset"], result["loader"]["line"]) == ("Slow", 17)
    assert [result["costs"][0][field] for field in ("line", "name", "waiting")] == [9, "time.sleep", True]
    assert (result["verdict"]["bottleneck"], result["wait_share"] > 0.5) == ("disk", True)
    left = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)]
    assert (left, psutil.pid_exists(int(session))) == ([], False)


@pytest.mark.slow
def test_a_script_that_crashes_shows_its_own_traceback(tmp_path):
    ran = profile(tmp_path, "raise KeyError('lr')", "train.py", "--budget", "9s")
    assert (ran.returncode, ran.stdout) == (1, "")
    assert "line 1, in <module>" in ran.stderr
    assert "KeyError: 'lr'\niobench: the script failed with exit code 1\nIf --budget was meant" in ran.stderr


def test_run_points_here_for_data_that_it_cannot_read(tmp_path):
    (tmp_path / "clip.xyz").write_bytes(b"\0")
    for source in (tmp_path, tmp_path / "clip.xyz"):
        with pytest.raises(iobench.Error, match=r"iobench profile python train\.py"):
            iobench.run(source)


LOGGED = """
import argparse, os, signal, sys, time, torch

class Slow:
    def __len__(self):
        return 400
    def __getitem__(self, index):
        time.sleep(0.004)
        if torch.utils.data.get_worker_info():
            open("in a worker", "w").close()
        return index

parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--epochs", type=int, default=999)
options = parser.parse_args()
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: open("interrupted", "w"))
loader = torch.utils.data.DataLoader(Slow(), 4, shuffle=True, num_workers=options.workers)
with open("log.txt", "w") as log:
    try:
        for epoch in range(options.epochs):
            for indices in loader:
                torch.zeros(1, requires_grad=True).sum().backward()
                time.sleep(0.003)
                print(epoch, *indices.tolist(), file=log)
                open("training", "w").close()
    finally:
        open("unwound", "w").close()
sys.exit(7)
"""


def logged(folder):
    """Return each epoch's indices, and whether a worker has loaded any since the last call."""
    rows, had_worker = np.loadtxt(folder / "log.txt", int), (folder / "in a worker").exists()
    (folder / "in a worker").unlink(missing_ok=True)
    return [sorted(rows[rows[:, 0] == epoch, 1:].ravel()) for epoch in range(rows[-1, 0] + 1)], had_worker


@pytest.mark.slow
def test_a_fix_is_tried_with_each_sample_in_its_turn_and_is_then_patched_and_applied(tmp_path):
    (tmp_path / "train.sh").write_text(f"'{sys.executable}' train.py \"$@\"\ntouch afterwards\n")
    ran = profile(
        tmp_path, LOGGED, "--budget", "20s", "--json", "r.json", "--patch", "p.diff", "bash", "train.sh"
    )
    assert (ran.returncode, "--workers" in ran.stdout) == (0, True), ran.stderr + ran.stdout
    (*whole, last), _ = logged(tmp_path)
    assert whole and all(epoch == list(range(400)) for epoch in whole)
    assert len(set(last)) == len(last)
    assert [(tmp_path / name).exists() for name in ("unwound", "interrupted", "afterwards")] == [
        True,
        False,
        False,
    ]

    def apply():
        return iobench_command(tmp_path, "apply", "r.json", sys.executable, "train.py", "--epochs", "1")

    ran = apply()
    assert (ran.returncode, logged(tmp_path)) == (7, ([list(range(400))], True))
    assert ran.stderr.startswith("iobench: using num_workers=")
    subprocess.run(["git", "apply", "p.diff"], cwd=tmp_path, check=True)
    subprocess.run([sys.executable, "train.py", "--epochs", "1"], cwd=tmp_path)
    assert logged(tmp_path) == ([list(range(400))], True)
    (tmp_path / "train.py").write_text(LOGGED.replace("return index", "return index + 0"))
    assert ("nothing is changed" in apply().stderr, logged(tmp_path)[1]) == (True, False)


@pytest.mark.slow
def test_ctrl_c_unwinds_the_script_without_a_signal(tmp_path):
    (tmp_path / "train.py").write_text(LOGGED)
    command = [sys.executable, "-m", "iobench", "profile", "train.py", "--workers", "2"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as running:
        while running.poll() is None and not (tmp_path / "training").exists():
            time.sleep(0.1)
        os.killpg(running.pid, signal.SIGINT)
    assert (running.returncode, (tmp_path / "unwound").exists()) == (130, True)
    assert not (tmp_path / "interrupted").exists()
    assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)]


CHANGING = """
import time, torch

class Curriculum:
    scale = None
    def __len__(self):
        return 100_000
    def __getitem__(self, index):
        time.sleep(0.003)
        return self.scale

class Resumable:
    def __iter__(self):
        for self.place in range(100_000):
            yield self.place

dataset, sampler = Curriculum(), Resumable() if {counts} else None
dataset.scale = 0
for step, batch in enumerate(torch.utils.data.DataLoader(dataset, 4, sampler=sampler)):
    assert set(batch.tolist()) == {{dataset.scale}} and (not sampler or sampler.place == 4 * step + 3)
    torch.zeros(1, requires_grad=True).sum().backward()
    time.sleep(0.002)
    dataset.scale = step // 300
"""


@pytest.mark.slow
@pytest.mark.parametrize("counts", [False, True], ids=["a late change", "a sampler that counts"])
def test_no_trial_gives_a_stale_batch_or_puts_a_sampler_ahead(tmp_path, counts):
    ran = profile(tmp_path, CHANGING.format(counts=counts), "--budget", "12s", "--json", "-", "train.py")
    assert (ran.returncode, "AssertionError" in ran.stderr) == (0, False), ran.stderr
    assert not (json.loads(ran.stdout)["advised"] or {}).get("workers")


LOOP = """
import queue, threading, time, numpy as np, torch

def get_batch():
    time.sleep({load_s})
    return torch.ones(4, 4)

def fill():
    while True:
        ready.put(get_batch())

ready, model = queue.Queue(2), torch.nn.Linear(4, 1)
{start}
while True:
    model({take}).sum().backward()
    time.sleep(0.04)
"""
THREAD = "threading.Thread(target=fill).start()"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "kind", "waits"),
    [
        (dict(load_s=0.1, start="", take="get_batch()"), "function", True),
        (dict(load_s=0.1, start=THREAD, take="ready.get()"), "queue", True),
        (dict(load_s=0.01, start=THREAD, take="ready.get()"), "queue", False),
    ],
)
def test_waiting_is_measured_where_the_training_thread_waits(tmp_path, fields, kind, waits):
    ran = profile(tmp_path, LOOP.format(**fields), "--budget", "8s", "--json", "-", "train.py")
    result = json.loads(ran.stdout)
    assert (result["loader"]["kind"], result["wait_share"] > 0.3, "killed" in ran.stderr) == (
        kind,
        waits,
        False,
    )
    assert sum(result["phases"].values()) == pytest.approx(1)
    assert result["step_costs"][0]["name"] == "time.sleep"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([sys.executable, "-I", "train.py"], "without -I"),
        (["bash", "-c", f"PYTHONPATH=src '{sys.executable}' train.py"], "PYTHONPATH=src:$PYTHONPATH"),
        (["echo", "Submitted batch job 7"], "as a queued job"),
    ],
)
def test_a_trainer_that_the_probe_cannot_reach_gets_what_to_type(tmp_path, words, message):
    ran = profile(tmp_path, "import time, torch\ntime.sleep(999)", *words)
    assert (ran.returncode, message in ran.stderr) == (1, True), ran.stderr


def test_the_scripts_own_sitecustomize_still_runs_and_none_of_its_modules_is_shadowed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    (tmp_path / "settings.py").write_text("print('settings')")
    variables = {**os.environ, "IOBENCH_PROBE": str(tmp_path), "PYTHONPATH": f"{STARTUP}:{tmp_path}"}
    (tmp_path / "orders.json").write_text("{}")
    code = "import sys, settings; print({'iobench', 'numpy', 'torch'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert (printed.split(), len(list(tmp_path.glob("*.events")))) == (["own", "settings", "set()"], 1)


def test_profile_and_apply_import_no_torch():
    code = (
        "import sys, iobench.cli, iobench.diagnosis.profile, iobench.diagnosis.applying; print(*sys.modules)"
    )
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
