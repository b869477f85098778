"""Items that are a part of a stored array: a row, a segment of audio, or a member of a pack."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iobench.core.items import FLOAT32, Array, Box, DType, Info, Shape, box_shape, shift, whole
from iobench.formats.audio.samples import Audio, copy_samples
from iobench.formats.base import PlannedArray, StoredArray
from iobench.formats.checksums import checksum
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan

MISMATCH = (
    "does not match the checksum from its conversion: it is damaged, or has been changed since; "
    "convert the source again"
)


class View(PlannedArray):
    is_as_its_library_reads = False
    """Whether the format's own library gives this, and not the base."""

    def __init__(self, base: StoredArray, info: Info) -> None:
        self.base, self.info = base, info
        self.codec, self.seekable, self.lossy = base.codec, base.seekable, base.lossy
        self.threads_from_bytes, self.group_rows = base.threads_from_bytes, base.group_rows
        self.encoding, self.dimensions = base.encoding, base.dimensions
        self.other_metadata = base.other_metadata

    def base_box(self, box: Box) -> Box:
        """Return the box of the base that holds a box of this item."""
        return box

    def arrange(self, block: Array, box: Box) -> Array:
        """Return the part of a base box's contents that is `box`, without copying where that can be."""
        return block

    def plan(self, box: Box) -> ReadPlan:
        base_box = self.base_box(box)
        plan = self.base.plan(base_box)

        def decode(fetched: Sequence[Blob], out: Array) -> None:
            plan.decode(fetched, block := np.empty(box_shape(base_box), self.base.exact_dtype))
            copy_samples(out, self.arrange(block, box))

        return ReadPlan(plan.fetches, decode)

    @property
    def exact_dtype(self) -> DType:
        return self.base.exact_dtype

    def attrs(self) -> dict[str, Any]:
        return self.base.attrs()


class RowView(View):
    def __init__(self, base: StoredArray, row: int) -> None:
        super().__init__(base, Info(base.info.shape[1:], base.info.dtype))
        self._row = slice(row, row + 1)
        self.chunks = base.chunks and base.chunks[1:]
        self.dimensions = base.dimensions and base.dimensions[1:]

    def base_box(self, box: Box) -> Box:
        return (self._row, *box)

    def arrange(self, block: Array, box: Box) -> Array:
        return block[0, ...]

    def plan(self, box: Box) -> ReadPlan:
        plan = self.base.plan((self._row, *box))
        return ReadPlan(plan.fetches, lambda fetched, out: plan.decode(fetched, out[np.newaxis]))


class SegmentView(View):
    """A range of one axis."""

    def __init__(self, base: StoredArray, axis: int, start: int, length: int) -> None:
        shape = (*base.info.shape[:axis], length, *base.info.shape[axis + 1 :])
        super().__init__(base, base.info._replace(shape=shape))
        self._axis, self._start = axis, start
        self.chunks, self.fortran_order = base.chunks, base.fortran_order

    def base_box(self, box: Box) -> Box:
        axis, start = self._axis, self._start
        return (*box[:axis], slice(box[axis].start + start, box[axis].stop + start), *box[axis + 1 :])

    def plan(self, box: Box) -> ReadPlan:
        return self.base.plan(self.base_box(box))


class Rearranged(View):
    """Some of the base's axes, in another order. The others have one element."""

    is_as_its_library_reads = True

    def __init__(self, base: StoredArray, axes: Sequence[int]) -> None:
        super().__init__(base, base.info._replace(shape=tuple(base.info.shape[axis] for axis in axes)))
        self._axes, self.chunks = axes, base.chunks and tuple(base.chunks[axis] for axis in axes)

    def base_box(self, box: Box) -> Box:
        wanted = dict(zip(self._axes, box))
        return tuple(wanted.get(axis, slice(0, 1)) for axis in range(len(self.base.info.shape)))

    def arrange(self, block: Array, box: Box) -> Array:
        return self.shown(block, self._axes)

    @staticmethod
    def shown(block: Array, axes: Sequence[int]) -> Array:
        hidden = [axis for axis in range(block.ndim) if axis not in axes]
        return np.asarray(block.transpose(*hidden, *axes)[(0,) * len(hidden)])


class Stored(View):
    """An item as a conversion stored it: a whole array, or flat from `start` in a pack.

    Audio lies there in its exact dtype; in a pack its channels are interleaved.
    """

    checksums: Sequence[tuple[Box | None, int]] = ()
    """Of boxes of the base that make up the item. `None` is all of it."""

    def __init__(self, base: StoredArray, start: int | None, shape: Shape, rate: int, pcm_bits: int) -> None:
        super().__init__(base, Info(shape, FLOAT32, rate) if rate else Info(shape, base.info.dtype))
        self._whole, self._is_base = whole(shape), start is None and self.info == base.info
        self.pcm_bits = pcm_bits
        self._start = start
        self._step = -1 if rate else 1
        self._flat_shape = shape[:: self._step]
        if start is None:
            self.chunks = base.chunks
        elif base.chunks and shape:
            inner = self._flat_shape[1:]
            self.chunks = (-(-base.chunks[0] // max(1, math.prod(inner))), *inner)[:: self._step]

    def base_box(self, box: Box) -> Box:
        if self._start is None:
            return box
        outer = box[:: self._step][0] if box else slice(0, 1)
        stride = math.prod(self._flat_shape[1:])
        return (slice(self._start + outer.start * stride, self._start + outer.stop * stride),)

    def arrange(self, block: Array, box: Box) -> Array:
        if self._start is None:
            return block
        if not box:
            return block.reshape(())
        rows = block.reshape(-1, *self._flat_shape[1:])[(slice(None), *box[:: self._step][1:])]
        return rows.T if self._step < 0 else rows

    def plan(self, box: Box) -> ReadPlan:
        if box != self._whole:
            return self.base.plan(box) if self._is_base else super().plan(box)
        base_box, dtype = self.base_box(box), self.base.exact_dtype
        plan = self.base.plan(base_box)

        def decode(fetched: Sequence[Blob], out: Array) -> None:
            is_direct = self._start is None and out.dtype == dtype
            plan.decode(fetched, block := out if is_direct else np.empty(box_shape(base_box), dtype))
            for part, expected in self.checksums:
                if checksum(block[shift(part, base_box)] if part else block) != expected:
                    raise ValueError(MISMATCH)
            if not is_direct:
                copy_samples(out, self.arrange(block, box))

        return ReadPlan(plan.fetches, decode)

    def plan_runs(self, starts: Array, length: int) -> ReadPlan | None:
        return self.base.plan_runs(starts, length) if self._is_base else None

    def check(self) -> None:
        for part, expected in self.checksums:
            box = part or self.base_box(self._whole)
            self.base.read(box, block := np.empty(box_shape(box), self.base.exact_dtype))
            if checksum(block) != expected:
                raise ValueError(MISMATCH)


def layers(array: StoredArray) -> Iterator[StoredArray]:
    """Yield an array, and all that it is a view of."""
    yield array
    while isinstance(array, View):
        yield (array := array.base)


def pcm_bits_of(array: StoredArray) -> int:
    """Return the width of a sample of integer audio, and 0 for any other array."""
    while isinstance(array, View) and not isinstance(array, Stored):
        array = array.base
    return array.pcm_bits if isinstance(array, Audio | Stored) else 0
