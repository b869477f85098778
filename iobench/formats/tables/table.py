"""What Parquet and Arrow share: the listing, and the way from a cell to an array."""

import os
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from iobench.core.errors import Error
from iobench.core.hints import option
from iobench.core.urls import is_url, join, parent
from iobench.formats.base import Format, Listing, StoredArray, StoredPath
from iobench.formats.contiguous import ContiguousArray
from iobench.formats.indexed import IndexedFile
from iobench.formats.tables import cells
from iobench.formats.tables.columns import Columns, several_columns, shown
from iobench.formats.tables.labels import label_values, partitions
from iobench.formats.tables.spans import layout
from iobench.formats.views import Rearranged
from iobench.storage.base import Blob, FileSystem
from iobench.storage.parts import Part

_RAGGED = "holds lists of different lengths, or nulls, in this row"
_MOST_LABEL_BYTES = 2**16


def holds_files(column: Any) -> bool | None:
    """Tell a further column of files from one of hashes. `None` says that all cells are null."""
    cell = next((cell.as_py() for cell in column if cell.is_valid), None)
    if cell is None:
        return None
    return len(cell) > _MOST_LABEL_BYTES or cells.marked_format(cell[: cells.HEAD_BYTES]) is not None


class TableFile(IndexedFile):
    columns: Columns

    @abstractmethod
    def cell(self, name: str, place: str) -> tuple[Blob | None, list[int]]:
        """Return a row's bytes, unless it is null or ragged, and their shape."""

    @abstractmethod
    def path_at(self, name: str, place: str) -> str | None:
        """Return what a row has in the column of paths."""

    @abstractmethod
    def paths_without_bytes(self) -> list[str]: ...

    def group_rows(self, name: str, place: str) -> int:
        return 0

    def listed(self, places: list[str], labels: dict[str, list[Any]], files: Collection[str]) -> Listing:
        """`labels` has the chunks of each column, and `files` those that turned out to hold files."""
        columns, names = self.columns, list(map(str, range(len(places))))
        if files and not columns.is_named:
            raise several_columns(self.blob.path, [columns.items, *files])
        listing = Listing(names, hints=dict(zip(names, places)), column=shown(columns.items))
        reason = f"another column of items; choose it with {option('column')}"
        listing.skipped = dict.fromkeys(map(shown, (*columns.other_items, *files)), reason)
        for name in columns.lists_of_files:
            (listing.skipped if columns.is_named else listing.unserved)[name] = (
                "holds a list of files in each row"
            )
        listing.labels |= partitions(self.blob.path, len(names)) if names else {}
        for name, chunks in labels.items():
            if chunks and sum(map(len, chunks)) != len(names):
                raise ValueError(f"is corrupt: its column {name!r} has another number of rows than it states")
            if chunks:
                listing.labels[name] = label_values(columns, name, chunks)
        return listing

    def linked(self, path: str) -> str | None:
        """`datasets` keeps only the path of a file that was not embedded, and opens it from where it runs."""
        if self.blob.fs.is_remote or is_url(path):
            return None
        return next(filter(self.blob.fs.is_file, (path, join(parent(self.blob.path), path))), None)

    def _file(self, name: str, place: str) -> Blob:
        if (cell := self.cell(name, place)[0]) is None:
            if not (path := self.columns.file_paths and self.path_at(name, place)):
                raise ValueError("has no value in this row")
            if (linked := self.linked(path)) is None:
                raise ValueError(f"has only a path in this row, and {path} is no local file")
            cell = self.blob.fs.open(linked)
        return cells.as_decoded(cell, self.columns.feature(self.columns.items))

    def file_at(self, name: str, place: str) -> tuple[Blob, str]:
        if not self.columns.holds_files:
            raise Error(f"{self.blob.path}: its items are lists of numbers, not files; convert to zarr")
        file, where = self._file(name, place), f"{self.blob.path}/{name}"
        feature = self.columns.feature(self.columns.items)
        if feature.get("sampling_rate") or feature.get("num_channels"):
            stored = cells.describe_stored(file, feature)
            if cells.as_its_feature_says(stored, feature, where) is not stored:
                raise Error(
                    f"{where}: its Audio feature has another rate or fewer channels than the file in it, "
                    "which tar would pack as it is; convert to flac or zarr"
                )
        suffix = cells.format_of_cell(file.head(cells.HEAD_BYTES), feature).suffixes[0]
        return Part(file, 0, file.size_bytes, where + suffix), ""

    def open_at(self, name: str, place: str) -> StoredArray:
        if self.columns.holds_files:
            feature = self.columns.feature(self.columns.items)
            stored = cells.describe_stored(self._file(name, place), feature)
            array = cells.as_its_feature_says(stored, feature, f"{self.blob.path}/{name}")
        else:
            array = self._numbers(*self.cell(name, place))
        array.group_rows = self.group_rows(name, place)
        return array

    def _numbers(self, cell: Blob | None, shape: list[int]) -> StoredArray:
        if cell is None:
            raise ValueError(_RAGGED)
        shape, axes = layout(shape, self.columns.tensor)
        array = ContiguousArray(cell, 0, shape, self.columns.dtype)
        return array if axes == sorted(axes) else Rearranged(array, axes)


@dataclass
class TableFormat(Format):
    reads_urls = True
    column: str | None = None
    holds_many = is_auxiliary = is_shard = True

    @abstractmethod
    def open(self, path: StoredPath) -> TableFile: ...

    def for_column(self, column: str | None) -> Self:
        return type(self)(column)

    def linked_files(self, fs: FileSystem, path: str) -> Collection[str]:
        if fs.is_remote or not (table := self.open(StoredPath(fs, path))).columns.file_paths:
            return ()
        return {os.path.abspath(file) for file in map(table.linked, table.paths_without_bytes()) if file}
