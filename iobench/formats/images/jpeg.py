"""Decoding no more of a JPEG than a resized window needs: no row below it, and no finer a scale."""

import contextlib
import functools
import io
import math
from typing import Any

import numpy as np

from iobench.core.errors import require
from iobench.core.items import Array, Box, Shape, box_shape, shift
from iobench.core.resizing import Interpolation
from iobench.formats.images.pillow import open_image
from iobench.formats.images.resampling import REACH, blend, resized_image

_SCALES = (8, 4, 2)
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_BEFORE_FRAMES = (0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))
_END = b"\xff\xd9"
_CONTEXT_ROWS = 4
"""Of the decoded picture: a row's colours are interpolated from those below it."""
_MOST_DISTANCE = 1.5
_DISTANCE_PER_ROUGHNESS = 1 / 3
"""Fitted to photos, patterns and noise, where a decoded pixel is as large as a resized one."""


@functools.cache
def _imagecodecs() -> Any:
    return require("imagecodecs", "images")


def _height_at(data: bytes) -> int | None:
    """Return where the frame's header states its height, unless that header is unusual."""
    at = 2
    while at + 9 < len(data) and data[at] == 0xFF:
        if data[at + 1] in _HUFFMAN_FRAMES:
            return at + 5
        if data[at + 1] not in _BEFORE_FRAMES:
            break
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None


def _ending_after(data: bytes, rows: int) -> bytes:
    """A decoder that is told of fewer rows skips the others' bytes, and would not miss them."""
    at = _height_at(data) if data.endswith(_END) else None
    if at is None or rows >= int.from_bytes(data[at : at + 2]):
        return data
    return b"".join((data[:at], rows.to_bytes(2), memoryview(data)[at + 2 :]))


def _load(data: bytes, scale: int) -> Any:
    image = open_image(io.BytesIO(data), ("JPEG",))
    size = tuple(-(-side // scale) for side in image.size)
    image.draft(None, (image.width // scale, image.height // scale))
    image.decodermaxblock = len(data)  # one call, during which other threads run
    image.load()
    assert image.size == size
    return image


def _decode(data: bytes, channels: int) -> Array:
    """imagecodecs gives Pillow's pixels in less time, but fills a truncated file with grey."""
    pixels = None
    if data.endswith(_END):
        codecs = _imagecodecs()
        with contextlib.suppress(codecs.Jpeg8Error):  # Pillow's verdict counts
            pixels = codecs.jpeg8_decode(data, outcolorspace="RGB" if channels == 3 else "GRAYSCALE")
    if pixels is None:
        pixels = np.asarray(_load(data, 1))
    return pixels.reshape(*pixels.shape[:2], channels).transpose(2, 0, 1)


def _planes(image: Any) -> Array:
    bands = b"".join(image.tobytes("raw", band) for band in image.mode)
    return np.frombuffer(bands, np.uint8).reshape(-1, image.height, image.width)


def _roughness(planes: Array) -> float:
    """Return the mean second difference between neighbours, along some rows and columns."""
    if min(planes.shape[1:]) < 3:
        return math.inf
    across = np.diff(planes[:, ::8].astype(np.int16), 2, 2)
    down = np.diff(planes[:, :, ::8].astype(np.int16), 2, 1)
    return float(np.abs(across).mean() + np.abs(down).mean()) / 2


def resized(
    data: bytes, shape: Shape, window: Box, pixels: Box, sides: Shape, interpolation: Interpolation
) -> Array:
    """Resize a window of the picture as it is stored. `pixels` is what the filter takes in at full scale.

    A reduced scale blurs fine detail, so a picture that has much of it is decoded again at a finer one.
    """
    steps = [(axis.stop - axis.start) / side for axis, side in zip(window, sides)]
    planes, roughness = None, 0.0
    for scale in _SCALES:
        spare = min(steps) / scale
        if spare < 1 or _DISTANCE_PER_ROUGHNESS * roughness > _MOST_DISTANCE * spare**1.5:
            continue
        rows = math.ceil(window[0].stop + REACH[interpolation] * steps[0]) + _CONTEXT_ROWS * scale
        reduced = tuple(slice(axis.start / scale, axis.stop / scale) for axis in window)
        image = _load(_ending_after(data, rows), scale)
        planes = _planes(resized_image(image, reduced, sides, interpolation))
        roughness = _roughness(planes)
        if _DISTANCE_PER_ROUGHNESS * roughness <= _MOST_DISTANCE * spare**1.5:
            return planes
    values = _decode(_ending_after(data, pixels[0].stop + _CONTEXT_ROWS), shape[0])[:, *pixels]
    if values.shape[1:] != box_shape(pixels):
        raise ValueError(f"is corrupt: it does not decode to the shape {shape} that it states")
    return blend(values, shift(window, pixels), sides, interpolation, has_alpha=False)
