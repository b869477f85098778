"""Shards, tables and tensors. A round visits each item at most once, from a fresh reader."""

import dataclasses
import io
import itertools
import os

import numpy as np
import pytest
import soundfile
import torch
import webdataset

import iobench
from benchmarks import common
from benchmarks.duel import Contender, ours
from benchmarks.test_audio import BATCH, FRAMES, SCALE, Clips

os.environ["HF_HUB_OFFLINE"] = "1"
FEATURES, CROP = (2000, 768), 200


@pytest.fixture(autouse=True)
def only_against_peers(request):
    if request.config.getoption("against") == "0cd2e1f":
        pytest.skip("that release reads none of these")


@pytest.fixture(scope="module")
def wavs(folder):
    return Clips(common.speech(folder, 2048), 1024)


def whole_items(count, per_round):
    def draw(rng):
        requests = [(item, None) for item in rng.permutation(count)[:per_round].tolist()]
        return [requests[first : first + BATCH] for first in range(0, per_round, BATCH)]

    return draw


def decode(data):
    return soundfile.read(io.BytesIO(data), dtype="int16")[0] * SCALE


@pytest.fixture(scope="module")
def shards(folder, wavs):
    return common.made(folder / "speech-tar", lambda path: iobench.convert(wavs.path, path, "tar"))


def test_tar_against_loose_files(compete, wavs, shards):
    loose = dataclasses.replace(ours(wavs.path, "2s", "always"), name="loose")
    rows = [("iobench on the loose files", ["loose"])]
    compete("shuffled wav crops from tar", [ours(shards, "2s", "always"), loose], wavs.draw, rows)


def test_tar_against_webdataset(compete, wavs, shards):
    """webdataset cannot be asked for samples. It gives as many, in its own order and without a buffer."""

    def crop(sample):
        start = np.random.randint(len(sample["wav"]) // 2 - FRAMES - 100)
        return soundfile.read(io.BytesIO(sample["wav"]), FRAMES, start, dtype="int16")[0] * SCALE

    def start():
        paths = sorted(map(str, shards.glob("*.tar")))
        stream = iter(webdataset.WebDataset(paths, shardshuffle=len(paths)).map(crop))
        return lambda batch: list(itertools.islice(stream, len(batch)))

    assert [len(crop) for crop in start()(range(BATCH))] == [FRAMES] * BATCH
    contenders = [ours(shards, "2s", "always"), Contender("webdataset", shards, start, "always")]
    rows = [("webdataset, streaming in order", ["webdataset"])]
    compete("shuffled wav crops from tar", contenders, wavs.draw, rows, checks_output=False)


def test_hugging_face_audio(compete, folder, wavs):
    import datasets

    def write(path):
        cells = [{"bytes": (wavs.path / key).read_bytes(), "path": None} for key in wavs.keys[:1024]]
        audio = datasets.Audio(16000, decode=False)
        datasets.Dataset.from_dict({"audio": cells}).cast_column("audio", audio).save_to_disk(path)

    path = common.made(folder / "speech-arrow", write)

    def start():
        table = datasets.load_from_disk(path)
        return lambda batch: [decode(cell["bytes"]) for cell in table[[item for item, _ in batch]]["audio"]]

    contenders = [ours(path, None, "always", list), Contender("datasets", path, start, "cold")]
    rows = [("`datasets` by the batch, with soundfile", ["datasets"])]
    compete("random rows of a Hugging Face audio set", contenders, whole_items(1024, 512), rows)


@pytest.mark.parametrize("visit", ["first", "later"])
def test_torch_files(compete, folder, visit):
    def write(path):
        path.mkdir()
        for item in range(64):
            torch.save(torch.randn(FEATURES), path / f"{item:02}.pt")

    path = common.made(folder / "features-pt", write)

    def draw(rng):
        starts = rng.integers(FEATURES[0] - CROP, size=64).tolist()
        requests = [(item, slice(at, at + CROP)) for item, at in zip(rng.permutation(64).tolist(), starts)]
        return [requests[:32], requests[32:]]

    def peer(mmap):
        def read(batch):
            loaded = ((torch.load(path / f"{item:02}.pt", mmap=mmap), crop) for item, crop in batch)
            return [tensor[crop].numpy() for tensor, crop in loaded]

        return Contender(f"mmap={mmap}", path, lambda: read)

    contenders = [
        ours(path, (CROP, None), "always" if visit == "first" else "never"),
        peer(False),
        peer(True),
    ]
    rows = [("`torch.load`", ["mmap=False"]), ("the same with `mmap=True`", ["mmap=True"])]
    compete(f"a tenth of a 6 MB `.pt`, {visit} visit", contenders, draw, rows)
