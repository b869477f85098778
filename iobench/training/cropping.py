"""Which box of each field a sample takes."""

from collections.abc import Mapping, Sequence
from inspect import ismethod
from typing import Any

import numpy as np

from iobench.core.crops import CenterCrop, Crop, Lengths, centred, place
from iobench.core.errors import Error
from iobench.core.items import Array, Box, Shape
from iobench.formats.base import StoredArray
from iobench.training.draws import Draws
from iobench.training.fields import SINGLE_FIELD, SampleTable
from iobench.training.placement import Picker, picked_boxes, place_together

_AT_RANDOM, _IN_THE_CENTRE = "at random", "in the centre"


def _group_fields(crops: Mapping[str, Crop | Picker]) -> list[tuple[Picker | str, list[str]]]:
    """Fields with shapes or durations share a place, and so do fields with the same callable."""
    groups: list[tuple[Picker | str, list[str]]] = []
    for name, crop in crops.items():
        picker: Picker | str = _IN_THE_CENTRE
        if not isinstance(crop, CenterCrop):
            picker = _AT_RANDOM if isinstance(crop, Crop) else crop
        # A callable need not be hashable, and each mention of a method makes a new object.
        is_comparable = ismethod(picker) or isinstance(picker, str)
        group = next((g for g in groups if g[0] is picker or (is_comparable and g[0] == picker)), None)
        if group:
            group[1].append(name)
        else:
            groups.append((picker, [name]))
    return groups


class Cropping:
    def __init__(self, table: SampleTable, crops: Mapping[str, Crop | Picker]) -> None:
        self._table, self._crops, self._groups = table, crops, _group_fields(crops)
        self._lengths: dict[tuple[str, int, int | None], Lengths] = {}
        self.axes = max([1, *(len(crop.lengths) for crop in crops.values() if isinstance(crop, Crop))])
        self.picks = any(map(callable, crops.values()))
        """Whether the user's code runs before anything can be read."""
        self.is_random = any(crop != Crop() and not isinstance(crop, CenterCrop) for crop in crops.values())

    def check(self, name: str, position: int, array: StoredArray) -> None:
        if not callable(self._crops[name]):
            self._lengths_in(name, position, array)

    def _lengths_in(self, name: str, position: int, array: StoredArray) -> Lengths:
        kind = (name, len(array.info.shape), array.info.sample_rate)
        lengths = self._lengths.get(kind)
        if lengths is None:
            crop: Any = self._crops[name]
            where = self._table.sources[name].catalog.where(position)
            lengths = self._lengths[kind] = crop.lengths_in(array.info, where)
        return lengths

    def gather(self, draws: Draws) -> Array | None:
        """Whole rows, and windows of one long array, come in a single copy."""
        table = self._table
        if not table.is_plain or type(crop := self._crops[SINGLE_FIELD]) is not Crop:
            return None
        source = table.sources[SINGLE_FIELD]
        if not (crop.lengths or crop.seconds):
            rows = draws.rows
            return source.gather_rows(
                rows if table.positions is None else table.positions[SINGLE_FIELD][rows]
            )
        if source.count > 1:
            return None
        shape = (array := source.array(0)).info.shape
        length, *others = self._lengths_in(SINGLE_FIELD, 0, array)
        if length is None or any(others) or length > shape[0]:
            return None
        starts = draws.fractions[:, -len(shape)] * (shape[0] - length + 1)
        return source.gather_windows(0, starts.astype(np.int64), length)

    def boxes(
        self, draws: Draws, positions: Mapping[str, list[int]], arrays: Mapping[str, list[StoredArray]]
    ) -> dict[str, Sequence[Box]]:
        boxes: dict[str, Sequence[Box]] = {}
        fractions = draws.fractions[:, -self.axes :].tolist()
        for picker, names in self._groups:
            shapes = [[array.info.shape for array in arrays[name]] for name in names]
            lengths = [
                [self._lengths_in(name, *item) for item in zip(positions[name], arrays[name])]
                for name in (() if callable(picker) else names)
            ]
            if len(lengths) == 1 and picker == _AT_RANDOM:
                boxes[names[0]] = list(map(place, lengths[0], shapes[0], fractions))
                continue
            placed = []
            for number, sample_shapes in enumerate(zip(*shapes)):
                key = self._table.keys.at(int(draws.rows[number]))
                region = picker(key, sample_shapes[0], draws.generators[number]) if callable(picker) else None
                sample_lengths = [field[number] for field in lengths]
                try:
                    if callable(picker):
                        placed.append(picked_boxes(region, sample_shapes))
                    elif picker == _IN_THE_CENTRE:
                        placed.append(_centred_together(sample_lengths, sample_shapes))
                    else:
                        placed.append(place_together(sample_lengths, sample_shapes, fractions[number]))
                except Error as error:
                    raise Error(f"{self._table.sources[names[0]].path}: {key}: {error}") from None
            boxes.update(zip(names, zip(*placed)))
        return boxes


def _centred_together(lengths: Sequence[Lengths], shapes: Sequence[Shape]) -> list[Box]:
    """Fields at different rates start at one place, which their own roundings would miss."""
    sizes = {tuple(size for length, size in zip(*field) if length) for field in zip(lengths, shapes)}
    if len(sizes) == 1:
        return list(map(centred, lengths, shapes))
    return place_together(lengths, shapes, [0.5] * max(map(len, shapes)))
