"""TIFF, through tifffile. A region reads only its pages, and of those only its tiles or strips."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from iobench.core.errors import require
from iobench.core.items import Array, Box, array_info, shift
from iobench.formats.base import PlannedArray, StoredArray
from iobench.formats.contiguous import ContiguousArray
from iobench.formats.views import Rearranged
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan

_PAGE_AXES = 5  # planes, depth, height, width, and the samples of a pixel
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_ORIENTATION = 274
_MODELS = {_GREY: "grey", _RGB: "RGB", _YCBCR: "RGB", _PALETTE: "palette"}
_AS_STORED = {
    _WHITE_IS_ZERO: "is a TIFF in which zero is white; it is read as stored",
    _CMYK: "is a CMYK TIFF; it is read as stored, in four channels",
}


class _Segments(PlannedArray):
    """The axes of the stack, and then the five of a page."""

    threads_from_bytes = 2**16

    def __init__(self, blob: Blob, series: Any, stack: tuple[int, ...]) -> None:
        page = series.keyframe
        self._blob, self.info = blob, array_info((*stack, *page.shaped), series.dtype)
        self._decode, self._tables, self._fill = page.decode, page.jpegtables, page.nodata
        sides = (
            (page.tiledepth, page.tilelength, page.tilewidth)
            if page.is_tiled
            else (1, page.rowsperstrip, page.imagewidth)
        )
        self.chunks: tuple[int, ...] = (*[1] * len(stack), 1, *sides, page.shaped[-1])
        self.codec = None if page.compression == 1 else getattr(page.compression, "name", "unknown").lower()
        self._grid = [-(-size // side) for size, side in zip(self.info.shape, self.chunks)]
        self._per_page = math.prod(self._grid[-_PAGE_AXES:])
        if None in (pages := list(series.pages)) or any(one.parent is not page.parent for one in pages):
            raise ValueError("has pages that are missing or lie in other files")
        spans = [span for one in pages for span in zip(one.dataoffsets, one.databytecounts)]
        self._spans = np.array(spans, np.int64).reshape(math.prod(self._grid), 2)

    def plan(self, box: Box) -> ReadPlan:
        ranges = [
            range(axis.start // side, (axis.stop - 1) // side + 1) for axis, side in zip(box, self.chunks)
        ]
        corners = list(itertools.product(*ranges))
        numbers = np.ravel_multi_index(tuple(np.transpose(corners)), self._grid)
        starts, sizes = self._spans[numbers].T.tolist()
        if max(map(sum, zip(starts, sizes))) > self._blob.size_bytes:
            raise EOFError("is truncated or corrupt: a tile or strip lies outside it")
        parts = list(zip(corners, numbers.tolist(), starts, sizes))
        return ReadPlan([(self._blob, starts, sizes)], functools.partial(self._fill_in, box, parts))

    def _fill_in(self, box: Box, parts: list[Any], fetched: Sequence[Blob], out: Array) -> None:
        for corner, number, start, size in parts:
            segment = tuple(slice(at * side, (at + 1) * side) for at, side in zip(corner, self.chunks))
            part = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, segment))
            if not size:
                out[shift(part, box)] = self._fill
                continue
            values = self._decode(
                fetched[0].read(start, size), number % self._per_page, jpegtables=self._tables
            )[0]
            out[shift(part, box)] = values[shift(part, segment)[-4:]]


class _Tiff(Rearranged):
    colours: Any = None

    def palette(self) -> Array:
        return np.asarray(self.colours.T >> (8 if self.colours.max() > 255 else 0), np.uint8)


def _layout(series: Any) -> tuple[tuple[int, ...], list[int]]:
    """Return the stack's shape, and which of its and the page's axes the item has, channels first."""
    page = series.keyframe
    pages = series.size // page.size
    leads = (series.shape[:count] for count in range(len(series.shape) + 1))
    stack = next((lead for lead in leads if math.prod(lead) == pages), (pages,))
    planes, depth, height, width, samples = range(len(stack), len(stack) + _PAGE_AXES)
    sizes = (*stack, *page.shaped)
    before = [axis for axis in (planes, samples, *range(len(stack)), depth) if sizes[axis] > 1]
    return stack, [*(before or [planes]), height, width]


def describe(blob: Blob) -> StoredArray:
    with require("tifffile", "images").TiffFile(blob.file(), name=blob.path, _multifile=False) as file:
        if not file.series:
            raise ValueError("is a TIFF without an image, or is corrupt")
        series = file.series[0]
        (stack, axes), page = _layout(series), series.keyframe
        stored: StoredArray
        if series.dataoffset is None:
            stored = _Segments(blob, series, stack)
        else:
            dtype = series.dtype.newbyteorder(file.byteorder)
            stored = ContiguousArray(blob, series.dataoffset, (*stack, *page.shaped), dtype)
        image = _Tiff(stored, axes)
        if len(axes) == 3 and not stack and page.samplesperpixel <= (4 if page.photometric != _GREY else 1):
            image.colour_model, image.colours = _MODELS.get(page.photometric), page.colormap
        if page.photometric in _AS_STORED:
            image.caveats += (_AS_STORED[page.photometric],)
        if page.tags.valueof(_ORIENTATION, 1) != 1:
            image.caveats += ("is a TIFF that states a rotation; it is read as stored",)
        if len(file.series) > 1:
            image.caveats += ("holds images of several shapes, and only the first is read",)
        image.other_metadata = ("the tags of TIFF files",)
    return image


def load(file: Any, name: str) -> Array:
    """The baseline."""
    with require("tifffile", "images").TiffFile(file) as opened:
        series = opened.series[0]
        stack, axes = _layout(series)
        return Rearranged.shown(series.asarray().reshape(*stack, *series.keyframe.shaped), axes)
