"""Datasets as people write them, which iobench is held against. Only trials import this, and torch."""

import os
import pkgutil
import random
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from iobench.conversion.settings import Changes
from iobench.core.crops import clip, place
from iobench.core.items import FLOAT32, Array, Box, Info, box_shape, whole
from iobench.core.resizing import WINDOW_DRAWS, ResizedCrop, resized_sides
from iobench.core.urls import is_url
from iobench.diagnosis.contenders.forms import Part
from iobench.diagnosis.contenders.workload import SURVEYED_ITEMS
from iobench.diagnosis.trials.interface import WrongOutputError
from iobench.formats.audio.adapted import AdaptedAudio
from iobench.formats.audio.baselines import SEEKING
from iobench.formats.audio.samples import copy_samples
from iobench.formats.base import Library, open_in
from iobench.formats.images.resized import resized
from iobench.formats.views import View
from iobench.probe.driver import stack_or_list
from iobench.reading.source import MAX_DESCRIBED, Source
from iobench.sources.catalog import Origin, RowCatalog
from iobench.storage.local import LOCAL
from iobench.storage.pools import DESCRIPTORS
from iobench.storage.remote.file_system import UrlFileSystem
from iobench.training.collation import collated, new_batch, pad_collate

_CHECKED_SAMPLES, _CHECK_S = 8, 0.3
_MOST_AXES = 8
_MOST_DECODED_BYTES = 2**27
_TOLERANCE = 1e-4
_THUMBNAIL, _MOST_UNLIKENESS = (8, 8), 0.03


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


class ThroughLibrary(Dataset[Any]):
    """Each `__getitem__` opens, slices and copies."""

    draws = _MOST_AXES

    def __init__(self, part: Part, length: int | None, library: str) -> None:
        self._part, self._length, self._library = part, length, library
        self.batching, self.source = part.batching, part.source
        self._routes: dict[int, _Route] = {}
        self._libraries: dict[str, Library | None] = {}
        self._lengths: dict[tuple[int, int | None], Any] = {}
        self._adapts = self.batching.changes != Changes()
        self._count = self.source.count // self.batching.fields
        arrays = self.source.whole_arrays()
        described = arrays.describe(range(arrays.count if arrays.count <= SURVEYED_ITEMS else 8))
        self._has_views = self.source.options.rows or self.source.in_colour
        self._has_views |= any(isinstance(array, View) for array in described)
        if self.source.count <= SURVEYED_ITEMS:  # a user's list of paths is made beforehand too
            self._routes = {position: self._route(position) for position in range(self.source.count)}

    def __len__(self) -> int:
        return self._length or self._count

    def __getitem__(self, index: int) -> Any:
        fields, fractions = self.batching.fields, [random.random() for _ in range(self.draws)]
        first = fields * (random.randrange(self._count) if self._length else index)
        samples = [self.read(first + field, fractions) for field in range(fields)]
        return samples[0] if fields == 1 else dict(zip(map(str, range(fields)), samples))

    def collate(self, samples: list[Any]) -> Any:
        if self.batching.stacking == "list":
            return samples
        return pad_collate(samples) if self.batching.stacking == "pad" else default_collate(samples)

    def _is_worth_keeping(self, library: Library, stored: Any) -> bool:
        """A loader keeps a memmap that it returns to all the time, if it has the descriptors."""
        if not isinstance(stored, np.memmap):  # noqa: TID251
            return library.keep_open and self.batching.dataset_arrays <= MAX_DESCRIBED
        is_revisited = library.keep_open or self.source.options.rows or self.batching.dataset_arrays == 1
        return is_revisited and self.batching.dataset_arrays <= DESCRIPTORS.capacity

    def _route(self, position: int) -> _Route:
        origin = self.source.catalog.origin(position)
        if origin.format.name not in self._libraries:
            offered = origin.format.libraries()
            named = (library for library in offered if library.name == self._library)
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
            return self._part.handles.setdefault(key, library.open_remote(file_system, url, origin.name))
        path = f"{self.batching.downloads}/{os.getpid()}{''.join(PurePath(origin.path).suffixes[-2:])}"
        file_system.get_file(url, path)
        return library.open(path, origin.name)

    def _kept_route(self, position: int) -> _Route:
        return self._routes.get(position) or self._routes.setdefault(position, self._route(position))

    def _open(self, origin: Origin, library: Library) -> Any:
        stored = self._part.handles.get(key := (os.getpid(), origin.path, origin.name))
        if stored is None and is_url(origin.path):
            stored = self._open_remote(library, origin, key)
        elif stored is None:
            stored = library.open(origin.path, origin.name)
            if self._is_worth_keeping(library, stored):
                self._part.handles[key] = stored
        return stored

    def read(self, position: int, fractions: list[float]) -> torch.Tensor:
        origin, library, views = self._kept_route(position)
        stored = self._open(origin, library)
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


class ResizedByPillow(ThroughLibrary):
    """What torchvision's ImageFolder and its transforms do, as far as a tensor of bytes."""

    draws = WINDOW_DRAWS

    def read(self, position: int, fractions: list[float]) -> torch.Tensor:
        from PIL import Image

        (origin, library, _), resize = self._kept_route(position), self.batching.resize
        if origin.name or is_url(origin.path):
            image = Image.fromarray(np.squeeze(np.asarray(self._open(origin, library)).transpose(1, 2, 0)))
        else:
            image = Image.open(origin.path)
        is_mask = position % self.batching.fields > 0
        if not is_mask:
            image = image.convert("RGB" if self.batching.sample_shape[0] == 3 else image.mode)
        method = Image.Resampling.NEAREST if is_mask else Image.Resampling.BILINEAR
        if isinstance(resize, ResizedCrop):
            rows, columns = resize.window(image.size[::-1], fractions)
            image = image.crop((columns.start, rows.start, columns.stop, rows.stop))
            image = image.resize(resize.size[::-1], method)
        elif resize:
            image = image.resize(resized_sides(image.size[::-1], resize)[::-1], method)
            rows, columns = place((None, None, *self.batching.crop.lengths)[-2:], image.size[::-1], fractions)
            image = image.crop((columns.start, rows.start, columns.stop, rows.stop))
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


class Nothing(Dataset[Any]):
    """What is left with no reading at all: filling a batch, and the DataLoader's own work."""

    def __init__(self, part: Part, length: int | None) -> None:
        self._batching, self._length = part.batching, length or part.source.count // part.batching.fields

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> int:
        return index

    def collate(self, indices: Sequence[int]) -> Any:
        shape = (len(indices) * self._batching.fields, *self._batching.sample_shape)
        batch = new_batch(shape, self._batching.sample_dtype, "", leaves_as_is=True)
        batch.numpy().fill(0)
        return collated(batch)


class Function(Dataset[Any]):
    """The user's `function(path)`. An array in a container adds its name, and a row its number."""

    def __init__(self, name: str, source: Source, length: int) -> None:
        sys.path.insert(0, os.getcwd())
        self.function, self._catalog, self._count = pkgutil.resolve_name(name), source.catalog, source.count
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        position, catalog = index % self._count, self._catalog
        origin = catalog.origin(position)
        row = catalog.locate(position)[1:] if isinstance(catalog, RowCatalog) else ()
        return self.function(origin.path, *filter(None, [origin.name]), *row)

    def loader(self, batch_size: int, workers: int) -> DataLoader[Any]:
        return DataLoader(self, batch_size, shuffle=True, num_workers=workers, collate_fn=stack_or_list)


def _check_likeness(copy: Source, original: Source) -> None:
    """A smaller copy has other pixels, but has to show the same pictures."""

    def thumbnail(source: Source, position: int) -> Array:
        array = source.array(position)
        small = resized(array, whole(array.info.shape[-2:]), _THUMBNAIL, "bilinear")
        return source.read([position], [small], [whole(small.info.shape)])[0].astype(float)

    for position in sorted({0, original.count // 2, original.count - 1}):
        expected = thumbnail(original, position)
        if np.abs(thumbnail(copy, position) - expected).mean() > _MOST_UNLIKENESS * max(255, expected.max()):
            raise WrongOutputError(f"shows another picture than {original.catalog.where(position)}")


def check(part: Part, library: str | None) -> None:
    """Hold iobench against a library, and a conversion against its original. `None` names iobench."""
    source = part.batching.changes.applied_to(part.source)
    reference = source
    if part.original:
        reference = replace(part.batching.changes.applied_to(part.original), in_colour=source.in_colour)
    if part.original and part.batching.resize:
        return _check_likeness(source, reference)
    theirs = None if part.original and library is None else ThroughLibrary(part, None, library or SEEKING)
    generator, deadline_s = np.random.default_rng(0), time.perf_counter() + _CHECK_S
    for position in generator.permutation(reference.whole_arrays().count)[:_CHECKED_SAMPLES].tolist():
        if reference.options.rows:
            position = int(generator.integers(reference.count))
        array, fractions = reference.array(position), generator.random(_MOST_AXES).tolist()
        is_resampled = isinstance(array, AdaptedAudio)
        # A library's resampled crop starts on the other grid. Other decoders trim lossy audio differently,
        # and have to decode all of it.
        is_unlike = is_resampled or (array.lossy and (library or array.info.size_bytes > _MOST_DECODED_BYTES))
        if time.perf_counter() > deadline_s or (theirs is not None and is_unlike):
            continue
        shape = array.info.shape
        box = clip(place(part.batching.crop.lengths_in(array.info, ""), shape, fractions), shape)
        (expected,) = reference.read([position], [array], [box])
        if theirs is None:
            (found,) = source.read([position], [source.array(position)], [box])
        else:
            found = theirs.read(position, fractions).numpy()[whole(expected.shape)]
        tolerance = _TOLERANCE if array.lossy or is_resampled else 0
        if found.shape != expected.shape or not np.allclose(found, expected, 0, tolerance, equal_nan=True):
            where = reference.catalog.where(position)
            raise WrongOutputError(f"gave other values than the source holds for {where}")
    return None
