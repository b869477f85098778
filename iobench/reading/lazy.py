"""A view of one item that stands in for a read-only memmap."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from iobench.core.errors import Error, IndexingError, TransientError
from iobench.core.items import Array, Box, DType, Shape, resolve, spell_out
from iobench.core.retries import retried
from iobench.reading.source import Source


class LazyArray:
    """Indexes like a numpy array. Each indexing is a planned read, and returns a new array."""

    def __init__(self, source: Source, position: int) -> None:
        self._source = source.take([position])
        self._array = self._source.array(0)
        self._source.catalog.close()
        self.shape: Shape = self._array.info.shape
        self.dtype: DType = self._array.info.dtype
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.nbytes = self._array.info.size_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyArray, (self._source, 0)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an iobench array is on disk, so it cannot be had without a copy")
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<iobench.array {self.dtype} {self.shape} in {self._source.catalog.where(0)}>"

    def _read(self, boxes: list[Box]) -> list[Array]:
        return self._source.read([0] * len(boxes), [self._array] * len(boxes), boxes)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        try:
            return self._index(parts)
        except TransientError:
            return retried(self._index_afresh, parts)

    def _index_afresh(self, parts: tuple[Any, ...]) -> Any:
        array = self._source.array(0)
        self._source.catalog.close()
        if array.info != self._array.info:
            self._source.close()
            raise Error(f"{self._source.catalog.where(0)}: has changed its shape or dtype; open it again")
        self._array = array
        return self._index(parts)

    def _index(self, parts: tuple[Any, ...]) -> Any:
        try:
            if not all(
                part is None or part is ... or type(part) is slice or _is_integer(part) for part in parts
            ):
                return self._advanced(parts)
            box, remainder = resolve(parts, self.shape)
        except (IndexError, TypeError) as error:
            raise IndexingError(f"{self._source.catalog.where(0)}: {error}") from None
        (block,) = self._read([box])
        result = block if remainder is None else np.asarray(block[remainder], order="C")
        return result if result.ndim or any(part is ... for part in parts) else result[()]

    def _advanced(self, parts: tuple[Any, ...]) -> Any:
        """Read the box around what index arrays select, or just the wanted rows; numpy does the rest."""
        given = parts
        parts = tuple(p if p is None or p is ... or isinstance(p, slice) else np.asarray(p) for p in parts)
        if any(isinstance(part, np.ndarray) and part.dtype == bool and part.ndim != 1 for part in parts):
            return self[...][given]
        box: list[slice] = []
        local: list[Any] = []
        for part in spell_out(parts, self.ndim):
            if part is not None:
                size = self.shape[len(box)]
                if isinstance(part, slice):
                    (span,), remainder = resolve(part, (size,))
                    part = remainder[0] if remainder else slice(None)
                else:
                    part = _positions(part, size)
                    span = slice(int(part.min()), int(part.max()) + 1) if part.size else slice(0, 0)
                    part = part - span.start
                box.append(span)
            local.append(part)
        # An ellipsis that stands for no axis still separates the index arrays on its two sides.
        for place, part in enumerate(parts):
            if part is ... and len(local) == len(parts) - 1:
                local.insert(place, ...)
                break
        if not (isinstance(local[0], np.ndarray) and local[0].size > 1):
            return self._read([tuple(box)])[0][tuple(local)]
        rows, inverse = np.unique(local[0] + box[0].start, return_inverse=True)
        block = self._source.gather_windows(0, rows.astype(np.int64), 1)
        if block is None:
            block = np.concatenate(self._read([(slice(row, row + 1), *box[1:]) for row in rows.tolist()]))
        else:
            block = block[:, 0][(slice(None), *box[1:])]
        return block[(inverse.reshape(local[0].shape), *local[1:])]


def _is_integer(part: Any) -> bool:
    return isinstance(part, int | np.integer) and not isinstance(part, bool)


def _positions(index: Array, size: int) -> Array:
    if index.dtype == bool:
        if len(index) != size:
            raise IndexError(f"a mask of {len(index)} elements does not fit an axis of {size}")
        return np.flatnonzero(index)
    if index.size and (index.dtype.kind not in "iu" or index.min() < -size or index.max() >= size):
        raise IndexError(f"an index is not an integer within an axis of {size} elements")
    return index.astype(np.int64) % max(size, 1)
