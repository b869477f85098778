"""The plugin of docs/contributing.md, installed as a package, and the conformance suite."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import av
import h5py
import numpy as np
import pytest
import soundfile
import zarr

from iobench.formats import registry
from iobench.formats.npy.reader import RawFormat
from iobench.storage.local import LOCAL
from iobench.testing import check_format

REPOSITORY = Path(__file__).parents[1]
VALUES = np.random.default_rng(0).integers(-9000, 9000, (20, 300)).astype("<f4")


def documented(language):
    return re.search(
        f"```{language}\n(.*?)```", (REPOSITORY / "docs/contributing.md").read_text(), re.DOTALL
    )[1]


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    """Runs Python code, with the given arguments, where the plugin is installed. Returns what it prints."""
    package, target = tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("installed")
    (package / "iobench_grid.py").write_text(documented("python"))
    (package / "pyproject.toml").write_text(documented("toml"))
    flags = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, "--target", target, package], check=True)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (target, REPOSITORY)))}

    def run(code, *arguments):
        command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    return run


@pytest.fixture
def grids(tmp_path):
    folder = tmp_path / "grids"
    folder.mkdir()
    for number in range(3):
        header = np.array(VALUES.shape, "<u4").tobytes()
        (folder / f"{number}.grid").write_bytes(header + (VALUES + number).tobytes())
    return folder


def test_an_installed_plugin_opens_a_folder(with_plugin, grids):
    code = """
        import pickle, sys, iobench
        reader = pickle.loads(pickle.dumps(iobench.open(sys.argv[1])))
        print(*reader.keys, reader.read("2.grid", (3, 4)), iobench.array(sys.argv[1] + "/1.grid")[5, 6])
    """
    assert with_plugin(code, grids) == f"0.grid 1.grid 2.grid {VALUES[3, 4] + 2} {VALUES[5, 6] + 1}\n"


def grid_format(right="", wrong=""):
    code = documented("python")
    assert right in code
    module = type(sys)("iobench_grid")
    exec(code.replace(right, wrong), vars(module))
    return module


@pytest.mark.parametrize(
    ("right", "wrong", "promise"),
    [
        ('(".grid",)', '(".GRID",)', "recognises"),
        ('np.dtype("float32")', 'np.dtype(">f4")', "describes"),
        ("8 + 4 * rows.start * width", "8", "region equals"),
        ("out[...] =", "np.ascontiguousarray(out)[...] =", "strided"),
        ("return GridArray(path)", "self.file = memoryview(b''); return GridArray(path)", "pickled"),
        ('raise EOFError("is truncated")', "values = np.pad(values, (0, count - len(values)))", "truncated"),
        ("self.path = path", "self.path = path; __import__('os').utime(path, (1, 1))", "only reads"),
    ],
)
def test_the_suite_names_the_promise_that_a_wrong_format_breaks(grids, monkeypatch, right, wrong, promise):
    monkeypatch.setitem(sys.modules, "iobench_grid", grid_format())
    check_format(sys.modules["iobench_grid"].GridFormat(), grids / "0.grid", VALUES)
    monkeypatch.setitem(sys.modules, "iobench_grid", grid_format(right, wrong))
    with pytest.raises(AssertionError, match=f"grid breaks the promise that [^:]*{promise}"):
        check_format(sys.modules["iobench_grid"].GridFormat(), grids / "0.grid", VALUES)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["a"], file["scalar"] = VALUES, 3.5
        file.create_dataset("b/c", data=VALUES, chunks=(7, 64), compression="gzip")
    return {"a": VALUES, "b/c": VALUES, "scalar": 3.5}


def write_nifti(path):
    nibabel = pytest.importorskip("nibabel")
    nibabel.save(nibabel.Nifti1Image(VALUES, np.eye(4)), path)


ARRAY_WRITERS = {
    "a.npy": lambda path: np.save(path, np.asfortranarray(VALUES)),
    "a.npz": lambda path: np.savez_compressed(path, a=VALUES) or {"a": VALUES},
    "a.h5": write_hdf5,
    "a.zarr": lambda path: zarr.create_array(path, data=VALUES, chunks=(5, 100), shards=(10, 300)),
    "a.b2nd": lambda path: pytest.importorskip("blosc2").asarray(VALUES, urlpath=str(path)),
    "a.nii": write_nifti,
    "a.nii.gz": write_nifti,
}


def write_zipped_zarr(path):
    with zarr.storage.ZipStore(path, mode="w") as store:
        zarr.create_array(store, name="a", data=VALUES, chunks=(5, 100), shards=(10, 300))
    return {"a": VALUES}


def write_linked_hdf5(path):
    write_hdf5(path.with_name("source.h5"))
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[...] = h5py.VirtualSource("source.h5", "a", VALUES.shape)
    with h5py.File(path, "w") as file:
        file["link"] = h5py.ExternalLink("source.h5", "b/c")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("lzf", data=VALUES, compression="lzf")
    return dict.fromkeys(["link", "lzf", "virtual"], VALUES)


ARRAY_WRITERS |= {
    "stored.npz": lambda path: np.savez(path, a=VALUES) or {"a": VALUES},
    "a.zarr.zip": write_zipped_zarr,
    "fortran.zarr": lambda path: zarr.create_array(
        path, data=VALUES, chunks=(5, 99), order="F", zarr_format=2
    ),
    "a.hdr": write_nifti,
    "linked.h5": write_linked_hdf5,
}


@pytest.mark.parametrize("name", ARRAY_WRITERS)
def test_the_built_in_array_formats_conform(tmp_path, name):
    written = ARRAY_WRITERS[name](tmp_path / name)
    expected = written if isinstance(written, dict) else VALUES
    check_format(registry.by_suffix(name), tmp_path / name, expected, truncation=name != "a.hdr")


def test_headerless_memmaps_conform(tmp_path):
    VALUES.tofile(tmp_path / "a.bin")
    check_format(RawFormat(VALUES.dtype, VALUES.shape), tmp_path / "a.bin", VALUES)


@pytest.mark.parametrize("suffix", ["wav", "flac", "aiff", "nist", "au", "caf", "ogg", "mp3"])
def test_the_built_in_audio_formats_conform(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, np.tile(VALUES.reshape(-1, 2), (9, 1)) / 2**15, 16000)
    expected = soundfile.read(path, dtype="float32")[0].T
    options = {"tolerance": 1e-4 * (suffix in ("ogg", "mp3")), "truncation": suffix not in ("wav", "ogg")}
    check_format(registry.by_suffix(path.name), path, expected, sample_rate=16000, **options)


@pytest.mark.parametrize(("suffix", "codec"), [("m4a", "aac"), ("webm", "libopus"), ("opus", "libopus")])
def test_the_formats_that_pyav_writes_conform(tmp_path, suffix, codec):
    path = tmp_path / f"a.{suffix}"
    frame = av.AudioFrame.from_ndarray(np.tile(VALUES.reshape(1, -1), 16) / 2**15, "fltp", "mono")
    frame.sample_rate = 48000
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 48000, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode()])
    format = registry.by_suffix(path.name)
    expected = format.libraries()[0].open(str(path), "").samples
    check_format(format, path, expected, sample_rate=48000, tolerance=1e-4, truncation=suffix != "opus")


def test_the_suite_finds_a_format_that_goes_around_the_store(tmp_path):
    class ByPath(type(registry.by_name("npy"))):
        def describe(self, blob):
            return super().describe(LOCAL.open(blob.path))

        def __reduce__(self):
            return registry.by_name, ("npy",)

    np.save(tmp_path / "a.npy", VALUES)
    with pytest.raises(AssertionError, match="through its file system alone"):
        check_format(ByPath(), tmp_path / "a.npy", VALUES)


@pytest.mark.slow
def test_an_installed_plugin_works_in_dataset_run_and_convert(with_plugin, grids):
    code = """
        import sys, iobench
        source, result = sys.argv[1], sys.argv[1] + ".zarr"
        iobench.convert(source, result)
        measured = {trial.contender for trial in iobench.run(source, (4, 9), budget=5).trials}
        print(iobench.Dataset(source)[2][3, 4].item(), iobench.array(result, "1.grid")[5, 6])
        print({"plain-read", "iobench"} <= measured)
    """
    assert with_plugin(code, grids) == f"{VALUES[3, 4] + 2} {VALUES[5, 6] + 1}\nTrue\n"
