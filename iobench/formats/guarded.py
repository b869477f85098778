"""An array that depends on a further file: the one that links to it, or a header beside it."""

from typing import Any

from iobench.formats.base import Finish, PlannedArray, StoredArray
from iobench.items import Array, Box
from iobench.ranges.files import File

_FACTS = ("info", "chunks", "codec", "seekable", "threads_from_bytes", "fortran_order", "caveats", "packing")


class Guarded(PlannedArray):
    def __init__(self, array: StoredArray, file: File) -> None:
        self._array, self._file = array, file
        for fact in _FACTS:
            setattr(self, fact, getattr(array, fact))

    def announce(self, box: Box) -> Finish:
        self._file.check()
        return self._array.announce(box)

    def gather(self, starts: Array, length: int) -> Array | None:
        self._file.check()
        return self._array.gather(starts, length)

    def check(self) -> None:
        self._array.check()

    def attrs(self) -> dict[str, Any]:
        return self._array.attrs()
