"""Cached bytes take a shorter way than a plan, with the same result."""

import os

import numpy as np
import pytest
import soundfile

import iobench
from iobench.storage import local


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize("cached_reads", [0, 2, 99])
def test_a_batch_is_the_same_wherever_the_cache_ends(subtype, cached_reads, tmp_path, monkeypatch, rng):
    for number in range(5):
        soundfile.write(tmp_path / f"{number}.wav", rng.uniform(-1, 1, (900, 3)), 8000, subtype)
    left = [cached_reads]

    def partly(descriptor, buffer, offset):
        left[0] -= 1
        return os.preadv(descriptor, [buffer], offset) if left[0] >= 0 else buffer.nbytes - 1

    monkeypatch.setattr(local, "pread_cached", partly)
    found = iobench.open(tmp_path).read_batch([(number, np.s_[1:, 7:800]) for number in range(5)])
    for number, crop in enumerate(found):
        expected = soundfile.read(tmp_path / f"{number}.wav", dtype="float32")[0].T[1:, 7:800]
        np.testing.assert_array_equal(crop, expected)


@pytest.mark.parametrize("is_cached", [False, True])
def test_uncompressed_chunks_read_alike_through_a_mapping(is_cached, tmp_path, monkeypatch, rng):
    np.save(tmp_path / "a.npy", values := rng.integers(0, 999, (20, 30, 40)).astype(">i4"))
    iobench.convert(tmp_path / "a.npy", tmp_path / "a.zarr", chunks=(4, 8, 8), codec="none")
    monkeypatch.setattr(local, "pread_cached", lambda *_: int(is_cached))
    region = np.s_[3:19, 5:30, 1:38]
    np.testing.assert_array_equal(iobench.open(tmp_path / "a.zarr").read(0, region), values[region])


@pytest.mark.parametrize("starts", [[0, 1, 2, -3], [0, 1, 2, 9], [0, 1, 2, 2**70]])
def test_windows_that_leave_the_array_follow_numpy(starts, tmp_path):
    np.save(tmp_path / "a.npy", values := np.arange(10))
    found = iobench.open(tmp_path / "a.npy").read_batch([(0, slice(at, at + 2)) for at in starts])
    assert [window.tolist() for window in found] == [values[at : at + 2].tolist() for at in starts]
