"""The planned read of PCM and float wav. Any other wav is left to soundfile."""

import functools
import struct
from collections.abc import Sequence

import numpy as np

from iobench.core.items import FLOAT32, Array, Box, DType, Info
from iobench.formats.audio.payload import CONTRADICTORY, Payload
from iobench.formats.audio.samples import Audio, copy_samples
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_BYTE_ORDERS = {b"RIFF": "<", b"RF64": "<", b"RIFX": ">"}
_FMT = {order: struct.Struct(f"{order}HHIIHH") for order in "<>"}
_STANDARD_GUID_END = bytes.fromhex("000000001000800000aa00389b71")
# 24-bit samples are widened to int32 as they are read.
_DTYPES = {
    (order, tag, width): np.dtype(order + code)
    for order in "<>"
    for tag, width, code in (
        (_PCM, 1, "u1"),
        (_PCM, 2, "i2"),
        (_PCM, 3, "i4"),
        (_PCM, 4, "i4"),
        (_FLOAT, 4, "f4"),
        (_FLOAT, 8, "f8"),
    )
}


class WavAudio(Audio):
    def __init__(self, blob: Blob, offset: int, info: Info, dtype: DType, width: int) -> None:
        self.info = info
        self._blob, self._offset, self._dtype, self._width = blob, offset, dtype, width
        if dtype.kind != "f":
            self.pcm_bits = 8 * width
        elif width == 8:
            self.float_dtype = np.dtype(np.float64)

    def read_cached(self, box: Box, out: Array) -> bool:
        if self._width != self._dtype.itemsize or self._width == 1:
            return False
        (wanted_channels, frames), channels = box, self.info.shape[0]
        samples = np.empty((frames.stop - frames.start) * channels, self._dtype)
        if not self._blob.read_cached(self._offset + frames.start * channels * self._width, samples):
            return False
        copy_samples(out, samples if channels == 1 else samples.reshape(-1, channels).T[wanted_channels])
        return True

    def plan(self, box: Box) -> ReadPlan:
        wanted_channels, frames = box
        channels = self.info.shape[0]
        frame_bytes = channels * self._width
        offset = self._offset + frames.start * frame_bytes
        size = (frames.stop - frames.start) * frame_bytes

        def decode(fetched: Sequence[Blob], out: Array) -> None:
            samples = self._signed(fetched[0].read(offset, size))
            copy_samples(out, samples if channels == 1 else samples.reshape(-1, channels).T[wanted_channels])

        return ReadPlan(((self._blob, (offset,), size),), decode)

    def _signed(self, data: bytes) -> Array:
        if self._width == 1:
            return (np.frombuffer(data, np.uint8) ^ np.uint8(128)).view(np.int8)
        if self._width == 3:
            # Each int32 overlaps a neighbour's byte at its low end, which the mask clears.
            padded = data + b"\0" if self._dtype.str[0] == ">" else b"\0" + data
            widened: Array = np.ndarray(len(data) // 3, self._dtype, padded, 0, (3,))
            return widened & np.int32(-256)
        return np.frombuffer(data, self._dtype)


@functools.lru_cache(maxsize=64)
def _encoding(magic: bytes, fmt: bytes) -> tuple[DType | None, int, int, int]:
    """Return the dtype if the samples can be planned, their width, the channels and the rate."""
    order = _BYTE_ORDERS.get(magic)
    if order is None or len(fmt) < 16:
        return None, 0, 0, 0
    tag, channels, rate, bytes_per_s, frame_bytes, bits = _FMT[order].unpack_from(fmt)
    if not 0 < rate < 2**31 or not channels:
        raise ValueError(f"is corrupt: its header states {channels:,} channels at {rate:,} Hz")
    if tag == _EXTENSIBLE and order == "<" and fmt[26:40] == _STANDARD_GUID_END:
        tag = int.from_bytes(fmt[24:26], "little")
    width = (bits + 7) // 8
    if tag not in (_PCM, _FLOAT):
        return None, width, channels, rate
    if frame_bytes > channels * width and bytes_per_s == rate * frame_bytes:
        raise ValueError(
            f"has an unsupported encoding: its header states {channels} x {bits} bits in frames of "
            f"{frame_bytes} bytes, and not where in them the samples lie"
        )
    # Careless writers get one of these two wrong, or forget a factor of the bytes a second, but not the rate.
    if bytes_per_s % rate or (frame_bytes != channels * width and bytes_per_s != rate * channels * width):
        raise ValueError(CONTRADICTORY)
    return _DTYPES.get((order, tag, width)), width, channels, rate


def describe_wav(blob: Blob, head: bytes, payload: Payload) -> WavAudio | None:
    dtype, width, channels, rate = _encoding(head[:4], payload.chunks.get(b"fmt ", b""))
    if dtype is None:
        return None
    info = Info((channels, payload.size_bytes // (channels * width)), FLOAT32, rate)
    return WavAudio(blob, payload.start, info, dtype, width)
