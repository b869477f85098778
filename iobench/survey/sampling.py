"""A small part of a dataset that behaves like the whole, to measure or convert."""

import dataclasses

import numpy as np

from iobench.core.crops import Crop
from iobench.core.items import Info
from iobench.reading.source import Source
from iobench.sources.catalog import ShortenedCatalog
from iobench.survey.summary import Survey


def take_sample(
    survey: Survey, most_bytes: int, crop: Crop, fields: int = 1, *, cuts: bool = True
) -> tuple[Source, int]:
    """Return arrays of about this size in all, and their size. Large ones are cut along one axis."""
    arrays, sizes = survey.arrays, survey.sizes_bytes()
    most_each_bytes = most_bytes // min(2, len(sizes) // fields) if cuts else 2**62
    items: list[int] = []
    axes, lengths, total_bytes = [], [], 0
    for first in range(0, len(sizes), fields):
        together = range(first, first + fields)
        share = most_each_bytes / max(1, sizes[together].sum())
        infos = list(map(survey.info, together))
        made = [_shortened(info, crop, share, survey.source.options.rows) for info in infos]
        size_bytes = sum(
            info.size_bytes * length // max(1, info.shape[axis]) if info.shape else info.size_bytes
            for info, (axis, length) in zip(infos, made)
        )
        # Take at least two arrays, since a conversion lays out a single one differently.
        if len(items) > 1 and total_bytes + size_bytes > 1.05 * most_bytes:
            break
        items += together
        axes += [axis for axis, _ in made]
        lengths += [length for _, length in made]
        total_bytes += size_bytes
    order = np.argsort(survey.positions[items])
    catalog = arrays.catalog.take(survey.positions[items][order])
    if total_bytes < sizes[items].sum():
        if survey.facts["sample_rate"].any():  # the survey may be of resampled audio
            stored = arrays.describe(survey.positions[items].tolist())
            lengths = [
                length * array.info.shape[axis] // max(1, survey.shape(item)[axis]) if array.info.shape else 0
                for item, axis, length, array in zip(items, axes, lengths, stored)
            ]
        catalog = ShortenedCatalog(catalog, np.array(axes)[order].tolist(), np.array(lengths)[order].tolist())
    return dataclasses.replace(arrays, catalog=catalog), total_bytes


def _shortened(info: Info, crop: Crop, share: float, by_rows: bool) -> tuple[int, int]:
    """Cut only the leading long axis: a small block would be far easier on a memmap than the whole is."""
    if not info.shape:
        return 0, 0
    if info.sample_rate:
        axis = 1
    elif by_rows:
        axis = 0
    else:
        axis = next((axis for axis, size in enumerate(info.shape) if size > 8), 0)
    size = info.shape[axis]
    if share >= 1:
        return axis, size
    fits = len(crop.lengths) <= len(info.shape) and not by_rows and crop != Crop()
    least = crop.shape_in(info, "")[axis] if fits and (info.sample_rate or not crop.seconds) else 1
    # With no room to move, every crop would start on the chunk grid, and touch fewer chunks than usual.
    return axis, min(size, max(least + least // 3, int(size * share)))
