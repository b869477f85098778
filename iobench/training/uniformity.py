"""A field's samples have to be of one kind, one sample rate and one colour model to share a batch."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from iobench.core.errors import Error, OutageError, UsageError
from iobench.core.hints import option
from iobench.core.items import Array
from iobench.core.retries import retried
from iobench.formats.base import StoredArray
from iobench.formats.images.colour import is_clipped, need_colour
from iobench.reading.source import Source
from iobench.sources.catalog import RowCatalog

_FIRST_BLOCK, _LARGEST_BLOCK, _EARLY_LOOKS = 1, 256, 32


def _readable(source: Source, positions: Sequence[int]) -> list[tuple[int, StoredArray]]:
    """Reading a broken item reports it. Where the storage fails, nothing can be decided."""
    try:
        return list(zip(positions, retried(source.describe, positions)))
    except Error as error:
        if isinstance(error, OutageError):
            raise
    return [] if len(positions) == 1 else [found for one in positions for found in _readable(source, [one])]


def _headers(source: Source, positions: Array) -> Iterator[tuple[int, StoredArray]]:
    """In blocks that grow, as the first few usually decide."""
    first, count = 0, _FIRST_BLOCK
    while first < len(positions):
        yield from _readable(source, positions[first : first + count].tolist())
        first, count = first + count, min(4 * count, _LARGEST_BLOCK)


def _kind(array: StoredArray) -> str:
    rate = array.info.sample_rate
    return f"audio at {rate:,} Hz" if rate else "not audio"


@dataclass
class Field:
    source: Source
    first: int | None = None
    """The item that the others have to be like."""
    sample_rate: int | None = None
    refuses_clipping: bool = False

    @classmethod
    def of(cls, source: Source, positions: Array, colour: bool | None, *, shows_pictures: bool) -> "Field":
        """`shows_pictures` says that palettes hold colours, and not the classes of a mask."""
        if isinstance(source.catalog, RowCatalog) or not (found := next(_headers(source, positions), None)):
            return cls(source)
        first, array = found
        is_decided = colour is not None or not array.picture.colour_model
        if not is_decided:
            arrays = (array for _, array in _headers(source, positions))
            colour = need_colour(arrays, shows_pictures=shows_pictures)
        source = dataclasses.replace(source, in_colour=True) if colour else source
        field = cls(source, first, array.info.sample_rate, refuses_clipping=bool(colour) and not is_decided)
        # Each item is checked as it is read. Checking a few now only fails earlier, before training.
        if array.info.sample_rate and not source.fs.is_remote:
            spread = np.unique(np.linspace(0, len(positions) - 1, _EARLY_LOOKS).astype(np.int64))
            field.check(*zip(*_readable(source, [first, *positions[spread].tolist()])))
        return field

    def check(self, positions: Sequence[int], arrays: Sequence[StoredArray]) -> None:
        if self.first is None:
            return
        where = self.source.catalog.where
        for position, array in zip(positions, arrays):
            if array.info.sample_rate != self.sample_rate:
                if self.sample_rate and array.info.sample_rate:
                    way_out = f"resample with {option('sample_rate')}"
                else:
                    way_out = f"choose one kind with {option('pattern')}"
                raise UsageError(
                    f"{where(position)}: is {_kind(array)}, and {where(self.first)} is "
                    f"{_kind(self.source.array(self.first))}; {way_out}"
                )
            if self.refuses_clipping and is_clipped(array):
                raise UsageError(
                    f"{where(position)}: is grey of more than 8 bits among colour pictures; colour=False "
                    "keeps each as it is stored, and colour=True clips it to 255 as Pillow does"
                )
