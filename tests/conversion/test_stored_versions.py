"""Results of each released layout version must open, whole, in every later release.

`version_1.zip` holds the source and its conversions as they were written then, and `shards_version_1.zip` its
tar shards. Never regenerate them.
"""

import zipfile
from pathlib import Path

import pytest

import iobench
from iobench.sources import manifest

RESULTS = {
    "clips.csv": [
        "clips.zarr",
        "clips-v2.zarr",
        "clips.h5",
        "clips-npy",
        "clips-blosc2",
        "clips-wav",
        "clips-flac",
    ],
    "arrays": ["arrays.zarr", "arrays-packed.zarr", "arrays.h5", "arrays-npy", "arrays-blosc2"],
    "arrays/volume.npy": ["volume.zarr", "volume.npy"],
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version_1")
    zipfile.ZipFile(Path(__file__).with_name("version_1.zip")).extractall(folder)
    return folder


def assert_whole(source, result):
    before, after = iobench.open(source), iobench.open(result)
    assert len(before) == len(after)
    for position, key in enumerate(before.keys):
        assert (after.info(key), after.attrs(key)) == (before.info(position), before.attrs(position))
        assert after.read(position).tobytes() == before.read(position).tobytes()
    assert {n: list(v) for n, v in after.labels.items()} == {n: list(v) for n, v in before.labels.items()}
    assert iobench.verify(result).items == len(before)


@pytest.mark.parametrize(("source", "result"), [(s, r) for s, results in RESULTS.items() for r in results])
def test_version_1_opens_whole(stored, source, result):
    assert_whole(stored / source, stored / result)


@pytest.mark.parametrize("target", ["zarr", "hdf5", "wav"])
def test_a_later_version_is_refused(target, clips, tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(manifest, "VERSION", manifest.VERSION + 1)
        iobench.convert(clips, tmp_path / "result", target)
    with pytest.raises(iobench.Error, match="upgrade iobench"):
        iobench.open(tmp_path / "result")


def test_tar_shards_of_version_1_open_whole(stored, tmp_path):
    zipfile.ZipFile(Path(__file__).with_name("shards_version_1.zip")).extractall(tmp_path)
    assert_whole(stored / "clips.csv", tmp_path / "clips-tar")
