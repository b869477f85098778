"""A tensor at an offset of its file."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from iobench.core.items import FLOAT32, Array, Box, Info
from iobench.formats.base import FIELD, SAMPLE, Encoding, Listing, StoredArray
from iobench.formats.contiguous import ContiguousArray
from iobench.formats.views import Rearranged, View
from iobench.storage.base import Blob

BFLOAT16 = "bfloat16"
AS_BFLOAT16 = Encoding(is_bfloat16=True)
WIDENED = ("the dtype bfloat16, whose values become float32",)


class _Bfloat16(View):
    """numpy has no such dtype. These are the high halves of float32 values, which hold them exactly."""

    is_as_its_library_reads = True

    def __init__(self, bits: StoredArray) -> None:
        super().__init__(bits, Info(bits.info.shape, FLOAT32))
        self.encoding, self.other_metadata = AS_BFLOAT16, WIDENED

    def arrange(self, block: Array, box: Box) -> Array:
        return np.asarray(block.astype(np.uint32) << 16).view(FLOAT32)

    @property
    def exact_dtype(self) -> Any:
        return FLOAT32


def place_of(offset: int, dtype: str, shape: Sequence[int], order: Sequence[int] = ()) -> str:
    """`order` lists the axes from the outermost in the file, unless that is their own order."""
    return json.dumps([offset, dtype, shape, order], separators=(",", ":"))


class Sample(NamedTuple):
    """Tensors are the fields of a sample, and the plain values beside them are its labels."""

    key: str
    fields: list[str]
    labels: dict[str, Any]


def add_labels(listing: Listing, samples: list[Sample]) -> None:
    rows = [(sample, field) for sample in samples for field in sample.fields]
    for name in dict.fromkeys(name for sample, _ in rows for name in sample.labels):
        column = f"stored {name}" if name in (SAMPLE, FIELD) else name
        listing.labels[column] = [sample.labels.get(name) for sample, _ in rows]
    if any(len(sample.fields) > 1 for sample in samples):
        listing.labels[SAMPLE] = tuple(sample.key for sample, _ in rows)
        listing.labels[FIELD] = tuple(field for _, field in rows)


def tensor_at(blob: Blob, place: str) -> StoredArray:
    offset, dtype, shape, order = json.loads(place)
    stored = np.dtype("<u2" if dtype == BFLOAT16 else dtype)
    array: StoredArray = ContiguousArray(blob, offset, [shape[axis] for axis in order] or shape, stored)
    if order:
        array = Rearranged(array, np.argsort(order).tolist())
    return _Bfloat16(array) if dtype == BFLOAT16 else array
