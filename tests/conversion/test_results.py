"""A result is read with what its index knows: checksums, packing and sample rates."""

import contextlib
import os
import shutil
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
    with pytest.warns(UserWarning, match="result/b.*checksum"):
        iobench.open(result).read(1)
    (broken,) = broken_items(iobench.open(result)._source, jobs=1)
    assert "checksum" in broken
    with pytest.raises(iobench.Error, match="checksum"):
        iobench.convert(result, tmp_path / "again", jobs=1)


@pytest.mark.parametrize(("target", "part"), [("npy", "id0/00.npy"), ("npy", "id1"), ("zarr", "pack-int16")])
def test_a_part_of_converted_audio_says_that_it_is_not_scaled(target, part, clips, tmp_path):
    iobench.convert(clips, tmp_path / "result", target)
    with pytest.warns(UserWarning, match="stored samples"):
        assert iobench.open(tmp_path / "result" / part).info(0).dtype == np.int16
    iobench.convert(clips, tmp_path / "flac", "flac")
    with warnings.catch_warnings(action="error"):
        assert iobench.open(tmp_path / "flac/id1").info(0).sample_rate == 8000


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
    unpack = unpacked_by == "conversion"
    with contextlib.nullcontext() if unpack else pytest.warns(UserWarning, match="is packed"):
        iobench.convert(source, tmp_path / "result", target, unpack=unpack)
    np.testing.assert_array_equal(iobench.open(tmp_path / "result", unpack=True).read(0), [8, 13, np.nan])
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
