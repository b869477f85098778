"""What a dataset's type and attributes say that it means, by the conventions of netCDF and MATLAB."""

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from iobench.core.items import DType, array_info
from iobench.formats.base import PACKING_ATTRIBUTES
from iobench.formats.packing import packing_in

_TELLING = frozenset(name.encode() for name in (*PACKING_ATTRIBUTES, "NAME", "MATLAB_class"))
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_MATLAB_NUMBERS = {
    "double": "float64",
    "single": "float32",
    "logical": "uint8",
    **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}


class Meaning(NamedTuple):
    packing: Mapping[str, Any] = MappingProxyType({})
    empty_dtype: str | None = None
    """Set for an empty MATLAB matrix, whose dataset holds its shape in place of values."""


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
    present = [name for name in PACKING_ATTRIBUTES if name.encode() in names]
    attrs = h5py.AttributeManager(h5py.HLObject(dataset))
    values = {name: value for name in present if not isinstance(value := attrs[name], h5py.Empty)}
    return Meaning(packing_in(values))
