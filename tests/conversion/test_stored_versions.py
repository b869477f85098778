"""Results of each released layout version must open, whole, in every later release.

`version_1.zip` holds the source and its conversions as they were written then, and `shards_version_1.zip` its
tar shards. `version_2.zip` has labels of many types, and `unfinished_0.1.zip` work that 0.1.0 was stopped in,
and `labels_version_1.zip` labels that it made texts or numbers of. `pictures_version_2.zip` has resized
pictures. Never regenerate them.
"""

import os
import zipfile
from pathlib import Path

import numpy as np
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


@pytest.mark.parametrize("source", RESULTS)
def test_version_1_still_verifies_against_its_source(stored, source):
    for result in RESULTS[source]:
        assert iobench.verify(stored / source, stored / result, jobs=1).items


@pytest.mark.parametrize("result", ["rows.zarr", "rows.h5", "rows-npy", "rows-tar", "rows.tar"])
def test_version_2_opens_whole(result, tmp_path):
    zipfile.ZipFile(Path(__file__).with_name("version_2.zip")).extractall(tmp_path)
    assert_whole(tmp_path / "rows.parquet", tmp_path / result)


@pytest.mark.parametrize(("target", "is_kept"), [("zarr", True), ("hdf5", True), ("tar", False)])
def test_work_that_a_release_left_unfinished_is_finished(target, is_kept, tmp_path, monkeypatch):
    zipfile.ZipFile(Path(__file__).with_name("unfinished_0.1.zip")).extractall(tmp_path)
    for file in (tmp_path / "source").iterdir():
        os.utime(file, (1e9, 1e9))
    monkeypatch.setattr("iobench.conversion.plan._TASK_BYTES", 1)
    written = []

    def progress(stage, done, total):
        if stage == "writing" and done:
            written.append(done / total)

    iobench.convert(tmp_path / "source", tmp_path / target, target, jobs=1, progress=progress)
    assert written == ([0.75, 1] if is_kept else [1])
    assert_whole(tmp_path / "source", tmp_path / target)
    assert np.array_equal(iobench.open(tmp_path / target).read(3), [3, 3])


@pytest.mark.parametrize(
    ("source", "result"), [("t.parquet", "t.h5"), ("w/l.csv", "l-tar"), ("w/n.json", "n.zarr")]
)
def test_labels_that_version_1_respelt_still_verify_unless_they_have_changed(source, result, tmp_path):
    zipfile.ZipFile(Path(__file__).with_name("labels_version_1.zip")).extractall(tmp_path)
    assert "convert again" in iobench.verify(tmp_path / source, tmp_path / result, jobs=1).notes[0]
    if source != "t.parquet":
        text = (tmp_path / source).read_text()
        (tmp_path / source).write_text(text.replace("False", "True").replace("false", "true"))
        with pytest.raises(iobench.Error, match="the label ok: differs"):
            iobench.verify(tmp_path / source, tmp_path / result, jobs=1)


@pytest.mark.parametrize("result", ["small", "small.tar"])
def test_resized_pictures_still_open_and_verify(tmp_path, result):
    zipfile.ZipFile(Path(__file__).with_name("pictures_version_2.zip")).extractall(tmp_path)
    assert iobench.verify(tmp_path / "photos", tmp_path / result).items == 2
    assert iobench.open(tmp_path / result).read("b/0.jpg").shape == (3, 8, 12)
