"""Under `iobench apply` a loop gets the batches that plain torch gives it, whatever it changes."""

import functools
import itertools
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils import data

from iobench.probe import loaders
from iobench.probe.applying import Applying
from iobench.probe.feeds import feeds

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="workers are forked"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


class Numbers(data.Dataset):
    scale = 1

    def __init__(self):
        self.offset = 0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.as_tensor(index) * self.scale + self.offset


class Stream(data.IterableDataset):
    def __init__(self):
        self.offset = 0

    def __iter__(self):
        return (number + self.offset for number in range(24))


class Shuffled:
    def __init__(self):
        self.shift = 0

    def __iter__(self):
        return ((index + self.shift) % 24 for index in torch.randperm(24).tolist())


def negated(samples):
    return -data.default_collate(samples)


def add_100(worker):
    data.get_worker_info().dataset.offset += 100


def assign_then_change_dataset(loader):
    loader.collate_fn, loader.dataset.offset = negated, 100


CHANGES = {
    "nothing": lambda loader: None,
    "collate_fn": lambda loader: setattr(loader, "collate_fn", negated),
    "worker_init_fn": lambda loader: setattr(loader, "worker_init_fn", add_100),
    "batch_size": lambda loader: setattr(loader.batch_sampler, "batch_size", 3),
    "sampler": lambda loader: setattr(loader.sampler, "shift", 5),
    "dataset": lambda loader: setattr(loader.dataset, "offset", 100),
    "a default of the dataset's class": lambda loader: setattr(loader.dataset, "scale", 100),
    "collate_fn and dataset": assign_then_change_dataset,
}
FIXES = {
    "persistent": (1, dict(persistent=True)),
    "first workers": (0, dict(workers=1, persistent=True)),
    "more prefetching": (1, dict(prefetch=4)),
    "no workers": (1, dict(workers=0)),
    "thread": (0, dict(on_thread=True)),
    "whole batches": (0, dict(whole_batches=True)),
}


@pytest.fixture
def apply(monkeypatch):
    """Return a function that puts a fix in force, and returns what stands in for `iter(loader)`."""
    for name in ("cache_folder", "on_new", "on_failure"):
        monkeypatch.setattr(feeds, name, getattr(feeds, name))
    monkeypatch.setattr(feeds, "all", [])
    monkeypatch.setattr(loaders, "sites", {})
    monkeypatch.setattr("atexit.register", lambda function: function)

    class Hooked:
        def __init__(self, iterator):
            self.iterator = iterator

        def __iter__(self):
            return self

        def __next__(self):
            one = vars(self.iterator).get("_iobench_pass")
            return next(self.iterator) if one is None else one.take()

    def start(loader, **fix):
        loaders.sites[id(loader.dataset)] = dict(file="train.py", line=1, trainer="")
        facts = loaders.facts_of(loader)
        setup = {**facts["setup"], **fix}
        Applying(dict(loader=facts, setup=setup, cache_folder="", sources={}, description="using the fix"))
        return lambda loader: Hooked(loaders.begin(loader, iter, next, sys._getframe()))

    return start


def train(loader, iterate, change, at_step):
    """Return the batches of three epochs. Step 0 is the start of the second."""
    torch.manual_seed(0)
    batches = []
    for epoch in range(3):
        if (epoch, at_step) == (1, 0):
            change(loader)
        for step, batch in enumerate(iterate(loader), 1):
            batches.append(batch.tolist())
            if (epoch, step) == (1, at_step):
                change(loader)
    return batches


def make_loader(workers):
    return data.DataLoader(Numbers(), 2, sampler=Shuffled(), num_workers=workers)


@functools.cache
def plain_batches(workers, change, at_step):
    return train(make_loader(workers), iter, CHANGES[change], at_step)


# One for each way of following a change. The other pairs are slow tests.
QUICK = {
    ("persistent", "nothing", 0),
    ("persistent", "collate_fn", 0),
    ("persistent", "worker_init_fn", 3),
    ("first workers", "worker_init_fn", 0),
    ("first workers", "batch_size", 3),
    ("first workers", "collate_fn and dataset", 3),
    ("more prefetching", "sampler", 3),
    ("no workers", "a default of the dataset's class", 3),
    ("thread", "sampler", 3),
    ("whole batches", "collate_fn", 0),
}
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for case in itertools.product(FIXES, CHANGES, [0, 3])
]


@pytest.mark.parametrize(("fix", "change", "at_step"), CASES)
def test_the_batches_are_plain_torchs_whatever_the_loop_changes(apply, capsys, fix, change, at_step):
    workers, setup = FIXES[fix]
    loader = make_loader(workers)
    assert train(loader, apply(loader, **setup), CHANGES[change], at_step) == plain_batches(
        workers, change, at_step
    )
    said = capsys.readouterr().err
    assert "using the fix" in said
    if change == "nothing":
        assert "back to your own settings" not in said


@pytest.mark.parametrize("has_generator", [False, True])
def test_torchs_own_shuffling_is_drawn_again_for_a_new_batch_size(apply, has_generator):
    def shuffling():
        generator = torch.Generator().manual_seed(1) if has_generator else None
        return data.DataLoader(Numbers(), 2, shuffle=True, generator=generator)

    loader, change = shuffling(), CHANGES["batch_size"]
    assert train(loader, apply(loader, workers=2), change, 3) == train(shuffling(), iter, change, 3)


class Unrepeatable:
    def __iter__(self):
        return iter(sorted(range(24), key=lambda _: os.urandom(8)))


class GoesOn:
    def __init__(self):
        self.indices = itertools.cycle(range(24))

    def __iter__(self):
        return itertools.islice(self.indices, 24)


@pytest.mark.parametrize("sampler", [Unrepeatable, GoesOn])
def test_a_sampler_that_cannot_be_drawn_again_loses_no_sample_and_the_message_says_so(apply, capsys, sampler):
    loader = data.DataLoader(Numbers(), 2, sampler=sampler())
    batches = train(loader, apply(loader, workers=1), CHANGES["batch_size"], 3)
    assert sorted(itertools.chain(*batches)) == sorted([*range(24)] * 3)
    assert "the next 2 batches were drawn before that" in capsys.readouterr().err


def test_persistent_workers_stay_while_the_loop_only_sets_the_samplers_epoch(apply, capsys):
    dataset = Numbers()
    sampler = data.DistributedSampler(dataset, 1, 0)
    loader = data.DataLoader(dataset, 2, sampler=sampler, collate_fn=lambda _: os.getpid())
    iterate, workers = apply(loader, workers=1, persistent=True), set()
    for epoch in range(3):
        sampler.set_epoch(epoch)
        workers.update(iterate(loader))
    assert len(workers - {os.getpid()}) == len(workers) == 1
    assert capsys.readouterr().err == "iobench: using the fix\n"


def test_persistent_workers_start_again_if_their_init_function_reads_what_has_changed(apply):
    def batches(start):
        state = SimpleNamespace(offset=0)

        def init(worker):
            data.get_worker_info().dataset.offset = state.offset

        loader = data.DataLoader(Numbers(), 2, num_workers=1, worker_init_fn=init)
        return train(loader, start(loader), lambda _: setattr(state, "offset", 100), 0)

    assert batches(lambda loader: apply(loader, persistent=True)) == batches(lambda _: iter)


def test_a_kept_iterator_follows_an_assignment_at_once(apply):
    loader = data.DataLoader(Numbers(), 12, shuffle=True)
    iterate = apply(loader, keeps_iterator=True)
    first, second, _ = (next(iterate(loader)).tolist() for _ in range(3))
    loader.collate_fn = negated
    assert sorted(first + second) == list(range(24))
    assert next(iterate(loader)).sum() < 0


@pytest.mark.parametrize("fix", [fix for fix in FIXES if fix != "whole batches"])
def test_a_stream_gets_no_fix_that_would_shift_when_a_change_shows(apply, capsys, fix):
    workers, setup = FIXES[fix]
    loader, plain = (data.DataLoader(Stream(), 2, num_workers=workers) for _ in range(2))
    change = CHANGES["dataset"]
    assert train(loader, apply(loader, **setup), change, 3) == train(plain, iter, change, 3)
    said = capsys.readouterr().err
    assert ("nothing is changed" in said) == (fix in ("first workers", "no workers", "thread"))
    assert "back to your own settings" not in said
