"""What one sample is made of: an item, an image with its mask, or a window of several variables."""

import dataclasses
import math
import os
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from iobench.core.crops import Crop
from iobench.core.errors import blame
from iobench.reading.source import Source
from iobench.sources.catalog import ShortenedCatalog
from iobench.sources.conventions import case_fields, member_fields, raw_case_fields
from iobench.sources.nnunet import Plans, find_plans
from iobench.system.limits import usable_cpus

_MOST_VARIABLES = 512
_WINDOW, _WINDOW_BYTES = 8, 4 * 2**20
_NNUNET_WORKERS = 12
_LEAST_SAMPLES, _SHORT_AXIS = 4, 8


@dataclass(frozen=True)
class Samples:
    source: Source
    """The items that are timed. Those of one sample follow each other."""
    whole: Source
    """What a conversion would take."""
    fields: int = 1
    patterns: dict[str, str] = field(default_factory=dict)
    """What chooses each field's items, unless a Dataset finds them by itself."""
    known: dict[str, object] = field(default_factory=dict)
    """What the data itself says of the workload."""
    note: str = ""
    plans: Plans | None = None
    has_dimensions: bool = False


def _cases(source: Source, fields: dict[str, np.ndarray], **more: object) -> Samples:
    order = np.stack(list(fields.values()), axis=1).ravel()
    return Samples(source.take(order), source, len(fields), **more)  # type: ignore[arg-type]


def _variables(source: Source) -> Samples | None:
    """Arrays with named dimensions are an xarray or netCDF dataset: coordinates, and variables along them."""
    if source.count > _MOST_VARIABLES or not source.catalog.origin(0).name:
        return None
    groups, keys = defaultdict(lambda: defaultdict(list)), source.catalog.keys  # type: ignore[var-annotated]
    arrays = source.describe(range(source.count))
    for position, array in enumerate(arrays):
        if array.dimensions and (os.path.basename(keys[position]),) != array.dimensions:
            groups[array.dimensions][os.path.basename(keys[position])].append(position)
    if not groups:
        return None
    dimensions = max(
        groups, key=lambda d: sum(arrays[p].info.size_bytes for ps in groups[d].values() for p in ps)
    )
    fields = groups[dimensions]
    if len(set(map(len, fields.values()))) > 1:
        return None
    firsts = [arrays[positions[0]] for positions in fields.values()]
    length, *others = firsts[0].info.shape
    window = max(1, min(_WINDOW, length, _WINDOW_BYTES // max(1, 4 * len(fields) * math.prod(others))))
    untimed = [name for other, names in groups.items() if other != dimensions for name in names]
    note = f"A sample is a window along {dimensions[0]} of {', '.join(list(fields)[:6])}"
    note += " and more." if len(fields) > 6 else "."
    if untimed:
        note += f" Those with other dimensions were not timed: {', '.join(untimed[:6])}."
    count = sum(arrays[position].info.shape[0] for position in next(iter(fields.values())))
    return _cases(
        source,
        {name: np.array(positions) for name, positions in fields.items()},
        patterns={name: keys[ps[0]] if len(ps) == 1 else f"*/{name}" for name, ps in fields.items()},
        known={
            "crop": Crop((window, *[None] * len(others))),
            "sampler": "replacement",
            "epoch_samples": count,
        },
        note=note,
        has_dimensions=True,
    )


def samples_of(source: Source) -> Samples:
    if source.options.rows:
        return Samples(source, source)
    try:
        plans = find_plans(source.fs, source.path)
    except ValueError as error:
        raise blame(source.path, error) from error
    if plans and plans.folder != source.path:
        source = Source.open(plans.folder, source.options, source.fs)
    if cases := case_fields(source.catalog.keys, source.path):
        if not plans:
            return _cases(source, cases[1], note="A sample is a patch of an image and of its _seg mask.")
        known = {name: getattr(plans, name) for name in ("batch_size", "epoch_samples")}
        known |= {
            "crop": Crop(plans.crop),
            "sampler": "replacement",
            "workers": min(_NNUNET_WORKERS, usable_cpus()),
        }
        note = (
            f"By nnUNetPlans.json, {plans.configuration} reads "
            f"{'x'.join(map(str, plans.crop))} of an image and "
            "its mask, to have room for rotating and scaling its patch."
        )
        return _cases(source, cases[1], known=known, note=note, plans=plans)
    if members := member_fields(source.catalog.labels, source.path):
        return _cases(source, members[1], note=f"A sample has the fields {', '.join(members[1])}.")
    if raw := raw_case_fields(source.catalog.keys):
        note = "A sample is an image of imagesTr with its mask of labelsTr."
        return _cases(source, raw[1], patterns=raw[0], note=note)
    return _variables(source) or Samples(source, source)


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
    return dataclasses.replace(source, catalog=ShortenedCatalog(source.catalog, axes, lengths))
