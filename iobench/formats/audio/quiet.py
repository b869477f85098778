"""Seeks in an MP3 below 32 kHz at which mpg123 prints no error. The samples are the same from any seek.

mpg123 blanks a packet that borrows bits from before the seek, but at these rates leaves its length in
place, and complains if that is more than the packet holds. soundfile has no way to silence it.
"""

import functools
import itertools

from iobench.core.items import Shape
from iobench.formats.audio.packets import mpeg_packet, packet_at
from iobench.storage.base import Blob

SHORT_PACKET_FRAMES = 576
_MARGIN_PACKETS = 4  # mpg123 starts so far before the packet that is sought
_SEARCH_PACKETS = 48
_BLOCK_BYTES = 2**20


def quiet_start(blob: Blob, position: int, shape: Shape, lead_frames: int, first: int) -> int:
    """Return a frame at or before `first`. `lead_frames` lie between the packet at `position` and frame 0."""
    index = (first + lead_frames) // SHORT_PACKET_FRAMES - _MARGIN_PACKETS
    if index <= 1:
        return 0
    packet_bytes = blob.size_bytes * SHORT_PACKET_FRAMES // shape[1]
    data, offsets = _packets_up_to(blob, position, index + _MARGIN_PACKETS + 1, packet_bytes)
    for back in range(min(len(offsets) - _MARGIN_PACKETS, _SEARCH_PACKETS)):
        stop = len(offsets) - back
        if _is_quiet(data, offsets[stop - _MARGIN_PACKETS - 1 : stop], shape[0]):
            return max(0, first - back * SHORT_PACKET_FRAMES)
    return first


@functools.cache
def _sizes_by_third_byte(second: int) -> list[int]:
    return [(mpeg_packet(second, third, 1) or (_BLOCK_BYTES,))[0] for third in range(256)]


def _packets_up_to(blob: Blob, position: int, count: int, packet_bytes: int) -> tuple[bytes, list[int]]:
    """Return the block of the file in which the first `count` packets end, and where they start in it."""
    while packet_at(data := blob.head(min(_BLOCK_BYTES, 2 * packet_bytes * count + 2**12), position), 0):
        sizes, end = _sizes_by_third_byte(data[1]), len(data) - 8
        at, offsets = 0, []
        for _ in range(count):
            if at >= end:
                break
            offsets.append(at)
            at += sizes[data[at + 2]]
        else:
            return data, offsets
        passed = len(offsets) - _SEARCH_PACKETS
        if passed <= 0:
            break
        position, count = position + offsets[passed], count - passed
    return b"", []


def _is_quiet(data: bytes, offsets: list[int], channels: int) -> bool:
    side_bytes, length_mask, shift = (9, 0x7F, 5) if channels == 1 else (17, 0x3F, 6)
    seen_bytes = 0
    for at, following in itertools.pairwise(offsets):
        at += 4 if data[at + 1] & 1 else 6
        own_bytes = following - at - side_bytes
        if data[at] > seen_bytes and (data[at + 1] & length_mask) << shift > 8 * own_bytes:
            return False
        seen_bytes += own_bytes
    return True
