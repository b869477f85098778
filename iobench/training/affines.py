"""Whether a sample's fields, such as an image and its mask, lie on one grid in space."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from iobench.core.errors import warn
from iobench.core.items import Array
from iobench.formats.base import StoredArray
from iobench.training.fields import SampleTable

# NIfTI stores float32, and tools round differently.
_SLACK_VOXELS, _SLACK_RATIO = 1e-3, 1e-5


class AffineCheck:
    """Looks at each sample once, and warns of the first whose fields disagree."""

    def __init__(self, table: SampleTable) -> None:
        self._table = table
        self._names = list(table.sources)
        self._seen: set[int] = set()

    def look(self, rows: Sequence[int], arrays: Mapping[str, Sequence[StoredArray]]) -> None:
        for number, row in enumerate(rows):
            if len(self._names) < 2:
                return
            if row in self._seen:
                continue
            found = {name: self._affine(name, row, arrays[name][number]) for name in self._names}
            affines = {name: affine for name, affine in found.items() if affine is not None}
            if not self._seen:  # a field whose first item has none is spared further look-ups
                self._names = list(affines)
            self._compare(row, affines)
            self._seen.add(row)

    def _affine(self, name: str, row: int, array: StoredArray) -> Array | None:
        with suppress(Exception):  # odd attributes say nothing against the values
            found = array.attrs().get("affine")
            if found is None:  # a converted result keeps it in its index
                found = self._table.sources[name].catalog.attrs(*self._table.items(name, [row]))["affine"]
            if np.shape(found) == (4, 4):
                return np.asarray(found, float)
        return None

    def _compare(self, row: int, affines: dict[str, Array]) -> None:
        names = list(affines)
        for name in names[1:]:
            first = affines[names[0]]
            slack = _SLACK_VOXELS * np.nan_to_num(np.abs(first[:3, :3])).max()
            if not np.allclose(affines[name], first, rtol=_SLACK_RATIO, atol=slack, equal_nan=True):
                where = self._table.sources[name].catalog.where(*self._table.items(name, [row]))
                warn(
                    f"{where}: its affine differs from that of the field {names[0]!r}, so equal indices are "
                    "different places; iobench pairs voxels as stored, so reorient or resample one of them "
                    "(further samples are not checked)"
                )
                self._names = []
                return
