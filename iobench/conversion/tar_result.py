"""A finished conversion to tar shards. It is checked byte by byte."""

import numpy as np

from iobench.conversion.originals import compare_files, file_checksums
from iobench.conversion.outcomes import Progress, VerificationError
from iobench.conversion.output import Problems, Result
from iobench.core.errors import Error, OutageError, blame
from iobench.core.stages import VERIFYING
from iobench.core.urls import join
from iobench.formats.checksums import file_checksum
from iobench.reading.source import Source
from iobench.sources.manifest import Manifest
from iobench.sources.options import SourceOptions
from iobench.sources.shards import added_to_shards, indexed, shard_index, shard_paths
from iobench.storage.base import FileSystem
from iobench.system.workers import Workers


def _check_shard(
    items: Source, name: str, checksum: int, size_bytes: int | None, members: list[int]
) -> Problems:
    """Runs in a worker. Only in a damaged shard is each member checked, to name the damaged ones."""
    try:
        if file_checksum(join(items.path, name), items.fs, size_bytes) == checksum:
            return {}
    except OutageError:
        raise
    except (EOFError, OSError, Error) as error:
        return {f"file {name}": str(blame("cannot be read", error))}
    problems = {f"file {name}": "does not match its checksum"}
    for position, expected in enumerate(members):
        try:
            is_whole = file_checksums(items.take([position])) == [expected]
        except Error:
            is_whole = False
        if not is_whole:
            problems[items.catalog.keys.at(position)] = "does not match its checksum"
    return problems


class TarResult(Result):
    is_packed = True

    def __init__(self, fs: FileSystem, path: str, index: Manifest) -> None:
        self._fs, self._path, self._index = fs, path, index
        self.header = index.header

    @classmethod
    def of(cls, fs: FileSystem, path: str) -> "TarResult | None":
        """Return `None` for anything that has no index of shards."""
        index = shard_index(fs, path)
        return None if index is None else cls(fs, path, index)

    @classmethod
    def open(cls, fs: FileSystem, path: str) -> "TarResult | None":
        """Like `of`, but refuses a folder that files were added to."""
        result = cls.of(fs, path)
        if result and (added := added_to_shards(fs, path, result._index)):
            raise VerificationError(path, added)
        return result

    def read_back(self, workers: Workers, progress: Progress) -> dict[int, Problems]:
        index, total_bytes = self._index, self.header.data_bytes
        folder, names = shard_paths(self._path, index)
        stored = Source(folder, SourceOptions(), indexed(self._fs, self._path, index))
        shards, members = index.column("shard"), index.column("checksum")
        order = np.argsort(shards, kind="stable")
        parts = np.split(order, shards[order].searchsorted(np.arange(1, len(names))))
        # A lone tar ends with the index, which its checksum does not cover.
        hashed_bytes = None if folder == self._path else total_bytes
        tasks = (
            (number, (stored.take(part), name, checksum, hashed_bytes, members[part].tolist()))
            for number, (name, checksum, part) in enumerate(
                zip(names, index.column("file_hash").tolist(), parts)
            )
        )
        problems = {}
        for done, (number, found) in enumerate(workers.run(_check_shard, tasks, total_bytes), 1):
            if found:
                problems[number] = found
            progress(VERIFYING, total_bytes * done / len(names), total_bytes)
        return problems

    def compare(self, source: Source, workers: Workers, progress: Progress) -> Problems:
        return compare_files(source, self._index, workers, progress)
