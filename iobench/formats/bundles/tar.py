"""tar: members are read in place. A tar has no index, so listing one visits each member's header."""

import io
import posixpath
import tarfile
import time
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

from iobench.core.errors import Error, UnavailableError
from iobench.formats.base import Container, Format, Library, StoredArray, StoredPath
from iobench.formats.bundles.baselines import by_name, library
from iobench.formats.bundles.members import Archive, Member
from iobench.formats.bundles.roles import is_label
from iobench.formats.crcs import ConvertedMembers
from iobench.formats.indexed import REPLACED
from iobench.formats.writing import Target
from iobench.storage.base import Blob, as_file
from iobench.storage.parts import Part

_BLOCK = tarfile.BLOCKSIZE
_HEADER_BYTES, _PADDING_BYTES = 4096, 2**16
_END_BYTES, _RECORD = 2 * _BLOCK, tarfile.RECORDSIZE
_BLOCKING_FACTORS = (32, 64, 126, 128, 256, 512, 1024, 2048)  # the usual values of `tar -b`
_SMALL_LABEL_BYTES, _MOST_LINKS = 2**20, 8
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


class _Bounded(io.BufferedReader):
    """tarfile asks for as many bytes as a header claims, and Python would allocate them."""

    def __init__(self, blob: Blob) -> None:
        super().__init__(as_file(blob).detach())  # type: ignore[attr-defined]
        self._size_bytes = blob.size_bytes

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= max(self._size_bytes, _BLOCK):
            raise tarfile.ReadError("a header states an impossible size")
        return super().read(size)


def _is_padding(first: int, start: int, stop: int, *, is_last: bool) -> bool:
    """Say whether these zeros end the tar that starts at `first`. Others stand where members were lost."""
    gap, length = stop - start, stop - first
    if not is_last:
        return gap == _END_BYTES or (gap < _END_BYTES + _RECORD and length % _RECORD == 0)
    records = (blocks * _BLOCK for blocks in _BLOCKING_FACTORS)
    return gap < _END_BYTES + 2 * _RECORD or any(length % r == 0 and gap < _END_BYTES + r for r in records)


class _Tar(Archive):
    is_checked_by_version, is_tar = False, True

    def __init__(self, blob: Blob) -> None:
        super().__init__(blob)
        self._indexed = ConvertedMembers()

    def members(self) -> Iterator[Member]:
        if self.blob.head(8).startswith(_COMPRESSED_MAGIC):
            raise CompressedTarError(self.blob.path)
        stream, members = _Bounded(self.blob), list[Member]()
        latest: dict[str, int] = {}
        links: dict[int, int | str] = {}  # a hard link means an earlier member, and a symbolic one a name
        for entry in self._entries(stream):
            if entry.isdir() or entry.type == b"V":  # the label of a GNU volume
                continue
            name = posixpath.normpath(entry.name)
            member = Member(entry.name, obstacle="is a sparse or special file, or a link to none in the tar")
            if entry.isreg() and not entry.issparse():
                stream.seek(entry.offset_data - _BLOCK)
                place = _place(entry.offset_data, entry.size, stream.read(_BLOCK))
                member = Member(entry.name, place, partial(self.blob.read, entry.offset_data, entry.size))
                if entry.size <= _SMALL_LABEL_BYTES and is_label(name):  # read now, to save a request later
                    member = member._replace(read=partial(bytes, stream.read(entry.size)))
            elif entry.issym():
                links[len(members)] = posixpath.normpath(
                    posixpath.join(posixpath.dirname(name), entry.linkname)
                )
            elif entry.islnk() and posixpath.normpath(entry.linkname) in latest:
                links[len(members)] = latest[posixpath.normpath(entry.linkname)]
            latest[name] = len(members)
            members.append(member)
        for position, member in enumerate(members):
            for _ in range(_MOST_LINKS if position in links else 0):
                target = links.get(position, position)
                position = latest.get(target, position) if isinstance(target, str) else target
            yield members[position]._replace(name=member.name)

    def _entries(self, stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
        """tarfile stops silently at a damaged header, or between two joined tars, so check what follows."""
        first, size_bytes = 0, self.blob.size_bytes
        while first < size_bytes or not size_bytes:
            stream.seek(first)
            try:
                with tarfile.TarFile(fileobj=stream, encoding="utf-8") as archive:
                    for entry in archive:
                        if entry.size < 0 or not entry.offset_data <= archive.offset <= size_bytes:
                            raise tarfile.ReadError(f"{entry.name} does not fit in it")
                        yield entry
                    end = archive.offset
            except tarfile.TarError as error:
                raise ValueError(f"is not a tar, or is corrupt or truncated: {error}") from None
            following = self._after_zeros(end)
            if following < end + _BLOCK:
                raise ValueError(
                    f"is corrupt or truncated: byte {end:,} should start a member or the end mark"
                )
            if not _is_padding(first, end, following, is_last=following == size_bytes):
                raise ValueError(f"is corrupt or truncated: bytes {end:,} to {following:,} are all zero")
            first = following

    def _after_zeros(self, offset: int) -> int:
        while rest := self.blob.head(_PADDING_BYTES, offset):
            if others := len(rest.lstrip(b"\0")):
                return (offset + len(rest) - others) // _BLOCK * _BLOCK
            offset += len(rest)
        return offset

    def fetch_header(self, place: str) -> None:
        self.blob.fetch((int(place.split(" ", 2)[1]) - _BLOCK,), _HEADER_BYTES)

    def member(self, place: str, path: str) -> Blob:
        offset, size, checksum, *indexed = map(int, place.split())
        shard = self.blob.apart()
        if zlib.crc32(shard.head(_BLOCK, offset - _BLOCK)) != checksum:
            raise UnavailableError(f"{self.blob.path}: {REPLACED}, or verify it")
        if indexed:  # a conversion's index adds the checksum of the contents
            return self._indexed.member(shard, offset, size, indexed[0], path)
        return Part(shard, offset, size, path)

    def open_at(self, name: str, place: str) -> StoredArray:
        blob, inner = self._member_of(name, place)
        return self._indexed.array_in(blob, partial(self._array_in, inner=inner))


def _extractor(stream: Any) -> Any:
    archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")
    entries = [entry for entry in archive if not entry.isdir()]
    members = by_name(entries, [entry.name for entry in entries], is_tar=True)
    return members, lambda entry: archive.extractfile(entry).read()  # type: ignore[union-attr]


class TarFormat(Format):
    reads_urls = True
    name = "tar"
    suffixes = (".tar",)
    holds_many = is_auxiliary = is_shard = True

    def open(self, path: StoredPath) -> Container:
        return _Tar(path.open())

    def libraries(self) -> tuple[Library, ...]:
        return (library("tarfile", _extractor),)


class CompressedTarFormat(Format):
    reads_urls = True
    name = "compressed tar"
    suffixes = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
    holds_many = is_auxiliary = is_shard = True

    @property
    def kind(self) -> str:
        return TarFormat.name

    def open(self, path: StoredPath) -> Container:
        raise CompressedTarError(path)


class TarTarget(Target):
    name = format_name = "tar"
    suffix = ".tar"
    goes_into_buckets = keeps_bytes = True


def add_member(stream: IO[bytes], name: str, size_bytes: int, pieces: Iterable[bytes]) -> str:
    """Append a member, and return where it lies. Its time lets a reader notice a replaced shard."""
    entry = tarfile.TarInfo(name)
    entry.size, entry.mtime = size_bytes, int(time.time())
    stream.write(header := entry.tobuf(tarfile.PAX_FORMAT, "utf-8"))
    place = _place(stream.tell(), size_bytes, header[-_BLOCK:])
    stream.writelines(pieces)
    stream.write(bytes(-size_bytes % _BLOCK))
    return f"{len(name)} {place}"


def end_tar(stream: IO[bytes]) -> None:
    stream.write(bytes(_END_BYTES))
