"""The engine behind readers, datasets and conversions: a catalog, its described items, and batched reads."""

import contextlib
import dataclasses
import itertools
import math
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from iobench.core.errors import (
    DamagedError,
    Error,
    IndexingError,
    MissingKeyError,
    TransientError,
    UnavailableError,
    UsageError,
    blame,
    kind_of,
)
from iobench.core.hints import option_name
from iobench.core.items import Array, Box, allocate, box_shape, whole
from iobench.core.retries import retried
from iobench.formats.audio.adapted import adapt
from iobench.formats.base import HeaderFormat, StoredArray
from iobench.formats.images.colour import in_colour
from iobench.formats.scaled import scaled, without_scaling
from iobench.reading import executor
from iobench.sources.accounting import refuse_unserved
from iobench.sources.catalog import Catalog, Origin, RowCatalog, Skipped
from iobench.sources.conventions import item_id
from iobench.sources.converted import ConvertedCatalog
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.ids import file_stem
from iobench.sources.keys import HashIndex
from iobench.sources.opening import open_catalog
from iobench.sources.options import PathLike, SourceOptions
from iobench.sources.splits import of_split
from iobench.storage.base import FileSystem, walk_files
from iobench.storage.overlap import MANNER
from iobench.storage.pools import DESCRIPTORS, LIBRARY_HANDLES
from iobench.storage.remote.file_system import locate
from iobench.system.forks import READING

MAX_DESCRIBED = 32768
"""Sources up to this size keep every header. Larger ones revisit too rarely for that to pay."""
_RECENTLY_DESCRIBED = 2048
_LISTED_AT_ONCE = 128


def _list_version(fs: FileSystem, path: str) -> tuple[int, int, int]:
    status = fs.status(path)
    return fs.status(os.path.dirname(path)).inode, status.size_bytes, status.modified_ns


@dataclass
class Source:
    path: str
    options: SourceOptions
    catalog: Catalog
    skipped: Skipped = field(default_factory=Skipped)
    sample_rate: int | None = None
    mono: bool = False
    list_version: tuple[int, int, int] | None = None
    in_colour: bool = False

    def __post_init__(self) -> None:
        self.count, self.fs = len(self.catalog.keys), self.catalog.fs
        self._described: dict[int, StoredArray] = {}
        self._ids: HashIndex | None = None
        self._listed_ids: HashIndex | None = None
        are_files = isinstance(self.catalog, FileCatalog) and all(
            isinstance(format, HeaderFormat) for format in self.catalog.formats
        )
        self._opening = self.fs.concurrency(self.path, "headers", reads_heads=are_files)
        self._reading_data, self._gathering = (
            self.fs.concurrency(self.path, name) for name in ("data", "rows")
        )

    @property
    def batches_at_once(self) -> int:
        return max(each.batches_at_once for each in (self._opening, self._reading_data, self._gathering))

    @classmethod
    def open(cls, path: PathLike, options: SourceOptions, fs: FileSystem | None = None) -> "Source":
        """With `fs`, the path is taken as it is, as a path in that file system."""
        source = cls.servable_part(path, options, fs)
        refuse_unserved(source.path, source.skipped, options)
        return source

    @classmethod
    def servable_part(cls, path: PathLike, options: SourceOptions, fs: FileSystem | None = None) -> "Source":
        """Open a source in spite of data that cannot be served, for those who report that."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(f"a source is a path or a reader, not {path!r}")
        fs, absolute = (fs, os.fspath(path)) if fs else locate(path, options.storage_options)
        skipped = Skipped()
        with READING, fs.remembering():
            source = cls(absolute, options, retried(open_catalog, fs, absolute, options, skipped), skipped)
        is_list = isinstance(source.catalog, FileCatalog) and source.catalog.listing
        if is_list and source.catalog.labels and not fs.is_remote:
            source.list_version = _list_version(fs, absolute)
        source._check_description()
        return source.as_rows() if options.rows else source

    def _check_description(self) -> None:
        """Raise if a header contradicts `dtype` or `shape`. Those options describe a file, and never cast."""
        options = self.options
        if options.dtype is None or isinstance(self.catalog, ConvertedCatalog):
            return
        info = self.array(0).info
        fits = options.shape is None or (
            len(options.shape) == len(info.shape)
            and all(a in (-1, b) for a, b in zip(options.shape, info.shape))
        )
        if np.dtype(options.dtype).name != info.dtype.name or not fits:
            raise Error(
                f"{self.catalog.where(0)}: its header says {info.dtype} {info.shape}; "
                f"{option_name('dtype')} and {option_name('shape')} only describe headerless memmaps"
            )

    def as_rows(self) -> "Source":
        options = dataclasses.replace(self.options, rows=True)
        return dataclasses.replace(self, options=options, catalog=RowCatalog.of(self.catalog, self.describe))

    def whole_arrays(self) -> "Source":
        if not isinstance(self.catalog, RowCatalog):
            return self
        options = dataclasses.replace(self.options, rows=False)
        return dataclasses.replace(self, options=options, catalog=self.catalog.arrays)

    def as_stored(self) -> "Source":
        """For a copy, which keeps stored values and their scaling unless the user has said otherwise."""
        if self.options.unpack is not None:
            return self
        return dataclasses.replace(self, options=dataclasses.replace(self.options, unpack=False))

    def of_split(self, split: str) -> "Source":
        options = dataclasses.replace(self.options, split=split)
        return dataclasses.replace(self, options=options, catalog=of_split(self.path, self.catalog, split))

    def take(self, positions: Sequence[int] | Array) -> "Source":
        return dataclasses.replace(self, catalog=self.catalog.take(np.asarray(positions, np.int64)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, tuple(getattr(self, spec.name) for spec in dataclasses.fields(self))

    def close(self) -> None:
        self._described.clear()
        self.catalog.close()

    def position(self, item: Any) -> int:
        if isinstance(item, str | os.PathLike):
            return self._find(os.fspath(item))
        try:
            position = operator.index(item)
        except TypeError:
            raise UsageError(f"{self.path}: an item is a position or a key, not {item!r}") from None
        if not -self.count <= position < self.count:
            raise IndexingError(f"{self.path}: has no item {position}; it has {self.count:,}")
        return position % self.count

    def _find(self, key: str) -> int:
        """Find a key, an id, a list's id, or a key from before a conversion changed the suffix."""
        catalog = self.catalog
        if found := list(itertools.islice(catalog.keys.find_all(key), 2)):
            if len(found) > 1 and isinstance(catalog, ConvertedCatalog):  # release 0.1 stored repeated keys
                raise MissingKeyError(f"{self.path}: {key!r} names several items; ask by position")
            return found[0]
        if reason := self.skipped.arrays.get(key) or self.skipped.unserved.get(key):
            raise MissingKeyError(f"{self.path}: {key} {reason}")
        if self._ids is None:
            self._ids = HashIndex(map(item_id, catalog.keys), self.count)
        wanted = item_id(file_stem(key)) if catalog.renamed else key
        found = [place for place in self._ids.candidates(wanted) if item_id(catalog.keys.at(place)) == wanted]
        if catalog.renamed and len(found) > 1:
            found = [place for place in found if file_stem(catalog.keys.at(place)) == file_stem(key)] or found
        if (ids := catalog.labels.get("id")) is not None:
            self._listed_ids = self._listed_ids or HashIndex(map(str, ids), self.count)
            listed = [place for place in self._listed_ids.candidates(key) if str(ids[place]) == key]
            if found and listed and set(found).isdisjoint(listed):
                raise MissingKeyError(
                    f"{self.path}: {key!r} is the name of {catalog.keys[found[0]]}, and the id of the row of "
                    f"{catalog.keys[listed[0]]}; ask by one of these keys, or by position"
                )
            found = [place for place in listed if place in found] or found or listed
        if len(found) == 1:
            return found[0]
        if found:
            raise MissingKeyError(
                f"{self.path}: {key!r} could be {' or '.join(catalog.keys[p] for p in found[:3])}"
            )
        raise MissingKeyError(f"{self.path}: has no item {key!r}; its keys look like {catalog.keys[0]!r}")

    def array(self, position: int) -> StoredArray:
        return self._described.get(position) or self.describe([position])[0]

    def describe(self, positions: Sequence[int]) -> list[StoredArray]:
        """Open items, fetching the headers of those not seen before together."""
        described = self._described
        arrays: list[Any] = list(map(described.get, positions))
        if all(arrays):
            return arrays
        if self.list_version:
            self._check_same_list(self.list_version)
        missing = list(dict.fromkeys([position for position, array in zip(positions, arrays) if not array]))
        opened: dict[int, StoredArray] = {}
        window = DESCRIPTORS.capacity // 2
        with READING:
            for first in range(0, len(missing), window):
                opened.update(self._opening.map(self._open, missing[first : first + window]))
        for position, array in opened.items():
            if array.encoding.scaling:
                with self._reading(position):
                    opened[position] = self._as_meant(array)
        if self.sample_rate or self.mono:
            opened = {
                position: adapt(array, self.sample_rate, self.mono) for position, array in opened.items()
            }
        if self.in_colour:
            opened = {position: in_colour(array) for position, array in opened.items()}
        if self.count > MAX_DESCRIBED and len(described) > _RECENTLY_DESCRIBED:
            described.clear()
        described.update(opened)
        return [array or opened[position] for position, array in zip(positions, arrays)]

    def _open(self, positions: Sequence[int]) -> list[tuple[int, StoredArray]]:
        start_opening, position = self.catalog.start_opening, 0
        if MANNER.is_ordered:
            positions = sorted(positions, key=self.catalog.disk_order)
        # A single local header gets no hint, since a hint turns off the kernel's read-ahead.
        fetches_header = len(positions) > 1 or MANNER.overlaps or MANNER.is_ordered
        started, opened = [], []
        try:
            for position in positions:
                started.append((position, start_opening(position, fetches_header)))
            for position, finish_opening in started:
                opened.append((position, finish_opening()))
        except Exception as error:
            raise self.failure(position, error) from error
        return opened

    def _check_same_list(self, before: tuple[int, int, int]) -> None:
        """Refuse if both the list and its folder were replaced: the old labels would go with new files."""
        with contextlib.suppress(OSError):
            now = _list_version(self.fs, self.path)
            if now[0] != before[0] and now[1:] != before[1:]:
                raise UnavailableError(f"{self.path}: has been replaced with its folder; open it again")

    def _as_meant(self, array: StoredArray) -> StoredArray:
        return array if self.options.unpack is False else scaled(array)

    def attrs(self, position: int) -> dict[str, Any]:
        with self._reading(position):
            attrs = self.catalog.attrs(position)
        return without_scaling(attrs) if self.options.unpack else attrs

    def check(self, position: int) -> None:
        """Test the checksums that a read of a part of an item cannot."""
        array = self.array(position)
        with self._reading(position):
            array.check()

    def files(self, positions: Iterable[int] | None = None) -> Iterator[str]:
        """Yield all the files behind the items. One that a list names in several places may come again."""
        previous, containers = None, set()
        remaining = iter(range(self.count) if positions is None else positions)
        finding, listing = (self.fs.concurrency(self.path, activity) for activity in ("origins", "files"))
        while block := list(itertools.islice(remaining, _LISTED_AT_ONCE)):
            fresh = []
            with READING:
                for position, origin in zip(block, finding.each(self.catalog.origin, block)):
                    if origin.path != previous and origin.path not in containers:
                        fresh.append((position, origin))
                        previous = origin.path
                        if origin.name or origin.format.holds_many:
                            containers.add(origin.path)
                found = listing.each(self._files_of, fresh)
            yield from itertools.chain.from_iterable(found)

    def _files_of(self, item: tuple[int, Origin]) -> list[str]:
        position, (format, path, _) = item
        files: list[str] = []
        try:
            files += [path] if isinstance(format, HeaderFormat) else walk_files(self.fs, path)
            files += sorted(format.linked_files(self.fs, path))
        except Exception as error:
            if kind_of(error) is not DamagedError:
                raise self.failure(position, error) from error
        return files

    @contextlib.contextmanager
    def _reading(self, position: int) -> Iterator[None]:
        try:
            with READING:
                yield
        except Exception as error:
            raise self.failure(position, error) from error

    def failure(self, position: int, cause: Exception) -> Error:
        if issubclass(kind_of(cause), TransientError):
            self.close()
            LIBRARY_HANDLES.empty()  # HDF5 would share an old handle's metadata with the new one
        return blame(self.catalog.where(position), cause)

    def fill(
        self,
        positions: Sequence[int],
        arrays: Sequence[StoredArray],
        boxes: Sequence[Box],
        outs: Sequence[Array],
    ) -> None:
        with READING:
            executor.fill(zip(positions, arrays, boxes, outs), self.failure, self._reading_data)

    def read(
        self, positions: Sequence[int], arrays: Sequence[StoredArray], boxes: Sequence[Box]
    ) -> list[Array]:
        kinds = [(box_shape(box), array.info.dtype) for array, box in zip(arrays, boxes)]
        if len(kinds) > 1 and kinds[0][0] and kinds.count(kinds[0]) == len(kinds):
            # The allocator reuses one large block. Many small ones would be freed and faulted in again.
            shape, dtype = kinds[0]
            outs = list(allocate((len(kinds), *shape), dtype, self.path))
        else:
            outs = [allocate(shape, dtype, self.path) for shape, dtype in kinds]
        self.fill(positions, arrays, boxes, outs)
        return outs

    def read_exact(self, position: int, box: Box | None = None) -> Array:
        """Read stored values: audio keeps its PCM integers."""
        array = self.array(position)
        box = whole(array.info.shape) if box is None else box
        out = allocate(box_shape(box), array.exact_dtype, self.catalog.where(position))
        self.fill([position], [array], [box], [out])
        return out

    def gather_rows(self, positions: Array) -> Array | None:
        """Return whole small rows of one array in a single copy, or `None` where that does not apply."""
        rows = self.catalog
        if not isinstance(rows, RowCatalog) or len(rows.ends) > 1:
            return None
        starts = positions if rows.chosen is None else rows.chosen[positions]
        with self._reading(int(positions[0])):
            array = rows.base(0)
            plan = (self._as_meant(array) if array.encoding.scaling else array).plan_runs(starts, 1)
            return executor.run(plan, self._gathering)[:, 0] if plan else None

    def gather_windows(self, position: int, starts: Array, length: int) -> Array | None:
        """Return equal runs along axis 0 of one item in one copy, or `None` where that does not apply."""
        array = self.array(position)
        if not math.prod(array.info.shape[1:]) or not array.info.shape or length < 1:
            return None
        if int(starts.view(np.uint64).max()) > array.info.shape[0] - length:  # a negative one wraps around
            return None
        with self._reading(position):
            plan = array.plan_runs(starts, length)
            return executor.run(plan, self._gathering) if plan else None
