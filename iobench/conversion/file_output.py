"""What tar shards and a tree of pictures share: tasks of whole files, known by their checksums."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from iobench.conversion.originals import file_checksums
from iobench.conversion.output import Output, Record, Task
from iobench.core.errors import DamagedError
from iobench.reading.source import Source
from iobench.system.workers import Workers

FileTask = Task[Sequence[int]]
"""Its part is the positions of its items."""


class FileOutput(Output[Sequence[int]]):
    """A task's record has a row for each item: its error, or a list that ends with its source's checksum."""

    _source: Source
    _skip_bad: bool
    _tasks: list[FileTask]

    def tasks(self) -> Iterator[FileTask]:
        return iter(self._tasks)

    def reread(self, tasks: Iterable[FileTask], workers: Workers) -> Iterator[tuple[FileTask, list[Any]]]:
        work = ((task, (self._source.take(task.part), self._skip_bad)) for task in tasks)
        for task, checksums in workers.run(file_checksums, work):
            yield task, [None if isinstance(found, str) else found for found in checksums]

    def checksums_in(self, record: Record) -> list[Any]:
        return [None if isinstance(row, str) else row[-1] for row in record["rows"]]

    def could_be_mapped(self) -> bool:
        """Judged by the first item, as a conversion of files surveys none."""
        with contextlib.suppress(DamagedError):
            array = self._source.array(0)
            return array.seekable and not (array.info.sample_rate or array.codec)
        return True
