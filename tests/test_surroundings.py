"""Reads while storage fails in passing, folders are swapped, and other threads fork."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest
import soundfile
import zarr

import iobench
from iobench.formats.contiguous import ContiguousArray


def write(path, value):
    values = np.full((40, 50), value, np.int16)
    if path.suffix in (".wav", ".flac", ".ogg", ".mp3"):
        soundfile.write(path, values.ravel() * 256, 8000)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("a", data=values, compression="lzf" if "lzf" in path.name else None)
    elif path.suffix == ".zarr":
        filters = [zarr.codecs.TransposeCodec(order=(1, 0))] if "library" in path.name else None
        zarr.create_array(path, data=values, chunks=(10, 50), shards=(20, 50), filters=filters)
    elif path.suffix == ".b2nd":
        pytest.importorskip("blosc2").asarray(values, urlpath=str(path))
    elif path.suffix == ".gz":
        nibabel = pytest.importorskip("nibabel")
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), path)
    else:
        (np.save if path.suffix == ".npy" else np.savez_compressed)(path, values)


NAMES = [".npy", ".npz", ".wav", ".flac", ".h5", "lzf.h5", ".zarr", "library.zarr", ".b2nd", ".nii.gz"]


@pytest.mark.parametrize("name", NAMES)
def test_after_a_swap_of_folders_every_item_is_new(name, tmp_path):
    for value, folder in enumerate(("data", "new"), 1):
        (tmp_path / folder).mkdir()
        for stem in "ab":
            write(path := tmp_path / folder / f"{stem}{name}", value)
            os.utime(path, (1e9, 1e9))
    expected = iobench.open(tmp_path / "new").read(0)
    reader = iobench.open(tmp_path / "data")
    reader.read(0)
    (tmp_path / "data").rename(tmp_path / "old")
    (tmp_path / "new").rename(tmp_path / "data")
    for item in (0, 1):
        np.testing.assert_array_equal(reader.read(item), expected)


def test_a_lists_old_labels_never_meet_the_files_of_another_folder(tmp_path):
    for value, folder in enumerate(("data", "new"), 9):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "a.npy", value)
        (tmp_path / folder / "list.csv").write_text(f"path,n\na.npy,{value}\n")
    reader = iobench.open(tmp_path / "data/list.csv")
    reader.read(0)
    (tmp_path / "data").rename(tmp_path / "old")
    (tmp_path / "new").rename(tmp_path / "data")
    with pytest.raises(iobench.Error, match="open it again"):
        reader.read(0)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO, errno.EMFILE])
def test_a_passing_failure_is_retried(code, tmp_path, monkeypatch):
    write(path := tmp_path / "a.npy", 7)
    view, reader, dataset = iobench.array(path), iobench.open(path), iobench.Dataset(path, on_error="skip")
    failures, preadv = [], os.preadv

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return preadv(*arguments)

    monkeypatch.setattr("iobench.system.descriptors._preadv", flaky)
    for read in (lambda: view[...], lambda: reader.read(0), lambda: dataset[0]):
        failures.append(OSError(code, os.strerror(code)))
        assert (int(read().sum()), failures) == (7 * 2000, [])


@pytest.mark.parametrize("name", ["a.npy", "a.wav", "a.h5", "a.npz", "a.nii.gz", "a.b2nd", "a.xyz"])
def test_a_listed_fifo_is_refused(name, tmp_path, capped):
    os.mkfifo(tmp_path / name)
    write(tmp_path / "b.npy", 1)
    (tmp_path / "list.txt").write_text(f"b.npy\nb.npy\n{name}\n")

    def read():
        with pytest.raises(iobench.Error, match=f"{name}: (is not a regular|Empty) file"):
            iobench.open(tmp_path / "list.txt").read(2)

    capped(read, seconds=20)


def fork_and_read(reader, expected):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(not np.array_equal(reader.read(0), expected))
    finally:
        os._exit(2)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("name", [*NAMES, ".ogg", ".mp3"])
def test_a_child_can_read_whatever_other_threads_were_reading(name, tmp_path):
    write(path := tmp_path / f"a{name}", 3)
    reader, stop = iobench.open(path), threading.Event()
    expected = reader.read(0)

    def work():
        while not stop.is_set():
            reader.read(0), iobench.open(path).read(0)

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        assert [fork_and_read(reader, expected) for _ in range(4)] == [0] * 4
    finally:
        stop.set()
        for thread in threads:
            thread.join()


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_fork_waits_for_a_lock_that_a_format_holds(tmp_path, monkeypatch):
    write(tmp_path / "a.npy", 3)
    reader, lock, is_held = iobench.open(tmp_path / "a.npy"), threading.Lock(), threading.Event()
    expected, announce = reader.read(0), ContiguousArray.plan

    def locking(*arguments):
        with lock:
            is_held.set()
            time.sleep(0.2)
            return announce(*arguments)

    monkeypatch.setattr(ContiguousArray, "plan", locking)
    (thread := threading.Thread(target=reader.read, args=(0,))).start()
    is_held.wait()
    assert fork_and_read(reader, expected) == 0
    thread.join()


def test_array_lists_each_container_once(tmp_path, monkeypatch):
    from iobench.formats.npy.npz import _NpzFile

    listed, listing = [], _NpzFile.listing
    monkeypatch.setattr(_NpzFile, "listing", lambda self: listed.append(self) or listing(self))
    for number in range(40):
        np.savez(tmp_path / f"{number}.npz", a=number, b=-number)
    assert [sum(iobench.array(tmp_path / f"{n}.npz" / name)[()] for n in range(40)) for name in "ab"] == [
        780,
        -780,
    ]
    assert len(listed) == 40


def test_a_script_ends_in_silence_while_files_are_still_open(tmp_path):
    for number in range(40):
        write(tmp_path / f"{number}.flac", number)
    script = (
        "import sys, iobench, torch, soundfile\n"
        "class Unused(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 1\n"
        "loader = iobench.Loader(iobench.Dataset(sys.argv[1]), batch_size=2)\n"
        "for batch in loader: break\n"
    )
    ran = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
