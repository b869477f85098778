"""The checksum that conversions store: XXH3, 64 bits."""

import numpy as np
import xxhash

from iobench.core.items import Array
from iobench.storage.base import Store
from iobench.storage.local import LOCAL


def checksum(values: Array) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def file_checksum(path: str, store: Store = LOCAL) -> int:
    digest, blob = xxhash.xxh3_64(), store.open(path)
    step = 2**25 if store.is_remote else 2**20
    for offset in range(0, blob.size_bytes, step):
        digest.update(blob.read(offset, min(step, blob.size_bytes - offset)))
    return digest.intdigest()
