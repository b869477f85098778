"""A list's cells become columns of numbers or of text."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iobench.core.items import Array
from iobench.core.urls import without_signatures
from iobench.sources.dialects import SPAN, is_data_path

_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)
_DECIMAL = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]\d+)?|", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:,\d+)?|")
_MAYBE_THOUSANDS = re.compile(r"-?(?:[1-9]\d{0,2},\d{3}|\d*)")
_MISSING = {"", "NaN", "nan", "NAN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None"}
_MISSING_OR_INFINITE = _MISSING | {"inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity"}


def label_column(cells: list[Any]) -> Array:
    """Make numbers of a column only if that loses nothing: `007` stays text, and so does `NA` among words."""
    kinds = set(map(type, cells))
    if kinds == {float} or (kinds == {int, float} and max(map(abs, cells)) < 2**53):
        return np.array(cells, np.float64)
    texts = cells
    if kinds != {str}:
        texts = [
            cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell) for cell in cells
        ]
    if all(map(_INTEGER.fullmatch, texts)):
        return np.array(list(map(int, texts)), np.int64)

    def all_match(number: re.Pattern[str]) -> bool:
        others: Iterator[str] = itertools.filterfalse(number.fullmatch, texts)
        return all(map(_MISSING_OR_INFINITE.__contains__, others))

    if not _MISSING_OR_INFINITE.issuperset(texts) and (
        all_match(_DECIMAL) or (all_match(_DECIMAL_COMMA) and not all_match(_MAYBE_THOUSANDS))
    ):
        return np.array([np.nan if text in _MISSING else float(text.replace(",", ".")) for text in texts])
    return _text_column(texts)


def _text_column(texts: Sequence[str]) -> Array:
    if any("\0" in text for text in texts):
        raise ValueError("has a label with a zero byte in it")
    if any("://" in text for text in texts):  # labels are stored with a conversion
        texts = list(map(without_signatures, texts))
    return np.array(texts, np.dtypes.StringDType())


def joined_column(parts: list[tuple[int, Any]], count: int) -> Array:
    """Join the parts of a column that containers gave, each with its first row. Other rows have no value."""
    columns = [part for _, part in parts]
    is_typed = all(isinstance(part, np.ndarray) for part in columns)
    if is_typed and sum(map(len, columns)) == count and len({part.shape[1:] for part in columns}) == 1:
        return np.concatenate(columns)
    cells: list[Any] = [None] * count
    for first, part in parts:
        cells[first : first + len(part)] = part.tolist() if isinstance(part, np.ndarray) else part
    cells = [_printable(cell) if isinstance(cell, str) else cell for cell in cells]
    if all(isinstance(part, tuple) for part in columns):
        return _text_column([cell or "" for cell in cells])
    return label_column(cells)


def _printable(text: str) -> str:
    """One odd cell in a million must not keep a dataset from opening."""
    return text.replace("\0", "\ufffd").encode(errors="replace").decode()


def paths_in(column: Array, *, any_kind: bool = False) -> Iterator[str] | None:
    """Yield the file that each cell names, alone or among more, if this is a column of paths."""

    def path_in(cell: str) -> str:
        parts = cell.split('"') if cell.startswith(("{", '["')) else (cell, *cell.split())
        return SPAN.sub("", next((part for part in parts if is_data_path(part, any_kind=any_kind)), ""))

    return map(path_in, column) if column.dtype.kind == "T" and any(map(path_in, column[:64])) else None


def numbers(column: Array) -> Array | None:
    """Return a column that should hold numbers as floats, however they are spelt, or `None`."""
    if column.dtype.kind != "T":
        return column.astype(float)
    try:
        return np.array([np.nan if text in _MISSING else float(text) for text in column])
    except ValueError:
        return None
