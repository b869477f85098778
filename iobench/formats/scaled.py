"""netCDF's and xarray's scaled variables: stored values that stand for others, by the CF conventions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from iobench.core.hints import option
from iobench.core.items import FLOAT32, Array, Box, DType, Info
from iobench.formats.base import SCALING_ATTRIBUTES, StoredArray
from iobench.formats.views import View
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan

_FILLS = ("_FillValue", "missing_value")
_INTEGER_KINDS = {"true": "u", "false": "i"}
_FLOAT32_STEPS = 2**23


def in_effect(scaling: Mapping[str, Any]) -> dict[str, Any]:
    """xarray gives every float variable NaN as its fill value, which changes nothing."""
    return {name: value for name, value in scaling.items() if name not in _FILLS or value == value}


def scaled(array: StoredArray) -> StoredArray:
    return _Scaled(array) if in_effect(array.encoding.scaling) else array


def _numbers(scaling: Mapping[str, Any], name: str) -> list[Any]:
    numbers = np.ravel(scaling.get(name, ()))
    if numbers.dtype.kind not in "biuf" or (numbers.size > 1 and name not in _FILLS):
        raise ValueError(
            f"cannot be scaled: its {name} is {scaling[name]!r}, not a number; "
            f"read its stored values with {option('unpack', False)}"
        )
    return list(numbers.tolist())


def _float_dtype(stored: DType, scale: float, offset: float) -> DType:
    """float32, which models take, unless it would round different stored values to one."""
    if stored.kind in "iu" and abs(offset) > abs(scale) * _FLOAT32_STEPS:
        return np.dtype(np.float64)
    return np.result_type(stored, FLOAT32)


class _Scaled(View):
    def __init__(self, base: StoredArray) -> None:
        scaling, stored = in_effect(base.encoding.scaling), base.info.dtype
        self._as: DType = stored
        if stored.kind in "iu" and (kind := _INTEGER_KINDS.get(str(scaling.get("_Unsigned")).lower())):
            self._as = np.dtype(f"{kind}{stored.itemsize}")
        (self._scale,) = _numbers(scaling, "scale_factor") or [1]
        (self._offset,) = _numbers(scaling, "add_offset") or [0]
        self._fills = [fill for name in _FILLS for fill in _numbers(scaling, name)]
        is_float = scaling.keys() - {"_Unsigned"}
        dtype = _float_dtype(self._as, self._scale, self._offset) if is_float else self._as
        super().__init__(base, Info(base.info.shape, dtype))
        self.chunks, self.fortran_order = base.chunks, base.fortran_order
        self.encoding = StoredArray.encoding  # nothing is left to apply

    def arrange(self, block: Array, box: Box) -> Array:
        block = block.astype(self.base.info.dtype, copy=False)
        numbers = block.view(self._as)
        if self.info.dtype.kind not in "fc":
            return numbers
        values = numbers.astype(np.result_type(numbers, np.float64))
        with np.errstate(over="ignore"):  # of a fill value, which need not fit the dtype
            for fill in self._fills:  # with _Unsigned, writers state it in either sign
                values[(block == fill) | (numbers == fill)] = np.nan
        values *= self._scale
        values += self._offset
        return values.astype(self.info.dtype, copy=False)

    def plan_runs(self, starts: Array, length: int) -> ReadPlan | None:
        if (plan := self.base.plan_runs(starts, length)) is None:
            return None

        def decode(fetched: Sequence[Blob], out: None) -> Array:
            return self.arrange(plan.decode(fetched, out), ())

        return ReadPlan(plan.fetches, decode)

    @property
    def exact_dtype(self) -> DType:
        return self.info.dtype

    def check(self) -> None:
        self.base.check()

    def attrs(self) -> dict[str, Any]:
        return without_scaling(self.base.attrs())


def without_scaling(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if name not in SCALING_ATTRIBUTES}
