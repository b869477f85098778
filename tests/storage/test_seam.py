"""Everything above `storage/` works on a file system that is not the disk, and fetches before it waits."""

import h5py
import numpy as np
import pytest
import soundfile
import zarr

import iobench
from iobench.formats import Format
from iobench.formats.base import open_in
from iobench.reading.source import Source
from iobench.sources.options import SourceOptions
from iobench.storage.base import as_file, walk_files
from iobench.storage.local import LOCAL
from iobench.storage.memory import MemoryBlob, MemoryFileSystem

VALUES = np.random.default_rng(0).integers(-9000, 9000, (6, 40, 5000), np.int16)


class RecordingFileSystem(MemoryFileSystem):
    """Logs each request that does not wait as "ask", and each read as "wait"."""

    def __init__(self, folder):
        paths = walk_files(LOCAL, str(folder))
        super().__init__(
            {path.replace(str(folder), "/far"): as_file(LOCAL.open(path)).read() for path in paths}
        )
        self.log = []

    def open(self, path, *, fetch_header=False):
        blob = RecordingBlob(self, super().open(path).path)
        if fetch_header:
            self.log.append(("ask", path, range(4096)))
        return blob

    def reader(self, path="/far", **options):
        return iobench.Reader(Source.open(path, SourceOptions.parse(options), self))


class RecordingBlob(MemoryBlob):
    def fetch(self, starts, sizes):
        for start, size in zip(starts, np.broadcast_to(sizes, len(starts))):
            self.fs.log.append(("ask", self.path, range(start, start + size)))
        return super().fetch(starts, sizes)

    def head(self, size, offset=0):
        self.fs.log.append(("wait", self.path, range(offset, offset + size)))
        return super().head(size, offset)

    def mapping(self, *, small_reads=False):
        """What was not asked for is zero, so a copy from it gives a wrong sample."""
        self.fs.log.append(("wait", self.path, range(0)))
        data = bytearray(self.size_bytes)
        for _, _, part in filter(lambda event: event[:2] == ("ask", self.path), self.fs.log):
            data[part.start : part.stop] = self._data[part.start : part.stop]
        return data


def assert_asks_first(log, *, covers=True):
    actions = [action for action, _, _ in log]
    assert {*actions} == {"ask", "wait"}
    assert actions == sorted(actions)
    asked = [(path, part) for action, path, part in log if action == "ask"]
    for _, path, part in log[len(asked) :] if covers else ():
        assert not part or any(p == path and part.start in a and part[-1] in a for p, a in asked)


def write_hdf5(path, values, **layout):
    with h5py.File(f"{path}.h5", "w") as file:
        file.create_dataset("x", data=values, **layout)


WRITERS = {
    "wav": lambda path, values: soundfile.write(f"{path}.wav", values.T, 8000),
    "flac": lambda path, values: soundfile.write(f"{path}.flac", values[:8].T, 8000),
    "npy": np.save,
    "fortran": lambda path, values: np.save(path, np.asfortranarray(values)),
    "npz": np.savez,
    "hdf5": write_hdf5,
    "chunked hdf5": lambda *arguments: write_hdf5(*arguments, chunks=(4, 500), compression="gzip"),
    "zarr": lambda path, values: zarr.create_array(f"{path}.zarr", data=values, chunks=(4, 2000)),
    "shards": lambda path, v: zarr.create_array(f"{path}.zarr", data=v, chunks=(4, 500), shards=(8, 2500)),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_batch_asks_for_all_of_its_ranges_before_it_waits_for_any(kind, tmp_path):
    for number, values in enumerate(VALUES):
        WRITERS[kind](tmp_path / str(number), values)
    fs = RecordingFileSystem(tmp_path)
    reader = fs.reader()
    requests = [(item, np.s_[1:7, 700 * item : 700 * item + 300]) for item in range(6)]
    reader.read_batch(requests)  # headers and indexes
    fs.log.clear()
    for (item, region), block in zip(requests, reader.read_batch(requests)):
        np.testing.assert_array_equal(block * (2**15 if kind in ("wav", "flac") else 1), VALUES[item][region])
    assert len({path for _, path, _ in fs.log}) >= 6
    assert_asks_first(fs.log, covers=kind != "flac")  # its decoder reads the header again


@pytest.mark.parametrize("kind", ["wav", "npy"])
def test_the_headers_of_a_batch_are_asked_for_together(kind, tmp_path):
    for number, values in enumerate(VALUES):
        WRITERS[kind](tmp_path / str(number), values)
    fs = RecordingFileSystem(tmp_path)
    fs.reader()._source.describe(range(6))
    assert_asks_first(fs.log)


def test_small_rows_are_one_plan_that_asks_for_those_rows_alone(tmp_path):
    np.save(tmp_path / "a.npy", rows := VALUES.reshape(-1, 100))
    fs = RecordingFileSystem(tmp_path)
    reader, chosen = fs.reader(rows=True), [7, 9000, 12, 4000, 5]
    reader.read(0)
    fs.log.clear()
    np.testing.assert_array_equal(reader.read_batch([(row, None) for row in chosen]), rows[chosen])
    assert [(action, len(part)) for action, _, part in fs.log] == [("ask", 200)] * 5 + [("wait", 0)]


@pytest.mark.parametrize("target", ["zarr", "hdf5", "npy", "flac"])
def test_lists_conversions_and_datasets_work_on_another_store(target, clips, tmp_path):
    (tmp_path / "list.csv").write_text("path,label\nclips/id1/05.wav,3\nclips/id0/01.wav,4\n")
    expected = iobench.open(tmp_path / "list.csv").read(1)
    iobench.convert(
        RecordingFileSystem(tmp_path).reader("/far/list.csv"), tmp_path / "result", target, jobs=1
    )
    sample = iobench.Dataset(RecordingFileSystem(tmp_path).reader("/far/result"), label="label")[1]
    assert sample["label"] == 4
    np.testing.assert_array_equal(sample["data"], expected)


def test_a_plugin_that_knows_only_paths_says_so_elsewhere():
    class Grid(Format):
        name = "grid"

        def open(self, path):
            raise AssertionError

    with pytest.raises(iobench.UnavailableError, match="grid reads only local files"):
        open_in(Grid(), MemoryFileSystem({"/a.grid": b""}), "/a.grid")
