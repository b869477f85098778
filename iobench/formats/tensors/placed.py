"""A tensor at an offset of its file."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from iobench.core.items import FLOAT32, Array, Box, Info
from iobench.formats.base import FIELD, SAMPLE, Listing, StoredArray
from iobench.formats.contiguous import ContiguousArray
from iobench.formats.indexed import IndexedFile
from iobench.formats.views import Rearranged, View

BFLOAT16 = "bfloat16"
WIDENED = ("the dtype bfloat16, whose values become float32",)


class _Bfloat16(View):
    """numpy has no such dtype. These are the high halves of float32 values, which hold them exactly."""

    is_as_its_library_reads = True

    def __init__(self, bits: StoredArray) -> None:
        super().__init__(bits, Info(bits.info.shape, FLOAT32))
        self.is_bfloat16, self.other_metadata = True, WIDENED

    def arrange(self, block: Array, box: Box) -> Array:
        return np.asarray(block.astype(np.uint32) << 16).view(FLOAT32)

    @property
    def exact_dtype(self) -> Any:
        return FLOAT32


def place_of(offset: int, dtype: str, shape: Sequence[int], order: Sequence[int] = ()) -> str:
    """`order` lists the axes from the outermost in the file, unless that is their own order."""
    return json.dumps([offset, dtype, shape, order], separators=(",", ":"))


def as_one_sample(listing: Listing, values: dict[str, Any]) -> Listing:
    """A file's tensors are the fields of a sample, and its plain values are the labels."""
    count = len(listing.names)
    listing.labels = {name: [value] * count for name, value in values.items()}
    if count > 1:
        listing.labels |= {SAMPLE: ("",) * count, FIELD: tuple(listing.names)}
    return listing


class TensorFile(IndexedFile):
    def open_at(self, name: str, place: str) -> StoredArray:
        offset, dtype, shape, order = json.loads(place)
        stored = np.dtype("<u2" if dtype == BFLOAT16 else dtype)
        array: StoredArray = ContiguousArray(self.blob, offset, [shape[a] for a in order] or shape, stored)
        if order:
            array = Rearranged(array, np.argsort(order).tolist())
        return _Bfloat16(array) if dtype == BFLOAT16 else array
