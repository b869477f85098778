"""Looking at a source to settle a plan: its layout, its codec and its sidecars."""

import dataclasses
import math
import os
import warnings

import numpy as np

from iobench.conversion.casting import Loss, cast
from iobench.conversion.chunking import MAX_CHUNK_BYTES, grow
from iobench.conversion.plan import Plan
from iobench.conversion.reading import ExactReader
from iobench.conversion.settings import CODECS, Settings
from iobench.conversion.survey import Survey, with_cast
from iobench.errors import DataWarning, Error
from iobench.formats import codecs, registry
from iobench.formats.writers.base import Target
from iobench.sources.catalog import Skipped
from iobench.sources.folders import PICKLE_SUFFIX, walk
from iobench.sources.ids import case_fields, masks_and_ids
from iobench.sources.keys import Strings
from iobench.sources.source import Source

_TRIAL_CHUNKS = 24
_TRIAL_DECODED_BYTES = 256 * 2**20
# A codec is taken where it stores this much less than the one that decodes faster.
_WORTHWHILE_SAVING = {"lz4": 1.3, "zstd": 1.6}


def holds_cases(source: Source) -> bool:
    try:
        return case_fields(source.catalog.keys, source.path) is not None
    except Error:
        return True


def sidecar_files(source: Source, target: Target) -> dict[str, str]:
    """Return the `.pkl` files that trainers keep beside their arrays. They are copied, never loaded."""
    if target.is_container or not os.path.isdir(source.path) or registry.by_content(source.path):
        return {}
    names = (name for name, _ in walk(source.path, Skipped()) if name.lower().endswith(PICKLE_SUFFIX))
    return {name: os.path.join(source.path, name) for name in names}


def make_plan(source: Source, survey: Survey, settings: Settings, destination: str, *, by_rows: bool) -> Plan:
    target = settings.target
    keys = Strings.of(map(source.catalog.keys.at, survey.positions.tolist()))
    if settings.changes.cast:
        survey = with_cast(survey, settings.changes.cast, masks_and_ids(keys))
    if (settings.changes.sample_rate or settings.changes.mono) and not survey.facts["sample_rate"].any():
        raise Error(f"{source.path}: holds no audio to resample or mix down")
    for name, labels in source.catalog.labels.items():
        if labels.dtype.kind == "T" and any("\0" in label for label in labels):
            raise Error(f"{source.path}: the label {name!r} holds a NUL character, which no target can store")
    is_file = destination.lower().endswith(target.suffix)
    if is_file and not target.is_container and source.count > 1:
        raise Error(f"{destination}: {source.count:,} items need a folder, not one {target.suffix} file")
    is_bare = source.count == 1 and target.can_be_bare_array and (target.is_container or is_file)
    keeps_files = not target.is_container and not is_bare and holds_cases(source)
    return Plan(settings, survey, keys, is_bare, by_rows, keeps_files, settings.codec or "none")


def try_codecs(source: Source, plan: Plan) -> tuple[str, float]:
    """Compress chunks from all over the data. Return the codec to use, and the size ratio that it gives."""
    settings, survey = plan.settings, plan.survey
    if not settings.target.is_chunked or not plan.total_bytes or settings.codec == "none":
        return "none", settings.target.expected_size_ratio
    generator = np.random.default_rng(0)
    items = np.sort(generator.choice(len(survey), _TRIAL_CHUNKS, p=plan.sizes_bytes / plan.total_bytes))
    reader = ExactReader(dataclasses.replace(source), settings.changes)
    sizes = dict.fromkeys(("none", settings.codec) if settings.codec else CODECS, 0.0)
    decoded = set()
    for item in items.tolist():
        info, array = survey.info(item), plan.array(int(plan.array_numbers[item]))
        if not survey.facts["seekable"][item]:
            decoded.add(item)
            if len(decoded) > 1 and plan.sizes_bytes[list(decoded)].sum() > _TRIAL_DECODED_BYTES:
                break
        # Blosc works in blocks, so a part of a large chunk compresses as the whole does.
        most_bytes = min(math.prod(array.chunks) * info.dtype.itemsize, MAX_CHUNK_BYTES)
        is_packed = array.shape != info.shape
        within = info.shape if is_packed else array.chunks
        sides = grow((1,) * len(info.shape), within, info.dtype.itemsize, most_bytes)
        corner = [int(generator.integers(max(1, size - side + 1))) for size, side in zip(info.shape, sides)]
        box = tuple(slice(low, min(low + side, size)) for low, side, size in zip(corner, sides, info.shape))
        try:
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                (values,) = reader.read([int(survey.positions[item])], [box])
        except Error:  # writing reports it
            continue
        values = cast(values, info.dtype, Loss(), is_audio=info.sample_rate is not None)
        for codec in sizes:
            sizes[codec] += len(codecs.encode(values, codec)) / values.nbytes
    reader.source.close()
    best = settings.codec or _worthwhile_codec(sizes)
    return best, sizes[best] / sizes["none"] if sizes["none"] else 1.0


def _worthwhile_codec(sizes: dict[str, float]) -> str:
    best = "none"
    for codec, saving in _WORTHWHILE_SAVING.items():
        if sizes[codec] * saving < sizes[best]:
            best = codec
    return best
