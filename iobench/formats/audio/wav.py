"""The planned read of PCM and float wav. Any other wav is left to soundfile."""

import struct
import warnings

import numpy as np

from iobench.errors import TruncatedWarning
from iobench.formats.audio.samples import Audio, copy_samples
from iobench.formats.base import Finish, PlannedArray
from iobench.items import FLOAT32, Array, Box, DType, Info
from iobench.ranges.files import File

_HEAD_BYTES = 512
_ANNOUNCE_AHEAD_BYTES = 4 * 2**20
_MAX_CHUNKS = 1000
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_BYTE_ORDERS = {b"RIFF": "<", b"RF64": "<", b"RIFX": ">"}
_CHUNK = {order: struct.Struct(f"{order}4sI") for order in "<>"}
_FMT = {order: struct.Struct(f"{order}HHI4xHH") for order in "<>"}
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
# What programs that write to a pipe leave in place of the length.
_UNKNOWN_SIZE_FROM = 0x7FFF0000


class WavAudio(Audio, PlannedArray):
    def __init__(self, file: File, offset: int, info: Info, dtype: DType, width: int) -> None:
        self.info = info
        self._file, self._offset, self._dtype, self._width = file, offset, dtype, width
        if dtype.kind != "f":
            self.pcm_bits = 8 * width
        elif width == 8:
            self.float_dtype = np.dtype(np.float64)

    def announce(self, box: Box) -> Finish:
        wanted_channels, frames = box
        channels = self.info.shape[0]
        frame_bytes = channels * self._width
        offset = self._offset + frames.start * frame_bytes
        size = (frames.stop - frames.start) * frame_bytes
        handle = self._file.handle()
        handle.announce(offset, size if size < _ANNOUNCE_AHEAD_BYTES else _ANNOUNCE_AHEAD_BYTES)

        def finish(out: Array) -> None:
            samples = self._signed(handle.read(offset, size))
            copy_samples(out, samples if channels == 1 else samples.reshape(-1, channels).T[wanted_channels])

        return finish

    def _signed(self, data: bytes) -> Array:
        if self._width == 1:
            return (np.frombuffer(data, np.uint8) ^ np.uint8(128)).view(np.int8)
        if self._width == 3:
            # Each int32 overlaps a neighbour's byte at its low end, which the mask clears.
            padded = data + b"\0" if self._dtype.str[0] == ">" else b"\0" + data
            widened: Array = np.ndarray(len(data) // 3, self._dtype, padded, 0, (3,))
            return widened & np.int32(-256)
        return np.frombuffer(data, self._dtype)


def describe_wav(file: File) -> WavAudio | None:
    head = file.head(_HEAD_BYTES)
    order = _BYTE_ORDERS.get(head[:4])
    if order is None or head[8:12] != b"WAVE":
        return None
    fmt = long_size = None
    position = 12
    for _ in range(_MAX_CHUNKS):
        chunk = head[position : position + 48] if position + 48 <= _HEAD_BYTES else file.head(48, position)
        if len(chunk) < 8:
            return None
        name, size = _CHUNK[order].unpack_from(chunk)
        position += 8
        if name == b"data":
            break
        if name == b"fmt " and 16 <= size <= 40:
            fmt = chunk[8 : 8 + size]
        elif name == b"ds64" and head[:4] == b"RF64":
            long_size = int.from_bytes(chunk[16:24], "little")
        position += size + (size & 1)
    else:
        return None
    size = size if long_size is None else long_size
    present = file.size_bytes - position
    if present < size and (size < _UNKNOWN_SIZE_FROM or long_size is not None):
        if not present:
            raise EOFError("is truncated: it ends right after its header")
        message = f"{file.path}: is truncated: it holds {present:,} of its {size:,} bytes of audio"
        warnings.warn(TruncatedWarning(message), stacklevel=1)
    if fmt is None or (size == 0 and present):
        return None
    tag, channels, rate, frame_bytes, bits = _FMT[order].unpack_from(fmt)
    if tag == _EXTENSIBLE and order == "<" and fmt[26:] == _STANDARD_GUID_END:
        tag = int.from_bytes(fmt[24:26], "little")
    width = (bits + 7) // 8
    dtype = _DTYPES.get((order, tag, width))
    if dtype is None or not channels or not rate or frame_bytes != channels * width:
        return None
    frames = (size if size < present else present) // frame_bytes
    return WavAudio(file, position, Info((channels, frames), FLOAT32, rate), dtype, width)
