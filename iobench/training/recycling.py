"""Memory for large batches, used again once nothing refers to it.

malloc gives such blocks back to the kernel, and faulting one in anew costs more than reading into it.
"""

import math
import weakref
from collections import deque

import numpy as np

from iobench.core.items import Array, DType, Shape, allocate

_LEAST_BYTES, _MOST_BYTES = 16 * 2**20, 256 * 2**20
_free: deque[Array] = deque(maxlen=2)


def recycled(shape: Shape, dtype: DType, what: str) -> Array:
    size_bytes = math.prod(shape) * dtype.itemsize
    if not _LEAST_BYTES <= size_bytes <= _MOST_BYTES:
        return allocate(shape, dtype, what)
    try:
        block = _free.pop()
    except IndexError:
        block = None
    if block is None or block.nbytes != size_bytes:
        block = allocate((size_bytes,), np.dtype(np.uint8), what)
    # Views refer to this array rather than to the block, as a memoryview stands between the two.
    values = np.frombuffer(block.data, dtype)
    weakref.finalize(values, _free.append, block).atexit = False
    return values.reshape(shape)
