"""How people read audio without iobench."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.core.items import Array, Box
from iobench.formats.audio.channels import wav_order
from iobench.formats.audio.ffmpeg import decode_blocks, open_stream
from iobench.formats.audio.samples import copy_samples
from iobench.formats.base import Library
from iobench.storage.local import LOCAL


@dataclass
class _Decoded:
    samples: Array
    sample_rate: int
    seeks = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.shape

    def __getitem__(self, box: Box) -> Array:
        return self.samples[box]


class _Seeking:
    def __init__(self, sound: Any) -> None:
        self._sound = sound
        self.shape, self.sample_rate = (sound.channels, sound.frames), sound.samplerate

    def __getitem__(self, box: Box) -> Any:
        channels, frames = box
        with self._sound as sound:
            sound.seek(frames.start)
            return sound.read(frames.stop - frames.start, "float32", always_2d=True).T[channels]


def _with_pyav(path: str) -> _Decoded:
    with open_stream(path) as stream:
        stored = np.concatenate(list(decode_blocks(stream)), axis=1)
        samples = stored
        if stored.dtype != np.float32:
            copy_samples(samples := np.empty(stored.shape, np.float32), stored)
        return _Decoded(samples, stream.codec_context.sample_rate)


def _in_wav_order(samples: Array, path: str, sound: Any) -> Array:
    """Without this step a library's channels could not be compared with iobench's."""
    order = wav_order(LOCAL.open(path), sound) if len(samples) > 2 else None
    return samples[order] if order else samples


def _whole(path: str, name: str) -> _Decoded:
    import soundfile

    try:
        with soundfile.SoundFile(path) as sound:
            samples = sound.read(sound.frames, "float32", always_2d=True).T
            return _Decoded(_in_wav_order(samples, path, sound), sound.samplerate)
    except (soundfile.SoundFileError, ValueError):
        return _with_pyav(path)


def _seek(path: str, name: str) -> Any:
    import soundfile

    try:
        sound = soundfile.SoundFile(path)
    except soundfile.SoundFileError:
        return _with_pyav(path)
    if sound.subtype.startswith(("PCM", "FLOAT", "DOUBLE")) and sound.frames < 2**40:
        return _Seeking(sound)
    sound.close()  # a plain seek in a lossy file gives other samples
    return _whole(path, name)


def _with_librosa(path: str, name: str) -> _Decoded:
    import librosa
    import soundfile

    samples, rate = librosa.load(path, sr=None, mono=False)
    samples = np.atleast_2d(samples)
    if len(samples) > 2:
        with contextlib.suppress(soundfile.SoundFileError), soundfile.SoundFile(path) as sound:
            samples = _in_wav_order(samples, path, sound)
    return _Decoded(samples, int(rate))


_SEEK_USAGE = """\
import random, soundfile
def load_crop(path, frames):
    with soundfile.SoundFile(path) as file:
        start = random.randint(0, max(0, file.frames - frames))
        if file.subtype.startswith(("PCM", "FLOAT", "DOUBLE")):  # only these seek exactly
            file.seek(start)
            return file.read(frames, "float32")
        return file.read(dtype="float32")[start : start + frames]
# and in your DataLoader: {workers}"""

SEEKING = "soundfile-seek"
LIBRARIES = (
    Library("soundfile", _whole),
    Library(SEEKING, _seek, usage=_SEEK_USAGE),
    Library("librosa", _with_librosa),
)
