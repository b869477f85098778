"""tar: members are read in place. A tar has no index, so listing one visits each member's header."""

import posixpath
import tarfile
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

from iobench.core.errors import Error, TruncatedWarning, UnavailableError
from iobench.formats.base import Container, Library, Listing, StoreFormat
from iobench.formats.bundles.baselines import library
from iobench.formats.bundles.members import Archive, Member, is_label
from iobench.formats.indexed import REPLACED
from iobench.formats.writing import Target
from iobench.storage.base import Blob, Store
from iobench.storage.parts import Part

_BLOCK = tarfile.BLOCKSIZE
_HEADER_BYTES, _PADDING_BYTES = 4096, 2**16
_COMPRESSED_MAGIC = (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ")


class CompressedTarError(Error):
    """`files` are the paths of all such tars in a source."""

    are_all = True
    """Whether the source holds no other items."""
    skipped: Any = None
    """What the source's listing passed over."""

    def __init__(self, *files: str) -> None:
        super().__init__(*files)
        self.files = files

    def __str__(self) -> str:
        return (
            f"{self.args[0]}: is a compressed tar, which can only be read from start to end; "
            "convert it first: iobench convert SRC DST --to tar"
        )


def _place(offset: int, size: int, header: bytes) -> str:
    return f"{offset} {size} {zlib.crc32(header)}"


class _Tar(Archive):
    is_checked_by_version = False

    def members(self, listing: Listing) -> Iterator[Member]:
        if self.blob.head(8).startswith(_COMPRESSED_MAGIC):
            raise CompressedTarError(self.blob.path)
        stream, seen = self.blob.file(), dict[str, Member]()
        for entry in self._entries(stream):
            name = posixpath.normpath(entry.name)
            if entry.isreg() and not entry.issparse():
                stream.seek(entry.offset_data - _BLOCK)
                place = _place(entry.offset_data, entry.size, stream.read(_BLOCK))
                label = partial(bytes, stream.read(entry.size)) if is_label(name, entry.size) else None
                seen[name] = Member(entry.name, place, label)
                yield seen[name]
            elif not entry.isdir():
                target = posixpath.join(posixpath.dirname(name) * entry.issym(), entry.linkname)
                if entry.linkname and (linked := seen.get(posixpath.normpath(target))):
                    yield linked._replace(name=entry.name)
                else:
                    listing.skipped[entry.name] = "a sparse or special file, or a link to none before it"

    def _entries(self, stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
        """tarfile takes a damaged header for the end, and so it does the end of the first of two tars."""
        offset = 0
        while True:
            stream.seek(offset)
            try:
                with tarfile.TarFile(fileobj=stream, encoding="utf-8") as archive:
                    yield from archive
                    offset = archive.offset
            except tarfile.TarError as error:
                raise ValueError(f"is not a tar, or is corrupt or truncated: {error}") from None
            if not (rest := self.blob.head(_PADDING_BYTES, offset)):
                message = f"{self.blob.path}: has no end mark, so members may be missing at its end"
                warnings.warn(TruncatedWarning(message), stacklevel=1)
            elif any(rest[:_BLOCK]):
                raise ValueError(f"is corrupt or truncated: byte {offset:,} should start a member")
            while rest and not rest.lstrip(b"\0"):
                rest = self.blob.head(_PADDING_BYTES, offset := offset + len(rest))
            if not rest:
                return
            offset += (len(rest) - len(rest.lstrip(b"\0"))) // _BLOCK * _BLOCK

    def fetch_header(self, place: str) -> None:
        self.blob.fetch((int(place.split(" ", 2)[1]) - _BLOCK,), _HEADER_BYTES)

    def member(self, place: str, path: str) -> Blob:
        offset, size, checksum = map(int, place.split())
        shard = self.blob.apart()
        if zlib.crc32(shard.head(_BLOCK, offset - _BLOCK)) != checksum:
            raise UnavailableError(f"{self.blob.path}: {REPLACED}, or verify it")
        return Part(shard, offset, size, path)


def _extractor(stream: Any) -> Any:
    archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")
    members = {posixpath.normpath(entry.name).lstrip("/"): entry for entry in archive}
    return members, lambda entry: archive.extractfile(entry).read()  # type: ignore[union-attr]


class TarFormat(StoreFormat):
    name = "tar"
    suffixes = (".tar",)
    holds_many = gives_way = is_shard = True

    def open_in(self, store: Store, path: str) -> Container:
        return _Tar(store.open(path))

    def libraries(self) -> tuple[Library, ...]:
        return (library("tarfile", _extractor),)


class CompressedTarFormat(StoreFormat):
    name = "compressed tar"
    suffixes = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
    holds_many = gives_way = is_shard = True

    @property
    def kind(self) -> str:
        return TarFormat.name

    def open_in(self, store: Store, path: str) -> Container:
        raise CompressedTarError(path)


class TarTarget(Target):
    name = format_name = "tar"
    suffix = ".tar"
    goes_into_buckets = keeps_bytes = True

    @staticmethod
    def add(stream: IO[bytes], name: str, size_bytes: int, pieces: Iterable[bytes]) -> str:
        """Append a member, and return its hint. Its time tells it from another conversion's."""
        entry = tarfile.TarInfo(name)
        entry.size, entry.mtime = size_bytes, int(time.time())
        stream.write(header := entry.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        place = _place(stream.tell(), size_bytes, header[-_BLOCK:])
        stream.writelines(pieces)
        stream.write(bytes(-size_bytes % _BLOCK))
        return f"{len(name)} {place}"

    @staticmethod
    def end(stream: IO[bytes]) -> None:
        stream.write(bytes(2 * _BLOCK))
