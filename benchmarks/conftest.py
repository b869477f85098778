import dataclasses
import functools
import statistics
from collections import defaultdict

import pytest
import torch

from benchmarks import common, release
from benchmarks.duel import ROUNDS, Duel

_ROWS = defaultdict(dict)
_MACHINE = []
_COLUMNS = {
    "cold": "Cold",
    "warm": "Warm",
    "cold rates": "Cold /s, iobench / peer",
    "warm rates": "Warm /s",
    "cold cpu": "Cold, per CPU s",
    "warm cpu": "Warm, per CPU s",
    "limit": "Share of the device's limit",
}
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
    "spdl",
    "webdataset",
    "datasets",
    "pillow",
)


def pytest_addoption(parser):
    parser.addoption("--publish", action="store_true", help="write the table to benchmarks/README.md")
    parser.addoption("--against", metavar="COMMIT", help="compare with that commit instead of the peers")


@pytest.fixture(scope="session")
def folder():
    torch.set_num_threads(1)
    with common.data_folder() as path:
        _MACHINE.append(common.machine(path, *_VERSIONED))
        yield path


@pytest.fixture(scope="session")
def earlier(request, tmp_path_factory):
    revision = request.config.getoption("against")
    return revision and release.load(revision, tmp_path_factory.mktemp("release"))


@pytest.fixture(params=["cold", "warm"])
def compete(request, benchmark, earlier):
    """Run a duel. Each row is `(against, peers)`, and may add `"cpu_s"`."""
    cache = request.param

    def hold(duel, rounds):
        benchmark.pedantic(duel.round, rounds=rounds)
        duel.close()
        benchmark.extra_info.update(samples=duel.samples, seconds=duel.seconds, cpu_s=duel.cpu_s)
        return duel

    def against_peers(work, contenders, draw, rows, **options):
        duel = hold(Duel(contenders, draw, cache, **options), ROUNDS)
        for against, peers, *clock in rows:
            ratio, peer = duel.ratio(peers, *clock)
            cells = _ROWS[work, against]
            cells[cache] = f"{ratio:.2f}x"
            cells[f"{cache} rates"] = f"{duel.rate(contenders[0].name):,.0f} / {duel.rate(peer):,.0f}"
            cells[f"{cache} cpu"] = f"{duel.ratio([peer], 'cpu_s')[0]:.1f}x"
            if duel.limit_shares:
                cells["limit"] = f"{statistics.median(duel.limit_shares):.0%}"

    def against_commit(work, contenders, draw, rows, checks_output=True, with_limit=False, warm_draws=1):
        (package, close_files), ours = earlier, contenders[0]
        start = functools.partial(ours.start, package)
        timed = ours.timed and functools.partial(ours.timed, package)
        before = dataclasses.replace(
            ours, name="before", start=start, timed=timed, close_files=close_files, tolerance=1e-6
        )
        duel = hold(
            Duel([ours, before], draw, cache, checks_output=checks_output, warm_draws=warm_draws), 4 * ROUNDS
        )
        low, median, high = duel.quartiles("before")
        _ROWS[work, request.config.getoption("against")][cache] = f"{median:.2f}x ({low:.2f}-{high:.2f})"

    return against_commit if earlier else against_peers


def pytest_terminal_summary(config):
    if not _ROWS:
        return
    shown = dict(list(_COLUMNS.items())[:2]) if config.getoption("against") else _COLUMNS
    rows = [(*names, *(cells.get(column, "") for column in shown)) for names, cells in _ROWS.items()]
    table = common.table(("Work", "Against", *shown.values()), rows)
    write = config.getoption("publish") and not config.getoption("against")
    common.publish("readers", f"{table}\n\n{_MACHINE[0]}", write=write)
