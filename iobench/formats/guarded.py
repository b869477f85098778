"""An array that depends on a further file: the one that links to it, or a header beside it."""

from typing import Any

from iobench.core.items import Array, Box
from iobench.formats.base import PlannedArray, StoredArray
from iobench.storage.base import Blob
from iobench.storage.plans import ReadPlan

_FACTS = (
    "info",
    "chunks",
    "codec",
    "seekable",
    "threads_from_bytes",
    "fortran_order",
    "encoding",
    "dimensions",
)


class Guarded(PlannedArray):
    def __init__(self, array: StoredArray, blob: Blob) -> None:
        self._array, self._blob = array, blob
        for fact in _FACTS:
            setattr(self, fact, getattr(array, fact))

    def plan(self, box: Box) -> ReadPlan:
        self._blob.check()
        return self._array.plan(box)

    def plan_runs(self, starts: Array, length: int) -> ReadPlan | None:
        self._blob.check()
        return self._array.plan_runs(starts, length)

    def check(self) -> None:
        self._array.check()

    def attrs(self) -> dict[str, Any]:
        return self._array.attrs()
