"""What Hugging Face's `datasets` and webdataset write opens here, and webdataset reads our shards."""

import io
import os

import numpy as np
import pytest
import soundfile
from PIL import Image

import iobench

os.environ["HF_HUB_OFFLINE"] = "1"
datasets, webdataset = pytest.importorskip("datasets"), pytest.importorskip("webdataset")
RNG = np.random.default_rng(0)
PICTURES = RNG.integers(0, 256, (30, 8, 9, 3), np.uint8)


def saved(dataset, how, folder):
    if how == "arrow":
        dataset.save_to_disk(folder, num_shards=2)
        datasets.load_from_disk(folder).shuffle(0)  # leaves a cache file there
    else:
        dataset.to_parquet(folder / "train.parquet", batch_size=7)
    return folder


@pytest.mark.parametrize("how", ["arrow", "parquet"])
def test_a_hugging_face_dataset_gives_its_rows(how, tmp_path):
    sounds, cells = [RNG.integers(-9000, 9000, 500 + row, np.int16) for row in range(30)], []
    for sound in sounds:
        soundfile.write(stream := io.BytesIO(), sound, 16000, format="WAV")
        cells.append({"bytes": stream.getvalue(), "path": None})
    columns = dict(
        audio=cells, image=list(map(Image.fromarray, PICTURES)), label=[row % 3 for row in range(30)]
    )
    dataset = datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio(16000, decode=False))
    folder = saved(dataset.cast_column("label", datasets.ClassLabel(names=list("abc"))), how, tmp_path / "a")
    ours = iobench.Dataset(
        {name: iobench.open(folder, column=name) for name in ("audio", "image")}, label="label"
    )
    assert len(ours) == 30
    for row, sample in enumerate(ours):
        np.testing.assert_array_equal(sample["audio"][0] * 2**15, sounds[row])
        np.testing.assert_array_equal(sample["image"].permute(1, 2, 0), PICTURES[row])
        assert sample["label"] == row % 3
    features = datasets.Features(x=datasets.Array3D((8, 9, 3), "uint8"))
    reader = iobench.open(saved(datasets.Dataset.from_dict({"x": PICTURES}, features), how, tmp_path / "b"))
    np.testing.assert_array_equal([reader.read(row) for row in range(30)], PICTURES, strict=True)


def test_webdatasets_shards_open_and_it_reads_ours(tmp_path):
    (tmp_path / "theirs").mkdir()
    with webdataset.ShardWriter(f"{tmp_path}/theirs/%03d.tar", maxcount=12) as writer:
        for row, picture in enumerate(PICTURES):
            writer.write({"__key__": f"s{row}", "png": picture, "depth.npy": picture[0], "cls": row})
    for row, sample in enumerate(iobench.Dataset(tmp_path / "theirs", label="cls")):
        np.testing.assert_array_equal(sample["png"].permute(1, 2, 0), PICTURES[row])
        assert sample["label"] == row and sample["depth.npy"].shape == (9, 3)
    iobench.convert(tmp_path / "theirs", tmp_path / "ours", "tar")
    shards = sorted(map(str, (tmp_path / "ours").glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8"))
    assert [sample["json"]["cls"] for sample in samples] == list(range(30))
    np.testing.assert_array_equal([sample["png"] for sample in samples], PICTURES)
    np.testing.assert_array_equal([sample["depth.npy"] for sample in samples], PICTURES[:, 0])
