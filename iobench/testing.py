"""The conformance suite for formats. It needs no test framework: a failure is an `AssertionError`."""

import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from iobench.core.items import Array, Box, Info, box_shape, whole
from iobench.formats.base import Format, claims_in
from iobench.reading.reader import Reader
from iobench.reading.source import Source
from iobench.sources.catalog import Skipped
from iobench.sources.file_catalog import FileCollector
from iobench.sources.options import PathLike, SourceOptions
from iobench.storage.base import FileSystem
from iobench.storage.local import LOCAL
from iobench.storage.memory import MemoryFileSystem

__all__ = ["check_format"]

_REGIONS = 12
_THREADS = 4


def check_format(
    format: Format,
    path: PathLike,
    expected: ArrayLike | Mapping[str, ArrayLike],
    *,
    sample_rate: int | None = None,
    tolerance: float = 0,
    truncation: bool = True,
) -> None:
    """Check that `format`, installed or not, reads the sample at `path` as `expected`.

    For a container, `expected` maps names to arrays. `tolerance` is the absolute error allowed in lossy
    audio. `truncation=False` excuses a format that cannot tell a cut file from a shorter one.
    """
    path = Path(path).absolute()
    named = expected if isinstance(expected, Mapping) else {path.name: expected}
    sample = _Sample(format, path, {key: np.asarray(a) for key, a in named.items()}, sample_rate, tolerance)
    checks: dict[str, Callable[[], None]] = {
        "it recognises the sample": sample.recognition,
        "it lists and describes the items": sample.description,
        "a region equals the slice of the whole": sample.regions,
        "it fills all of a result that is a strided view": sample.strided_results,
        "it can be pickled after a read": sample.pickling,
        "threads can share it": sample.threads,
        "its usual library reads the same": sample.library,
    }
    if format.reads_urls:
        checks["it reads through its file system alone"] = sample.in_memory
    if truncation:
        checks["a truncated file is an error"] = sample.truncation
    before = _stamps(path)
    for promise, check in checks.items():
        try:
            check()
        except Exception as error:
            raise AssertionError(f"{format.name} breaks the promise that {promise}: {error}") from error
    _expect(_stamps(path) == before, f"{format.name} breaks the promise that it only reads")


def _expect(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _files(path: Path) -> list[Path]:
    return sorted(file for file in [path, *path.rglob("*")] if file.is_file())


def _stamps(path: Path) -> list[tuple[Path, int, int]]:
    return [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in _files(path)]


def _boxes(shape: Sequence[int]) -> Iterator[Box]:
    """Yield the whole, the two corners, and random boxes."""
    yield whole(tuple(shape))
    if all(shape):
        yield tuple(slice(size - 1, size) for size in shape)
        yield tuple(slice(0, 1) for _ in shape)
        rng = np.random.default_rng(0)
        for _ in range(_REGIONS):
            ends = (sorted(rng.integers(0, size, 2).tolist()) for size in shape)
            yield tuple(slice(low, high + 1) for low, high in ends)


class _Sample:
    def __init__(
        self, format: Format, path: Path, arrays: dict[str, Array], sample_rate: int | None, tolerance: float
    ) -> None:
        self._format, self._path, self._arrays = format, path, arrays
        self._sample_rate, self._tolerance = sample_rate, tolerance
        self._requests = [(key, box) for key, array in arrays.items() for box in _boxes(array.shape)]

    def _open(self, path: Path | None = None, fs: FileSystem = LOCAL) -> Source:
        path = path or self._path
        collector = FileCollector(fs, str(path.parent), Skipped())
        if self._format.holds_many:
            collector.add_members(path.name, self._format, bare_keys=True)
        else:
            collector.add(path.name, self._format)
        return Source(str(path), SourceOptions(), collector.catalog(sort=True))

    def _compare(self, actual: ArrayLike, key: str, box: Box) -> None:
        expected, where = self._arrays[key][box], f"{key}, region {box}"
        _expect(np.shape(actual) == expected.shape, f"{where} has the shape {np.shape(actual)}")
        if self._tolerance:
            np.testing.assert_allclose(np.asarray(actual), expected, 0, self._tolerance, err_msg=where)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=where)

    def _compare_batch(self, reader: Reader) -> None:
        for (key, box), block in zip(self._requests, reader.read_batch(self._requests)):
            self._compare(block, key, box)

    def recognition(self) -> None:
        format, path = self._format, self._path
        for suffix in format.suffixes:
            _expect(suffix == suffix.lower() and suffix[:1] == ".", f"{suffix!r} is not a lower-case suffix")
        if path.is_dir():
            _expect(format.claims_folder(os.listdir(path)), "claims_folder refuses it")
        else:
            _expect(path.name.lower().endswith(format.suffixes), f"its suffixes are {format.suffixes}")
            _expect(claims_in(format, LOCAL, str(path)), "claims refuses it")
        _expect(not format.claims_folder(["README.md", "a.wav"]), "claims_folder takes an ordinary folder")

    def description(self) -> None:
        reader = Reader(self._open())
        _expect(list(reader.keys) == sorted(self._arrays), f"its keys are {reader.keys}")
        for key, array in self._arrays.items():
            info, expected = (
                reader.info(key),
                Info(array.shape, np.dtype(array.dtype.name), self._sample_rate),
            )
            _expect(info == expected and isinstance(info.dtype, np.dtype), f"{key} is {info}, not {expected}")
            _expect(isinstance(reader.attrs(key), dict), "attrs gives no dict")

    def regions(self) -> None:
        reader = Reader(self._open())
        for key, box in reversed(self._requests):
            self._compare(reader.read(key, box), key, box)
        self._compare_batch(reader)

    def strided_results(self) -> None:
        """A padded crop is read into the middle of a larger array."""
        source = self._open()
        for (key, box), filler in zip(
            self._requests * 2, [0] * len(self._requests) + [1] * len(self._requests)
        ):
            position = source.position(key)
            array = source.array(position)
            padded = np.full([size + 2 for size in box_shape(box)], filler, array.info.dtype)
            middle: Any = (*(slice(1, -1) for _ in box), ...)
            out = padded[middle]
            source.fill([position], [array], [box], [out])
            self._compare(out, key, box)

    def pickling(self) -> None:
        self._compare_batch(reader := Reader(self._open()))
        self._compare_batch(pickle.loads(pickle.dumps(reader)))

    def threads(self) -> None:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._compare_batch, [Reader(self._open())] * _THREADS))

    def library(self) -> None:
        source = self._open()
        for library in self._format.libraries()[:1]:
            for key, box in self._requests:
                origin = source.catalog.origin(source.position(key))
                self._compare(library.open(origin.path, origin.name)[box], key, box)

    def in_memory(self) -> None:
        """Its files and those that it links to move to a folder that the machine does not have."""
        path = Path("/in-memory", self._path.name)
        files = [*_files(self._path), *map(Path, self._format.linked_files(LOCAL, str(self._path)))]
        moved = {path.parent / os.path.relpath(file, self._path.parent): file for file in files}
        fs = MemoryFileSystem({str(new): old.read_bytes() for new, old in moved.items()})
        _expect(self._path.is_dir() or claims_in(self._format, fs, str(path)), "claims refuses it")
        self._compare_batch(reader := Reader(self._open(path, fs)))
        self._compare_batch(pickle.loads(pickle.dumps(reader)))

    def truncation(self) -> None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            copy = Path(scratch, self._path.name)
            (shutil.copytree if self._path.is_dir() else shutil.copyfile)(self._path, copy)
            largest = max(_files(copy), key=os.path.getsize)
            os.truncate(largest, largest.stat().st_size // 2)
            try:
                with Reader(self._open(copy)) as reader:
                    blocks = reader.read_batch([(key, None) for key in self._arrays])
            except Exception:
                return
            for (key, array), block in zip(self._arrays.items(), blocks):
                self._compare(block, key, whole(array.shape))
