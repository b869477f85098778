"""The checksums of an archive's uncompressed members, which are read by range."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import xxhash

from iobench.core.items import Array, Box, whole
from iobench.formats import views
from iobench.formats.base import StoredArray
from iobench.formats.views import View
from iobench.storage.base import Blob, Sizes, Starts
from iobench.storage.parts import Extracted, Part
from iobench.storage.plans import ReadPlan
from iobench.storage.pools import READ_AHEAD_BYTES, Slot

MISMATCH = "is corrupt: it does not match its CRC-32 checksum"
SMALL_BYTES = 2**20
"""A member up to this size is tested when it is opened, and a larger one when it is read whole."""
_CHEAP_BYTES = 2**15
_MOST_REMEMBERED, _PIECE_BYTES = 2**16, 16 * 2**20


class _Member(Part):
    def __init__(self, archive: Blob, offset: int, size: int, crc: int, path: str) -> None:
        super().__init__(archive, offset, size, path)
        self.offset, self.crc = offset, crc
        self.ahead = Slot[bytes]()
        """On remote storage, the bytes read for the checksum also serve the header and the first read."""
        self.ahead.value = None

    def head(self, size: int, offset: int = 0) -> bytes:
        data = self.ahead.value
        return super().head(size, offset) if data is None else data[offset : offset + size]

    def read(self, offset: int, size: int) -> bytes:
        return super().read(offset, size) if self.ahead.value is None else Blob.read(self, offset, size)

    def read_into(self, offset: int, buffer: Array) -> None:
        if self.ahead.value is None:
            super().read_into(offset, buffer)
        else:
            Blob.read_into(self, offset, buffer)

    def fetch(self, starts: Starts, sizes: Sizes) -> Blob:
        data, self.ahead.value = self.ahead.value, None
        if data is None:
            return super().fetch(starts, sizes)
        return Extracted(self, self.path, lambda: data).fetch(starts, sizes)


class StoredMembers:
    """Those of one zip. Each is tested once."""

    mismatch = MISMATCH

    def __init__(self) -> None:
        self._sound: set[int] = set()

    def checksum(self, pieces: Iterable[bytes]) -> int:
        return functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 0)

    def is_tested_at_once(self, member: Blob) -> bool:
        return member.size_bytes <= SMALL_BYTES

    def member(self, archive: Blob, offset: int, size: int, crc: int, path: str) -> Blob:
        if offset in self._sound:
            return Part(archive, offset, size, path)
        return _Member(archive, offset, size, crc, path)

    def tested(self, member: Blob) -> Blob:
        if not isinstance(member, _Member) or member.offset in self._sound:
            return member
        data = b""

        def pieces() -> Iterator[bytes]:
            nonlocal data
            for start in range(0, member.size_bytes, _PIECE_BYTES):
                size = min(_PIECE_BYTES, member.size_bytes - start)
                yield (data := member.fetch((start,), size).read(start, size))

        if self.checksum(pieces()) != member.crc:
            raise ValueError(self.mismatch)
        if member.fs.is_remote and member.size_bytes <= SMALL_BYTES:
            READ_AHEAD_BYTES.admit(member.ahead, len(data))
            member.ahead.value = data
        if len(self._sound) >= _MOST_REMEMBERED:
            self._sound.clear()
        self._sound.add(member.offset)
        return member

    def array_in(self, member: Blob, describe: Callable[[Blob], StoredArray]) -> StoredArray:
        if isinstance(member, _Member) and not self.is_tested_at_once(member):
            return _Watched(describe(member), member, self)
        return describe(self.tested(member))


class ConvertedMembers(StoredMembers):
    """Those of a tar that a conversion wrote, whose index has their XXH3."""

    mismatch = views.MISMATCH

    def checksum(self, pieces: Iterable[bytes]) -> int:
        digest = xxhash.xxh3_64()
        for piece in pieces:
            digest.update(piece)
        return digest.intdigest()

    def is_tested_at_once(self, member: Blob) -> bool:
        """From a disk, a crop must not cost the whole member."""
        return member.size_bytes <= (SMALL_BYTES if member.fs.is_remote else _CHEAP_BYTES)


class _Watched(View):
    is_as_its_library_reads = True

    def __init__(self, base: StoredArray, member: Blob, members: StoredMembers) -> None:
        super().__init__(base, base.info)
        self.chunks, self.fortran_order, self.picture = base.chunks, base.fortran_order, base.picture
        self._member, self._members = member, members

    def plan(self, box: Box) -> ReadPlan:
        plan = self.base.plan(box)
        if self.seekable and box != whole(self.info.shape):
            return plan

        def decode(fetched: Sequence[Blob], out: Array) -> None:
            self._members.tested(self._member)
            plan.decode(fetched, out)

        return ReadPlan(plan.fetches, decode)

    def plan_runs(self, starts: Array, length: int) -> ReadPlan | None:
        return self.base.plan_runs(starts, length)

    def check(self) -> None:
        self._members.tested(self._member)
        self.base.check()
