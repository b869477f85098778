"""A result that is called done holds the source as it is, whatever its names and times say."""

import contextlib
import errno
import fcntl
import os
import stat
import warnings

import h5py
import numpy as np
import pytest
import zarr

import iobench
from iobench.storage.pools import LIBRARY_HANDLES


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr("iobench.conversion.plan._TASK_BYTES", 1)
    monkeypatch.setattr("iobench.conversion.plan._BLOCK_BYTES_RANGE", (4000, 4000))
    monkeypatch.setattr("iobench.system.workers.usable_cpus", lambda: 1)


@pytest.fixture(params=["fresh", "settled"])
def age(request, monkeypatch):
    if request.param == "settled":
        monkeypatch.setattr("iobench.conversion.fingerprint._WRITTEN_BACK_NS", -(10**12))


def folder_of(path, value, shape=(6, 8)):
    path.mkdir(exist_ok=True)
    for name in "abcd":
        np.save(path / f"{name}.npy", np.full(shape, value))
        os.utime(path / f"{name}.npy", (1e9, 1e9))
    return path


def midway(action):
    done_once = []

    def progress(stage, done, total):
        if stage == "writing" and done >= total / 2 and not done_once:
            done_once.append(action())

    return progress


def interrupt(source, result, *arguments, **options):
    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        iobench.convert(source, result, *arguments, progress=midway(stop), **options)


def values_in(result):
    reader = iobench.open(result)
    return np.unique([reader.read(item) for item in range(len(reader))]).tolist()


@pytest.mark.parametrize("shape", [(6, 8), (8, 6)])
@pytest.mark.parametrize("target", ["zarr", "hdf5", "npy"])
def test_another_source_with_equal_names_and_times_is_not_mixed_in(target, shape, age, tmp_path, result):
    first, second = folder_of(tmp_path / "train", 1), folder_of(tmp_path / "val", 2, shape)
    interrupt(first, result, target)
    iobench.convert(second, result, target)
    assert (values_in(result), iobench.open(result).info(0).shape) == ([2], shape)
    with pytest.raises(iobench.Error, match="another source"):
        iobench.convert(first, result, target)


def test_a_source_that_has_only_moved_is_resumed(age, tmp_path, result):
    interrupt(folder_of(tmp_path / "old", 1), result, "npy")
    written = (staged := tmp_path / "result.iobench-partial/work/result.npy/a.npy").stat().st_mtime_ns
    iobench.convert(folder_of(tmp_path / "new", 1), result, "npy")
    assert (result / staged.name).stat().st_mtime_ns == written


def test_a_rewrite_that_restores_the_times_is_not_published(age, tmp_path, result):
    source = folder_of(tmp_path / "source", 1)
    with pytest.raises(iobench.Error, match="changed during"):
        iobench.convert(source, result, progress=midway(lambda: folder_of(source, 2)))
    iobench.convert(source, result)
    assert values_in(result) == [2]


def test_writes_through_a_live_memmap_are_not_published(tmp_path, result):
    memmap = np.memmap(source := tmp_path / "a.bin", "u1", "w+", shape=(200_000,))
    memmap[:] = 1
    options = dict(dtype="u1", chunks=1000)
    with pytest.raises(iobench.Error, match="changed during"):
        iobench.convert(source, result, progress=midway(lambda: memmap.fill(2)), **options)
    assert not result.exists()
    iobench.convert(source, result, **options)
    assert values_in(result) == [2]


@pytest.mark.parametrize("kind", ["link", "virtual", "analyze"])
def test_the_files_behind_an_item_count(kind, age, tmp_path, result):
    def write(value):
        if kind == "analyze":
            (tmp_path / "top.img").write_bytes(bytes([value]) * 64_000)
        else:
            with h5py.File(tmp_path / "part.h5", "w") as file:
                file["a"] = np.full((40, 40, 40), value, "u1")

    if kind == "analyze":
        nibabel = pytest.importorskip("nibabel")
        nibabel.save(
            nibabel.Nifti1Pair(np.ones((40, 40, 40), "u1"), np.eye(4)), source := tmp_path / "top.hdr"
        )
    else:
        layout = h5py.VirtualLayout((40, 40, 40), "u1")
        layout[...] = h5py.VirtualSource("part.h5", "a", (40, 40, 40))
        with h5py.File(source := tmp_path / "top.h5", "w") as file:
            if kind == "link":
                file["a"] = h5py.ExternalLink("part.h5", "a")
            else:
                file.create_virtual_dataset("a", layout)
    write(1)
    with iobench.open(source) as reader:
        interrupt(reader, result, chunks=(10, 10, 10))
    write(2)
    assert "source has changed" in iobench.convert(source, result, chunks=(10, 10, 10)).notes[0]
    assert values_in(result) == [2]


@pytest.mark.parametrize("target", ["zarr", "tar"])
def test_an_item_that_arrives_meanwhile_is_not_left_behind(target, tmp_path, result):
    source = folder_of(tmp_path / "source", 1)
    with pytest.raises(iobench.Error, match=r"1 item arrived, such as new\.npy"):
        iobench.convert(source, result, target, progress=midway(lambda: np.save(source / "new.npy", [1])))
    assert not result.exists()
    assert iobench.convert(source, result, target).items == 5


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO, errno.EACCES, errno.EMFILE])
@pytest.mark.parametrize("stage", ["reading headers", "writing"])
def test_an_item_that_is_unavailable_is_never_left_out(code, stage, tmp_path, result, monkeypatch):
    source, real_open = folder_of(tmp_path / "source", 1), os.open

    def failing_open(path, *arguments, **options):
        if str(path).endswith("source/d.npy"):
            raise OSError(code, os.strerror(code), path)
        return real_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr("iobench.core.retries._PAUSES_S", (0,))
        fail = lambda: patch.setattr(os, "open", failing_open)  # noqa: E731
        with pytest.raises(iobench.Error, match=rf"d\.npy: {os.strerror(code)}") as raised:
            iobench.convert(
                source, result, skip_bad=True, progress=midway(fail) if stage == "writing" else fail()
            )
        assert "--skip-bad" not in str(raised.value)
        with pytest.raises(iobench.Error, match=os.strerror(code)):
            iobench.Dataset(source, on_error="skip")[3]
    assert iobench.convert(source, result, skip_bad=True).items == 4


def test_a_result_that_left_items_out_is_not_done_without_skip_bad(tmp_path, result):
    (folder_of(tmp_path / "source", 1) / "e.npy").write_bytes(b"torn")
    for _ in range(2):
        assert list(iobench.convert(tmp_path / "source", result, skip_bad=True).skipped) == ["e.npy"]
    with pytest.raises(iobench.Error, match=r"left out e\.npy"):
        iobench.convert(tmp_path / "source", result)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_mount_that_can_neither_lock_nor_sync_a_folder(code, tmp_path, result, monkeypatch):
    def refuse(*arguments):
        raise OSError(code, "cannot")

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "cannot")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(os, "fsync", fsync)
    assert "cannot lock" in iobench.convert(folder_of(tmp_path / "source", 1), result).notes[0]
    assert (values_in(result), sorted(os.listdir(tmp_path))) == ([1], ["result", "source"])


@pytest.mark.parametrize("name", ["source/more/out", "other/out", "other"])
def test_a_folder_that_the_source_links_to_is_no_destination(name, tmp_path):
    (folder_of(tmp_path / "source", 1) / "more").symlink_to(folder_of(tmp_path / "other", 1))
    with pytest.raises(iobench.Error, match="overlaps"):
        iobench.convert(tmp_path / "source", tmp_path / name, "npy")


def test_a_name_that_grows_too_long_is_named(tmp_path, result):
    pytest.importorskip("blosc2")
    np.save(folder_of(tmp_path / "source", 1) / f"{'x' * 251}.npy", [1])
    with pytest.raises(iobench.Error, match=r"xxx\.npy: its name is too long"):
        iobench.convert(tmp_path / "source", result, "blosc2")


def test_a_result_with_a_label_that_the_list_has_lost_is_not_done(tmp_path, result):
    folder_of(tmp_path / "source", 1)
    (listed := tmp_path / "list.csv").write_text("path,age\nsource/a.npy,1\nsource/b.npy,2\n")
    iobench.convert(listed, result)
    listed.write_text("path\nsource/a.npy\nsource/b.npy\n")
    with pytest.raises(iobench.Error, match="the label age is not in the source"):
        iobench.convert(listed, result)


@pytest.mark.parametrize("target", ["zarr", "hdf5", "npy"])
def test_an_only_array_may_move_with_its_file_but_not_be_renamed(target, tmp_path, result):
    np.savez(source := tmp_path / "a.npz", image=[1])
    for _ in range(2):
        iobench.convert(source, result, target)
    np.savez(source, mask=[1])
    with pytest.raises(iobench.Error, match="mask was image"):
        iobench.convert(source, result, target)
    for name in ("b.npy", "c.npy"):
        np.save(tmp_path / name, [1])
        iobench.convert(tmp_path / name, tmp_path / "lone", target)


@pytest.mark.parametrize("target", ["zarr", "zarr2", "hdf5"])
def test_what_is_added_to_a_container_is_read_or_refused(target, tmp_path, result):
    attrs = {"unit": "K", "gap": np.nan, "none": None, "huge": 2**70, "_ARRAY_DIMENSIONS": ["x"]}
    for name in ("a", "deep/er/b"):
        zarr.create_array(tmp_path / "source.zarr", name=name, data=np.ones(2), attributes=attrs)
    iobench.convert(tmp_path / "source.zarr", result, target)
    with warnings.catch_warnings(action="error"):
        iobench.open(result).close()

    def editing():
        return (
            h5py.File(result, "r+") if target == "hdf5" else contextlib.nullcontext(zarr.open_group(result))
        )

    with editing() as root:
        root["deep/er/b"].attrs.update(fold=1, unit="C")
    iobench.convert(result, tmp_path / "again")
    for path in (result, tmp_path / "again"):
        found = iobench.open(path).attrs("deep/er/b")
        assert (found["fold"], found["unit"], found["huge"]) == (1, "C", 2**70)
    LIBRARY_HANDLES.empty()
    with editing() as root:
        root["deep/mine"] = np.ones(2)
        root.attrs["note"] = "mine"
    with pytest.raises(iobench.Error, match="deep/mine: was added after"):
        iobench.open(result)
    assert iobench.open(result, exclude="mine").keys == ["a", "deep/er/b"]


def test_a_scale_that_is_added_to_a_lone_zarr_array_is_applied(tmp_path, result):
    iobench.convert(folder_of(tmp_path / "source", 1) / "a.npy", result)
    zarr.open_array(result).attrs["scale_factor"] = 0.5
    assert values_in(result) == [0.5]
