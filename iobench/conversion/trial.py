"""Converting a sample of a dataset, and scaling what that took up to the whole."""

import dataclasses
import os
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.conversion import planning
from iobench.conversion.destination import measure
from iobench.conversion.job import Job
from iobench.conversion.outcomes import Conversion
from iobench.conversion.plan import Plan
from iobench.conversion.settings import Settings
from iobench.conversion.survey import Survey, survey_items
from iobench.conversion.workers import Workers
from iobench.crops import Crop
from iobench.errors import Error
from iobench.items import Array, Info
from iobench.sources.catalog import CutCatalog
from iobench.sources.manifest import GROUP
from iobench.sources.source import Source

_GLANCE_ITEMS = 32
_MOST_PLANNED_ARRAYS = 2000
# An assumption: further jobs share the disk and the coordinator.
_JOB_EFFICIENCY = 0.7


@dataclass
class Glance:
    """The headers of a seeded, random part of a source's whole arrays."""

    source: Source
    survey: Survey
    """In random order."""
    parts: list[dict[str, Any]]
    seconds_per_item: float

    @classmethod
    def of(cls, source: Source, settings: Settings, most_items: int, most_s: float) -> "Glance":
        arrays = source.whole_arrays()
        order = np.random.default_rng(0).choice(arrays.count, min(arrays.count, most_items), replace=False)
        started_s, parts, seen = time.perf_counter(), [], 0
        while seen < len(order) and (not seen or time.perf_counter() - started_s < most_s):
            step = min(_GLANCE_ITEMS, max(4, seen))
            parts.append(
                survey_items(arrays.take(order[seen : seen + step]), seen, settings.changes, (Error,))
            )
            seen = min(len(order), seen + step)
        survey = Survey.join(parts)
        if not len(survey):
            raise Error(
                f"{source.path}: none of the items tried can be read; the first: {parts[0]['bad'][0][1]}"
            )
        survey.positions = order[survey.positions]
        return cls(source, survey, parts, (time.perf_counter() - started_s) / seen)

    @property
    def errors(self) -> list[str]:
        return [error for part in self.parts for _, error in part["bad"]]

    @property
    def scale(self) -> float:
        """How many of the source's arrays each one that was seen stands for."""
        return self.source.whole_arrays().count / (len(self.survey) + len(self.errors))

    @property
    def data_bytes(self) -> int:
        """The whole source as a conversion would store it, before compression."""
        return int(self.survey.sizes_bytes().sum() * self.scale)

    def sample(self, most_bytes: int, crop: Crop) -> tuple[Source, int]:
        """Return arrays of about this size in all, and their size. Large ones are cut along one axis."""
        arrays, sizes = self.source.whole_arrays(), self.survey.sizes_bytes()
        most_item_bytes = most_bytes // min(2, len(sizes))
        items: list[int] = []
        axes, lengths, total_bytes = [], [], 0
        for item, size_bytes in enumerate(sizes.tolist()):
            info = self.survey.info(item)
            axis, length = _cut(info, crop, most_item_bytes, self.source.options.rows)
            size_bytes = size_bytes * length // max(1, info.shape[axis]) if info.shape else size_bytes
            if items and total_bytes + size_bytes > 1.05 * most_bytes:
                break
            items.append(item)
            axes.append(axis)
            lengths.append(length)
            total_bytes += size_bytes
        order = np.argsort(self.survey.positions[items])
        catalog = arrays.catalog.take(self.survey.positions[items][order])
        if total_bytes < sizes[items].sum():
            catalog = CutCatalog(catalog, np.array(axes)[order].tolist(), np.array(lengths)[order].tolist())
        return dataclasses.replace(arrays, catalog=catalog), total_bytes

    def plan(self, settings: Settings, destination: str, most_items: int) -> Plan:
        """Plan as if the source had up to `most_items` items like those seen."""
        arrays = self.source.whole_arrays()
        count = min(arrays.count, most_items)
        survey = self.survey.take(np.resize(np.arange(len(self.survey)), count))
        if count > len(self.survey):
            survey.positions = np.arange(count)
        return planning.make_plan(arrays, survey, settings, destination, by_rows=self.source.options.rows)


def _cut(info: Info, crop: Crop, most_bytes: int, by_rows: bool) -> tuple[int, int]:
    """Cut only the leading long axis: a small block would be far easier on a memmap than the whole is."""
    if not info.shape:
        return 0, 0
    axis = (
        1 if info.sample_rate else 0 if by_rows else next((a for a, n in enumerate(info.shape) if n > 8), 0)
    )
    size = info.shape[axis]
    if info.size_bytes <= most_bytes:
        return axis, size
    fits = len(crop.lengths) <= len(info.shape) and not by_rows and crop != Crop()
    least = crop.shape_in(info, "")[axis] if fits and (info.sample_rate or not crop.seconds) else 1
    # With no room to move, every crop would start on the chunk grid, and touch fewer chunks than usual.
    return axis, min(size, max(least + least // 3, size * most_bytes // info.size_bytes))


@dataclass(frozen=True)
class Trial:
    """A converted sample, and the estimate for the whole that follows from it."""

    source: Source
    sample: Conversion
    whole: Conversion


def convert_sample(
    glance: Glance,
    sample: Source,
    sample_bytes: int,
    settings: Settings,
    folder: str,
    destination: str,
    jobs: int,
    skip_bad: bool = False,
) -> Trial:
    """Convert a sample inside `folder`, in the layout that the whole would get at `destination`."""
    options, count = glance.source.options, glance.source.whole_arrays().count
    plan = glance.plan(settings, destination, 10_000)
    is_packed = bool((plan.starts >= 0).any())
    plan.full_bytes = glance.data_bytes
    if is_packed and plan.settings.pack is None:
        settings = dataclasses.replace(settings, pack=True)
    path = f"{folder}/sample{settings.target.suffix if settings.target.is_container or plan.is_bare else ''}"
    job = Job(
        sample.as_rows() if options.rows else sample,
        path,
        settings,
        Workers(1),
        skip_bad,
        full_bytes=glance.data_bytes,
    )
    converted = job.run()
    scale = glance.data_bytes / max(1, sample_bytes)
    files = plan.file_count() - 1
    index_files = measure(f"{path}/{GROUP}")[1] if os.path.isdir(f"{path}/{GROUP}") else 0
    files = 1 + index_files + round(files * (count / len(plan.survey)))
    duration_s = converted.duration_s * scale / (1 + _JOB_EFFICIENCY * (jobs - 1))
    whole = dataclasses.replace(
        converted,
        destination=destination,
        items=round(len(glance.survey) * glance.scale * converted.items / sample.count),
        size_bytes=int(converted.size_bytes * scale),
        files=files,
        duration_s=max(duration_s, min(converted.duration_s, converted.duration_s * scale)),
    )
    result = Source.open(path, type(options)(rows=options.rows))
    return Trial(result, converted, whole)


def first_values(source: Source) -> str:
    """A wrong dtype of the right width verifies perfectly, so a person has to look at the numbers."""
    arrays = source.whole_arrays()
    shape = arrays.array(0).info.shape

    def values_at(share: float) -> Array:
        corner = [int(size * share) for size in shape]
        box = [
            *(slice(low, low + 1) for low in corner[:-1]),
            slice(corner[-1], min(corner[-1] + 6, shape[-1])),
        ]
        return arrays.read_exact(0, tuple(box)).ravel()

    start, middle = (np.array2string(values_at(share), precision=4, max_line_width=200) for share in (0, 0.5))
    return f"Read as {source.options.dtype} {shape}, it starts {start} and has {middle} in the middle."
