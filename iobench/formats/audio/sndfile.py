"""Audio that soundfile decodes. Its seeks are exact in PCM and FLAC only."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from iobench.errors import TruncatedWarning
from iobench.formats.audio.decoded import DecodedAudio
from iobench.formats.base import Finish
from iobench.items import FLOAT32, Array, Box, Info
from iobench.ranges.files import File
from iobench.ranges.pools import DESCRIPTORS, Slot
from iobench.system.descriptors import muted_stderr

_PCM_BITS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32, "ULAW": 16, "ALAW": 16}
_LOSSLESS = {*_PCM_BITS, "FLOAT", "DOUBLE"}
_BLOCK_FRAMES = 2**20
_MP3 = "MPEG_LAYER_III"
_ID3V1_BYTES = 355
_OGG_PAGE_BYTES = 65307
_UNKNOWN_FRAMES_FROM = 2**40
_SHORT_DATA = re.compile(r"(?:SSND|Data Size|riff) *: (\d+) \(should be (\d+)\)")
_SPHERE_FRAMES = re.compile(rb"sample_count -i (\d+)")


@functools.cache
def _forward_sound_class() -> Any:
    import soundfile

    class ForwardSound(soundfile.SoundFile):  # type: ignore[misc]
        """soundfile seeks again after each read of a seekable file, which in FLAC costs as much as a crop."""

        def seekable(self) -> bool:
            return False

    return ForwardSound


def _open_for_one_read(path: str) -> Any:
    return _forward_sound_class()(path if os.name == "nt" else os.fsencode(path))


def mp3_preroll(channels: int, rate: int) -> int:
    """Return the frames to decode before a crop, which refill the bit reservoir at any bit rate."""
    if rate >= 32000:
        return 11 * 1152
    payload_bytes = 72 * 8000 // rate - 6 - (9 if channels == 1 else 17)
    return (255 // payload_bytes + 4) * 576


def _mp3_spare_bytes(file: File) -> int | None:
    """Return the bytes past the end that a Xing header states. Without one the length is an estimate."""
    head = file.head(10)
    start = 0
    if head.startswith(b"ID3"):
        start = 10 + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[:5:-1]))
    frame = file.head(64, start)
    tag = max(frame.find(b"Xing"), frame.find(b"Info"))
    if tag < 0 or len(frame) < tag + 16 or frame[tag + 7] & 3 != 3:
        return None
    spare_bytes = file.size_bytes - start - int.from_bytes(frame[tag + 12 : tag + 16], "big")
    if spare_bytes < -max(start, 2048):
        raise EOFError(f"is truncated: its header states {-spare_bytes:,} bytes more than it has")
    return spare_bytes


class SoundfileAudio(DecodedAudio):
    threads_from_bytes = 2**15

    def __init__(self, file: File, sound: Any) -> None:
        super().__init__(file)
        self.codec = sound.subtype.lower() if sound.format != "FLAC" else "flac"
        self.pcm_bits = _PCM_BITS.get(sound.subtype, 0)
        self.lossy = sound.subtype not in _LOSSLESS
        self._is_mp3 = sound.subtype == _MP3
        self.seekable = self._is_mp3 or not self.lossy
        if sound.subtype == "DOUBLE":
            self.float_dtype = np.dtype(np.float64)
        # An MP3 that is shorter or much longer than stated has been cut, joined or retagged since.
        spare_bytes = _mp3_spare_bytes(file) if self._is_mp3 else 0
        self.length_is_stated = spare_bytes is not None and 0 <= spare_bytes <= _ID3V1_BYTES
        frames = sound.frames if self.length_is_stated else self._count_frames(self._blocks(sound))
        if spare_bytes is not None and spare_bytes < 0 and frames < sound.frames:
            raise EOFError(f"is truncated: it holds {frames:,} of its {sound.frames:,} frames")
        self.info = Info((sound.channels, frames), FLOAT32, sound.samplerate)
        # An unused handle serves the first read. It lies in a list, from which only one thread can pop it.
        self._unused: Slot[list[Any]] = Slot()
        self._unused.value = None
        if self.length_is_stated:
            DESCRIPTORS.admit(self._unused)
            self._unused.value = [sound]

    def _fresh_sound(self) -> Any:
        try:
            return (self._unused.value or []).pop()
        except IndexError:
            return _open_for_one_read(self._file.path)

    @staticmethod
    def _blocks(sound: Any) -> Iterator[Array]:
        while len(block := sound.read(_BLOCK_FRAMES, "float32", always_2d=True)):
            yield block.T

    def _decode_from(self, start: int) -> int:
        if self._is_mp3:
            return max(0, start - mp3_preroll(self.info.shape[0], self.info.sample_rate or 1))
        return start if self.seekable else 0

    def announce(self, box: Box) -> Finish:
        self._announce_bytes(self._decode_from(box[1].start), box[1].stop)
        return super().announce(box)

    def _decode(self, start: int, stop: int, exact: bool) -> Array:
        first = self._decode_from(start)
        dtype = self.exact_dtype if self.pcm_bits or exact else FLOAT32
        with (
            muted_stderr() if self._is_mp3 else contextlib.nullcontext(),
            self._fresh_sound() as sound,
        ):
            if first:
                sound.seek(first)
            samples: Array = sound.read(
                stop - first, "int16" if dtype == np.int8 else dtype.name, always_2d=True
            )
            if sound.format == "OGG" and "reports a hole" in sound.extra_info:  # all after it would shift
                raise ValueError("is corrupt: a page of its audio is damaged")
        if dtype == np.int8:
            samples = (samples >> 8).astype(np.int8)
        return samples[start - first :].T


def _is_chained_ogg(file: File) -> bool:
    """Say whether the last page belongs to a stream that the first pages do not start."""
    tail = file.head(_OGG_PAGE_BYTES, max(0, file.size_bytes - _OGG_PAGE_BYTES))
    page = tail.rfind(b"OggS\0")
    return page >= 0 and tail[page + 14 : page + 18] not in file.head(1024)


def _caf_end(file: File) -> int:
    """Return where a CAF file's audio ends by its chunk sizes. A size of -1 means unknown."""
    position, chunk = 8, b""
    while not chunk.startswith(b"data") and len(chunk := file.head(12, position)) == 12:
        position += 12 + max(0, int.from_bytes(chunk[4:], "big", signed=True))
    return position


def _check_complete(file: File, sound: Any) -> None:
    """soundfile shortens a truncated file without a word, except in its log."""
    log = sound.extra_info
    if any(int(present) + 1 < int(stated) < 0x7F000000 for stated, present in _SHORT_DATA.findall(log)):
        raise EOFError("is truncated: it is shorter than its header states")
    if sound.format == "NIST":
        stated = _SPHERE_FRAMES.search(file.head(1024))
        # Some writers count the samples of all channels.
        if stated and sound.frames < int(stated[1]) != sound.frames * sound.channels:
            raise EOFError("is truncated: it is shorter than its header states")
    if "lacks an end-of-stream" in log:
        if not sound.frames:
            raise EOFError("is truncated: it holds no complete page of audio")
        warnings.warn(TruncatedWarning(f"{file.path}: is truncated: its stream has no end"), stacklevel=1)


def describe_with_soundfile(file: File) -> SoundfileAudio | None:
    """Return `None` for a file that soundfile cannot open, or whose end it would miss."""
    import soundfile

    head = file.head(8)
    if head[4:] == b"ftyp" or (head[:4] == b"OggS" and _is_chained_ogg(file)):
        return None
    if head[:4] == b"caff" and _caf_end(file) > file.size_bytes:
        raise EOFError("is truncated: it is shorter than its header states")
    with contextlib.nullcontext() if head[:4] in (b"fLaC", b"OggS") else muted_stderr():
        try:
            sound = _open_for_one_read(file.path)
        except soundfile.SoundFileError:
            return None
        _check_complete(file, sound)
        if sound.frames >= _UNKNOWN_FRAMES_FROM or (not sound.frames and file.size_bytes > 4096):
            return None
        audio = SoundfileAudio(file, sound)
        # soundfile stops at its own estimate of an MP3's length, even where the audio goes on.
        return audio if audio.length_is_stated or audio.info.shape[1] < sound.frames else None
