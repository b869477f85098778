"""iobench.Loader in one process. tests/trainers has it on two ranks, in real trainers."""

import functools
import itertools
import json
import pickle
import threading
import time

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset

import iobench
from iobench.reading.source import Source
from iobench.training import prefetch
from iobench.training.order import Order


class Numbers:
    def __init__(self, size=20, broken=None):
        self.size, self.broken, self.asked, self.threads = size, broken, [], set()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.asked.append(index)
        self.threads.add(threading.get_ident())
        if index == self.broken:
            raise KeyError("bad")
        return index


class Doubled(iobench.Dataset):
    def __getitem__(self, index):
        return {**super().__getitem__(index), "other": super().__getitem__(index)["data"]}


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("iobench")]


def by_key(loader):
    return {
        key: [value[row].tolist() for name, value in batch.items() if name != "key"]
        for batch in loader
        for row, key in enumerate(batch["key"])
    }


def with_noise(noise, sample):
    return {**sample, "noise": noise[0]}


def anywhere(key, shape, rng):
    return ..., slice(start := rng.integers(shape[-1] - 8), start + 8)


@pytest.mark.parametrize("kind", ["plain", "callable", "subclass", "transform", "subset", "concatenated"])
def test_crops_depend_on_the_seed_the_epoch_and_the_sample_alone(kind, clips):
    transform = functools.partial(with_noise, iobench.Dataset(clips, 8)) if kind == "transform" else None
    crop = anywhere if kind == "callable" else 8
    dataset = (Doubled if kind == "subclass" else iobench.Dataset)(
        clips, crop, transform=transform, with_key=True
    )
    dataset = {"subset": Subset(dataset, range(1, 12)), "concatenated": ConcatDataset([dataset])}.get(
        kind, dataset
    )
    loader = iobench.Loader(dataset, 4, seed=3)
    first, second = by_key(loader), by_key(loader)
    assert len(first) == len(dataset) and list(first) != list(second)
    assert all(a != b for key in first for a, b in zip(first[key], second[key]))
    assert first != by_key(iobench.Loader(dataset, 4, seed=4))
    for options in [dict(threads=3), dict(num_workers=2), dict(batch_size=5, shuffle=False)]:
        other = iobench.Loader(dataset, **{"batch_size": 4, "seed": 3, **options})
        other.set_epoch(1)
        assert by_key(other) == second
    assert by_key(pickle.loads(pickle.dumps(iobench.Loader(dataset, 4, seed=3)))) == first
    if kind in ("plain", "callable"):  # as Accelerate rebuilds it
        assert (
            by_key(DataLoader(dataset, batch_sampler=iobench.Loader(dataset, 4, seed=3).batch_sampler))
            == first
        )
    if kind == "subclass":
        assert all(data != other for data, other in first.values())


def test_a_datasets_own_seed_fixes_its_crops_and_length_draws_afresh(clips):
    fixed = iobench.Dataset(clips, 8, seed=1)
    loader = iobench.Loader(fixed, 12, shuffle=False)
    assert all(torch.equal(next(iter(loader)), fixed[:]) for _ in range(2))
    loader = iobench.Loader(iobench.Dataset(clips, 8, length=300, with_key=True), 300)
    (first,), (second,) = loader, loader
    assert first["key"] != second["key"] and len(set(first["key"])) == 12


@pytest.mark.parametrize(
    "options", [{}, dict(bucket=range(20)), dict(num_workers=1, persistent_workers=True)]
)
def test_a_state_resumes_exactly_without_reading_what_it_skips(options):
    def made(**more):
        return iobench.Loader(Numbers(), 6, collate_fn=list, **options, **more)

    loader, batches, states = made(seed=5), [], []
    for _ in range(2):
        for batch in loader:
            batches.append(batch)
            states.append(json.loads(json.dumps(loader.state_dict())))
    for done in (2, 4, 5):
        (resumed := made()).load_state_dict(state := states[done - 1])
        resumed.set_epoch(state["epoch"])
        rest = list(resumed)
        assert rest == batches[done : 4 * (state["epoch"] + 1)]
        assert set(resumed.dataset.asked) <= set(itertools.chain(*rest))
        assert state["epoch"] or list(resumed) == batches[4:]
    with pytest.raises(iobench.Error, match="saved in mid-epoch with 4 batches, and this loader has 7"):
        iobench.Loader(Numbers(), 3).load_state_dict(states[0])
    with pytest.raises(iobench.Error, match="not a state_dict"):
        loader.load_state_dict({})


@given(
    st.lists(st.integers(0, 500), max_size=60),
    st.integers(1, 4),
    st.integers(1, 7),
    st.sampled_from(["plain", "count", "total", "sampler"]),
    st.booleans(),
)
def test_ranks_share_all_samples_in_equally_many_batches(lengths, ranks, size, kind, drop_last):
    count, lengths = len(lengths), np.array(lengths, int)
    extras = {"count": dict(lengths=lengths), "sampler": dict(given=range(count))}.get(kind, {})
    extras = dict(lengths=lengths, batch_length=100 * size) if kind == "total" else extras
    order = Order(count, None if kind == "total" else size, True, 0, drop_last, **extras)
    for epoch in range(2):
        shards = [order.set_epoch(epoch) or list(order.begin(rank, ranks)) for rank in range(ranks)]
        assert {len(shard) for shard in shards} == {order.count(ranks)}
        seen = [index for shard in shards for batch in shard for index in batch]
        assert len(seen) - len(set(seen)) < ranks
        assert len(set(seen)) == count - (count % (size * ranks) if drop_last and kind != "total" else 0)
        for batch in itertools.chain(*shards):
            assert (
                len(batch) == 1 or len(batch) * (lengths[batch].max() / 100 if kind == "total" else 1) <= size
            )


@pytest.mark.parametrize("options", [{}, dict(batch_length=16_000)])
def test_buckets_pad_little_and_differ_from_epoch_to_epoch(options, rng):
    lengths = rng.integers(100, 2000, 2000)
    loader = iobench.Loader(Numbers(2000), 16, bucket=lengths, collate_fn=list, **options)
    first, second = list(loader), list(loader)
    assert len(first) == len(second) == len(loader)
    assert sum(len(batch) * lengths[batch].max() for batch in first) < 1.1 * lengths.sum()
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < len(first) / 10
    assert abs(np.corrcoef(range(len(first)), [lengths[batch].max() for batch in first])[0, 1]) < 0.4


def test_features_are_bucketed_by_the_axis_that_varies(tmp_path):
    for number in range(8):
        np.save(tmp_path / f"{number}.npy", np.ones((10 + 90 * (number % 2), 80), np.float32))
    batches = iobench.Loader(iobench.Dataset(tmp_path), 4, bucket=True)
    assert sorted(batch["data_shape"][:, 0].tolist() for batch in batches) == [[10] * 4, [100] * 4]


@pytest.fixture
def many_clips(tmp_path):
    for number in range(30):
        soundfile.write(tmp_path / f"{number:02}.wav", np.zeros(8000 + 1000 * number), 8000)
    return tmp_path, 8000 + 1000 * np.arange(30)


@pytest.mark.parametrize("unit", ["seconds", "milliseconds", "samples", "wrong", "converted", "stretches"])
def test_lengths_come_from_a_list_that_headers_bear_out(unit, many_clips, monkeypatch):
    (folder, wanted), opened, open_items = many_clips, [], Source._open
    cells = {"seconds": wanted / 8000, "milliseconds": wanted // 8, "wrong": wanted[::-1]}.get(unit, wanted)
    rows = [f"{number:02}.wav,{number},{'' if number == 3 else cell}" for number, cell in enumerate(cells)]
    (source := folder / "list.csv").write_text("\n".join(["path,speaker,size", *rows]))
    if unit == "stretches":
        wanted = wanted - 4000
        lines = [
            dict(audio_filepath=f"{n:02}.wav", offset=0.5, duration=size / 8000)
            for n, size in enumerate(wanted)
        ]
        (source := folder / "list.json").write_text("\n".join(map(json.dumps, lines)))
    if unit == "converted":
        iobench.convert(source, source := folder.with_suffix(".zarr"), jobs=1)
    dataset = iobench.Dataset(source, sample_rate=16000)
    monkeypatch.setattr(Source, "_open", lambda self, some: opened.extend(some) or open_items(self, some))
    assert dataset.lengths.tolist() == (2 * wanted).tolist()
    assert len(opened) == 29 if unit == "wrong" else len(opened) <= 16 * (unit != "converted")
    assert iobench.Dataset(source, keys=[7, 2]).lengths.tolist() == wanted[[7, 2]].tolist()


def test_lengths_of_rows_and_of_a_broken_file(many_clips):
    folder, wanted = many_clips
    (folder / "05.wav").write_bytes(b"")
    with pytest.raises(iobench.DamagedError, match=r"05\.wav"):
        iobench.Dataset(folder).lengths  # noqa: B018
    assert iobench.Dataset(folder, on_error="skip").lengths[4:7].tolist() == [wanted[4], 0, wanted[6]]
    np.savez(folder / "rows.npz", a=np.ones((2, 3)), b=np.ones((1, 5)))
    assert iobench.Dataset(folder / "rows.npz", rows=True).lengths.tolist() == [3, 3, 5]


def test_label_columns_keys_and_masks(clips, tmp_path):
    (tmp_path / "list.csv").write_text(
        "path,text,speaker\nid0/00.wav,a b,7\nid0/01.wav,c,8\nid0/02.wav,d,9\n"
    )
    dataset = iobench.Dataset(tmp_path / "list.csv", root=clips, label=["text", "speaker"], with_key=True)
    batch = iobench.pad_collate([dataset[0], dataset[1]], pad={"data": -2}, masks="data")
    assert (batch["text"], batch["speaker"].tolist(), batch["key"]) == (
        ["a b", "c"],
        [7, 8],
        dataset.keys[:2],
    )
    assert torch.equal(batch["data_mask"], batch["data"] != -2) and not batch["data_mask"].all()
    assert iobench.Dataset(tmp_path / "list.csv", root=clips, label=["x", "text", "z"])[1]["label"] == "text"
    with pytest.raises(iobench.Error, match="has no label column 'txt'"):
        iobench.Dataset(tmp_path / "list.csv", root=clips, label=["txt", "speaker"])
    with pytest.raises(iobench.Error, match="masks names the field 'wav'"):
        iobench.pad_collate([dataset[0]], masks=["wav"])


def test_an_error_comes_at_its_own_batch_and_names_the_item(clips):
    batches = iter(iobench.Loader(Numbers(broken=9), 4, shuffle=False, threads=4))
    assert [next(batches).tolist(), next(batches).tolist()] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(KeyError, match="while loading the sample 9"):
        next(batches)
    with pytest.raises(ZeroDivisionError, match=r"while loading the sample 'id0/00\.wav'"):
        list(iobench.Loader(iobench.Dataset(clips, transform=lambda sample: 1 / 0), shuffle=False))
    (clips / "id1/05.wav").write_bytes(b"")
    batches = iter(iobench.Loader(iobench.Dataset(clips, 8), 4, shuffle=False))
    next(batches)
    with pytest.raises(iobench.DamagedError, match=r"05\.wav"):
        next(batches)
    assert not our_threads()


@pytest.mark.parametrize("leaving", [None, KeyboardInterrupt])
def test_leaving_the_loop_leaves_no_thread(leaving, tmp_path):
    for number in range(8):
        soundfile.write(tmp_path / f"{number}.flac", np.zeros(100_000), 16000)
    loader = iobench.Loader(iobench.Dataset(tmp_path), 2, threads=3)
    try:
        for _ in loader:
            assert our_threads()
            if leaving:
                raise leaving
            break
    except KeyboardInterrupt:
        pass
    assert not our_threads()
    assert len(list(loader)) == 4 and loader.state_dict()["epoch"] == 2


def test_reading_ahead_stays_within_its_memory(monkeypatch):
    monkeypatch.setattr(prefetch, "MOST_AHEAD_BYTES", 3 * 8)
    dataset = Numbers(40)
    for taken, _ in enumerate(iobench.Loader(dataset, 1, threads=2), 1):
        while len(dataset.asked) < min(40, taken + 3):
            time.sleep(0.001)
        assert len(dataset.asked) <= taken + 3


def simulated_widths(monkeypatch, costs_s, may_grow=True):
    """Return the threads after each batch. `costs_s(batch, threads)` gives its wait and its CPU time."""
    now_s, widths = [0.0], []
    monkeypatch.setattr(prefetch, "time", type("Clock", (), {"perf_counter": lambda: now_s[0]}))
    width = prefetch.Width(1, lambda: may_grow)
    for batch in range(3000):
        wait_s, cpu_s = costs_s(batch, width.threads)
        now_s[0] += wait_s
        width.note(wait_s, cpu_s)
        widths.append(width.threads)
    return widths


@pytest.mark.parametrize(
    ("useful", "may_grow", "wanted"), [(1, True, 1), (4, True, 4), (99, True, 16), (4, False, 1)]
)
def test_threads_are_added_while_they_help(useful, may_grow, wanted, monkeypatch):
    widths = simulated_widths(monkeypatch, lambda _, threads: (0.05 / min(useful, threads), 0), may_grow)
    assert widths.count(wanted) > 0.95 * len(widths)


def test_noise_does_not_pass_for_a_gain_of_threads(monkeypatch):
    rng = np.random.default_rng(0)
    widths = simulated_widths(monkeypatch, lambda *_: (0.05 * rng.uniform(0.75, 1.25), 0))
    assert widths.count(1) > 0.95 * len(widths)


@pytest.mark.parametrize("cores", [1, 4])
def test_work_that_computes_gets_threads_for_its_cores_while_the_machine_speeds_up(cores, monkeypatch):
    def costs_s(batch, threads):
        cpu_s = 0.2 * max(0.9**batch, 0.05)
        return cpu_s / min(cores, threads), cpu_s

    widths = simulated_widths(monkeypatch, costs_s)
    assert widths.count(cores) > 0.9 * len(widths)


def test_a_dataset_with_an_open_file_gets_one_thread(tmp_path):
    loader = iobench.Loader(dataset := Numbers())
    list(loader)
    assert loader._width._may_grow()
    with open(tmp_path / "data", "wb") as file:
        dataset.handles = {"a": file}
        assert not loader._width._may_grow()


def test_samplers_devices_and_what_is_refused(clips):
    groups = iobench.Loader(iobench.Dataset(clips, 8), 2, sampler=[[0, 1], [2, 3], [4, 5]], device="meta")
    assert [(batch.shape, batch.device.type) for batch in groups] == [
        ((2, 2, 1, 8), "meta"),
        ((1, 2, 1, 8), "meta"),
    ]
    listed = iobench.Loader(Numbers(), batch_sampler=[[3], [1, 2]], collate_fn=list)
    assert list(listed) == [[3], [1, 2]] == list(iobench.watch(listed)) and isinstance(listed, DataLoader)
    for dataset, options, message in [
        (iter([]), {}, "map-style"),
        (Numbers(), dict(batch_size=0), "batch_size is a whole number"),
        (Numbers(), dict(bucket=True), "needs the dataset's attribute `lengths`"),
        (Numbers(), dict(bucket=[1]), "1 lengths for 20 samples"),
        (Numbers(), dict(sampler=itertools.count()), "needs a length"),
        (iobench.Dataset(clips, length=5), dict(bucket=True), "cannot be bucketed"),
    ]:
        with pytest.raises(iobench.Error, match=message):
            iobench.Loader(dataset, **options)


def test_buckets_pad_each_part_of_a_tuple():
    samples = [(torch.ones(2 + n), n) for n in range(2)]
    ((values, labels),) = iobench.Loader(samples, shuffle=False, bucket=[2, 3])
    assert dict(zip(labels.tolist(), values.tolist())) == {0: [1, 1, 0], 1: [1, 1, 1]}


def test_a_generator_is_not_silently_ignored():
    with pytest.warns(UserWarning, match="follows seed="):
        iobench.Loader(range(4), generator=torch.Generator())
