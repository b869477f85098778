"""Damaged, changed and hostile files give an error that names them, never wrong data."""

import json
import os
import pickle
import shutil
import sys

import h5py
import numpy as np
import pytest
import soundfile
import zarr

import iobench
from iobench.storage.pools import DESCRIPTORS, LIBRARY_HANDLES

VALUES = np.random.default_rng(0).integers(-9000, 9000, (40, 1000), dtype=np.int16)
TRANSPOSED = [zarr.codecs.TransposeCodec(order=(1, 0))]  # read by zarr-python


def hdf5(**settings):
    def write(path, values):
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=values, **settings)

    return write


def zarr_array(**settings):
    return lambda path, values: zarr.create_array(
        path, data=values, chunks=(8, 500), overwrite=True, **settings
    )


def audio(path, values):
    soundfile.write(path, values.ravel(), 16000)


def nifti(path, values):
    nibabel = pytest.importorskip("nibabel")
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), path)


WRITERS = {
    "a.npy": np.save,
    "stored.npz": np.savez,
    "deflated.npz": np.savez_compressed,
    "contiguous.h5": hdf5(),
    "gzip.h5": hdf5(chunks=(8, 500), compression="gzip"),
    "lzf.h5": hdf5(chunks=(8, 500), compression="lzf"),
    "plain.zarr": zarr_array(compressors=None),
    "zstd.zarr": zarr_array(),
    "v2.zarr": zarr_array(zarr_format=2, compressors={"id": "blosc"}),
    "sharded.zarr": zarr_array(shards=(40, 1000)),
    "a.nii": nifti,
    "a.nii.gz": nifti,
    "a.b2nd": lambda path, values: pytest.importorskip("blosc2").asarray(values, urlpath=str(path), mode="w"),
    **dict.fromkeys(["a.flac", "a.aiff", "a.nist", "a.au", "a.w64", "a.caf"], audio),
}


def cut(path, share):
    if path.is_dir():
        path = max((file for file in path.rglob("*") if file.is_file()), key=os.path.getsize)
    os.truncate(path, int(path.stat().st_size * share))


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("opened_before", [False, True])
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, name, opened_before):
    for share in (0.99, 0.5, 0.001, 0):
        path = tmp_path / f"{share}-{name}"
        WRITERS[name](path, VALUES)
        if opened_before:
            reader = iobench.open(path)
            reader.read(0)
        cut(path, share)
        with pytest.raises(iobench.Error, match=name):
            (reader if opened_before else iobench.open(path)).read(0)


@pytest.mark.parametrize("name", ["a.wav", "a.rf64", "a.ogg"])
def test_a_wav_or_ogg_that_ends_early_warns_and_gives_the_frames_that_it_holds(tmp_path, name):
    audio(tmp_path / name, VALUES)
    whole = iobench.open(tmp_path / name).read(0)
    cut(tmp_path / name, 0.7)
    with pytest.warns(iobench.TruncatedWarning, match=name):
        start = iobench.open(tmp_path / name).read(0)
    assert 0 < start.shape[1] < whole.shape[1]
    np.testing.assert_array_equal(start, whole[:, : start.shape[1]])


@pytest.mark.parametrize("name", [*WRITERS, "a.wav"])
@pytest.mark.parametrize("dropped", [None, DESCRIPTORS, LIBRARY_HANDLES], ids=["kept", "files", "libraries"])
def test_a_file_that_is_replaced_after_opening_is_read_afresh(tmp_path, name, dropped):
    path, new, write = tmp_path / name, tmp_path / f"new-{name}", WRITERS.get(name, audio)
    write(path, VALUES)
    write(new, VALUES // 64)
    expected = iobench.open(new).read(0)
    reader, view = iobench.open(path), iobench.array(path)
    reader.read(0), view[:1]
    if dropped:
        dropped.empty()
    shutil.rmtree(path, ignore_errors=True)
    os.replace(new, path)
    for values in (reader.read(0), view[...], iobench.array(path)[...]):
        np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {}, {"shards": (20, 1000)}, {"filters": TRANSPOSED}])
def test_new_zarr_chunks_are_never_read_by_an_old_layout(layout, tmp_path):
    path = tmp_path / "a.zarr"
    zarr.create_array(path, data=VALUES, chunks=(10, 1000), **layout)
    reader = iobench.open(path)
    reader.read(0, np.s_[:5])
    halves = VALUES.astype(np.float16)  # as wide, so every chunk would still decode
    zarr.create_array(path, data=halves, chunks=(10, 1000), overwrite=True, **layout)
    np.testing.assert_array_equal(reader.read(0, np.s_[30:]), halves[30:], strict=True)


def test_an_array_whose_file_changes_shape_refuses_to_go_on(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    view = iobench.array(tmp_path / "a.npy")
    np.save(tmp_path / "a.npy", VALUES[:3])
    with pytest.raises(iobench.Error, match=r"a\.npy.*changed"):
        view[:2]
    assert iobench.array(tmp_path / "a.npy").shape == (3, 1000)


def test_absurd_headers_are_refused_against_a_stated_limit(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**60,)}
        )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (2**20, 2**20), "f4", chunks=(64, 64))
    zarr.create_array(tmp_path / "chunks.zarr", shape=(4, 4), chunks=(2**20, 2**20), dtype="f4")
    zarr.create_array(
        tmp_path / "shards.zarr", shape=(4, 4), chunks=(1, 1), shards=(2**20, 2**20), dtype="f4"
    )
    for name in ("a.npy", "a.h5", "chunks.zarr", "shards.zarr"):
        with pytest.raises(iobench.Error, match=f"{name}.*limit"):
            iobench.open(tmp_path / name).read(0)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_is_ever_loaded(tmp_path):
    trap = np.array([Trap(tmp_path / "sprung")])
    np.save(tmp_path / "a.npy", trap)
    np.savez(tmp_path / "a.npz", trap=trap, fine=VALUES)
    zarr.create_array(tmp_path / "a.zarr", shape=(1,), dtype="u1", zarr_format=2, compressors=None)
    metadata = json.loads((tmp_path / "a.zarr/.zarray").read_text())
    (tmp_path / "a.zarr/.zarray").write_text(json.dumps({**metadata, "filters": [{"id": "pickle"}]}))
    (tmp_path / "a.zarr/0").write_bytes(pickle.dumps(trap))
    for name, item in (("a.npy", 0), ("a.npz", "trap"), ("a.zarr", 0)):
        with pytest.raises(iobench.Error, match="pickled data is never loaded"):
            iobench.open(tmp_path / name).read(item)
    assert iobench.open(tmp_path / "a.npz").keys == ["fine"]
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("name", "module"), [("a.b2nd", "blosc2"), ("a.nii.gz", "nibabel")])
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).write_bytes(b"voxels")
    with pytest.raises(iobench.Error, match=r"pip install 'iobench-ml\[medical\]'"):
        iobench.open(tmp_path / name).read(0)
