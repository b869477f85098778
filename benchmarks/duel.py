"""Contenders that serve the same requests, interleaved round by round."""

import gc
import random
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import iobench
from benchmarks import common, device
from iobench.storage import local
from iobench.storage.base import walk_files
from iobench.storage.eviction import evict, resident_share
from iobench.storage.local import LOCAL
from iobench.storage.pools import DESCRIPTORS, LIBRARY_HANDLES

ROUNDS = 11
_LIMIT_EVERY = 3


@dataclass
class Contender:
    name: str
    data: Path
    start: Callable
    """Returns the function that reads one batch of requests. Runs outside the timer.

    iobench's takes the package as an optional argument, for a duel with another commit."""
    restarts: str = "never"
    """`always` for first visits; `cold` where mappings have to be closed before an eviction."""
    tolerance: float = 0
    whole_round: bool = False
    """Whether the function takes all batches and yields them, as a DataLoader does."""
    timed: Callable | None = None
    """For iobench: a start that gives a Loader, which draws its own crops. `start` then serves the check."""
    close_files: Callable = lambda: (DESCRIPTORS.empty(), LIBRARY_HANDLES.empty())


@dataclass
class Duel:
    """The first contender is iobench, whose output the others must equal."""

    contenders: list
    draw: Callable
    """From a generator to one round's batches of requests."""
    cache: str
    with_limit: bool = False
    checks_output: bool = True
    warm_draws: int = 1
    """For a round that would be over before a Loader has started."""
    seconds: dict = field(default_factory=lambda: defaultdict(list))
    cpu_s: dict = field(default_factory=lambda: defaultdict(list))
    limit_shares: list = field(default_factory=list)

    def __post_init__(self):
        self._running = {}
        self._rng = np.random.default_rng(0)
        self._files = {c.data: list(walk_files(LOCAL, str(c.data))) for c in self.contenders}
        if self.checks_output:
            self._check()
        for paths in self._files.values() if self.cache == "warm" else ():
            for path in paths:
                with open(path, "rb", buffering=0) as stream:
                    while stream.read(2**20):
                        pass
        self.round()  # discarded
        self.seconds.clear(), self.cpu_s.clear(), self.limit_shares.clear()

    def _check(self):
        batch = self.draw(self._rng)[0]
        expected = self.contenders[0].start()(batch)
        for contender in self.contenders[1:]:
            for ours, theirs in zip(expected, contender.start()(batch), strict=True):
                np.testing.assert_allclose(np.reshape(theirs, ours.shape), ours, 0, contender.tolerance)

    def _ready(self, contender):
        if contender.restarts == "always":
            self._running.pop(contender.name, None)
        if self.cache == "cold":
            for other in self.contenders:
                if other.restarts == "cold":
                    self._running.pop(other.name, None)
                other.close_files()
            gc.collect(0)
        if contender.name not in self._running:
            self._running[contender.name] = (contender.timed or contender.start)()
        if self.cache == "cold":
            paths = self._files[contender.data]
            evict(paths, sync=False)
            assert resident_share(paths[:: -(-len(paths) // 16)]) < 0.02
        return self._running[contender.name]

    def _time(self, contender, batches):
        read = self._ready(contender)
        cpu_before_s, started_s = _cpu_s(contender.whole_round), time.perf_counter()
        for batch in _batches(contender, read, batches):
            self._held = batch  # as a trainer does; with none, malloc gives its memory back between rounds
        self.seconds[contender.name].append(time.perf_counter() - started_s)
        self.cpu_s[contender.name].append(_cpu_s(contender.whole_round) - cpu_before_s)

    def round(self):
        draws = self.warm_draws if self.cache == "warm" else 1
        batches = [batch for _ in range(draws) for batch in self.draw(self._rng)]
        self.samples = sum(map(len, batches))
        number = len(self.seconds[self.contenders[0].name])
        order = random.Random(number // 2).sample(self.contenders, len(self.contenders))
        for contender in order[:: -1 if number % 2 else 1]:
            self._time(contender, batches)
        if self.with_limit and self.cache == "cold" and device.has_fio() and number % _LIMIT_EVERY == 1:
            self.limit_shares.append(
                device.limit_s(self._ranges(batches)) / self.seconds[self.contenders[0].name][-1]
            )

    def _ranges(self, batches):
        """The byte ranges that iobench asks the kernel for in a cold round."""
        ranges, read = [], self._ready(self.contenders[0])
        announce = local.will_need

        def record(descriptor, offset, size):
            ranges.append((str(Path(f"/proc/self/fd/{descriptor}").readlink()), offset, size))
            announce(descriptor, offset, size)

        with mock.patch.object(local, "will_need", record):
            deque(_batches(self.contenders[0], read, batches), 0)
        return ranges

    def rate(self, name):
        return self.samples / statistics.median(self.seconds[name])

    def ratio(self, peers, clock="seconds"):
        """Return the median paired ratio against the best of these peers, and that peer."""
        times = getattr(self, clock)
        ours = times[self.contenders[0].name]
        return min((statistics.median(np.divide(times[peer], ours)), peer) for peer in peers)

    def quartiles(self, peer):
        """Each ratio covers two rounds in opposite orders, as going first can cost fresh memory."""
        theirs, ours = (np.reshape(self.seconds[name], (-1, 2)) for name in (peer, self.contenders[0].name))
        return np.percentile(theirs.sum(axis=1) / ours.sum(axis=1), [25, 50, 75])

    def close(self):
        self._running.clear()
        gc.collect()


def _batches(contender, read, batches):
    """Samples of one shape are stacked, as a loader's are."""
    if contender.whole_round or contender.timed:
        return read(batches)
    samples = map(read, batches)
    return (
        np.stack(each) if type(each) is list and len({s.shape for s in each}) == 1 else each
        for each in samples
    )


def ours(path, crop, restarts="never", collate_fn=None, **options):
    """It is timed through `Dataset` and `Loader`, and checked through the reader beneath them."""
    source = {name: value for name, value in options.items() if name != "length"}

    def timed(package=iobench):
        dataset = package.Dataset(path, crop, **options)
        return common.through_loader(
            dataset, package, is_first_visit=restarts == "always", collate_fn=collate_fn
        )

    return Contender(
        "iobench",
        path,
        lambda package=iobench: package.open(path, **source).read_batch,
        restarts,
        timed=timed,
    )


def _cpu_s(with_workers):
    """A live worker's time has not reached this process yet."""
    workers = psutil.Process().children() if with_workers else ()
    return sum(sum(worker.cpu_times()[:2]) for worker in workers) + time.process_time()
