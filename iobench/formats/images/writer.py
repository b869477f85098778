"""Writing a picture file again with fewer pixels, in its own format, mode and orientation."""

import io
from typing import Any, NamedTuple

import numpy as np

from iobench.core.errors import require
from iobench.core.items import whole
from iobench.core.resizing import Size, resized_sides
from iobench.formats.base import StoredArray
from iobench.formats.images.masks import holds_classes, looks_like_lossy_mask, looks_like_mask
from iobench.formats.images.orientation import ORIENTATION_TAG, upright_shape
from iobench.formats.images.pillow import open_image
from iobench.formats.images.resampling import resized_image
from iobench.formats.writing import Target

_WRITTEN = ("AVIF", "BMP", "DIB", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "QOI", "TGA", "TIFF", "WEBP")
_SPARE_PIXELS = 3
"""Decoded for each resized one, along an axis. With so many, a reduced scale hardly shows."""
_FULL_COLOUR_FROM_QUALITY = 95


class PictureTreeTarget(Target):
    name = format_name = "images"
    suffix = ""
    keeps_bytes = True

    def check_installed(self) -> None:
        require("PIL.Image", "images")


class Smaller(NamedTuple):
    data: bytes
    is_mask: bool
    distance: float
    """The mean difference, out of 255, that encoding has made to the resized pixels."""


class CannotResize(Exception):
    """Pillow would lose a part of the picture, or cannot write it."""


def _open(data: bytes, array: StoredArray) -> Any:
    try:
        image = open_image(io.BytesIO(data))
    except ValueError:
        raise CannotResize("Pillow does not read it") from None
    if image.format not in (*_WRITTEN, "MPO"):
        raise CannotResize(f"iobench does not write {image.format}")
    shape, dtype, _ = array.info
    pixel = np.asarray(require("PIL.Image", "images").new(image.mode, (1, 1)))
    if len(shape) != 3 or shape[0] > pixel.size or dtype.itemsize > pixel.itemsize:
        raise CannotResize(f"Pillow cannot hold all of {dtype} {shape}")
    if image.format == "TIFF" and dtype.kind == "i" and dtype.itemsize == 1:
        raise CannotResize(f"Pillow misreads {dtype}")
    return image


def _is_lossy(format: str, data: bytes) -> bool:
    return format in ("JPEG", "AVIF") or (format == "WEBP" and b"VP8L" not in data[:4096])


def _options(image: Any, format: str, quality: int | None, orientation: int) -> dict[str, Any]:
    """A quality of `None` asks for no loss, or for the least."""
    options = {name: image.info[name] for name in ("icc_profile", "transparency") if name in image.info}
    if orientation and format != "TIFF":  # which Pillow has turned
        (exif := require("PIL.Image", "images").Exif())[ORIENTATION_TAG] = orientation
        options["exif"] = exif
    if format == "WEBP" and quality is None:
        options |= {"lossless": True, "exact": True}
    elif format in ("JPEG", "AVIF", "WEBP"):
        options["quality"] = quality or 100
        options["subsampling"] = "4:4:4" if options["quality"] >= _FULL_COLOUR_FROM_QUALITY else "4:2:0"
    elif format == "TIFF":
        options["compression"] = "raw" if image.info.get("compression") == "raw" else "tiff_adobe_deflate"
    elif format == "GIF":
        options["optimize"] = False  # or the palette's indices would change
    return options


def smaller(
    data: bytes, array: StoredArray, size: Size, quality: int, *, is_named_mask: bool
) -> Smaller | None:
    """Return `None` for a picture that is small enough. `array` describes it."""
    upright, orientation = array.info.shape[-2:], array.picture.orientation
    sides = resized_sides(upright, size)
    if sides == upright or (isinstance(size, int) and min(upright) < size):
        return None
    image = _open(data, array)
    format = "JPEG" if image.format == "MPO" else image.format
    is_lossy = _is_lossy(format, data)
    if format != "TIFF":
        sides = upright_shape(sides, orientation)  # type: ignore[assignment]
    is_mask = holds_classes(array) or (is_named_mask and not is_lossy)
    reduced = (
        None if is_named_mask else image.draft(None, tuple(_SPARE_PIXELS * side for side in sides[::-1]))
    )
    image.load()
    if not is_mask and (is_named_mask or not is_lossy):
        values = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        is_mask = looks_like_lossy_mask(values) if is_lossy else looks_like_mask(values)
    window = whole(reduced[1][:1:-1] if reduced else image.size[::-1])
    result = resized_image(image, window, sides, "nearest" if is_mask else "bilinear")
    options = _options(image, format, quality if is_lossy and not is_mask else None, orientation)
    result.info.clear()
    result.save(stream := io.BytesIO(), format, **options)
    before, after = (np.asarray(each) for each in (result, open_image(stream)))
    if not is_lossy and not np.array_equal(before, after, equal_nan=before.dtype.kind == "f"):
        raise CannotResize(f"Pillow would change the values of this {format} file")
    is_comparable = is_lossy and before.shape == after.shape  # WebP drops an alpha that is all opaque
    distance = (np.maximum(before, after) - np.minimum(before, after)).mean() if is_comparable else 0
    return Smaller(stream.getvalue(), is_mask, float(distance))
