"""The plans for an array that lies uncompressed in one byte range of a file, in whichever format."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iobench.core.items import Array, Box, DType, array_info
from iobench.formats.base import MERGE_GAP_BYTES, PlannedArray
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan

# Longer runs gain nothing from being gathered, and read faster from a file than through page faults.
_GATHER_BYTES = 64 * 1024
# Up to this span, one read and a strided copy beat setting up a mapping.
_SMALL_SPAN_BYTES = 256 * 1024
_LEAST_READ_BYTES, _MOST_READ_BYTES = 16 * 1024, 16 * 2**20
MOST_PADDING_BYTES = 4096


def refuse_surplus(rest: bytes) -> None:
    """Raise if more than padding follows an array. Pass up to `MOST_PADDING_BYTES + 1` of those bytes."""
    if len(rest) > MOST_PADDING_BYTES or rest.strip(b"\0 \r\n"):
        raise ValueError(
            "holds more data than its header states, as when arrays are appended or a writer was stopped; "
            "write it again as one array, or each array to a file of its own"
        )


def check_ends_at(blob: Blob, end: int) -> None:
    if blob.size_bytes > end:
        refuse_surplus(blob.head(MOST_PADDING_BYTES + 1, end))


class ContiguousArray(PlannedArray):
    def __init__(
        self,
        blob: Blob,
        offset: int,
        shape: Sequence[int],
        dtype: DType,
        *,
        fortran_order: bool = False,
        attrs: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self.info = array_info(shape, dtype)
        if (end := offset + self.info.size_bytes) > blob.size_bytes:
            raise EOFError(
                f"is truncated: the shape {self.info.shape} needs {end:,} bytes, "
                f"but the file has {blob.size_bytes:,}"
            )
        self.fortran_order = fortran_order and len(shape) > 1
        self._blob, self._offset, self._dtype, self._attrs = blob, offset, dtype, attrs
        self._shape = shape = self.info.shape[:: -1 if self.fortran_order else 1]
        self._strides = tuple([math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))])

    def _ranges(self, box: Box) -> tuple[list[int], int]:
        """Return the starts of the byte ranges that cover a box, and their common size."""
        first = self._offset + sum([axis.start * stride for axis, stride in zip(box, self._strides)])
        size = self._dtype.itemsize
        starts = None
        for axis, stride in zip(box[::-1], self._strides[::-1]):
            count = axis.stop - axis.start
            if count == 1:
                continue
            if starts is None and stride - size <= MERGE_GAP_BYTES:
                size += (count - 1) * stride
            else:
                steps = np.arange(count, dtype=np.int64) * stride
                starts = first + steps if starts is None else np.add.outer(steps, starts).ravel()
        return [first] if starts is None else starts.tolist(), size

    def plan(self, box: Box) -> ReadPlan:
        box, dtype = box[::-1] if self.fortran_order else box, self._dtype
        starts, size = self._ranges(box)

        def decode(fetched: Sequence[Blob], out: Array) -> None:
            blob, out = fetched[0], out.T if self.fortran_order else out
            if len(starts) == 1 and size == out.nbytes and out.dtype == dtype and out.flags.c_contiguous:
                blob.read_into(starts[0], out.reshape(-1).view(np.uint8))
            elif len(starts) == 1 and size <= _SMALL_SPAN_BYTES:
                out[...] = np.ndarray(out.shape, dtype, blob.read(starts[0], size), 0, self._strides)
            elif not blob.is_mappable:
                self._read_in_parts(blob, box, out)
            elif blob.was_cold and len(starts) > 1 and _LEAST_READ_BYTES <= size <= _MOST_READ_BYTES:
                self._read_ranges(blob, starts, size, out)
            else:
                out[...] = np.ndarray(self._shape, dtype, blob.mapping(), self._offset)[box]

        return ReadPlan([(self._blob, starts, size)], decode)

    def _read_in_parts(self, blob: Blob, box: Box, out: Array) -> None:
        starts, size = self._ranges(box)
        if size <= _MOST_READ_BYTES:
            self._read_ranges(blob, starts, size, out)
            return
        axis = next(axis for axis, count in enumerate(out.shape) if count > 1)
        start, half = box[axis].start, out.shape[axis] // 2
        for low, high in ((0, half), (half, out.shape[axis])):
            part = (*box[:axis], slice(start + low, start + high), *box[axis + 1 :])
            self._read_in_parts(blob, part, out[(*[slice(None)] * axis, slice(low, high))])

    def _read_ranges(self, blob: Blob, starts: list[int], size: int, out: Array) -> None:
        """Faulting new pages into a mapping costs more than copying them, and so does reclaiming them."""
        outer = next(axes for axes in range(out.ndim + 1) if math.prod(out.shape[:axes]) == len(starts))
        buffer = np.empty(size, np.uint8)
        part = np.ndarray(out.shape[outer:], self._dtype, buffer, 0, self._strides[outer:])
        for place, start in zip(np.ndindex(out.shape[:outer]), starts):
            blob.read_into(start, buffer)
            out[place] = part

    def plan_runs(self, starts: Array, length: int) -> ReadPlan | None:
        row_bytes = self._strides[0]
        if self.fortran_order or not 0 < length * row_bytes <= _GATHER_BYTES:
            return None

        def decode(fetched: Sequence[Blob], out: None) -> Array:
            if not fetched[0].is_mappable:
                rows = np.empty((len(starts), length * row_bytes), np.uint8)
                for place in np.argsort(starts).tolist():
                    fetched[0].read_into(self._offset + int(starts[place]) * row_bytes, rows[place])
                values = rows.view(self._dtype).reshape(len(starts), length, *self._shape[1:])
                return values.astype(self.info.dtype, copy=False)
            shape = (self._shape[0] - length + 1, length, *self._shape[1:])
            mapping = fetched[0].mapping(small_reads=True)
            runs: Array = np.ndarray(shape, self._dtype, mapping, self._offset, (row_bytes, *self._strides))
            # `take` is faster, but would first copy runs that overlap, or that are not aligned.
            is_plain = runs.flags.c_contiguous and runs.flags.aligned
            return (runs.take(starts, 0) if is_plain else runs[starts]).astype(self.info.dtype, copy=False)

        return ReadPlan([(self._blob, self._offset + starts * row_bytes, length * row_bytes)], decode)

    def attrs(self) -> dict[str, Any]:
        return self._attrs()
