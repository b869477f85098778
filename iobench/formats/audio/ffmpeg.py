"""Audio that only PyAV decodes. It is always decoded from the start: AAC differs after any seek."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from iobench.formats.audio.decoded import DecodedAudio
from iobench.formats.base import Finish
from iobench.items import FLOAT32, Array, Box, Info
from iobench.ranges.files import File

# No playlists or other formats that would open further files or hosts.
_OPTIONS = {
    "format_whitelist": "aac,aiff,asf,au,caf,flac,matroska,webm,mov,mp4,m4a,mp3,nistsphere,ogg,w64,wav",
    "protocol_whitelist": "file",
}
_LOSSLESS_CODECS = ("alac", "flac", "pcm_", "shorten", "wavpack")
_BLOCK_FRAMES = 2**18
_DAMAGE_TOLERANCE_S = 0.25


@contextlib.contextmanager
def open_stream(path: str) -> Iterator[Any]:
    import av

    # Tags in another encoding must not stop a read. PyAV 19 has no such argument.
    tags: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(path, options=_OPTIONS, **tags) as container:
            if not container.streams.audio:
                raise ValueError("holds no audio")
            stream = container.streams.audio[0]
            if stream.codec_context is None:
                raise ValueError("has a sample format that neither soundfile nor PyAV decodes")
            stream.codec_context.thread_count = 1
            yield stream
    except av.FFmpegError as error:
        raise ValueError(f"is corrupt, truncated or in an unsupported encoding: {error.strerror}") from error


def decode_blocks(stream: Any, stop: int | None = None) -> Generator[Array, None, None]:
    """Yield `(channels, frames)` blocks from the start, until at least `stop` frames have come."""
    import av

    # Joining packets in C is several times faster than making an array of each.
    queue = av.AudioFifo()
    decoded = 0
    for frame in stream.container.decode(stream):
        frame.pts = None
        queue.write(frame)
        decoded += frame.samples
        if stop is not None and decoded >= stop:
            break
        if queue.samples >= _BLOCK_FRAMES:
            yield _samples(queue.read())
    if queue.samples:
        yield _samples(queue.read())


def _samples(frame: Any) -> Array:
    samples: Array = frame.to_ndarray()
    if not frame.format.is_planar:
        samples = samples.reshape(frame.samples, -1).T
    return (samples ^ np.uint8(128)).view(np.int8) if samples.dtype == np.uint8 else samples


class FfmpegAudio(DecodedAudio):
    seekable = False

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._used_low_byte = False
        with open_stream(file.path) as stream:
            frames = self._count_frames(map(self._note_format, decode_blocks(stream)))
            if not frames:
                raise ValueError("is corrupt: it holds no audio that can be decoded")
            self.codec = stream.codec_context.name
            self.lossy = not self.codec.startswith(_LOSSLESS_CODECS)
            self.info = Info((self._channels, frames), FLOAT32, stream.codec_context.sample_rate)
            self._check_complete(stream)
        if self.pcm_bits == 32 and not self._used_low_byte:
            self.pcm_bits = 24

    def _note_format(self, block: Array) -> Array:
        self._channels = len(block)
        if block.dtype.kind == "f":
            self.float_dtype = block.dtype
        else:
            self.pcm_bits = 8 * block.dtype.itemsize
            self._used_low_byte |= bool(block.astype(np.uint8).any())
        return block

    def _check_complete(self, stream: Any) -> None:
        """FFmpeg ends quietly at a cut. These containers state a duration, where others estimate one."""
        container = stream.container
        if not container.format.name.startswith(("mov", "flac", "matroska")):
            return
        if stream.duration:
            stated_s = float(stream.duration * stream.time_base)
        else:
            stated_s = (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
        decoded_s = self.info.shape[1] / (self.info.sample_rate or 1)
        if decoded_s < stated_s - _DAMAGE_TOLERANCE_S:
            raise EOFError(f"is truncated: it holds {decoded_s:.2f} s of its {stated_s:.2f} s of audio")

    def announce(self, box: Box) -> Finish:
        self._announce_bytes(0, self.info.shape[1])
        return super().announce(box)

    def _decode(self, start: int, stop: int, exact: bool) -> Array:
        wanted = []
        position = 0
        with open_stream(self._file.path) as stream:
            for block in decode_blocks(stream, stop):
                if position + block.shape[1] > start:
                    wanted.append(block[:, max(0, start - position) : stop - position])
                position += block.shape[1]
        return np.concatenate(wanted, axis=1) if wanted else np.empty((0, 0))
