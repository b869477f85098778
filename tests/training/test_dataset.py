"""What a sample holds."""

import dataclasses

import numpy as np
import pytest
import soundfile
import torch

import iobench
from iobench import Dataset


def save(folder, arrays):
    for name, values in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, values)
    return folder


@pytest.fixture
def ramps(tmp_path):
    """Item n counts up from 1000 n."""
    return save(tmp_path / "ramps", {f"{n}.npy": 1000 * n + np.arange(50 + n) for n in range(6)})


@pytest.mark.parametrize("crop", [(4, 6, 8), (None, 6, None), (16, 6, 8)])
@pytest.mark.parametrize("target", [None, "blosc2"])
def test_a_case_and_its_mask_are_cropped_together(crop, target, cases, tmp_path):
    if target:
        cases = iobench.convert(cases, tmp_path / "nnunet", target).destination
    dataset = Dataset(cases, crop=crop)
    assert dataset.keys == [f"case_{n}" for n in range(4)]
    for sample in dataset.__getitems__(range(4)):
        assert torch.equal(sample["seg"], (sample["data"][:1] > 0).to(torch.int8))


def test_a_callable_picks_the_patch_and_each_field_has_its_padding(cases):
    @dataclasses.dataclass
    class Corner:
        reach: int

        def __call__(self, key, shape, rng):
            return np.s_[..., -self.reach : 3, shape[-1] - 2 : shape[-1] + 1]

    sample = Dataset(cases, crop=Corner(2), pad={"seg": -1}, keys=["case_1"])[0]
    for field, name, pad in (("data", "case_1.npy", 0), ("seg", "case_1_seg.npy", -1)):
        expected = np.pad(
            np.load(cases / name)[..., :3, -2:], [(0, 0), (0, 0), (2, 0), (0, 1)], constant_values=pad
        )
        np.testing.assert_array_equal(sample[field], expected)


def test_a_case_without_its_mask_is_an_error(cases):
    np.save(cases / "case_9.npy", np.zeros((2, 3, 3, 3)))
    with pytest.raises(iobench.Error, match="case_9"):
        Dataset(cases)


def test_tagged_ids_pair_although_they_sort_differently(tmp_path):
    ids = {"a": 1, "a-j": 2, "b": 3}
    save(tmp_path / "ids", {f"{id}-ids.npy": np.full(n, n) for id, n in ids.items()})
    save(tmp_path / "mel", {f"{id}-norm-feats.npy": np.full((9, 4), n) for id, n in ids.items()})
    dataset = Dataset({"ids": tmp_path / "ids", "mel": tmp_path / "mel"}, crop={"mel": (5, None)})
    for key, sample in zip(dataset.keys, dataset, strict=True):
        assert sample["ids"].tolist() == [ids[key]] * ids[key]
        assert torch.equal(sample["mel"], torch.full((5, 4), ids[key]))


def test_rvc_fields_at_different_rates_stay_aligned(tmp_path):
    (tmp_path / "wav").mkdir()
    for name in ("0_1", "0_10"):
        soundfile.write(tmp_path / f"wav/{name}.wav", np.arange(100, dtype=np.int16).repeat(40), 4000)
        save(
            tmp_path,
            {f"f0/{name}.wav.npy": np.arange(101), f"units/{name}.npy": np.arange(0, 98, 2)[:, None]},
        )
    crops = {"wav": "0.1s", "f0": 10, "units": (5, None)}
    for sample in Dataset({name: tmp_path / name for name in crops}, crop=crops, length=60, pad=None):
        assert torch.equal((sample["wav"][0] * 2**15).long(), sample["f0"].repeat_interleave(40))
        assert torch.equal(sample["units"][:, 0], sample["f0"][::2])


@pytest.mark.parametrize("counts", [(10, 12), (12, 10)])
def test_arrays_with_different_numbers_of_rows_do_not_pair(counts, tmp_path):
    save(tmp_path, {"x.npy": np.zeros((counts[0], 3)), "y.npy": np.zeros(counts[1])})
    with pytest.raises(iobench.Error, match="'y'"):
        Dataset({"x": tmp_path / "x.npy", "y": tmp_path / "y.npy"}, rows=True)


def test_a_list_chooses_among_other_fields_also_once_converted(ramps, tmp_path):
    (tmp_path / "list.txt").write_text("4.npy\n2.npy\n")
    listed = iobench.open(tmp_path / "list.txt", root=ramps)
    for first in (listed, iobench.convert(listed, tmp_path / "x.zarr").destination):
        assert [int(sample["b"][0]) for sample in Dataset({"a": first, "b": ramps})] == [4000, 2000]


def test_short_items_are_padded_wrapped_or_refused(ramps):
    assert Dataset(ramps, crop=53, pad=-1)[0][-5:].tolist() == [48, 49, -1, -1, -1]
    assert torch.equal(Dataset(ramps, crop=120, pad="wrap")[0], torch.arange(120) % 50)
    for pad in (None, 0.5):
        with pytest.raises(iobench.Error, match=r"0\.npy"):
            Dataset(ramps, crop=53, pad=pad)[0]


@pytest.mark.parametrize(
    "label",
    [list(range(6)), {f"{n}.npy": n for n in range(6)}, lambda key: int(key[0])],
    ids=["list", "dict", "callable"],
)
def test_labels_follow_a_subset_and_reach_the_transform(label, ramps):
    dataset = Dataset(
        ramps, label=label, keys=["4", "1.npy", -1], transform=lambda s: (s["data"][0], s["label"])
    )
    assert list(dataset) == [(4000, 4), (1000, 1), (5000, 5)]


def test_labels_by_key_survive_a_change_of_suffix(clips, tmp_path):
    label = {key: number for number, key in enumerate(iobench.open(clips).keys)}
    iobench.convert(clips, tmp_path / "flac", "flac")
    assert [sample["label"] for sample in Dataset(tmp_path / "flac", label=label)] == list(range(12))


def test_a_set_of_keys_has_the_same_order_in_every_process(ramps):
    assert Dataset(ramps, keys=set("543210")).keys == [f"{n}.npy" for n in range(6)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keys": [5, 4, 3, 2, 1, 0], "label": range(6)}, "could be in"),
        ({"keys": [True, False] * 3}, "mask"),
        ({"keys": ["9.npy"]}, "no item"),
        ({"label": [1, 2]}, "2 entries"),
        ({"label": [[1], [1, 2]] * 3}, "differ in shape"),
        ({"label": "speaker"}, "no label column"),
        ({"crop": "2s"}, "needs audio"),
        ({"crop": {"mel": 3}}, "mel"),
        ({"length": 0}, "length"),
    ],
)
def test_doubtful_arguments_are_refused_at_once(options, cause, ramps):
    with pytest.raises(iobench.Error, match=cause):
        Dataset(ramps, **options)


@pytest.mark.parametrize("target", [None, "zarr"])
def test_token_windows_cover_the_file_from_end_to_end(target, tmp_path):
    np.arange(40, dtype=np.uint16).tofile(path := tmp_path / "train.bin")
    if target:
        path = iobench.convert(path, tmp_path / "train.zarr", dtype="uint16").destination
    windows = Dataset(path, dtype="uint16", crop=9, length=600, seed=0)[:].long()
    assert torch.equal(windows, windows[:, :1] + torch.arange(9))
    assert set(windows[:, 0].tolist()) == set(range(32))


def test_a_resampled_crop_is_a_slice_of_the_resampled_clip(tmp_path, rng):
    soundfile.write(path := tmp_path / "a.wav", rng.uniform(-0.5, 0.5, (22_050, 2)), 22_050)
    whole = Dataset(path, sample_rate=16_000, mono=True)[0]
    crop = Dataset(path, crop=lambda *_: np.s_[:, 5001:9000], sample_rate=16_000, mono=True)[0]
    assert whole.shape == (1, 16_000)
    torch.testing.assert_close(crop, whole[:, 5001:9000], atol=1e-4, rtol=0)


def test_a_corrupt_item_is_named_or_replaced_with_its_label(ramps, caplog):
    def window(key, shape, rng):
        return np.s_[(start := rng.integers(40)) : start + 5]

    options = {"crop": window, "label": range(6), "seed": 1}
    sound = Dataset(ramps, **options)[:]["data"]
    np.save(ramps / "3.npy", np.arange(3))
    (ramps / "2.npy").write_bytes(b"broken")
    with pytest.raises(iobench.Error, match=r"2\.npy"):
        Dataset(ramps, **options)[2]
    dataset = Dataset(ramps, on_error="skip", pad=None, **options)
    batch = dataset[:]
    assert torch.equal(batch["data"][:, 0] // 1000, batch["label"])
    assert "2.npy" in caplog.text
    assert torch.equal(dataset[[0, 3, 5]]["data"][::2], sound[::5])


@pytest.mark.parametrize("sizes", [(100, 100), (400, 400), (9000, 9000), (401, 400)])
@pytest.mark.parametrize("crops", [(65, 64), (64, 65), (64, 32), (1, 90)])
def test_fields_of_one_length_start_together_whatever_their_crops(crops, sizes, tmp_path):
    save(tmp_path, {"x/a.npy": np.arange(sizes[0]), "y/a.npy": np.arange(sizes[1])})
    fields = {name: tmp_path / name for name in "xy"}
    batch = Dataset(fields, crop=dict(zip("xy", crops)), length=50, seed=0, pad=None)[:]
    assert torch.equal(batch["x"][:, 0], batch["y"][:, 0]) and batch["x"][:, 0].any()


@pytest.mark.parametrize("crops", [(513, 512, 32, 32), (528, 528, 33, 32)])
def test_a_longer_crop_does_not_change_a_rate_among_other_rates(crops, tmp_path):
    times = {"x": np.arange(8000), "y": np.arange(8000), "mel": np.arange(0, 8000, 16)}
    times["f0"] = times["mel"]
    save(tmp_path, {f"{name}/a.npy": values for name, values in times.items()})
    fields = {name: tmp_path / name for name in times}
    batch = Dataset(fields, crop=dict(zip(times, crops)), length=50, seed=0, pad=None)[:]
    assert len({tuple(values[:, 0].tolist()) for values in batch.values()}) == 1


def test_a_field_that_is_cropped_on_fewer_axes_shares_those(tmp_path):
    save(tmp_path, dict.fromkeys(["x/a.npy", "y/a.npy"], np.arange(900).reshape(30, 30)))
    fields = {name: tmp_path / name for name in "xy"}
    batch = Dataset(fields, crop={"x": (8, 8), "y": (8, None)}, length=20, seed=0)[:]
    assert torch.equal(batch["x"][:, :, 0] // 30, batch["y"][:, :, 0] // 30)


def test_a_large_batch_is_not_overwritten_while_any_view_of_it_lives(tmp_path):
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.full(2**23, number, np.uint8))
    dataset = iobench.Dataset(tmp_path)
    views = [dataset[[0, 0]][1, :4], dataset[[1, 1]].numpy()[1].reshape(-1, 4)[0]]
    place = dataset[[2, 2]].data_ptr()
    assert dataset[[3, 3]].data_ptr() == place
    assert [view.tolist() for view in views] == [[0] * 4, [1] * 4]
