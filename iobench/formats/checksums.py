"""The checksum that conversions store: XXH3, 64 bits."""

import numpy as np
import xxhash

from iobench.core.items import Array
from iobench.storage.base import FileSystem
from iobench.storage.local import LOCAL


def checksum(values: Array) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def file_checksum(path: str, fs: FileSystem = LOCAL, size_bytes: int | None = None) -> int:
    """Of the whole file, or of its first bytes."""
    digest, blob = xxhash.xxh3_64(), fs.open(path)
    step, end = 2**25 if fs.is_remote else 2**20, size_bytes or blob.size_bytes
    for offset in range(0, end, step):
        digest.update(blob.read(offset, min(step, end - offset)))
    return digest.intdigest()
