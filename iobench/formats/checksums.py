"""The checksum that conversions store: XXH3, 64 bits."""

import numpy as np
import xxhash

from iobench.core.items import Array


def checksum(values: Array) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
