"""A catalog says which items a source has and where each one lies. It opens nothing until asked."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from iobench.core.errors import Error
from iobench.core.items import Array
from iobench.formats.base import Format, StoredArray
from iobench.formats.views import RowView, SegmentView
from iobench.sources.keys import Keys, Strings
from iobench.storage.base import FileSystem
from iobench.storage.overlap import taking_turns

_EXAMPLES = 3
_MAX_SKIPPED_ARRAYS = 1000
_MAX_OPEN_BASES = 4096
_DESCRIBED_AT_ONCE = 256


class Labels(dict[str, Array]):
    """Columns by name. The letter case of a header does not matter."""

    def __missing__(self, name: str) -> Array:
        for known, column in self.items():
            if known.casefold() == str(name).casefold():
                return column
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return any(known.casefold() == str(name).casefold() for known in self)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def take(self, positions: Array) -> "Labels":
        return Labels({name: column[positions] for name, column in self.items()})


@dataclass
class Skipped:
    """What was passed over, by reason."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)
    arrays: dict[str, str] = field(default_factory=dict)
    """Arrays in containers, by key, so that asking for one names the cause."""
    unserved: dict[str, str] = field(default_factory=dict)
    """What looks like data and cannot be served, by key. `accounting` refuses a source that has any."""
    unlisted: set[str] = field(default_factory=set)
    """Damaged containers in which a pattern may match. They stay items, which fail when they are read."""
    labels: dict[str, str] = field(default_factory=dict)
    """Labels that cannot be given, so that asking for one names the cause."""

    def add_unserved(self, key: str, reason: str) -> None:
        self.unserved[key] = reason

    def add(self, key: str, reason: str, *, is_array: bool = False) -> None:
        self.counts[reason] = self.counts.get(reason, 0) + 1
        if self.counts[reason] <= _EXAMPLES:
            self.examples.setdefault(reason, []).append(key)
        if is_array and len(self.arrays) < _MAX_SKIPPED_ARRAYS:
            self.arrays[key] = reason

    def extend(self, other: "Skipped") -> None:
        self.unserved |= other.unserved
        for reason, count in other.counts.items():
            self.counts[reason] = self.counts.get(reason, 0) + count
            self.examples[reason] = [*self.examples.get(reason, ()), *other.examples[reason]][:_EXAMPLES]

    def lines(self) -> list[str]:
        return [
            f"{', '.join(self.examples[reason])}"
            f"{f' and {count - _EXAMPLES:,} more' if count > _EXAMPLES else ''}: {reason}"
            for reason, count in self.counts.items()
        ]


class Origin(NamedTuple):
    """The stored array that an item is, or is a part of."""

    format: Format
    path: str
    name: str = ""

    def __str__(self) -> str:
        return f"{self.path}/{self.name}" if self.name else self.path


class ListRows(NamedTuple):
    """Where in a file list the items stand. A conversion keeps it, so that they pair as before."""

    digest: str
    """Of the list's text, which is the same wherever the list is moved."""
    column: str
    is_kaldi: bool
    rows: Array

    def take(self, positions: Array) -> "ListRows":
        return self._replace(rows=self.rows[positions])


class Catalog(ABC):
    fs: FileSystem
    keys: Keys
    labels: Labels
    listing: ListRows | None = None
    segments: Array | None = None
    """Where items are or were segments of their files, a row of numbers for each: see `segment_of`."""
    renamed = False
    """Whether a conversion changed the keys' suffixes, so that the old keys must still be found."""

    @abstractmethod
    def open(self, position: int) -> StoredArray: ...

    @abstractmethod
    def origin(self, position: int) -> Origin: ...

    @abstractmethod
    def take(self, positions: Array) -> "Catalog": ...

    def start_opening(self, position: int, fetch_header: bool) -> Callable[[], StoredArray]:
        """Start fetching an item's header, and return the function that opens it."""
        return lambda: self.open(position)

    def disk_order(self, position: int) -> int:
        return position

    def attrs(self, position: int) -> dict[str, Any]:
        return self.open(position).attrs()

    def where(self, position: int) -> str:
        """Name an item in a message."""
        return str(self.origin(position))

    def close(self) -> None:  # noqa: B027
        """Let go of open files. The catalog stays usable."""


class _RowKeys(Keys):
    def __init__(self, catalog: "RowCatalog") -> None:
        self._catalog = catalog

    def __len__(self) -> int:
        return self._catalog.count

    def at(self, position: int) -> str:
        array, row = self._catalog.locate(position)
        arrays = self._catalog.arrays.keys
        return f"{arrays.at(array)}/{row}" if len(arrays) > 1 else str(row)


@dataclass
class RowCatalog(Catalog):
    """Each index of axis 0 of each array is an item."""

    arrays: Catalog
    ends: Array
    """The number of rows up to and including each array."""
    chosen: Array | None = None

    def __post_init__(self) -> None:
        self.count = int(self.ends[-1]) if self.chosen is None else len(self.chosen)
        self.keys = _RowKeys(self)
        self.fs, self.renamed = self.arrays.fs, self.arrays.renamed
        self._bases: dict[int, StoredArray] = {}
        self.labels = Labels()
        if self.arrays.labels:
            rows = np.arange(self.count) if self.chosen is None else self.chosen
            self.labels = self.arrays.labels.take(self.ends.searchsorted(rows, "right"))

    @classmethod
    def of(cls, arrays: Catalog, describe: Callable[[range], Sequence[StoredArray]]) -> "RowCatalog":
        counts, positions = [], range(len(arrays.keys))
        for first in positions[::_DESCRIBED_AT_ONCE]:
            for position, array in enumerate(describe(positions[first : first + _DESCRIBED_AT_ONCE]), first):
                shape, _, sample_rate = array.info
                if not shape or sample_rate:
                    raise Error(f"{arrays.where(position)}: {'audio' if shape else 'a scalar'} has no rows")
                counts.append(shape[0])
        return cls(arrays, np.cumsum(counts))

    def locate(self, position: int) -> tuple[int, int]:
        row = position if self.chosen is None else int(self.chosen[position])
        array = int(self.ends.searchsorted(row, "right")) if len(self.ends) > 1 else 0
        return array, row - int(self.ends[array - 1]) if array else row

    def base(self, array: int) -> StoredArray:
        if base := self._bases.get(array):
            return base
        with taking_turns((id(self), array)):
            base = self._bases.get(array) or self.arrays.open(array)
            if base.info.shape[:1] != (self.ends[array] - (self.ends[array - 1] if array else 0),):
                raise ValueError("has another number of rows than when it was opened")
            if len(self._bases) >= _MAX_OPEN_BASES:
                self._bases.clear()
            self._bases[array] = base
        return base

    def open(self, position: int) -> StoredArray:
        array, row = self.locate(position)
        return RowView(self.base(array), row)

    def origin(self, position: int) -> Origin:
        return self.arrays.origin(self.locate(position)[0])

    def where(self, position: int) -> str:
        array, row = self.locate(position)
        return f"{self.arrays.where(array)}, row {row}"

    def take(self, positions: Array) -> Catalog:
        return dataclasses.replace(self, chosen=positions if self.chosen is None else self.chosen[positions])

    def close(self) -> None:
        self._bases.clear()
        self.arrays.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return RowCatalog, (self.arrays, self.ends, self.chosen)


class ShortenedCatalog(Catalog):
    """Items shortened along one axis each, as a sample of data that is too large to try whole."""

    def __init__(self, base: Catalog, axes: Sequence[int], lengths: Sequence[int]) -> None:
        self._base, self._axes, self._lengths = base, np.asarray(axes), np.asarray(lengths)
        self.fs, self.keys, self.labels = base.fs, Strings.of(base.keys), base.labels

    def open(self, position: int) -> StoredArray:
        array = self._base.open(position)
        axis, length = int(self._axes[position]), int(self._lengths[position])
        if not array.info.shape or length >= array.info.shape[axis]:
            return array
        return SegmentView(array, axis, (array.info.shape[axis] - length) // 2, length)

    def origin(self, position: int) -> Origin:
        return self._base.origin(position)

    def take(self, positions: Array) -> Catalog:
        return ShortenedCatalog(self._base.take(positions), self._axes[positions], self._lengths[positions])  # type: ignore[arg-type]

    def close(self) -> None:
        self._base.close()
