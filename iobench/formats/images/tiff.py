"""TIFF, through tifffile. A region reads only its pages, and of those only its tiles or strips."""

import functools
import io
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from iobench.core.errors import require
from iobench.core.items import Array, Box, Shape, array_info, shift
from iobench.formats.base import Picture, PlannedArray, StoredArray
from iobench.formats.chunked import check_chunks
from iobench.formats.codecs import DEFLATE_RATIO, LZMA_RATIO
from iobench.formats.contiguous import ContiguousArray
from iobench.formats.images import pillow
from iobench.formats.images.orientation import stored_box, upright, upright_shape, valid_orientation
from iobench.formats.images.tiff_pages import SEVERAL, Stack, stack_of
from iobench.formats.views import Rearranged, View
from iobench.storage.base import Blob, as_file
from iobench.storage.plans import ReadPlan

_PAGE_AXES = 5  # planes, depth, height, width, and the samples of a pixel
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_CONVERTED = {(_CMYK, 4, "uint8"), (_CMYK, 4, "uint16"), (_LAB, 3, "uint8")}
_PREMULTIPLIED, _ALPHA = 1, 2
_JPEG, _FAX_AND_OLD_JPEG = 7, (2, 3, 4, 6)
_MOST_RATIOS = {
    1: 1,
    5: 2**12,  # LZW
    8: DEFLATE_RATIO,
    32773: 64,  # PackBits
    32946: DEFLATE_RATIO,
    34925: LZMA_RATIO,
    50000: 2**15,  # zstd
    _JPEG: 2**12,
}
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)(\d)')


def _check_claim(page: Any, blob: Blob) -> None:
    """Tiles that were never written take no room, and a codec for pictures may take next to none."""
    if all(page.databytecounts) and page.compression in _MOST_RATIOS:
        stored_bytes = min(sum(page.databytecounts), blob.size_bytes * len(page.databytecounts))
        samples = page.size // page.samplesperpixel if page.photometric == _YCBCR else page.size
        if samples * np.min(page.bitspersample) // 8 > stored_bytes * _MOST_RATIOS[page.compression]:
            raise EOFError(f"is truncated or corrupt: it is too short for its shape {page.shape}")


class _Segments(PlannedArray):
    """The axes of the stack, and then the five of a page."""

    threads_from_bytes = 2**16

    def __init__(self, blob: Blob, stack: Stack) -> None:
        page = stack.first
        self._blob, self.info = blob, array_info((*stack.shape, *page.shaped), page.dtype)
        self._decode, self._tables, self._fill = page.decode, page.jpegtables, page.nodata
        sides = (
            (page.tiledepth, page.tilelength, page.tilewidth)
            if page.is_tiled
            else (1, page.rowsperstrip, page.imagewidth)
        )
        self.chunks: tuple[int, ...] = (*[1] * len(stack.shape), 1, *sides, page.shaped[-1])
        check_chunks(self.chunks, page.dtype)
        self.codec = None if page.compression == 1 else getattr(page.compression, "name", "unknown").lower()
        self._grid = [-(-size // side) for size, side in zip(self.info.shape, self.chunks)]
        self._per_page = math.prod(self._grid[-_PAGE_AXES:])
        if None in (pages := list(stack.pages)) or any(one.parent is not page.parent for one in pages):
            raise ValueError("has pages that are missing or lie in other files")
        spans = [span for one in pages for span in zip(one.dataoffsets, one.databytecounts)]
        if len(spans) != math.prod(self._grid):
            raise ValueError(f"is corrupt: its tiles or strips do not make up the shape {page.shape}")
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


class _Pages(PlannedArray):
    """Pages that are each read in a way of their own: their channels, the stack's axes, and their sides."""

    def __init__(self, pages: Sequence[StoredArray], stack: Shape) -> None:
        info = pages[0].info
        if len(info.shape) != 3 or any(page.info != info for page in pages):
            raise ValueError(SEVERAL)
        self._pages, self._stack, self.codec = pages, stack, pages[0].codec
        self.info = info._replace(shape=(info.shape[0], *stack, *info.shape[1:]))

    def plan(self, box: Box) -> ReadPlan:
        numbers = np.arange(len(self._pages)).reshape(self._stack)[box[1:-2]]
        plans = [self._pages[number].plan((box[0], *box[-2:])) for number in numbers.ravel().tolist()]

        def decode(fetched: Sequence[Blob], out: Array) -> None:
            for place, plan, blob in zip(np.ndindex(numbers.shape), plans, fetched, strict=True):
                plan.decode([blob], out[:, *place])

        return ReadPlan([fetch for plan in plans for fetch in plan.fetches], decode)


def _palette(colormap: Array) -> Array:
    return np.asarray(colormap.T >> 8, np.uint8)


class _AsSeen(View):
    """As Pillow shows it: upright, and with grey of up to 8 bits running from black to white."""

    def __init__(self, base: StoredArray, levels: Array | None) -> None:
        orientation = base.picture.orientation
        super().__init__(base, base.info._replace(shape=upright_shape(base.info.shape, orientation)))
        self.picture, self._levels = base.picture, levels
        self.chunks = base.chunks and upright_shape(base.chunks, orientation)

    def base_box(self, box: Box) -> Box:
        return stored_box(box, self.base.info.shape, self.picture.orientation)

    def arrange(self, block: Array, box: Box) -> Array:
        return upright(
            block if self._levels is None else self._levels[block.view(np.uint8)], self.picture.orientation
        )


def _orientation(page: Any) -> int:
    stated = page.tags.valueof("Orientation")
    if stated is None and (xmp := page.tags.valueof("XMP")):
        match = _XMP_ORIENTATION.search(xmp.encode() if isinstance(xmp, str) else bytes(xmp))
        stated = match and int(match[1])
    return valid_orientation(stated)


def _levels(page: Any) -> Array | None:
    """Return what each stored value stands for, where that is not itself."""
    if page.photometric not in (_WHITE_IS_ZERO, _GREY) or page.samplesperpixel > 1:
        return None
    if page.dtype == bool:
        return np.array([True, False]) if page.photometric == _WHITE_IS_ZERO else None
    if page.dtype != np.uint8 or (page.photometric, page.bitspersample) == (_GREY, 8):
        return None
    levels = np.linspace(0, 255, 2**page.bitspersample).round().astype(np.uint8)
    return levels[::-1] if page.photometric == _WHITE_IS_ZERO else levels


def _needs_pillow(page: Any) -> bool:
    """Say whether tifffile's values are not yet the picture's, where Pillow knows how to make them so."""
    if page.photometric == _YCBCR:
        return not (page.compression == _JPEG and page.planarconfig == 1)
    if page.photometric in (_CMYK, _LAB):  # Pillow lacks or drops any other inks and depths: they are bands
        return (page.photometric, page.samplesperpixel, page.dtype.name) in _CONVERTED
    if page.compression in _FAX_AND_OLD_JPEG:
        return True
    is_premultiplied = page.extrasamples[:1] == (_PREMULTIPLIED,)
    return bool(is_premultiplied and page.dtype == np.uint8 and len(page.extrasamples) == 1)


def _colour_model(page: Any) -> str | None:
    if page.photometric in (_RGB, _YCBCR):
        return "RGB"
    if page.samplesperpixel > 1 and page.extrasamples not in ((_ALPHA,), (_PREMULTIPLIED,)):
        return None  # bands
    return {_WHITE_IS_ZERO: "grey", _GREY: "grey", _PALETTE: "palette"}.get(page.photometric)


def _axes(stack: Stack) -> list[int]:
    """Return which of the stack's and the page's axes the item has, channels first."""
    count = len(stack.shape)
    planes, depth, height, width, samples = range(count, count + _PAGE_AXES)
    sizes = (*stack.shape, *stack.first.shaped)
    before = [axis for axis in (planes, samples, *range(count), depth) if sizes[axis] > 1]
    return [*(before or [planes]), height, width]


def _long_axes(shape: Shape) -> list[int]:
    *before, height, width = range(len(shape))
    return [*([axis for axis in before if shape[axis] > 1] or [0]), height, width]


def _describe_alike(blob: Blob, stack: Stack, offset: int | None) -> StoredArray:
    page, axes = stack.first, _axes(stack)
    _check_claim(page, blob)
    stored: StoredArray
    if offset is None:
        stored = _Segments(blob, stack)
    else:
        dtype = page.dtype.newbyteorder(page.parent.byteorder)
        stored = ContiguousArray(blob, offset, (*stack.shape, *page.shaped), dtype)
    image = Rearranged(stored, axes)
    model = _colour_model(page) if math.prod(stack.shape) == page.imagedepth == 1 else None
    palette = functools.partial(_palette, page.colormap) if model == "palette" else None
    image.picture, levels = Picture(model, _orientation(page), palette), _levels(page)
    return image if image.picture.orientation < 2 and levels is None else _AsSeen(image, levels)


def _describe_page(blob: Blob, frame: Any) -> StoredArray:
    page = frame.aspage()
    if not _needs_pillow(page):
        return _describe_alike(blob, Stack((), [page], page), page.dataoffsets[0] if page.is_final else None)
    _check_claim(page, blob)
    if page.is_subifd or page.imagedepth > 1:
        raise ValueError("is a TIFF whose colours only Pillow converts, in a layout that it does not read")
    return pillow.PillowImage(blob, page.index)


def _open(file: Any, **options: Any) -> Any:
    return require("tifffile", "images").TiffFile(file, **options)


def describe(blob: Blob) -> StoredArray:
    with _open(as_file(blob), name=blob.path, _multifile=False) as file:
        stack = stack_of(file)
        if stack.first.dtype is None:
            raise ValueError("is a TIFF with a kind of sample that tifffile does not read")
        if stack.series is not None and not _needs_pillow(stack.first):
            image = _describe_alike(blob, stack, stack.series.dataoffset)
        elif len(stack.pages) != math.prod(stack.shape):
            raise ValueError("has pages that are missing or lie in other files")
        elif len(stack.pages) == 1:
            image = _describe_page(blob, stack.first)
        else:
            pages = _Pages([_describe_page(blob, page) for page in stack.pages], stack.shape)
            image = Rearranged(pages, _long_axes(pages.info.shape))
    image.other_metadata = ("the tags of TIFF files",)
    return image


def load(file: Any, name: str) -> Array:
    """The baseline."""
    with _open(file) as opened:
        stack = stack_of(opened)
        if _needs_pillow(stack.first):
            opened.filehandle.seek(0)
            data = opened.filehandle.read()  # given a path, Pillow maps a turned page with its sides swapped
            pages = np.stack([pillow.load(io.BytesIO(data), name, page.index) for page in stack.pages], 1)
            pages = pages.reshape(len(pages), *stack.shape, *pages.shape[2:])
            return Rearranged.shown(pages, _long_axes(pages.shape))
        if stack.series is None:
            values = np.stack([page.asarray() for page in stack.pages])
        else:
            values = stack.series.asarray()
        return Rearranged.shown(values.reshape(*stack.shape, *stack.first.shaped), _axes(stack))
