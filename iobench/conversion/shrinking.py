"""Making the pictures among a source's files smaller, and keeping count of what that costs."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from iobench.conversion.casting import Loss
from iobench.conversion.originals import Original, originals
from iobench.conversion.settings import Shrinking
from iobench.core.errors import DamagedError, Error, UsageError
from iobench.core.hints import option
from iobench.core.units import format_count
from iobench.formats.base import IMAGES, StoredArray
from iobench.formats.images.writer import CannotResize, smaller
from iobench.formats.registry import by_any_suffix
from iobench.reading.source import Source
from iobench.sources.conventions import is_named_as_mask

_TRIED_ITEMS = 16
_PICTURE, _MASK, _SMALL, _OTHER = "picture", "mask", "small", "other"
LOSSY = (
    "Resizing is lossy: keep the originals. Tags other than the orientation and the colour profile are "
    "dropped, and coordinates in labels are not scaled."
)


@dataclass(frozen=True)
class Shrunk(Original):
    """What is written in a file's place."""

    source_checksum: int
    kind: str
    distance: float = 0


def _is_picture(array: StoredArray, file: Original) -> bool:
    format = by_any_suffix(file.blob.path)
    return bool(array.picture.colour_model or (format and format.kind == IMAGES))


def _shrunk(source: Source, position: int, file: Original, shrinking: Shrinking) -> Shrunk:
    array, key = source.array(position), source.catalog.keys.at(position)
    if not _is_picture(array, file):
        return Shrunk(**vars(file), source_checksum=file.checksum(), kind=_OTHER)
    is_named_mask = is_named_as_mask(source.path, key)
    try:
        data = b"".join(file.pieces(digest := xxhash.xxh3_64()))
        made = smaller(data, array, *shrinking, is_named_mask=is_named_mask)
    except CannotResize as error:
        raise Error(
            f"{source.catalog.where(position)}: cannot be resized, as {error}; leave it out with "
            f"{option('exclude')}"
        ) from None
    except Exception as error:
        raise source.failure(position, error) from error
    if made is None:
        return Shrunk(file.blob, file.inner, data, len(data), digest.intdigest(), _SMALL)
    kind = _MASK if made.is_mask else _PICTURE
    return Shrunk(file.blob, file.inner, made.data, len(made.data), digest.intdigest(), kind, made.distance)


def files_to_write(source: Source, shrinking: Shrinking | None) -> Iterator[Original | DamagedError]:
    for position, file in enumerate(originals(source, checks_headers=True)):
        try:
            is_kept = shrinking is None or isinstance(file, DamagedError)
            yield file if is_kept else _shrunk(source, position, file, shrinking)  # type: ignore[arg-type]
        except DamagedError as error:
            yield error


def size_ratio(source: Source, shrinking: Shrinking) -> float:
    """Try a few items, and return the share of their bytes that is left."""
    some = source.take(np.unique(np.linspace(0, source.count - 1, _TRIED_ITEMS).astype(np.int64)))
    files = [file for file in files_to_write(some, shrinking) if isinstance(file, Shrunk)]
    if files and all(file.kind == _OTHER for file in files):
        raise UsageError(f"{source.path}: seems to hold no picture files, and only those are resized")
    return (
        sum(file.size_bytes for file in files) / sum(file.blob.size_bytes for file in files) if files else 1
    )


@dataclass
class Tally:
    kinds: Counter[str] = dataclasses.field(default_factory=Counter)
    distances: float = 0
    """Their sum, over the pictures."""
    largest: float = 0
    examples: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, file: Original, key: str) -> None:
        if isinstance(file, Shrunk):
            self.examples.setdefault(file.kind, key)
            self.kinds[file.kind] += 1
            self.distances += file.distance if file.kind == _PICTURE else 0
            self.largest = max(self.largest, file.distance)

    def record(self) -> list[Any]:
        return [dict(self.kinds), self.distances, self.largest, self.examples]

    @classmethod
    def of(cls, records: Iterable[list[Any]]) -> "Tally":
        tally = cls()
        for kinds, distances, largest, examples in records:
            tally.examples = examples | tally.examples
            tally.kinds.update(kinds)
            tally.distances, tally.largest = tally.distances + distances, max(tally.largest, largest)
        return tally

    @property
    def loss(self) -> Loss:
        return Loss(mean_distance=self.distances / (self.kinds[_PICTURE] or math.inf))

    def losses(self) -> list[str]:
        if not self.largest:
            return []
        return [
            f"Encoding again moved the resized pixels by {self.loss.mean_distance:.2f} of 255 on average, "
            f"and by {self.largest:.2f} in the worst picture."
        ]

    def remarks(self) -> list[str]:
        texts = {
            _MASK: "Taken for masks or depth maps, and resized by nearest neighbour",
            _SMALL: "Small enough already, and copied unchanged",
            _OTHER: "Not pictures, and copied unchanged",
        }
        return [
            f"{text}: {format_count(self.kinds[kind], 'file')}, such as {self.examples[kind]}."
            for kind, text in texts.items()
            if self.kinds[kind]
        ]
