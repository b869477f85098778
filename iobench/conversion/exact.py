"""The source's values as they are to be stored."""

import math
from collections.abc import Sequence

import numpy as np

from iobench.conversion.casting import Loss
from iobench.conversion.settings import Changes
from iobench.core.items import Array, Box, DType, Info, allocate, box_shape, whole
from iobench.formats.audio.adapted import adapt
from iobench.formats.audio.samples import copy_samples
from iobench.formats.base import StoredArray
from iobench.reading.source import Source


class _InMemory(StoredArray):
    def __init__(self, info: Info, values: Array) -> None:
        self.info, self._values = info, values

    @property
    def exact_dtype(self) -> DType:
        return self._values.dtype

    def read(self, box: Box, out: Array) -> None:
        copy_samples(out, self._values[box])


class ExactReader:
    """Reads PCM as integers, resamples where asked, and decodes an item that cannot seek only once."""

    def __init__(self, source: Source, changes: Changes) -> None:
        self.source, self.loss = source, Loss()
        self._changes = changes
        self._decoded: tuple[int, StoredArray] | None = None

    def _original(self, position: int, array: StoredArray, box: Box | None) -> StoredArray:
        if array.seekable or (box == whole(array.info.shape) and self._adapted(array) is array):
            return array
        if self._decoded is None or self._decoded[0] != position:
            self._decoded = None
            self._decoded = position, _InMemory(array.info, self.source.read_exact(position))
        return self._decoded[1]

    def _adapted(self, array: StoredArray) -> StoredArray:
        return adapt(array, self._changes.sample_rate, self._changes.mono)

    def info(self, position: int) -> Info:
        return self._adapted(self.source.array(position)).info

    def read(self, positions: Sequence[int], boxes: Sequence[Box]) -> list[Array]:
        source = self.source
        originals = list(map(self._original, positions, source.describe(positions), boxes))
        arrays = list(map(self._adapted, originals))
        outs = [allocate(box_shape(box), array.exact_dtype, source.path) for array, box in zip(arrays, boxes)]
        source.fill(positions, arrays, boxes, outs)
        for position, original, array, box in zip(positions, originals, arrays, boxes):
            if array is not original:
                self._note_adaptation(position, original, array, box)
        return outs

    def _note_adaptation(self, position: int, original: StoredArray, adapted: StoredArray, box: Box) -> None:
        """Measure what resampling and mixing lose, by converting back and comparing with the original."""
        channels, frames = original.info.shape
        ratio = frames / max(1, adapted.info.shape[1])
        span = slice(int(box[1].start * ratio), min(frames, int(box[1].stop * ratio)))
        back = adapt(adapted, original.info.sample_rate, mono=False)
        boxes = [(slice(0, channels), span), (slice(0, back.info.shape[0]), span)]
        before, after = (np.empty(box_shape(part), np.float32) for part in boxes)
        self.source.fill([position] * 2, [original, back], boxes, [before, after])
        self.loss.note_error(before, after)


def flat_request(info: Info, start: int, stop: int) -> tuple[Box, slice]:
    """Return the box that holds a segment of a flattened item, and where the segment lies in that box."""
    if not info.shape:
        return (), slice(0, 1)
    outer = 1 if info.sample_rate else 0
    stride = math.prod(info.shape) // info.shape[outer]
    rows = slice(start // stride, -(-stop // stride))
    box = tuple(rows if axis == outer else slice(0, size) for axis, size in enumerate(info.shape))
    return box, slice(start - rows.start * stride, stop - rows.start * stride)
