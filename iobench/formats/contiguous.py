"""The planned read of an uncompressed array, in whichever format it is embedded."""

from collections.abc import Callable, Sequence
from typing import Any

from iobench.formats.base import Finish, PlannedArray
from iobench.items import Array, Box, DType, array_info
from iobench.ranges.files import File
from iobench.ranges.strided import Extent

# Longer runs gain nothing from being gathered, and read faster from a file than through page faults.
_GATHER_BYTES = 64 * 1024

SURPLUS = "holds more data than its header states, as when arrays are appended; the rest is not read"


class ContiguousArray(PlannedArray):
    def __init__(
        self,
        file: File,
        offset: int,
        shape: Sequence[int],
        dtype: DType,
        *,
        fortran_order: bool = False,
        attrs: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self.info = array_info(shape, dtype)
        self.fortran_order = fortran_order and len(shape) > 1
        self._extent = Extent(file, offset, self.info.shape[:: -1 if self.fortran_order else 1], dtype)
        self._attrs = attrs

    def announce(self, box: Box) -> Finish:
        if not self.fortran_order:
            return self._extent.announce(box)
        finish = self._extent.announce(box[::-1])
        return lambda out: finish(out.T)

    def gather(self, starts: Array, length: int) -> Array | None:
        if self.fortran_order or not 0 < length * self._extent.strides[0] <= _GATHER_BYTES:
            return None
        return self._extent.gather(starts, length).astype(self.info.dtype, copy=False)

    def attrs(self) -> dict[str, Any]:
        return self._attrs()
