"""What Pillow does not tell of a PNG: the chunks after its pixels, its depth, and their checksums."""

import struct
import zlib

from iobench.storage.base import Blob

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK = struct.Struct(">I4s")
_FRAMING_BYTES = 12  # a chunk's size, name and checksum; all of the last chunk
_EXIF_KEYWORDS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
_DEEP_CHANNELS = {b"\x10\2": 3, b"\x10\4": 2, b"\x10\6": 4}


def deep_channels(head: bytes) -> int:
    """Return the channels of a PNG that Pillow would cut from 16 bits to 8, or else 0."""
    return _DEEP_CHANNELS.get(head[24:26], 0)


def has_late_exif(blob: Blob, first_pixel: int) -> bool:
    """Say whether a chunk after the pixels may turn them."""
    position, last_chunk = first_pixel - _CHUNK.size, blob.size_bytes - _FRAMING_BYTES
    may_jump = True
    while position < last_chunk:
        size, name = _CHUNK.unpack_from(data := blob.head(32, position))
        if name == b"eXIf" or (name.endswith(b"Xt") and data.startswith(_EXIF_KEYWORDS, _CHUNK.size)):
            return True
        if name == b"IEND" or not name.isalpha():
            break
        step = size + _FRAMING_BYTES
        position += step
        if name == b"IDAT" and may_jump:
            # Writers cut the pixels into equal chunks, and on high-latency storage each read is a request.
            may_jump, ahead = False, position + (last_chunk - position - 1) // step * step
            if ahead > position and blob.head(4, ahead + 4) == b"IDAT":
                position = ahead
    return False


def check_chunks(data: bytes) -> None:
    position, view = len(SIGNATURE), memoryview(data)
    while position + _FRAMING_BYTES <= len(data):
        size, name = _CHUNK.unpack_from(data, position)
        end = position + size + _FRAMING_BYTES
        if name == b"IEND":
            if data.startswith(SIGNATURE, end):
                raise ValueError("is joined from several pictures; write each to a file of its own")
            return
        if name == b"IDAT" and zlib.crc32(view[position + 4 : end - 4]) != int.from_bytes(
            view[end - 4 : end]
        ):
            raise ValueError("is corrupt or truncated: its pixels do not match their checksum")
        position = end
