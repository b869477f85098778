"""JPEG, PNG, WebP and BMP, which are decoded whole."""

import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from iobench.core.errors import require
from iobench.core.items import Array, Box, Info
from iobench.formats.base import PlannedArray
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan

# Pillow has others, and some of those run further programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF")
_DTYPES = {"1": np.dtype(bool), "I;16": np.dtype(np.uint16), "I": np.dtype(np.int32)}
_BYTE = np.dtype(np.uint8)
_MODELS = {"1": "grey", "L": "grey", "LA": "grey", "I;16": "grey", "I": "grey", "P": "palette"}
_ORIENTATION = 0x0112
_TURNS = dict(
    enumerate(
        (
            "FLIP_LEFT_RIGHT",
            "ROTATE_180",
            "FLIP_TOP_BOTTOM",
            "TRANSPOSE",
            "ROTATE_270",
            "TRANSVERSE",
            "ROTATE_90",
        ),
        2,
    )
)
_DEEP_PNG_CHANNELS = {b"\x10\2": 3, b"\x10\4": 2, b"\x10\6": 4}
_HEAD_BYTES = 2048


@functools.cache
def _pillow() -> Any:
    return require("PIL.Image", "images")


def _open(file: Any) -> Any:
    try:
        return _pillow().open(file, formats=_FORMATS)
    except _pillow().UnidentifiedImageError:
        raise ValueError("is not an image that iobench reads, or is corrupt") from None


def _orientation(image: Any) -> int:
    """Pillow's own `getexif` would decode a whole PNG."""
    if not (data := image.info.get("exif")):
        return 1
    exif = _pillow().Exif()
    try:
        exif.load(data)
        return int(exif.get(_ORIENTATION, 1))
    except (SyntaxError, TypeError, ValueError):  # viewers ignore broken EXIF too
        return 1


def _upright(image: Any, orientation: int) -> Any:
    image = image.convert("RGB") if image.mode == "CMYK" else image
    return image.transpose(_pillow().Transpose[_TURNS[orientation]]) if orientation in _TURNS else image


def _channels_first(values: Array) -> Array:
    return values[np.newaxis] if values.ndim == 2 else values.transpose(2, 0, 1)


class PillowImage(PlannedArray):
    seekable = False
    threads_from_bytes = 2**15

    def __init__(self, blob: Blob, head: bytes) -> None:
        if not blob.size_bytes:
            raise EOFError("is empty")
        image = self._header(blob)
        self._blob, self.codec, self.lossy = (
            blob,
            image.format.lower(),
            image.format in ("JPEG", "MPO", "WEBP"),
        )
        # Pillow would cut these to 8 bits.
        self._deep_channels = _DEEP_PNG_CHANNELS.get(head[24:26], 0) if image.format == "PNG" else 0
        self._orientation = 1 if self._deep_channels else _orientation(image)
        channels = self._deep_channels or (3 if image.mode == "CMYK" else len(image.getbands()))
        sides = image.size if 5 <= self._orientation <= 8 else image.size[::-1]
        self.info = Info(
            (channels, *sides), _DTYPES.get("I;16" if self._deep_channels else image.mode, _BYTE)
        )
        self.colour_model = "grey" if channels == 2 else _MODELS.get(image.mode, "RGB")
        if self.colour_model == "palette":
            self.other_metadata = ("the palettes of images",)
        if image.format != "MPO" and getattr(image, "is_animated", False):
            self.caveats = ("is animated, and only its first frame is read",)

    @staticmethod
    def _header(blob: Blob) -> Any:
        """Most JPEG headers are short, and a file object costs as much as parsing one."""
        if (head := blob.head(_HEAD_BYTES)).startswith(b"\xff\xd8") and b"\xff\xda" in head:
            try:
                return _open(io.BytesIO(head))
            except (OSError, ValueError):
                pass
        return _open(blob.file())

    def palette(self) -> Array:
        colours = np.array(_open(self._blob.file()).getpalette("RGB"), np.uint8).reshape(-1, 3)
        return np.pad(colours, ((0, 256 - len(colours)), (0, 0)))

    def plan(self, box: Box) -> ReadPlan:
        return ReadPlan([(self._blob, (0,), self._blob.size_bytes)], functools.partial(self._decode, box))

    def _decode(self, box: Box, fetched: Sequence[Blob], out: Array) -> None:
        data, (channels, rows, columns) = fetched[0].read(0, self._blob.size_bytes), box
        if self._deep_channels:
            out[...] = _channels_first(require("imagecodecs", "images").png_decode(data))[box]
            return
        image = _open(io.BytesIO(data))
        image.decodermaxblock = len(data)  # one call, during which other threads run
        image = _upright(image, self._orientation)
        if out.shape[1:] != self.info.shape[1:]:
            image = image.crop((columns.start, rows.start, columns.stop, rows.stop))
        if image.mode not in ("RGB", "RGBA"):
            out[...] = _channels_first(np.asarray(image))[channels]
            return
        for plane, band in zip(out, image.mode[channels]):  # several times as fast as numpy's transposing
            plane[...] = np.frombuffer(image.tobytes("raw", band), np.uint8).reshape(plane.shape)


def load(file: Any, name: str) -> Array:
    """The baseline."""
    with _open(file) as image:
        return _channels_first(np.asarray(_upright(image, _orientation(image))))
