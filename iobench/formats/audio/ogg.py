"""Ogg. Both libraries step over a damaged page, which shifts all after it, so we test the pages."""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

from iobench.core.items import Array
from iobench.formats.audio.ffmpeg import FfmpegAudio
from iobench.formats.audio.payload import warn_truncated
from iobench.formats.audio.samples import Audio
from iobench.formats.audio.sndfile import SoundfileAudio, open_sound
from iobench.storage.base import Blob

_PAGE = struct.Struct("<5xBqIIIB")
_CAPTURE, _FIRST_PAGE = b"OggS\0", b"OggS\0\2"
_BEGINS, _ENDS = 2, 4
_MAX_PAGE_BYTES = 65307
_OPUS_RATE = 48000
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_DAMAGED = "is corrupt: a page of its audio is damaged or missing"


def _page_end(data: bytes, at: int) -> int:
    table = at + _PAGE.size
    if table > len(data):
        return table
    return table + data[table - 1] + sum(data[table : table + data[table - 1]])


def _has_right_crc(page: bytes) -> bool:
    """Ogg's CRC is zlib's with all bits in the other order, and without the inversions."""
    page = page.translate(_MIRRORED)
    crc = zlib.crc32(page[26:], zlib.crc32(page[:22] + bytes(4), 0xFFFFFFFF)) ^ 0xFFFFFFFF
    return crc == int.from_bytes(page[22:26], "big")


def _checked_pages(blob: Blob) -> Iterator[tuple[range, bool, int]]:
    """Yield each whole page's bytes, whether it starts a further link of a chain, and its granule."""
    position, last_flags = 0, _BEGINS
    streams: dict[int, tuple[int, bool]] = {}  # the next page's number, and whether audio has begun
    while header := blob.head(_PAGE.size + 255, position):
        end = position + _page_end(header, 0)
        if not header.startswith(_CAPTURE) or end > blob.size_bytes:
            is_cut = _CAPTURE.startswith(header[:5])
            if (is_cut or last_flags & _ENDS) and _CAPTURE not in blob.head(2**20, position + 1):
                return
            raise ValueError(_DAMAGED)
        flags, granule, serial, number, _, _ = _PAGE.unpack_from(header)
        expected, has_begun = (number, False) if flags & _BEGINS else streams.get(serial, (-1, True))
        # A recording of a broadcast jumps from the headers to wherever it tuned in.
        if (has_begun and number != expected) or not _has_right_crc(blob.head(end - position, position)):
            raise ValueError(_DAMAGED)
        streams[serial] = number + 1, has_begun or granule > 0
        yield range(position, end), bool(flags & ~last_flags & _BEGINS), granule
        position, last_flags = end, flags


def _links(blob: Blob) -> list[range]:
    links = [range(0)]
    for page, starts_link, _ in _checked_pages(blob):
        if starts_link:
            links.append(page)
        links[-1] = range(links[-1].start, page.stop)
    return links


class OggAudio(SoundfileAudio):
    def __init__(self, blob: Blob, sound: Any) -> None:
        super().__init__(blob, sound, sound.frames)
        self._granules_per_frame = _OPUS_RATE // sound.samplerate if self.codec == "opus" else 1
        self._checked_frames = 0

    def _decode(self, start: int, stop: int, exact: bool) -> Array:
        if stop > self._checked_frames:
            self._check_pages(stop)
        return super()._decode(start, stop, exact)

    def check(self) -> None:
        self._check_pages(self.info.shape[1])

    def _check_pages(self, stop: int) -> None:
        first_granule, frames = 0, self.info.shape[1]
        for _, starts_link, granule in _checked_pages(self._blob):
            if starts_link:
                raise ValueError("is a chain of streams with one serial number; split it, or encode it again")
            first_granule = first_granule or max(0, granule)
            checked = (granule - first_granule) // self._granules_per_frame
            if stop < checked < frames:
                frames = checked
                break
        self._checked_frames = frames


def describe_ogg(blob: Blob) -> Audio:
    head = blob.head(1024)
    tail_start = max(1, blob.size_bytes - _MAX_PAGE_BYTES)
    tail = blob.head(_MAX_PAGE_BYTES, tail_start)
    last = tail.rfind(_CAPTURE)
    # soundfile reads the first stream only. Any other has a first page, or a serial number, of its own.
    is_one_stream = (
        last >= 0
        and tail[last + 14 : last + 18] in head[14:18]
        and _FIRST_PAGE not in head[1:]
        and (tail_start > 1 or _FIRST_PAGE not in tail)
    )
    sound = open_sound(blob) if is_one_stream else None
    audio = FfmpegAudio(blob, _links(blob), "ogg") if sound is None else OggAudio(blob, sound)
    if last >= 0 and (_page_end(tail, last) > len(tail) or not tail[last + 5] & _ENDS):
        if not audio.info.shape[1]:
            raise EOFError("is truncated: it holds no complete page of audio")
        warn_truncated(blob, "its stream has no end")
    return audio
