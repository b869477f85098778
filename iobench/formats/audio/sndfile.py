"""Audio that soundfile decodes. Its seeks are exact in PCM and FLAC only."""

import errno
import functools
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from iobench.core.items import FLOAT32, Array, Info
from iobench.formats.audio.channels import wav_order
from iobench.formats.audio.decoded import DecodedAudio
from iobench.formats.audio.window import Window, raise_failure
from iobench.storage.base import Blob
from iobench.storage.overlap import MANNER
from iobench.storage.pools import DESCRIPTORS, Slot
from iobench.system.descriptors import after_fork

PCM_BITS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32, "ULAW": 16, "ALAW": 16}
_LOSSLESS = {*PCM_BITS, "FLOAT", "DOUBLE"}
_BLOCK_SAMPLES = 2**20
_UNKNOWN_FRAMES_FROM = 2**40
_MOST_FRAMES_PER_BYTE = 2**14  # more than any codec makes of silence
_SYSTEM_ERROR = 2
_OPENING_BYTES = 16 * 1024


def _release_lock() -> None:
    """soundfile holds one lock while it opens any file, and the thread that held it is gone after a fork."""
    sound_class: Any = getattr(sys.modules.get("soundfile"), "SoundFile", None)
    if hasattr(sound_class, "_sf_error_lock"):
        sound_class._sf_error_lock = threading.Lock()


after_fork(_release_lock)


@functools.cache
def _forward_sound_class() -> Any:
    import soundfile

    class ForwardSound(soundfile.SoundFile):  # type: ignore[misc]
        """soundfile seeks again after each read of a seekable file, which in FLAC costs as much as a crop."""

        def seekable(self) -> bool:
            return False

    return ForwardSound


def _open_for_one_read(blob: Blob) -> Any:
    if (path := blob.local_path) and not MANNER.overlaps:
        return _forward_sound_class()(path if os.name == "nt" else os.fsencode(path))
    # What opening reads is fetched first, as soundfile holds one lock for all threads meanwhile.
    if blob.head(_OPENING_BYTES)[:4] != b"fLaC":
        blob.head(_OPENING_BYTES, max(0, blob.size_bytes - _OPENING_BYTES))
    window = Window(blob, range(blob.size_bytes))
    try:
        return _forward_sound_class()(window)
    finally:
        raise_failure(window)


def _raise_if_storage_failed(blob: Blob, error: Exception) -> None:
    """soundfile drops the errno. Opening the file ourselves brings it back, unless the failure has passed."""
    if getattr(error, "code", None) == _SYSTEM_ERROR:
        blob.fs.open(blob.path).head(1)
        raise OSError(errno.EIO, "the system could not read it") from error


def open_sound(blob: Blob) -> Any:
    """Return `None` for a file that soundfile cannot open, or whose length it does not know."""
    import soundfile

    try:
        sound = _open_for_one_read(blob)
    except soundfile.SoundFileError as error:
        _raise_if_storage_failed(blob, error)
        return None
    is_unknown = sound.frames >= _UNKNOWN_FRAMES_FROM or (sound.frames <= 0 and blob.size_bytes > 4096)
    return None if is_unknown else sound


def mp3_preroll(channels: int, rate: int) -> int:
    """Return the frames to decode before a crop, which refill the bit reservoir at any bit rate."""
    if rate >= 32000:
        return 11 * 1152
    payload_bytes = 72 * 8000 // rate - 6 - (9 if channels == 1 else 17)
    return (255 // payload_bytes + 4) * 576


class SoundfileAudio(DecodedAudio):
    threads_from_bytes = 2**15

    def __init__(self, blob: Blob, sound: Any, frames: int) -> None:
        super().__init__(blob)
        if frames > _MOST_FRAMES_PER_BYTE * blob.size_bytes:
            raise ValueError(f"is corrupt: it is too short for the {frames:,} frames that it states")
        subtype = sound.subtype
        self.codec = subtype.lower()
        self.pcm_bits = PCM_BITS.get(subtype, 0)
        self.lossy = subtype not in _LOSSLESS
        self.seekable = not self.lossy
        if subtype == "DOUBLE":
            self.float_dtype = np.dtype(np.float64)
        self.info = Info((sound.channels, frames), FLOAT32, sound.samplerate)
        self._order = wav_order(blob, sound)
        # An unused handle serves the first read. It lies in a list, from which only one thread can pop it.
        self._unused: Slot[list[Any]] = Slot()
        DESCRIPTORS.admit(self._unused)
        self._unused.value = [sound]

    def count_frames(self) -> None:
        """Replace a length that was only estimated."""
        channels, frames = self.info.shape
        blocks = itertools.takewhile(np.size, self._blocks(0, 0, frames, _BLOCK_SAMPLES, exact=False))
        self.info = self.info._replace(shape=(channels, self._count_frames(blocks)))

    def _reading_from(self, blob: Blob) -> Self:
        self._unused.value = None
        return super()._reading_from(blob)

    def _fresh_sound(self) -> Any:
        try:
            return (self._unused.value or []).pop()
        except IndexError:
            return _open_for_one_read(self._blob)

    def _decode_from(self, start: int) -> int:
        return start if self.seekable else 0

    def _needed_frames(self, wanted: slice) -> tuple[int, int]:
        return self._decode_from(wanted.start), wanted.stop

    def _decode(self, start: int, stop: int, exact: bool) -> Array:
        (samples,) = self._blocks(self._decode_from(start), start, stop, stop - start, exact)
        return samples

    def _blocks(self, first: int, start: int, stop: int, block_frames: int, exact: bool) -> Iterator[Array]:
        """Decode from `first`, and yield what lies from `start` to `stop`."""
        dtype = self.exact_dtype if self.pcm_bits or exact else FLOAT32
        name = "int16" if dtype == np.int8 else dtype.name
        step = _BLOCK_SAMPLES // self.info.shape[0]
        source = None
        try:
            with self._fresh_sound() as sound:
                source = sound.name
                if first:
                    sound.seek(first)
                while start - first > step:
                    sound.read(step, name)
                    first += step
                for position in range(start, stop, block_frames):
                    end = min(stop, position + block_frames)
                    samples = sound.read(end - first, name, always_2d=True)[position - first :].T
                    raise_failure(source)
                    samples = (samples >> 8).astype(np.int8) if dtype == np.int8 else samples
                    yield samples[self._order] if self._order else samples
                    first = end
        except RuntimeError as error:
            raise_failure(source)
            _raise_if_storage_failed(self._blob, error)
            reason = getattr(error, "error_string", error)
            raise ValueError(f"is corrupt or truncated: {reason}") from error
