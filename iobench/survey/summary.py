"""The survey: the headers of all of a source's whole arrays, or of a random part of them."""

import dataclasses
import functools
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from iobench.core.errors import Error, NothingToReadError
from iobench.core.items import Array, DType, Info, Shape
from iobench.formats.base import FIELD, StoredArray
from iobench.formats.checksums import checksum
from iobench.reading.source import Source
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.keys import Strings
from iobench.survey.headers import Headers, read_headers

_ITEMS_AT_ONCE = 64
_LISTED_UP_TO_SCALE = 10
_COUNTED_FILES = 20_000
_FACTS = np.dtype(
    [
        ("ndim", "i1"),
        ("dtype", "S4"),
        ("sample_rate", "i4"),
        ("pcm_bits", "i1"),
        ("seekable", "?"),
        ("fortran", "?"),
    ]
)


@dataclass
class Survey:
    """One row for each array that could be read, with its values as they are stored."""

    source: Source
    positions: Array
    facts: Array
    shapes: Array
    """Padded with ones to the largest number of axes."""
    attrs: Strings
    """JSON, or empty."""
    errors: dict[int, str]
    lost_metadata: list[str]
    """The names of what is not a plain attribute."""
    truncated: list[str]

    @classmethod
    def join(cls, source: Source, parts: Iterable[Headers]) -> "Survey":
        positions, facts, shapes, attrs, rest = [], [], [], [], []
        for part in parts:
            positions.append(np.array([row[0] for row in part.rows], np.int64))
            facts.append(np.array([(len(row[1]), *row[2]) for row in part.rows], _FACTS))
            shapes.append(pad_rows([row[1] for row in part.rows], 1))
            attrs.append(Strings.of(row[3] for row in part.rows).blob)
            rest.append(part._replace(rows=[]))
        errors = dict(error for part in rest for error in part.errors)
        if not any(map(len, positions)):
            first = next(iter(errors.values()))
            raise NothingToReadError(
                f"{source.path}: none of the items tried can be read; the first: {first}"
            )
        return cls(
            source,
            np.concatenate(positions),
            np.concatenate(facts),
            stack_padded(shapes, 1),
            Strings(b"".join(attrs)),
            errors,
            sorted({name for part in rest for name in part.lost_metadata}),
            [message for part in rest for message in part.truncated],
        )

    @classmethod
    def at_random(cls, source: Source, most_items: int, most_s: float, fields: int = 1) -> "Survey":
        """Survey a seeded choice of arrays, in random order. Each run of `fields` stays whole."""
        arrays = source.whole_arrays()
        count = arrays.count // fields
        firsts = fields * np.random.default_rng(0).choice(count, min(count, most_items), replace=False)
        order = np.add.outer(firsts, np.arange(fields)).ravel()

        def parts() -> Iterator[Headers]:
            started_s, seen = time.perf_counter(), 0
            while seen < len(order) and (not seen or time.perf_counter() - started_s < most_s):
                chosen = order[seen : seen + fields * min(_ITEMS_AT_ONCE, max(4, seen))].tolist()
                yield read_headers(arrays.take(chosen), chosen, (Error,))
                seen += len(chosen)

        survey = cls.join(source, parts())
        if fields == 1:
            return survey
        broken = [position // fields for position in survey.errors]
        return survey.take(np.flatnonzero(~np.isin(survey.positions // fields, broken)))

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, items: Array) -> "Survey":
        columns = {name: getattr(self, name)[items] for name in ("positions", "facts", "shapes")}
        return dataclasses.replace(self, attrs=self.attrs.take(items), **columns)

    def digest(self) -> list[int]:
        columns = (self.positions, self.facts, self.shapes, np.frombuffer(self.attrs.blob, np.uint8))
        return list(map(checksum, columns))

    def shape(self, item: int) -> Shape:
        return tuple(self.shapes[item, : self.facts["ndim"][item]].tolist())

    def dtype(self, item: int) -> DType:
        code: str = self.facts["dtype"][item].decode()
        return np.dtype(code)

    def info(self, item: int) -> Info:
        return Info(self.shape(item), self.dtype(item), int(self.facts["sample_rate"][item]) or None)

    def item_info(self, item: int) -> Info:
        """Describe what a reader takes for an item: with `rows`, a row of the array."""
        return self.info(item)._replace(shape=self.shape(item)[self.source.options.rows :])

    def item_infos(self) -> list[Info]:
        return list(map(self.item_info, range(len(self))))

    def mixes_colours(self) -> bool:
        """Say whether the pictures of one field differ in their channels, which a Dataset evens out."""
        names = self.arrays.catalog.labels.get(FIELD)
        fields = np.zeros(len(self)) if names is None else names[self.positions]
        return any(
            len(np.unique(self.shapes[items, :1])) > 1
            and self.arrays.array(int(self.positions[items[0]])).picture.colour_model
            for items in (np.flatnonzero(fields == field) for field in np.unique(fields))
        )

    def elements(self) -> Array:
        return np.asarray(self.shapes.prod(axis=1))

    def sizes_bytes(self) -> Array:
        codes, inverse = np.unique(self.facts["dtype"], return_inverse=True)
        widths = np.array([np.dtype(code.decode()).itemsize for code in codes])
        return np.asarray(self.elements() * widths[inverse])

    def typical(self) -> tuple[Info, StoredArray]:
        """Return the item of median size, and its whole array."""
        item = int(np.argsort(self.sizes_bytes())[len(self) // 2])
        return self.item_info(item), self.arrays.array(int(self.positions[item]))

    @functools.cached_property
    def arrays(self) -> Source:
        return self.source.whole_arrays()

    @property
    def scale(self) -> float:
        """How many of the source's arrays each one that was seen stands for."""
        return self.arrays.count / (len(self) + len(self.errors))

    @property
    def data_bytes(self) -> int:
        """The values of the whole source, before any compression."""
        return int(self.sizes_bytes().sum() * self.scale)

    @functools.cached_property
    def formats(self) -> dict[str, int]:
        catalog, counts = self.arrays.catalog, Counter[str]()
        if not isinstance(catalog, FileCatalog):
            return {catalog.origin(0).format.name: self.arrays.count}
        for format, count in zip(catalog.formats, np.bincount(catalog.format_numbers).tolist()):
            counts[format.name] += count
        return dict((+counts).most_common())

    @functools.cached_property
    def size_on_disk_bytes(self) -> int:
        """Count each file once: all of them where there are few, and otherwise those seen, scaled up."""
        catalog = self.arrays.catalog
        fs, path, positions = self.arrays.fs, self.arrays.path, self.positions.tolist()
        origins = fs.concurrency(path, "origins").each(catalog.origin, positions)
        paths = {origin.path: position for origin, position in zip(origins, positions)}
        with fs.remembering():
            if self.scale < _LISTED_UP_TO_SCALE:
                fs.list_below(path)
            files = self.arrays.files(paths.values())
            found = fs.concurrency(path, "status").each(
                fs.find, [*set(itertools.islice(files, _COUNTED_FILES))]
            )
            sizes = [status.size_bytes for status in found if status]
            seen_bytes = sum(sizes) * (1 + sum(1 for _ in files) / max(1, len(sizes)))
        if self.scale == 1:
            return math.ceil(seen_bytes)
        if isinstance(catalog, FileCatalog):
            count = self.arrays.count if catalog.files is catalog.keys else len(set(catalog.files))
        else:
            count = 1 if len(paths) == 1 else len(catalog.array_names)  # type: ignore[attr-defined]
        return math.ceil(seen_bytes * count / len(paths))


def pad_rows(rows: Sequence[Sequence[int]], filler: int) -> Array:
    width = max([1, *map(len, rows)])
    return np.array([[*row, *[filler] * (width - len(row))] for row in rows], np.int64).reshape(-1, width)


def stack_padded(tables: Sequence[Array], filler: int) -> Array:
    width = max(table.shape[1] for table in tables)
    return np.concatenate(
        [np.pad(t, ((0, 0), (0, width - t.shape[1])), constant_values=filler) for t in tables]
    )
