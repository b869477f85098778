"""Packing files into tar shards."""

import json
import shutil
import tarfile

import numpy as np
import pytest
import soundfile
import torch

import iobench
from iobench.conversion import sharding, tar_output


@pytest.fixture
def listed(tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "_MOST_MEMBERS", 4)
    (folder := tmp_path / "clips").mkdir()
    names = [f"take.{n}.flac" for n in range(8)] + ["take_0.wav", "take_0.flac"]
    for n, name in enumerate(names):
        soundfile.write(folder / name, np.arange(8000, dtype="i2") + n, 8000)
    (folder / "list.csv").write_text(
        "path,speaker\n" + "".join(f"{name},{n}\n" for n, name in enumerate(names))
    )
    return folder / "list.csv"


def assert_same(source, result):
    before, after = iobench.open(source), iobench.open(result)
    assert before.keys == after.keys and before.labels.keys() == after.labels.keys()
    for key in before.keys:
        np.testing.assert_array_equal(after.read(key), before.read(key), strict=True)


def test_the_bytes_keys_and_labels_are_kept_and_the_estimate_counts_the_files(listed, tmp_path):
    estimate = iobench.convert(listed, tmp_path / "out", "tar", dry_run=True)
    done = iobench.convert(listed, tmp_path / "out", "tar", jobs=1)
    assert (done.items, done.files, estimate.files) == (10, 4, 4)
    shutil.copytree(tmp_path / "out", tmp_path / "moved")
    assert_same(listed, tmp_path / "moved")
    with tarfile.open(tmp_path / "out/shard-000002.tar") as archive:
        assert archive.getnames() == ["take_0.json", "take_0.wav", "take_0-1.json", "take_0-1.flac"]
        assert archive.extractfile("take_0-1.flac").read() == listed.with_name("take_0.flac").read_bytes()
        assert json.load(archive.extractfile("take_0.json")) == {"speaker": 8}
    assert iobench.verify(listed, tmp_path / "moved", jobs=1).items == 10
    assert "already" in iobench.convert(listed, tmp_path / "out", "tar", jobs=1).notes[0]


def test_a_file_with_several_items_is_stored_once(listed, tmp_path):
    rows = (dict(audio_filepath=f"take.{n % 2}.flac", offset=n / 10, duration=0.1) for n in range(6))
    (segmented := listed.with_name("segmented.json")).write_text("\n".join(map(json.dumps, rows)))
    (features := tmp_path / "features").mkdir()
    for n in range(2):
        torch.save({"a": torch.full((3,), n), "b": torch.ones(2)}, features / f"{n}.pt")
    for source, suffix in ((segmented, ".flac"), (features, ".pt")):
        out = iobench.convert(source, tmp_path / suffix[1:], "tar", jobs=1).destination
        assert_same(source, out)
        with tarfile.open(f"{out}/shard-000000.tar") as archive:
            assert sum(name.endswith(suffix) for name in archive.getnames()) == 2


def test_verify_names_what_differs(listed, tmp_path):
    iobench.convert(listed, out := tmp_path / "out", "tar", jobs=1)
    soundfile.write(listed.with_name("take.1.flac"), np.zeros(8000), 8000)
    listed.write_text(listed.read_text().replace(",9", ",99"))
    data = bytearray((shard := out / "shard-000001.tar").read_bytes())
    data[data.index(b"fLaC") + 99] ^= 1
    shard.write_bytes(data)
    (out / "shard-000002.tar").unlink()
    with pytest.raises(iobench.Error) as caught:
        iobench.verify(listed, out, jobs=1)
    files = {"file shard-000001.tar", "file shard-000002.tar"}
    assert caught.value.problems.keys() == {"take.1.flac", "take.4.flac", "the label speaker", *files}


def test_it_resumes_and_leaves_out_bad_files_on_request(listed, tmp_path, monkeypatch):
    written, out = [], tmp_path / "out"

    def write_shard(items, name, *arguments):
        written.append(name)
        if len(written) == 2:
            raise KeyboardInterrupt
        return sharding.write_shard(items, name, *arguments)

    monkeypatch.setattr(tar_output, "write_shard", write_shard)
    with pytest.raises(KeyboardInterrupt):
        iobench.convert(listed, out, "tar", jobs=1)
    assert not out.exists()
    iobench.convert(listed, out, "tar", jobs=1)
    assert [name[-5] for name in written] == ["0", "1", "1", "2"]
    assert_same(listed, out)
    listed.with_name("take.5.flac").write_bytes(b"")
    with pytest.raises(iobench.Error, match=r"take\.5\.flac: is empty\n.*--skip-bad"):
        iobench.convert(listed, tmp_path / "other", "tar", jobs=1)
    done = iobench.convert(listed, tmp_path / "other", "tar", jobs=1, skip_bad=True)
    assert list(done.skipped) == ["take.5.flac"]
    assert iobench.open(tmp_path / "other").labels["speaker"].tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9]


def test_what_is_not_a_file_or_would_change_is_refused(listed, tmp_path):
    with pytest.raises(ValueError, match="as they are"):
        iobench.convert(listed, tmp_path / "out", "tar", sample_rate=4000)
    iobench.convert(listed, tmp_path / "a.zarr", jobs=1)
    with pytest.raises(iobench.Error, match="convert to zarr"):
        iobench.convert(tmp_path / "a.zarr", tmp_path / "out", "tar", jobs=1)


def test_a_write_through_a_mapping_during_the_conversion_is_noticed(tmp_path):
    (tmp_path / "in").mkdir()
    mapped = np.lib.format.open_memmap(tmp_path / "in/a.npy", "w+", "u1", (100,))
    mapped[:] = 1

    def progress(stage, done, total):
        mapped[0] = 2 if stage == "verifying" else 1

    with pytest.raises(iobench.Error, match="changed during the conversion"):
        iobench.convert(tmp_path / "in", tmp_path / "out", "tar", jobs=1, progress=progress)


def test_a_name_that_ends_in_tar_gives_one_tar_that_holds_its_index(listed, tmp_path):
    out = tmp_path / "out.tar"
    assert iobench.convert(listed, out, dry_run=True).files == 1
    assert iobench.convert(listed, out, jobs=1).files == 1
    assert "already" in iobench.convert(listed, out, jobs=1).notes[0]
    assert_same(listed, moved := out.rename(tmp_path / "moved.tar"))
    assert iobench.verify(listed, moved, jobs=1).items == 10
    with tarfile.open(moved) as archive:
        assert archive.extractfile("take_3.flac").read() == listed.with_name("take.3.flac").read_bytes()
    (damaged := tmp_path / "damaged.tar").write_bytes(moved.read_bytes().replace(b"WAVE", b"EVAW"))
    with pytest.raises(iobench.Error, match=r"take_0\.wav: does not match"):
        iobench.verify(damaged, jobs=1)
    with tarfile.open(moved, "a") as archive:
        archive.add(listed.with_name("take.3.flac"), "more.flac")
    assert len(iobench.open(moved)) == 11


@pytest.mark.parametrize("is_packed_already", [False, True])
def test_shards_keep_to_their_size_however_uneven_the_files(is_packed_already, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    for number in range(260):
        is_large = number % 5 == 1 and number > 100
        np.save(source / f"{number:03}{'é' * (number % 70)}.npy", np.zeros(20_000 if is_large else 2, "u1"))
    if is_packed_already:
        source = iobench.convert(source, tmp_path / "all.tar", jobs=1).destination
    monkeypatch.setattr(sharding, "_SHARD_BYTES_RANGE", (100_000, 100_000))
    iobench.convert(source, tmp_path / "out", "tar", jobs=1)
    sizes = [shard.stat().st_size for shard in sorted(tmp_path.glob("out/*.tar"))]
    assert max(sizes) <= 100_000 and min(sizes[:-1]) > 40_000
    assert_same(source, tmp_path / "out")


def test_converted_files_are_packed_only_if_they_need_no_index(clips, tmp_path):
    iobench.convert(clips, tmp_path / "flac", "flac")
    iobench.convert(tmp_path / "flac", tmp_path / "out", "tar", jobs=1)
    assert_same(tmp_path / "flac", tmp_path / "out")
    iobench.convert(clips, tmp_path / "npy", "npy")
    with pytest.raises(iobench.Error, match="convert to zarr"):
        iobench.convert(tmp_path / "npy/id0", tmp_path / "other", "tar", jobs=1)


@pytest.mark.parametrize("name", ["out", "out.tar"])
@pytest.mark.parametrize("size", [100, 100_000])
def test_a_member_that_has_changed_is_damaged(name, size, tmp_path, rng):
    (source := tmp_path / "source").mkdir()
    np.save(source / "a.npy", [1])
    np.save(source / "b.npy", values := rng.integers(1, 255, size, np.uint8))
    iobench.convert(source, out := tmp_path / name, "tar", jobs=1)
    shard = out if out.is_file() else out / "shard-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(values[50:58].tobytes(), bytes(8)))
    assert iobench.open(out).read(0).tolist() == [1]
    with pytest.raises(iobench.DamagedError, match=r"b\.npy: does not match the checksum"):
        iobench.open(out, pattern="b.npy").read(0)
    for target in ("tar", "zarr"):
        with pytest.raises(iobench.Error, match="does not match the checksum"):
            iobench.convert(out, tmp_path / "again", target, jobs=1)


def test_only_a_shard_that_did_not_read_back_is_written_again(listed, tmp_path, monkeypatch):
    written, out = [], tmp_path / "out"

    def write_shard(items, name, shrinking, folder, *arguments):
        written.append(name)
        record = sharding.write_shard(items, name, shrinking, folder, *arguments)
        if len(written) == 2:
            with open(folder.path(name), "ab") as shard:
                shard.write(b"damage")
        return record

    monkeypatch.setattr(tar_output, "write_shard", write_shard)
    with pytest.raises(iobench.Error, match="did not read back"):
        iobench.convert(listed, out, "tar", jobs=1)
    iobench.convert(listed, out, "tar", jobs=1)
    assert [name[-5] for name in written] == ["0", "1", "2", "1"]
    assert_same(listed, out)


def test_a_bad_file_among_fresh_arrays_is_left_out_and_is_no_change(tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    for name in "abc":
        np.save(folder / f"{name}.npy", np.arange(9))
    (folder / "b.npy").write_bytes(b"\x93NUMPY broken")
    assert list(iobench.convert(folder, tmp_path / "out", "tar", skip_bad=True, jobs=1).skipped) == ["b.npy"]
