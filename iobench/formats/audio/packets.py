"""MP3 and ADTS are bare sequences of packets. Only their headers show a cut, a join or a change of format."""

import functools
import re
from dataclasses import dataclass, field

from iobench.formats.audio.tags import ID3V1_BYTES, id3_bytes
from iobench.storage.base import Blob

_SYNC = re.compile(rb"\xff[\xe2-\xfe]|ID3")
_BLOCK_BYTES = 2**20
_PACKETS_TO_TRUST = 3
_LOOK_AHEAD_BYTES = _PACKETS_TO_TRUST * 2**13
_KILOBITS = {
    (True, 1): tuple(range(0, 449, 32)),
    (True, 2): (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (0, 32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    **dict.fromkeys([(False, 2), (False, 3)], (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)),
}
ADTS = 0
Kind = tuple[int, int, int, int]
"""The layer or `ADTS`, the frames in a packet, the rate and the channels. ADTS has codes for the last two."""


@functools.lru_cache(maxsize=4096)
def mpeg_packet(second: int, third: int, channels: int) -> tuple[int, Kind] | None:
    """Return the size and kind that the second and third bytes of an MPEG audio header state."""
    version, layer, speed, rate_code = second >> 3 & 3, 4 - (second >> 1 & 3), third >> 4, third >> 2 & 3
    if version == 1 or layer == 4 or speed in (0, 15) or rate_code == 3:
        return None
    rate = (44100, 48000, 32000)[rate_code] >> (2, 0, 1, 0)[version]
    if layer == 1:
        frames, unit = 384, 4
    elif layer == 2 or version == 3:
        frames, unit = 1152, 1
    else:
        frames, unit = 576, 1
    units = frames * 125 * _KILOBITS[version == 3, layer][speed] // (rate * unit) + (third >> 1 & 1)
    return units * unit, (layer, frames, rate, channels)


def packet_at(data: bytes, at: int) -> tuple[int, Kind] | None:
    if at + 6 > len(data) or data[at] != 0xFF or (second := data[at + 1]) < 0xE0:
        return None
    third, fourth = data[at + 2], data[at + 3]
    if second & 0xF6 != 0xF0:
        return mpeg_packet(second, third, 1 if fourth >= 0xC0 else 2)
    size = (fourth & 3) << 11 | data[at + 4] << 3 | data[at + 5] >> 5
    return (size, (ADTS, 1024, third >> 2 & 15, (third & 1) << 2 | fourth >> 6)) if size > 7 else None


def xing_at(data: bytes, at: int, kind: Kind) -> int:
    """Return where this packet's Xing header starts, or 0. Such a packet holds no audio."""
    layer, frames, _, channels = kind
    at += 4 + ((17, 32) if frames == 1152 else (9, 17))[channels == 2]
    return at if layer == 3 and data.startswith((b"Xing", b"Info"), at) else 0


@dataclass
class Run:
    """Packets of one kind that follow one another."""

    start: int
    stop: int
    kind: Kind
    packets: int = 0


@dataclass
class Packets:
    runs: list[Run] = field(default_factory=list)
    stray_bytes: list[int] = field(default_factory=lambda: [0])
    """What is neither a packet nor a tag, before each run and after the last."""
    is_cut: bool = False


def _starts_run(data: bytes, at: int, kind: Kind) -> bool:
    """Two bytes look like a header by chance, so those that follow must too."""
    for count in range(_PACKETS_TO_TRUST):
        packet = packet_at(data, at)
        if not packet or packet[1] != kind:
            return count > 0 and at == len(data)
        at += packet[0]
    return True


def find_packets(blob: Blob, position: int, stop: int) -> Packets:
    found = Packets()
    run, base, data = None, position, b""
    while position < stop:
        if base + len(data) < position + _LOOK_AHEAD_BYTES and base + len(data) < stop:
            base, data = position, blob.read(position, min(_BLOCK_BYTES, stop - position))
        at = position - base
        packet = packet_at(data, at)
        follows = run is not None and run.stop == position
        if run and follows and packet and packet[1] == run.kind and not xing_at(data, at, run.kind):
            position += packet[0]
            if position > stop:
                found.is_cut = True
            else:
                run.stop, run.packets = position, run.packets + 1
        elif packet and _starts_run(data, at, packet[1]):
            found.runs.append(run := Run(position, position + packet[0], packet[1], 1))
            found.stray_bytes.append(0)
            position = run.stop
        elif size := id3_bytes(data[at : at + 10]):
            position += size
        elif follows and data.startswith(b"TAG", at):
            position += ID3V1_BYTES
        else:
            found.is_cut |= follows and stop - position < 6 and data[at] == 0xFF
            match = _SYNC.search(data, at + 1)
            size = match.start() - at if match else max(1, len(data) - at - 2)
            found.stray_bytes[-1] += size
            position += size
    return found
