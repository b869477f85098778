"""How each kind of contender loads a request. Only the trial process imports this, as it needs torch."""

import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from iobench.conversion.settings import Changes
from iobench.core.crops import clip, place
from iobench.core.items import FLOAT32, Array, Box, Info, box_shape, whole
from iobench.core.urls import is_url
from iobench.diagnosis.contenders.requests import Request
from iobench.diagnosis.contenders.workload import SURVEYED_ITEMS, Batching
from iobench.formats.audio.samples import copy_samples
from iobench.formats.base import Library, open_in
from iobench.formats.views import View
from iobench.reading.reader import Reader
from iobench.reading.source import MAX_DESCRIBED, Source
from iobench.sources.catalog import Origin, RowCatalog
from iobench.storage.local import LOCAL
from iobench.storage.pools import DECODED_BYTES, DESCRIPTORS, LIBRARY_HANDLES, READ_AHEAD_BYTES, ROW_GROUPS
from iobench.storage.remote.file_system import UrlFileSystem
from iobench.training.collation import Stacked, collate, collated, new_batch, pad_collate
from iobench.training.dataset import Dataset, Draws
from iobench.training.fields import SampleTable


class Loader:
    stack: Callable[[Any], Any] = staticmethod(default_collate)

    def __init__(self, batching: Batching, source: Source, reader: str) -> None:
        self.batching, self.source, self.reader = batching, source, reader

    def load(self, requests: Sequence[Request]) -> Sequence[Any]:
        raise NotImplementedError

    def prepare(self) -> None:
        pass

    def collate(self, samples: Any) -> Any:
        return {"stack": self.stack, "pad": pad_collate, "list": list}[self.batching.stacking](samples)  # type: ignore[operator]

    def release(self, *, mappings: bool) -> None:
        pass


class _AsGiven(SampleTable):
    def uniform_fields(self, colours: Any, *, is_labelled: bool) -> dict[str, Any]:
        """A sample may lack the pictures that decide their colours, so the workload does."""
        return {}


class _Requested(Dataset):
    stacks = False

    @staticmethod
    def _make_table(source: Any, keys: Any) -> SampleTable:
        """A request names one item, even of a folder whose items a Dataset would pair."""
        return _AsGiven({"data": source}, source.catalog.keys, None, is_plain=True)

    def load(self, requests: Sequence[Request]) -> list[Any]:
        positions, fractions = map(list, zip(*requests))
        (piece,) = self._read(Draws(positions, fractions, []), leaves_as_is=self.stacks)
        return (
            Stacked(self._unstacked(piece), self._stacked(piece)) if self.stacks else self._unstacked(piece)
        )


class IobenchLoader(Loader):
    stack = staticmethod(collate)

    def __init__(self, batching: Batching, source: Source, reader: str) -> None:
        rate, mono = batching.changes.sample_rate, batching.changes.mono
        self._dataset = _Requested(Reader(source), batching.crop, sample_rate=rate, mono=mono)
        self._dataset.stacks = batching.stacking == "stack"
        super().__init__(batching, self._dataset._table.sources["data"], reader)

    def load(self, requests: Sequence[Request]) -> Sequence[Any]:
        return self._dataset.load(requests)

    def prepare(self) -> None:
        if self.batching.dataset_arrays <= MAX_DESCRIBED and not self.source.options.rows:
            self.source.describe(range(self.source.count))

    def release(self, *, mappings: bool) -> None:
        for pool in (DECODED_BYTES, READ_AHEAD_BYTES, ROW_GROUPS):
            pool.empty()
        if self.batching.dataset_arrays > MAX_DESCRIBED:
            self.source.close()
        if self.batching.dataset_files > DESCRIPTORS.capacity:
            DESCRIPTORS.empty()
            LIBRARY_HANDLES.empty()


class _Route(NamedTuple):
    origin: Origin
    library: Library
    views: list[View]


class _OwnRead:
    """Stands in for the library of a format that names none: one plain read for each sample."""

    def __init__(self, origin: Origin) -> None:
        opened: Any = open_in(origin.format, LOCAL, origin.path)
        self._array = opened.open(origin.name) if origin.name else opened
        self.shape, _, self.sample_rate = self._array.info

    def __getitem__(self, box: Box) -> Array:
        self._array.read(box, out := np.empty(box_shape(box), self._array.info.dtype))
        return out


def _through(views: list[View], stored: Any, box: Box) -> Array:
    boxes = [box]
    for view in views:
        boxes.append(view.base_box(boxes[-1]))
    values = np.asarray(stored[boxes[-1]])
    for view, box in zip(views[::-1], boxes[-2::-1]):
        values = view.arrange(values, box)
    return values


class LibraryLoader(Loader):
    """A `__getitem__` as people write it: open, slice, copy."""

    def __init__(self, batching: Batching, source: Source, reader: str) -> None:
        super().__init__(batching, source, reader)
        self._routes: dict[int, _Route] = {}
        self._libraries: dict[str, Library | None] = {}
        self._open: dict[tuple[int, str, str], Any] = {}
        """By process: a worker that used its parent's connections would fail or hang."""
        self._lengths: dict[tuple[int, int | None], Any] = {}
        self._adapts = batching.changes != Changes()
        arrays = source.whole_arrays()
        described = arrays.describe(range(arrays.count if arrays.count <= SURVEYED_ITEMS else 8))
        self._has_views = (
            source.options.rows or source.in_colour or any(isinstance(array, View) for array in described)
        )

    def prepare(self) -> None:
        if not self.source.options.rows:
            self._routes = {position: self._route(position) for position in range(self.source.count)}

    def _is_worth_keeping(self, library: Library, stored: Any) -> bool:
        """A loader keeps a memmap that it returns to all the time, if it has the descriptors."""
        if not isinstance(stored, np.memmap):  # noqa: TID251
            return library.keep_open
        is_revisited = library.keep_open or self.source.options.rows or self.batching.dataset_arrays == 1
        return is_revisited and self.batching.dataset_arrays <= DESCRIPTORS.capacity

    def _route(self, position: int) -> _Route:
        origin = self.source.catalog.origin(position)
        if origin.format.name not in self._libraries:
            offered = origin.format.libraries()
            named = (library for library in offered if library.name == self.reader)
            self._libraries[origin.format.name] = next(named, offered[0] if offered else None)
        library = self._libraries[origin.format.name] or Library("", lambda path, name: _OwnRead(origin))
        views, array = [], self.source.array(position) if self._has_views else None
        while isinstance(array, View) and not array.is_as_its_library_reads:
            views.append(array)
            array = array.base
        return _Route(origin, library, views)

    def _adapted(
        self, stored: Any, views: list[View], info: Info, fractions: list[float]
    ) -> tuple[Array, Info]:
        """A library that seeks resamples its crop, and any other the whole clip, as `librosa.load` does."""
        import soxr

        changes, from_rate = self.batching.changes, info.sample_rate or 1
        to_rate = changes.sample_rate or from_rate
        length = self.batching.crop.lengths_in(info._replace(sample_rate=to_rate), "")[-1]
        length = -(-length * from_rate // to_rate) if length and getattr(stored, "seeks", True) else None
        read = _through(views, stored, clip(place((None, length), info.shape, fractions), info.shape))
        copy_samples(samples := np.empty(read.shape, FLOAT32), read)
        samples = samples.mean(axis=0, keepdims=True) if changes.mono else samples
        if to_rate != from_rate:
            frames = -(-len(samples.T) * to_rate // from_rate)
            samples = soxr.resample(
                np.pad(samples, ((0, 0), (0, from_rate // to_rate + 1))).T, from_rate, to_rate
            ).T[:, :frames]
        return samples, Info(samples.shape, FLOAT32, to_rate)

    def _open_remote(self, library: Library, origin: Origin, key: tuple[int, str, str]) -> Any:
        assert isinstance(self.source.fs, UrlFileSystem)
        file_system, url = self.source.fs.for_library(origin.path)
        if library.open_remote:
            return self._open.setdefault(key, library.open_remote(file_system, url, origin.name))
        path = f"{self.batching.downloads}/{os.getpid()}{''.join(PurePath(origin.path).suffixes[-2:])}"
        file_system.get_file(url, path)
        return library.open(path, origin.name)

    def _sample(self, position: int, fractions: list[float]) -> torch.Tensor:
        route = self._routes.get(position) or self._routes.setdefault(position, self._route(position))
        origin, library, views = route
        stored = self._open.get(key := (os.getpid(), origin.path, origin.name))
        if stored is None and is_url(origin.path):
            stored = self._open_remote(library, origin, key)
        elif stored is None:
            stored = library.open(origin.path, origin.name)
            if self._is_worth_keeping(library, stored):
                self._open[key] = stored
        info = views[0].info if views else Info(stored.shape, FLOAT32, getattr(stored, "sample_rate", None))
        if info.sample_rate and self._adapts:
            stored, info = self._adapted(stored, views, info, fractions)
            views = []
        kind = len(info.shape), info.sample_rate
        lengths = self._lengths.get(kind) or self._lengths.setdefault(
            kind, self.batching.crop.lengths_in(info, str(origin))
        )
        wanted = place(lengths, info.shape, fractions)
        values = _through(views, stored, box := clip(wanted, info.shape))
        dtype = FLOAT32 if info.sample_rate else values.dtype.newbyteorder("=")
        # A view would keep a whole decoded recording alive for each crop of a batch.
        is_copy = values.flags.writeable and getattr(values.base, "nbytes", 0) <= 2 * values.nbytes
        if box == wanted and values.dtype == dtype and is_copy and values.flags.c_contiguous:
            return torch.from_numpy(values)
        sample = (np.empty if box == wanted else np.zeros)(box_shape(wanted), dtype)
        copy_samples(sample[whole(values.shape)] if values.ndim else sample, values)
        return torch.from_numpy(sample)

    def load(self, requests: Sequence[Request]) -> Sequence[Any]:
        return [self._sample(*request) for request in requests]

    def release(self, *, mappings: bool) -> None:
        if self.batching.dataset_arrays > MAX_DESCRIBED:
            self._open.clear()
        if mappings:
            self._open = {name: kept for name, kept in self._open.items() if not isinstance(kept, np.ndarray)}


def _import_function(name: str) -> Callable[..., Any]:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    return pkgutil.resolve_name(name)  # type: ignore[no-any-return]


class FunctionLoader(Loader):
    """The user's `function(path)`. An array in a container adds its name, and a row its number."""

    def prepare(self) -> None:
        _import_function(self.reader)

    def load(self, requests: Sequence[Request]) -> Sequence[Any]:
        function, catalog, samples = _import_function(self.reader), self.source.catalog, []
        for position, _ in requests:
            origin = catalog.origin(position)
            row = catalog.locate(position)[1:] if isinstance(catalog, RowCatalog) else ()
            samples.append(function(origin.path, *filter(None, [origin.name]), *row))
        return samples

    def collate(self, samples: Any) -> Any:
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError):  # ragged or not numeric
            return list(samples)

    def release(self, *, mappings: bool) -> None:
        DESCRIPTORS.empty()


class NothingLoader(Loader):
    """What is left with no reading at all: filling a batch, and the DataLoader's own work."""

    stack = staticmethod(collate)

    def load(self, requests: Sequence[Request]) -> Sequence[Any]:
        shape = (len(requests), *self.batching.sample_shape)
        batch = new_batch(shape, self.batching.sample_dtype, "", leaves_as_is=True)
        batch.numpy().fill(0)
        return Stacked(batch.unbind(), collated(batch))


LOADERS: dict[str, type[Loader]] = {
    "iobench": IobenchLoader,
    "library": LibraryLoader,
    "function": FunctionLoader,
    "nothing": NothingLoader,
}
