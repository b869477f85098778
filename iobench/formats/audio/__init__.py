"""Audio files. The content decides the decoder, because suffixes lie: TIMIT's `.WAV` files are SPHERE."""

from dataclasses import dataclass

from iobench.formats.audio.baselines import LIBRARIES
from iobench.formats.audio.describing import describe_audio
from iobench.formats.base import HeaderFormat, Library, StoredArray
from iobench.storage.base import Blob


@dataclass
class AudioFormat(HeaderFormat):
    name: str
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()
    trailer_bytes: int = 0

    @property
    def kind(self) -> str:
        return "audio"

    def describe(self, blob: Blob) -> StoredArray:
        return describe_audio(blob)

    def libraries(self) -> tuple[Library, ...]:
        return LIBRARIES


AUDIO_FORMATS = (
    AudioFormat("wav", (".wav", ".wave", ".rf64", ".bwf", ".w64"), (b"RIFF", b"RIFX", b"RF64")),
    AudioFormat("flac", (".flac",), (b"fLaC",), trailer_bytes=16 * 1024),
    AudioFormat("ogg", (".ogg", ".oga"), (b"OggS",)),
    AudioFormat("opus", (".opus",)),
    AudioFormat("mp3", (".mp3",), (b"ID3",)),
    AudioFormat("m4a", (".m4a", ".m4b", ".aac", ".mp4")),
    AudioFormat("webm", (".webm", ".weba", ".mka")),
    AudioFormat("aiff", (".aif", ".aiff", ".aifc"), (b"FORM",)),
    AudioFormat("sphere", (".sph", ".nist"), (b"NIST_1A",)),
    AudioFormat("au", (".au", ".snd")),
    AudioFormat("caf", (".caf",)),
)
