"""iobench.Loader in one process. tests/trainers has it on two ranks, in real trainers."""

import collections
import dataclasses
import functools
import itertools
import json
import multiprocessing
import pickle
import threading
import time
import types
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset

import iobench
from iobench.reading.source import Source
from iobench.training import dataset as dataset_module
from iobench.training import prefetch
from tests.training.test_resuming import group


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


@given(
    st.lists(st.integers(0, 500), max_size=60),
    st.integers(1, 4),
    st.integers(1, 7),
    st.sampled_from(["plain", "count", "total", "sampler"]),
    st.booleans(),
)
def test_ranks_share_all_samples_in_equally_many_batches(lengths, ranks, size, kind, drop_last):
    count, lengths = len(lengths), np.array(lengths, int)
    extras = {"count": dict(bucket=lengths), "sampler": dict(sampler=range(count))}.get(kind, {})
    extras = dict(bucket=lengths, batch_length=100 * size) if kind == "total" else extras
    loaders = [
        iobench.Loader(range(count), size, drop_last=drop_last, collate_fn=list, **extras)
        for _ in range(ranks)
    ]
    for _ in range(2):
        shards = []
        for rank, loader in enumerate(loaders):
            with group(rank, ranks):
                shards.append(list(loader))
                assert len(shards[-1]) == len(shards[0]) == len(loader)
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
    dataset._table.sources["data"].close()
    monkeypatch.setattr(Source, "_open", lambda self, some: opened.extend(some) or open_items(self, some))
    assert dataset.lengths.tolist() == (2 * wanted).tolist()
    assert len(set(opened)) >= 29 if unit == "wrong" else len(opened) <= 16 * (unit != "converted")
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
    assert len(list(batches)) == 2
    with pytest.raises(ZeroDivisionError, match=r"while loading the sample 'id0/00\.wav'"):
        list(iobench.Loader(iobench.Dataset(clips, transform=lambda sample: 1 / 0), shuffle=False))
    (clips / "id1/05.wav").write_bytes(b"")
    batches = iter(iobench.Loader(iobench.Dataset(clips, 8), 4, shuffle=False))
    next(batches)
    with pytest.raises(iobench.DamagedError, match=r"05\.wav"):
        next(batches)
    assert len(list(batches)) == 1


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


@pytest.mark.parametrize("threads", [1, 4])
def test_large_samples_are_read_ahead_of_their_transform_within_a_bound(threads, tmp_path, monkeypatch):
    for number in range(48):
        np.save(tmp_path / f"{number:02}.npy", np.full(1000, number, np.uint8))
    monkeypatch.setattr(prefetch, "MOST_AHEAD_BYTES", 8000)
    monkeypatch.setattr(dataset_module, "PIECE_BYTES", 2000)
    read, ahead, fill = [], [], Source.fill
    monkeypatch.setattr(
        Source, "fill", lambda self, some, *rest: read.extend(some) or fill(self, some, *rest)
    )

    def shrink(sample):
        assert threading.current_thread() is threading.main_thread()
        while len(read) < min(48, len(ahead) + 2):
            time.sleep(0.001)
        ahead.append(len(read) - len(ahead))
        return sample[0].clone()

    loader = iobench.Loader(iobench.Dataset(tmp_path, transform=shrink), 16, shuffle=False)
    monkeypatch.setattr(Source, "batches_at_once", threads)
    assert torch.cat(list(loader)).tolist() == list(range(48))
    assert max(ahead) <= 8 + 2 * 2


@pytest.mark.parametrize(("threads", "on_threads"), [(None, False), (1, False), (2, True)])
def test_the_users_code_runs_on_threads_only_when_asked(threads, on_threads, clips):
    ran_on = []

    def note(value, *others):
        ran_on.append((threading.current_thread() is not threading.main_thread(), torch.is_grad_enabled()))
        return ... if others else value

    class Subclass(iobench.Dataset):
        def __getitem__(self, index):
            return note(super().__getitem__(index))

    for dataset, collate_fn in [
        (Subclass(clips), list),
        (iobench.Dataset(clips, note), list),
        (iobench.Dataset(clips, label=note), list),
        (ConcatDataset([iobench.Dataset(clips), iobench.Dataset(clips, transform=note)]), list),
        (iobench.Dataset(clips), note),
    ]:
        ran_on.clear()
        with torch.no_grad():
            list(iobench.Loader(dataset, 4, threads=threads, collate_fn=collate_fn))
        assert set(ran_on) == {(on_threads, False)}


def test_a_repeated_item_gets_another_crop_and_crops_follow_torchs_seed(clips):
    dataset = iobench.Dataset(clips, 8)

    def crops(dataset, torch_seed, **options):
        torch.manual_seed(torch_seed)
        return [str(crop) for batch in iobench.Loader(dataset, 4, **options) for crop in batch]

    for repeating, options in [
        (dataset, dict(sampler=[3] * 8)),
        (dataset, dict(sampler=[3] * 8, seed=1)),
        (dataset, dict(batch_sampler=[[3] * 4] * 2, num_workers=1)),
        (Subset(dataset, [3] * 8), {}),
        (ConcatDataset([Subset(dataset, [3] * 4)] * 2), dict(seed=1)),
    ]:
        assert len(set(first := crops(repeating, 0, **options))) == 8
        assert crops(repeating, 0, **options) == first
        assert (crops(repeating, 1, **options) == first) == ("seed" in options)


def test_two_loaders_that_are_told_their_epoch_have_two_orders_which_follow_torchs_seed():
    def orders(torch_seed):
        torch.manual_seed(torch_seed)
        loaders = [iobench.Loader(range(50), 50, collate_fn=list) for _ in range(2)]
        return [loader.set_epoch(3) or list(loader) for loader in loaders]

    assert orders(0)[0] != orders(0)[1] and orders(0) == orders(0) != orders(1)


@dataclasses.dataclass(frozen=True)
class Scaled:
    values: torch.Tensor
    made: list = dataclasses.field(init=False, default_factory=list)

    def __post_init__(self):
        self.made.append(torch.ones(1))


class SelfMoving(dict):
    def to(self, device):
        return f"moved to {device}"


def test_a_batch_is_moved_without_being_constructed_again():
    def collate_fn(samples):
        (scaled := Scaled(torch.ones(2))).made.append("later")
        pair = collections.namedtuple("Pair", "a b")(torch.ones(1), range(3))
        return [scaled, types.MappingProxyType({"a": torch.ones(1)}), pair, SelfMoving(), b"raw"]

    ((scaled, proxy, pair, moved, raw),) = iobench.Loader([0], collate_fn=collate_fn, device="meta")
    assert scaled.values.is_meta and scaled.made[0].is_meta and scaled.made[1:] == ["later"]
    assert isinstance(proxy, types.MappingProxyType) and proxy["a"].is_meta
    assert pair.a.is_meta and (pair.b, moved, raw) == (range(3), "moved to meta", b"raw")


def test_a_batch_pins_itself_and_one_stream_serves_all_epochs(monkeypatch):
    batch = types.SimpleNamespace(pin_memory=lambda: "pinned")
    monkeypatch.setattr("iobench.training.loader.can_pin", lambda: True)
    assert list(iobench.Loader([0], collate_fn=lambda _: batch, pin_memory=True)) == ["pinned"]
    with mock.patch.multiple(
        torch.cuda, **dict.fromkeys(("Stream", "device", "stream", "current_stream"), mock.DEFAULT)
    ):
        loader = iobench.Loader(["a"], device="cuda")
        assert [list(loader) for _ in range(3)] == [[["a"]]] * 3 and torch.cuda.Stream.call_count == 1


def test_a_ready_batch_does_not_wait_for_later_ones():
    is_needed = multiprocessing.get_context("fork").Event()

    class Blocking(Numbers):
        def __getitem__(self, index):
            return index if index < 2 or is_needed.wait(60) else -1

    batches = iter(iobench.Loader(Blocking(4), 1, shuffle=False, num_workers=1, device="cpu"))
    ready = [next(batches), next(batches)]
    is_needed.set()
    assert torch.cat([*ready, *batches]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("wanted", [1, 4])
def test_as_many_batches_load_at_once_as_the_storage_calls_for(wanted, clips, monkeypatch):
    monkeypatch.setattr(Source, "batches_at_once", wanted)
    batches = iter(iobench.Loader(iobench.Dataset(clips, "0.1s"), 1))
    next(batches)
    assert sum(thread.name == "iobench-loader" for thread in threading.enumerate()) == wanted


def test_samplers_devices_and_what_is_refused(clips):
    groups = iobench.Loader(iobench.Dataset(clips, 8), 2, sampler=[[0, 1], [2, 3], [4, 5]], device="meta")
    assert [(batch.shape, batch.device.type) for batch in groups] == [
        ((2, 2, 1, 8), "meta"),
        ((1, 2, 1, 8), "meta"),
    ]
    listed = iobench.Loader(Numbers(), batch_sampler=[[3], [1, 2]], collate_fn=list)
    assert list(listed) == [[3], [1, 2]] == list(iobench.watch(listed)) and isinstance(listed, DataLoader)
    for dataset, options, message in [
        (iter([]), {}, "takes a dataset"),
        (Numbers(), dict(batch_size=0), "batch_size is a whole number"),
        (Numbers(), dict(bucket=True), "needs the dataset's attribute `lengths`"),
        (Numbers(), dict(bucket=[1]), "1 lengths for 20 samples"),
        (iobench.Dataset(clips, length=5), dict(bucket=True), "cannot be bucketed"),
    ]:
        with pytest.raises(iobench.Error, match=message):
            iobench.Loader(dataset, **options)


def test_buckets_pad_each_part_of_a_tuple():
    samples = [(torch.ones(2 + n), n) for n in range(2)]
    ((values, labels),) = iobench.Loader(samples, shuffle=False, bucket=[2, 3])
    assert dict(zip(labels.tolist(), values.tolist())) == {0: [1, 1, 0], 1: [1, 1, 1]}
