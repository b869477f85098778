"""What is inside a sample or a batch."""

from collections.abc import Iterator, Mapping
from typing import Any


def arrays_in(value: Any) -> Iterator[Any]:
    """Yield the tensors and arrays, however they are nested."""
    if hasattr(value, "nbytes") and hasattr(value, "shape"):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from arrays_in(inner)
    elif type(value).__module__ != "builtins":
        yield from (inner for inner in getattr(value, "__dict__", {}).values() if hasattr(inner, "nbytes"))


def size_bytes(value: Any) -> int:
    return sum(array.nbytes for array in arrays_in(value) if not getattr(array, "is_sparse", False))
