"""`iobench.Dataset`: one torch dataset for every format."""

import copy
import functools
import logging
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import ismethod
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
import torch

from iobench.core.crops import Crop, CropLike, Lengths, place
from iobench.core.errors import Error, IndexingError, UnavailableError, UsageError
from iobench.core.items import Array, Box
from iobench.core.retries import retried
from iobench.core.texts import column_kind
from iobench.formats.base import StoredArray
from iobench.reading.reader import Reader
from iobench.sources.options import PathLike, SourceArguments
from iobench.system.forks import READING
from iobench.training.alignment import Alignment
from iobench.training.collation import Stacked, collate, collated
from iobench.training.draws import Generators, Seeds, each_sample, given_seeds, mix
from iobench.training.fields import SINGLE_FIELD, SampleTable, by_field, key_itself, open_fields
from iobench.training.lengths import end_sizes
from iobench.training.placement import Pad, Picker, picked_boxes, place_together
from iobench.training.prefetch import Reserve
from iobench.training.randomness import draw_seed
from iobench.training.stacking import PIECE_BYTES, Piece, parts_of, read_field, sizes_bytes
from iobench.training.subclasses import collate_of_caller, honour_getitem

_MAX_SUBSTITUTES = 100


class Draws(NamedTuple):
    """The random part of a batch."""

    rows: list[int]
    fractions: list[list[float]]
    """For each sample, how far along each of the last axes its crop lies."""
    generators: Generators | list[np.random.Generator]


def _parse_pad(pad: Any) -> Any:
    if pad is None or pad == "wrap" or isinstance(pad, numbers.Number):
        return pad
    raise UsageError(f"pad is a number, 'wrap' or None, not {pad!r}")


def _label_values(values: Array) -> torch.Tensor | list[Any]:
    kind = column_kind(values)
    if kind == "O":  # a transform may change a list or a dict in place
        return copy.deepcopy(values.tolist())  # type: ignore[no-any-return]
    return torch.from_numpy(values) if values.ndim > 1 and kind != "T" else values.tolist()


def _parse_colour(colour: Any) -> bool | None:
    if colour is None or isinstance(colour, bool):
        return colour
    raise UsageError(f"colour is True, False or None, not {colour!r}")


def _group_fields(crops: dict[str, Any]) -> list[tuple[Picker | None, list[str]]]:
    """Fields with shapes or durations share a place, and so do fields with the same callable."""
    pickers = {name: None if isinstance(crop, Crop) else crop for name, crop in crops.items()}
    groups: list[tuple[Picker | None, list[str]]] = []
    for name, picker in pickers.items():
        # A callable need not be hashable, and each mention of a method makes a new object.
        group = next((g for g in groups if g[0] is picker or (ismethod(picker) and g[0] == picker)), None)
        if group:
            group[1].append(name)
        else:
            groups.append((picker, [name]))
    return groups


class Dataset(torch.utils.data.Dataset[Any]):
    """Samples from one source, or from a dict of sources that are paired by id.

    A sample is a tensor, or a dict where there are fields or a label. Crops follow torch's random state
    unless `seed` fixes them. docs/train.md explains each argument.
    """

    def __init__(
        self,
        source: PathLike | Reader | Mapping[str, PathLike | Reader],
        crop: CropLike | Picker | Mapping[str, CropLike | Picker] = None,
        pad: Pad | Mapping[str, Pad] = 0,
        label: str | Callable[[str], Any] | Mapping[str, Any] | Sequence[Any] | Array | None = None,
        keys: Iterable[str | int] | None = None,
        length: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        seed: int | None = None,
        sample_rate: int | None = None,
        mono: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        with_key: bool = False,
        *,
        colour: bool | Mapping[str, bool] | None = None,
        **options: Unpack[SourceArguments],
    ) -> None:
        if on_error not in ("raise", "skip"):
            raise UsageError(f"on_error is 'raise' or 'skip', not {on_error!r}")
        for name, value, least in (("length", length, 1), ("sample_rate", sample_rate, 1), ("seed", seed, 0)):
            if value is not None and not (isinstance(value, numbers.Integral) and value >= least):
                raise UsageError(f"{name} is a whole number from {least} up, not {value!r}")

        self._table = table = SampleTable.of(open_fields(source, options, sample_rate, mono), keys)
        colours = by_field(colour, table.sources, None, "colour", _parse_colour)
        self._fields = table.uniform_fields(colours, is_labelled=label is not None)
        self._labels = table.extras(label, with_key)
        self._crops = by_field(
            crop, table.sources, None, "crop", lambda c: c if callable(c) else Crop.parse(c)
        )
        self._groups = _group_fields(self._crops)
        self._pads = by_field(pad, table.sources, 0, "pad", _parse_pad)
        self._length, self._transform, self._seed, self._on_error = length, transform, seed, on_error
        self._axes = max([1, *(len(crop.lengths) for crop in self._crops.values() if isinstance(crop, Crop))])
        self._lengths: dict[tuple[str, int, int | None], Lengths] = {}
        self._alignment = Alignment(table)
        self._check_first_sample()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        honour_getitem(cls)

    def _check_first_sample(self) -> None:
        """A crop that cannot fit, or affines that differ, are reported here rather than in each worker."""
        arrays = {}
        for name, source in self._table.sources.items():
            (position,) = self._table.items(name, [0])
            with suppress(Error):
                arrays[name] = [source.array(position)]
            if name in arrays and isinstance(self._crops[name], Crop):
                self._crop_lengths(name, position, *arrays[name])
        if len(arrays) == len(self._table.sources):
            self._alignment.align([0], arrays)

    @property
    def keys(self) -> Sequence[str]:
        """The key of each sample, or its id where there are fields."""
        return self._table.keys

    @property
    def lengths(self) -> Array:
        """Each item's size along its last axis, before any crop. With fields, that of the first."""
        return self._end_sizes[:, 1]

    @functools.cached_property
    def _end_sizes(self) -> Array:
        name, source = next(iter(self._table.sources.items()))
        positions = np.arange(source.count) if self._table.positions is None else self._table.positions[name]
        return end_sizes(source, positions, skips=self._on_error == "skip")

    def _varying_lengths(self) -> Array:
        """Features are often stored as (frames, bins)."""
        if self._length:
            raise UsageError("a dataset with length= draws its items at random, so they cannot be bucketed")
        first, last = self._end_sizes.T
        varying: Array = first if len(np.unique(last[last > 0])) == 1 and first.any() else last
        return varying

    @property
    def _batches_at_once(self) -> int:
        return max(source.batches_at_once for source in self._table.sources.values())

    def __len__(self) -> int:
        return self._length or len(self._table.keys)

    @property
    def _calls_back(self) -> bool:
        """Whether the user's code runs on what has been read."""
        labels = (label for label in self._labels.values() if label is not key_itself)
        return self._transform is not None or any(map(callable, labels))

    @property
    def _picks_crops(self) -> bool:
        """Whether the user's code runs before anything can be read."""
        return any(picker is not None for picker, _ in self._groups)

    def __getitem__(self, index: Any) -> Any:
        """Return a sample, or a stacked batch for a list of indices."""
        if isinstance(index, slice):
            index = range(len(self))[index]
        return self._batch(index, given_seeds(index)) if np.ndim(index) else self._samples([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """Return the samples of a batch, with all of their reads planned together."""
        if len(indices) and np.ndim(indices[0]):
            samples = iter(self._samples([index for group in indices for index in group]))
            return [collate([next(samples) for _ in group]) for group in indices]
        if len(indices) and collate_of_caller(sys._getframe(1)) is collate:
            return Stacked((), self._batch(indices, given_seeds(indices)))
        return self._samples(indices)

    def _samples(self, indices: Sequence[Any]) -> list[Any]:
        if len(indices) == 0:
            return []
        seeds = given_seeds(indices)
        return self._finished(self._pieces(indices, seeds or self._torch_seeds(indices)), seeds)

    def _batch(self, indices: Sequence[Any], seeds: Seeds | None, reserve: Reserve | None = None) -> Any:
        """Return what `collate` makes of the samples, if it can without taking the batch apart first."""
        drawn = seeds or self._torch_seeds(indices)
        if self._transform is not None:
            return collate(self._finished(self._pieces(indices, drawn, reserve), seeds))
        pieces = list(self._pieces(indices, drawn, reserve, leaves_as_is=True))
        return self._stacked(pieces[0]) if len(pieces) == 1 else collate(self._finished(pieces, seeds))

    def _torch_seeds(self, indices: Sequence[Any]) -> Seeds:
        is_cropped = any(crop != Crop() for crop in self._crops.values())
        if self._seed is not None or not (is_cropped or self._length or self._on_error == "skip"):
            return Seeds(0, range(len(indices)))  # torch's random state is left to the user's transform
        # The indices keep apart ranks that were given the same torch seed.
        entropy = mix(draw_seed(None), hash(tuple(map(operator.index, indices))) % 2**62)
        return Seeds(entropy, range(len(indices)))

    def _draw(self, indices: Sequence[Any], seeds: Seeds) -> Draws:
        # A subclass with its own `__getitem__` may number its samples otherwise.
        size = len(self) if type(self).__getitem__ is Dataset.__getitem__ else Dataset.__len__(self)
        rows = list(map(operator.index, indices))
        if min(rows) < 0 or max(rows) >= size:
            if outside := [row for row in rows if not -size <= row < size]:
                raise IndexingError(f"the dataset has no sample {outside[0]}; it has {size:,}")
            rows = [row % size for row in rows]
        generators: Generators | list[np.random.Generator]
        if self._seed is not None:
            generators = [np.random.default_rng((self._seed, row)) for row in rows]
            drawn = np.array([generator.random(1 + self._axes) for generator in generators])
        else:
            generators, drawn = Generators(seeds), seeds.uniform(1 + self._axes)
        if self._length:
            rows = (drawn[:, 0] * len(self._table.keys)).astype(np.int64).tolist()
        return Draws(rows, drawn.tolist(), generators)

    def _pieces(
        self, indices: Sequence[Any], seeds: Seeds, reserve: Reserve | None = None, leaves_as_is: bool = False
    ) -> Iterator[Piece]:
        """Read samples. Of the user's code this runs crop callables alone."""
        done, pieces = 0, None

        def next_piece() -> Piece:
            nonlocal pieces
            # After a failure all is placed afresh, as a file may have changed.
            current = pieces or self._read(
                self._draw(indices[done:], seeds.part(done)), reserve, leaves_as_is
            )
            pieces = None
            piece = next(current)
            pieces = current
            return piece

        while done < len(indices):
            try:
                piece = retried(next_piece)
            except Error as error:
                if self._on_error == "raise" or isinstance(
                    error, UnavailableError | IndexingError | UsageError
                ):
                    raise
                break
            done += len(piece.rows)
            yield piece
            del piece  # or it would be kept while the next one is read
        if done < len(indices):
            rows, fractions, generators = self._draw(indices[done:], seeds.part(done))
            for number, row in enumerate(rows):
                yield self._read_or_substitute(row, fractions[number], generators[number])

    def _read_or_substitute(self, row: int, fractions: list[float], generator: np.random.Generator) -> Piece:
        """A batch keeps its size, so another sample takes the place of a broken one."""
        for _ in range(_MAX_SUBSTITUTES):
            try:
                return retried(lambda draws: next(self._read(draws)), Draws([row], [fractions], [generator]))
            except (UnavailableError, UsageError):
                raise
            except Error as error:
                logging.getLogger("iobench").warning("skipped %s", error)
                last_error, row = error, int(generator.integers(len(self._table.keys)))
        raise Error(f"{_MAX_SUBSTITUTES} samples in a row could not be read; the last: {last_error}")

    def _read(
        self, draws: Draws, reserve: Reserve | None = None, leaves_as_is: bool = False
    ) -> Iterator[Piece]:
        table = self._table
        positions = {name: table.items(name, draws.rows) for name in table.sources}
        if table.is_plain and (gathered := self._gather(positions[SINGLE_FIELD], draws)) is not None:
            if reserve:
                reserve(gathered.nbytes)
            yield Piece(draws.rows, {SINGLE_FIELD: torch.from_numpy(gathered)})
            return
        with READING:
            arrays = {name: source.describe(positions[name]) for name, source in table.sources.items()}
            for name, field in self._fields.items():
                field.check(positions[name], arrays[name])
            self._alignment.align(draws.rows, arrays)
            boxes = self._place(draws, positions, arrays)

        def piece(part: slice) -> Piece:
            with READING:
                fields = {
                    name: read_field(
                        source,
                        positions[name][part],
                        arrays[name][part],
                        boxes[name][part],
                        self._pads[name],
                        leaves_as_is=leaves_as_is,
                    )
                    for name, source in table.sources.items()
                }
            return Piece(draws.rows[part], fields)

        if reserve is None and self._transform is None:
            yield piece(slice(None))
            return
        sizes = map(sum, zip(*(sizes_bytes(arrays[name], boxes[name]) for name in arrays)))
        # A transform usually shrinks what it gets, so large samples reach it a few at a time.
        for part, size_bytes in parts_of(sizes, math.inf if self._transform is None else PIECE_BYTES):
            if reserve:
                reserve(size_bytes)
            yield piece(part)

    def _labelled(self, piece: Piece) -> dict[str, torch.Tensor | Sequence[Any]]:
        fields: dict[str, torch.Tensor | Sequence[Any]] = dict(piece.fields)
        for name, label in self._labels.items():
            if callable(label):
                fields[name] = [label(self._table.keys.at(row)) for row in piece.rows]
            else:
                fields[name] = _label_values(label[piece.rows])
        return fields

    def _stacked(self, piece: Piece) -> Any:
        batch = {name: collated(values) for name, values in self._labelled(piece).items()}
        return batch[SINGLE_FIELD] if self._table.is_plain and not self._labels else batch

    def _unstacked(self, piece: Piece) -> list[Any]:
        fields = self._labelled(piece)
        rows = [values.unbind() if isinstance(values, torch.Tensor) else values for values in fields.values()]
        if self._table.is_plain and not self._labels:
            return list(rows[0])
        return [dict(zip(fields, values)) for values in zip(*rows)]

    def _finished(self, pieces: Iterable[Piece], seeds: Seeds | None) -> list[Any]:
        """Run the user's label and transform. With seeds, a Dataset that the transform reads follows them."""
        samples: list[Any] = []
        for piece in pieces:
            samples += self._transformed(piece, seeds and seeds.part(len(samples)))
            del piece
        return samples

    def _transformed(self, piece: Piece, seeds: Seeds | None) -> list[Any]:
        if self._transform is None:
            return self._unstacked(piece)
        return each_sample(self._transform, self._unstacked(piece), seeds, lambda n: self.keys[piece.rows[n]])

    def _gather(self, positions: list[int], draws: Draws) -> Array | None:
        """Whole rows, and windows of one long array, come in a single copy."""
        source, crop = self._table.sources[SINGLE_FIELD], self._crops[SINGLE_FIELD]
        if crop == Crop():
            return source.gather_rows(np.array(positions))
        if source.count > 1 or not isinstance(crop, Crop):
            return None
        array = source.array(0)
        length, *others = self._crop_lengths(SINGLE_FIELD, 0, array)
        if length is None or any(others) or length > array.info.shape[0]:
            return None
        fractions = np.array(draws.fractions)[:, -len(array.info.shape)]
        return source.gather_windows(
            0, (fractions * (array.info.shape[0] - length + 1)).astype(np.int64), length
        )

    def _crop_lengths(self, name: str, position: int, array: StoredArray) -> Lengths:
        kind = (name, len(array.info.shape), array.info.sample_rate)
        lengths = self._lengths.get(kind)
        if lengths is None:
            where = self._table.sources[name].catalog.where(position)
            lengths = self._lengths[kind] = self._crops[name].lengths_in(array.info, where)
        return lengths

    def _place(
        self, draws: Draws, positions: dict[str, list[int]], arrays: dict[str, list[StoredArray]]
    ) -> dict[str, Sequence[Box]]:
        boxes: dict[str, Sequence[Box]] = {}
        for picker, names in self._groups:
            shapes = [[array.info.shape for array in arrays[name]] for name in names]
            lengths = [
                [self._crop_lengths(name, *item) for item in zip(positions[name], arrays[name])]
                for name in (names if picker is None else ())
            ]
            if len(lengths) == 1:
                boxes[names[0]] = list(map(place, lengths[0], shapes[0], draws.fractions))
                continue
            placed = []
            for number, sample_shapes in enumerate(zip(*shapes)):
                key = self._table.keys.at(draws.rows[number])
                region = None if picker is None else picker(key, sample_shapes[0], draws.generators[number])
                try:
                    if picker is not None:
                        placed.append(picked_boxes(region, sample_shapes))
                    else:
                        sample_lengths = [field[number] for field in lengths]
                        placed.append(place_together(sample_lengths, sample_shapes, draws.fractions[number]))
                except Error as error:
                    raise Error(f"{self._table.sources[names[0]].path}: {key}: {error}") from None
            boxes.update(zip(names, zip(*placed)))
        return boxes


honour_getitem(Dataset)
