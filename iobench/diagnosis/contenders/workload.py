"""The read pattern to measure: what the flags say, and what is assumed where they are silent."""

import math
import re
import statistics
from dataclasses import dataclass, field
from typing import Literal, cast, get_args

from iobench.conversion.settings import Changes
from iobench.core.crops import Crop, refuse_one_side
from iobench.core.errors import Error, UsageError
from iobench.core.hints import option
from iobench.core.items import FLOAT32, DType, Info, Shape
from iobench.core.resizing import ResizedCrop, Size, format_size, resized_sides
from iobench.diagnosis.contenders.samples import Samples
from iobench.results import Sampler, Workload
from iobench.survey.summary import Survey
from iobench.system.limits import cache_memory_bytes

Stacking = Literal["stack", "pad", "list"]
SURVEYED_ITEMS = 4000
_FUNCTION = re.compile(r"[\w.]+:[\w.]+")
_WHOLE_ITEM_BYTES = 4 * 2**20
_SHORT_AXIS, _LONG_AXIS = 8, 2000
_PATCH = (96, 128, 128)
_MOST_PADDING = 8
# Each by the most bytes, of a row and of a sample.
_WINDOW_ROWS = ((32, 1024), (1024, 200), (math.inf, 1))
_BATCH_SIZES = ((2**20, 64), (2**22, 16), (math.inf, 2))


@dataclass(frozen=True)
class Flags:
    """What the user said about their training. `None` is silence."""

    crop: Crop | None = None
    batch_size: int | None = None
    workers: int | None = None
    baseline: str | None = None
    step_time_s: float | None = None
    gpus: int = 1
    sampler: Sampler | None = None
    epoch_samples: int | None = None
    memory_bytes: int | None = None
    sample_rate: int | None = None
    mono: bool = False
    resize: Size | None = None

    @property
    def function(self) -> str | None:
        """The baseline, if that is the user's `module:function`."""
        return self.baseline if self.baseline and _FUNCTION.fullmatch(self.baseline) else None

    @property
    def changes(self) -> Changes:
        return Changes(sample_rate=self.sample_rate, mono=self.mono)

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 1), ("workers", 0), ("gpus", 1), ("epoch_samples", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise UsageError(f"{name} must be at least {least}, not {value}")
        if self.resize:
            refuse_one_side(self.crop)
        if self.sampler not in (None, "shuffle", "replacement"):
            raise UsageError(f"the sampler is shuffle or replacement, not {self.sampler!r}")


@dataclass(frozen=True)
class Batching:
    """What every contender has to deliver."""

    crop: Crop
    stacking: Stacking
    sample_shape: Shape
    sample_dtype: DType
    dataset_arrays: int
    """Of the whole dataset. It decides what a loader can keep open."""
    fields: int = 1
    field_names: tuple[str, ...] = ()
    """Unless a Dataset finds the fields by itself."""
    changes: Changes = field(default_factory=Changes)
    downloads: str = ""
    """A folder for the libraries that read only local files."""
    in_colour: bool = False
    resize: Size | ResizedCrop | None = None
    """A size comes before the crop."""


def assumed_crop(infos: list[Info], typical: Info, count: int) -> Crop:
    if all(info.sample_rate for info in infos):
        is_long = statistics.median(info.shape[1] / (info.sample_rate or 1) for info in infos) >= 3
        return Crop(seconds=2) if is_long else Crop()
    is_small = typical.size_bytes <= _WHOLE_ITEM_BYTES and (
        count > 1 or max(typical.shape, default=0) < _LONG_AXIS
    )
    if is_small or len({len(info.shape) for info in infos}) > 1:
        return Crop()
    shape = typical.shape
    long_axes = [axis for axis, size in enumerate(shape) if size > _SHORT_AXIS]
    if shape[0] > 16 * max(shape[1:], default=0) or len(long_axes) < 2:  # tokens, frames or samples
        row_bytes = typical.size_bytes // shape[long_axes[0]]
        sides = {long_axes[0]: next(rows for most, rows in _WINDOW_ROWS if row_bytes <= most)}
    else:
        sides = dict(zip(long_axes[-3:], _PATCH if len(long_axes) > 2 else (512, 512)))
    return Crop(tuple(min(sides[a], shape[a]) if a in sides else None for a in range(min(sides), len(shape))))


def sample_shapes(infos: list[Info], crop: Crop, names: list[str]) -> list[Shape]:
    """Short items are padded up to the crop."""
    return [
        tuple(length or size for length, size in zip(crop.lengths_in(info, name), info.shape))
        for info, name in zip(infos, names)
    ]


def stacking(shapes: list[Shape], infos: list[Info]) -> Stacking:
    if len({(len(info.shape), "audio" if info.sample_rate else info.dtype) for info in infos}) > 1:
        return "list"
    if len(set(shapes)) == 1:
        return "stack"
    padded = math.prod(map(max, zip(*shapes)))
    return "pad" if padded <= _MOST_PADDING * statistics.mean(map(math.prod, shapes)) else "list"


def _resized(info: Info, resize: Size | ResizedCrop) -> Info:
    sides = resize.size if isinstance(resize, ResizedCrop) else resized_sides(info.shape[-2:], resize)
    return info._replace(shape=(*info.shape[:-2], *sides))


def settle(
    flags: Flags, survey: Survey, samples: Samples, default_baseline: str
) -> tuple[Workload, Batching]:
    source, infos, typical = survey.source, survey.item_infos(), survey.typical()[0]
    fields, known = samples.fields, samples.known
    if in_colour := fields == 1 and survey.mixes_colours():
        typical, *infos = (info._replace(shape=(3, *info.shape[1:])) for info in (typical, *infos))
    resize = flags.resize if flags.crop or not flags.resize else ResizedCrop(flags.resize)
    if resize:
        typical, *infos = (_resized(info, resize) for info in (typical, *infos))
        known = {**known, "crop": Crop()}
    crop = flags.crop or cast(Crop, known.get("crop")) or assumed_crop(infos, typical, source.count // fields)
    names = list(map(survey.arrays.catalog.where, survey.positions.tolist()))
    try:
        shapes = sample_shapes(infos, crop, names)
    except Error as error:
        if fields == 1:
            raise
        raise Error(
            f"{error}. The crop applies to every field; choose one field with {option('pattern')}"
        ) from None
    widths = [4 if info.sample_rate else info.dtype.itemsize for info in infos]
    sample_bytes = math.ceil(
        fields * statistics.mean(math.prod(shape) * width for shape, width in zip(shapes, widths))
    )
    if not sample_bytes:
        raise Error(f"{source.path}: its items are empty, so there is nothing to measure")
    # Trainers take a clip once an epoch, and draw patches or windows at random until they have seen as much.
    crops_per_item = statistics.mean(math.prod(info.shape) for info in infos) / statistics.mean(
        map(math.prod, shapes)
    )
    is_drawn = (
        crops_per_item > (64 if infos[0].sample_rate else 4) and typical.size_bytes > 2**20 and not resize
    )
    epoch_samples = round(source.count // fields * (crops_per_item if is_drawn else 1))
    batch_size = next(size for most, size in _BATCH_SIZES if sample_bytes <= most)
    assumptions = {
        "crop": str(crop),
        "batch_size": min(batch_size, flags.epoch_samples or epoch_samples),
        "workers": 0,
        "baseline": default_baseline,
        "sampler": "replacement" if is_drawn else "shuffle",
        "epoch_samples": epoch_samples,
        "memory_bytes": cache_memory_bytes(),
        **known,
    }
    given = {name: value for name, value in vars(flags).items() if value is not None}
    assumed = [name for name in assumptions if name not in given]
    workload = Workload(
        **{**assumptions, **given, "crop": str(crop), "resize": flags.resize and format_size(flags.resize)},
        sample_bytes=sample_bytes,
        assumed=assumed,
    )
    (shape,), dtype = sample_shapes([typical], crop, [""]), FLOAT32 if typical.sample_rate else typical.dtype
    needs = [stacking(shapes[field::fields], infos[field::fields]) for field in range(fields)]
    how, count = max(needs, key=get_args(Stacking).index), survey.arrays.count
    return workload, Batching(
        crop,
        how,
        shape,
        dtype,
        count,
        fields,
        tuple(samples.patterns),
        flags.changes,
        in_colour=in_colour,
        resize=resize,
    )
