"""MP3 and ADTS files. soundfile gets those that are one plain stream, and PyAV the pieces of any other."""

from typing import Any, NamedTuple

from iobench.core.items import Array
from iobench.formats.audio.ffmpeg import CHANGES_MIDWAY, FfmpegAudio
from iobench.formats.audio.packets import ADTS, Run, find_packets, packet_at, xing_at
from iobench.formats.audio.payload import warn_truncated
from iobench.formats.audio.quiet import SHORT_PACKET_FRAMES, quiet_start
from iobench.formats.audio.samples import Audio
from iobench.formats.audio.sndfile import SoundfileAudio, mp3_preroll, open_sound
from iobench.formats.audio.tags import end_before_tags
from iobench.storage.base import Blob

_ID3V1_BYTES = 355  # with its extension
_HARMLESS_STRAY_BYTES = 4096
_STRAY = "is corrupt: it has bytes that are neither audio nor tags, where audio may be missing"
_PACKET_BYTES = range(24, 1442)
_DECODER_DELAY = 529


class _Xing(NamedTuple):
    """The first two are 0 where they are not stated."""

    packets: int
    size_bytes: int
    dropped_frames: int


def _read_xing(blob: Blob, start: int) -> _Xing | None:
    data = blob.head(192, start)
    packet = packet_at(data, 0)
    if not packet or not (at := xing_at(data, 0, packet[1])):
        return None
    flags, at, fields = int.from_bytes(data[at + 4 : at + 8], "big"), at + 8, []
    for bit, width in enumerate((4, 4, 100, 4)):
        width *= flags >> bit & 1
        fields.append(data[at : at + width])
        at += width
    encoder_delay = int.from_bytes(data[at + 21 : at + 23], "big") >> 4
    return _Xing(
        int.from_bytes(fields[0], "big"), int.from_bytes(fields[1], "big"), encoder_delay + _DECODER_DELAY
    )


class Mp3Audio(SoundfileAudio):
    def __init__(self, blob: Blob, sound: Any, frames: int, start: int, xing: _Xing | None) -> None:
        super().__init__(blob, sound, frames)
        self.seekable = self.codec == "mpeg_layer_iii"
        self._start, self._stated_packets = start, xing.packets if xing else 0
        self._lead_frames = xing.dropped_frames + SHORT_PACKET_FRAMES if xing else 0

    def _decode_from(self, start: int) -> int:
        preroll = mp3_preroll(self.info.shape[0], self.info.sample_rate or 1)
        return max(0, start - preroll) if self.seekable else 0

    def _decode(self, start: int, stop: int, exact: bool) -> Array:
        if stop - start == self.info.shape[1]:
            self.check()
        first = self._decode_from(start)
        if first and (self.info.sample_rate or 0) < 32000:
            first = quiet_start(self._blob, self._start, self.info.shape, self._lead_frames, first)
        (samples,) = self._blocks(first, start, stop, stop - start, exact)
        return samples

    def check(self) -> None:
        """A plausible Xing header was trusted on opening, and soundfile stops where it says."""
        if self._stated_packets:
            runs = find_packets(self._blob, self._start, self._blob.size_bytes).runs
            packets = sum(run.packets for run in runs) - 1
            if abs(packets - self._stated_packets) > 1:
                raise ValueError(f"is corrupt: it holds {packets:,} packets, not {self._stated_packets:,}")


def _as_one_stream(blob: Blob, run: Run) -> Mp3Audio | None:
    """soundfile stops at the length that a Xing header states, or else at its own estimate."""
    xing = _read_xing(blob, run.start)
    # Writers differ on whether the header's own packet counts.
    if xing and run.packets < xing.packets + (run.stop - run.start < xing.size_bytes):
        raise EOFError(f"is truncated: it holds {run.packets - 1:,} of its {xing.packets:,} packets")
    if (xing and run.packets - xing.packets not in (1, 2)) or (sound := open_sound(blob)) is None:
        return None
    frames = sound.frames if xing else run.packets * run.kind[1]
    return Mp3Audio(blob, sound, frames, run.start, xing) if frames <= sound.frames else None


def describe_packets(blob: Blob, start: int, stop: int) -> Audio | None:
    """Return `None` where these bytes do not look like MP3 or ADTS."""
    xing = _read_xing(blob, start)
    if xing and xing.packets and xing.size_bytes:
        spare_bytes = stop - start - xing.size_bytes
        if spare_bytes < -max(start, 2048):
            raise EOFError(f"is truncated: its header states {-spare_bytes:,} bytes more than it has")
        is_credible = 0 <= spare_bytes <= _ID3V1_BYTES and xing.size_bytes // xing.packets in _PACKET_BYTES
        if is_credible and (sound := open_sound(blob)) is not None:
            return Mp3Audio(blob, sound, sound.frames, start, xing)
    found = find_packets(blob, start, min(stop, end_before_tags(blob)))
    runs = found.runs
    if not runs or found.stray_bytes[0] > max(_HARMLESS_STRAY_BYTES, runs[-1].stop - runs[0].start):
        return None
    before, *between, after = found.stray_bytes
    if any(run.kind != runs[0].kind for run in runs):
        raise ValueError(CHANGES_MIDWAY)
    is_adts = runs[0].kind[0] == ADTS
    audio: Audio | None = _as_one_stream(blob, runs[0]) if len(runs) == 1 and not is_adts else None
    # Where a Xing header has counted the packets, nothing is missing around them.
    is_counted = audio is not None and _read_xing(blob, runs[0].start) is not None
    if any(between) or (max(before, after) > _HARMLESS_STRAY_BYTES and not is_counted):
        raise ValueError(_STRAY)
    audio = audio or FfmpegAudio(
        blob, [range(run.start, run.stop) for run in runs], "aac" if is_adts else "mp3"
    )
    if found.is_cut:
        warn_truncated(blob, "its last packet is incomplete")
    return audio
