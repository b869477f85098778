"""Choosing the codec by compressing chunks from all over the data."""

import dataclasses
import math
import warnings

import numpy as np

from iobench.conversion.casting import Loss, cast
from iobench.conversion.chunking import MAX_CHUNK_BYTES, grow
from iobench.conversion.exact import ExactReader
from iobench.conversion.plan import Plan
from iobench.conversion.settings import CODECS
from iobench.core.errors import DataWarning, Error
from iobench.formats import codecs
from iobench.reading.source import Source

_TRIAL_CHUNKS = 24
_TRIAL_DECODED_BYTES = 256 * 2**20
# A slower codec is chosen only if it shrinks the data by this factor more than the faster one.
_WORTHWHILE_SAVING = {"lz4": 1.3, "zstd": 1.6}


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
