"""A conversion to the same tree of files, with smaller pictures."""

import os
import posixpath
import shutil
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from iobench.conversion.file_output import FileOutput, FileTask
from iobench.conversion.originals import file_sizes
from iobench.conversion.outcomes import BadItemError
from iobench.conversion.output import Record, Summary, Task
from iobench.conversion.settings import Settings, Shrinking
from iobench.conversion.shrinking import LOSSY, Shrunk, Tally, files_to_write, size_ratio
from iobench.conversion.sidecars import sidecar_files
from iobench.conversion.staging import Staging
from iobench.conversion.tree_result import TreeResult
from iobench.core.errors import Error, UsageError
from iobench.core.hints import option
from iobench.core.units import format_count
from iobench.core.urls import join
from iobench.formats.base import HeaderFormat
from iobench.formats.checksums import checksum
from iobench.formats.staging_folder import StagingFolder
from iobench.reading.source import Source
from iobench.sources import manifest
from iobench.sources.catalog import Skipped
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.manifest import TREE_INDEX, Header, text_column
from iobench.sources.walking import COUNTED_LINK, is_hidden, walk
from iobench.storage.base import FileSystem, Kind, as_file
from iobench.system.workers import Workers

_TASK_FILES, _TASK_BYTES = 128, 32 * 2**20


def names_in_tree(source: Source) -> list[str] | None:
    """Return each item's path below the source, if that is a folder and each item a file in it."""
    catalog, prefix = source.catalog, join(source.path, "")
    if not isinstance(catalog, FileCatalog) or not source.fs.is_folder(source.path):
        return None
    origins = list(map(catalog.listed_origin, range(source.count)))
    are_files = all(
        isinstance(format, HeaderFormat) and path.startswith(prefix) for format, path, _ in origins
    )
    names = [origin.path.removeprefix(prefix) for origin in origins]
    return names if are_files and not any(".." in name.split("/") for name in names) else None


def remarks_on_tree(source: Source, copied: Collection[str]) -> list[str]:
    remarks, skipped = [], Skipped()
    taken = {*(names_in_tree(source) or ()), *copied}
    if copied:
        counted = format_count(len(copied), "other file")
        remarks.append(f"Copied unchanged, with any paths in them: {counted}, such as {next(iter(copied))}.")
    if left := sorted(name for name, _ in walk(source.fs, source.path, skipped) if name not in taken):
        remarks.append(f"Not converted: {format_count(len(left), 'file')}, such as {left[0]}.")
    if links := skipped.examples.get(COUNTED_LINK):
        remarks.append(f"Links to another of its folders, such as {links[0]}, become empty folders.")
    return remarks


def _bare_folders(fs: FileSystem, root: str) -> Iterator[str]:
    """Yield the folders that are empty, and the links to folders."""
    pending = [""]
    while pending:
        entries = dict(fs.entries(join(root, folder := pending.pop())))
        kinds = {f"{folder}{name}/": kind for name, kind in entries.items() if not is_hidden(name)}
        pending += [name for name, kind in kinds.items() if kind is Kind.FOLDER]
        yield from (
            name for name, kind in kinds.items() if kind is Kind.LINK and fs.is_folder(join(root, name))
        )
        if folder and not kinds:
            yield folder


def write_files(
    items: Source, names: list[str], shrinking: Shrinking, folder: StagingFolder, lease: str, skips_bad: bool
) -> Record:
    """Runs in a worker. A row is an item's error, or its size, its checksum and its source's."""
    rows: list[Any] = []
    tally, paths = Tally(), []
    for name, file in zip(names, files_to_write(items, shrinking)):
        if not isinstance(file, Shrunk):
            if not skips_bad:
                raise BadItemError(str(file))
            rows.append(str(file))
            folder.remove(folder.path(name))  # it may have been whole in an earlier attempt
            continue
        with folder.creating(path := folder.path(name)) as temporary:
            with open(temporary, "wb") as stream:
                stream.writelines(file.pieces(digest := xxhash.xxh3_64()))
            if not folder.fs.is_file(lease):
                raise Error("the conversion that this task belongs to has ended")
        rows.append([file.size_bytes, digest.intdigest(), file.source_checksum])
        tally.add(file, name)
        paths.append(path)
    folder.make_durable(paths)
    return {"rows": rows, "tally": tally.record()}


class TreeOutput(FileOutput):
    plan_key = "files"

    def __init__(
        self, source: Source, settings: Settings, staging: Staging, skip_bad: bool, *, is_trial: bool
    ):
        assert settings.shrinking
        self._source, self._staging, self._skip_bad = source, staging, skip_bad
        self._shrinking = settings.shrinking
        if (names := names_in_tree(source)) is None:
            raise UsageError(
                f"{source.path}: is not a folder with a file for each picture, so it has no tree to keep; "
                f"give such a folder, or add {option('to', 'tar')}"
            )
        self._names = names
        self._tasks = []
        first = size_bytes = 0
        for stop, (_, file_bytes) in enumerate(file_sizes(source), 1):
            size_bytes += file_bytes
            if stop - first == _TASK_FILES or size_bytes >= _TASK_BYTES or stop == source.count:
                self._tasks.append(Task(len(self._tasks), size_bytes, range(first, stop)))
                first, size_bytes = stop, 0
        self._sidecars = {} if is_trial else sidecar_files(source, settings.target)
        self.digest = [checksum(text_column(names)), *(task.part[-1] + 1 for task in self._tasks)]
        self._is_trial, self.losses = is_trial, [LOSSY]
        self.remarks = [] if is_trial else remarks_on_tree(source, self._sidecars)
        self.total_bytes = sum(task.size_bytes for task in self._tasks)
        self.needed_bytes = self.total_bytes * (1 if is_trial else size_ratio(source, self._shrinking))
        self.file_count = len(set(names)) + len(self._sidecars)

    def write(self, tasks: Iterable[FileTask], workers: Workers) -> Iterator[tuple[FileTask, Record]]:
        shared = self._shrinking, self._staging.folder, self._staging.lease, self._skip_bad
        work = (
            (task, (self._source.take(task.part), [self._names[at] for at in task.part], *shared))
            for task in tasks
        )
        return workers.run(write_files, work, self.total_bytes)

    def collect(self, records: Iterable[Record]) -> Summary:
        self._rows, bad, tallies = [], {}, []
        for task, record in zip(self._tasks, records):
            tallies.append(record["tally"])
            for position, row in zip(task.part, record["rows"]):
                if isinstance(row, str):
                    bad[position] = row
                else:
                    self._rows.append((position, task.number, *row))
        self._emptied = [posixpath.dirname(self._names[position]) for position in bad]
        tally, data_bytes = Tally.of(tallies), sum(row[2] for row in self._rows)
        return Summary(
            f"pictures {self._shrinking}", data_bytes, bad, False, tally.loss, tally.losses(), tally.remarks()
        )

    def finish(self, header: Header) -> TreeResult:
        catalog, folder = self._source.catalog, self._staging.folder
        kept, tasks, _, written, sources = zip(*self._rows)
        # Classes are numbered by their folders, so none may be missing.
        for name in [
            *self._emptied,
            *(() if self._is_trial else _bare_folders(self._source.fs, self._source.path)),
        ]:
            os.makedirs(folder.path(name), exist_ok=True)
        copies = list(map(folder.path, self._sidecars))
        for path, original in zip(copies, self._sidecars.values()):
            with folder.creating(path) as temporary, open(temporary, "wb") as copy:
                shutil.copyfileobj(as_file(self._source.fs.open(original)), copy)
        columns = {
            "keys": text_column(map(catalog.keys.at, kept)),
            "source_checksum": np.array(sources, np.uint64),
            "file_names": text_column([*(self._names[position] for position in kept), *self._sidecars]),
            "file_hash": np.array([*written, *map(folder.checksum, copies)], np.uint64),
            "file_task": np.array([*tasks, *[len(self._tasks)] * len(copies)], np.int32),
        }
        with folder.creating(index := folder.path(TREE_INDEX)) as temporary, open(temporary, "wb") as stream:
            np.savez(stream, **manifest.seal(header, columns, catalog, np.array(kept)))  # type: ignore[arg-type]
        folder.make_durable([*copies, index])
        result = TreeResult.of(folder.fs, folder.result)
        assert result is not None
        return result
