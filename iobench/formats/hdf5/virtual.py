"""Virtual datasets, put together here: HDF5 gives the fill value for any source that it fails to open."""

import bisect
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from iobench.core.items import Array, Box, DType, Shape, array_info, box_shape
from iobench.formats.base import StoredArray
from iobench.formats.hdf5.links import VIRTUAL_PREFIX, locate
from iobench.storage.base import Blob

Axes = list[Any]
"""A selection, as the rising indices along each axis: a `range`, or an array where they are uneven."""

_UNLIMITED = 2**64 - 1
_MAX_UNEVEN_INDICES = 2**22
_MAX_NUMBERED_SOURCES = 2**20
_SPARSE_READ_BYTES = 2**24
_LOOKED_PAST_END = 32


class Part(NamedTuple):
    """The elements of `space` in a source go to `targets`, both in C order."""

    file: str
    name: str
    space: Any
    targets: Axes
    growing_axis: int | None = None
    followers: tuple[tuple[str, str], ...] = ()
    """For the numbered source past the dataset's end: its file and name, and those of the next few."""


def _indices(start: int, stride: int, count: int, block: int, size: int) -> Any:
    if count == _UNLIMITED:
        indices = _indices(start, stride, max(0, -((start - size) // stride)), block, size)
        return indices[: bisect.bisect_left(indices, size)]
    if count == 1 or stride == block:
        return range(start, size if block == _UNLIMITED else start + count * block)
    if block == 1:
        return range(start, start + count * stride, stride)
    if count * block > _MAX_UNEVEN_INDICES:
        raise ValueError("is a virtual dataset that maps too many separate blocks; copy it with h5py")
    return np.add.outer(start + stride * np.arange(count), np.arange(block)).ravel()


def _selected(space: Any, shape: Shape) -> tuple[Axes, int | None]:
    """Return a selection in an array of this shape, and the axis along which it has no end."""
    import h5py

    kind = space.get_select_type()
    if kind != h5py.h5s.SEL_HYPERSLABS:
        return [range(size if kind == h5py.h5s.SEL_ALL else 0) for size in shape], None
    if space.is_regular_hyperslab():
        slabs = list(zip(*space.get_regular_hyperslab(), shape, strict=True))
        growing = next((axis for axis, slab in enumerate(slabs) if _UNLIMITED in slab), None)
        return [_indices(*slab) for slab in slabs], growing
    axes = []
    for spans in space.get_select_hyper_blocklist().T.tolist():
        runs = [range(low, high + 1) for low, high in set(zip(*spans))]
        if len(runs) > 1 and sum(map(len, runs)) > _MAX_UNEVEN_INDICES:
            break
        axes.append(runs[0] if len(runs) == 1 else np.unique(np.concatenate(runs)))
    if len(axes) != len(shape) or math.prod(map(len, axes)) != space.get_select_npoints():
        raise ValueError("is a virtual dataset that maps an irregular selection; copy it with h5py")
    return axes, None


def _spelled(pattern: str, number: int) -> str:
    return "%".join(piece.replace("%b", str(number)) for piece in pattern.split("%%"))


def parts_of(settings: Any, shape: Shape) -> Iterator[Part]:
    """Numbered sources end with the first one past the dataset's end, which has no targets."""
    import h5py

    for place in range(settings.get_virtual_count()):
        names = settings.get_virtual_filename(place), settings.get_virtual_dsetname(place)
        target_space = settings.get_virtual_vspace(place)
        if target_space.get_select_type() == h5py.h5s.SEL_NONE:
            continue
        space, (targets, axis) = settings.get_virtual_srcspace(place), _selected(target_space, shape)
        if axis is None or all(_spelled(name, 0) == _spelled(name, 1) for name in names):
            yield Part(_spelled(names[0], 0), _spelled(names[1], 0), space, targets, axis)
            continue
        block = target_space.get_regular_hyperslab()[3][axis]
        if (count := -(-len(targets[axis]) // block)) > _MAX_NUMBERED_SOURCES:
            raise ValueError(f"claims {count:,} numbered sources; the limit is {_MAX_NUMBERED_SOURCES:,}")
        for number in range(count + 1):
            own = [
                *targets[:axis],
                targets[axis][number * block : (number + 1) * block],
                *targets[axis + 1 :],
            ]
            numbers = range(count, count + _LOOKED_PAST_END) if number == count else ()
            followers = tuple((_spelled(names[0], later), _spelled(names[1], later)) for later in numbers)
            yield Part(_spelled(names[0], number), _spelled(names[1], number), space, own, None, followers)


def source_path(part: Part, parent: Blob) -> str:
    return parent.path if part.file == "." else locate(part.file, parent, VIRTUAL_PREFIX)


def _index(axes: Axes, box: Box) -> tuple[Any, ...]:
    """Index a selection in an array that holds only `box`."""
    if all(type(axis) is range for axis in axes):
        return tuple([slice(a[0] - b.start, a[-1] + 1 - b.start, a.step) for a, b in zip(axes, box)])
    return np.ix_(*[np.asarray(a) - b.start for a, b in zip(axes, box)])


def _take(source: StoredArray, axes: Axes) -> Array:
    box = tuple([slice(int(axis[0]), int(axis[-1]) + 1) for axis in axes])
    shape, dtype = box_shape(box), source.info.dtype
    gaps = [size - len(axis) for size, axis in zip(shape, axes)]
    if any(gaps) and math.prod(shape) * dtype.itemsize > _SPARSE_READ_BYTES:
        at = next(place for place, gap in enumerate(gaps) if gap)
        halves = axes[at][: len(axes[at]) // 2], axes[at][len(axes[at]) // 2 :]
        return np.concatenate([_take(source, [*axes[:at], half, *axes[at + 1 :]]) for half in halves], at)
    source.read(box, block := np.empty(shape, dtype))
    return block[_index(axes, box)] if any(gaps) else block


def _take_mapped(source: StoredArray, sources: Axes, targets: Axes, wanted: list[slice]) -> Array:
    """Return the values for some of the targets, given as positions in each of their axes."""
    long_sources = [place for place, axis in enumerate(sources) if len(axis) > 1]
    long_targets = [place for place, axis in enumerate(targets) if len(axis) > 1]
    axes = list(sources)
    if [len(sources[place]) for place in long_sources] == [len(targets[place]) for place in long_targets]:
        for place, target in zip(long_sources, long_targets):
            axes[place] = axes[place][wanted[target]]
        return _take(source, axes).reshape(box_shape(tuple(wanted)))
    # The source is reshaped, so whole steps of the outermost axes are read.
    outer, target = long_sources[0], long_targets[0]
    inner_shape = [len(axis) for axis in targets[target + 1 :]]
    step = math.prod(map(len, sources[outer + 1 :]))
    start, stop = (end * math.prod(inner_shape) for end in (wanted[target].start, wanted[target].stop))
    axes[outer] = axes[outer][start // step : -(-stop // step)]
    values = _take(source, axes).ravel()[start % step :][: stop - start].reshape(-1, *inner_shape)
    return values[(slice(None), *wanted[target + 1 :])].reshape(box_shape(tuple(wanted)))


def _cast(values: Array, dtype: DType) -> Array:
    """HDF5 clips what does not fit an integer type, where numpy would wrap it."""
    if values.dtype == dtype or dtype.kind not in "iu":
        return values
    import h5py

    buffer = np.empty(values.size * max(values.itemsize, dtype.itemsize), np.uint8)
    buffer[: values.nbytes] = values.ravel().view(np.uint8)
    h5py.h5t.convert(h5py.h5t.py_create(values.dtype), h5py.h5t.py_create(dtype), values.size, buffer)
    return np.ndarray(values.shape, dtype, buffer)


class _SourceError(Exception):
    """Names the innermost source that failed. Its cause decides what kind of error it is."""


def _naming(part: Part, action: Callable[..., Any], *arguments: Any) -> None:
    try:
        action(*arguments)
    except _SourceError:
        raise
    except Exception as error:
        reason = f"cannot be read: {error}"
        if isinstance(error, FileNotFoundError | RecursionError):
            reason = "is missing" if isinstance(error, OSError) else "leads back to itself"
        raise _SourceError(f"is a virtual dataset whose source {part.file} ({part.name}) {reason}") from error


class VirtualArray(StoredArray):
    def __init__(
        self,
        dataset: Any,
        dtype: DType,
        blob: Blob,
        open_source: Callable[[Blob, str], StoredArray],
        attrs: Callable[[], dict[str, Any]],
    ) -> None:
        if dataset.dtype.kind == "V":
            raise ValueError("is a virtual dataset of arrays or records; copy it with h5py")
        self.info = array_info(dataset.shape, dtype)
        self._blob, self._open_source, self._attrs = blob, open_source, attrs
        self._fill_value = dataset.fillvalue
        self._sources: dict[tuple[str, str], StoredArray] = {}
        self._mapped: dict[int, tuple[StoredArray, Axes, Axes]] = {}
        parts = list(parts_of(dataset.id.get_create_plist(), dataset.shape))
        for part in parts:
            for file, name in part.followers:
                follower = part._replace(file=file, name=name)
                _naming(follower, self._refuse_if_there, follower, part)
            if part.growing_axis is not None:  # the dataset's shape depends on this source
                _naming(part, self._map, part)
        self._parts = [part for part in parts if all(map(len, part.targets))]
        ends = [[(axis[0], axis[-1]) for axis in part.targets] for part in self._parts]
        self._ends = np.array(ends, np.int64).reshape(len(ends), len(dataset.shape), 2).T.copy()

    def _refuse_if_there(self, follower: Part, first: Part) -> None:
        """HDF5 ends a dataset before the first numbered source that it cannot open."""
        with contextlib.suppress(FileNotFoundError):
            self._open_source(self._blob.fs.open(source_path(follower, self._blob)), follower.name)
            raise ValueError(f"it comes after {first.file} ({first.name}), which is missing")

    def _map(self, part: Part) -> tuple[StoredArray, Axes, Axes]:
        key = part.file, part.name
        if key not in self._sources:
            blob = self._blob.fs.open(source_path(part, self._blob))
            self._sources[key] = self._open_source(blob, part.name)
        source, targets = self._sources[key], list(part.targets)
        shape = source.info.shape
        sources, growing_axis = _selected(part.space, shape)
        if growing_axis is not None and part.growing_axis is not None:  # the rest is not written yet
            targets[part.growing_axis] = targets[part.growing_axis][: len(sources[growing_axis])]
        is_inside = all(not len(axis) or axis[-1] < size for axis, size in zip(sources, shape))
        if not is_inside or math.prod(map(len, sources)) != math.prod(map(len, targets)):
            raise ValueError(f"its shape {shape} is not the one that was mapped")
        return source, sources, targets

    def _read_part(self, number: int, box: Box, out: Array) -> None:
        if number not in self._mapped:
            self._mapped[number] = self._map(self._parts[number])
        source, sources, targets = self._mapped[number]
        if wanted := _positions(targets, box):
            values = _cast(_take_mapped(source, sources, targets, wanted), out.dtype)
            out[_index([axis[cut] for axis, cut in zip(targets, wanted)], box)] = values
        elif not box:
            out[...] = _cast(_take(source, sources), out.dtype).reshape(())

    def read(self, box: Box, out: Array) -> None:
        self._blob.check()
        out[...] = self._fill_value
        overlaps = np.ones(len(self._parts), bool)
        for firsts, lasts, axis, size in zip(*self._ends, box, self.info.shape):
            if axis.stop - axis.start < size:
                overlaps &= (firsts < axis.stop) & (lasts >= axis.start)
        for number in overlaps.nonzero()[0].tolist():
            part = self._parts[number]
            if number in self._mapped or not box or _positions(part.targets, box):
                _naming(part, self._read_part, number, box, out)

    def attrs(self) -> dict[str, Any]:
        return self._attrs()


def _positions(axes: Sequence[Any], box: Box) -> list[slice]:
    """Return which of each axis's indices lie in a box, or nothing if the two do not meet."""
    cuts = [slice(bisect.bisect_left(a, b.start), bisect.bisect_left(a, b.stop)) for a, b in zip(axes, box)]
    return cuts if all(cut.start < cut.stop for cut in cuts) else []
