import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import iobench
from iobench import Dataset, Loader
from iobench.training import runs
from iobench.training.fetching import Fetcher
from iobench.training.prefetch import Prefetcher


@pytest.fixture(autouse=True)
def run_sizes(monkeypatch):
    """Runs grow whatever this machine's speed."""
    sizes, read_run = [], Fetcher.read_run
    monkeypatch.setattr(runs, "_BRIEF_S", 1e9)
    monkeypatch.setattr(Fetcher, "read_run", lambda self, run: sizes.append(len(run)) or read_run(self, run))
    return sizes


@pytest.fixture
def table(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(4000 * 3).reshape(4000, 3))
    return tmp_path / "a.npy"


def are_same(ours, theirs):
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(are_same(ours[name], theirs[name]) for name in ours)
    return torch.equal(ours, theirs) if isinstance(ours, torch.Tensor) else ours == theirs


@pytest.mark.parametrize(
    "options",
    [
        dict(rows=True),
        dict(rows=True, label=np.arange(4000), with_key=True),
        dict(rows=True, keys=range(3999, 0, -2), length=3000),
        dict(crop=(5, None), length=3000),
        dict(
            crop=(5, None), length=3000, seed=2, transform=lambda window: {"x": window[:-1], "y": window[1:]}
        ),
    ],
)
@pytest.mark.parametrize("is_subset", [False, True])
def test_runs_give_the_batches_that_come_one_by_one(table, run_sizes, monkeypatch, options, is_subset):
    dataset = Dataset(table, **options)
    dataset = Subset(dataset, range(1, len(dataset), 2)) if is_subset else dataset
    in_runs = list(Loader(dataset, 7, seed=1))
    assert max(run_sizes) > 4
    monkeypatch.setattr(Fetcher, "gathered_bytes", 0)
    assert all(are_same(*pair) for pair in zip(in_runs, Loader(dataset, 7, seed=1), strict=True))


def test_a_batch_of_a_run_is_saved_without_the_others(table):
    for batch in Loader(Dataset(table, rows=True), 8):
        assert batch.untyped_storage().nbytes() == batch.nbytes


def test_a_bad_index_fails_its_own_batch_alone(table, run_sizes):
    batches = iter(
        Loader(Dataset(table, rows=True), batch_sampler=[[4000 if n == 90 else n] for n in range(99)])
    )
    assert [int(next(batches)[0, 0]) for _ in range(90)] == list(range(0, 270, 3))
    with pytest.raises(iobench.Error, match="no sample 4000"):
        next(batches)
    assert [int(batch[0, 0]) for batch in batches] == list(range(273, 297, 3))
    assert max(run_sizes) > 4


def test_a_state_from_the_middle_of_a_run_resumes_there(table):
    dataset = Dataset(table, (5, None), length=2000)
    batches = iter(loader := Loader(dataset, 4, seed=0))
    for _ in range(111):
        next(batches)
    (resumed := Loader(dataset, 4)).load_state_dict(loader.state_dict())
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(batches)))


def test_an_interrupted_wait_loses_no_batch(table, monkeypatch):
    take, calls = Prefetcher.take, itertools.count()

    def interrupted(self):
        yield from take(self)
        if next(calls) == 9:
            raise KeyboardInterrupt

    monkeypatch.setattr(Prefetcher, "take", interrupted)
    batches, seen = iter(Loader(Dataset(table, rows=True), 2, shuffle=False)), []
    with pytest.raises(KeyboardInterrupt):
        while True:
            seen.append(next(batches))
    assert torch.cat([*seen, *batches]).flatten().tolist() == list(range(12000))
