"""Which reader a file gets."""

import math

from iobench.formats.audio.ffmpeg import FfmpegAudio
from iobench.formats.audio.flac import describe_flac
from iobench.formats.audio.mp3 import describe_packets
from iobench.formats.audio.ogg import describe_ogg
from iobench.formats.audio.payload import (
    CONTRADICTORY,
    HEAD_BYTES,
    UNSTATED,
    Payload,
    find_payload,
    is_joined,
)
from iobench.formats.audio.samples import Audio
from iobench.formats.audio.sndfile import PCM_BITS, SoundfileAudio, open_sound
from iobench.formats.audio.tags import id3_bytes
from iobench.formats.audio.wav import describe_wav
from iobench.storage.base import Blob

_MATROSKA, _ASF = b"\x1a\x45\xdf\xa3", b"\x30\x26\xb2\x75"
_MP3_IN_WAV = b"\x55\0"
_MOST_SPARE_BYTES = 64  # the fields that start a chunk of audio, and a part of a frame
_SAMPLE_BITS = {**PCM_BITS, "ULAW": 8, "ALAW": 8, "FLOAT": 32, "DOUBLE": 64}


def describe_audio(blob: Blob) -> Audio:
    if not blob.size_bytes:
        raise EOFError("is empty")
    head = blob.head(HEAD_BYTES)
    if payload := find_payload(blob, head):
        return describe_wav(blob, head, payload) or _describe_payload(blob, payload)
    if head.startswith(b"OggS"):
        return describe_ogg(blob)
    if head.startswith((_MATROSKA, _ASF)) or head[4:8] == b"ftyp":
        if is_joined(blob, 0):
            raise ValueError(UNSTATED)
        return FfmpegAudio(blob)
    start = id3_bytes(head)
    if (blob.head(4, start) if start else head[:4]) == b"fLaC":
        return describe_flac(blob, head, start)
    return describe_packets(blob, start, blob.size_bytes) or _describe_unknown(blob)


def _describe_payload(blob: Blob, payload: Payload) -> Audio:
    stop = payload.start + payload.size_bytes
    is_mp3 = payload.chunks.get(b"fmt ", b"").startswith(_MP3_IN_WAV)
    if is_mp3 and (audio := describe_packets(blob, payload.start, stop)):
        return audio
    sound = open_sound(blob)
    bits = _SAMPLE_BITS.get(sound.subtype, 0) if sound else 0
    if sound is None or not (payload.is_stated or sound.frames):
        audio = FfmpegAudio(blob)
        # FFmpeg reads PCM by a header that soundfile rejects, even if the samples then do not fill the chunk.
        if (audio.codec or "").startswith("pcm_") and payload.size_bytes % math.prod(audio.info.shape) > 8:
            raise ValueError(CONTRADICTORY)
    else:
        # In W64 and SPHERE, soundfile takes the chunks and tags that follow for audio.
        frames = (
            min(sound.frames, 8 * payload.size_bytes // (bits * sound.channels)) if bits else sound.frames
        )
        audio = SoundfileAudio(blob, sound, frames)
    if not payload.is_stated:
        if bits and payload.size_bytes - math.prod(audio.info.shape) * bits // 8 > _MOST_SPARE_BYTES:
            raise ValueError(UNSTATED)
        return audio
    aiff_frames = int.from_bytes(payload.chunks.get(b"COMM", b"")[2:6], "big")
    if aiff_frames not in (0, audio.info.shape[1]) and not audio.lossy:
        raise ValueError(CONTRADICTORY)
    return audio


def _describe_unknown(blob: Blob) -> Audio:
    sound = open_sound(blob)
    if sound is None:
        return FfmpegAudio(blob)
    audio = SoundfileAudio(blob, sound, sound.frames)
    if sound.format == "MP3":
        audio.count_frames()
    return audio
