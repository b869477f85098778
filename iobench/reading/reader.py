"""`iobench.open` and `iobench.array`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias, Unpack, cast

import numpy as np

from iobench.core.errors import Error, IndexingError, UsageError
from iobench.core.items import Array, Info, Region, resolve, whole_numbers
from iobench.core.retries import retried
from iobench.core.urls import absolute, is_url, parents, public
from iobench.formats import registry
from iobench.reading.lazy import LazyArray
from iobench.reading.source import Source
from iobench.sources.converted import find_sidecar
from iobench.sources.options import PathLike, SourceArguments, SourceOptions
from iobench.storage.base import FileSystem, Kind, Status
from iobench.storage.local import LOCAL
from iobench.storage.pools import LISTED_ITEMS, Slot
from iobench.storage.remote.file_system import locate
from iobench.system.forks import READING

Item: TypeAlias = SupportsIndex | str
_GATHER_FROM = 4


class Reader:
    """Read-only access to the items of a dataset. Safe to pickle, to fork and to share between threads."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __len__(self) -> int:
        return self._source.count

    @property
    def keys(self) -> Sequence[str]:
        return self._source.catalog.keys

    @property
    def labels(self) -> Mapping[str, Array]:
        """The columns that a list, table, shard or class folder gives its items, in item order."""
        return self._source.catalog.labels

    def info(self, item: Item) -> Info:
        return retried(self._source.array, self._source.position(item)).info

    def attrs(self, item: Item) -> dict[str, Any]:
        """Return an array's attributes, or a NIfTI image's `affine`."""
        return retried(self._source.attrs, self._source.position(item))

    def read(self, item: Item, region: Region = None) -> Array:
        """Return an item or a region of it, as a new native-endian, C-ordered array."""
        return self.read_batch([(item, region)])[0]

    def read_batch(self, requests: Iterable[tuple[Item, Region]]) -> Sequence[Array]:
        """Read `(item, region)` pairs, with all their byte ranges planned together. This is the fast path."""
        try:
            pairs = list(requests)
            items, regions = [item for item, _ in pairs], [region for _, region in pairs]
        except (TypeError, ValueError):
            raise UsageError(
                "read_batch takes (item, region) pairs; a region of None is the whole item"
            ) from None
        with READING:
            return retried(self._read, items, regions)

    def _read(self, items: Sequence[Any], regions: Sequence[Any]) -> Sequence[Array]:
        source = self._source
        if len(items) >= _GATHER_FROM and (gathered := self._gather(items, regions)) is not None:
            if gathered.ndim == 1:
                return [row.reshape(()) for row in gathered[:, None]]
            return cast(Sequence[Array], gathered)  # making a view of each row would cost as much as the copy
        count = source.count
        positions = [
            item if type(item) is int and 0 <= item < count else source.position(item) for item in items
        ]
        arrays = source.describe(positions)
        boxes, remainders = [], []
        for position, array, region in zip(positions, arrays, regions):
            try:
                box, remainder = resolve(region, array.info.shape)
            except (IndexError, TypeError, ValueError) as error:
                raise IndexingError(f"{source.catalog.where(position)}: {error}") from None
            boxes.append(box)
            remainders.append(remainder)
        blocks = source.read(positions, arrays, boxes)
        if not any(remainders):
            return blocks
        return [
            np.asarray(block[rest], order="C") if rest else block for block, rest in zip(blocks, remainders)
        ]

    def _gather(self, items: Sequence[Any], regions: Sequence[Any]) -> Array | None:
        """Whole rows, and windows of one array, are too small to be worth a plan each."""
        source = self._source
        try:
            if source.options.rows:
                if regions[0] not in (None, ..., (), slice(None)) or regions.count(regions[0]) < len(regions):
                    return None
                positions = whole_numbers(items)
                in_range = positions.view(np.uint64).max() < source.count  # a negative one wraps around
                return source.gather_rows(positions) if in_range else None
            if items[0] != items[-1] or items.count(items[0]) < len(items):
                return None
            if type(regions[0]) is tuple:
                regions = [window for (window,) in regions]
            starts = whole_numbers([window.start for window in regions if window.step is None])
            length = regions[0].stop - regions[0].start
            stops = whole_numbers([window.stop for window in regions])
            if (starts + length).tobytes() != stops.tobytes():
                return None
        except Error:
            raise
        except (AttributeError, OverflowError, TypeError, ValueError):
            return None
        return source.gather_windows(source.position(items[0]), starts, int(length))

    def array(self, item: Item) -> LazyArray:
        """Return a view of an item that reads only what is indexed."""
        return LazyArray(self._source, self._source.position(item))

    def close(self) -> None:
        """Close the files that are open. A later read opens them again."""
        self._source.close()

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<iobench.Reader of {len(self):,} items in {self._source.path}>"


def open(path: PathLike, **options: Unpack[SourceArguments]) -> Reader:
    """Open a file, a container, a folder or a file list. docs/data.md explains the options."""
    return Reader(Source.open(path, SourceOptions.parse(options)))


def source_of(source: PathLike | Reader, options: SourceArguments) -> Source:
    if not isinstance(source, Reader):
        return Source.open(source, SourceOptions.parse(options))
    parsed = SourceOptions.parse(options)
    if parsed.given().keys() - {"split"}:  # storage options may be meant for a destination
        raise UsageError("source options describe a path; give them to iobench.open when you pass a reader")
    return source._source.of_split(parsed.split) if parsed.split else source._source


def array(path: PathLike, item: Item | None = None, **options: Unpack[SourceArguments]) -> LazyArray:
    """Stand in for `np.load(path, mmap_mode="r")` in any format. Cheap to call again for each sample.

    An array inside a container is named by `item`, or by a longer path such as `scans.h5/case7`.
    """
    parsed = SourceOptions.parse(options) if options else None
    if is_url(outer := absolute(path)):
        return _remote_view(outer, parsed, cast(Any, item))
    try:
        outer, inner = (outer, "") if item is not None else _split(LOCAL, outer)
        stamp = _stamp(outer)
    except OSError:  # opening it tries again, and says what is wrong
        outer, inner, stamp = absolute(path), "", None
    wanted: Any = inner or item
    return _view(outer, stamp, parsed, wanted)


def _split(fs: FileSystem, path: str) -> tuple[str, str]:
    """Return the container that a path leads into, and the name inside; or else the path alone."""
    if fs.find(path):
        return path, ""
    outer = next(filter(fs.find, parents(path)), None)
    if outer and (fs.is_file(outer) or registry.by_content(fs, outer) or find_sidecar(fs, outer)):
        return outer, path[len(outer) + 1 :]
    return path, ""


@functools.lru_cache(maxsize=8192)
def _remote_view(url: str, options: SourceOptions | None, item: Any) -> LazyArray:
    """Cached without a check for changes, which would cost a request. Reading notices a change."""
    if item is None and public(url) == url:
        url, inner = _split(*locate(url, options.storage_options if options else None))
        item = inner or None
    return _view(url, None, options, item)


def _stamp(path: str) -> Status | None:
    """Tell whether a file, or a container's metadata, is still the one that was opened."""
    status = LOCAL.find(path)
    if status and status.kind is Kind.FOLDER:
        names = (name for format in registry.formats() for name in format.metadata_files)
        return next(filter(None, (LOCAL.find(f"{path}/{name}") for name in names)), status)
    return status


@functools.lru_cache(maxsize=8192)
def _slot(path: str, stamp: Status | None, options: SourceOptions | None) -> Slot[Source]:
    slot = Slot[Source]()
    slot.value = None
    return slot


def _opened(path: str, stamp: Status | None, options: SourceOptions | None) -> Source:
    """Keep a container's listing, which costs far more than a view of one of its arrays."""
    slot = _slot(path, stamp, options)
    source = slot.value
    if source is None:
        source = Source.open(path, options or SourceOptions())
        LISTED_ITEMS.admit(slot, source.whole_arrays().count)
        slot.value = source
    return source


@functools.lru_cache(maxsize=8192)
def _view(path: str, stamp: Status | None, options: SourceOptions | None, item: Item | None) -> LazyArray:
    source = _opened(path, stamp, options).whole_arrays()
    if item is None and source.count > 1:
        raise Error(f"{path}: holds {source.count:,} arrays, {source.catalog.keys}; name one of them")
    view = LazyArray(source, source.position(item or 0))
    source.close()
    return view
