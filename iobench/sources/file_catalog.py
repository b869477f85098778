"""The catalog of items that are files, or arrays inside files."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from iobench.core.errors import DamagedError, blame, kind_of
from iobench.core.hints import option
from iobench.core.items import Array
from iobench.core.urls import is_url, join
from iobench.formats import base
from iobench.formats.base import (
    FIELD,
    SAMPLE,
    Container,
    Format,
    HeaderFormat,
    StoredArray,
    StoredPath,
    open_in,
)
from iobench.formats.bundles.tar import CompressedTarError
from iobench.formats.indexed import IndexedFile
from iobench.formats.npy.reader import RawFormat
from iobench.formats.tables.columns import ColumnError
from iobench.sources.additions import ADDED
from iobench.sources.catalog import Catalog, Labels, ListRows, Origin, Skipped
from iobench.sources.converted import ConvertedCatalog, open_with_manifest
from iobench.sources.keys import Strings, distinct
from iobench.sources.labels import joined_column
from iobench.sources.segments import segment_of
from iobench.storage.base import Blob, FileSystem
from iobench.storage.overlap import MANNER, taking_turns

Opened: TypeAlias = StoredArray | Container | ConvertedCatalog
Members: TypeAlias = base.Listing | ConvertedCatalog | Exception | None
_MAX_OPEN_CONTAINERS, _LISTED_AT_ONCE = 1024, 256


class SidecarFormat(Format):
    """A file or folder with a conversion's index in or beside it, which names its real format."""

    reads_urls = True
    name = "converted"
    holds_many = True

    def open(self, path: StoredPath) -> StoredArray:
        raise FileNotFoundError("its iobench index is missing")


@dataclass
class FileCatalog(Catalog):
    fs: FileSystem
    root: str
    keys: Strings
    files: Strings
    """Absolute, or relative to the root."""
    formats: list[Format]
    format_numbers: Array
    names: Strings | None = None
    hints: Strings | None = None
    segments: Array | None = None
    labels: Labels = field(default_factory=Labels)
    listing: ListRows | None = None

    def __post_init__(self) -> None:
        self._prefix = join(self.root, "")
        self._containers: dict[str, Container | ConvertedCatalog] = {}
        self._has_header = [isinstance(format, HeaderFormat) for format in self.formats]

    def _path(self, position: int) -> str:
        return _below(self._prefix, self.files.at(position))

    def _name(self, position: int) -> str:
        return self.names.at(position) if self.names is not None else ""

    def _opened(self, position: int) -> Opened:
        format, path = self.formats[self.format_numbers.item(position)], self._path(position)
        if (container := self._containers.get(path)) is not None:
            return container
        if not format.holds_many:
            return self._kept(path, open_in(format, self.fs, path))
        with taking_turns((id(self), path)):
            if (container := self._containers.get(path)) is not None:
                return container
            # A folder's listing has shown the sidecars, and looking again would cost two requests.
            is_known = self.fs.is_remote and self.listing is None and not isinstance(format, SidecarFormat)
            return self._kept(path, open_with_manifest(self.fs, format, path, lacks_sidecar=is_known))

    def _kept(self, path: str, opened: Opened) -> Opened:
        if not isinstance(opened, StoredArray):
            if len(self._containers) >= _MAX_OPEN_CONTAINERS:
                self._containers.clear()
            self._containers[path] = opened
        return opened

    def disk_order(self, position: int) -> int:
        try:
            return self.fs.status(self._path(position)).inode
        except (OSError, ValueError):  # opening it says what is wrong
            return 0

    def _inside(self, converted: ConvertedCatalog, position: int) -> int:
        name = self._name(position)
        hint = "" if self.hints is None else self.hints.at(position)
        if hint.isdecimal() and int(hint) in converted.keys.find_all(name):
            return int(hint)
        if not name and len(converted.keys) == 1:
            return 0
        inner = converted.keys.find(name) if name else None
        if inner is None:
            raise ValueError("does not hold the one item that it is listed for")
        return inner

    def open(self, position: int) -> StoredArray:
        opened = self._opened(position)
        if isinstance(opened, ConvertedCatalog):
            opened = opened.open(self._inside(opened, position))
        elif isinstance(opened, Container):
            name, hint = self._name_and_hint(position, opened)
            opened = opened.open_hinted(name, hint) if hint else opened.open(name)
        return self._segment(position, opened)

    def _name_and_hint(self, position: int, container: Container) -> tuple[str, str]:
        name, hint = self._name(position), "" if self.hints is None else self.hints.at(position)
        return name if name or hint else _only_name(container), hint

    def file_of(self, position: int) -> tuple[Blob, str] | None:
        """Return the smallest file that holds an item by itself, and the item's name in that."""
        format, path, name = self.listed_origin(position)
        opened = self._opened(position) if format.holds_many else None
        if isinstance(opened, IndexedFile):
            name, hint = self._name_and_hint(position, opened)
            return opened.file_at(name, opened.place(name, hint))
        if isinstance(format, RawFormat) or isinstance(opened, ConvertedCatalog):
            return None
        if (opened is not None and self.fs.is_folder(path)) or format.linked_files(self.fs, path):
            return None
        return self.fs.open(path), name or (_only_name(opened) if isinstance(opened, Container) else "")

    def _segment(self, position: int, array: StoredArray) -> StoredArray:
        return array if self.segments is None else segment_of(array, *self.segments[position].tolist())

    def start_opening(self, position: int, fetch_header: bool) -> Callable[[], StoredArray]:
        number = self.format_numbers.item(position)
        format: Any = self.formats[number]
        describe: Callable[[], StoredArray]
        if self._has_header[number]:
            blob = self.fs.open(self._path(position), fetch_header=fetch_header)
            if fetch_header and (size := format.trailer_bytes) and not MANNER.overlaps:
                blob.fetch([max(0, blob.size_bytes - size)], min(size, blob.size_bytes))
            describe = functools.partial(format.describe, blob)
        elif format.is_auxiliary and isinstance(opened := self._opened(position), IndexedFile):
            name, hint = self._name_and_hint(position, opened)
            describe = opened.start_opening(name, hint, fetch_header and not MANNER.overlaps)
        else:
            return super().start_opening(position, fetch_header)
        return describe if self.segments is None else lambda: self._segment(position, describe())

    def listed_origin(self, position: int) -> Origin:
        return Origin(self.formats[self.format_numbers[position]], self._path(position), self._name(position))

    def origin(self, position: int) -> Origin:
        origin = self.listed_origin(position)
        if origin.format.is_auxiliary and self.hints is not None:
            return origin
        try:
            opened = self._opened(position) if origin.format.holds_many else None
            if isinstance(opened, ConvertedCatalog):
                return opened.origin(self._inside(opened, position))
            if isinstance(opened, Container) and not origin.name:
                return origin._replace(name=_only_name(opened))
        except Exception as error:
            _raise_if_unavailable(origin.path, error)
        return origin

    def where(self, position: int) -> str:
        return str(self.listed_origin(position))

    def attrs(self, position: int) -> dict[str, Any]:
        opened = self._opened(position)
        if isinstance(opened, ConvertedCatalog):
            return opened.attrs(self._inside(opened, position))
        return (opened if isinstance(opened, StoredArray) else self.open(position)).attrs()

    def take(self, positions: Array) -> "FileCatalog":
        keys = self.keys.take(positions)
        return dataclasses.replace(
            self,
            keys=keys,
            files=keys if self.files is self.keys else self.files.take(positions),
            format_numbers=self.format_numbers[positions],
            names=None if self.names is None else self.names.take(positions),
            hints=None if self.hints is None else self.hints.take(positions),
            segments=None if self.segments is None else self.segments[positions],
            labels=self.labels.take(positions),
            listing=self.listing and self.listing.take(positions),
        )

    def close(self) -> None:
        self._containers.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_containers": {}}


def _below(prefix: str, file: str) -> str:
    is_absolute = file[0] == "/" or (":/" in file and (file[1:3] == ":/" or is_url(file)))
    return file if is_absolute else prefix + file


def _only_name(container: Container) -> str:
    names = container.listing().names
    if len(names) != 1:
        raise ValueError(f"holds {len(names)} arrays, and a list's line must name exactly one")
    return names[0]


def _raise_if_unavailable(path: str, error: Exception) -> None:
    """Damage and a missing library last, so reading the item reports them. A storage failure may pass."""
    if kind_of(error) is not DamagedError and not isinstance(error, ImportError):
        raise blame(path, error) from error


class FileCollector:
    """Gathers files into a `FileCatalog`."""

    def __init__(self, fs: FileSystem, root: str, skipped: Skipped) -> None:
        self.fs, self.root, self.skipped = fs, root, skipped
        self.keys: list[str] = []
        self.unlisted: dict[str, Exception] = {}
        """The containers whose arrays are not known, each with the cause."""
        self._formats: list[Format] = []
        self._inner: dict[int, tuple[str, str, str]] = {}
        self._ordered: set[str] = set()
        self._column: tuple[str, str] | None = None
        self._labels: dict[str, list[tuple[int, Any]]] = {}

    def add(self, file: str, format: Format) -> None:
        self.keys.append(file)
        self._formats.append(format)

    def members(self, file: str, format: Format, *, is_whole_source: bool = False) -> Members:
        """List a container, on any thread. Damage is returned, for the item to fail when it is read."""
        path = _below(join(self.root, ""), file)
        try:
            opened = open_with_manifest(self.fs, format, path)
            if isinstance(opened, Container):
                return opened.listing()
            return opened if isinstance(opened, ConvertedCatalog) else None
        except Exception as error:
            lacks_library = format.is_auxiliary and isinstance(error, ImportError)
            if is_whole_source or lacks_library or isinstance(error, ColumnError):
                raise
            _raise_if_unavailable(path, error)
            return error

    def add_all(self, files: list[tuple[str, Format]]) -> None:
        """Add files and the items in containers, which are listed side by side."""
        loose = len(self.keys)
        for first in range(0, len(files), _LISTED_AT_ONCE):
            block = files[first : first + _LISTED_AT_ONCE]
            concurrency = self.fs.concurrency(self.root, "containers")
            listed = concurrency.each(
                lambda found: self.members(*found) if found[1].holds_many else None, block
            )
            for (file, format), members in zip(block, listed):
                self._add_listed(file, format, members, f"{file}/")
        if compressed := [
            file for file, cause in self.unlisted.items() if isinstance(cause, CompressedTarError)
        ]:
            error = CompressedTarError(*(_below(join(self.root, ""), file) for file in compressed))
            error.are_all, error.skipped = len(compressed) == loose + len(files), self.skipped
            raise error

    def add_members(self, file: str, format: Format, *, bare_keys: bool = False) -> None:
        members = self.members(file, format, is_whole_source=bare_keys)
        self._add_listed(file, format, members, "" if bare_keys else f"{file}/")

    def _add_listed(self, file: str, format: Format, members: Members, prefix: str) -> None:
        if isinstance(members, Exception):
            self.unlisted[file] = members
        if isinstance(members, base.Listing):
            names = keys = members.names
            hints = [members.hints.get(name, "") for name in names]
            for name, reason in members.skipped.items():
                self.skipped.add(prefix + name, reason, is_array=True)
            for name, reason in members.unserved.items():
                self.skipped.add_unserved(prefix + name, reason)
            if members.is_ordered:
                self._ordered.add(file)
            if members.column:
                self._check_same_column(file, members.column)
            self._add_labels(file, prefix, members.labels)
        elif isinstance(members, ConvertedCatalog) and list(members.array_names) != [""]:
            names = keys = list(members.keys)
            hints = [""] * len(names)
            if len(set(names)) < len(names):  # a name that is there twice is told apart by its place
                keys = list(distinct(Strings.of(names), [np.arange(len(names))]))
                hints = list(map(str, range(len(names))))
            for name in members.additions():
                self.skipped.add_unserved(prefix + name, ADDED)
            self._add_labels(file, prefix, members.labels)
        else:
            self.add(file, format)
            return
        for key, name, hint in zip(keys, names, hints):
            self._inner[len(self.keys)] = (file, name, hint)
            self.add(prefix + key if key else file, format)

    def _add_labels(self, file: str, prefix: str, labels: Mapping[str, Any]) -> None:
        for name, column in labels.items():
            if name == SAMPLE and FIELD in labels:
                column = tuple(prefix + stem if stem else file for stem in column)
            self._labels.setdefault(name, []).append((len(self.keys), column))

    def _check_same_column(self, file: str, column: str) -> None:
        first_file, first = self._column = self._column or (file, column)
        if first != column:
            raise ColumnError(
                f"{self.root}: the data is the column {first!r} in {first_file} and {column!r} in {file}; "
                f"choose one with {option('column')}"
            )

    def catalog(self, *, sort: bool) -> FileCatalog:
        count = len(self.keys)
        formats = {id(format): format for format in self._formats}
        order: Sequence[int] = range(count)
        if sort and len(formats) == 1 and not self._inner:
            self.keys.sort()  # spares a million index objects
        elif sort and self._ordered:
            sort_keys = [self._inner.get(place, (key,))[0] for place, key in enumerate(self.keys)]
            sort_keys = [file if file in self._ordered else key for file, key in zip(sort_keys, self.keys)]
            order = sorted(order, key=sort_keys.__getitem__)
        elif sort:
            order = sorted(order, key=self.keys.__getitem__)
        numbers = {identity: number for number, identity in enumerate(formats)}
        files = keys = Strings.of(map(self.keys.__getitem__, order))
        names = hints = None
        if self._inner:
            places = [self._inner.get(position) or (self.keys[position], "", "") for position in order]
            files, names, hints = map(Strings.of, zip(*places))
        format_numbers = np.fromiter((numbers[id(self._formats[p])] for p in order), np.uint8, count)
        labels = Labels({name: joined_column(parts, count)[order] for name, parts in self._labels.items()})
        return FileCatalog(
            self.fs,
            self.root,
            keys,
            files,
            list(formats.values()),
            format_numbers,
            names,
            hints,
            None,
            labels,
        )
