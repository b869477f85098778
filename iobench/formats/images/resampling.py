"""Resizing the last two axes of an array to the values that Pillow gives."""

import math
from typing import Any

import numpy as np

from iobench.core.errors import require
from iobench.core.items import Array, Box, Shape, whole
from iobench.core.resizing import Interpolation

REACH = {"bilinear": 1, "bicubic": 2}
"""How many pixels to each side a filter takes in, of the coarser of the two pictures."""
_WITH_ALPHA = {2: "LA", 4: "RGBA"}


def nearest_indices(window: slice, count: int) -> Array:
    """The steps are added up as Pillow does, so that a tie between two pixels falls the same way."""
    steps = np.full(count, (window.stop - window.start) / count)
    steps[0] = window.start + steps[0] / 2
    return steps.cumsum().astype(np.intp).clip(max=math.ceil(window.stop) - 1)


def resized_image(image: Any, window: Box, sides: Shape, interpolation: Interpolation) -> Any:
    rows, columns = window
    method = require("PIL.Image", "images").Resampling[interpolation.upper()]
    return image.resize(sides[::-1], method, (columns.start, rows.start, columns.stop, rows.stop))


def blend(
    values: Array, window: Box, sides: Shape, interpolation: Interpolation, *, has_alpha: bool
) -> Array:
    """Resize a window, whose bounds may be fractions, with antialiasing. Pixels beside it count too."""
    planes = values.reshape(-1, *values.shape[-2:])
    if values.dtype == np.uint8 and has_alpha:  # a transparent pixel gives its neighbours no colour
        pillow = require("PIL.Image", "images")
        image = pillow.merge(_WITH_ALPHA[len(planes)], list(map(pillow.fromarray, planes)))
        result = np.asarray(resized_image(image, window, sides, interpolation)).transpose(2, 0, 1)
    elif values.dtype == np.uint8 and window == whole(values.shape[-2:]):
        result = blend_bytes(planes, sides, interpolation)
    else:
        result = np.stack([_blend_plane(plane, window, sides, interpolation) for plane in planes])
    return result.reshape(*values.shape[:-2], *sides)


def blend_bytes(planes: Array, sides: Shape, interpolation: Interpolation) -> Array:
    """torch takes a third of Pillow's time, least of all where a pixel's channels lie together."""
    import torch

    if planes.shape[1:] == sides:
        return planes
    if planes.strides[0] == 1:  # numpy copies here, as torch would start threads of its own for it
        pixels = planes.transpose(1, 2, 0).copy()
        batch = pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2)
    else:
        batch = np.ascontiguousarray(planes)[np.newaxis]
    resized = torch.nn.functional.interpolate(
        torch.from_numpy(batch), sides, None, interpolation, antialias=True
    )
    return resized.numpy()[0]  # type: ignore[no-any-return]


def _blend_plane(plane: Array, window: Box, sides: Shape, interpolation: Interpolation) -> Array:
    dtype = plane.dtype
    image = require("PIL.Image", "images").fromarray(plane if dtype == np.uint8 else plane.astype(np.float32))
    result = np.asarray(resized_image(image, window, sides, interpolation))
    if dtype.kind == "b":
        return result >= 0.5
    if dtype.kind in "iu" and dtype != np.uint8:
        result = np.rint(result, dtype=np.float64).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return result.astype(dtype, copy=False)
