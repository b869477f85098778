"""Parquet. A row comes only with its row group, so reads in order are cheap and random ones are not."""

import functools
import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from iobench.formats.base import Library, Listing, StoredPath
from iobench.formats.bundles.baselines import keeping_open
from iobench.formats.tables import columns
from iobench.formats.tables.baselines import as_table, cell_as_array, needed
from iobench.formats.tables.row_groups import SHORT, stream_of
from iobench.formats.tables.spans import Spans, spans_of
from iobench.formats.tables.table import TableFile, TableFormat, holds_files
from iobench.storage.base import Blob, as_file
from iobench.storage.overlap import taking_turns
from iobench.storage.parts import Extracted
from iobench.storage.pools import ROW_GROUPS, Held

_WHOLE_GROUP_BYTES, _WHOLE_GROUP_ROWS = 16 * 2**20, 2**16
_SLICE_BYTES, _LEAST_SLICE_ROWS, _MOST_SLICE_ROWS = 4 * 2**20, 16, 1024
_MOST_ROWS_PER_BYTE = 4096


def _parquet_file(stream: Any, **options: Any) -> Any:
    columns.arrow()
    return importlib.import_module("pyarrow.parquet").ParquetFile(stream, pre_buffer=False, **options)


def _flat(batch: Any) -> dict[str, Any]:
    return columns.flattened(batch.schema.names, batch.columns)


def _read_group(file: Any, group: int, names: list[str]) -> list[dict[str, Any]]:
    table = file.read_row_group(group, names, use_threads=False)
    return [_flat(batch) for batch in table.to_batches() if batch.num_rows]


def _first_rows(metadata: Any) -> Any:
    return np.cumsum([0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))])


class _ParquetFile(TableFile):
    def __init__(self, blob: Blob, column: str | None) -> None:
        super().__init__(blob)
        file = _parquet_file(as_file(blob))
        self._metadata, self._firsts = file.metadata, _first_rows(file.metadata)
        self._counts = np.diff(self._firsts).tolist()
        count = int(self._firsts[-1])
        if (
            count != file.metadata.num_rows
            or min(self._counts, default=0) < 0
            or count > _MOST_ROWS_PER_BYTE * blob.size_bytes
        ):
            raise ValueError("is corrupt: its footer states an impossible number of rows")
        self.columns = columns.choose(blob.path, file.schema_arrow, column)
        self._groups = [Held(ROW_GROUPS, partial(self._decode, n)) for n in range(len(self._counts))]
        self._slice_rows: dict[int, int] = {}
        """For each group that was read, or 0 where it is decoded whole."""
        self._paths: tuple[int, Any] = (-1, None)

    def _file_with(self, **options: Any) -> Any:
        stream = as_file(self.blob.apart())
        return _parquet_file(stream, metadata=self._metadata, page_checksum_verification=True, **options)

    def _read(self, group: int, names: list[str]) -> list[dict[str, Any]]:
        return _read_group(self._file_with(), group, names)

    def _streamed(self, name: str, rows: int, groups: list[int] | None = None) -> Iterator[Any]:
        batches = self._file_with(buffer_size=_SLICE_BYTES).iter_batches(
            rows, groups, [name], use_threads=False
        )
        return (_flat(batch)[name] for batch in batches if batch.num_rows)

    def scan(self) -> Listing:
        verdicts = {
            name: next(
                (v for v in map(holds_files, self._streamed(name, _LEAST_SLICE_ROWS)) if v is not None), None
            )
            for name in self.columns.labels
            if columns.is_bytes(self.columns.kinds[name])
        }
        names = [name for name in self.columns.labels if not verdicts.get(name)]
        read, batches = partial(self._read, names=names), []
        if names:
            groups = self.blob.fs.concurrency(self.blob.path, "labels").each(read, range(len(self._groups)))
            batches = [batch for group in groups for batch in group]
        labels = {name: [batch[name] for batch in batches] for name in names}
        return self.listed(
            ["-"] * int(self._firsts[-1]), labels, [name for name in verdicts if verdicts[name]]
        )

    def _decode(self, group: int) -> list[Spans]:
        with taking_turns((ROW_GROUPS, (id(self) // 64 + group) % ROW_GROUPS.capacity)):  # bounds the memory
            self.blob.check()
            slices = [
                spans_of(batch[self.columns.items]) for batch in self._read(group, [self.columns.items])
            ]
        if sum(len(spans.rows) for spans in slices) != self._counts[group]:
            raise ValueError(SHORT)
        return slices

    def _rows_of_a_slice(self, group: int) -> int:
        if group not in self._slice_rows:
            # Not the column's own size: pyarrow aborts the process where its metadata is corrupt.
            size_bytes, count = max(1, self._metadata.row_group(group).total_byte_size), self._counts[group]
            rows = int(np.clip(count * _SLICE_BYTES // size_bytes, _LEAST_SLICE_ROWS, _MOST_SLICE_ROWS))
            is_large = size_bytes > _WHOLE_GROUP_BYTES or count > _WHOLE_GROUP_ROWS
            self._slice_rows[group] = rows if is_large else 0
        return self._slice_rows[group]

    def _locate(self, name: str) -> tuple[int, int]:
        group = int(self._firsts.searchsorted(int(name), "right")) - 1
        return group, int(name) - int(self._firsts[group])

    def _slice_with(self, group: int, row: int) -> tuple[Spans, int]:
        if rows := self._rows_of_a_slice(group):
            stream = stream_of((self.blob.path, self.blob.version, self.columns.items, group))
            self.blob.check()
            if found := stream.find(
                row, lambda: map(spans_of, self._streamed(self.columns.items, rows, [group]))
            ):
                return found
            self._slice_rows[group] = 0  # each random read would decode half of the group
        for spans in self._groups[group].get():
            if row < len(spans.rows):
                break
            row -= len(spans.rows)
        return spans, row

    def cell(self, name: str, place: str) -> tuple[Blob | None, list[int]]:
        def unpack() -> bytes:
            spans, row = self._slice_with(*self._locate(name))
            return spans.cell(row)[0] or b""

        spans, row = self._slice_with(*self._locate(name))
        start, *shape = spans.rows[row].tolist()
        return None if start < 0 else Extracted(self.blob, f"{self.blob.path}/{name}", unpack), shape

    def _paths_in(self, group: int) -> list[str | None]:
        name = self.columns.file_paths or ""
        return [path for batch in self._read(group, [name]) for path in batch[name].to_pylist()]

    def path_at(self, name: str, place: str) -> str | None:
        (group, row), (kept, paths) = self._locate(name), self._paths
        if kept != group:
            self._paths = group, (paths := self._paths_in(group))
        return paths[row]  # type: ignore[no-any-return]

    def paths_without_bytes(self) -> list[str]:
        found = []
        for group in range(len(self._groups)):
            paths = self._paths_in(group)
            if any(self.linked(path) for path in paths if path):
                chunks = self._streamed(self.columns.items, _LEAST_SLICE_ROWS, [group])
                nulls = (is_null for chunk in chunks for is_null in chunk.is_null().to_pylist())
                found += [path for path, is_null in zip(paths, nulls) if path and is_null]
        return found

    def group_rows(self, name: str, place: str) -> int:
        return int(self._counts[self._locate(name)[0]])


@functools.cache
def _library(wanted: str | None) -> Library:
    def opened(stream: Any) -> tuple[Any, ...]:
        file = _parquet_file(stream)
        return file, _first_rows(file.metadata), columns.choose("", file.schema_arrow, wanted)

    def read(kept: tuple[Any, ...], row: str) -> Any:
        file, firsts, chosen = kept
        group = int(firsts.searchsorted(int(row), "right")) - 1
        table = as_table(chosen, _read_group(file, group, needed(chosen)))
        return cell_as_array(table, int(int(row) - firsts[group]))

    return keeping_open("pyarrow", opened, read)


class ParquetFormat(TableFormat):
    name = "parquet"
    suffixes = (".parquet",)

    def open(self, path: StoredPath) -> TableFile:
        return _ParquetFile(path.open(), self.column)

    def libraries(self) -> tuple[Library, ...]:
        return (_library(self.column),)
