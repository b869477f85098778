"""Seeded requests that never revisit data, so that a cold pass stays cold to its end."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from iobench.core.crops import Crop, clip, place
from iobench.core.items import Array, Box, Shape
from iobench.formats.base import StoredArray
from iobench.formats.chunked import ChunkedArray
from iobench.formats.views import View
from iobench.reading.source import Source
from iobench.sources.catalog import Origin, RowCatalog

# A page fault reads this far around itself on common systems.
_READ_AHEAD_BYTES = 2**20
_SMALL_ITEM_BYTES = 8 * 2**20
_MOST_CELLS = 20_000
_MOST_LISTED_FILES = 256


class Request(NamedTuple):
    position: int
    fractions: list[float]


def box_of(request: Request, crop: Crop, array: StoredArray) -> Box:
    return clip(place(crop.lengths_in(array.info, ""), array.info.shape, request.fractions), array.info.shape)


def _gaps(array: StoredArray, read: Shape) -> list[int | None]:
    """Return the distance that keeps two reads apart on each axis, or `None` where none does."""
    shape = array.info.shape
    if array.chunks:
        return list(array.chunks)
    axes = list(range(len(shape)))[:: -1 if array.fortran_order or array.info.sample_rate else 1]
    place_in_order = next((place for place, axis in enumerate(axes) if read[axis] < shape[axis]), None)
    if place_in_order is None:
        return [None] * len(shape)
    stride = math.prod(shape[axis] for axis in axes[place_in_order + 1 :]) * array.exact_dtype.itemsize
    return [
        -(-_READ_AHEAD_BYTES // stride) if axis == axes[place_in_order] else None
        for axis in range(len(shape))
    ]


def _spans(size: int, length: int, gap: int | None, most: int) -> list[tuple[float, float]]:
    """Split the places where a crop can start into equal cells, as fractions.

    Crops at the same place in their cells stay `gap` apart, and every start is as likely as in training.
    Packing them tighter would favour the borders, and starts on the chunk grid.
    """
    count = 1 if gap is None else max(1, min(most, (size - length + 1) // (length + gap)))
    return [(cell / count, (cell + 1) / count) for cell in range(count)]


@dataclass
class Cells:
    """Disjoint places in a source, each of which can serve one cold request."""

    source: Source
    arrays: Array
    spans: Array
    """For each cell and each of the last axes, the least and the largest fraction."""
    fields: int = 1
    """A request names the first of so many items, which make one sample."""

    @classmethod
    def of(cls, source: Source, crop: Crop, fields: int = 1, *, one_per_item: bool = False) -> "Cells":
        whole, by_rows = source.whole_arrays(), source.options.rows
        arrays = whole.describe(range(0, whole.count, fields))
        axes = max(1, *(len(array.info.shape) for array in arrays))
        numbers, spans = [], []
        for number, array in enumerate(arrays):
            shape = array.info.shape
            read = (1,) * by_rows + crop.shape_in(array.info._replace(shape=shape[by_rows:]), "")
            is_single = (
                one_per_item
                or not array.seekable
                or (array.info.size_bytes < _SMALL_ITEM_BYTES and not by_rows)
            )
            gaps = [None] * len(shape) if is_single else _gaps(array, read)
            most, per_axis = max(1, _MOST_CELLS // len(arrays)), [[(0.0, 1.0)]] * (axes - len(shape))
            for size, length, gap in zip(shape, read, gaps):
                per_axis.append(_spans(size, length, gap, most))
                most = max(1, most // len(per_axis[-1]))
            cells = list(itertools.product(*per_axis)) if all(shape[:by_rows]) else []
            numbers += [number * fields] * len(cells)
            spans += cells
        return cls(source, np.array(numbers), np.array(spans), fields)

    def __len__(self) -> int:
        return len(self.arrays)

    def by_field(self, requests: Sequence[Request]) -> list[list[Request]]:
        return [[Request(r.position + field, r.fractions) for r in requests] for field in range(self.fields)]

    def draw(self, count: int, generator: np.random.Generator, share: float = 1) -> list[Request]:
        """Return requests in distinct cells, among the first `share` of them."""
        chosen = generator.permutation(max(1, round(len(self) * share)))[:count]
        low, high = self.spans[chosen, :, 0], self.spans[chosen, :, 1]
        positions, catalog = self.arrays[chosen], self.source.catalog
        arrays, array_of_cell = np.unique(positions, return_inverse=True)
        fractions = low + (high - low) * generator.random((len(arrays), low.shape[1]))[array_of_cell]
        if isinstance(catalog, RowCatalog):
            counts = np.diff(catalog.ends, prepend=0)[positions]
            ndims = [len(catalog.base(array).info.shape) for array in positions.tolist()]
            rows = (fractions[np.arange(len(chosen)), -np.array(ndims)] * counts).astype(np.int64)
            positions = catalog.ends[positions] - counts + rows
        return list(map(Request, positions.tolist(), fractions.tolist()))


class Footprint:
    """The files that requests read."""

    def __init__(self, source: Source, crop: Crop) -> None:
        self._source, self._crop = source, crop
        self._listed: dict[str, list[str]] = {}

    def _files_of(self, origin: Origin, position: int) -> list[str]:
        fs = self._source.fs
        inner = list(itertools.islice(fs.walk(str(origin)), _MOST_LISTED_FILES + 1))
        if inner == [str(origin)]:  # not a folder
            inner = self._listed.get(origin.path) or list(filter(fs.find, self._source.files([position])))
            self._listed[origin.path] = inner
        return inner

    def look_up(self, requests: list[Request]) -> list[Origin]:
        source = self._source
        origins = [source.catalog.origin(request.position) for request in requests]
        new = {str(o): (o, r.position) for o, r in zip(origins, requests) if str(o) not in self._listed}
        concurrency = source.fs.concurrency(source.path, "footprint")
        self._listed.update(
            zip(new, concurrency.each(lambda item: self._files_of(*item), list(new.values())))
        )
        return origins

    def files(self, requests: list[Request]) -> list[str]:
        files, fs = set[str](), self._source.fs
        for request, origin in zip(requests, self.look_up(requests)):
            listed = self._listed[str(origin)]
            is_many = len(listed) > _MOST_LISTED_FILES and fs.is_folder(origin.path)
            files.update(self._chunk_files(request) or fs.walk(str(origin)) if is_many else listed)
        return sorted(files)

    def _chunk_files(self, request: Request) -> list[str]:
        """Evicting all of a million chunk files would take the whole budget."""
        array = self._source.array(request.position)
        box = box_of(request, self._crop, array)
        while isinstance(array, View):
            box = array.base_box(box)
            array = array.base
        if not isinstance(array, ChunkedArray):
            return []
        sides = [chunk * count for chunk, count in zip(array.chunks, array.chunks_per_shard)]
        grid = (range(axis.start // side, -(-axis.stop // side)) for axis, side in zip(box, sides))
        return [shard.blob.path for shard in map(array.shard, itertools.product(*grid)) if shard]
