import ast
import copy
import gc
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sized
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from iobench import stalls, watch


class Clock:
    """Time that passes only when told to, so that the figures are exact."""

    now_s = 0.0

    def spend(self, seconds):
        self.now_s += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(stalls, "perf_counter", lambda: clock.now_s)
    return clock


class Loader:
    def __init__(self, clock, batches=5, wait_s=0.0, start_s=0.0):
        self.clock, self.batches, self.wait_s, self.start_s = clock, batches, wait_s, start_s

    def __len__(self):
        return self.batches

    def __iter__(self):
        self.clock.spend(self.start_s)
        return (self.clock.spend(self.wait_s) or index for index in range(self.batches))


class Model(torch.nn.Module):
    def forward(self, work, seconds):
        work(seconds)


def train(watched, work, step_s, epochs=1):
    for _ in range(epochs):
        for _ in watched:
            work(step_s)
    return watched.result


def test_waiting_is_split_from_work_and_bounds_the_gain(clock):
    result = train(watch(Loader(clock, wait_s=0.03)), clock.spend, 0.01)
    (row,) = result.ranks
    assert (row.epochs, row.batches, row.forward_s, row.clock) == (1, 5, None, "host")
    assert (row.wait_s, row.step_s, result.wait_share, result.max_speedup) == pytest.approx(
        (0.03, 0.01, 0.75, 4)
    )
    assert str(result).startswith(
        "Data holds up the loop: 75% of a step is waiting (30 ms against 10 ms of work); "
        "no loader could gain more than 4.00x"
    )
    assert "iobench profile train.py" in str(result)


def test_a_slow_start_of_the_run_is_not_blamed_on_the_loader(clock):
    result = train(watch(Loader(clock, wait_s=0.001, start_s=30)), clock.spend, 1)
    assert result.ranks[0].first_batch_s == pytest.approx(30.001)
    assert result.max_speedup == pytest.approx(1.001)
    assert str(result).startswith("The loader keeps up") and "profile" not in str(result)


def test_restarting_short_epochs_is_told_apart_from_waiting(clock):
    result = train(watch(Loader(clock, start_s=5)), clock.spend, 1, epochs=40)
    assert (result.ranks[0].epochs, result.ranks[0].batches, result.wait_share) == (40, 200, 0)
    assert result.max_speedup == pytest.approx(2, rel=0.02)
    assert str(result).startswith("Starting epochs holds up")


def test_warm_up_and_time_between_epochs_are_not_steps(clock):
    watched = watch(Loader(clock))
    for epoch in range(3):
        for index in watched:
            clock.spend(100 if (epoch, index) == (0, 0) else 1)
            if (epoch, index) == (1, 2):
                break
        clock.spend(1000)
    assert (watched.result.ranks[0].step_s, watched.result.max_speedup) == (1, 1)


def test_a_line_that_watches_the_same_loader_again_accumulates_without_keeping_it_alive(clock):
    loader = Loader(clock)
    results = [train(watch(loader), clock.spend, 1) for _ in range(3)]
    assert results[-1].ranks[0].epochs == 3
    assert watch(loader).result.ranks[0].epochs == 0
    reference = weakref.ref(loader)
    del loader
    assert reference() is None


def test_the_loader_keeps_its_batches_length_and_attributes():
    loader = torch.utils.data.DataLoader(range(6), batch_size=2)
    watched = watch(loader)
    assert [batch.tolist() for batch in watched] == [[0, 1], [2, 3], [4, 5]]
    assert (len(watched), len(iter(watched)), watched.sampler) == (3, 3, loader.sampler)
    watched.timeout = 5
    assert loader.timeout == copy.copy(watched).timeout == 5
    with pytest.raises(TypeError, match="not an iterator"):
        next(watched)


def test_an_iterator_keeps_next_and_resumes(clock):
    watched = watch(iter(Loader(clock, batches=100, wait_s=1)))
    assert watched
    assert [next(watched) for _ in range(3)] == [0, 1, 2]
    clock.spend(1000)
    assert list(itertools.islice(watched, 2)) == [3, 4]
    (row,) = watched.result.ranks
    assert (row.epochs, row.batches, row.wait_s, row.step_s) == (1, 5, 1, 0)


def test_an_empty_loader_gives_no_verdict(capsys):
    assert str(train(watch([]), None, 0)).startswith("Too few steps")
    assert capsys.readouterr().err == ""


def test_the_loaders_error_reaches_the_loop():
    with pytest.raises(ZeroDivisionError):
        list(watch(1 / number for number in (1, 0)))


def test_wrong_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="iterate"):
        watch(3)
    with pytest.raises(TypeError, match="torch module"):
        watch([], model=len)


def test_the_conclusion_is_printed_after_the_first_epoch_and_then_now_and_then(clock, capsys):
    train(watch(Loader(clock), every_s=None), clock.spend, 1, epochs=30)
    train(watch(Loader(clock)), clock.spend, 1, epochs=30)
    output = capsys.readouterr()
    assert output.out == ""
    assert [line[:28] for line in output.err.splitlines()] == ["iobench: The loader keeps up"] * 3


def test_logging_is_in_neither_clock(clock):
    result = train(watch(Loader(clock), every_s=1, log=lambda line: clock.spend(9)), clock.spend, 1, epochs=3)
    assert (result.ranks[0].step_s, result.max_speedup) == (1, 1)


def test_the_forward_pass_is_timed_and_the_model_is_left_as_it_was(clock):
    model = Model()
    watched = watch(Loader(clock), model=model)
    for index in watched:
        model(clock.spend, 1)
        model(clock.spend, 1)
        copy.deepcopy(model)(clock.spend, 2)
        assert pickle.dumps(model._forward_hooks)
        if index == 3:
            break
    assert (watched.result.ranks[0].forward_s, watched.result.ranks[0].step_s) == (2, 4)
    assert not model._forward_hooks and not model._forward_pre_hooks


class Reads(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return len(self.paths[index].read_bytes())


def evict(paths):
    for path in paths:
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/children"), reason="needs Linux's process counters")
@pytest.mark.parametrize("persistent", [False, True])
def test_disk_bytes_include_living_and_finished_workers(persistent, tmp_path):
    paths = [tmp_path / str(index) for index in range(4)]
    for path in paths:
        path.write_bytes(os.urandom(1 << 20))
    evict(paths)
    before = stalls._disk_bytes(os.getpid())
    paths[0].read_bytes()
    if stalls._disk_bytes(os.getpid()) == before:
        pytest.skip("this file system reads from no device")
    watched = watch(torch.utils.data.DataLoader(Reads(paths), num_workers=1, persistent_workers=persistent))
    for _ in range(2):
        evict(paths)
        list(watched)
    assert watched.result.ranks[0].disk_bytes >= 8 << 20


class Cuda:
    """A `torch.cuda` whose device 1 works through a queue while the host goes on. It cannot synchronise."""

    def __init__(self, clock):
        self.clock, self.idle_at_s, self.started = clock, 0.0, False
        self.events = weakref.WeakSet()

    def launch(self, seconds):
        self.started = True
        # A real queue is finite too, and blocks the host when it is full.
        self.clock.now_s = max(self.clock.now_s, self.idle_at_s - 3 * seconds)
        self.idle_at_s = max(self.idle_at_s, self.clock.now_s) + seconds

    def is_initialized(self):
        return self.started

    def current_device(self):
        return 0

    def device_count(self):
        return 2

    def memory_reserved(self, device):
        return 1024 * device

    def current_stream(self, device):
        assert device == 1, "this would create a context on an unused device"
        return device

    def Event(self, enable_timing):
        self.events.add(event := Event(self))
        return event


class Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self, stream):
        self.device, self.at_s = stream, max(self.cuda.idle_at_s, self.cuda.clock.now_s)

    def query(self):
        return self.at_s <= self.cuda.clock.now_s

    def elapsed_time(self, end):
        assert self.query() and end.query(), "torch raises for an event that is not complete"
        return (end.at_s - self.at_s) * 1e3


@pytest.fixture
def cuda(clock, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda := Cuda(clock))
    return cuda


@pytest.mark.parametrize(("host_wait_s", "idle_s"), [(0.08, 0), (0.25, 0.15)])
def test_with_cuda_only_the_time_that_the_device_idles_is_waiting(host_wait_s, idle_s, clock, cuda):
    (row,) = train(watch(Loader(clock, batches=500, wait_s=host_wait_s)), cuda.launch, 0.1).ranks
    assert row.clock == "cuda"
    assert (row.wait_s, row.step_s) == pytest.approx((idle_s, 0.1), abs=1e-3)


def test_with_cuda_the_forward_pass_is_timed_on_the_device_and_events_do_not_pile_up(clock, cuda):
    model = Model()
    watched = watch(Loader(clock, batches=500), model=model)
    for _ in watched:
        model(cuda.launch, 0.001)
        cuda.launch(0.002)
        assert len(cuda.events) < 50
    (row,) = watched.result.ranks
    assert (row.forward_s, row.step_s) == pytest.approx((0.001, 0.003), rel=0.01)


def test_the_clock_drains_only_the_devices_in_use_and_none_while_a_graph_is_captured(cuda):
    drained = []
    cuda.synchronize = drained.append
    assert stalls.Clock.devices_in_use() == []
    cuda.launch(1)
    stalls.Clock.drain(stalls.Clock.devices_in_use())
    cuda.is_current_stream_capturing = lambda: True
    stalls.Clock.drain(stalls.Clock.devices_in_use())
    assert drained == [1]


def test_a_frozen_store_does_not_hold_the_loop(monkeypatch):
    thaw = threading.Event()
    store = SimpleNamespace(set=lambda key, value: thaw.wait(60))
    distributed = SimpleNamespace(
        get_rank=lambda: 0,
        get_world_size=lambda: 2,
        distributed_c10d=SimpleNamespace(_get_default_store=lambda: store),
    )
    monkeypatch.setattr(stalls, "_distributed", lambda: distributed)
    monkeypatch.setattr(stalls, "_STORE_TIMEOUT_S", 0.01)
    try:
        assert "no figures from rank 1" in str(train(watch(range(5)), time.sleep, 0, epochs=3))
    finally:
        thaw.set()


# Both ranks run all the cases, since starting torch is what takes the time.
RANK = """
import dataclasses, json, os, sys, time
import torch, torch.distributed as dist
from iobench import watch

rank = int(sys.argv[1])
port = int(input()) if rank else 0
store = dist.TCPStore("127.0.0.1", port, 2, is_master=rank == 0, wait_for_workers=False)
print(store.port, flush=True)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)

class Model(torch.nn.Linear):
    def forward(self, batch, seconds):
        time.sleep(seconds)
        return super().forward(batch)

def batches(wait_s):
    for _ in range(8):
        time.sleep(wait_s)
        yield torch.ones(1)

def report(result):
    rows = [dataclasses.asdict(row) for row in result.ranks]
    print(json.dumps({"line": str(result), "slow_rank": result.slow_rank, "rows": rows}), flush=True)

model = torch.nn.parallel.DistributedDataParallel(Model(1, 1))
for wait_s, forward_s in ((0.1 * rank, 0.03), (0, 0.03 + 0.07 * rank)):
    if rank == 1:
        list(watch(range(3)))  # a loader that only one rank has
    loader = watch(batches(wait_s), model=model)
    for batch in loader:
        model(batch, forward_s).sum().backward()
    report(loader.result)

dist.barrier()
loader = watch(batches(0.02), every_s=0.01)
for index, batch in enumerate(loader):
    if rank == 0 and index == 3:
        os._exit(0)
report(loader.result)
"""


def run_two_ranks():
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", RANK, rank], env=env, **pipes) for rank in "01"]
    try:
        port = processes[0].stdout.readline()
        print(port, end="", file=processes[1].stdin, flush=True)
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return [[json.loads(line) for line in output.splitlines() if line[:1] == "{"] for output in outputs]


@pytest.fixture(scope="module")
def reports():
    """By rank, then by case."""
    return run_two_ranks()


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_learns_which_one_has_the_slow_loader(rank, reports):
    report = reports[rank][0]
    assert [(row["rank"], row["batches"]) for row in report["rows"]] == [(0, 8), (1, 8)]
    assert report["line"].startswith("Data holds up rank 1:")


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_learns_which_one_has_the_slow_model(rank, reports):
    report = reports[rank][1]
    assert report["slow_rank"] == 1
    assert report["line"].startswith("The loader keeps up") and "rank 1 computes slowest" in report["line"]


def test_a_rank_finishes_after_the_one_that_hosts_the_store_has_left(reports):
    assert reports[1][2]["rows"][-1]["batches"] == 8


def test_a_rank_that_left_early_keeps_its_last_row(monkeypatch, clock):
    store, rank = torch.distributed.HashStore(), 1
    distributed = SimpleNamespace(
        get_rank=lambda: rank,
        get_world_size=lambda: 3,
        distributed_c10d=SimpleNamespace(_get_default_store=lambda: store),
    )
    monkeypatch.setattr(stalls, "_distributed", lambda: distributed)
    monkeypatch.setattr(stalls, "sleep", clock.spend)
    for rank, steps in ((1, 4), (0, 9)):  # noqa: B007
        monkeypatch.setattr(stalls, "_meters_by_line", stalls.Counter())
        watched = watch(Loader(clock, batches=8))
        for _ in itertools.islice(watched, steps):
            clock.spend(10)
    assert [(row.rank, row.batches) for row in watched.result.ranks] == [(0, 8), (1, 4)]
    assert str(watched.result).endswith("no figures from rank 2.")


def test_the_module_is_python_38_and_imports_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(stalls.__file__).read_text(), feature_version=(3, 8))))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert set(modules) <= sys.stdlib_module_names


def find_python_38():
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in filter(None, [*pyenv.glob("versions/3.8*/bin/python"), shutil.which("python3.8")]):
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    return pytest.skip("no Python 3.8")


def test_a_copy_runs_on_python_38(tmp_path):
    shutil.copy(stalls.__file__, tmp_path)
    script = "import stalls, time\nfor _ in stalls.watch(range(5)): time.sleep(0.001)"
    done = subprocess.run([find_python_38(), "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "no loader could gain more than" in done.stderr


def test_a_loop_that_counts_its_steps_gets_its_conclusion_after_the_first_epoch(clock):
    lines = []
    watched = watch(Loader(clock, wait_s=0.03), log=lines.append)
    for _ in range(3):
        batches = iter(watched)
        for _ in range(len(watched)):
            next(batches)
            clock.spend(0.01)
    assert [line[:28] for line in lines] == ["Data holds up the loop: 75% "]


def test_a_new_iterator_for_each_batch_is_named(clock):
    watched = watch(Loader(clock, start_s=0.5))
    for _ in range(5):
        next(iter(watched))
    assert str(watched.result).startswith("Every batch has come from a new iterator, in 500 ms")


def test_a_thread_that_may_be_prefetching_is_named(clock):
    watched = watch(Loader(clock, wait_s=0.03), every_s=None)
    thread = threading.Thread(target=train, args=(watched, clock.spend, 0.01))
    thread.start()
    thread.join()
    assert str(watched.result).startswith("Another thread takes the batches")


def test_a_loop_that_tensorflow_is_tracing_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace(inside_function=lambda: True))
    with pytest.raises(TypeError, match=r"tf\.function"):
        iter(watch(range(3)))


def test_a_watched_dataloader_is_one_and_a_rebuilt_one_is_still_watched():
    loader = DataLoader(range(8), 2)
    watched = watch(loader)
    assert isinstance(watched, DataLoader) and isinstance(watch(watched), DataLoader)
    assert vars(watched) is vars(loader) and watched in [loader]
    rebuilt = type(watched)(watched.dataset, 2, sampler=[1, 3, 5])
    assert [batch.tolist() for batch in rebuilt] == [[1, 3], [5]]
    assert watched.result.ranks[0].batches == 2


def test_the_wrapper_claims_only_what_the_loader_can_do():
    sized, stream = watch([1]), watch(iter([1]))
    assert (isinstance(sized, Sized), isinstance(sized, Iterator)) == (True, False)
    assert (hasattr(stream, "__len__"), isinstance(stream, Iterator)) == (False, True)
    assert not isinstance(watch(torch.ones(2)), torch.Tensor)


def test_the_wrapper_does_not_keep_the_model_until_a_collection():
    model = Model()
    reference = weakref.ref(model)
    gc.disable()
    try:
        list(watch(DataLoader(range(4)), model=model))
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_a_loader_built_from_the_settings_is_said_to_be_untimed():
    lines = []
    watched = watch(DataLoader(range(8)), log=lines.append)
    assert watched.collate_fn and not lines
    for _ in range(2):
        DataLoader(watched.dataset, collate_fn=watched.collate_fn, timeout=watched.timeout)
    (line,) = lines
    assert "cannot be timed" in line and line in str(watched.result)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_in_mid_epoch_is_a_watched_loader(duplicate):
    model = Model()
    model.lock = threading.Lock()  # which can be neither copied nor pickled
    watched = watch(DataLoader(range(6), 2), model=model, log=lambda line: None)
    for _ in watched:
        twin = duplicate(watched)
    before = twin.result.ranks[0].batches
    assert isinstance(twin, DataLoader)
    assert [batch.tolist() for batch in twin] == [[0, 1], [2, 3], [4, 5]]
    assert twin.result.ranks[0].batches == before + 3


def test_a_single_epoch_that_is_never_exhausted_gets_its_conclusion(clock):
    lines = []
    watched = watch(Loader(clock, wait_s=0.03), log=lines.append)
    next(iter(watched))
    for _ in itertools.islice(watched, len(watched)):
        clock.spend(0.01)
    assert [line[:28] for line in lines] == ["Data holds up the loop: 75% "]


def test_an_iterator_that_lives_until_the_exit_gets_its_conclusion(tmp_path):
    shutil.copy(stalls.__file__, tmp_path)
    script = "import stalls\nbatches = iter(stalls.watch(range(9)))\nfor _ in range(5): next(batches)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert "no loader could gain more than" in line


def fail(*_):
    raise RuntimeError("out of order")


def test_a_log_that_raises_gives_way_to_stderr(clock, capsys):
    assert train(watch(Loader(clock), log=fail), clock.spend, 1, epochs=2).ranks[0].batches == 10
    assert "The loader keeps up" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["_disk_bytes", "_distributed", "Clock.find_device"])
def test_a_chore_that_raises_is_named_and_the_rest_is_measured(name, clock, monkeypatch):
    monkeypatch.setattr(f"iobench.stalls.{name}", fail)
    lines = []
    result = train(watch(Loader(clock, wait_s=3), log=lines.append), clock.spend, 1, epochs=2)
    assert (result.ranks[0].batches, result.wait_share) == (10, 0.75)
    assert "out of order" in lines[0] and "out of order" in str(result)


@pytest.mark.parametrize(("owner", "name"), [(Cuda, "memory_reserved"), (Event, "record"), (Event, "query")])
def test_where_cuda_raises_the_host_clock_serves(owner, name, clock, cuda, monkeypatch):
    monkeypatch.setattr(owner, name, fail)
    result = train(watch(Loader(clock, batches=50, wait_s=1)), cuda.launch, 0.1)
    assert (result.ranks[0].batches, result.ranks[0].clock, result.ranks[0].wait_s) == (50, "host", 1)
    assert str(result).count("CUDA cannot be timed") == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_leaves_only_the_forward_pass_untimed(clock):
    result = train(watch(Loader(clock), model=torch.jit.script(torch.nn.Linear(1, 1))), clock.spend, 1, 2)
    assert (result.ranks[0].step_s, result.ranks[0].forward_s) == (1, None)
    assert str(result).count("The forward pass cannot be timed") == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_copy_of_the_model_made_in_mid_epoch_has_only_the_users_hooks():
    model = torch.nn.Linear(1, 1)
    for _ in watch(range(2), model=model):
        list(watch(range(2), model=model))  # validation, whose end must not undo this
        torch.jit.script(copy.deepcopy(model))
        with model.register_forward_hook(fail):
            assert list(copy.deepcopy(model)._forward_hooks.values()) == [fail]
        assert b"iobench" not in pickle.dumps(model)
    assert not vars(model._forward_hooks) and not vars(model._forward_pre_hooks)


@pytest.mark.parametrize("group", [{"a": range(2)}, [range(2)], ([DataLoader(range(2))],)])
def test_a_group_of_loaders_is_refused_only_to_lightning(group):
    assert list(watch(group)) == list(group)
    with pytest.raises(ValueError, match="watch each"):
        eval("iter(loader)", {"__name__": "lightning.pytorch.trainer", "loader": watch(group)})


def test_a_prefetcher_that_is_its_own_iterator_has_epochs_and_a_conclusion(clock):
    class Prefetcher:
        def __iter__(self):
            self.batches = iter(Loader(clock, wait_s=0.03))
            return self

        def __next__(self):
            return next(self.batches)

    lines = []
    watched = watch(Prefetcher(), log=lines.append)
    for _ in range(3):
        assert [clock.spend(0.01) or batch for batch in itertools.islice(watched, 5)] == [0, 1, 2, 3, 4]
        assert [line[:28] for line in lines] == ["Data holds up the loop: 75% "]
    assert (watched.result.ranks[0].epochs, watched.result.ranks[0].batches) == (3, 15)
