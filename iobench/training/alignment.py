"""Equal indices in a sample's fields have to mean the same place. Each sample is looked at as it is read."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from iobench.core.errors import DamagedError, Error
from iobench.core.items import Array, Box, Shape
from iobench.core.resizing import is_same_aspect
from iobench.formats.base import IMAGES, HeaderFormat, StoredArray
from iobench.formats.views import SegmentView, Stored, View, layers
from iobench.reading.source import Source
from iobench.sources.catalog import Catalog, RowCatalog
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.segments import SLACK_S
from iobench.training.fields import SampleTable
from iobench.training.pairing import is_one_list

_SLACK_VOXELS = 0.25
"""NIfTI stores float32 and tools round differently, but the nearest voxel has to stay the same."""
_APART = "if they are not meant to overlap, give each a Dataset and join those with torch's StackDataset"
_EXIF_FLIPS = {2: (-1,), 3: (-2, -1), 4: (-2,), 5: (), 6: (-1,), 7: (-2, -1), 8: (-2,)}
"""The axes that each orientation reverses. From 5 on, rows and columns are swapped first."""


class _Turned(View):
    """The base with its axes in another order, and then some of them reversed."""

    def __init__(self, base: StoredArray, axes: Sequence[int], flipped: Sequence[int]) -> None:
        super().__init__(base, base.info._replace(shape=tuple(base.info.shape[axis] for axis in axes)))
        self._axes, self._flipped = tuple(axes), tuple(axis % len(axes) for axis in flipped)

    def base_box(self, box: Box) -> Box:
        parts = [
            slice(size - part.stop, size - part.start) if axis in self._flipped else part
            for axis, (part, size) in enumerate(zip(box, self.info.shape))
        ]
        return tuple(parts[self._axes.index(axis)] for axis in range(len(parts)))

    def arrange(self, block: Array, box: Box) -> Array:
        return np.flip(block.transpose(self._axes), self._flipped)


class _Item(NamedTuple):
    source: Source
    position: int
    array: StoredArray

    def __str__(self) -> str:
        return self.source.catalog.where(self.position)


def _may_state_a_place(catalog: Catalog) -> bool:
    """Plain npy and audio files say nothing of where they lie."""
    if isinstance(catalog, RowCatalog):
        return _may_state_a_place(catalog.arrays)
    if not isinstance(catalog, FileCatalog) or catalog.segments is not None:
        return True
    return any(format.kind == IMAGES or not isinstance(format, HeaderFormat) for format in catalog.formats)


class Alignment:
    """Brings the fields of each sample into line, or refuses the sample."""

    def __init__(self, table: SampleTable) -> None:
        self._table = table
        catalogs = [source.catalog for source in table.sources.values()]
        self._is_needed = len(catalogs) > 1 and any(map(_may_state_a_place, catalogs))
        self._in_line = np.zeros(len(table.keys) if self._is_needed else 0, bool)
        self._has_rows = any(isinstance(catalog, RowCatalog) for catalog in catalogs)
        self._arrays_in_line: set[tuple[int, ...]] = set()
        self._timed = [
            (one, other)
            for (one, a), (other, b) in itertools.permutations(zip(table.sources, catalogs), 2)
            if a.segments is not None and a is not b and not is_one_list(a, b)
        ]

    def align(self, rows: Sequence[int], arrays: Mapping[str, list[StoredArray]]) -> None:
        """Replace each array that has to be turned by a view of it."""
        for number, row in enumerate(rows if self._is_needed else ()):
            if self._in_line[row]:
                continue
            items = {
                name: _Item(source, self._table.items(name, [row])[0], arrays[name][number])
                for name, source in self._table.sources.items()
            }
            for one, other in self._timed:
                _check_times(items[one], items[other])
            # The many small rows of one array share its attributes.
            wholes = tuple(map(_whole_array, items.values())) if self._has_rows else ()
            turned = {} if wholes in self._arrays_in_line else _by_affine(items) or _by_orientation(items)
            for name, view in turned.items():
                arrays[name][number] = view
            self._in_line[row] = not turned
            if self._has_rows and not turned:
                self._arrays_in_line.add(wholes)


def _whole_array(item: _Item) -> int:
    catalog = item.source.catalog
    return catalog.locate(item.position)[0] if isinstance(catalog, RowCatalog) else item.position


def _affine(item: _Item) -> Array | None:
    source, position = item.source, item.position
    if any(isinstance(layer, Stored) for layer in layers(item.array)):  # a conversion's index has it
        catalog = source.catalog.arrays if isinstance(source.catalog, RowCatalog) else source.catalog
        found = catalog.attrs(_whole_array(item)).get("affine")
    else:
        found = None
        with suppress(DamagedError):  # odd attributes say nothing against the values
            try:
                found = item.array.attrs().get("affine")
            except Exception as error:
                raise source.failure(position, error) from error
    with suppress(TypeError, ValueError):
        affine = np.asarray(found, float)
        if affine.shape == (4, 4) and np.isfinite(affine).all() and np.linalg.det(affine):
            return affine
    return None


def _by_affine(items: dict[str, _Item]) -> dict[str, StoredArray]:
    """Return views of the volumes that lie on the first one's grid only once their axes are turned."""
    *others, last = items
    affines = {name: affine for name in others if (affine := _affine(items[name])) is not None}
    if not affines:
        return {}
    if (affine := _affine(items[last])) is not None:
        affines[last] = affine
    first, *names = affines
    views = {name: _on_grid(items[name], affines[name], items[first], affines[first]) for name in names}
    return {name: view for name, view in views.items() if view is not items[name].array}


def _volume_shape(item: _Item) -> Array:
    return np.array((*item.array.info.shape, 1, 1, 1)[:3])


def _on_grid(item: _Item, affine: Array, first: _Item, grid: Array) -> StoredArray:
    if np.array_equal(affine, grid):
        return item.array
    to_grid = np.linalg.inv(grid) @ affine
    axes = np.abs(to_grid[:3, :3]).argmax(axis=1)
    is_flipped = to_grid[range(3), axes] < 0
    sizes, grid_sizes = _volume_shape(item)[axes], _volume_shape(first)
    corners = np.array(list(itertools.product(*((0, size - 1) for size in sizes))))
    stored = np.zeros_like(corners)
    stored[:, axes] = np.where(is_flipped, sizes - 1 - corners, corners)
    places = stored @ to_grid[:3, :3].T + to_grid[:3, 3]
    # The same volume at another resolution overlaps too. Tools differ by half a voxel in where they put it.
    scales = grid_sizes / sizes
    slack = np.where(scales == 1, 0, np.fmax(scales, 1) / 2) + _SLACK_VOXELS
    is_same_grid = (np.abs(places - corners) <= _SLACK_VOXELS).all()
    overlaps = len({*axes}) == 3 and (
        is_same_grid or (np.abs(places - (corners + 0.5) * scales + 0.5) <= slack).all()
    )
    if overlaps and axes.tolist() == [0, 1, 2] and not is_flipped.any():
        return item.array
    count = len(item.array.info.shape)
    if overlaps and count >= 3 and not item.source.options.rows:
        return _Turned(item.array, [*axes.tolist(), *range(3, count)], np.flatnonzero(is_flipped).tolist())
    raise Error(
        f"{item}: by its affine it lies on another grid than its partner {first}; resample one onto the "
        f"other (nibabel.processing.resample_from_to), or mend an affine that is wrong; {_APART}"
    )


def _orientation(item: _Item) -> int:
    return max(layer.picture.orientation for layer in layers(item.array))


def _is_alike(sides: Shape, other: Shape) -> bool:
    return len(sides) == 2 and min(sides) > 4 and is_same_aspect(sides, other)


def _by_orientation(items: dict[str, _Item]) -> dict[str, StoredArray]:
    """A photo is turned upright. A mask that states no orientation may have been drawn on it either way."""
    orientations = {name: _orientation(item) for name, item in items.items()}
    views: dict[str, StoredArray] = {}
    for photo, mask in itertools.permutations(items, 2):
        orientation, array = orientations[photo], items[mask].array
        if orientation < 2 or orientations[mask] or array.info.sample_rate:
            continue
        upright, shape = items[photo].array.info.shape[-2:], array.info.shape
        stored = upright[::-1] if orientation >= 5 else upright
        if shape[-2:] == upright != stored:
            continue
        if shape[-2:] == stored != upright:
            *leading, rows, columns = range(len(shape))
            views[mask] = _Turned(array, [*leading, columns, rows], _EXIF_FLIPS[orientation])
        elif shape[-2:] == stored or _is_alike(shape[-2:], stored) or _is_alike(shape[:2], stored):
            raise Error(
                f"{items[photo]}: is turned upright by its EXIF orientation {orientation}, and its partner "
                f"{items[mask]} does not say whether it is upright; save the partner with the "
                f"orientation 1 if it is and {orientation} if not, or save the picture without one"
            )
    return views


def _is_segment(item: _Item) -> bool | None:
    """Whether an item lacks a part of its file's time. Of a converted one that may not be known."""
    source, catalog = item.source, item.source.catalog
    assert catalog.segments is not None
    start, limit = catalog.segments[item.position, :2]
    if start > 0 or not limit > 0:
        return bool(start > 0)
    if not isinstance(catalog, FileCatalog):
        return None if start == 0 else False
    array = catalog.open(item.position) if source.sample_rate or source.mono else item.array
    frames = [layer.base.info.shape[1] for layer in layers(array) if isinstance(layer, SegmentView)]
    return bool(frames and max(frames) - array.info.shape[1] > SLACK_S * (array.info.sample_rate or 0))


def _check_times(item: _Item, partner: _Item) -> None:
    """A segment meets audio of its length, or features that were made of it and not of its whole file."""
    ours, theirs = item.array.info, partner.array.info
    if not ours.sample_rate:
        return
    if theirs.sample_rate:
        differs = abs(ours.shape[1] / ours.sample_rate - theirs.shape[1] / theirs.sample_rate) > SLACK_S
        is_wrong = differs and _is_segment(item) is not False
    else:
        a, b = item.source.catalog, partner.source.catalog
        is_named_after_it = ("id" in a.labels and "id" in b.labels) or "@" in b.keys.at(partner.position)
        is_wrong = not is_named_after_it and bool(_is_segment(item))
    if is_wrong:
        raise Error(
            f"{item}: is listed with a segment of its file, and its partner {partner} is not the same "
            "segment; give both the same times, or if they are meant to differ, name both in one list"
        )
