"""numpy's files: npy, npz and headerless memmaps."""

import functools
import io
import math
import struct
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from iobench.formats.archives import SharedZipFile, drain
from iobench.formats.base import Container, Finish, Format, HeaderFormat, Library, Listing, StoredArray
from iobench.formats.codecs import DEFLATE_RATIO
from iobench.formats.contiguous import SURPLUS, ContiguousArray
from iobench.formats.listings import despite_damage
from iobench.items import Array, Box, DType, Shape, array_info, whole
from iobench.ranges.files import File
from iobench.ranges.pools import LIBRARY_HANDLES, Held

NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 10_000  # numpy's own limit
_CHECKED_BYTES = 2**20
_MOST_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: DEFLATE_RATIO}
_ZIP_NAME_LENGTHS = struct.Struct("<26xHH")


class _Header(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: DType
    length: int
    file_bytes: int
    """With the values."""


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> _Header:
    stream = io.BytesIO(header)
    version = np.lib.format.read_magic(stream)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"has an npy header of the unknown version {version}")
    parse = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):  # numpy remarks on headers from Python 2
            shape, fortran_order, dtype = parse(stream)
    except MemoryError:  # Python's parser says so of deep nesting
        raise ValueError("has a corrupt npy header") from None
    return _Header(shape, fortran_order, dtype, len(header), len(header) + math.prod(shape) * dtype.itemsize)


def _header_length(start: bytes) -> int:
    if not start.startswith(NPY_MAGIC):
        raise ValueError("has no npy header; if it is a headerless memmap, give its dtype and shape")
    length_end = 10 if start[6:7] == b"\x01" else 12
    return min(length_end + int.from_bytes(start[8:length_end], "little"), _MAX_HEADER_BYTES)


def _header_at(file: File, offset: int) -> _Header:
    return _parse_header(file.head(_header_length(file.head(12, offset)), offset))


def _describe_npy(file: File) -> StoredArray:
    header = _header_at(file, 0)
    array = ContiguousArray(
        file, header.length, header.shape, header.dtype, fortran_order=header.fortran_order
    )
    if file.size_bytes > header.file_bytes:
        array.caveats = (SURPLUS,)
    return array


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


def _read_header(member: IO[bytes]) -> _Header:
    start = member.read(12)
    return _parse_header(start + member.read(max(0, _header_length(start) - len(start))))


class _StoredMember(ContiguousArray):
    """Its checksum is tested on the first whole read."""

    def __init__(self, file: File, member: zipfile.ZipInfo) -> None:
        lengths = _ZIP_NAME_LENGTHS.unpack(file.head(_ZIP_NAME_LENGTHS.size, member.header_offset))
        self._file, self._member = file, member
        self._start = member.header_offset + _ZIP_NAME_LENGTHS.size + sum(lengths)
        self.header = header = _header_at(file, self._start)
        super().__init__(
            file, self._start + header.length, header.shape, header.dtype, fortran_order=header.fortran_order
        )
        self._untested: Box | None = whole(self.info.shape)

    def announce(self, box: Box) -> Finish:
        finish = super().announce(box)
        if box != self._untested:
            return finish

        def finish_and_test(out: Array) -> None:
            finish(out)
            stored = out.T if self.fortran_order else out
            if stored.dtype != self.header.dtype or not stored.flags.c_contiguous:
                self.check()
            else:
                header = self._file.head(self.header.length, self._start)
                self._compare(zlib.crc32(stored.reshape(-1).view(np.uint8).data, zlib.crc32(header)))

        return finish_and_test

    def check(self) -> None:
        handle, end, checksum = self._file.handle(), self._start + self._member.file_size, 0
        for offset in range(self._start, end, _CHECKED_BYTES):
            checksum = zlib.crc32(handle.read(offset, min(_CHECKED_BYTES, end - offset)), checksum)
        self._compare(checksum)

    def _compare(self, checksum: int) -> None:
        if checksum != self._member.CRC:
            raise ValueError("is corrupt: it does not match its CRC-32 checksum")
        self._untested = None


class _DeflatedMember(StoredArray):
    seekable = False
    codec = "deflate"

    def __init__(self, archive: Held[SharedZipFile], member: zipfile.ZipInfo, file: File) -> None:
        self._archive, self._member, self._file = archive, member, file
        with archive.get().open(member) as stream:
            self.header = _read_header(stream)
        self.info = array_info(self.header.shape, self.header.dtype)

    def read(self, box: Box, out: Array) -> None:
        self._file.check()
        with self._archive.get().open(self._member) as stream:
            out[...] = np.lib.format.read_array(stream, allow_pickle=False)[box]

    def check(self) -> None:
        self._file.check()
        with self._archive.get().open(self._member) as stream:
            drain(stream)


class _NpzFile(Container):
    def __init__(self, path: str) -> None:
        self._file = file = File(path)
        self._archive = Held(LIBRARY_HANDLES, lambda: SharedZipFile(file))

    def listing(self) -> Listing:
        listing = Listing()
        archive = self._archive.get()
        for member in dict.fromkeys(archive.namelist()):  # of two with one name, the later counts
            name = member.removesuffix(".npy")
            if name == member:
                listing.skipped[name] = "is not an array"
                continue
            with despite_damage(), archive.open(member) as stream:
                dtype = _read_header(stream).dtype
                try:
                    array_info((), dtype)
                except ValueError as error:
                    listing.skipped[name] = str(error)
                    continue
            listing.names.append(name)
        return listing

    def open(self, name: str) -> StoredArray:
        member = self._archive.get().getinfo(f"{name}.npy")
        if member.compress_type == zipfile.ZIP_STORED:
            array: _StoredMember | _DeflatedMember = _StoredMember(self._file, member)
        else:
            array = _DeflatedMember(self._archive, member, self._file)
        ratio = _MOST_RATIOS.get(member.compress_type, math.inf)
        if array.header.file_bytes > min(member.file_size, ratio * member.compress_size):
            raise EOFError(f"is truncated: it is too short for its shape {array.info.shape}")
        if member.file_size > array.header.file_bytes:
            array.check()  # its header may be what is wrong
            array.caveats = (SURPLUS,)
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
