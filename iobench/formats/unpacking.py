"""netCDF's and xarray's packed variables: stored values that stand for others, by the CF conventions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from iobench.core.items import Array, Box, DType, Info
from iobench.formats.base import PACKING_ATTRIBUTES, StoredArray
from iobench.formats.views import View

_FILLS = ("_FillValue", "missing_value")
_NEUTRAL = {"scale_factor": 1, "add_offset": 0}


def in_effect(packing: Mapping[str, Any]) -> dict[str, Any]:
    """xarray gives every float variable NaN as its fill value, which changes nothing."""
    return {
        name: value
        for name, value in packing.items()
        if not (name in _FILLS and np.all(np.asarray(value) != np.asarray(value)))
    }


def packing_caveat(packing: Mapping[str, Any]) -> tuple[str, ...]:
    if all(_NEUTRAL.get(name, ()) == value for name, value in in_effect(packing).items()):
        return ()
    return (
        "is packed (it has scale_factor, add_offset, a fill value or _Unsigned), and reads as its stored "
        "values; unpack=True (--unpack) gives those that they stand for, with NaN for missing ones",
    )


def _numbers(packing: Mapping[str, Any], name: str) -> Array:
    numbers = np.ravel(packing.get(name, ()))
    if numbers.dtype.kind not in "biuf" or (numbers.size > 1 and name not in _FILLS):
        raise ValueError(f"cannot be unpacked: its {name} is {packing[name]!r}, not a number")
    return numbers


class Unpacked(View):
    def __init__(self, base: StoredArray) -> None:
        packing, stored = in_effect(base.packing), base.info.dtype
        self._as: DType = stored
        if "_Unsigned" in packing and stored.kind in "iu":
            is_unsigned = "true" in str(packing["_Unsigned"]).lower()
            self._as = np.dtype(f"{'u' if is_unsigned else 'i'}{stored.itemsize}")
        self._scale, self._offset = _numbers(packing, "scale_factor"), _numbers(packing, "add_offset")
        self._fills = [fill for name in _FILLS for fill in _numbers(packing, name).tolist()]
        is_float = packing.keys() - {"_Unsigned"}
        super().__init__(
            base, Info(base.info.shape, np.result_type(self._as, "f4") if is_float else self._as)
        )
        self.chunks, self.fortran_order, self.packing = base.chunks, base.fortran_order, {}
        self.background = None

    def arrange(self, block: Array, box: Box) -> Array:
        block = block.astype(self.base.info.dtype, copy=False)
        numbers = block.view(self._as)
        if self.info.dtype.kind in "iu":
            return numbers
        values = numbers.astype(np.result_type(numbers, np.float64))
        values *= self._scale[0] if self._scale.size else 1
        values += self._offset[0] if self._offset.size else 0
        for fill in self._fills:  # with _Unsigned, writers state it in either sign
            values[(block == fill) | (numbers == fill)] = np.nan
        return values.astype(self.info.dtype)

    @property
    def exact_dtype(self) -> DType:
        return self.info.dtype

    def check(self) -> None:
        self.base.check()

    def attrs(self) -> dict[str, Any]:
        return without_packing(self.base.attrs())


def without_packing(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if name not in PACKING_ATTRIBUTES}
