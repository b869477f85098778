"""Columns of labels.

A column has a numpy dtype if all of its values are booleans, integers, floats or texts, or equally shaped
lists of one kind of number. Any other holds objects: `None` for a null, and each other value as it came.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from types import NoneType
from typing import Any

import numpy as np

from iobench.core.items import Array
from iobench.core.texts import TEXT, column_kind
from iobench.core.urls import without_signatures
from iobench.formats.tables.labels import PartitionValues
from iobench.sources.dialects import SPAN, is_data_path

_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)
_DECIMAL = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]\d+)?|", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:,\d+)?|")
_MAYBE_THOUSANDS = re.compile(r"-?(?:[1-9]\d{0,2},\d{3}|\d*)")
_BOOLEAN = re.compile(r"[Tt]rue|[Ff]alse|TRUE|FALSE")
_PARTITION_NUMBER = re.compile(r"-?\d{1,9}", re.ASCII)
_SUFFIX = re.compile(r"\.\w")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_MOST_AXES = 8
_MISSING = {"", "NaN", "nan", "NAN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None"}
_MISSING_OR_INFINITE = _MISSING | {"inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity"}


def label_column(cells: list[Any], *, are_typed: bool = False) -> Array:
    """Return a list's column. `are_typed` says that its texts are texts, as in JSON, whatever they spell."""
    # Labels are stored with a conversion.
    cells = [without_signatures(cell) if type(cell) is str and "://" in cell else cell for cell in cells]
    if are_typed or not set(map(type, cells)) <= {str, NoneType}:
        return typed_column(cells)
    return _parsed([cell or "" for cell in cells])


def _parsed(texts: list[str]) -> Array:
    """Make numbers of a column only if that loses nothing: `007` stays text, and so does `NA` among words."""

    def all_match(number: re.Pattern[str], exceptions: set[str] = _MISSING_OR_INFINITE) -> bool:
        others: Iterator[str] = itertools.filterfalse(number.fullmatch, texts)
        return all(map(exceptions.__contains__, others))

    if all(map(_INTEGER.fullmatch, texts)):
        return np.array(list(map(int, texts)), np.int64)
    if _MISSING_OR_INFINITE.issuperset(texts):
        return typed_column(texts)
    if all_match(_DECIMAL) or (all_match(_DECIMAL_COMMA) and not all_match(_MAYBE_THOUSANDS)):
        return np.array([np.nan if text in _MISSING else float(text.replace(",", ".")) for text in texts])
    if all_match(_INTEGER, _MISSING):  # too large for floats
        return typed_column([None if text in _MISSING else int(text) for text in texts])
    if all_match(_BOOLEAN, _MISSING):
        return typed_column([None if text in _MISSING else text.lower() == "true" for text in texts])
    if any("\0" in text for text in texts):
        raise ValueError("has a label with a zero byte in it")
    return typed_column(texts)


def typed_column(cells: Sequence[Any]) -> Array:
    """Return values in a numpy dtype where one holds them all unchanged, and otherwise as objects."""
    kinds = set(map(type, cells))
    if kinds == {str} and not any(map(_UNSTORABLE.search, cells)):
        return np.array(cells, TEXT)
    shape, values = [len(cells)], cells
    while kinds == {list} and len(lengths := set(map(len, values))) == 1 and len(shape) < _MOST_AXES:
        shape.append(lengths.pop())
        values = list(itertools.chain.from_iterable(values))
        kinds = set(map(type, values))
    if (dtype := _number_dtype(values, kinds)) is not None:
        return np.array(values, dtype).reshape(shape)
    return np.fromiter(cells, object, len(cells))


def _number_dtype(values: Sequence[Any], kinds: set[type]) -> type | None:
    if kinds in ({bool}, {float}):
        return np.bool_ if kinds == {bool} else np.float64
    if kinds == {int}:
        return np.int64 if -(2**63) <= min(values) <= max(values) < 2**63 else None
    if kinds == {int, float} and all(abs(value) <= 2**53 for value in values if type(value) is int):
        return np.float64
    return None


def joined_column(parts: list[tuple[int, Any]], count: int) -> Array:
    """Join the parts of a column that containers gave, each with its first row. Other rows have no value."""
    columns = [part for _, part in parts]
    if all(isinstance(part, np.ndarray) for part in columns) and sum(map(len, columns)) == count:
        kinds = {(column_kind(part), part.shape[1:]) for part in columns}
        if kinds == {("T", ())}:  # numpy 1 would drop the mark
            return np.concatenate(columns, dtype=TEXT)
        if len(kinds) == 1:
            return np.concatenate(columns)
    cells: list[Any] = ["" if all(isinstance(part, tuple) for part in columns) else None] * count
    for first, part in parts:
        cells[first : first + len(part)] = part.tolist() if isinstance(part, np.ndarray) else part
    are_partitions = all(isinstance(part, PartitionValues) for part in columns)
    if are_partitions and all(cell is None or _PARTITION_NUMBER.fullmatch(cell) for cell in set(cells)):
        cells = [None if cell is None else int(cell) for cell in cells]
    return typed_column(cells)


def _texts_in(cell: Any) -> Iterator[str]:
    if isinstance(cell, str):
        yield from cell.split('"') if cell.startswith(("{", '["')) else (cell, *cell.split())
    elif isinstance(cell, list | dict):
        for inner in cell.values() if isinstance(cell, dict) else cell:
            yield from _texts_in(inner)


def paths_in(column: Array, *, any_kind: bool = False) -> Iterator[str] | None:
    """Yield the file that each cell names, alone or among more, if this is a column of paths."""

    def path_in(cell: Any) -> str:
        if isinstance(cell, str) and not _SUFFIX.search(cell):
            return ""
        return SPAN.sub("", next((t for t in _texts_in(cell) if is_data_path(t, any_kind=any_kind)), ""))

    return map(path_in, column) if column.dtype.kind in "TO" and any(map(path_in, column)) else None
