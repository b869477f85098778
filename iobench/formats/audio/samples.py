"""Between stored samples and the float32 that users get."""

import numpy as np

from iobench.core.items import FLOAT32, Array, DType
from iobench.formats.base import PlannedArray

_INT16, _INT32, _INT8 = np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int8)
_SCALES = {width: np.float32(2.0 ** (1 - 8 * width)) for width in (1, 2, 4)}


def pcm_dtype(bits: int) -> DType:
    """Return the integer that holds samples of this width, in its high bits."""
    if bits <= 8:
        return _INT8
    return _INT16 if bits <= 16 else _INT32


def copy_samples(out: Array, samples: Array) -> None:
    """Copy samples, scaling integers to [-1, 1) as soundfile does if `out` holds floats."""
    out[...] = samples
    if samples.dtype.kind == "i" and out.dtype.kind == "f":
        out *= _SCALES[samples.dtype.itemsize]


class Audio(PlannedArray):
    """`(channels, frames)`, as float32 or in the `exact_dtype`."""

    float_dtype: DType = FLOAT32
    pcm_bits = 0
    """The width of a sample, if those are integers."""

    @property
    def exact_dtype(self) -> DType:
        return pcm_dtype(self.pcm_bits) if self.pcm_bits else self.float_dtype
