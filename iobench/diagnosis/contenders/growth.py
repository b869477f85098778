"""The dataset at other sizes: a part of it, or real copies. Links and sparse files would share pages."""

import dataclasses
import math
import os
import shutil

import numpy as np

from iobench.core.errors import Error
from iobench.diagnosis.contenders.samples import samples_of
from iobench.reading.source import Source
from iobench.sources.catalog import CutCatalog
from iobench.storage.eviction import evict
from iobench.storage.local import LOCAL

_LEAST_SAMPLES, _SHORT_AXIS = 4, 8


def part_of(source: Source, fields: int, share: float) -> Source:
    """Return the first samples or, where there are too few to choose from, a part of each item."""
    samples = source.count // fields * share
    if share >= 1:
        return source
    if samples >= _LEAST_SAMPLES or source.options.rows:
        return source.take(np.arange(fields * max(1, round(samples))))
    infos = [array.info for array in source.describe(range(source.count))]
    axes = [next((axis for axis, size in enumerate(i.shape) if size > _SHORT_AXIS), 0) for i in infos]
    lengths = [math.ceil(info.shape[axis] * share) for info, axis in zip(infos, axes)]
    return dataclasses.replace(source, catalog=CutCatalog(source.catalog, axes, lengths))


def copy_files(source: Source, folder: str) -> None:
    """Copy the files behind a source's items, and write them to the disk."""
    arrays = source.whole_arrays()
    if arrays.catalog.segments is not None:
        raise Error(f"{source.path}: lists stretches of files, which cannot be copied to make it larger")
    paths = sorted({arrays.catalog.origin(position).path for position in range(arrays.count)})
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    for path in paths:
        os.makedirs(os.path.dirname(copy := f"{folder}/{os.path.relpath(path, root)}"), exist_ok=True)
        (shutil.copytree if LOCAL.is_folder(path) else shutil.copyfile)(path, copy)
    evict(LOCAL.walk(folder))


def open_copies(source: Source, folder: str) -> Source:
    options = source.options
    return Source.open(
        folder, dataclasses.replace(options, pattern=options.dtype and "*", root=None, column=None)
    )


def grown(source: Source, fields: int, factor: float, folder: str) -> Source:
    if factor > 1:
        for number in range(copies := math.ceil(factor)):
            copy_files(source, f"{folder}/{number:04}")
        source, factor = samples_of(open_copies(source, folder)).source, factor / copies
    return part_of(source, fields, factor)
