"""The CF scaling attributes of an array as plain numbers, however its writer spelled them."""

import base64
import contextlib
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from iobench.formats.base import SCALING_ATTRIBUTES

XARRAY_ATTRIBUTES = ("_ARRAY_DIMENSIONS", "_FillValue")
"""What xarray spells differently in zarr v2 and v3."""


def plain_number(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return plain_number(value[0]) if len(value) == 1 else [plain_number(part) for part in value]
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
        with contextlib.suppress(ValueError, struct.error):  # xarray's spelling of a float in zarr v3
            return struct.unpack("<d", base64.b64decode(value, validate=True))[0]
    return value


def scaling_in(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Several values give a list. Text that is no number, as in `_Unsigned`, stays text."""
    found = {name: attrs[name] for name in SCALING_ATTRIBUTES if name in attrs}
    return {name: plain_number(value) for name, value in found.items() if value is not None}
