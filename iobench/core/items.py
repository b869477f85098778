"""What an item is, and how a region of it is spelled."""

import array
import functools
import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from iobench.core.errors import IndexingError, UnavailableError
from iobench.core.units import format_bytes

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[slice, ...]
"""One slice for every axis, with `0 <= start <= stop <= size` and no step."""
Selector: TypeAlias = slice | SupportsIndex | EllipsisType | None
Region: TypeAlias = Selector | tuple[Selector, ...]
"""A numpy basic index. A bare `None` is the whole item."""

FLOAT32 = np.dtype(np.float32)
MAX_AXES = 32  # as in HDF5. numpy has room for more, which batches need
MAX_ITEM_BYTES = 2**48
MAX_READ_BYTES = 2**38
_OWN_PAGES_BYTES, _SHIFT_BYTES = 2**24, 1008


class Info(NamedTuple):
    """An item as `read` returns it."""

    shape: Shape
    dtype: DType
    sample_rate: int | None = None

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@functools.lru_cache(maxsize=256)
def _native(dtype: DType) -> DType:
    if dtype.kind == "O":
        raise ValueError("holds strings or ragged objects, not numbers (pickled data is never loaded)")
    if dtype.kind == "V":
        raise ValueError(f"holds {'records' if dtype.names else 'opaque bytes'} ({dtype}), not numbers")
    if dtype.kind not in "biufc":
        raise ValueError(f"holds text or dates ({dtype}), not numbers")
    return np.dtype(dtype.newbyteorder("=").name)


def array_info(shape: Sequence[int], dtype: DType) -> Info:
    """Check what a header claims. Raises `ValueError`, for the caller to name the file."""
    info = Info(tuple(map(int, shape)), _native(dtype))
    if len(info.shape) > MAX_AXES:
        raise ValueError(f"claims {len(info.shape)} axes; the limit is {MAX_AXES}")
    # numpy refuses even an empty array if its other axes are too long.
    size_bytes = info.size_bytes or math.prod(filter(None, info.shape))
    if min(info.shape, default=0) < 0 or size_bytes > MAX_ITEM_BYTES:
        raise ValueError(f"claims the shape {info.shape}; the limit for one item is 256 TiB")
    return info


def allocate(shape: Shape, dtype: DType, what: str) -> Array:
    size_bytes = math.prod(shape) * dtype.itemsize
    try:
        if size_bytes < _OWN_PAGES_BYTES:
            return np.empty(shape, dtype)
        if size_bytes <= MAX_READ_BYTES:
            # malloc starts these 16 bytes into a page. Some AMD processors copy there from the start of a
            # page, as in a read of a raw file, eight times as slowly.
            return np.ndarray(shape, dtype, np.empty(_SHIFT_BYTES + size_bytes, np.uint8), _SHIFT_BYTES)
    except MemoryError:
        pass
    raise UnavailableError(
        f"{what}: {format_bytes(size_bytes)} is too large for one read "
        "(the limit is the machine's memory, and at most 256 GiB); read a region"
    )


def whole_numbers(values: Sequence[Any]) -> Array:
    """Several times as fast as numpy's own conversion, and it takes neither floats nor texts."""
    return np.frombuffer(array.array("q", values), np.int64)


def whole(shape: Shape) -> Box:
    return tuple([slice(0, size) for size in shape])


def box_shape(box: Box) -> Shape:
    return tuple([axis.stop - axis.start for axis in box])


def shift(box: Box, origin: Box) -> Box:
    """Return `box` in the coordinates of an array that holds only `origin`."""
    return tuple([slice(a.start - o.start, a.stop - o.start) for a, o in zip(box, origin)])


def resolve(region: Region, shape: Shape) -> tuple[Box, tuple[Any, ...] | None]:
    """Split a region into the box to read and the index, if any, that remains to be applied to it."""
    if region is None:
        return whole(shape), None
    parts = region if isinstance(region, tuple) else (region,)
    if len(parts) == len(shape):
        box = []
        for part, size in zip(parts, shape):
            if type(part) is not slice or part.step is not None:
                break
            start, stop, _ = part.indices(size)
            box.append(slice(start, stop if stop > start else start))
        else:
            return tuple(box), None
    return _resolve_any(spell_out(parts, len(shape)), shape)


def spell_out(parts: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    """Replace the written or implied ellipsis by whole axes."""
    ellipses = [place for place, part in enumerate(parts) if part is Ellipsis]
    missing = ndim - sum(part is not None for part in parts) + len(ellipses)
    if missing < 0 or len(ellipses) > 1:
        raise IndexingError(f"the region {parts} does not fit an item with {ndim} axes")
    place = ellipses[0] if ellipses else len(parts)
    return (*parts[:place], *[slice(None)] * missing, *parts[place + 1 :])


def _resolve_any(parts: tuple[Any, ...], shape: Shape) -> tuple[Box, tuple[Any, ...] | None]:
    box: list[slice] = []
    rest: list[Any] = []
    for part in parts:
        if part is None:
            rest.append(None)
            continue
        size = shape[len(box)]
        if isinstance(part, slice):
            taken = range(*part.indices(size))
            low, high = sorted((taken[0], taken[-1])) if taken else (0, -1)
            box.append(slice(low, high + 1))
            rest.append(slice(None) if taken.step == 1 else slice(None, None, taken.step))
        elif isinstance(part, int | np.integer) and not isinstance(part, bool):
            index = operator.index(part)
            if not -size <= index < size:
                raise IndexingError(f"index {index} is outside axis {len(box)}, which has {size} elements")
            box.append(slice(index % size, index % size + 1))
            rest.append(0)
        else:
            raise IndexingError(f"a region is made of slices and integers, not {type(part).__name__}")
    return tuple(box), None if all(part == slice(None) for part in rest) else (*rest, ...)
