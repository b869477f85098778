"""numpy's files: npy, npz and headerless memmaps."""

import functools
import io
import math
import struct
import warnings
import zipfile
from dataclasses import dataclass
from typing import IO, Any, Literal

import numpy as np

from iobench.formats.archives import SharedZipFile
from iobench.formats.base import Container, Format, HeaderFormat, Library, Listing, StoredArray
from iobench.formats.contiguous import ContiguousArray
from iobench.items import Array, Box, DType, Shape, array_info
from iobench.ranges.files import File
from iobench.ranges.pools import LIBRARY_HANDLES, Held

NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 10_000  # numpy's own limit
_ZIP_NAME_LENGTHS = struct.Struct("<26xHH")


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[Shape, bool, DType]:
    stream = io.BytesIO(header)
    major, _ = np.lib.format.read_magic(stream)
    with warnings.catch_warnings(action="ignore"):  # numpy remarks on headers from Python 2
        if major == 1:
            return np.lib.format.read_array_header_1_0(stream)
        return np.lib.format.read_array_header_2_0(stream)


def _header_length(start: bytes) -> int:
    if not start.startswith(NPY_MAGIC):
        raise ValueError("has no npy header; if it is a headerless memmap, give its dtype and shape")
    length_end = 10 if start[6:7] == b"\x01" else 12
    return min(length_end + int.from_bytes(start[8:length_end], "little"), _MAX_HEADER_BYTES)


def _describe_npy(file: File, offset: int = 0) -> StoredArray:
    length = _header_length(file.head(12, offset))
    shape, fortran_order, dtype = _parse_header(file.head(length, offset))
    return ContiguousArray(file, offset + length, shape, dtype, fortran_order=fortran_order)


def _map_npy(path: str, name: str) -> Any:
    return np.load(path, mmap_mode="r")


class NpyFormat(HeaderFormat):
    name = "npy"
    suffixes = (".npy",)
    magic = (NPY_MAGIC,)

    def describe(self, file: File) -> StoredArray:
        return _describe_npy(file)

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

    def describe(self, file: File) -> StoredArray:
        if self.offset == 0 and file.head(len(NPY_MAGIC)) == NPY_MAGIC:
            return _describe_npy(file)
        data_bytes = file.size_bytes - self.offset
        known_bytes = abs(math.prod(self.shape)) * self.dtype.itemsize
        shape = tuple(data_bytes // known_bytes if size == -1 else size for size in self.shape)
        if data_bytes < 0 or math.prod(shape) * self.dtype.itemsize != data_bytes:
            raise ValueError(
                f"its size of {file.size_bytes:,} bytes does not fit dtype {self.dtype}, shape {self.shape} "
                f"and offset {self.offset}, which need {'a multiple of ' * (-1 in self.shape)}"
                f"{known_bytes:,} bytes after the offset"
            )
        return ContiguousArray(file, self.offset, shape, self.dtype, fortran_order=self.order == "F")

    def _map(self, path: str, name: str) -> Any:
        with open(path, "rb") as stream:
            if self.offset == 0 and stream.read(len(NPY_MAGIC)) == NPY_MAGIC:
                return _map_npy(path, name)
            return np.memmap(stream, self.dtype, "r", self.offset).reshape(self.shape, order=self.order)

    def libraries(self) -> tuple[Library, ...]:
        return (Library("numpy", self._map, keep_open=True),)


def _read_header(member: IO[bytes]) -> tuple[Shape, bool, DType]:
    start = member.read(12)
    return _parse_header(start + member.read(max(0, _header_length(start) - len(start))))


class _DeflatedArray(StoredArray):
    seekable = False
    codec = "deflate"

    def __init__(self, archive: Held[SharedZipFile], member: zipfile.ZipInfo, file: File) -> None:
        self._archive, self._member, self._file = archive, member, file
        with archive.get().open(member) as stream:
            shape, _, dtype = _read_header(stream)
        self.info = array_info(shape, dtype)
        if self.info.size_bytes > member.file_size:
            raise EOFError(f"is truncated: it is too short for its shape {shape}")

    def read(self, box: Box, out: Array) -> None:
        self._file.check()
        with self._archive.get().open(self._member) as stream:
            out[...] = np.lib.format.read_array(stream, allow_pickle=False)[box]


class _NpzFile(Container):
    def __init__(self, path: str) -> None:
        self._file = File(path)
        self._archive = Held(LIBRARY_HANDLES, lambda: SharedZipFile(path))

    def listing(self) -> Listing:
        listing = Listing()
        archive = self._archive.get()
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            if name == member:
                listing.skipped[name] = "is not an array"
                continue
            with archive.open(member) as stream:
                shape, _, dtype = _read_header(stream)
            try:
                array_info(shape, dtype)
                listing.names.append(name)
            except ValueError as error:
                listing.skipped[name] = str(error)
        return listing

    def open(self, name: str) -> StoredArray:
        member = self._archive.get().getinfo(f"{name}.npy")
        if member.compress_type != zipfile.ZIP_STORED:
            return _DeflatedArray(self._archive, member, self._file)
        lengths = _ZIP_NAME_LENGTHS.unpack(self._file.head(_ZIP_NAME_LENGTHS.size, member.header_offset))
        array = _describe_npy(self._file, member.header_offset + _ZIP_NAME_LENGTHS.size + sum(lengths))
        if array.info.size_bytes > member.file_size:
            raise EOFError(f"is truncated: it is too short for its shape {array.info.shape}")
        return array


def _load_member(path: str, name: str) -> Any:
    with np.load(path) as archive:
        return archive[name]


class NpzFormat(Format):
    name = "npz"
    suffixes = (".npz",)
    holds_many = True

    def open(self, path: str) -> Container:
        return _NpzFile(path)

    def libraries(self) -> tuple[Library, ...]:
        return (Library("numpy", _load_member),)
