"""A window of an item's last two axes, resized. Only the pixels that a read needs are asked of the item."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from iobench.core.items import Array, Box, DType, Shape, box_shape, shift, whole
from iobench.core.resizing import Interpolation
from iobench.formats.base import StoredArray
from iobench.formats.images import jpeg
from iobench.formats.images.colour import InColour
from iobench.formats.images.orientation import stored_box, upright, upright_shape
from iobench.formats.images.pillow import PillowImage, decoding
from iobench.formats.images.resampling import REACH, blend, nearest_indices
from iobench.formats.views import View, layers
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan

_THREADS_FROM_BYTES = 2**15
_WHOLE_FROM_SHARE = 1 / 3
"""From this share of a resized picture, making all of it is quicker, as torch can do that."""


def resized(base: StoredArray, window: Box, sides: Shape, interpolation: Interpolation) -> StoredArray:
    """The window's bounds may be fractions."""
    if interpolation == "nearest":
        return _Nearest(base, window, sides, interpolation)
    stored = base.base if isinstance(base, InColour) else base
    if isinstance(stored, PillowImage) and stored.is_plain_jpeg:
        return _BlendedJpeg(base, window, sides, interpolation, stored)
    return _Blended(base, window, sides, interpolation)


class _Resized(View):
    def __init__(self, base: StoredArray, window: Box, sides: Shape, interpolation: Interpolation) -> None:
        super().__init__(base, base.info._replace(shape=(*base.info.shape[:-2], *sides)))
        self._window, self._sides, self._interpolation = window, sides, interpolation
        self.threads_from_bytes = 0 if base.info.size_bytes >= _THREADS_FROM_BYTES else _THREADS_FROM_BYTES

    @property
    def exact_dtype(self) -> DType:
        return self.info.dtype


class _Nearest(_Resized):
    @functools.cached_property
    def _indices(self) -> list[Array]:
        return list(map(nearest_indices, self._window, self._sides))

    def base_box(self, box: Box) -> Box:
        taken = (indices[part] for indices, part in zip(self._indices, box[-2:]))
        return (*box[:-2], *(slice(int(indices[0]), int(indices[-1]) + 1) for indices in taken))

    def arrange(self, block: Array, box: Box) -> Array:
        rows, columns = (indices[part] for indices, part in zip(self._indices, box[-2:]))
        return np.asarray(block.take(rows - rows[0], -2).take(columns - columns[0], -1))


class _Blended(_Resized):
    def _made(self, box: Box) -> Box:
        """Return the part of the resized picture that is made for a box of it."""
        is_most = math.prod(box_shape(box[-2:])) >= _WHOLE_FROM_SHARE * math.prod(self._sides)
        return whole(self._sides) if is_most else box[-2:]

    def _source(self, made: Box) -> tuple[Box, Box]:
        """Return the part of the window that is resized to this, and the pixels that the filter takes in."""
        parts, pixels = [], []
        for window, axis, side in zip(self._window, made, self._sides):
            step = (window.stop - window.start) / side
            start = window.start + axis.start * step
            stop = window.stop if axis.stop == side else window.start + axis.stop * step
            reach = REACH[self._interpolation] * max(1, step)
            parts.append(slice(start, stop))
            low, high = max(window.start, start - reach), min(window.stop, stop + reach)
            pixels.append(slice(math.floor(low), math.ceil(high)))
        return tuple(parts), tuple(pixels)

    @functools.cached_property
    def _has_alpha(self) -> bool:
        shape = self.info.shape
        is_picture = any(layer.picture.colour_model in ("grey", "RGB") for layer in layers(self.base))
        return is_picture and len(shape) == 3 and shape[0] in (2, 4)

    def base_box(self, box: Box) -> Box:
        leading = whole(self.info.shape[:-2]) if self._has_alpha else box[:-2]
        return (*leading, *self._source(self._made(box))[1])

    def arrange(self, block: Array, box: Box) -> Array:
        part, pixels = self._source(made := self._made(box))
        window, has_alpha = shift(part, pixels), self._has_alpha
        values = blend(block, window, box_shape(made), self._interpolation, has_alpha=has_alpha)
        rows, columns = shift(box[-2:], made)
        return (values[box[0]] if has_alpha else values)[..., rows, columns]


class _BlendedJpeg(_Blended):
    """It is resized as it is stored, and turned upright when it is small."""

    def __init__(
        self, base: StoredArray, window: Box, sides: Shape, interpolation: Interpolation, stored: PillowImage
    ) -> None:
        super().__init__(base, window, sides, interpolation)
        self._stored = stored

    def plan(self, box: Box) -> ReadPlan:
        return ReadPlan(self._stored.plan(box).fetches, functools.partial(self._decode, box))

    def _decode(self, box: Box, fetched: Sequence[Blob], out: Array) -> None:
        data, turn = fetched[0].read(0, fetched[0].size_bytes), self._stored.picture.orientation
        shape = upright_shape(self._stored.info.shape, turn)
        is_whole = out.shape == self.info.shape
        made = box[1:] if is_whole else self._made(box)
        part, pixels = self._source(made)
        if turn > 1:
            part, pixels = stored_box(part, shape, turn), stored_box(pixels, shape, turn)
        sides = upright_shape(box_shape(made), turn)
        with decoding():
            planes = upright(jpeg.resized(data, shape, part, pixels, sides, self._interpolation), turn)
        if not is_whole:
            rows, columns = shift(box[1:], made)
            planes = planes[box[0] if len(planes) > 1 else slice(1), rows, columns]
        out[...] = planes  # grey goes into each colour
