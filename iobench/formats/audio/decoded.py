"""What the audio decoders share."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from iobench.core.items import Array, Box
from iobench.formats.audio.samples import Audio, copy_samples
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan
from iobench.storage.pools import DECODED_BYTES, Slot

_MAX_KEPT_BYTES = 64 * 2**20
_FETCHED_BYTES = 2 * 2**20


class DecodedAudio(Audio):
    """Audio that a library decodes.

    Where only decoding tells the true length, those samples serve the first read and are then dropped.
    """

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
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

    def _needed_frames(self, wanted: slice) -> tuple[int, int]:
        return 0, self.info.shape[1]

    def plan(self, box: Box) -> ReadPlan:
        """Fetch the bytes in which the frames would lie at a constant bit rate, with a margin."""
        (start, stop), size_bytes, frames = (
            self._needed_frames(box[1]),
            self._blob.size_bytes,
            self.info.shape[1],
        )
        margin = 16 * 1024 + size_bytes // 50
        low = max(0, size_bytes * start // frames - margin)
        high = min(size_bytes, size_bytes * stop // frames + margin, low + _FETCHED_BYTES)
        starts = (low,) if margin < _FETCHED_BYTES else ()
        return ReadPlan([(self._blob, starts, high - low)], functools.partial(self._fill, box))

    def _fill(self, box: Box, fetched: Sequence[Blob], out: Array) -> None:
        channels, frames = box
        kept, self._kept.value = self._kept.value, None
        if kept is None:
            samples = self._decode(frames.start, frames.stop, exact=out.dtype != self.info.dtype)
        else:
            samples = kept[:, frames]
        if samples.shape != (self.info.shape[0], out.shape[1]):
            raise EOFError(f"is truncated or corrupt: it does not hold its {self.info.shape[1]:,} frames")
        copy_samples(out, samples[channels])
