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
from typing import Any, Literal, TypeAlias, Unpack

import numpy as np
import torch

from iobench.core.crops import Crop, CropLike, refuse_one_side
from iobench.core.errors import Error, IndexingError, UnavailableError, UsageError
from iobench.core.items import Array, whole_numbers
from iobench.core.resizing import (
    WINDOW_DRAWS,
    Interpolation,
    ResizedCrop,
    Size,
    SizeLike,
    parse_size,
)
from iobench.core.retries import retried
from iobench.core.texts import column_kind
from iobench.reading.reader import Reader
from iobench.sources.options import PathLike, SourceArguments
from iobench.system.forks import READING
from iobench.training.alignment import Alignment
from iobench.training.collation import Stacked, collate, collated
from iobench.training.cropping import Cropping
from iobench.training.draws import Draws, Generators, Seeds, each_sample, given_seeds, mix
from iobench.training.fields import SINGLE_FIELD, SampleTable, by_field, key_itself, open_fields
from iobench.training.lengths import end_sizes
from iobench.training.placement import Pad, Picker
from iobench.training.prefetch import Reserve
from iobench.training.randomness import draw_seed
from iobench.training.resizing import Resizing
from iobench.training.stacking import PIECE_BYTES, Piece, parts_of, read_field, sizes_bytes
from iobench.training.subclasses import collate_of_caller, honour_getitem

AnyCrop: TypeAlias = CropLike | ResizedCrop | Picker
_MAX_SUBSTITUTES = 100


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


def _parse_crop(crop: Any) -> Crop | ResizedCrop | Picker:
    if type(crop).__module__.startswith("torchvision."):
        raise UsageError(
            "crop takes iobench.ResizedCrop or iobench.CenterCrop; torchvision's go in transform"
        )
    return crop if callable(crop) or isinstance(crop, ResizedCrop) else Crop.parse(crop)


def _parse_resize(size: Any) -> Size | None:
    return None if size is None else parse_size(size)


class Dataset(torch.utils.data.Dataset[Any]):
    """Samples from one source, or from a dict of sources that are paired by id.

    A sample is a tensor, or a dict where there are fields or a label. Crops follow torch's random state
    unless `seed` fixes them. docs/train.md explains each argument.
    """

    def __init__(
        self,
        source: PathLike | Reader | Mapping[str, PathLike | Reader],
        crop: AnyCrop | Mapping[str, AnyCrop] = None,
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
        resize: SizeLike | Mapping[str, SizeLike | None] | None = None,
        interpolation: Interpolation | Mapping[str, Interpolation] | None = None,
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
        self._arrange(crop, resize, interpolation, is_labelled=label is not None)
        self._pads = by_field(pad, table.sources, 0, "pad", _parse_pad)
        self._length, self._transform, self._seed, self._on_error = length, transform, seed, on_error
        self._alignment = Alignment(table)
        self._check_first_sample()

    def _arrange(self, crop: Any, resize: Any, interpolation: Any, *, is_labelled: bool) -> None:
        names = self._table.sources
        crops = by_field(crop, names, None, "crop", _parse_crop)
        sizes = by_field(resize, names, None, "resize", _parse_resize)
        targets = {name: size for name, size in sizes.items() if size}
        windows = {name: crop for name, crop in crops.items() if isinstance(crop, ResizedCrop)}
        if targets.keys() & windows.keys():
            raise UsageError("a ResizedCrop resizes by itself, so leave out resize")
        for name in targets:
            refuse_one_side(crops[name])
        if interpolation and not (targets or windows):
            raise UsageError("interpolation needs resize or a ResizedCrop")
        self._resizing = Resizing(self._table, targets | windows, interpolation, is_labelled=is_labelled)
        self._cropping = Cropping(self._table, crops | dict.fromkeys(windows, Crop()))
        self._is_resized = bool(targets or windows)
        self._is_random = self._cropping.is_random or bool(windows)
        self._draws = 1 + max(self._cropping.axes, WINDOW_DRAWS if windows else 0)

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
            if name in arrays:
                self._cropping.check(name, position, *arrays[name])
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
        return self._cropping.picks

    @functools.cached_property
    def _gathered_bytes(self) -> int:
        """The size of a sample where a batch comes in a single copy, and else 0."""
        with suppress(Error):  # its batch will say so
            if (sample := self._gather([0], Seeds(0, [0]))) is not None:
                return sample[1].nbytes
        return 0

    def _gather(self, indices: Sequence[Any], seeds: Seeds) -> tuple[Array, Array] | None:
        """Return the rows of some samples and their values, if those come in a single copy."""
        draws = self._draw(indices, seeds)
        values = None if self._is_resized else retried(self._cropping.gather, draws)
        return None if values is None else (draws.rows, values)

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
        if self._seed is not None or not (self._is_random or self._length or self._on_error == "skip"):
            return Seeds(0, range(len(indices)))  # torch's random state is left to the user's transform
        # The indices keep apart ranks that were given the same torch seed.
        entropy = mix(draw_seed(None), hash(tuple(map(operator.index, indices))) % 2**62)
        return Seeds(entropy, range(len(indices)))

    def _draw(self, indices: Sequence[Any], seeds: Seeds) -> Draws:
        # A subclass with its own `__getitem__` may number its samples otherwise.
        size = len(self) if type(self).__getitem__ is Dataset.__getitem__ else Dataset.__len__(self)
        try:
            rows = whole_numbers(indices)
            is_inside = rows.view(np.uint64).max() < size  # a negative one wraps around
        except OverflowError:
            is_inside = False
        if not is_inside:
            if outside := [row for row in map(operator.index, indices) if not -size <= row < size]:
                raise IndexingError(f"the dataset has no sample {outside[0]}; it has {size:,}")
            rows = rows % size
        generators: Generators | list[np.random.Generator] = Generators(seeds)
        if not (self._is_random or self._length or self._on_error == "skip"):
            drawn = np.zeros((len(rows), self._draws))
        elif self._seed is not None:
            generators = [np.random.default_rng((self._seed, row)) for row in rows.tolist()]
            drawn = np.array([generator.random(self._draws) for generator in generators])
        else:
            drawn = seeds.uniform(self._draws)
        if self._length:
            rows = (drawn[:, 0] * len(self._table.keys)).astype(np.int64)
        return Draws(rows, drawn, generators)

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
            for number, row in enumerate(rows.tolist()):
                yield self._read_or_substitute(row, fractions[number], generators[number])

    def _read_or_substitute(self, row: int, fractions: Array, generator: np.random.Generator) -> Piece:
        """A batch keeps its size, so another sample takes the place of a broken one."""
        for _ in range(_MAX_SUBSTITUTES):
            try:
                one = Draws(np.array([row]), fractions[np.newaxis], [generator])
                return retried(lambda draws: next(self._read(draws)), one)
            except (UnavailableError, UsageError):
                raise
            except Error as error:
                logging.getLogger("iobench").warning("skipped %s", error)
                last_error, row = error, int(generator.integers(len(self._table.keys)))
        raise Error(f"{_MAX_SUBSTITUTES} samples in a row could not be read; the last: {last_error}")

    def _read(
        self, draws: Draws, reserve: Reserve | None = None, leaves_as_is: bool = False
    ) -> Iterator[Piece]:
        table, rows = self._table, draws.rows.tolist()
        if not self._is_resized and (gathered := self._cropping.gather(draws)) is not None:
            if reserve:
                reserve(gathered.nbytes)
            yield Piece(rows, {SINGLE_FIELD: torch.from_numpy(gathered)})
            return
        positions = {name: table.items(name, rows) for name in table.sources}
        with READING:
            arrays = {name: source.describe(positions[name]) for name, source in table.sources.items()}
            for name, field in self._fields.items():
                field.check(positions[name], arrays[name])
            self._alignment.align(rows, arrays)
            if self._is_resized:
                self._resizing.resize(positions, arrays, draws.fractions.tolist())
            boxes = self._cropping.boxes(draws, positions, arrays)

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
            return Piece(rows[part], fields)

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


honour_getitem(Dataset)
