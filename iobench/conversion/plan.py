"""From a survey to stored arrays and a list of disjoint, repeatable tasks. Nothing here writes."""

import functools
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from iobench.conversion.casting import with_cast
from iobench.conversion.chunking import assumed_read, choose_chunks, grow
from iobench.conversion.naming import PortableNames
from iobench.conversion.settings import Settings
from iobench.core.crops import Crop
from iobench.core.errors import Error, UsageError
from iobench.core.grid import tiles
from iobench.core.items import Array, Box, Info, Shape, box_shape, whole
from iobench.formats.base import Container, open_in
from iobench.formats.scaled import in_effect
from iobench.formats.scaling import scaling_in
from iobench.formats.writing import ArrayPlan, ContainerTarget, Groups, Target, folders_above
from iobench.reading.source import Source
from iobench.sources.conventions import case_fields
from iobench.sources.ids import file_stem
from iobench.sources.keys import Strings
from iobench.sources.manifest import BACKGROUND, DIMENSIONS, GROUP, OWN_ARRAY, PICTURE, SCALING, SIDECAR
from iobench.survey.headers import plain_attrs
from iobench.survey.summary import Survey

_SMALL_ITEM_BYTES = 4 * 2**20
_BLOCK_BYTES_RANGE = (16 * 2**20, 256 * 2**20)
_TASKS_WANTED = 8
_MOST_BLOCKS, _LARGEST_BLOCK_BYTES = 500, 4 * 2**30
# zarr-python reloads a shard's whole index for every read.
_CHUNKS_PER_SHARD = 8192
_TASK_BYTES, _TASK_ARRAYS = 16 * 2**20, 128
_RUN_ELEMENTS = 1024
_NAME_BYTES = 255
# Names that zarr, HDF5 or the manifest use themselves, or that a file system may refuse.
_UNSAFE_NAME = re.compile(
    rf"^{GROUP}(/|$)|(^|/)(__(?!xarray_)|zarr\.json(/|$))|[\ud800-\udfff]|[^/]{{200}}", re.I
)


@dataclass(frozen=True)
class Block:
    """A part of a stored array that is written as a unit, with the items that lie in it."""

    array_number: int
    array: ArrayPlan
    box: Box
    items: Array
    starts: Array | None
    """Where each item starts in a pack; `None` for an item that is its own array."""

    @property
    def size_bytes(self) -> int:
        return math.prod(box_shape(self.box)) * self.array.dtype.itemsize


class Plan:
    def __init__(
        self, survey: Survey, settings: Settings, destination: str, full_bytes: int | None = None
    ) -> None:
        source, target = survey.arrays, settings.target
        self.source_keys = Strings.of(map(source.catalog.keys.at, survey.positions.tolist()))
        stored_dtypes = survey.facts["dtype"]
        self.survey = survey = with_cast(survey, settings.changes.cast, self.source_keys)
        self._check_cast(stored_dtypes)
        self.settings, self.by_rows = settings, survey.source.options.rows
        self.codec = settings.codec or "none"
        self.full_bytes = full_bytes
        """The size of the dataset that this is a sample of, which decides the blocks."""
        is_file = destination.lower().endswith(target.suffix)
        if is_file and not target.is_container and source.count > 1:
            raise Error(f"{destination}: {source.count:,} items need a folder, not one {target.suffix} file")
        origin = source.catalog.origin(0)
        self._mirrors = target.holds_datasets and bool(origin.name) and origin.path == source.path
        self.is_dataset = self._mirrors and self.has_attribute(DIMENSIONS)
        """Whether the result is for xarray too: a group, with an array for each variable."""
        is_lone = source.count == 1 and not self.is_dataset
        self.is_bare = is_lone and not target.is_single_file and (target.is_container or is_file)
        """Whether the result is one array, with nothing around it."""
        self.keeps_files = not target.is_container and not self.is_bare and _holds_cases(source)
        """Whether a trainer expects a file for each item."""
        self.sizes_bytes = survey.sizes_bytes()
        self.total_bytes = int(self.sizes_bytes.sum())
        self._check_items()
        is_packed = self._choose_packed()
        self._own = np.flatnonzero(~is_packed)
        codes = np.unique(survey.facts["dtype"][is_packed])
        self._packs = [np.flatnonzero(is_packed & (survey.facts["dtype"] == code)) for code in codes]
        self.array_numbers = np.empty(len(survey), np.int32)
        self.array_numbers[self._own] = np.arange(len(self._own)) + len(self._packs)
        self.starts = np.full(len(survey), OWN_ARRAY, np.int64)
        self._elements = survey.elements()
        for number, items in enumerate(self._packs):
            self.array_numbers[items] = number
            self.starts[items] = np.cumsum(self._elements[items]) - self._elements[items]
        self.is_packed = bool(self._packs)
        self.renames = not target.is_container and not self.is_packed
        # xarray and nnU-Net find arrays by name, so theirs stay as they are where the system allows that.
        is_found_by_name = (self.is_dataset or self.keeps_files) and sys.platform == "linux"
        self._names = None if target.is_single_file or is_found_by_name else PortableNames([SIDECAR])
        self.has_other_names = False
        """Whether any array's name had to be changed for a file system's sake."""
        self.array_names = self._name_arrays()

    def has_attribute(self, name: str) -> bool:
        return f'"{name}": '.encode() in self.survey.attrs.blob

    @functools.cached_property
    def groups(self) -> Groups:
        """The attributes of the source's groups, if it is one container and they are worth keeping."""
        if not self._mirrors or self.is_bare:
            return {}
        source = self.survey.arrays
        container = open_in(source.catalog.origin(0).format, source.fs, source.path)
        assert isinstance(container, Container)
        arrays, groups = set(self.array_names), {}
        for name in ("", *container.listing().groups):
            stored = self._names.of(name) if self._names else name
            is_usable = not _UNSAFE_NAME.search(stored) and arrays.isdisjoint(
                [stored, *folders_above(stored)]
            )
            if not name or (is_usable and file_stem(name) == name):
                attrs = plain_attrs(container.group_attrs(name), self.survey.lost_metadata)
                groups[stored] = {key: value for key, value in attrs.items() if name or key != GROUP}
        return groups if self.is_dataset or any(groups.values()) else {}

    def _check_cast(self, stored_dtypes: Array) -> None:
        """A rounded fill value would no longer be known as one, and a scale would magnify the rounding."""
        for item in np.flatnonzero(stored_dtypes != self.survey.facts["dtype"]).tolist():
            attrs = json.loads(self.survey.attrs.at(item) or "{}")
            if in_effect(attrs.get(SCALING) or scaling_in(attrs)):
                raise Error(
                    f"{self.source_keys[item]}: has a scale or a fill value, so its stored values cannot be "
                    "cast; add --unpack to cast those that they stand for"
                )

    def _check_items(self) -> None:
        survey, source = self.survey, self.survey.arrays
        crop, changes = self.settings.crop, self.settings.changes
        if (changes.sample_rate or changes.mono) and not survey.facts["sample_rate"].any():
            raise Error(f"{source.path}: holds no audio to resample or mix down")
        # Items that agree in all of these pass or fail together, so one of each kind is checked.
        kinds = np.column_stack(
            (
                survey.facts["ndim"],
                survey.facts["sample_rate"],
                survey.facts["pcm_bits"],
                survey.shapes.min(axis=1) > 0,
                np.where(survey.facts["sample_rate"] > 0, survey.shapes[:, 0], 0),  # audio channels
                np.unique(survey.facts["dtype"], return_inverse=True)[1],
            )
        )
        examples = sorted(np.unique(kinds, axis=0, return_index=True)[1].tolist())
        for item in examples:
            rate, bits = survey.facts[["sample_rate", "pcm_bits"]][item].tolist()
            if reason := self.settings.target.refusal(survey.shape(item), survey.dtype(item), rate, bits):
                raise Error(f"{self.source_keys[item]}: {reason}")
        key = self.source_keys[examples[0]]
        if not any(_fits(crop, survey.item_info(item)) for item in examples):
            crop.lengths_in(survey.item_info(examples[0]), key)  # raises with the cause
        for name, sides in (("chunks", self.settings.chunks), ("shards", self.settings.shards)):
            if sides and not any(_fits(sides, survey.info(item)) for item in examples):
                raise Error(f"{key}: the {name} {sides} do not suit its shape {survey.shape(examples[0])}")

    def _choose_packed(self) -> Array:
        settings, facts = self.settings, self.survey.facts
        is_audio = facts["sample_rate"] > 0
        is_small = is_audio | (self.sizes_bytes <= _SMALL_ITEM_BYTES)
        packs_from = settings.target.packs_from
        if self.is_bare or packs_from is None or settings.pack is False:
            return np.zeros(len(facts), bool)
        if settings.pack:
            return is_small
        has_own_grid = (
            self.by_rows
            or self.keeps_files
            or self.is_dataset
            or (settings.chunks and len(settings.chunks.lengths) > 1)
        )
        if is_small.sum() >= packs_from and not has_own_grid:
            return is_small
        return is_audio & settings.target.is_container

    def _name_arrays(self) -> Strings:
        target = self.settings.target
        if self.is_bare:
            return Strings.of([""])
        suffix = "" if target.is_container else target.suffix
        packs = [f"pack-{self.survey.dtype(items[0]).name}" for items in self._packs]
        stems = [file_stem(self.source_keys.at(item)) for item in self._own.tolist()]
        clash = _first_clash([*packs, *stems], suffix)
        if self._names and not clash:
            portable = [self._names.of(stem, suffix).removesuffix(suffix) for stem in (*packs, *stems)]
            self.has_other_names, stems = portable[len(packs) :] != stems, portable[len(packs) :]
        if target.is_container and (clash or any(map(_UNSAFE_NAME.search, stems))):
            stems = [f"item-{item}" for item in self._own.tolist()]
        elif clash:
            first, second = (self.source_keys[int(self._own[max(0, place - len(packs))])] for place in clash)
            how = "from the list" if first == second else "with --pattern"
            raise Error(
                f"{first} and {second} would both be written to {[*packs, *stems][clash[0]]}{suffix}; "
                f"leave one out {how}, or convert to zarr or hdf5"
            )
        for item, stem in zip(self._own.tolist(), stems):
            if len(os.fsencode(stem.rpartition("/")[2] + suffix)) > _NAME_BYTES:
                raise Error(
                    f"{self.source_keys[item]}: its name is too long for a {suffix} file; "
                    "shorten it, or convert to zarr or hdf5"
                )
        return Strings.of(name + suffix for name in (*packs, *stems))

    @functools.cached_property
    def _pack_reads(self) -> list[int]:
        """The number of elements in a typical read from each pack."""
        reads = []
        for items in self._packs:
            spans = []
            for item in items[:: max(1, len(items) // 100)].tolist():
                info = self.survey.info(item)
                read = (
                    self.settings.crop.shape_in(info, "") if _fits(self.settings.crop, info) else info.shape
                )
                spans.append(
                    info.shape[0] * read[1] if info.sample_rate else math.prod(read[:1] + info.shape[1:])
                )
            reads.append(max(1, int(np.median(spans))))
        return reads

    def array(self, number: int) -> ArrayPlan:
        survey, name = self.survey, self.array_names.at(number)
        if number < len(self._packs):
            items = self._packs[number]
            info = survey.info(items[0])._replace(shape=(int(self._elements[items].sum()),))
            return ArrayPlan(
                name, info.shape, info.dtype, *self._grid(info, (self._pack_reads[number],)), self.codec
            )
        item = int(self._own[number - len(self._packs)])
        info, read_info, crop = survey.info(item), survey.item_info(item), self.settings.crop
        if crop != Crop() and _fits(crop, read_info):
            read = crop.shape_in(read_info, "")
        else:
            read = read_info.shape if self.by_rows else assumed_read(info.shape)
        grid = self._grid(info, (1, *read) if self.by_rows else read, bool(survey.facts["fortran"][item]))
        rate, bits = survey.facts[["sample_rate", "pcm_bits"]][item].tolist()
        attrs = json.loads(survey.attrs.at(item) or "{}")
        attrs.pop(PICTURE, None)
        names, background = attrs.pop(DIMENSIONS, None), attrs.pop(BACKGROUND, None)
        dimensions = None
        if names:
            dimensions = tuple(names)
        elif self.is_dataset and not info.shape:  # a scalar variable
            dimensions = ()
        missing = scaling_in(attrs.get(SCALING) or attrs).get("_FillValue")
        if dimensions is not None and self.settings.target.holds_datasets:
            attrs.pop(SCALING, None)
        return ArrayPlan(
            name,
            info.shape,
            info.dtype,
            *grid,
            self.codec,
            rate,
            bits,
            attrs,
            dimensions,
            background,
            missing,
        )

    def _grid(self, info: Info, read: Shape, fortran: bool = False) -> tuple[Shape, Shape, Shape]:
        """Return the chunks, the slab and the block."""
        settings, target = self.settings, self.settings.target
        shape, width = tuple(max(1, size) for size in info.shape), info.dtype.itemsize
        if settings.chunks and _fits(settings.chunks, info):
            chunks = tuple(map(min, _given_sides(settings.chunks, info), shape))
        elif target.is_chunked:
            chunks = choose_chunks(shape, width, read, target.chunk_overhead_bytes)
        elif target.is_audio:
            chunks = (shape[0], 1)
        else:  # the format has no chunks, so these are just the smallest contiguous write
            chunks = (*(1 for _ in shape[1:]), *(min(size, _RUN_ELEMENTS) for size in shape[-1:]))
        # Follow a Fortran source's order, unless chunks are whole rows, which are written front to back.
        fortran = fortran and chunks[1:] != shape[1:]
        if settings.shards and _fits(settings.shards, info):
            block = _given_sides(settings.shards, info)
            block = tuple(
                -(-min(side, size) // chunk) * chunk for side, size, chunk in zip(block, shape, chunks)
            )
            if settings.chunks and any(
                s % c for s, c, n in zip(_given_sides(settings.shards, info), chunks, shape) if s < n
            ):
                raise UsageError(f"the shards {settings.shards} are not a multiple of the chunks {chunks}")
        elif _can_split_arrays(target):
            block_bytes = self._block_bytes(math.prod(chunks) * width if target.is_chunked else None)
            block = grow(chunks, shape, width, block_bytes, first_axes_first=fortran)
        else:
            block = shape
        return chunks, grow(chunks, block, width, target.slab_bytes, first_axes_first=fortran), block

    def _block_bytes(self, chunk_bytes: int | None) -> int:
        full_bytes = self.full_bytes or self.total_bytes
        least, most = _BLOCK_BYTES_RANGE
        wanted = (
            most if len(self._own) >= _TASKS_WANTED else min(max(full_bytes // _TASKS_WANTED, least), most)
        )
        if chunk_bytes:
            wanted = min(wanted, _CHUNKS_PER_SHARD * chunk_bytes)
        return max(
            wanted, min(full_bytes // _MOST_BLOCKS, _LARGEST_BLOCK_BYTES, 2**20 * (chunk_bytes or 1024))
        )

    def arrays(self) -> Iterator[ArrayPlan]:
        return map(self.array, range(len(self.array_names)))

    def tasks(self) -> Iterator[list[Block]]:
        for number, items in enumerate(self._packs):
            array, starts = self.array(number), self.starts[items]
            ends = starts + self._elements[items]
            for box in self._blocks(array):
                inside = slice(ends.searchsorted(box[0].start, "right"), starts.searchsorted(box[0].stop))
                yield [Block(number, array, box, items[inside], starts[inside])]
        task: list[Block] = []
        task_bytes = 0
        for number, item in enumerate(self._own.tolist(), len(self._packs)):
            array = self.array(number)
            boxes = self._blocks(array)
            for box in boxes:
                task.append(Block(number, array, box, np.array([item]), None))
                task_bytes += task[-1].size_bytes
                # An item that cannot seek is decoded once, by one task.
                may_end = box is boxes[-1] or self.survey.facts["seekable"][item]
                if may_end and (task_bytes >= _TASK_BYTES or len(task) >= _TASK_ARRAYS):
                    yield task
                    task, task_bytes = [], 0
        if task:
            yield task

    def _blocks(self, array: ArrayPlan) -> list[Box]:
        boxes = list(tiles(whole(array.shape), array.block))
        return boxes if boxes or self.settings.target.is_container else [whole(array.shape)]  # an empty file

    def file_count(self) -> int:
        """Count the result's files, apart from its index and its root."""
        if isinstance(target := self.settings.target, ContainerTarget):
            return target.file_count(self.arrays(), self.groups)
        return len(self.array_names)

    def describe(self) -> str:
        """Summarise the layout of the array that holds the largest item."""
        target = self.settings.target
        array = self.array(int(self.array_numbers[self.sizes_bytes.argmax()]))
        parts = [target.name]
        if self.is_packed:
            parts.append("packed")
        if target.is_chunked:
            parts.append(f"chunks {'x'.join(map(str, array.chunks)) or 1}")
            parts.append("uncompressed" if self.codec == "none" else self.codec)
        return ", ".join(parts)


def _holds_cases(source: Source) -> bool:
    try:
        return case_fields(source.catalog.keys, source.path) is not None
    except Error:
        return True


def _fits(crop: Crop, info: Info) -> bool:
    return len(crop.lengths) <= len(info.shape) and (crop.seconds is None or info.sample_rate is not None)


def _given_sides(sides: Crop, info: Info) -> Shape:
    """Sizes that the user gave apply to the last axes; any axes before them get 1."""
    given = len(sides.lengths) or (1 if sides.seconds else len(info.shape))
    lengths = sides.lengths_in(info, "")
    return tuple(
        1 if axis < len(lengths) - given else length or max(1, size)
        for axis, (length, size) in enumerate(zip(lengths, info.shape))
    )


def _first_clash(stems: Sequence[str], suffix: str) -> tuple[int, int] | None:
    """Find two names that are the same, or of which one is the other's folder."""
    places: dict[str, int] = {}
    for place, stem in enumerate(stems):
        if (earlier := places.setdefault(stem + suffix, place)) != place:
            return earlier, place
    for place, stem in enumerate(stems):
        for folder in folders_above(stem):
            if folder in places:
                return places[folder], place
    return None


def _can_split_arrays(target: Target) -> bool:
    """Whether several tasks can write one array. A file that a library encodes has one writer."""
    return target.is_container or not (target.is_chunked or target.is_audio)
