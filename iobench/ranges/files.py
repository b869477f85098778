"""A data file on the planned path: the only place that touches its descriptor."""

import mmap
import os
from collections.abc import Sequence
from stat import S_ISREG

from iobench.errors import FileChangedError
from iobench.items import Array
from iobench.ranges.pools import DESCRIPTORS, Slot
from iobench.system.descriptors import (
    READ_ONLY,
    expect_random_access,
    is_cached,
    pread,
    pread_into,
    will_need,
)

_PROBES = 6
_GOLDEN_RATIO = 0.618034


class Handle:
    """An open descriptor. It closes with its last reference, so it is never reused under a running read."""

    __slots__ = ("_mapping", "descriptor")

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapping: mmap.mmap | None = None

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]
        close(self.descriptor)

    def read(self, offset: int, size: int) -> bytes:
        data = pread(self.descriptor, size, offset)
        while len(data) < size:
            more = pread(self.descriptor, size - len(data), offset + len(data))
            if not more:
                raise EOFError(f"is truncated: it ends before byte {offset + size}")
            data += more
        return data

    def read_into(self, offset: int, buffer: Array) -> None:
        """Fill a flat uint8 array."""
        done = pread_into(self.descriptor, buffer, offset)
        while done < len(buffer):
            count = pread_into(self.descriptor, buffer[done:], offset + done)
            if not count:
                raise EOFError(f"is truncated: it ends before byte {offset + len(buffer)}")
            done += count

    def announce(self, offset: int, size: int) -> None:
        will_need(self.descriptor, offset, size)

    def announce_all(self, offsets: Sequence[int] | Array, size: int) -> None:
        """Announce many equal ranges, unless a spread of probes finds them cached: hints cost warm speed."""
        descriptor, count = self.descriptor, len(offsets)
        if count > _PROBES and all(
            is_cached(descriptor, int(offsets[probe * (count - 1) // (_PROBES - 1)]) + within)
            for probe in range(_PROBES)
            for within in [int(probe * _GOLDEN_RATIO % 1 * size)]
        ):
            return
        for offset in sorted(map(int, offsets)):
            will_need(descriptor, offset, size)

    def mapping(self, file: "File", *, small_reads: bool = False) -> mmap.mmap:
        if self._mapping is None:
            self._mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
            DESCRIPTORS.admit(file)  # Python's mmap keeps a descriptor of its own
            if small_reads:
                expect_random_access(self._mapping)
        return self._mapping


class File(Slot[Handle]):
    """A path, with the inode, size and time that it had when its header was read."""

    __slots__ = ("_inode", "_modified_ns", "path", "size_bytes")

    def __init__(self, path: str) -> None:
        self.path = path
        self.value = None
        status = os.fstat(self._open().descriptor)
        if not S_ISREG(status.st_mode):
            raise ValueError("is not a regular file")
        self.size_bytes, self._modified_ns, self._inode = status.st_size, status.st_mtime_ns, status.st_ino

    @classmethod
    def closed(cls, path: str) -> "File":
        """For a file that is only ever checked by name."""
        file = cls(path)
        file.value = None
        return file

    def handle(self) -> Handle:
        """Return the open file, having checked that it has not been rewritten, replaced or cut short."""
        try:
            if handle := self.value:
                status = os.stat(self.path)  # an open file outlives a move: `mv data old; mv new data`
            else:
                handle = self._open()
                status = os.fstat(handle.descriptor)
        except FileNotFoundError:
            raise self._changed() from None
        if (
            status.st_mtime_ns != self._modified_ns
            or status.st_size != self.size_bytes
            or status.st_ino != self._inode
        ):
            self.value = None
            raise self._changed()
        return handle

    @property
    def stamp(self) -> str:
        """Differs once the file has been rewritten."""
        return f"{hash((self.size_bytes, self._modified_ns, self._inode)):x}"

    def check(self) -> None:
        """Check that the path still leads to this file, for a library that opens it by name."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            raise self._changed() from None
        if (status.st_mtime_ns, status.st_size, status.st_ino) != (
            self._modified_ns,
            self.size_bytes,
            self._inode,
        ):
            raise self._changed()

    def _changed(self) -> FileChangedError:
        return FileChangedError(f"{self.path}: was changed or truncated while it was being read")

    def head(self, size: int, offset: int = 0) -> bytes:
        """Read part of the header; fewer bytes come back where the file ends."""
        handle = self.value or self.handle()
        return pread(handle.descriptor, size, offset)

    def _open(self) -> Handle:
        DESCRIPTORS.admit(self)
        handle = self.value = Handle(os.open(self.path, READ_ONLY))
        return handle
