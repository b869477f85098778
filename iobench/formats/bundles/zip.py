"""zip: a stored member is read in place, and a compressed one whole."""

import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from iobench.formats.archives import SharedZipFile, data_offset, name_checksum
from iobench.formats.base import Container, Format, Library, StoredArray, StoredPath
from iobench.formats.bundles.baselines import by_name, library
from iobench.formats.bundles.members import Archive, Member
from iobench.formats.crcs import MISMATCH, SMALL_BYTES, StoredMembers
from iobench.storage.base import Blob, as_file
from iobench.storage.parts import Extracted, Part

_HEADER_BYTES, _MOST_INFLATED_BYTES = 4096, 2**32
_ENCRYPTED = 1


def _from_lzma(stored: bytes, most_bytes: int) -> bytes:
    """A zip has a version and the properties where the lone format has the properties and a size."""
    import lzma  # some builds of Python lack it, as they do bz2

    alone = stored[4:9] + b"\xff" * 8 + stored[9:]
    return lzma.LZMADecompressor(lzma.FORMAT_ALONE, _MOST_INFLATED_BYTES).decompress(alone, most_bytes)


def _from_bzip2(stored: bytes, most_bytes: int) -> bytes:
    import bz2

    return bz2.BZ2Decompressor().decompress(stored, most_bytes)


# Unlike zipfile's, these stop at the stated size.
_DECOMPRESSORS: dict[int, Callable[[bytes, int], bytes]] = {
    zipfile.ZIP_DEFLATED: lambda stored, most: zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, most),
    zipfile.ZIP_BZIP2: _from_bzip2,
    zipfile.ZIP_LZMA: _from_lzma,
}


def _decompressed(part: Blob, method: int, size: int, crc: int) -> bytes:
    stored = part.fetch((0,), part.size_bytes).read(0, part.size_bytes)
    data = _DECOMPRESSORS[method](stored, size) if size else b""
    if len(data) != size or zlib.crc32(data) != crc:
        raise ValueError(MISMATCH)
    return data


def _obstacle(entry: zipfile.ZipInfo) -> str:
    if entry.flag_bits & _ENCRYPTED:
        return "is encrypted; unpack the zip"
    if stat.S_ISLNK(entry.external_attr >> 16):
        return "is a symbolic link; unpack the zip"
    if entry.compress_type == zipfile.ZIP_STORED:
        return ""
    if entry.compress_type not in _DECOMPRESSORS:
        return "is compressed by another method than deflate, bzip2 or LZMA; unpack the zip"
    if entry.file_size > _MOST_INFLATED_BYTES:
        return "is over the limit of 4 GiB for a compressed member; unpack the zip"
    return ""


def _files_in(archive: zipfile.ZipFile) -> tuple[list[zipfile.ZipInfo], list[str]]:
    entries = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
    return entries, [entry.filename.replace("\\", "/") for entry in entries]


class _Zip(Archive):
    def __init__(self, blob: Blob) -> None:
        super().__init__(blob)
        self._stored = StoredMembers()

    def members(self) -> Iterator[Member]:
        with SharedZipFile(self.blob) as archive:
            entries, names = _files_in(archive)
        for entry, name in zip(entries, names):
            if not 0 <= entry.header_offset <= self.blob.size_bytes - entry.compress_size:
                raise ValueError(f"is corrupt or truncated: {name} does not fit in it")
            facts = entry.header_offset, entry.compress_size, entry.compress_type, entry.file_size, entry.CRC
            place = " ".join(map(str, (*facts, name_checksum(entry))))
            yield Member(name, place, partial(self._read, name, place), _obstacle(entry))

    def _read(self, name: str, place: str) -> bytes:
        try:
            return as_file(self._stored.tested(self._member_in(self.blob, place, name))).read()
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None

    def fetch_header(self, place: str) -> None:
        _, offset, size, method, *_ = map(int, place.split())
        is_read_whole = method != zipfile.ZIP_STORED or size <= SMALL_BYTES
        self.blob.fetch((offset,), _HEADER_BYTES + (size if is_read_whole else 0))

    def member(self, place: str, path: str) -> Blob:
        return self._member_in(self.blob.apart(), place, path)

    def _member_in(self, archive: Blob, place: str, path: str) -> Blob:
        offset, stored_size, method, size, crc, name_crc = map(int, place.split())
        start = data_offset(archive, offset, name_crc)
        if method == zipfile.ZIP_STORED:
            return self._stored.member(archive, start, stored_size, crc, path)
        part = Part(archive, start, stored_size, path)
        return Extracted(part, path, partial(_decompressed, part, method, size, crc))

    def file_at(self, name: str, place: str) -> tuple[Blob, str]:
        blob, inner = self._member_of(name, place)
        return self._stored.tested(blob), inner

    def open_at(self, name: str, place: str) -> StoredArray:
        blob, inner = self._member_of(name, place)
        return self._stored.array_in(blob, partial(self._array_in, inner=inner))


def _extractor(stream: Any) -> Any:
    archive = zipfile.ZipFile(stream)
    return by_name(*_files_in(archive), is_tar=False), archive.read


class ZipFormat(Format):
    reads_urls = True
    name = "zip"
    suffixes = (".zip",)
    holds_many = is_auxiliary = is_shard = True

    def open(self, path: StoredPath) -> Container:
        return _Zip(path.open())

    def libraries(self) -> tuple[Library, ...]:
        return (library("zipfile", _extractor),)
