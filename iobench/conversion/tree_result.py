"""A finished tree of smaller pictures. Its index serves only to check it: any program reads the files."""

import functools
import itertools

from iobench.conversion.originals import compare_files
from iobench.conversion.outcomes import Progress
from iobench.conversion.output import Problems, Result
from iobench.conversion.sidecars import compare_copies
from iobench.core.errors import Error, OutageError, blame
from iobench.core.stages import VERIFYING
from iobench.core.urls import join
from iobench.formats.checksums import file_checksum
from iobench.reading.source import Source
from iobench.sources.additions import ADDED, added_files
from iobench.sources.converted import sidecar_column
from iobench.sources.manifest import TREE_INDEX, Manifest
from iobench.storage.base import FileSystem
from iobench.storage.eviction import start_loading
from iobench.system.workers import Workers

_LOADED_AHEAD_BYTES = 64 * 2**20


def _check_files(fs: FileSystem, folder: str, files: list[tuple[str, int]]) -> Problems:
    """Runs in a worker."""

    def fault(file: tuple[str, int]) -> str | None:
        try:
            return (
                None if file_checksum(join(folder, file[0]), fs) == file[1] else "does not match its checksum"
            )
        except OutageError:
            raise
        except (EOFError, OSError, Error) as error:
            return str(blame("cannot be read", error))

    if not fs.is_remote:
        start_loading([join(folder, name) for name, _ in files], _LOADED_AHEAD_BYTES)
    faults = fs.concurrency(folder, "checksums").each(fault, files)
    return {name: text for (name, _), text in zip(files, faults) if text}


class TreeResult(Result):
    is_packed = False

    def __init__(self, fs: FileSystem, path: str, index: Manifest) -> None:
        self._fs, self._path, self._index = fs, path, index
        self.header = index.header

    @classmethod
    def of(cls, fs: FileSystem, path: str) -> "TreeResult | None":
        if not fs.is_optional_file(index := join(path, TREE_INDEX)):
            return None
        return cls(fs, path, Manifest(functools.partial(sidecar_column, fs, index)))

    def read_back(self, workers: Workers, progress: Progress) -> dict[int, Problems]:
        index, total_bytes = self._index, self.header.data_bytes
        names = index.strings("file_names")
        rows = zip(index.column("file_task").tolist(), names, index.column("file_hash").tolist())
        groups = (
            (task, [row[1:] for row in group]) for task, group in itertools.groupby(rows, lambda r: r[0])
        )
        tasks = (((task, len(files)), (self._fs, self._path, files)) for task, files in groups)
        problems, done = {}, 0
        for (task, count), found in workers.run(_check_files, tasks, total_bytes):
            if found:
                problems[task] = found
            done += count
            progress(VERIFYING, total_bytes * done / len(names), total_bytes)
        return problems

    def check(self, workers: Workers, progress: Progress) -> Problems:
        added = added_files(self._fs, self._path, self._index.strings("file_names"))
        return super().check(workers, progress) | dict.fromkeys(added, ADDED)

    def compare(self, source: Source, workers: Workers, progress: Progress) -> Problems:
        return compare_files(source, self._index, workers, progress) | self.compare_sidecars(source)

    def compare_sidecars(self, source: Source) -> Problems:
        return compare_copies(source.whole_arrays(), self._index)
