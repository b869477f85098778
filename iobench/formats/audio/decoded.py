"""What the audio decoders share."""

from collections.abc import Iterable

import numpy as np

from iobench.formats.audio.samples import Audio, copy_samples
from iobench.items import Array, Box
from iobench.ranges.files import File
from iobench.ranges.pools import DECODED_BYTES, Slot

_MAX_KEPT_BYTES = 64 * 2**20
_ANNOUNCE_BYTES = 2 * 2**20


class DecodedAudio(Audio):
    """Audio that a library decodes.

    Where only decoding tells the true length, those samples serve the first read and are then dropped.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        self._kept: Slot[Array] = Slot()
        self._kept.value = None

    def _decode(self, start: int, stop: int, exact: bool) -> Array:
        """Return `(channels, frames)`; fewer frames where the file ends early."""
        raise NotImplementedError

    def _count_frames(self, blocks: Iterable[Array]) -> int:
        frames = size_bytes = 0
        kept = []
        for block in blocks:
            frames += block.shape[1]
            size_bytes += block.nbytes
            if size_bytes <= _MAX_KEPT_BYTES:
                kept.append(block)
            else:
                kept.clear()
        if 0 < size_bytes <= _MAX_KEPT_BYTES:
            DECODED_BYTES.admit(self._kept, size_bytes)
            self._kept.value = kept[0] if len(kept) == 1 else np.concatenate(kept, axis=1)
        return frames

    def read(self, box: Box, out: Array) -> None:
        channels, frames = box
        self._file.check()
        kept, self._kept.value = self._kept.value, None
        if kept is None:
            samples = self._decode(frames.start, frames.stop, exact=out.dtype != self.info.dtype)
        else:
            samples = kept[:, frames]
        if samples.shape != (self.info.shape[0], out.shape[1]):
            raise EOFError(f"is truncated or corrupt: it does not hold its {self.info.shape[1]:,} frames")
        copy_samples(out, samples[channels])

    def _announce_bytes(self, start: int, stop: int) -> None:
        """Announce the bytes in which these frames would lie at a constant bit rate, with a margin."""
        size_bytes, frames = self._file.size_bytes, self.info.shape[1]
        margin = 16 * 1024 + size_bytes // 50
        low = max(0, size_bytes * start // frames - margin)
        high = min(size_bytes, size_bytes * stop // frames + margin)
        if margin < _ANNOUNCE_BYTES:
            self._file.handle().announce(low, min(high - low, _ANNOUNCE_BYTES))
