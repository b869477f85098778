"""Parquet. A row comes only with its row group, so reads in order are cheap and random ones are not."""

import functools
import importlib
import math
from functools import partial
from typing import Any

import numpy as np

from iobench.core.errors import Error
from iobench.formats.base import Container, Library, Listing, StoredArray
from iobench.formats.bundles.baselines import keeping_open
from iobench.formats.contiguous import ContiguousArray
from iobench.formats.indexed import IndexedFile
from iobench.formats.tables import columns
from iobench.formats.tables.baselines import cell_as_array
from iobench.storage.base import Blob, Store
from iobench.storage.overlap import taking_turns
from iobench.storage.parts import Extracted
from iobench.storage.pools import ROW_GROUPS, Held


def _parquet_file(stream: Any, metadata: Any = None) -> Any:
    columns.arrow()
    return importlib.import_module("pyarrow.parquet").ParquetFile(stream, metadata=metadata, pre_buffer=False)


def _read_group(file: Any, group: int, names: list[str]) -> list[dict[str, Any]]:
    table = file.read_row_group(group, names, use_threads=False)
    return [columns.flattened(batch.schema.names, batch.columns) for batch in table.to_batches()]


def _first_rows(metadata: Any) -> Any:
    return np.cumsum([0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))])


class _ParquetFile(IndexedFile):
    def __init__(self, blob: Blob, column: str | None) -> None:
        super().__init__(blob)
        file, self._passed_over = _parquet_file(blob.file()), Listing()
        self._metadata, self._firsts = file.metadata, _first_rows(file.metadata)
        self._column, self._labels = columns.choose(blob.path, file.schema_arrow, column, self._passed_over)
        self._is_bytes = columns.is_bytes(dict(columns.leaves(file.schema_arrow))[self._column])
        self._rate = columns.stated_rate(file.schema_arrow, self._column)
        self._groups = [Held(ROW_GROUPS, partial(self._decode, n)) for n in range(len(self._firsts) - 1)]

    def _read(self, group: int, names: list[str]) -> list[dict[str, Any]]:
        return _read_group(_parquet_file(self.blob.apart().file(), self._metadata), group, names)

    def scan(self) -> Listing:
        listing = Listing(list(map(str, range(self._firsts[-1]))), dict(self._passed_over.skipped))
        listing.hints = dict.fromkeys(listing.names, "-")
        if self._labels:
            read = partial(self._read, names=self._labels)
            groups = self.blob.store.pace(self.blob.path, "labels").each(read, range(len(self._groups)))
            columns.add_labels(listing, [batch for group in groups for batch in group], self._labels)
        return listing

    def _decode(self, group: int) -> list[tuple[Any, ...]]:
        with taking_turns((ROW_GROUPS, (id(self) // 64 + group) % ROW_GROUPS.capacity)):  # bounds the memory
            self.blob.check()
            return [columns.cell_spans(batch[self._column]) for batch in self._read(group, [self._column])]

    def _group_of(self, row: int) -> int:
        return int(self._firsts.searchsorted(row, "right")) - 1

    def _cell(self, row: int) -> tuple[bytes, Any, list[int]]:
        row -= self._firsts[group := self._group_of(row)]
        for values, dtype, spans in self._groups[group].get():
            if row < len(spans):
                start, *shape = spans[row].tolist()
                if start < 0:
                    raise ValueError(columns.NO_VALUE if self._is_bytes else columns.RAGGED)
                size = math.prod(shape) * dtype.itemsize
                return values.slice(start, size).to_pybytes() if size else b"", dtype, shape
            row -= len(spans)
        raise ValueError("is corrupt: a row group has fewer rows than it states")

    def _blob_of(self, name: str) -> Extracted:
        return Extracted(self.blob, f"{self.blob.path}/{name}", lambda: self._cell(int(name))[0])

    def file_at(self, name: str, place: str) -> tuple[Blob, str]:
        if not self._is_bytes:
            raise Error(f"{self.blob.path}: its items are lists of numbers, not files; convert to zarr")
        return columns.with_suffix(self._blob_of(name)), ""

    def open_at(self, name: str, place: str) -> StoredArray:
        if self._is_bytes:
            array = columns.describe_cell(self._blob_of(name), self._rate)
        else:
            _, dtype, shape = self._cell(int(name))
            array = ContiguousArray(self._blob_of(name), 0, shape, dtype)
        array.group_rows = int(np.diff(self._firsts)[self._group_of(int(name))])
        return array


@functools.cache
def _library(wanted: str | None) -> Library:
    def opened(stream: Any) -> tuple[Any, ...]:
        file = _parquet_file(stream)
        return file, _first_rows(file.metadata), columns.choose("", file.schema_arrow, wanted, Listing())[0]

    def read(kept: tuple[Any, ...], row: str) -> Any:
        file, firsts, column = kept
        group = int(firsts.searchsorted(int(row), "right")) - 1
        cells = columns.arrow().chunked_array([batch[column] for batch in _read_group(file, group, [column])])
        return cell_as_array(cells, int(int(row) - firsts[group]))

    return keeping_open("pyarrow", opened, read)


class ParquetFormat(columns.TableFormat):
    name = "parquet"
    suffixes = (".parquet",)

    def open_in(self, store: Store, path: str) -> Container:
        return _ParquetFile(store.open(path), self.column)

    def libraries(self) -> tuple[Library, ...]:
        return (_library(self.column),)
