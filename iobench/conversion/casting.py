"""Changing dtypes, and keeping count of what that costs."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from iobench.core.errors import Error
from iobench.core.items import Array, DType
from iobench.formats.audio.samples import copy_samples
from iobench.sources.conventions import masks_and_ids
from iobench.sources.keys import Strings
from iobench.survey.summary import Survey

_STEP_ELEMENTS = 2**20


@dataclass
class Loss:
    largest_error: float = 0.0
    clipped_values: int = 0
    mean_distance: float = 0.0

    def note_error(self, before: Array, after: Array) -> None:
        with np.errstate(invalid="ignore"):
            errors = np.abs(before - after)
        self.largest_error = max(self.largest_error, float(errors.max(initial=0, where=np.isfinite(errors))))


def cast(values: Array, dtype: DType, loss: Loss, *, is_audio: bool) -> Array:
    """Round to the nearest value that `dtype` has. Audio is scaled, so that it sounds the same."""
    if values.dtype == dtype:
        return values
    flat, result = values.reshape(-1), np.empty(values.size, dtype)
    for start in range(0, flat.size, _STEP_ELEMENTS):
        step = slice(start, start + _STEP_ELEMENTS)
        result[step] = _cast_step(flat[step], dtype, loss, is_audio)
    return result.reshape(values.shape)


def _cast_step(values: Array, dtype: DType, loss: Loss, is_audio: bool) -> Array:
    # float64 would round 64-bit integers, and so hide the error.
    exact = values.astype(np.longdouble if values.dtype.kind in "iu" and values.itemsize == 8 else np.float64)
    if is_audio:
        copy_samples(exact, values)
    scale = 2.0 ** (8 * dtype.itemsize - 1) if is_audio and dtype.kind == "i" else 1.0
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        outside = np.isfinite(exact) & (np.abs(exact) > largest)
        result = np.where(outside, np.copysign(largest, exact), exact).astype(dtype)
    else:
        limits = np.iinfo(dtype)
        rounded = values if values.dtype.kind in "iu" and not is_audio else np.rint(np.multiply(exact, scale))
        low, high = rounded < limits.min, rounded >= limits.max + 1
        outside = low | high | np.isnan(exact)
        result = np.where(outside, 0, rounded).astype(dtype)
        result[low], result[high] = limits.min, limits.max
    loss.clipped_values += int(np.count_nonzero(outside))
    loss.note_error(exact, result.astype(np.float64) / scale)
    return result


def with_cast(survey: Survey, cast: str | None, keys: Strings) -> Survey:
    """Return the survey with the dtypes that `cast` leads to. Masks and ids keep theirs."""
    if cast is None:
        return survey
    dtype, facts, is_mask = np.dtype(cast), survey.facts.copy(), masks_and_ids(keys)
    is_audio = facts["sample_rate"] > 0
    if is_audio.any() and (dtype.kind == "u" or dtype == np.int64):
        raise Error(f"audio cannot be cast to {dtype}; choose int16, int32 or a float type")
    stored = {code: np.dtype(code.decode()) for code in np.unique(facts["dtype"][~is_audio & ~is_mask])}
    has_signals = is_audio.any() or any(known.kind == "f" for known in stored.values())
    chosen = is_audio.copy()
    for code, known in stored.items():
        # Integers beside floats are ids or masks. Alone they are the data, unless a float would round them.
        narrows = dtype.kind != "f" and (dtype.itemsize <= known.itemsize or len(stored) == 1)
        if known.kind == "f" or (
            known.kind in "iu" and not has_signals and (narrows or np.can_cast(known, dtype))
        ):
            chosen |= (facts["dtype"] == code) & ~is_mask
    unchanged = facts["dtype"] == dtype.str.encode()
    facts["dtype"][chosen] = dtype.str
    facts["pcm_bits"][is_audio & ~unchanged] = 8 * dtype.itemsize if dtype.kind == "i" else 0
    return dataclasses.replace(survey, facts=facts)
