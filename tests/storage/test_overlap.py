"""Latency is hidden once it is seen, and changes no sample. Nothing here is held against a clock."""

import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import iobench
from iobench.formats import contiguous
from iobench.storage import base, concurrency, fetched, local
from iobench.storage.fetched import Fetched, pieces
from iobench.storage.memory import MemoryFileSystem
from iobench.storage.overlap import MANNER, MOST_THREADS, overlap


class Simulation:
    """A clock that moves only by the waits that are reported to it."""

    def __init__(self, monkeypatch, wait_s, lanes, **kind):
        self.now_s, self.wait_s, self.lanes, self.manners = 0.0, wait_s, lanes, []
        monkeypatch.setattr(concurrency, "time", self)
        monkeypatch.setattr(concurrency, "times_blocked", self.perf_counter)
        self._lock, self._concurrency = threading.Lock(), concurrency.Concurrency(**kind)

    def perf_counter(self):
        return self.now_s

    def thread_time(self):
        return 0

    process_time = thread_time

    def _visit(self, item):
        with self._lock:
            self.now_s += self.wait_s / (self.lanes if MANNER.overlaps else 1)
            self.manners.append("wide" if MANNER.overlaps else "ordered" if MANNER.is_ordered else "inline")
        return item

    def batches(self, count, size=32):
        """Return the share of the items that went each way."""
        self.manners.clear()
        for _ in range(count):
            assert self._concurrency.each(self._visit, range(size)) == list(range(size))
        return {way: self.manners.count(way) / len(self.manners) for way in set(self.manners)}


@pytest.mark.parametrize("singles", [2, 10, 40, 200])
def test_single_reads_do_not_keep_later_batches_from_threads(monkeypatch, singles):
    storage = Simulation(monkeypatch, 5e-3, 1)  # one item has nothing to overlap with
    storage.batches(singles, 1)
    storage.lanes = 32
    assert storage.batches(2)["wide"] > 0.8


def test_threads_come_with_the_latency_and_go_with_it(monkeypatch):
    storage = Simulation(monkeypatch, 1e-5, 32)
    assert storage.batches(5) == {"inline": 1}
    storage.wait_s = 5e-3
    assert storage.batches(60)["wide"] > 0.9
    storage.wait_s, storage.lanes = 1e-5, 0.1
    storage.batches(2)
    assert storage.batches(20) == {"inline": 1}


@pytest.mark.parametrize(
    ("wait_s", "lanes", "size", "batches"),
    [(1e-5, 32, 32, 1), (5e-3, 32, 32, 4), (5e-3, 1, 1, 4), (8e-3, 1, 32, 1)],
)
def test_several_batches_load_at_once_where_reads_wait_but_do_not_seek(
    wait_s, lanes, size, batches, monkeypatch
):
    (storage := Simulation(monkeypatch, wait_s, lanes)).batches(3, size)
    assert storage._concurrency.batches_at_once == batches


@pytest.mark.parametrize("wait_s", [5e-4, 1e-3, 5e-3, 0.1])
@pytest.mark.parametrize("lanes", [2, 4, 16])
def test_threads_that_gain_are_kept(wait_s, lanes, monkeypatch):
    assert Simulation(monkeypatch, wait_s, lanes).batches(100)["wide"] > 0.9


def test_threads_stay_when_the_storage_slows_down(monkeypatch):
    storage = Simulation(monkeypatch, 1e-3, 4)
    storage.batches(30)
    storage.wait_s = 1e-2
    assert storage.batches(10)["wide"] > 0.9


def test_the_first_batch_does_not_sit_through_every_wait(monkeypatch):
    assert Simulation(monkeypatch, 15e-3, 32).batches(1)["wide"] > 0.9


def test_storage_that_seeks_is_read_in_order(monkeypatch):
    assert Simulation(monkeypatch, 8e-3, 1).batches(60)["ordered"] > 0.9


def test_one_cached_item_does_not_hide_that_a_disk_seeks(monkeypatch):
    simulation = Simulation(monkeypatch, 8e-3, 1)
    simulation.batches(30)
    simulation.wait_s = 0
    simulation.batches(1, size=1)  # as when a second Dataset is made
    simulation.wait_s = 8e-3
    assert simulation.batches(3) == {"ordered": 1}


@pytest.mark.parametrize(
    ("lanes", "reads_heads", "way"), [(1.5, True, "ordered"), (1.5, False, "wide"), (4, True, "wide")]
)
def test_a_small_gain_on_headers_does_not_hide_that_a_disk_seeks(monkeypatch, lanes, reads_heads, way):
    assert Simulation(monkeypatch, 12e-3, lanes, reads_heads=reads_heads).batches(60)[way] > 0.9


def test_nested_overlaps_stay_within_the_bound_and_raise_the_first_failure():
    threads = set()

    def inner(number):
        threads.add(threading.get_ident())
        time.sleep(0.001)
        return number

    assert overlap(lambda n: sum(overlap(inner, range(n % 9))), range(300))[:5] == [0, 0, 1, 3, 6]
    assert 1 < len(threads) <= MOST_THREADS + 1
    with pytest.raises(KeyError, match="3"):
        overlap({0: 0, 1: 1, 2: 2}.__getitem__, range(50))


RANGES = st.lists(st.tuples(st.integers(0, 999), st.integers(1, 300)), max_size=12)


@given(RANGES, RANGES, st.integers(0, 40), st.integers(1, 200))
def test_fetched_ranges_read_as_the_file_does_in_bounded_memory(asked, others, gap, piece):
    data = np.random.default_rng(0).bytes(1000)
    blob, asked = (
        MemoryFileSystem({"/a": data}).open("/a"),
        [(at, min(size, 1000 - at)) for at, size in asked],
    )
    spans = pieces([at for at, _ in asked], [size for _, size in asked], gap, piece)
    covered = [at for low, high in spans for at in range(low, high)]
    assert sorted(set(covered)) == covered and {at + n for at, size in asked for n in range(size)} <= {
        *covered
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fetched, "_WINDOW_BYTES", 100)
        view = Fetched(blob, spans, blob.read)
        for at, size in (*asked, *others):
            assert view.head(size, at) == data[at : at + size]
            assert view._held_bytes < 100 + 2 * piece


def test_far_storage_gives_the_same_samples_without_hints_or_mappings(every_format, monkeypatch):
    reader = iobench.open(every_format)
    requests = [(item, region) for item in range(len(reader)) for region in (None, np.s_[..., 2:7])]
    wanted = reader.read_batch(requests)
    monkeypatch.setattr(base, "_concurrency", lambda *arguments: concurrency.ALWAYS_CONCURRENT)
    monkeypatch.setattr(contiguous, "_MOST_READ_BYTES", 30_000)
    monkeypatch.delattr(local.LocalBlob, "mapping")
    monkeypatch.delattr(base.Blob, "mapping")
    far = iobench.open(every_format)
    assert far.keys == reader.keys
    for found, expected in zip(far.read_batch(requests), wanted):
        np.testing.assert_array_equal(found, expected, strict=True)
    rows = iobench.array(every_format / "c.npy", dtype="int16", offset=128, shape=(-1, 200))
    np.testing.assert_array_equal(
        rows[[9, 2, 700]], np.load(every_format / "c.npy").reshape(-1, 200)[[9, 2, 700]]
    )
