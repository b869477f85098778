"""The catalog of items that are files, or arrays inside files."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from iobench.formats.base import Container, Format, HeaderFormat, StoredArray
from iobench.formats.views import Stretch
from iobench.items import Array
from iobench.ranges.files import File
from iobench.sources.catalog import Catalog, Labels, Origin, Skipped
from iobench.sources.converted import ConvertedCatalog, open_store
from iobench.sources.keys import Strings

_HEADER_BYTES = 4096
# A file this small is fetched whole with its header, which saves a second trip to the disk.
_SMALL_FILE_BYTES = 32 * 1024
_MAX_OPEN_STORES = 1024
# Manifests round durations, so a segment may end a little after its file.
_SEGMENT_SLACK_S = 0.05


class SidecarFormat(Format):
    """A file or folder with a conversion's index in or beside it, which names its real format."""

    name = "converted"
    holds_many = True

    def open(self, path: str) -> StoredArray:
        raise FileNotFoundError("its iobench index is missing")


@dataclass
class FileCatalog(Catalog):
    root: str
    keys: Strings
    files: Strings
    """Absolute, or relative to the root."""
    formats: list[Format]
    format_numbers: Array
    names: Strings | None = None
    hints: Strings | None = None
    segments: Array | None = None
    """The offset and duration in seconds of items that are a stretch of their file; NaN for the rest."""
    labels: Labels = field(default_factory=Labels)

    def __post_init__(self) -> None:
        self._prefix = os.path.join(self.root, "")
        self._stores: dict[str, Container | ConvertedCatalog] = {}
        self._has_header = [isinstance(format, HeaderFormat) for format in self.formats]

    def _path(self, position: int) -> str:
        file = self.files.at(position)
        return file if file[0] == "/" or file[1:3] == ":/" else self._prefix + file

    def _name(self, position: int) -> str:
        return self.names.at(position) if self.names is not None else ""

    def _store(self, position: int) -> StoredArray | Container | ConvertedCatalog:
        format, path = self.formats[self.format_numbers.item(position)], self._path(position)
        store = self._stores.get(path)
        if store is not None:
            return store
        opened = open_store(format, path) if format.holds_many else format.open(path)
        if not isinstance(opened, StoredArray):
            if len(self._stores) >= _MAX_OPEN_STORES:
                self._stores.clear()
            self._stores[path] = opened
        return opened

    def _inside(self, converted: ConvertedCatalog, position: int) -> int:
        name = self._name(position)
        inner = converted.keys.find(name) if name else 0 if len(converted.keys) == 1 else None
        if inner is None:
            raise ValueError("does not hold the one item that it is listed for")
        return inner

    def open(self, position: int) -> StoredArray:
        store = self._store(position)
        if isinstance(store, ConvertedCatalog):
            store = store.open(self._inside(store, position))
        elif isinstance(store, Container):
            name, hint = (
                self._name(position) or _only_name(store),
                "" if self.hints is None else self.hints.at(position),
            )
            store = store.open_hinted(name, hint) if hint else store.open(name)
        if self.segments is None or np.isnan(self.segments[position, 0]):
            return store
        return _segment(store, *self.segments[position].tolist())

    def start_opening(self, position: int, announce: bool) -> Callable[[], StoredArray]:
        number = self.format_numbers.item(position)
        if not self._has_header[number] or self.segments is not None:
            return super().start_opening(position, announce)
        file = File(self._path(position))
        if announce and file.value:
            file.value.announce(0, file.size_bytes if file.size_bytes <= _SMALL_FILE_BYTES else _HEADER_BYTES)
        return functools.partial(self.formats[number].describe, file)

    def _listed_origin(self, position: int) -> Origin:
        return Origin(self.formats[self.format_numbers[position]], self._path(position), self._name(position))

    def origin(self, position: int) -> Origin:
        origin = self._listed_origin(position)
        with contextlib.suppress(Exception):  # reading the item reports it
            store = self._store(position) if origin.format.holds_many else None
            if isinstance(store, ConvertedCatalog):
                return store.origin(self._inside(store, position))
            if isinstance(store, Container) and not origin.name:
                return origin._replace(name=_only_name(store))
        return origin

    def where(self, position: int) -> str:
        return str(self._listed_origin(position))

    def attrs(self, position: int) -> dict[str, Any]:
        store = self._store(position)
        if isinstance(store, ConvertedCatalog):
            return store.attrs(self._inside(store, position))
        return (store if isinstance(store, StoredArray) else self.open(position)).attrs()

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
        )

    def close(self) -> None:
        self._stores.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stores": {}}


def _only_name(container: Container) -> str:
    names = container.listing().names
    if len(names) != 1:
        raise ValueError(f"holds {len(names)} arrays, and a list's line must name exactly one")
    return names[0]


def _segment(audio: StoredArray, offset_s: float, duration_s: float) -> StoredArray:
    rate = audio.info.sample_rate
    if rate is None:
        raise ValueError("is listed with an offset in seconds, but is not audio")
    total = audio.info.shape[1]
    start = round(offset_s * rate)
    frames = round(duration_s * rate) if duration_s > 0 else total - start
    if not 0 <= start <= total or start + frames > total + _SEGMENT_SLACK_S * rate:
        raise ValueError(f"is {total / rate:.2f} s long, but is listed with {duration_s} s from {offset_s} s")
    return Stretch(audio, 1, start, min(frames, total - start))


class FileCollector:
    """Gathers files into a `FileCatalog`."""

    def __init__(self, root: str, skipped: Skipped) -> None:
        self.root, self.skipped = root, skipped
        self.keys: list[str] = []
        self._formats: list[Format] = []
        self._inner: dict[int, tuple[str, str, str]] = {}

    def add(self, file: str, format: Format) -> None:
        self.keys.append(file)
        self._formats.append(format)

    def add_members(self, file: str, format: Format, *, bare_keys: bool = False) -> None:
        """Add the arrays of a container. One that cannot be listed stays an item, and fails when read."""
        prefix = "" if bare_keys else f"{file}/"
        hints: dict[str, str] = {}
        try:
            store = open_store(format, os.path.join(self.root, file))
            if isinstance(store, ConvertedCatalog):
                names = [] if list(store.array_names) == [""] else list(store.keys)
            elif isinstance(store, Container):
                listing = store.listing()
                names, hints = listing.names, listing.hints
                for name, reason in listing.skipped.items():
                    self.skipped.add(prefix + name, reason, is_array=True)
                if not names:
                    return
            else:
                names = []
        except Exception:
            if bare_keys:
                raise
            names = []
        if not names:
            self.add(file, format)
        for name in names:
            self._inner[len(self.keys)] = (file, name, hints.get(name, ""))
            self.add(prefix + name, format)

    def catalog(self, *, sort: bool) -> FileCatalog:
        count = len(self.keys)
        formats = {id(format): format for format in self._formats}
        order: Sequence[int] = range(count)
        if sort and len(formats) == 1 and not self._inner:
            self.keys.sort()  # spares a million index objects
        elif sort:
            order = sorted(order, key=self.keys.__getitem__)
        numbers = {identity: number for number, identity in enumerate(formats)}
        files = keys = Strings.of(map(self.keys.__getitem__, order))
        names = hints = None
        if self._inner:
            places = [self._inner.get(position) or (self.keys[position], "", "") for position in order]
            files, names, hints = map(Strings.of, zip(*places))
        format_numbers = np.fromiter((numbers[id(self._formats[p])] for p in order), np.uint8, count)
        return FileCatalog(self.root, keys, files, list(formats.values()), format_numbers, names, hints)
