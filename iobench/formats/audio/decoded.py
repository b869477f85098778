"""What the audio decoders share."""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from iobench.core.items import Array, Box
from iobench.formats.audio.samples import Audio, copy_samples
from iobench.storage.base import Blob
from iobench.storage.overlap import MANNER
from iobench.storage.plans import Fetch, ReadPlan
from iobench.storage.pools import DECODED_BYTES, Slot

_MAX_KEPT_BYTES = 64 * 2**20
_FETCHED_BYTES = 2 * 2**20
_HEADER_BYTES, _SMALL_BYTES = 64 * 1024, 256 * 1024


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
        fetch: Fetch = self._blob, (low,) if margin < _FETCHED_BYTES else (), high - low
        if MANNER.overlaps and self._kept.value is None:  # decoders read the header again, and search
            is_small = size_bytes <= _SMALL_BYTES
            fetch = self._blob, (0, low), (size_bytes if is_small else _HEADER_BYTES, high - low)
        return ReadPlan([fetch], functools.partial(self._fill, box))

    def _reading_from(self, blob: Blob) -> Self:
        twin = copy.copy(self)
        twin._blob = blob
        return twin

    def _fill(self, box: Box, fetched: Sequence[Blob], out: Array) -> None:
        channels, frames = box
        kept, self._kept.value = self._kept.value, None
        if kept is None:
            decoder = self if fetched[0] is self._blob else self._reading_from(fetched[0])
            samples = decoder._decode(frames.start, frames.stop, exact=out.dtype != self.info.dtype)
        else:
            samples = kept[:, frames]
        if samples.shape != (self.info.shape[0], out.shape[1]):
            raise EOFError(f"is truncated or corrupt: it does not hold its {self.info.shape[1]:,} frames")
        copy_samples(out, samples[channels])
