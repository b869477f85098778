"""The pictures that Pillow decodes, which it does whole."""

import functools
import io
import math
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from iobench.core.errors import require
from iobench.core.hints import option
from iobench.core.items import Array, Box, Info
from iobench.formats.base import Picture, PlannedArray
from iobench.formats.codecs import DEFLATE_RATIO
from iobench.formats.images import png
from iobench.formats.images.orientation import ORIENTATION_TAG, upright, upright_shape, valid_orientation
from iobench.storage.base import Blob, as_file
from iobench.storage.plans import ReadPlan
from iobench.system.descriptors import after_fork
from iobench.system.limits import usable_cpus

# Pillow recognises these, and leaves them to a further program or to nobody.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_SETTLED_BY_LOADING = ("BLP", "CUR", "ICNS", "ICO", "IPTC", "PCD")
_LOSSY = ("AVIF", "JPEG", "MPO", "WEBP")
_SERVED_MODES = {"La": "LA", "RGBa": "RGBA", **dict.fromkeys(("CMYK", "HSV", "LAB", "RGBX", "YCbCr"), "RGB")}
_DTYPES = {"1": "bool", "I": "int32", "F": "float32", **{f"I;16{order}": "uint16" for order in ("", *"BLN")}}
# Shared, as tens of thousands of images may be kept.
_PICTURES = {(model, turn): Picture(model, turn) for model in ("RGB", "grey") for turn in range(9)}
_TURNS = (
    "FLIP_LEFT_RIGHT",
    "ROTATE_180",
    "FLIP_TOP_BOTTOM",
    "TRANSPOSE",
    "ROTATE_270",
    "TRANSVERSE",
    "ROTATE_90",
)
_MOST_PIXELS_PER_BYTE = {"raw": 8, "zip": 8 * DEFLATE_RATIO, "jpeg": 8 * 64}
"""By decoder. A pixel takes at least one bit, and so does a block of a JPEG with Huffman codes."""
_ARITHMETIC_JPEG = re.compile(rb"\xff[\xc9\xca]")
_NETPBM = re.compile(rb"\s*P[1-6fF]\s")
_FITS_BLOCK_BYTES = 2880
_TIFF_WIDTH, _TIFF_HEIGHT = 256, 257
_HEAD_BYTES = 2048


@functools.cache
def _pillow() -> Any:
    return require("PIL.Image", "images")


@functools.cache
def decoding() -> threading.Semaphore:
    """Entered to decode. Of the many threads that wait for slow storage, each could hold a whole photo."""
    return threading.Semaphore(usable_cpus() + 1)


after_fork(decoding.cache_clear)


def open_image(file: Any, formats: tuple[str, ...] | None = None) -> Any:
    try:
        image = _pillow().open(file, formats=formats)
    except _pillow().UnidentifiedImageError:
        raise ValueError("is not an image that Pillow reads, or is corrupt") from None
    if image.format in _NOT_DECODED:
        raise ValueError(f"is {image.format}, which Pillow does not decode by itself")
    return image


def _header(blob: Blob, head: bytes) -> Any:
    """Most JPEG headers are short, and a file object costs as much as parsing one."""
    if head.startswith(b"\xff\xd8") and b"\xff\xda" in head:
        try:
            return open_image(io.BytesIO(head), ("JPEG",))
        except (OSError, ValueError):
            pass
    return open_image(as_file(blob))


def _orientation(image: Any) -> int:
    try:  # a PNG's own `getexif` would decode it
        return valid_orientation(_pillow().Image.getexif(image).get(ORIENTATION_TAG))
    except (SyntaxError, TypeError, ValueError, struct.error):  # viewers ignore broken EXIF too
        return 0


def _holds_more(image: Any, blob: Blob) -> bool:
    """Say whether there are further pictures, other than a photo's previews or a drawing's layers."""
    if image.format == "MPO":
        kinds = (entry["Attribute"]["MPType"] for entry in image.mpinfo[0xB002])
        return blob.path.lower().endswith(".mpo") or any(kind.startswith("Multi-Frame") for kind in kinds)
    if image.format in ("PPM", "FITS") and image.tile[0][0] == "raw":
        bits = {"1": 1, "L": 8, "RGB": 24, "F": 32}.get(image.mode, 16)
        end: int = image.tile[0][2] + -(-image.width * bits // 8) * image.height
        if image.format == "FITS":
            return blob.size_bytes - end >= _FITS_BLOCK_BYTES
        return end < blob.size_bytes and bool(_NETPBM.match(blob.head(8, end)))
    return image.format != "PSD" and getattr(image, "is_animated", False)


def _check_header(image: Any, blob: Blob, head: bytes) -> None:
    decoder = image.tile[0][0] if getattr(image, "tile", None) else None
    is_too_short = (
        math.prod(image.size) > _MOST_PIXELS_PER_BYTE.get(decoder or "", math.inf) * blob.size_bytes
    )
    if is_too_short and not (decoder == "jpeg" and _ARITHMETIC_JPEG.search(head)):
        raise EOFError(
            f"is truncated or corrupt: it is too short for {image.width:,} x {image.height:,} pixels"
        )
    if image.format == "FITS" and image.mode != "L":
        raise ValueError("is a FITS image of more than 8 bits, which Pillow does not scale; save it as npy")
    if _holds_more(image, blob):
        raise ValueError(
            "is an animation, or holds several pictures; write its frames to files of their own or to a "
            f"TIFF stack, or leave it out with {option('exclude')}"
        )


def _as_served(image: Any, orientation: int) -> Any:
    if image.mode in _SERVED_MODES:
        image = image.convert(_SERVED_MODES[image.mode])
    return image.transpose(_pillow().Transpose[_TURNS[orientation - 2]]) if orientation > 1 else image


def _channels_first(image: Any) -> Array:
    values = np.asarray(image)
    if values.dtype == bool:  # Pillow's true is the byte 255, which torch would count as such
        values = values.view(np.uint8) > 0
    return values[np.newaxis] if values.ndim == 2 else values.transpose(2, 0, 1)


def _open_page(file: Any, formats: tuple[str, ...], page: int | None) -> Any:
    image = open_image(file, formats)
    if page:
        image.seek(page)
    return image


def _palette(blob: Blob, formats: tuple[str, ...], page: int | None) -> Array:
    colours = np.array(_open_page(as_file(blob), formats, page).getpalette("RGB"), np.uint8).reshape(-1, 3)
    return np.pad(colours, ((0, 256 - len(colours)), (0, 0)))


class PillowImage(PlannedArray):
    """A picture, or one page of a TIFF."""

    seekable = False
    threads_from_bytes = 2**15

    def __init__(self, blob: Blob, page: int | None = None) -> None:
        if not blob.size_bytes:
            raise EOFError("is empty")
        image = _header(blob, head := blob.head(_HEAD_BYTES))
        self._blob, self._page = blob, page
        self._formats = ("JPEG" if image.format == "MPO" else image.format,)
        self.codec, self.lossy = image.format.lower(), image.format in _LOSSY
        self.is_plain_jpeg = self._formats == ("JPEG",) and image.mode in ("L", "RGB")
        if page is None:
            _check_header(image, blob, head)
        else:
            image.seek(page)
        is_png = image.format == "PNG"
        self._deep_channels = png.deep_channels(head) if is_png else 0
        if image.format in _SETTLED_BY_LOADING or (is_png and png.has_late_exif(blob, image.tile[0][2])):
            image.load()
        orientation = _orientation(image)
        mode = _SERVED_MODES.get(image.mode, image.mode)
        channels = self._deep_channels or _pillow().getmodebands(mode)
        # Pillow turns a TIFF by itself, as it loads it.
        self._turn = orientation if page is None else 0
        shape = (channels, image.height, image.width)
        if page is not None:
            shape = (channels, image.tag_v2[_TIFF_HEIGHT], image.tag_v2[_TIFF_WIDTH])
        dtype = "uint16" if self._deep_channels else _DTYPES.get(mode, "uint8")
        self.info = Info(upright_shape(shape, orientation), np.dtype(dtype))
        if mode in ("P", "PA"):
            palette = functools.partial(_palette, blob, self._formats, page)
            self.picture = Picture("palette", orientation, palette)
            self.other_metadata = ("the palettes of images",)
        else:
            self.picture = _PICTURES["RGB" if channels > 2 else "grey", orientation]

    def plan(self, box: Box) -> ReadPlan:
        return ReadPlan([(self._blob, (0,), self._blob.size_bytes)], functools.partial(self._decode, box))

    def _decode(self, box: Box, fetched: Sequence[Blob], out: Array) -> None:
        data = fetched[0].read(0, self._blob.size_bytes)
        with decoding():
            self._fill(data, box, out)

    def _fill(self, data: bytes, box: Box, out: Array) -> None:
        channels, rows, columns = box
        if self.codec == "png":
            png.check_chunks(data)
        if self._deep_channels:
            values = _channels_first(require("imagecodecs", "images").png_decode(data))
            out[...] = upright(values, self._turn)[box]
            return
        image = _open_page(io.BytesIO(data), self._formats, self._page)
        image.decodermaxblock = len(data)  # one call, during which other threads run
        image.load()
        image = _as_served(image, self._turn)
        if (len(image.getbands()), image.height, image.width) != self.info.shape:
            raise ValueError(f"is corrupt: it does not decode to the shape {self.info.shape} that it states")
        if out.shape[1:] != self.info.shape[1:]:
            image = image.crop((columns.start, rows.start, columns.stop, rows.stop))
        if image.mode not in ("RGB", "RGBA"):
            out[...] = _channels_first(image)[channels]
            return
        for plane, band in zip(out, image.mode[channels]):  # several times as fast as numpy's transposing
            plane[...] = np.frombuffer(image.tobytes("raw", band), np.uint8).reshape(plane.shape)


def load(file: Any, name: str, page: int = 0) -> Array:
    """The baseline."""
    with open_image(file) as image:
        if page:
            image.seek(page)
        image.load()
        return _channels_first(_as_served(image, _orientation(image)))
