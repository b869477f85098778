"""Which items make up each sample."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.core.errors import Error, IndexingError, UsageError
from iobench.core.items import Array
from iobench.core.texts import TEXT
from iobench.reading.reader import Reader, source_of
from iobench.reading.source import Source
from iobench.sources.conventions import case_fields, member_fields, names_masks
from iobench.sources.converted import is_listed
from iobench.sources.ids import file_stem, is_repeat
from iobench.sources.keys import REPEAT_MARK, Keys, Strings
from iobench.sources.options import PathLike, SourceArguments
from iobench.sources.segments import has_times
from iobench.sources.splits import NoSplitsError, refuse_mixed_splits
from iobench.sources.targets import refuse_targets_among_inputs
from iobench.training.pairing import pair_sources
from iobench.training.uniformity import Field

SINGLE_FIELD = "data"


@dataclass
class SampleTable:
    """For each sample, a key and a position in each field's source."""

    sources: dict[str, Source]
    keys: Keys
    positions: dict[str, Array] | None
    """`None` where there is one field, with all of its items in order."""
    is_plain: bool

    @classmethod
    def of(cls, source: Source | dict[str, Source], keys: Iterable[str | int] | None) -> "SampleTable":
        if isinstance(source, dict):
            if not source:
                raise UsageError("a dict of sources needs at least one field")
            table = cls(source, *pair_sources(source), is_plain=False)
        elif cases := member_fields(source.catalog.labels, source.path) or case_fields(
            source.catalog.keys, source.path
        ):
            table = cls(dict.fromkeys(cases[1], source), Strings.of(cases[0]), cases[1], is_plain=False)
        else:
            table = cls({SINGLE_FIELD: source}, source.catalog.keys, None, is_plain=True)
        if keys is not None:
            table = table._subset(keys)
        is_chosen = keys is not None or len({field.options.split for field in table.sources.values()}) > 1
        table._check_pairs(every_item=not is_chosen and isinstance(source, dict))
        if not is_chosen:
            table._check_one_split()
        if table.is_plain and keys is None:
            (only,) = table.sources.values()
            if not (arrays := only.whole_arrays().catalog).listing:
                refuse_targets_among_inputs(only.path, arrays.keys)
        return table

    def uniform_fields(self, colours: Mapping[str, bool | None], *, is_labelled: bool) -> dict[str, Field]:
        """Give a field with colour pictures in it all of its pictures as RGB."""
        fields = {}
        for name, source in self.sources.items():
            positions = np.arange(source.count) if self.positions is None else self.positions[name]
            are_masks = names_masks(source.path, source.catalog.keys.at(int(positions[0])))
            has_classes = "class" in source.catalog.labels
            shows_pictures = self.is_plain and not are_masks and (is_labelled or has_classes)
            fields[name] = Field.of(source, positions, colours[name], shows_pictures=shows_pictures)
            self.sources[name] = fields[name].source
        return fields

    def _check_one_split(self) -> None:
        for name, source in self.sources.items():
            column = source.catalog.labels.get("split")
            if column is not None and source.options.split is None:
                refuse_mixed_splits(
                    source.path, column if self.positions is None else column[self.positions[name]]
                )

    def _subset(self, keys: Iterable[str | int]) -> "SampleTable":
        if isinstance(keys, str):
            raise UsageError(f"keys takes a list of keys, not the one string {keys!r}")
        keys = sorted(keys) if isinstance(keys, Set) else list(keys)  # a set's order differs between ranks
        if keys and isinstance(keys[0], bool | np.bool_):
            raise UsageError("keys takes keys or positions, not a mask; np.flatnonzero gives its positions")
        name, first = next(iter(self.sources.items()))
        if self.positions is None:
            rows = np.fromiter(map(first.position, keys), np.int64)
            chosen, positions = first.take(rows).catalog.keys, {name: rows}
        else:
            row_of = np.full(first.count, -1)
            row_of[self.positions[name]] = np.arange(len(self.keys))
            rows = np.fromiter((self._row(key, first, row_of) for key in keys), np.int64)
            chosen = Strings.of(map(self.keys.at, rows.tolist()))
            positions = {name: places[rows] for name, places in self.positions.items()}
        if not len(rows):
            raise UsageError(f"{first.path}: keys is empty")
        return SampleTable(self.sources, chosen, positions, self.is_plain)

    def _row(self, key: str | int, first: Source, row_of: Array) -> int:
        if not isinstance(key, str):
            if not -len(self.keys) <= key < len(self.keys):
                raise IndexingError(f"{first.path}: has no sample {key}; it has {len(self.keys):,}")
            return key % len(self.keys)
        row = self.keys.find(key)
        if row is None:
            row = int(row_of[first.position(key)])
        if row < 0:
            raise Error(f"{first.path}: {key!r} is not a sample's id; they look like {self.keys[0]!r}")
        return row

    def _check_pairs(self, *, every_item: bool) -> None:
        # A list or a subset chooses among the other fields' items. Anything else has to agree.
        first = next(iter(self.sources.values())).whole_arrays()
        every_item = every_item and not is_listed(first.path, first.catalog)
        for name, positions in (self.positions or {}).items():
            source = self.sources[name]
            if len(lacking := np.flatnonzero(positions < 0)):
                raise Error(
                    f"{source.path}: the field {name!r} has no item for {self.keys[int(lacking[0])]!r} "
                    f"({len(lacking):,} of {len(self.keys):,} are missing); its keys look like "
                    f"{source.catalog.keys[0]!r}"
                )
            if every_item and len(spare := np.setdiff1d(np.arange(source.count), positions)):
                raise Error(
                    f"{source.path}: {source.catalog.keys[int(spare[0])]!r} of the field {name!r} "
                    f"has no partner ({len(spare):,} in all); choose the samples with keys= if that is meant"
                )

    def items(self, name: str, rows: list[int]) -> list[int]:
        return rows if self.positions is None else self.positions[name][rows].tolist()

    def extras(self, label: Any, with_key: bool) -> dict[str, Array | Callable[[str], Any]]:
        """Return what a sample holds besides its arrays: a column, or a function of its key."""
        extras: dict[str, Array | Callable[[str], Any]] = {}
        if self._names_columns(label):
            extras = {name: self.labels(name) for name in label}
        elif label is not None:
            extras = {"label": label if callable(label) else self.labels(label)}
        names = [*extras, "key"] if with_key else [*extras]
        for name in names:
            if name in self.sources or (name == "key" and with_key and name in extras):
                raise UsageError(
                    f"a field that is called {name!r} would be overwritten by label= or with_key="
                )
        return extras | ({"key": key_itself} if with_key else {})

    def _names_columns(self, label: Any) -> bool:
        """A list of texts may also be a label for each item."""
        if not (isinstance(label, list | tuple) and label and all(isinstance(name, str) for name in label)):
            return False
        known = [
            any(name in source.catalog.labels for source in self.sources.values()) for name in label[:64]
        ]
        if len(label) in (len(self.keys), next(iter(self.sources.values())).count):
            return all(known) and len(set(label)) == len(label)
        return any(known)

    def labels(self, label: str | Mapping[str, Any] | Sequence[Any] | Array) -> Array:
        """Return a label for each sample."""
        if isinstance(label, Mapping):
            return _compact(self._looked_up(label))
        if isinstance(label, str):
            name, column = self._column(label)
        else:
            name, column = next(iter(self.sources)), _compact(label)
            if len(column) == len(self.keys) != self.sources[name].count:
                return column
            if len(column) != self.sources[name].count:
                raise UsageError(f"label has {len(column):,} entries for {self.sources[name].count:,} items")
            order = np.arange(len(column)) if self.positions is None else self.positions[name]
            if len(order) == len(column) and (order != np.arange(len(order))).any():
                raise UsageError(
                    "label could be in the source's order or in that of keys=; give a dict by key instead"
                )
        return column if self.positions is None else column[self.positions[name]]

    def _looked_up(self, label: Mapping[str, Any]) -> list[Any]:
        keys: Sequence[str] = self.keys
        if self.is_plain and self.sources[SINGLE_FIELD].catalog.renamed:  # the label may know the old keys
            old_keys = {file_stem(key): key for key in label}
            keys = [key if key in label else old_keys.get(file_stem(key), key) for key in keys]
        name, first = next(iter(self.sources.items()))
        if not has_times(first.catalog.segments):
            # A file that is listed again is the same data, which another segment of it is not.
            items = map(first.catalog.keys.at, self.items(name, list(range(len(keys)))))
            keys = [
                key if key in label or "@" in item or not is_repeat(item) else REPEAT_MARK.sub("", key)
                for key, item in zip(keys, items)
            ]
        if (unknown := next((key for key in keys if key not in label), None)) is not None:
            raise Error(f"label has no entry for {unknown!r}")
        return [label[key] for key in keys]

    def _column(self, label: str) -> tuple[str, Array]:
        for name, source in self.sources.items():
            try:
                return name, source.catalog.labels[label]
            except KeyError:
                continue
        for source in self.sources.values():
            if cause := source.skipped.labels.get(label.casefold()):
                raise Error(f"{source.path}: has no label {label!r}: {cause}")
        known = [column for source in self.sources.values() for column in source.catalog.labels]
        path = next(iter(self.sources.values())).path
        raise Error(f"{path}: has no label column {label!r}; it has {known or 'none'}")


def open_fields(
    source: PathLike | Reader | Mapping[str, PathLike | Reader],
    options: SourceArguments,
    sample_rate: int | None,
    mono: bool,
) -> Source | dict[str, Source]:
    """Of several fields, those that know their splits choose the samples."""

    def opened(field: PathLike | Reader, options: SourceArguments) -> Source:
        return dataclasses.replace(source_of(field, options), sample_rate=sample_rate, mono=mono)

    if not isinstance(source, Mapping):
        return opened(source, options)
    fields, unsplit = {}, []
    for name, field in source.items():
        try:
            fields[name] = opened(field, options)
        except NoSplitsError as error:
            unsplit.append(error)
            fields[name] = opened(field, {**options, "split": None})
    if unsplit and len(unsplit) == len(fields):
        raise unsplit[0]
    return fields


def key_itself(key: str) -> str:
    return key


def _compact(values: Any) -> Array:
    try:
        column = np.asarray(values)
    except ValueError:
        raise UsageError("the labels differ in shape; give label a function of the key instead") from None
    return column.astype(TEXT) if column.dtype.kind == "U" else column


def by_field(
    setting: Any, names: Iterable[str], default: Any, what: str, parse: Callable[[Any], Any]
) -> dict[str, Any]:
    """Spread one setting over all fields, or complete a dict of settings with the default."""
    names = list(names)
    if not isinstance(setting, Mapping):
        return dict.fromkeys(names, parse(setting))
    if unknown := setting.keys() - set(names):
        raise UsageError(f"{what} names the field {min(unknown)!r}; the fields are {names}")
    return {name: parse(setting.get(name, default)) for name in names}
