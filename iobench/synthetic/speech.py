"""Speech clips in speaker folders, as in VoxCeleb."""

import io
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import av
import numpy as np
import soundfile
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, PositiveInt, field_validator
from scipy.signal import lfilter

from iobench.synthetic.kind import Floats, Kind, excerpt, ordered

Format = Literal["wav", "flac", "mp3", "m4a", "ogg"]
Seconds = Annotated[float, Field(ge=0.01, le=600)]

_BANK_FRAMES = 2_000_000
# Measured at 16 kHz.
_BYTES_PER_FRAME = {"wav": 2.0, "flac": 1.06, "mp3": 0.32, "m4a": 0.4, "ogg": 0.32}
# Every encoder here takes these.
_SAMPLE_RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)


class Speech(Kind):
    default_count: ClassVar[int] = 1000

    formats: Annotated[tuple[Format, ...], Field(min_length=1)] = ("wav",)
    seconds: Annotated[tuple[Seconds, Seconds], AfterValidator(ordered)] = (4, 12)
    sample_rate: int = 16000
    clips_per_speaker: PositiveInt = 50

    @field_validator("formats", mode="before")
    @classmethod
    def _one_format_needs_no_list(cls, formats: object) -> object:
        return [formats] if isinstance(formats, str) else formats

    @field_validator("sample_rate")
    @classmethod
    def _rate_is_common(cls, sample_rate: int) -> int:
        if sample_rate not in _SAMPLE_RATES:
            raise ValueError(f"choose from {', '.join(map(str, _SAMPLE_RATES))}")
        return sample_rate

    def item_bytes(self) -> float:
        frame_bytes = sum(_BYTES_PER_FRAME[name] for name in self.formats) / len(self.formats)
        return sum(self.seconds) / 2 * self.sample_rate * frame_bytes

    def run_flags(self) -> list[str]:
        return ["--crop", f"{min(2, self.seconds[0]):g}s"]

    def write(self, folder: Path, count: int, rng: np.random.Generator) -> Iterator[int]:
        bank = _babble(self.sample_rate, rng)
        for index in range(count):
            frames = round(rng.uniform(*self.seconds) * self.sample_rate)
            # A faint second voice and random gains keep any two clips from sharing bytes.
            clip = excerpt(bank, frames, rng) * rng.uniform(0.7, 1.3)
            clip += excerpt(bank, frames, rng) * rng.uniform(0.005, 0.02)
            pcm = clip.clip(-32768, 32767, out=clip).astype(np.int16)
            speaker, number = divmod(index, self.clips_per_speaker)
            suffix = self.formats[index % len(self.formats)]
            path = folder / f"id{speaker:04d}" / f"{number:05d}.{suffix}"
            if number == 0:
                path.parent.mkdir()
            path.write_bytes(_encode(pcm, self.sample_rate, suffix))
            yield index + 1


def _babble(sample_rate: int, rng: np.random.Generator) -> Floats:
    """Vowels, hisses and pauses over room noise, in PCM16 units."""
    bank = rng.standard_normal(_BANK_FRAMES, np.float32) * 10
    start = 0
    while (frames := int(rng.uniform(0.08, 0.3) * sample_rate)) + start < len(bank):
        draw = rng.random()
        if draw < 0.75:
            sound = _vowel(frames, sample_rate, rng) if draw < 0.6 else 0.15 * rng.standard_normal(frames)
            bank[start : start + frames] += sound * np.hanning(frames) ** 0.5 * rng.uniform(500, 2800)
        start += frames
    return bank


def _vowel(frames: int, sample_rate: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Glottal pulses and breath through three formants, at unit power."""
    pitch_hz = rng.uniform(90, 240) * np.linspace(1, rng.uniform(0.85, 1.15), frames)
    sound = np.diff(np.floor(np.cumsum(pitch_hz / sample_rate)), prepend=0)
    sound += 0.05 * rng.standard_normal(frames) - sound.mean()
    voiced = np.zeros(frames)
    for low_hz, high_hz, gain in ((300, 800, 1), (900, 2200, 0.35), (2400, 3400, 0.15)):
        radius = np.exp(-np.pi * 120 / sample_rate)
        angle = 2 * np.pi * rng.uniform(low_hz, high_hz) / sample_rate
        formant = lfilter([1], [1, -2 * radius * np.cos(angle), radius**2], sound)
        voiced += gain * formant / formant.std()
    voiced /= voiced.std()
    return voiced


def _encode(pcm: NDArray[np.int16], sample_rate: int, suffix: Format) -> bytes:
    """Encode in memory, because soundfile syncs every file that it closes."""
    buffer = io.BytesIO()
    if suffix == "wav":
        with wave.open(buffer, "wb") as wav:
            wav.setparams((1, 2, sample_rate, len(pcm), "NONE", ""))
            wav.writeframes(pcm.data)
    elif suffix == "m4a":
        with av.open(buffer, "w", format="ipod") as container:
            stream = container.add_stream("aac", rate=sample_rate, layout="mono")
            stream.bit_rate = 3 * sample_rate
            frame = av.AudioFrame.from_ndarray(pcm[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = sample_rate, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    else:
        with soundfile.SoundFile(buffer, "w", sample_rate, 1, format=suffix) as file:
            # libvorbis puts a whole write on the stack.
            for start in range(0, len(pcm), 1 << 16):
                file.write(pcm[start : start + (1 << 16)])
    return buffer.getvalue()
