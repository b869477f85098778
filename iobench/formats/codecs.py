"""Chunk codecs by name, through numcodecs, with the checks that it leaves to its caller."""

import functools
import importlib
import io
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iobench.core.items import Array

Decoder = Callable[[bytes, Array], None]
"""Decodes a stored chunk into a flat uint8 array of the chunk's full size."""

DECODABLE = frozenset({"blosc", "crc32c", "gzip", "lz4", "zlib", "zstd"})
BOUNDED = DECODABLE | {"bz2", "lzma"}
DEFLATE_RATIO = 1032
"""Deflate cannot compress by more than this."""
LZMA_RATIO = 2**13
BLOSC_LEVELS = {"lz4": 5, "zstd": 3}
"""The compressors that conversions offer, inside Blosc with byte shuffle."""
_BLOSC_SIZES = struct.Struct("<4xI4xI")
_ZSTD_MAGIC, _ZSTD_SKIPPABLE, _ZSTD_BLOCK_BYTES = b"\x28\xb5\x2f\xfd", b"\x2a\x4d\x18", 2**17
_CORRUPT = "has a chunk that is corrupt or truncated"
_WRONG_SIZE = "has a corrupt chunk: it decodes to the wrong size"


def most_stored_bytes(size_bytes: int) -> int:
    """No codec makes more than this of so many bytes."""
    return 2 * size_bytes + 4096


def check_crc32c(data: bytes) -> bytes:
    import google_crc32c

    if len(data) < 4 or google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise ValueError("is corrupt or truncated: a checksum does not match")
    return data[:-4]


def with_crc32c(data: bytes) -> bytes:
    import google_crc32c

    return data + int(google_crc32c.value(data)).to_bytes(4, "little")


def _blosc_size(data: bytes) -> int:
    """Blosc trusts the sizes in a chunk's header, and would read past a short buffer."""
    decoded_bytes, stored_bytes = _BLOSC_SIZES.unpack_from(data.ljust(16))
    if not 16 <= stored_bytes <= len(data):
        raise ValueError(_CORRUPT)
    return int(decoded_bytes)


def _zstd_size(data: bytes) -> int:
    """Add up the frames. One that states no size may expand to 32 times its share of the result."""
    total = at = 0
    while at < len(data):
        if data[at + 1 : at + 4] == _ZSTD_SKIPPABLE:
            at += 8 + int.from_bytes(data[at + 4 : at + 8], "little")
            continue
        if data[at : at + 4] != _ZSTD_MAGIC or at + 4 == len(data):
            raise ValueError(_CORRUPT)
        flags = data[at + 4]
        is_single_segment = flags >> 5 & 1
        width = (is_single_segment, 2, 4, 8)[flags >> 6]
        at += 6 - is_single_segment + (0, 1, 2, 4)[flags & 3] + width
        total += int.from_bytes(data[at - width : at], "little")
        if width == 2:  # zstd counts a size of two bytes from 256
            total += 256
        block = 0
        while not block & 1:
            block = int.from_bytes(data[at : at + 3], "little")
            kind, size = block >> 1 & 3, block >> 3
            at += 3 + (1 if kind == 1 else size)  # 0 is raw, 1 a repeated byte, 2 compressed
            if at > len(data):
                raise ValueError(_CORRUPT)
            if not width:
                total += _ZSTD_BLOCK_BYTES // 32 if kind == 2 else size
        at += flags & 4  # its checksum
    return total


_STATED_SIZES: dict[str, Callable[[bytes], int]] = {
    "blosc": _blosc_size,
    "lz4": lambda data: int.from_bytes(data[:4], "little"),
    "zstd": _zstd_size,
}


@functools.cache
def _library_decode(name: str) -> Any:
    import numcodecs

    # The codec's method checks its buffers twice over, which costs a tenth of a small chunk's time.
    return numcodecs.blosc.decompress if name == "blosc" else numcodecs.get_codec({"id": name}).decode


def expand(name: str, data: bytes, most_bytes: int) -> bytes:
    """Undo one of the codecs in `BOUNDED`, and give up where the result would pass a limit."""
    if name == "crc32c":
        return check_crc32c(data)
    if name in _STATED_SIZES:
        if not 0 < _STATED_SIZES[name](data) <= most_bytes:
            raise ValueError(_WRONG_SIZE)
        return bytes(_library_decode(name)(data))
    if name == "zlib":
        inflater = zlib.decompressobj()
        data = inflater.decompress(data, most_bytes + 1)
        if not inflater.eof and len(data) <= most_bytes:
            raise ValueError(_CORRUPT)
    else:
        with importlib.import_module(name).open(io.BytesIO(data)) as stream:
            data = stream.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(_WRONG_SIZE)
    return data


@functools.cache
def decoder(pipeline: Sequence[str], item_bytes: int) -> Decoder | None:
    """Return the decoder of codecs that were applied in this order, or `None` if there are none."""
    if not pipeline:
        return None
    first, later = pipeline[0], pipeline[:0:-1]
    stated_size = _STATED_SIZES.get(first)

    def decode(data: bytes, chunk: Array) -> None:
        most_bytes = most_stored_bytes(len(chunk))
        for name in later:
            data = expand(name, data, most_bytes)
        if stated_size and stated_size(data) == len(chunk):
            _library_decode(first)(data, chunk)
            return
        if first != "shuffle":
            data = expand(first, data, most_bytes)
        if len(data) != len(chunk):
            raise ValueError(_WRONG_SIZE)
        if first == "shuffle":
            chunk.reshape(-1, item_bytes).T[...] = np.frombuffer(data, np.uint8).reshape(item_bytes, -1)
        else:
            chunk[:] = np.frombuffer(data, np.uint8)

    return decode


def encode(chunk: Array, codec: str) -> Any:
    """Return a buffer with the stored form of a C-ordered chunk."""
    if codec == "none":
        return chunk.reshape(-1).view(np.uint8)
    from numcodecs import blosc

    return blosc.compress(chunk, codec.encode(), BLOSC_LEVELS[codec], blosc.SHUFFLE, 0)
