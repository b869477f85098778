"""Where each field of a sample is cropped, and what fills the part that overhangs the item."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from iobench.core.crops import Lengths, clip
from iobench.core.errors import Error
from iobench.core.items import Array, Box, DType, Region, Shape, shift, spell_out

Picker: TypeAlias = Callable[[str, Shape, np.random.Generator], Region]
Pad: TypeAlias = float | Literal["wrap"] | None
_Fit: TypeAlias = tuple[int, int]  # a crop's length and the item's size, along one axis

# Features lose a few frames to their window, so fields at different rates never end quite together.
_SLACK_STEPS = 8


def place_together(
    lengths: Sequence[Lengths], shapes: Sequence[Shape], fractions: Sequence[float]
) -> list[Box]:
    """Crop several fields so that they start at one place."""
    boxes = [[slice(0, size) for size in shape] for shape in shapes]
    for turn, axes in enumerate(_shared_axes(lengths, shapes)):
        fits = [(lengths[field][axis] or 0, shapes[field][axis]) for field, axis in axes]
        rates = list(filter(None, (_rate(fit, fits) for fit in fits)))
        if len(rates) < len(fits):
            raise Error(
                f"fields with the shapes {list(shapes)} cannot be cropped at the same place; "
                "leave a field out of a crop dict to take it whole, or give it a callable"
            )
        room = min((size - length) * down // up for (length, size), (up, down) in zip(fits, rates))
        step = int(fractions[-1 - turn] * (max(0, room) + 1))
        for (field, axis), (length, _), (up, down) in zip(axes, fits, rates):
            boxes[field][axis] = slice(step * up // down, step * up // down + length)
    return [tuple(box) for box in boxes]


def _shared_axes(lengths: Sequence[Lengths], shapes: Sequence[Shape]) -> list[list[tuple[int, int]]]:
    """Group the cropped axes, as (field, axis): the same axes where the sizes agree, else from the last."""
    cropped = [[axis for axis in range(-1, -len(field) - 1, -1) if field[axis]] for field in lengths]
    most = max(cropped, key=len)
    lead = shapes[cropped.index(most)]
    groups: list[list[tuple[int, int]]] = [[] for _ in most]
    for field, (axes, shape) in enumerate(zip(cropped, shapes)):
        is_part = len(axes) < len(most) and all(axis in most and shape[axis] == lead[axis] for axis in axes)
        for turn, axis in enumerate(axes):
            groups[most.index(axis) if is_part else turn].append((field, axis))
    return groups


def _rate(fit: _Fit, fits: list[_Fit]) -> tuple[int, int] | None:
    """Return a field's steps for each of the coarsest field's, as the fraction that best explains its size.

    Fields of one size have one rate, whatever their crops. Between others it is a ratio of their crops.
    """
    (length, size), (unit, coarse_size) = fit, min(fits)
    if size == coarse_size:
        return 1, 1
    if length == unit:
        return None
    rates = [(1, 1)]
    rates += [(up, down) for up, a in fits for down, b in fits if (a, b) == (size, coarse_size)]
    rates = [(up, down) for up, down in rates if abs(size * down / up - coarse_size) <= _SLACK_STEPS]
    return min(rates, key=lambda rate: abs(coarse_size * rate[0] / rate[1] - size), default=None)


def picked_boxes(region: Region, shapes: Sequence[Shape]) -> list[Box]:
    """Apply a callable's region, chosen for the first shape, to the last axes of each shape."""
    first = shapes[0]
    index = ... if region is None else region
    parts = spell_out(index if isinstance(index, tuple) else (index,), len(first))
    if not all(isinstance(part, slice) and part.step in (None, 1) for part in parts):
        raise Error(f"a crop callable returns slices without steps, not {region!r}")
    boxes = []
    for shape in shapes:
        box = [slice(0, size) for size in shape]
        for axis, part in enumerate(parts, -len(first)):
            if part == slice(None):
                continue
            if axis < -len(shape) or shape[axis] != first[axis]:
                raise Error(f"fields with the shapes {list(shapes)} cannot be cropped at the same place")
            box[axis] = _overhanging(part, first[axis])
        boxes.append(tuple(box))
    return boxes


def _overhanging(part: slice, size: int) -> slice:
    """`-8:24` reaches over the border. `-8:` and `:-8` count from the end, as in numpy."""
    if part.stop is None or part.stop < 0:
        start, stop, _ = part.indices(size)
    else:
        start, stop = operator.index(part.start or 0), operator.index(part.stop)
    return slice(start, max(start, stop))


def overhangs(box: Box, shape: Shape) -> bool:
    for axis, size in zip(box, shape):  # noqa: SIM110 (a generator costs more, once for every sample)
        if axis.stop > size or axis.start < 0:
            return True
    return False


def pad_value(pad: Any, dtype: DType) -> Any:
    with np.errstate(all="ignore"):
        value = np.asarray(pad).astype(dtype)
    if dtype.kind in "biu" and value != pad:
        raise Error(f"its dtype {dtype} cannot hold the pad value {pad}")
    return value


def padded_read(box: Box, shape: Shape, pad: Pad, out: Array) -> tuple[Box, Array, Callable[[], None] | None]:
    """Return the box to read, the array to read it into, and what then remains to be done to `out`."""
    if pad is None:
        wanted = ", ".join(f"{axis.start}:{axis.stop}" for axis in box)
        raise Error(f"the crop [{wanted}] does not fit its shape {shape}, and pad is None")
    if pad != "wrap":
        out[...] = pad_value(pad, out.dtype)
        inside = clip(box, shape)
        is_outside = any(axis.start == axis.stop for axis in inside)
        return inside, out[:0] if is_outside else out[shift(inside, box)], None
    if 0 in shape:
        raise Error("is empty, so it cannot be wrapped")
    wrapping = [
        axis for axis, (part, size) in enumerate(zip(box, shape)) if part.start < 0 or part.stop > size
    ]
    source = tuple(slice(0, shape[axis]) if axis in wrapping else part for axis, part in enumerate(box))
    block = np.empty([part.stop - part.start for part in source], out.dtype)

    def wrap() -> None:
        wrapped = block
        for axis in wrapping:
            wrapped = wrapped.take(np.arange(box[axis].start, box[axis].stop) % shape[axis], axis)
        out[...] = wrapped

    return source, block, wrap
