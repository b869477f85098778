"""zip: a stored member is read in place, and a deflated one whole."""

import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from iobench.formats.archives import SharedZipFile, data_offset
from iobench.formats.base import Container, Library, Listing, StoreFormat
from iobench.formats.bundles.baselines import library
from iobench.formats.bundles.members import Archive, Member, is_label
from iobench.storage.base import Blob, Store
from iobench.storage.parts import Extracted, Part

_HEADER_BYTES, _MOST_INFLATED_BYTES = 4096, 2**32
_ENCRYPTED = 1


def _inflate(part: Blob, size: int, checksum: int) -> bytes:
    stored = part.fetch((0,), part.size_bytes).read(0, part.size_bytes)
    data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, size + 1)
    if len(data) != size or zlib.crc32(data) != checksum:
        raise ValueError("is corrupt: it does not match its CRC-32 checksum")
    return data


class _Zip(Archive):
    def members(self, listing: Listing) -> Iterator[Member]:
        with SharedZipFile(self.blob) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        for entry in entries:
            name, is_deflated = entry.filename.replace("\\", "/"), entry.compress_type == zipfile.ZIP_DEFLATED
            if entry.flag_bits & _ENCRYPTED or not (is_deflated or entry.compress_type == zipfile.ZIP_STORED):
                listing.skipped[name] = "encrypted, or compressed by another method than deflate"
                continue
            place = f"{entry.header_offset} {entry.compress_size}"
            place += f" {entry.file_size} {entry.CRC}" * is_deflated
            yield Member(name, place, partial(self._read, place) if is_label(name, entry.file_size) else None)

    def _read(self, place: str) -> bytes:
        return self._member_of(self.blob, place, self.blob.path).file().read()

    def fetch_header(self, place: str) -> None:
        _, offset, size, *deflated = map(int, place.split())
        self.blob.fetch((offset,), _HEADER_BYTES + size * bool(deflated))

    def member(self, place: str, path: str) -> Blob:
        return self._member_of(self.blob.apart(), place, path)

    @staticmethod
    def _member_of(archive: Blob, place: str, path: str) -> Blob:
        offset, size, *deflated = map(int, place.split())
        part = Part(archive, data_offset(archive, offset), size, path)
        if deflated and deflated[0] > _MOST_INFLATED_BYTES:
            raise ValueError("is over the limit of 4 GiB for a compressed member; unpack the zip")
        return Extracted(part, path, partial(_inflate, part, *deflated)) if deflated else part


def _extractor(stream: Any) -> Any:
    archive = zipfile.ZipFile(stream)
    return {
        entry.filename.replace("\\", "/").removeprefix("./"): entry for entry in archive.infolist()
    }, archive.read


class ZipFormat(StoreFormat):
    name = "zip"
    suffixes = (".zip",)
    holds_many = gives_way = is_shard = True

    def open_in(self, store: Store, path: str) -> Container:
        return _Zip(store.open(path))

    def libraries(self) -> tuple[Library, ...]:
        return (library("zipfile", _extractor),)
