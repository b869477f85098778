"""Chunk codecs by name, through numcodecs, with the checks that it leaves to its caller."""

import functools
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iobench.items import Array

Decoder = Callable[[bytes, Array], None]
"""Decodes a stored chunk into a flat uint8 array of the chunk's full size."""

DECODABLE = frozenset({"blosc", "crc32c", "gzip", "lz4", "zlib", "zstd"})
BLOSC_LEVELS = {"lz4": 5, "zstd": 3}
"""The compressors that conversions offer, inside Blosc with byte shuffle."""
_BLOSC_SIZES = struct.Struct("<4xI4xI")


def most_stored_bytes(size_bytes: int) -> int:
    """No codec makes more than this of so many bytes."""
    return 2 * size_bytes + 4096


def check_crc32c(data: bytes) -> bytes:
    import google_crc32c

    if google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise ValueError("is corrupt or truncated: a checksum does not match")
    return data[:-4]


def with_crc32c(data: bytes) -> bytes:
    import google_crc32c

    return data + int(google_crc32c.value(data)).to_bytes(4, "little")


def _blosc_size(data: bytes) -> int:
    """Blosc trusts the sizes in a chunk's header, and would read past a short buffer."""
    decoded_bytes, stored_bytes = _BLOSC_SIZES.unpack_from(data.ljust(16))
    if stored_bytes > len(data):
        raise ValueError("has a chunk that is corrupt or truncated")
    return int(decoded_bytes)


def _step(name: str, item_bytes: int) -> Callable[[bytes], Any]:
    import numcodecs

    if name == "crc32c":
        return check_crc32c
    if name == "zlib":
        return zlib.decompress
    if name == "shuffle":
        return lambda data: np.frombuffer(data, np.uint8).reshape(item_bytes, -1).T.tobytes()
    decode = numcodecs.get_codec({"id": name}).decode
    if name == "blosc":
        return lambda data: _blosc_size(data) and decode(data)
    return decode  # type: ignore[no-any-return]


@functools.cache
def decoder(pipeline: Sequence[str], item_bytes: int) -> Decoder | None:
    """Return the decoder of codecs that were applied in this order, or `None` if there are none."""
    if not pipeline:
        return None
    from numcodecs.blosc import decompress

    steps = [_step(name, item_bytes) for name in pipeline[::-1]]
    in_place = pipeline[0] == "blosc"
    if in_place:
        steps.pop()

    def decode(data: bytes, chunk: Array) -> None:
        for step in steps:
            data = bytes(step(data))
        if (_blosc_size(data) if in_place else len(data)) != len(chunk):
            raise ValueError("has a corrupt chunk: it decodes to the wrong size")
        if in_place:
            decompress(data, chunk)
        else:
            chunk[:] = np.frombuffer(data, np.uint8)

    return decode


def encode(chunk: Array, codec: str) -> Any:
    """Return a buffer with the stored form of a C-ordered chunk."""
    if codec == "none":
        return chunk.reshape(-1).view(np.uint8)
    from numcodecs import blosc

    return blosc.compress(chunk, codec.encode(), BLOSC_LEVELS[codec], blosc.SHUFFLE, 0)
