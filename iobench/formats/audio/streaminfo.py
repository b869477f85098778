"""What a FLAC header states, and the test of its MD5, for whichever library decodes."""

import hashlib
from typing import NamedTuple

import numpy as np

from iobench.core.items import Array

STREAMINFO_BYTES = 34


class StreamInfo(NamedTuple):
    block_frames: int
    max_block_bytes: int
    """Like `frames`, 0 where the encoder did not know."""
    bits: int
    frames: int
    md5: bytes

    @classmethod
    def parse(cls, data: bytes) -> "StreamInfo | None":
        if len(data) != STREAMINFO_BYTES:
            return None
        fields = int.from_bytes(data[10:18], "big")
        sizes = int.from_bytes(data[2:4], "big"), int.from_bytes(data[7:10], "big")
        return cls(*sizes, (fields >> 36 & 31) + 1, fields & (2**36 - 1), data[18:])


class Signature:
    """The MD5 of the interleaved samples, each little-endian in as few bytes as hold it."""

    def __init__(self, stated: StreamInfo) -> None:
        self._stated, self._size_bytes = stated, 0
        self._md5 = hashlib.md5(usedforsecurity=False) if any(stated.md5) else None

    def add(self, samples: Array) -> None:
        """Take `(channels, frames)` integers that hold their sample in the high bits."""
        if self._md5 is None:
            return
        bits, width = self._stated.bits, samples.dtype.itemsize
        for first in range(0, samples.shape[1], 2**16):
            block = samples[:, first : first + 2**16].T
            block = block >> 8 * width - bits if bits < 8 * width else block
            data = np.ascontiguousarray(block, f"<i{width}").view(np.uint8).reshape(-1, width)
            self._md5.update(packed := data[:, : (bits + 7) // 8].tobytes())
            self._size_bytes += len(packed)

    def check(self) -> None:
        if self._md5 is None or self._md5.digest() == self._stated.md5:
            return
        # FFmpeg finishes its MD5 twice, and so hashes MD5's own padding too. That value reaches the file
        # where PyAV writes the header after the last frame and cannot go back to it, as in Ogg or a pipe.
        size = self._size_bytes
        self._md5.update(b"\x80" + bytes((55 - size) % 64) + (8 * size).to_bytes(8, "little"))
        if self._md5.digest() != self._stated.md5:
            raise ValueError("is corrupt: its samples do not match the MD5 checksum in its header")
