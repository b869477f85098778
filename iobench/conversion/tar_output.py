"""A conversion to tar shards: a task for each shard, and then their index."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from iobench.conversion.file_output import FileOutput, FileTask
from iobench.conversion.losses import other_files
from iobench.conversion.output import Record, Summary, Task
from iobench.conversion.settings import Shrinking
from iobench.conversion.sharding import plan_shards, write_shard
from iobench.conversion.shrinking import LOSSY, Tally, size_ratio
from iobench.conversion.staging import Staging
from iobench.conversion.tar_result import TarResult
from iobench.formats.bundles.tar import add_member, end_tar
from iobench.formats.checksums import checksum
from iobench.reading.source import Source
from iobench.sources import manifest
from iobench.sources.manifest import SHARD_INDEX, SHARD_MEMBER, Header, text_column
from iobench.system.workers import Workers


class TarOutput(FileOutput):
    plan_key = "shards"

    def __init__(
        self,
        source: Source,
        shrinking: Shrinking | None,
        staging: Staging,
        skip_bad: bool,
        full_bytes: int | None,
        *,
        is_one_tar: bool,
    ) -> None:
        self._source, self._staging, self._skip_bad, self._is_one_tar = source, staging, skip_bad, is_one_tar
        self._shrinking, ratio = (
            shrinking,
            size_ratio(source, shrinking) if shrinking and full_bytes is None else 1,
        )
        shards, sizes = plan_shards(source, full_bytes, ratio)
        self._names = [f"shard-{number:06}.tar" for number in range(len(shards))]
        if is_one_tar:
            shards, sizes = [[position for shard in shards for position in shard]], [sum(sizes)]
            self._names = [""]
        self._tasks = list(map(Task, range(len(shards)), sizes, shards))
        self.digest = [checksum(np.array(shard, np.int64)) for shard in shards]
        self.losses, self.remarks = [LOSSY] if shrinking else [], list(other_files(source, 0))
        self.total_bytes, self.needed_bytes = sum(sizes), ratio * sum(sizes)
        self.file_count = len(shards)

    def write(self, tasks: Iterable[FileTask], workers: Workers) -> Iterator[tuple[FileTask, Record]]:
        shared = self._shrinking, self._staging.folder, self._staging.lease, self._skip_bad
        work = ((task, (self._source.take(task.part), self._names[task.number], *shared)) for task in tasks)
        return workers.run(write_shard, work, self.total_bytes)

    def collect(self, records: Iterable[Record]) -> Summary:
        rows: list[Any] = [None] * self._source.count
        bad, shard_checksums, data_bytes, tallies = {}, [], 0, []
        for task, record in zip(self._tasks, records):
            tallies += [record["tally"]] if self._shrinking else []
            shard_checksums.append(record["checksum"])
            data_bytes += record["size_bytes"]
            for position, row in zip(task.part, record["rows"]):
                if isinstance(row, str):
                    bad[position] = row
                else:
                    rows[position] = (position, task.number, *row)
        self._rows, self._shard_checksums = list(filter(None, rows)), shard_checksums
        tally, layout = (
            Tally.of(tallies),
            f"tar, pictures {self._shrinking}" if self._shrinking else "tar, packed",
        )
        return Summary(layout, data_bytes, bad, False, tally.loss, tally.losses(), tally.remarks())

    def finish(self, header: Header) -> TarResult:
        catalog, folder = self._source.catalog, self._staging.folder
        kept, numbers, members, places, checksums, *of_sources = zip(*self._rows)
        columns = {
            "keys": text_column(map(catalog.keys.at, kept)),
            "shard": np.array(numbers, np.int32),
            "names": text_column(members),
            "places": text_column(places),
            "checksum": np.array(checksums, np.uint64),
            "file_names": text_column(self._names),
            "file_hash": np.array(self._shard_checksums, np.uint64),
        }
        if of_sources:
            columns["source_checksum"] = np.array(of_sources[0], np.uint64)
        columns = manifest.seal(header, columns, catalog, np.array(kept))
        np.savez(archive := io.BytesIO(), **columns)  # type: ignore[arg-type]
        if self._is_one_tar:
            path = folder.result
            with open(path, "r+b") as stream:
                stream.truncate(stream.seek(header.data_bytes))  # an interrupted run may have added an index
                add_member(stream, SHARD_MEMBER, archive.tell(), [archive.getvalue()])
                end_tar(stream)
        else:
            path = folder.path(SHARD_INDEX)
            with folder.creating(path) as temporary, open(temporary, "wb") as file:
                file.write(archive.getbuffer())
        folder.make_durable([path])
        result = TarResult.of(folder.fs, folder.result)
        assert result is not None
        return result
