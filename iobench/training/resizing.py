"""Resizing a sample's fields: its picture with antialiasing, and the others by nearest neighbour."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import IntEnum, auto

import numpy as np

from iobench.core.errors import DamagedError, Error, UsageError
from iobench.core.items import Shape, whole
from iobench.core.resizing import (
    Interpolation,
    ResizedCrop,
    Size,
    is_same_aspect,
    parse_interpolation,
    resized_sides,
    scaled_window,
)
from iobench.core.retries import retried
from iobench.formats.base import StoredArray
from iobench.formats.images.masks import holds_classes, looks_like_lossy_mask, looks_like_mask
from iobench.formats.images.resized import resized
from iobench.formats.views import layers
from iobench.reading.source import Source
from iobench.sources.conventions import is_named_as_mask
from iobench.training.fields import SampleTable, by_field

_SAMPLES_LOOKED_AT, _SIDE_LOOKED_AT = 6, 1024
_MOST_CHANNELS = 4
_MOST_PIXELS = 2**28


class _Look(IntEnum):
    """How much a field is like a photo."""

    MASK = auto()
    FLAT = auto()
    """Its values are like a mask's, but nothing else says so."""
    GREY = auto()
    COLOUR = auto()
    PHOTO = auto()


def _looks_like_mask(source: Source, position: int, array: StoredArray) -> bool:
    """Judge by the middle of it."""
    *leading, height, width = array.info.shape
    box = [slice(size // 2, size // 2 + 1) if size > _MOST_CHANNELS else slice(0, size) for size in leading]
    for side in (height, width):
        start = max(0, side - _SIDE_LOOKED_AT) // 2
        box.append(slice(start, min(side, start + _SIDE_LOOKED_AT)))
    try:
        values = retried(source.read_exact, position, tuple(box))
    except DamagedError:
        return True
    return looks_like_lossy_mask(values) if array.lossy else looks_like_mask(values)


class Resizing:
    """It puts a resized view in the place of each array, so that cropping and reading know nothing of it."""

    def __init__(
        self,
        table: SampleTable,
        targets: Mapping[str, Size | ResizedCrop],
        interpolation: object,
        *,
        is_labelled: bool,
    ) -> None:
        """One interpolation for all fields is meant for the pictures among them."""
        self._table = table
        pictures = self._pictures(list(targets), is_labelled=is_labelled)
        asked = by_field(interpolation, table.sources, None, "interpolation", parse_interpolation)
        is_by_field = isinstance(interpolation, Mapping) or len(table.sources) == 1
        self._interpolations: dict[str, Interpolation] = {}
        for name in targets:
            if name in pictures:
                self._interpolations[name] = asked[name] or "bilinear"
            else:
                self._interpolations[name] = asked[name] if is_by_field and asked[name] else "nearest"
        # The first field's sides decide where a window lies.
        self._targets = dict(sorted(targets.items(), key=lambda target: target[0] not in pictures))

    def _some_arrays(self, name: str) -> list[tuple[int, StoredArray]]:
        rows = np.unique(np.linspace(0, len(self._table.keys) - 1, _SAMPLES_LOOKED_AT).astype(np.int64))
        found = []
        for position in self._table.items(name, rows.tolist()):
            with suppress(DamagedError):  # reading it will say so
                found.append((position, retried(self._table.sources[name].array, position)))
                self._sides(name, *found[-1])
        return found

    def _pictures(self, names: list[str], *, is_labelled: bool) -> list[str]:
        """Return the colour photos, or else the field that is most like one."""
        looks = {name: self._look_at(name, is_labelled=is_labelled) for name in names}
        if photos := [name for name in names if looks[name] is _Look.PHOTO]:
            return photos
        least = _Look.FLAT if len(self._table.sources) > 1 else _Look.GREY
        return sorted((name for name in names if looks[name] >= least), key=lambda name: -looks[name])[:1]

    def _look_at(self, name: str, *, is_labelled: bool) -> _Look:
        source, arrays, is_alone = self._table.sources[name], self._some_arrays(name), self._table.is_plain
        if not arrays:
            return _Look.GREY
        if all(holds_classes(array) for _, array in arrays):
            return _Look.MASK
        is_lossy = any(array.lossy for _, array in arrays)
        field = (source.options.column or "") if is_alone else name
        is_named = is_named_as_mask(source.path, source.catalog.keys.at(arrays[0][0]), field)
        if is_named and not is_lossy:
            return _Look.MASK
        is_photo = is_alone and (is_lossy or is_labelled) and not is_named
        if not is_photo and all(_looks_like_mask(source, *found) for found in arrays):
            return _Look.MASK if is_named else _Look.FLAT
        if not any(array.info.shape[0] == 3 and array.info.dtype == np.uint8 for _, array in arrays):
            return _Look.GREY
        return _Look.PHOTO if is_lossy else _Look.COLOUR

    def _sides(self, name: str, position: int, array: StoredArray) -> Shape:
        shape, dtype, rate = array.info
        if rate or len(shape) < 2 or dtype.kind == "c" or 0 in shape:
            cause = f"is no picture ({dtype}, with the shape {shape})"
            if not self._table.is_plain:
                cause += "; name the fields to resize in a dict"
        elif (
            len(shape) == 3
            and shape[2] <= _MOST_CHANNELS < shape[0]
            and not any(layer.picture.colour_model for layer in layers(array))
        ):
            cause = f"seems to have its channels last ({shape}), and only the last two axes are resized"
        else:
            return shape[-2:]
        raise UsageError(f"{self._table.sources[name].catalog.where(position)}: {cause}")

    def resize(
        self,
        positions: Mapping[str, list[int]],
        arrays: Mapping[str, list[StoredArray]],
        fractions: Sequence[Sequence[float]],
    ) -> None:
        for number, drawn in enumerate(fractions):
            first_sides: dict[object, Shape] = {}
            for name, target in self._targets.items():
                position, array = positions[name][number], arrays[name][number]
                sides = self._sides(name, position, array)
                is_crop = isinstance(target, ResizedCrop)
                first = first_sides.setdefault(ResizedCrop if is_crop else target, sides)
                is_alike = first == sides or is_same_aspect(first, sides)
                if not isinstance(target, ResizedCrop):
                    window, size = whole(sides), resized_sides(first if is_alike else sides, target)
                elif is_alike:
                    window, size = scaled_window(target.window(first, drawn), first, sides), target.size
                else:
                    raise self._refusal(
                        name, position, f"cannot be cropped at the same place as its partner of {first}"
                    )
                if math.prod(size) > _MOST_PIXELS:
                    raise self._refusal(
                        name, position, f"would be resized to {size}, past {_MOST_PIXELS:,} pixels"
                    )
                interpolation = "nearest" if _has_indices(array) else self._interpolations[name]
                arrays[name][number] = resized(array, window, size, interpolation)

    def _refusal(self, name: str, position: int, cause: str) -> Error:
        source = self._table.sources[name]
        shape = source.array(position).info.shape
        return Error(f"{source.catalog.where(position)}: has the shape {shape}, and {cause}")


def _has_indices(array: StoredArray) -> bool:
    return array.picture.colour_model == "palette"
