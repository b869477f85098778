"""A result is read with what its index knows: checksums, packing and sample rates."""

import os
import shutil
import tarfile
import warnings

import h5py
import numpy as np
import pytest

import iobench
from iobench.survey.checking import broken_items


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("target", ["zarr", "hdf5", "npy"])
@pytest.mark.parametrize("pieces", [1, 5])
def test_a_whole_read_a_check_and_a_conversion_notice_a_flipped_byte(
    target, pack, pieces, tmp_path, rng, monkeypatch
):
    monkeypatch.setattr("iobench.conversion.plan._BLOCK_BYTES_RANGE", (50_000 // pieces,) * 2)
    (source := tmp_path / "source").mkdir()
    np.save(source / "a.npy", [1.5])
    np.save(source / "b.npy", values := rng.integers(0, 255, 50_000, np.uint8))
    iobench.convert(source, result := tmp_path / "result", target, pack=pack, codec="none", crop=100)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(iobench.open(result).read(1), values)
    for path in filter(os.path.isfile, [result, *result.rglob("*")]):
        path.write_bytes(path.read_bytes().replace(values[40_010:40_018].tobytes(), bytes(8)))
    with pytest.raises(iobench.DamagedError, match=r"result/b.*checksum"):
        iobench.open(result).read(1)
    (broken,) = broken_items(iobench.open(result)._source, jobs=1)
    assert "checksum" in broken
    with pytest.raises(iobench.Error, match="checksum"):
        iobench.convert(result, tmp_path / "again", jobs=1)


@pytest.mark.parametrize("target", ["npy", "blosc2", "zarr", "flac"])
def test_a_part_of_converted_audio_reads_as_in_the_whole(target, clips, tmp_path):
    iobench.convert(clips, result := tmp_path / "result", target, pack=False)
    for part, original in ((next(result.glob("id0/00*")), "id0/00.wav"), (result / "id1", "id1")):
        before, after = iobench.open(clips / original), iobench.open(part)
        assert (len(after), after.info(0)) == (len(before), before.info(0))
        np.testing.assert_array_equal(after.read(-1), before.read(-1), strict=True)
    with pytest.raises(iobench.Error, match="no stored checksums"):
        iobench.verify(result / "id1")


def test_the_list_of_converted_audio_reads_as_audio(clips, tmp_path):
    (clips / "list.csv").write_text("path,n\nid1/05.wav,5\nid0/00.wav,4\n")
    iobench.convert(clips / "list.csv", tmp_path / "result", "npy")
    before, after = iobench.open(clips / "list.csv"), iobench.open(tmp_path / "result/list.csv")
    assert (after.keys, after.labels["n"].tolist()) == (["id1/05.npy", "id0/00.npy"], [5, 4])
    np.testing.assert_array_equal(after.read(0), before.read(0), strict=True)


@pytest.mark.parametrize("name", ["id0/00.wav", "id0"])
def test_a_zipped_result_is_read_through_its_index(name, clips, tmp_path):
    iobench.convert(clips / name, result := tmp_path / "a.zarr")
    after = iobench.open(shutil.make_archive(str(result), "zip", result))
    np.testing.assert_array_equal(after.read(0), iobench.open(clips / name).read(0), strict=True)


def test_a_pack_is_never_served_as_one_item(clips, tmp_path):
    iobench.convert(clips, result := tmp_path / "result", "npy", pack=True)
    with pytest.raises(iobench.Error, match="open the whole"):
        iobench.open(result / "pack-int16.npy")
    (result / "iobench-index").unlink()
    with pytest.raises(iobench.DamagedError, match="iobench-index"):
        iobench.open(result)


def test_damage_is_found_through_a_part_and_through_the_folder_above(clips, tmp_path):
    iobench.convert(clips, tmp_path / "all/result", "wav")
    data = bytearray((file := tmp_path / "all/result/id0/00.wav").read_bytes())
    data[500] ^= 1
    file.write_bytes(data)
    for path in ("all", "all/result", "all/result/id0", "all/result/id0/00.wav"):
        with pytest.raises(iobench.DamagedError, match="checksum"):
            iobench.open(tmp_path / path).read(0)


@pytest.mark.parametrize("target", ["npy", "flac", "tar", "zarr"])
@pytest.mark.parametrize("added", ["new.wav", "more.tar", "picture.png"])
def test_data_that_is_added_to_a_folder_has_to_be_left_out(target, added, clips, tmp_path):
    iobench.convert(clips, result := tmp_path / "result", target)
    (result / "README.md").write_text("What this is.")
    assert len(iobench.open(result)) == 12
    (result / added).parent.mkdir(parents=True, exist_ok=True)
    (result / added).write_bytes(b"data")
    with pytest.raises(iobench.Error, match=f"{added}: was added after"):
        iobench.open(result)
    assert len(iobench.open(result, exclude=added)) == 12


def test_a_shard_that_was_appended_to_is_refused(clips, tmp_path):
    iobench.convert(clips, result := tmp_path / "result", "tar")
    with tarfile.open(result / "shard-000000.tar", "a") as archive:
        archive.add(clips / "id0/00.wav", "new.wav")
    with pytest.raises(iobench.DamagedError, match="has grown"):
        iobench.open(result)


@pytest.mark.parametrize("target", ["zarr", "hdf5", "npy"])
def test_a_result_that_is_replaced_is_never_read_by_the_old_index(target, clips, tmp_path):
    iobench.convert(clips, data := tmp_path / "data", target, pack=True)
    iobench.convert(clips, tmp_path / "new", target, pack=True, pattern="id[12]")
    used, unused = iobench.open(data), iobench.open(data)
    first = used.read(0)
    data.rename(tmp_path / "old")
    (shutil.copytree if target != "hdf5" else shutil.copy)(tmp_path / "old", data)
    np.testing.assert_array_equal(used.read(0), first)  # a copy is the same result
    data.rename(tmp_path / "copy")
    (tmp_path / "new").rename(data)
    for reader in (used, unused):
        with pytest.raises(iobench.Error, match="open it again"):
            reader.read(0, np.s_[:, :100])


@pytest.mark.parametrize("target", ["zarr", "npy"])
@pytest.mark.parametrize("unpacked_by", ["conversion", "reader"])
def test_packing_survives_a_conversion_and_is_applied_once(target, unpacked_by, tmp_path):
    with h5py.File(source := tmp_path / "a.nc", "w") as file:
        file["t"] = np.int16([-4, 6, -99])
        file["t"].attrs.update(scale_factor=0.5, add_offset=10.0, _FillValue=np.int16(-99))
    unpack = unpacked_by == "conversion" or None
    iobench.convert(source, tmp_path / "result", target, unpack=unpack)
    np.testing.assert_array_equal(iobench.open(tmp_path / "result").read(0), [8, 13, np.nan])
    assert (iobench.open(tmp_path / "result", unpack=False).info(0).dtype == np.int16) == (not unpack)
    assert iobench.verify(source, tmp_path / "result").items == 1


@pytest.mark.parametrize("target", ["zarr", "hdf5", "npy"])
def test_a_damaged_index_gives_the_right_items_or_an_error(target, clips, tmp_path, rng, capped):
    (clips / "list.csv").write_text("path,n\nid0/00.wav,4\nid1/05.wav,5\nid2/09.wav,6\n")
    iobench.convert(clips / "list.csv", result := tmp_path / "result", target, pack=True)

    def contents(path):
        with iobench.open(path) as reader:
            return (
                list(reader.keys),
                reader.labels["n"].tolist(),
                [reader.read(n).tobytes() for n in range(3)],
            )

    def fuzz():
        expected, refusals = contents(clips / "list.csv"), 0
        files = [
            path
            for path in (result, *sorted(result.rglob("*")))
            if path.is_file() and "pack" not in path.parts[-3]
        ]
        for _ in range(4 * int(os.environ.get("IOBENCH_EXAMPLES", 40))):
            path = files[rng.integers(len(files))]
            damaged = bytearray(intact := path.read_bytes())
            place = rng.integers(len(intact))
            damaged[place : place + rng.integers(1, 4)] = rng.bytes(
                rng.integers(0, 4) if target != "hdf5" else 1
            )
            path.write_bytes(damaged)
            try:
                with warnings.catch_warnings(action="error", category=iobench.DataWarning):
                    assert contents(result) == expected, (path, place)
            except iobench.Error:
                refusals += 1
            path.write_bytes(intact)
        assert refusals

    capped(fuzz)


@pytest.mark.parametrize(
    ("target", "pack", "is_packed"),
    [
        ("zarr", None, True),
        ("zarr", False, False),
        ("npy", True, True),
        ("wav", None, False),
        ("tar", None, True),
    ],
)
def test_a_conversion_says_whether_it_is_packed(target, pack, is_packed, clips, tmp_path):
    for dry_run in (True, False, False):  # the last finds it converted already
        done = iobench.convert(clips, tmp_path / "out", target, pack=pack, dry_run=dry_run, jobs=1)
        assert done.is_packed is is_packed
