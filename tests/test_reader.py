"""The reader in workers, under limits, and on platforms without POSIX calls."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
import zarr

import iobench

VALUES = np.random.default_rng(0).integers(-9000, 9000, (12, 40), dtype=np.int16)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A folder in which every item holds `VALUES`, as audio or as an array."""
    folder = tmp_path_factory.mktemp("mixed")
    for number in range(40):
        np.save(folder / f"{number}.npy", np.asfortranarray(VALUES))
        np.savez_compressed(folder / f"{number}.npz", a=VALUES)
        soundfile.write(folder / f"{number}.wav", VALUES.T, 8000)
        with h5py.File(folder / f"{number}.h5", "w") as file:
            for compression in (None, "gzip", "lzf"):
                file.create_dataset(str(compression), data=VALUES, compression=compression)
    soundfile.write(folder / "a.aiff", VALUES.T, 8000)
    zarr.create_array(folder / "chunks.zarr", data=VALUES, chunks=(1, 5))
    zarr.create_array(folder / "shards.zarr", data=VALUES, chunks=(1, 5), shards=(1, 10))
    with zarr.storage.ZipStore(folder / "a.zarr.zip", mode="w") as store:
        zarr.create_array(store, data=VALUES)
    return folder


def everything(reader):
    blocks = reader.read_batch([(item, np.s_[1:, 3:]) for item in range(len(reader))])
    return [block * 2**15 if block.dtype.kind == "f" else block for block in blocks]


def assert_all_right(blocks):
    np.testing.assert_array_equal(blocks, [VALUES[1:, 3:]] * 244)


def test_threads_share_a_reader(mixed):
    with iobench.open(mixed) as reader, ThreadPoolExecutor(4) as pool:
        for blocks in pool.map(everything, [reader] * 4):
            assert_all_right(blocks)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_workers_use_a_reader_that_the_parent_has_read_from(mixed):
    reader, context = iobench.open(mixed), multiprocessing.get_context("fork")
    everything(reader)
    workers = [
        context.Process(target=lambda: assert_all_right(everything(reader)), daemon=True) for _ in "ab"
    ]
    for worker in workers:
        worker.start()
    assert_all_right(everything(reader))
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0, 0]


IN_A_NEW_PROCESS = """
import pickle, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
pickled = sys.stdin.buffer.read()
readers = [pickle.loads(pickled) for _ in range(3)]
def read(reader):
    blocks = reader.read_batch([(item, np.s_[1:, 3:]) for item in range(len(reader))])
    return [block * 2**15 if block.dtype.kind == "f" else block for block in blocks]
views = [readers[0].array(item) for item in range(len(readers[0]))]
for view in views:
    view[[3, 1]]
with ThreadPoolExecutor(2) as pool:
    pickle.dump(list(pool.map(read, readers)), sys.stdout.buffer)
"""
SETTINGS = {
    "few descriptors": "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))",
    "no posix": """
import concurrent.futures.thread, mmap, os, random, sys
for name in "pread preadv posix_fadvise POSIX_FADV_WILLNEED RWF_NOWAIT fork register_at_fork".split():
    vars(os).pop(name, None)
vars(mmap).pop("MADV_RANDOM", None)
sys.modules["resource"] = None
""",
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_pickled_reader_works_in_a_new_process_with(mixed, setting):
    if setting == "few descriptors":
        pytest.importorskip("resource")
    everything(reader := iobench.open(mixed))
    command = [sys.executable, "-c", SETTINGS[setting] + IN_A_NEW_PROCESS]
    process = subprocess.run(
        command, input=pickle.dumps(reader), stdout=subprocess.PIPE, check=True, cwd=Path(__file__).parents[1]
    )
    for blocks in pickle.loads(process.stdout):
        assert_all_right(blocks)


def test_a_closed_reader_leaves_its_file_free_for_a_writer(tmp_path):
    for compression in ("gzip", "lzf", None):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("a", data=VALUES, compression=compression)
        with iobench.open(tmp_path / "a.h5") as reader:
            np.testing.assert_array_equal(reader.read("a"), VALUES)
        if compression != "lzf":  # an array that h5py reads stays open in it
            np.testing.assert_array_equal(iobench.array(tmp_path / "a.h5/a")[2], VALUES[2])
    h5py.File(tmp_path / "a.h5", "w").close()


def test_an_array_pickles_as_its_place_and_not_its_values(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100_000))
    pickled = pickle.dumps(iobench.array(tmp_path / "a.npy"))
    assert len(pickled) < 5000
    assert pickle.loads(pickled)[-2:].tolist() == [99_998, 99_999]


@pytest.mark.parametrize(
    ("item", "region", "kind"),
    [
        (12, None, IndexError),
        ("id9/00.wav", None, KeyError),
        (1.0, None, ValueError),
        (0, np.s_[:, :, :], IndexError),
        (0, np.s_[1], IndexError),
        (0, np.s_[:, 0.5:2], IndexError),
        (0, [0], IndexError),
    ],
)
def test_a_wrong_request_is_an_iobench_error_of_the_usual_kind(clips, item, region, kind):
    with pytest.raises(kind, match="clips") as raised:
        iobench.open(clips).read_batch([(item, region)] * 5)
    assert isinstance(raised.value, iobench.Error)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "uint16", "shape": (7, -1)}, "does not fit"),
        ({"dtype": "uint16", "offset": 1}, "does not fit"),
        ({"shape": 5}, "needs its dtype"),
        ({"dtype": "object"}, "not valid"),
        ({"dtpye": "uint16"}, "unknown option"),
    ],
)
def test_options_that_do_not_describe_the_file_are_refused(tmp_path, options, cause):
    VALUES.tofile(tmp_path / "a.bin")
    with pytest.raises(iobench.Error, match=cause):
        iobench.open(tmp_path / "a.bin", **options)


def test_what_listing_learnt_of_an_hdf5_file_is_not_trusted_once_it_is_rewritten(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(6)
    reader = iobench.open(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["before"], file["x"] = np.ones(999), np.arange(3.0) + 5
    assert reader.read("x").tolist() == [5, 6, 7]


def test_heavy_reads_on_threads_equal_plain_ones_and_name_the_item_that_fails(tmp_path, rng):
    volumes = rng.random((5, 40, 128, 128), np.float32)
    for number, volume in enumerate(volumes):
        np.save(tmp_path / f"{number}.npy", volume)
    iobench.convert(tmp_path, result := f"{tmp_path}.zarr", codec="lz4")
    requests = [(number, np.s_[3:, 1:]) for number in range(5)]
    for path in (tmp_path, result):
        np.testing.assert_array_equal(iobench.open(path).read_batch(requests), volumes[:, 3:, 1:])
    os.truncate(f"{result}/3/c/0/0/0", 1000)
    with pytest.raises(iobench.Error, match=r"zarr/3: is corrupt or truncated"):
        iobench.open(result).read_batch(requests)
