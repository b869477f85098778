"""A cell that holds a file, decoded as its feature in `datasets` says."""

import functools
import io
from typing import Any

from iobench.core.errors import Error, require
from iobench.formats.audio.adapted import adapt
from iobench.formats.base import HeaderFormat, StoredArray
from iobench.formats.item_formats import item_formats
from iobench.storage.base import Blob
from iobench.storage.parts import Extracted

HEAD_BYTES = 16
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


@functools.cache
def _formats() -> dict[str, HeaderFormat]:
    return {format.name: format for format in item_formats() if isinstance(format, HeaderFormat)}


def marked_format(head: bytes) -> HeaderFormat | None:
    """Return the format that a file's first bytes name."""
    known = _formats()
    if head[8:12] == b"WEBP":
        return known["webp"]
    if head.startswith(b"BM") and head[6:10] == bytes(4):  # too short a mark by itself
        return known["bmp"]
    marked = next((format for format in known.values() if head.startswith(format.magic)), None)
    return marked or (known["m4a"] if head[4:8] == b"ftyp" else None)


def format_of_cell(head: bytes, feature: dict[str, Any]) -> HeaderFormat:
    """Not all audio and pictures have a mark, but each of their formats reads the others by content."""
    is_picture = feature.get("_type") == "Image" or head.startswith(b"BM")
    return marked_format(head) or _formats()["bmp" if is_picture else "mp3"]


def in_mode(data: bytes, mode: str) -> bytes:
    with require("PIL.Image", "images").open(io.BytesIO(data)) as picture:
        if picture.mode == mode:
            return data
        converted = require("PIL.ImageOps", "images").exif_transpose(picture).convert(mode)
    converted.info.clear()
    converted.save(stream := io.BytesIO(), "PNG" if mode in _PNG_MODES else "TIFF", compress_level=0)
    return stream.getvalue()


def as_decoded(cell: Blob, feature: dict[str, Any]) -> Blob:
    """Return a file that reads as the picture which an Image feature with a mode gives."""
    if (mode := feature.get("mode")) and feature.get("decode", True):
        return Extracted(cell, cell.path, lambda: in_mode(cell.read(0, cell.size_bytes), mode))
    return cell


def describe_stored(cell: Blob, feature: dict[str, Any]) -> StoredArray:
    return format_of_cell(cell.head(HEAD_BYTES), feature).describe(cell)


def as_its_feature_says(array: StoredArray, feature: dict[str, Any], where: str) -> StoredArray:
    if array.info.sample_rate is None or not feature.get("decode", True):
        return array
    channels = feature.get("num_channels")
    if channels not in (None, 1, array.info.shape[0]):
        raise Error(
            f"{where}: has {array.info.shape[0]} channels where its Audio feature asks for {channels}; "
            "cast the column to Audio(num_channels=None)"
        )
    return adapt(array, feature.get("sampling_rate"), channels == 1)
