"""safetensors: the length of a JSON header, the header, and the values."""

import json
import math
from typing import Any

import numpy as np

from iobench.core.errors import require
from iobench.formats.base import Container, Library, Listing, StoreFormat
from iobench.formats.tensors.placed import BFLOAT16, TensorFile, as_one_sample, place_of
from iobench.formats.tensors.pytorch import as_numpy
from iobench.storage.base import Store

_MOST_HEADER_BYTES = 100_000_000  # the library's own limit
_DTYPES = {"BOOL": "?", "BF16": BFLOAT16, "C64": "<c8"} | {
    f"{kind}{8 * width}": f"<{kind.lower()}{width}"
    for kind in "IUF"
    for width in (1, 2, 4, 8)
    if (kind, width) != ("F", 1)
}


class _SafetensorsFile(TensorFile):
    def scan(self) -> Listing:
        length = int.from_bytes(self.blob.read(0, 8), "little")
        if length > min(_MOST_HEADER_BYTES, self.blob.size_bytes - 8):
            raise ValueError("is not a safetensors file, or is truncated")
        header, listing = json.loads(self.blob.read(8, length)), Listing()
        metadata = header.pop("__metadata__", None) or {}
        for name, tensor in sorted(header.items()):
            if (dtype := _DTYPES.get(tensor["dtype"])) is None:
                listing.skipped[name] = f"has the dtype {tensor['dtype']}, which numpy lacks"
                continue
            (start, stop), shape = tensor["data_offsets"], tensor["shape"]
            width = 2 if dtype == BFLOAT16 else np.dtype(dtype).itemsize
            if start < 0 or stop - start != math.prod(shape) * width:
                raise ValueError(f"is corrupt: the bytes of {name!r} do not fit its shape")
            listing.names.append(name)
            listing.hints[name] = place_of(8 + length + start, dtype, shape)
        return as_one_sample(listing, {key: value for key, value in metadata.items() if key != "format"})


class _Slices:
    def __init__(self, path: str, name: str) -> None:
        self._slices = require("safetensors", "safetensors").safe_open(path, "pt").get_slice(name)
        self.shape = tuple(self._slices.get_shape())

    def __getitem__(self, box: Any) -> Any:
        return as_numpy(self._slices[box or ...])


def _open(file: Any, name: str) -> Any:
    if isinstance(file, str):
        return _Slices(file, name)
    return as_numpy(require("safetensors.torch", "safetensors").load(file.read())[name])


class SafetensorsFormat(StoreFormat):
    name = "safetensors"
    suffixes = (".safetensors",)
    holds_many = gives_way = True

    def open_in(self, store: Store, path: str) -> Container:
        return _SafetensorsFile(store.open(path))

    def libraries(self) -> tuple[Library, ...]:
        return (Library("safetensors", _open),)
