"""Which reader a file gets."""

import math

from iobench.formats.audio.channels import layout_caveats
from iobench.formats.audio.extents import CONTRADICTORY, HEAD_BYTES, UNSTATED, Extent, find_extent, is_joined
from iobench.formats.audio.ffmpeg import FfmpegAudio
from iobench.formats.audio.flac import describe_flac
from iobench.formats.audio.mp3 import describe_packets
from iobench.formats.audio.ogg import describe_ogg
from iobench.formats.audio.samples import Audio
from iobench.formats.audio.sndfile import PCM_BITS, SoundfileAudio, open_sound
from iobench.formats.audio.tags import id3_bytes
from iobench.formats.audio.wav import describe_wav
from iobench.storage.base import Blob

_MATROSKA, _ASF = b"\x1a\x45\xdf\xa3", b"\x30\x26\xb2\x75"
_MP3_IN_WAV = b"\x55\0"
_SAMPLE_BITS = {**PCM_BITS, "ULAW": 8, "ALAW": 8, "FLOAT": 32, "DOUBLE": 64}


def describe_audio(blob: Blob) -> Audio:
    if not blob.size_bytes:
        raise EOFError("is empty")
    head = blob.head(HEAD_BYTES)
    if extent := find_extent(blob, head):
        audio = describe_wav(blob, head, extent) or _describe_extent(blob, extent)
        if extent.caveats:
            audio.caveats += extent.caveats
        return audio
    if head.startswith(b"OggS"):
        return describe_ogg(blob)
    if head.startswith((_MATROSKA, _ASF)) or head[4:8] == b"ftyp":
        audio = FfmpegAudio(blob)
        audio.caveats += (UNSTATED,) if is_joined(blob, 0) else ()
        return audio
    start = id3_bytes(head)
    if (blob.head(4, start) if start else head[:4]) == b"fLaC":
        return describe_flac(blob, head, start)
    return describe_packets(blob, start, blob.size_bytes) or _describe_unknown(blob)


def _describe_extent(blob: Blob, extent: Extent) -> Audio:
    stop = extent.start + extent.size_bytes
    is_mp3 = extent.chunks.get(b"fmt ", b"").startswith(_MP3_IN_WAV)
    if is_mp3 and (audio := describe_packets(blob, extent.start, stop)):
        return audio
    sound = open_sound(blob)
    if sound is None or (extent.caveats and not sound.frames):
        audio = FfmpegAudio(blob)
        # FFmpeg reads PCM by a header that soundfile rejects, even if the samples then do not fill the chunk.
        if (audio.codec or "").startswith("pcm_") and extent.size_bytes % math.prod(audio.info.shape) > 8:
            audio.caveats += (CONTRADICTORY,)
    else:
        # In W64 and SPHERE, soundfile takes the chunks and tags that follow for audio.
        bits = 0 if extent.caveats else _SAMPLE_BITS.get(sound.subtype, 0)
        frames = min(sound.frames, 8 * extent.size_bytes // (bits * sound.channels)) if bits else sound.frames
        audio = SoundfileAudio(blob, sound, frames)
    aiff_frames = int.from_bytes(extent.chunks.get(b"COMM", b"")[2:6], "big")
    if aiff_frames not in (0, audio.info.shape[1]) and not (audio.lossy or extent.caveats):
        audio.caveats += (CONTRADICTORY,)
    if not (audio.codec or "").startswith(("alac", "aac")):
        audio.caveats += layout_caveats(extent.chunks, audio.info.shape[0])
    audio.caveats += () if extent.is_stated else (UNSTATED,)
    return audio


def _describe_unknown(blob: Blob) -> Audio:
    sound = open_sound(blob)
    if sound is None:
        return FfmpegAudio(blob)
    audio = SoundfileAudio(blob, sound, sound.frames)
    if sound.format == "MP3":
        audio.count_frames()
        audio.caveats = ("is an MP3 whose packets do not state their size, so a cut would go unnoticed",)
    return audio
