"""npy files, and memmaps without a header."""

import functools
import io
import math
import re
import zlib
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from iobench.core.hints import option_name
from iobench.core.items import DType, Shape
from iobench.formats.base import HeaderFormat, Library, StoredArray
from iobench.formats.contiguous import ContiguousArray, check_ends_at
from iobench.storage.base import Blob
from iobench.storage.local import LOCAL

NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 10_000  # numpy's own limit


class Header(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: DType
    length: int
    file_bytes: int
    """With the values."""
    crc32: int


@functools.lru_cache(maxsize=1024)
def parse_header(header: bytes) -> Header:
    # Python 2 wrote sizes as `3L`, which numpy reads with a warning.
    stream = io.BytesIO(header[:10] + re.sub(rb"(?<=\d)L(?=[,)])", b" ", header[10:]))
    version = np.lib.format.read_magic(stream)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"has an npy header of the unknown version {version}")
    parse = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        shape, fortran_order, dtype = parse(stream)
    except MemoryError:  # Python's parser says so of deep nesting
        raise ValueError("has a corrupt npy header") from None
    file_bytes = len(header) + math.prod(shape) * dtype.itemsize
    return Header(shape, fortran_order, dtype, len(header), file_bytes, zlib.crc32(header))


def header_length(start: bytes) -> int:
    if not start.startswith(NPY_MAGIC):
        raise ValueError(
            "has no npy header; if it is a headerless memmap, "
            f"give its {option_name('dtype')} and {option_name('shape')}"
        )
    length_end = 10 if start[6:7] == b"\x01" else 12
    return min(length_end + int.from_bytes(start[8:length_end], "little"), _MAX_HEADER_BYTES)


def header_at(blob: Blob, offset: int) -> Header:
    return parse_header(blob.head(header_length(blob.head(12, offset)), offset))


def _describe_npy(blob: Blob) -> StoredArray:
    header = header_at(blob, 0)
    array = ContiguousArray(
        blob, header.length, header.shape, header.dtype, fortran_order=header.fortran_order
    )
    check_ends_at(blob, header.file_bytes)
    return array


def _map_npy(path: str, name: str) -> Any:
    return np.load(path, mmap_mode="r" if isinstance(path, str) else None)  # noqa: TID251 (the baseline)


class NpyFormat(HeaderFormat):
    name = "npy"
    suffixes = (".npy",)
    magic = (NPY_MAGIC,)
    shares_suffix_with_memmaps = True

    def describe(self, blob: Blob) -> StoredArray:
        return _describe_npy(blob)

    def libraries(self) -> tuple[Library, ...]:
        return (Library("numpy", _map_npy),)


@dataclass
class RawFormat(HeaderFormat):
    """A headerless memmap, as the user describes it."""

    name = "raw"
    suffixes = (".bin", ".dat", ".memmap", ".mmap", ".pcm", ".raw")

    dtype: DType
    shape: Shape = (-1,)
    offset: int = 0
    order: Literal["C", "F"] = "C"

    def describe(self, blob: Blob) -> StoredArray:
        if self.offset == 0 and blob.head(len(NPY_MAGIC)) == NPY_MAGIC:
            return _describe_npy(blob)
        data_bytes = blob.size_bytes - self.offset
        known_bytes = abs(math.prod(self.shape)) * self.dtype.itemsize
        shape = tuple(data_bytes // known_bytes if size == -1 else size for size in self.shape)
        if data_bytes < 0 or math.prod(shape) * self.dtype.itemsize != data_bytes:
            needed = f"a multiple of {known_bytes:,}" if -1 in self.shape else f"{known_bytes:,}"
            raise ValueError(
                f"its size of {blob.size_bytes:,} bytes does not fit dtype {self.dtype}, shape {self.shape} "
                f"and offset {self.offset}, which need {needed} bytes after the offset"
            )
        return ContiguousArray(blob, self.offset, shape, self.dtype, fortran_order=self.order == "F")

    def _map(self, path: str, name: str) -> Any:
        if self.offset == 0 and LOCAL.open(path).head(len(NPY_MAGIC)) == NPY_MAGIC:
            return _map_npy(path, name)
        values = np.memmap(path, self.dtype, "r", self.offset)  # noqa: TID251 (the baseline)
        return values.reshape(self.shape, order=self.order)

    def libraries(self) -> tuple[Library, ...]:
        return (Library("numpy", self._map, keep_open=True),)
