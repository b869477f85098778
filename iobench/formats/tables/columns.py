"""Which column holds the items, and what its cells and the other columns are."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from iobench.core.errors import Error, require
from iobench.core.items import Array, DType
from iobench.formats.base import Format, HeaderFormat, Listing, StoredArray, StoreFormat
from iobench.storage.base import Blob
from iobench.storage.parts import Extracted, Part

NO_VALUE = "has no value in this row; `datasets` stores only a path there unless the files are embedded"
RAGGED = "holds lists of different lengths, or nulls, in this row"


def arrow() -> Any:
    return require("pyarrow", "tables")


@dataclass
class TableFormat(StoreFormat):
    column: str | None = None
    holds_many = gives_way = is_shard = True

    def for_column(self, column: str | None) -> Self:
        return type(self)(column)


def _stored(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def leaves(fields: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each column's name and type. A struct's parts are columns, such as `audio.bytes`."""
    for field in fields:
        if arrow().types.is_struct(kind := _stored(field.type)):
            yield from leaves(kind, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, kind


def flattened(names: list[str], arrays: list[Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, array in zip(names, (getattr(array, "storage", array) for array in arrays)):
        if arrow().types.is_struct(array.type):
            columns |= flattened([f"{name}.{field.name}" for field in array.type], array.flatten())
        else:
            columns[name] = array
    return columns


def is_bytes(kind: Any) -> bool:
    return bool(arrow().types.is_binary(kind) or arrow().types.is_large_binary(kind))


def _is_list(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_number(kind: Any) -> bool:
    return bool(arrow().types.is_integer(kind) or arrow().types.is_floating(kind))


def _is_numeric_list(kind: Any) -> bool:
    return _is_list(kind) and (_is_number(kind.value_type) or _is_numeric_list(kind.value_type))


def choose(path: str, schema: Any, wanted: str | None, listing: Listing) -> tuple[str, list[str]]:
    """Return the column of items and those of labels. Others that could be items are noted as skipped."""
    kinds = dict(leaves(schema))
    files = [name for name, kind in kinds.items() if is_bytes(kind)]
    lists = [name for name, kind in kinds.items() if _is_numeric_list(kind)]
    named = [name for name in files + lists if not wanted or wanted in (name, name.rpartition(".")[0])]
    if not named:
        shown = ", ".join(name.removesuffix(".bytes") for name in files + lists) or "none"
        what = f"{wanted!r} " * bool(wanted)
        raise Error(f"{path}: has no column {what}of files or of lists of numbers; it has {shown}")
    others = [name for name in files + lists * (named[0] in lists) if name != named[0]]
    for name in others:
        listing.skipped[name.removesuffix(".bytes")] = "another column of items; choose it with column="
    return named[0], [name for name in kinds if name != named[0] and name not in others]


def add_labels(listing: Listing, batches: list[dict[str, Any]], names: list[str]) -> None:
    for name in names if batches else ():
        column = arrow().chunked_array([batch[name] for batch in batches])
        if _is_number(column.type) or (arrow().types.is_boolean(column.type) and not column.null_count):
            listing.labels[name] = column.to_numpy()  # a null among numbers is NaN
            continue
        cells = column.to_pylist()
        if _is_numeric_list(column.type) and None not in cells and len(set(map(len, cells))) == 1:
            try:
                listing.labels[name] = np.array(cells, np.result_type(cell_spans(column.chunks[0])[1]))
                continue
            except (TypeError, ValueError):
                pass
        listing.labels[name] = tuple(_text(cell) for cell in cells)


def _text(cell: Any) -> str:
    return (
        json.dumps(cell, default=str) if isinstance(cell, list | dict) else "" if cell is None else str(cell)
    )


def _offsets(array: Any) -> Array:
    if size := getattr(array.type, "list_size", 0):
        return np.asarray((array.offset + np.arange(len(array) + 1)) * size)
    is_large = arrow().types.is_large_list(array.type) or arrow().types.is_large_binary(array.type)
    offsets = np.frombuffer(array.buffers()[1], np.int64 if is_large else np.int32)
    return offsets[array.offset : array.offset + len(array) + 1].astype(np.int64)


def _counts(flags: Array, starts: Array, stops: Array) -> Array:
    sums = np.concatenate(([0], np.cumsum(flags)))
    return np.asarray(sums[np.maximum(starts, stops)] - sums[starts])


def cell_spans(array: Any) -> tuple[Any, DType, Array]:
    """Return the buffer of a column's values, their dtype, and for each row its first byte and its shape.

    A row that is null or not rectangular starts at -1.
    """
    starts = np.arange(len(array))
    stops, is_broken, shape = starts + 1, np.zeros(len(array), bool), []
    while True:
        if array.null_count:
            is_broken |= _counts(array.is_null().to_numpy(False), starts, stops) > 0
        if _is_number(array.type):
            dtype, values, first = np.dtype(array.type.to_pandas_dtype()), array.buffers()[1], array.offset
            break
        offsets = _offsets(array)
        lengths = np.append(np.diff(offsets), 0)
        is_broken |= _counts(np.diff(lengths) != 0, starts, stops - 1) > 0
        shape.append(lengths[starts] * (stops > starts))
        starts, stops = offsets[starts], offsets[stops]
        if is_bytes(array.type):
            dtype, values, first = np.dtype(np.uint8), array.buffers()[2], 0
            break
        array = array.values
    return (
        values,
        dtype,
        np.column_stack([np.where(is_broken, -1, (first + starts) * dtype.itemsize), *shape]),
    )


def stated_rate(schema: Any, column: str) -> int:
    """Return the rate to which `datasets` would resample, or 0."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return int(features[column.removesuffix(".bytes")]["sampling_rate"])
    except (KeyError, TypeError, ValueError):
        return 0


def format_of_cell(head: bytes) -> Format:
    """The audio formats go by content anyway, and not all of them have a mark."""
    from iobench.formats import registry  # it imports every format

    if head[8:12] == b"WEBP":
        return registry.by_name("webp")
    if head.startswith(b"BM"):  # too short a mark for a file of any kind
        return registry.by_name("bmp")
    marked = (format for format in registry.formats() if isinstance(format, HeaderFormat))
    unmarked = registry.by_name("m4a" if head[4:8] == b"ftyp" else "mp3")
    return next((format for format in marked if head.startswith(format.magic)), unmarked)


def with_suffix(cell: Part | Extracted) -> Blob:
    cell.path += format_of_cell(cell.head(16)).suffixes[0]
    return cell


def describe_cell(cell: Blob, rate: int) -> StoredArray:
    format: Any = format_of_cell(cell.head(16))
    array: StoredArray = format.describe(cell)
    if rate and array.info.sample_rate not in (None, rate):
        array.caveats += (
            f"is not stored at the {rate:,} Hz to which `datasets` resamples it; ask for that sample rate",
        )
    return array
