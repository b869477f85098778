import statistics
from collections import defaultdict

import pytest
import torch

from benchmarks import common
from benchmarks.duel import ROUNDS, Duel

_ROWS = defaultdict(dict)
_MACHINE = []
_VERSIONED = (
    "numpy",
    "torch",
    "soundfile",
    "av",
    "zarr",
    "numcodecs",
    "tensorstore",
    "zarrs",
    "h5py",
    "blosc2",
)


def pytest_addoption(parser):
    parser.addoption("--publish", action="store_true", help="write the table to docs/performance.md")


@pytest.fixture(scope="session")
def folder():
    torch.set_num_threads(1)
    with common.data_folder() as path:
        _MACHINE.append(common.machine(path, *_VERSIONED))
        yield path


@pytest.fixture(params=["cold", "warm"])
def compete(request, benchmark):
    """Run a duel. Each row is `(against, peers, cold goal, warm goal)`, and may add `"cpu_s"`."""
    cache = request.param

    def run(work, contenders, draw, rows, **options):
        duel = Duel(contenders, draw, cache, **options)
        benchmark.pedantic(duel.round, rounds=ROUNDS)
        duel.close()
        benchmark.extra_info.update(samples=duel.samples, seconds=duel.seconds, cpu_s=duel.cpu_s)
        ours = contenders[0].name
        for against, peers, cold_goal, warm_goal, *clock in rows:
            ratio, peer = duel.ratio(peers, *clock)
            goal = cold_goal if cache == "cold" else warm_goal
            verdict = "" if goal is None else f" ({'**below** ' * bool(ratio < goal)}{goal:g})"
            cells = _ROWS[work, against]
            cells[cache] = f"{ratio:.2f}x{verdict}"
            cells[f"{cache} rates"] = f"{duel.rate(ours):,.0f} / {duel.rate(peer):,.0f}"
            cells[f"{cache} cpu"] = f"{duel.ratio([peer], 'cpu_s')[0]:.1f}x"
            if duel.limit_shares:
                cells["limit"] = f"{statistics.median(duel.limit_shares):.0%}"

    return run


def pytest_terminal_summary(config):
    if not _ROWS:
        return
    columns = ("cold", "warm", "cold rates", "warm rates", "cold cpu", "warm cpu", "limit")
    header = ("Work", "Against", "Cold (goal)", "Warm (goal)", "Cold /s, iobench / peer", "Warm /s")
    header += ("Cold, per CPU s", "Warm, per CPU s", "Share of the device's limit")
    rows = [(*names, *(cells.get(column, "") for column in columns)) for names, cells in _ROWS.items()]
    common.publish(
        "readers", f"{common.table(header, rows)}\n\n{_MACHINE[0]}", write=config.getoption("publish")
    )
