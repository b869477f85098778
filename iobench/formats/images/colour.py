"""Grey, palette and transparent images among colour ones, as the RGB that lets them share a batch."""

import functools
from collections.abc import Iterable

import numpy as np

from iobench.core.items import Array, Box, DType, Info, box_shape
from iobench.formats.base import StoredArray
from iobench.formats.views import View


class InColour(View):
    def __init__(self, base: StoredArray) -> None:
        # Pillow has no mode for deep values in several channels, and so no rule to follow.
        is_deep_colour = base.picture.colour_model != "palette" and base.info.shape[0] > 1
        dtype = base.info.dtype if is_deep_colour else np.dtype(np.uint8)
        super().__init__(base, Info((3, *base.info.shape[1:]), dtype))

    @functools.cached_property
    def _colours(self) -> Array:
        assert self.base.picture.palette
        return self.base.picture.palette()

    def base_box(self, box: Box) -> Box:
        return box if self.base.picture.colour_model == "RGB" else (slice(0, 1), *box[1:])

    def arrange(self, block: Array, box: Box) -> Array:
        if self.base.picture.colour_model == "palette":
            return np.asarray(self._colours.T[box[0]][:, block[0].astype(np.intp)])
        if block.dtype == bool:
            block = block * np.uint8(255)
        elif block.dtype != self.info.dtype:
            block = np.clip(np.nan_to_num(block.astype(np.float32)), 0, 255).astype(np.uint8)
        return np.broadcast_to(block, box_shape(box))

    @property
    def exact_dtype(self) -> DType:
        return self.info.dtype


def in_colour(array: StoredArray) -> StoredArray:
    """Return what Pillow's `convert("RGB")` makes of a picture, which clips deep grey to 8 bits."""
    return InColour(array) if array.picture.colour_model and array.info.shape[0] != 3 else array


def is_clipped(array: StoredArray) -> bool:
    return isinstance(array, InColour) and array.base.info.dtype.itemsize > array.info.dtype.itemsize


def need_colour(arrays: Iterable[StoredArray], *, shows_pictures: bool = False) -> bool:
    """Masks, which are all grey or palettes, and a set that is all RGBA, stay as they are."""
    channels = set()
    for array in arrays:
        if array.picture.colour_model:
            channels.add(array.info.shape[0])
        if 3 in channels or len(channels) > 1 or (shows_pictures and array.picture.colour_model == "palette"):
            return True
    return False
