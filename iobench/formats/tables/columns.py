"""What each column of a table is: the items, a label, or other items. The schema alone says so."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from iobench.core.errors import Error, require
from iobench.core.hints import option
from iobench.core.items import DType

_TENSOR = "arrow.fixed_shape_tensor"


class ColumnError(Error):
    """The user has to say which column is the data."""


def arrow() -> Any:
    return require("pyarrow", "tables")


def stored(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def is_bytes(kind: Any) -> bool:
    types, kind = arrow().types, stored(kind)
    return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))


def is_list(kind: Any) -> bool:
    types, kind = arrow().types, stored(kind)
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_number(kind: Any) -> bool:
    return bool(arrow().types.is_integer(kind) or arrow().types.is_floating(kind))


def is_tensor(kind: Any) -> bool:
    return getattr(kind, "extension_name", "") == _TENSOR


def innermost(kind: Any) -> Any:
    """Return the type of the values in nested lists."""
    return innermost(stored(kind).value_type) if is_list(kind) else kind


def tensor_in(kind: Any) -> Any:
    """Return the tensor type that a column has, also inside lists."""
    if is_tensor(kind):
        return kind
    return tensor_in(stored(kind).value_type) if is_list(kind) else None


def dtype_of(kind: Any) -> DType:
    # Not to_pandas_dtype, for which some releases of pyarrow import pandas.
    name = "uint8" if is_bytes(kind) else str(innermost(kind))
    return np.dtype({"halffloat": "float16", "float": "float32"}.get(name, name))


def is_numeric_list(kind: Any) -> bool:
    return is_list(kind) and is_number(innermost(kind))


def _is_boolean_list(kind: Any) -> bool:
    return is_list(kind) and bool(arrow().types.is_boolean(innermost(kind)))


def _is_file(kind: Any) -> bool:
    """That is how `datasets` stores audio and pictures."""
    if not arrow().types.is_struct(kind := stored(kind)):
        return False
    parts = {part.name: part.type for part in kind}
    return "path" in parts and "bytes" in parts and is_bytes(parts["bytes"])


def _leaves(fields: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each column's path and field. A struct's parts are columns, such as `audio.bytes`."""
    for one in fields:
        if arrow().types.is_struct(kind := stored(one.type)):
            yield from _leaves(kind, (*above, one.name))
        else:
            yield (*above, one.name), one


def flattened(names: list[str], arrays: list[Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, array in zip(names, arrays):
        if arrow().types.is_struct(stored(array.type)):
            parts = getattr(array, "storage", array).flatten()
            columns |= flattened([f"{name}.{part.name}" for part in stored(array.type)], parts)
        else:
            columns[name] = array
    return columns


@dataclass
class Columns:
    paths: dict[str, tuple[str, ...]]
    kinds: dict[str, Any]
    features: Any
    """What `datasets` says of them."""
    items: str
    is_named: bool
    """Whether the user chose the items' column."""
    labels: list[str] = field(default_factory=list)
    other_items: list[str] = field(default_factory=list)
    lists_of_files: list[str] = field(default_factory=list)

    @functools.cached_property
    def holds_files(self) -> bool:
        return is_bytes(self.kinds[self.items])

    @functools.cached_property
    def tensor(self) -> Any:
        return tensor_in(self.kinds[self.items])

    @functools.cached_property
    def dtype(self) -> DType:
        return dtype_of(self.kinds[self.items])

    @property
    def file_paths(self) -> str | None:
        """Return the column that names the file of a row without bytes."""
        name = self.items.removesuffix("bytes") + "path"
        return name if self.items.endswith(".bytes") and name in self.kinds else None

    def feature(self, name: str) -> dict[str, Any]:
        found = self.features
        for part in self.paths[name]:
            if isinstance(found, dict) and not isinstance(found.get("_type"), str):
                found = found.get(part)
        return found if isinstance(found, dict) else {}


def _features(schema: Any) -> Any:
    try:
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError):
        return {}


def shown(name: str) -> str:
    return name.removesuffix(".bytes")


def several_columns(path: str, names: list[str]) -> ColumnError:
    listed = ", ".join(sorted(map(shown, names)))
    return ColumnError(
        f"{path}: has several columns that could be the data: {listed}; choose one with {option('column')}"
    )


def _check_extension(path: str, name: str, column: Any) -> None:
    """An extension may keep its values' shape or meaning to itself, as Ray's tensors do."""
    unregistered = (column.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    extension = getattr(column.type, "extension_name", unregistered)
    if is_list(column.type) and extension and not extension.startswith((_TENSOR, "datasets.")):
        raise Error(
            f"{path}: its column {name!r} has the type {extension}, which iobench does not know; "
            "write it as nested lists, or as Arrow's fixed_shape_tensor"
        )


def _check_permutation(path: str, name: str, kind: Any) -> None:
    """pyarrow writes the inverse of the permutation that Arrow specifies, and reads back neither."""
    order = getattr(tensor_in(kind), "permutation", None) or []
    if [order[axis] for axis in order] != sorted(order):
        raise Error(
            f"{path}: its column {name!r} has the permutation {order}, which writers mean in two ways; "
            "write it again from np.ascontiguousarray(values)"
        )


def choose(path: str, schema: Any, wanted: str | None) -> Columns:
    """The items are the one column of files, or where there is none the one of lists of numbers."""
    found = list(_leaves(schema))
    paths = {".".join(parts): parts for parts, _ in found}
    fields = {".".join(parts): one for parts, one in found}
    if len(fields) < len(found):
        raise Error(f"{path}: has two columns with one name")
    kinds = {name: one.type for name, one in fields.items()}
    binary = [name for name, kind in kinds.items() if is_bytes(kind)]
    files = [name for name in binary if name.endswith(".bytes") and f"{shown(name)}.path" in kinds]
    lists = [name for name, kind in kinds.items() if is_numeric_list(kind)]
    ranks = [files, binary, lists, [name for name, kind in kinds.items() if _is_boolean_list(kind)]]
    named = (
        [name for name in rank if not wanted or wanted in (name, name.rpartition(".")[0])] for rank in ranks
    )
    if not (chosen := next(filter(None, named), None)):
        held = ", ".join(dict.fromkeys(shown(name) for rank in ranks for name in rank)) or "none"
        what = f"column {wanted!r}" if wanted else "column"
        raise Error(f"{path}: has no {what} of files or of lists of numbers; it has {held}")
    if len(chosen) > 1:
        raise several_columns(path, chosen)
    columns = Columns(paths, kinds, _features(schema), items := chosen[0], bool(wanted))
    _check_extension(path, items, fields[items])
    for name, kind in kinds.items():
        if name == items:
            continue
        if name in files or (name in lists and items in lists):
            columns.other_items.append(name)
        elif is_list(kind) and _is_file(innermost(kind)):
            columns.lists_of_files.append(name)
        else:
            columns.labels.append(name)
    for name in (items, *columns.labels):
        _check_permutation(path, name, kinds[name])
    return columns
