"""FLAC. soundfile tests each frame's CRC, but trusts the header's length and ignores its MD5."""

from collections.abc import Iterable
from typing import Any

from iobench.core.items import Array
from iobench.formats.audio.ffmpeg import FfmpegAudio
from iobench.formats.audio.payload import is_joined
from iobench.formats.audio.samples import Audio
from iobench.formats.audio.sndfile import SoundfileAudio, open_sound
from iobench.formats.audio.streaminfo import STREAMINFO_BYTES, Signature, StreamInfo
from iobench.formats.audio.tags import end_before_tags
from iobench.storage.base import Blob

_MAX_METADATA_BLOCKS = 1000
_MAX_HEADER_BYTES = 16
_TAIL_BYTES = 2**17
_CHECK_FRAMES = 2**17
_BLOCK_FRAMES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << power for power in range(8)))


def _crc8_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc << 1 ^ (0x107 if crc & 0x80 else 0)) & 0xFF
    return crc


_CRC8 = bytes(map(_crc8_of_byte, range(256)))
# By rate code: how many further bytes of a block's header state the rate.
_RATE_BYTES = (0,) * 12 + (1, 2, 2, 0)


def _frames_of(header: bytes, stated: StreamInfo) -> range | None:
    """Return the frames that a block says it holds, or `None` if this is not the header of one."""
    if len(header) < 8 or header[0] != 0xFF or header[1] & 0xFE != 0xF8:
        return None
    width = 8 - (header[4] ^ 0xFF).bit_length()  # the number is coded as in UTF-8
    number, at = header[4] & 0x7F >> width, 4 + (width or 1)
    for byte in header[5:at]:
        number = number << 6 | byte & 0x3F
    size_code, rate_code = divmod(header[2], 16)
    size_end = at + (size_code - 5 if size_code in (6, 7) else 0)
    count = _BLOCK_FRAMES[size_code] or int.from_bytes(header[at:size_end], "big") + 1
    crc = 0
    for byte in header[: size_end + _RATE_BYTES[rate_code] + 1]:
        crc = _CRC8[crc ^ byte]
    start = number if header[1] & 1 else number * stated.block_frames
    return None if crc else range(start, start + count)


def _last_frame(blob: Blob, end: int, first_header: bytes, stated: StreamInfo) -> int | None:
    size = min(end, stated.max_block_bytes or _TAIL_BYTES)
    tail = blob.head(size, end - size)
    at = len(tail)
    while (at := tail.rfind(first_header[:2], 0, at)) >= 0:
        header = tail[at : at + _MAX_HEADER_BYTES]
        frames = _frames_of(header, stated)
        if frames and not (header[2] ^ first_header[2]) & 15 and not (header[3] ^ first_header[3]) & 15:
            return frames.stop
    return None


def _is_as_stated(blob: Blob, head: bytes, position: int, stated: StreamInfo) -> bool:
    """Say whether the blocks run from frame 0 to the stated end. soundfile seeks by their numbers."""
    for _ in range(_MAX_METADATA_BLOCKS):
        block = head[position : position + 4] if position + 4 <= len(head) else blob.head(4, position)
        position += 4 + int.from_bytes(block[1:], "big")
        if not block or block[0] & 0x80:
            break
    header = blob.head(_MAX_HEADER_BYTES, position)
    first = _frames_of(header, stated)
    if not first or first.start:
        return False
    end = blob.size_bytes
    if _last_frame(blob, end, header, stated) != stated.frames:
        end = end_before_tags(blob)
        if _last_frame(blob, end, header, stated) != stated.frames:
            return False
    # Joined files of one length end with the right number, but are too large for so few blocks.
    most_bytes = -(-stated.frames // len(first)) * stated.max_block_bytes
    return not most_bytes or bool(header[1] & 1) or end - position <= most_bytes + 256


def _refuse_joined(blob: Blob, start: int) -> None:
    if is_joined(blob, start):
        raise ValueError("is joined from several FLAC files; split it, or encode it again")


class FlacAudio(SoundfileAudio):
    def __init__(self, blob: Blob, sound: Any, start: int, stated: StreamInfo) -> None:
        super().__init__(blob, sound, sound.frames)
        self.codec = "flac"
        self._start, self._stated = start, stated

    def _decode(self, start: int, stop: int, exact: bool) -> Array:
        samples = super()._decode(start, stop, exact)
        if samples.shape[1] == self.info.shape[1]:
            self._check([samples])
        return samples

    def check(self) -> None:
        self._blob.check()
        self._check(self._blocks(0, 0, self.info.shape[1], _CHECK_FRAMES, exact=True))

    def _check(self, blocks: Iterable[Array]) -> None:
        _refuse_joined(self._blob, self._start)
        signature = Signature(self._stated)
        for block in blocks:
            signature.add(block)
        signature.check()


def describe_flac(blob: Blob, head: bytes, start: int) -> Audio:
    at = start + 8
    data = head[at : at + STREAMINFO_BYTES] if not start else blob.head(STREAMINFO_BYTES, at)
    stated = StreamInfo.parse(data)
    if stated and _is_as_stated(blob, head, start + 4, stated) and (sound := open_sound(blob)) is not None:
        return FlacAudio(blob, sound, start, stated)
    _refuse_joined(blob, start)
    return FfmpegAudio(blob, [range(start, end_before_tags(blob))], "flac")
