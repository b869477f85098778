"""What a dataset's type and attributes say that it means, by the conventions of netCDF and MATLAB."""

import contextlib
import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from iobench.core.items import DType, array_info
from iobench.formats.base import SCALING_ATTRIBUTES
from iobench.formats.listings import holds_numbers
from iobench.formats.scaling import scaling_in

_TELLING = frozenset(
    name.encode() for name in (*SCALING_ATTRIBUTES, "NAME", "MATLAB_class", "CLASS", "DIMENSION_LIST")
)
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_MATLAB_NUMBERS = {
    "double": "float64",
    "single": "float32",
    "logical": "uint8",
    **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}


class Meaning(NamedTuple):
    scaling: Mapping[str, Any] = MappingProxyType({})
    empty_dtype: str | None = None
    """Set for an empty MATLAB matrix, whose dataset holds its shape in place of values."""
    dimensions: tuple[str, ...] | None = None


ORDINARY = Meaning()


@functools.lru_cache(maxsize=256)
def decode_type(encoded: bytes) -> tuple[DType, bool]:
    """Return the dtype of a type's numbers, and whether its bytes on disk are numpy's own."""
    import h5py

    stored = h5py.h5t.decode(encoded)
    dtype = stored.dtype
    if dtype.kind in "biufc":
        return dtype, stored == h5py.h5t.py_create(dtype, logical=True)
    while dtype.subdtype:  # elements that are arrays become further axes
        dtype = dtype.base
    if dtype.names == ("real", "imag") and dtype[0].kind == dtype[1].kind == "f":
        dtype = np.result_type(dtype[0], dtype[1], np.complex64)
    array_info((), dtype)
    return dtype, False


def _text(dataset: Any, name: bytes) -> str:
    """Several times as fast as `attrs`. These conventions use short text, and anything else gives ""."""
    import h5py

    attribute = h5py.h5a.open(dataset, name)
    dtype = attribute.dtype
    if dtype.kind not in "SO" or attribute.shape not in ((), (1,)):
        return ""
    attribute.read(buffer := np.zeros((), dtype))
    text = buffer.item()
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def _scale_name(scale: Any) -> str:
    """By its attribute where that tells, as HDF5 searches the file for the path of a reference."""
    import h5py

    name = _attribute_text(scale, b"NAME")
    if not name or name.startswith(_BARE_DIMENSION):
        name = h5py.h5i.get_name(scale).decode(errors="replace").rpartition("/")[2]
    return name


def _dimensions(dataset: Any, attrs: Any, names: list[bytes]) -> tuple[str, ...] | None:
    import h5py

    # Broken references, as a copy between files leaves them, do not make the values unreadable.
    with contextlib.suppress(AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError):
        if b"DIMENSION_LIST" in names:
            scales = [h5py.h5r.dereference(axis[0], dataset) for axis in attrs["DIMENSION_LIST"]]
        else:
            scales = [dataset] if b"CLASS" in names and _text(dataset, b"CLASS") == "DIMENSION_SCALE" else []
        if scales and len(scales) == dataset.rank:
            return tuple(map(_scale_name, scales))
    return None


def _attribute_text(node: Any, name: bytes) -> str:
    import h5py

    return _text(node, name) if h5py.h5a.exists(node, name) else ""


def is_data(dataset: Any) -> bool:
    """Say whether leaving out a dataset that cannot be served would lose numbers."""
    import h5py

    if dataset.shape is None or _attribute_text(dataset, b"NAME").startswith(_BARE_DIMENSION):
        return False
    if (kind := _attribute_text(dataset, b"MATLAB_class")) == "cell":
        cells = (
            cell for cell in h5py.Dataset(dataset)[...].flat if isinstance(cell, h5py.Reference) and cell
        )
        kinds = (_attribute_text(h5py.h5r.dereference(cell, dataset), b"MATLAB_class") for cell in cells)
        return any(kind in (*_MATLAB_NUMBERS, "cell", "struct") for kind in kinds)
    if kind:
        return kind in (*_MATLAB_NUMBERS, "table", "timetable")
    try:
        return holds_numbers(dataset.dtype)
    except (TypeError, ValueError):  # numpy has no such type
        return True


def meaning_of(dataset: Any) -> Meaning:
    """Raises `ValueError` for a dataset whose numbers are not data."""
    import h5py

    if not h5py.h5a.get_num_attrs(dataset):
        return ORDINARY
    names: list[bytes] = []
    h5py.h5a.iterate(dataset, names.append)
    if _TELLING.isdisjoint(names):
        return ORDINARY
    if b"NAME" in names and _text(dataset, b"NAME").startswith(_BARE_DIMENSION):
        raise ValueError("is a netCDF dimension without a variable, which holds no values")
    if b"MATLAB_class" in names:
        kind = _text(dataset, b"MATLAB_class")
        if kind not in _MATLAB_NUMBERS:
            raise ValueError(f"holds a MATLAB {kind}, not numbers")
        if b"MATLAB_empty" in names and h5py.AttributeManager(h5py.HLObject(dataset))["MATLAB_empty"]:
            return Meaning(empty_dtype=_MATLAB_NUMBERS[kind])
    present = [name for name in SCALING_ATTRIBUTES if name.encode() in names]
    attrs = h5py.AttributeManager(h5py.HLObject(dataset))
    values = {name: value for name in present if not isinstance(value := attrs[name], h5py.Empty)}
    return Meaning(scaling_in(values), dimensions=_dimensions(dataset, attrs, names))
