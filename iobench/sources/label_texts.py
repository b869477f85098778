"""Labels that are objects, as one line of JSON each, from which they come back with their types."""

import base64
import datetime
import decimal
import json
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from iobench.core.items import Array
from iobench.core.texts import column_kind

# What JSON lacks is an object with the one key `$NAME`. A datetime is a date too, so it comes first.
_TAGGED: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "$bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "$datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "$date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "$time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "$timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "$decimal": (decimal.Decimal, str, decimal.Decimal),
    "$uuid": (uuid.UUID, str, uuid.UUID),
    "$complex": (complex, str, complex),
    "$tuple": (tuple, lambda parts: as_json(list(parts)), tuple),
    "$dict": (dict, lambda entries: as_json(list(map(list, entries.items()))), dict),
}


def as_json(label: Any) -> Any:
    """Return a label as a value that `json.dumps` takes. One that it takes already stays as it is."""
    if label is None or isinstance(label, str | int | float):
        return label
    if isinstance(label, list):
        return list(map(as_json, label))
    if isinstance(label, dict) and all(isinstance(key, str) and key not in _TAGGED for key in label):
        return {key: as_json(value) for key, value in label.items()}
    for tag, (kind, encode, _) in _TAGGED.items():
        if isinstance(label, kind):
            return {tag: encode(label)}
    raise ValueError(f"has a label of the type {type(label).__name__}, which cannot be stored")


def _untagged(entries: dict[str, Any]) -> Any:
    tag = next(iter(entries), "")
    return _TAGGED[tag][2](entries[tag]) if tag in _TAGGED else entries


def as_texts(column: Array) -> list[str]:
    """The texts are ASCII, without a zero byte or a line break."""
    return [json.dumps(as_json(label)) for label in column.tolist()]


def from_texts(texts: Iterable[str]) -> Array:
    return np.fromiter(map(json.JSONDecoder(object_hook=_untagged).decode, texts), object)


def are_same(first: Array, second: Array) -> bool:
    """Compare two columns of any dtype. NaN equals NaN, and `True` is not 1."""
    if column_kind(first) == column_kind(second) != "O":
        return np.array_equal(first, second, first.dtype.kind == "f")
    return as_texts(first) == as_texts(second)
