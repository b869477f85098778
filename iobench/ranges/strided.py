"""An array that lies uncompressed in one stretch of a file."""

import math
from collections.abc import Callable

import numpy as np

from iobench.items import Array, Box, DType, Shape
from iobench.ranges.files import File

# A gap this small costs less to read through than a second request does.
_MERGE_GAP_BYTES = 8 * 1024
# Further into one long range, the kernel's own read-ahead does as well.
_ANNOUNCE_AHEAD_BYTES = 4 * 2**20
# Up to this span, one read and a strided copy beat setting up a mapping.
_SMALL_SPAN_BYTES = 256 * 1024


class Extent:
    """A C-ordered array of `dtype` at `offset`."""

    __slots__ = ("dtype", "file", "offset", "shape", "strides")

    def __init__(self, file: File, offset: int, shape: Shape, dtype: DType) -> None:
        end = offset + math.prod(shape) * dtype.itemsize
        if end > file.size_bytes:
            raise EOFError(
                f"is truncated: the shape {shape} needs {end:,} bytes, but the file has {file.size_bytes:,}"
            )
        self.file, self.offset, self.shape, self.dtype = file, offset, shape, dtype
        self.strides = tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))

    def ranges(self, box: Box) -> tuple[list[int], int]:
        """Return the starts of the byte ranges that cover a box, and their common size."""
        first = self.offset + sum([axis.start * stride for axis, stride in zip(box, self.strides)])
        size = self.dtype.itemsize
        starts = None
        for axis, stride in zip(box[::-1], self.strides[::-1]):
            count = axis.stop - axis.start
            if count == 1:
                continue
            if starts is None and stride - size <= _MERGE_GAP_BYTES:
                size += (count - 1) * stride
            else:
                steps = np.arange(count, dtype=np.int64) * stride
                starts = first + steps if starts is None else np.add.outer(steps, starts).ravel()
        return [first] if starts is None else starts.tolist(), size

    def announce(self, box: Box) -> Callable[[Array], None]:
        """Start loading a box, and return the function that copies it into an array."""
        starts, size = self.ranges(box)
        handle = self.file.handle()
        if len(starts) > 1:
            handle.announce_all(starts, size)
        else:
            handle.announce(starts[0], min(size, _ANNOUNCE_AHEAD_BYTES))

        def finish(out: Array) -> None:
            if len(starts) == 1 and size == out.nbytes and out.dtype == self.dtype and out.flags.c_contiguous:
                handle.read_into(starts[0], out.reshape(-1).view(np.uint8))
            elif len(starts) == 1 and size <= _SMALL_SPAN_BYTES:
                out[...] = np.ndarray(out.shape, self.dtype, handle.read(starts[0], size), 0, self.strides)
            else:
                out[...] = np.ndarray(self.shape, self.dtype, handle.mapping(self.file), self.offset)[box]

        return finish

    def gather(self, starts: Array, length: int) -> Array:
        """Return the runs of `length` along axis 0 at `starts`, in one copy from a mapping."""
        handle = self.file.handle()
        row_bytes = self.strides[0]
        handle.announce_all(self.offset + starts * row_bytes, length * row_bytes)
        runs: Array = np.ndarray(
            (self.shape[0] - length + 1, length, *self.shape[1:]),
            self.dtype,
            handle.mapping(self.file, small_reads=True),
            self.offset,
            (row_bytes, *self.strides),
        )
        return runs[starts]
