"""Mounted files. Fetching is a hint to the kernel, or on high-latency storage a read on a thread."""

import mmap
import os
import stat
from collections.abc import Iterator
from threading import get_ident

from iobench.core.errors import FileChangedError
from iobench.core.items import Array
from iobench.storage.base import Blob, FileSystem, Kind, Sizes, Starts, Status
from iobench.storage.fetched import Fetched, pieces
from iobench.storage.overlap import MANNER
from iobench.storage.pools import DESCRIPTORS, Slot
from iobench.system.descriptors import (
    MOST_READ_BYTES,
    READ_ONLY,
    expect_random_access,
    is_cached,
    pread,
    pread_cached,
    pread_into,
    will_need,
)
from iobench.system.forks import READING

_HEADER_BYTES = 4096
# A file this small is fetched whole with its header, which saves a second trip to the disk.
_SMALL_FILE_BYTES = 32 * 1024
_SEEK_BYTES = 512 * 1024
"""A spinning disk reads this much in half the time of a seek."""
_GAP_BYTES, _PIECE_BYTES = 16 * 1024, 2**20
# Further into one long range, the kernel's own read-ahead does as well.
_AHEAD_BYTES = 4 * 2**20
_PROBES = 6
_GOLDEN_RATIO = 0.618034
_KINDS = {stat.S_IFREG: Kind.FILE, stat.S_IFDIR: Kind.FOLDER}


class LocalFileSystem(FileSystem):
    def open(self, path: str, *, fetch_header: bool = False) -> Blob:
        blob = LocalBlob(path)
        if fetch_header and (handle := blob.value):
            is_small = blob.size_bytes <= (_SEEK_BYTES if MANNER.is_ordered else _SMALL_FILE_BYTES)
            will_need(handle.descriptor, 0, blob.size_bytes if is_small else _HEADER_BYTES)
            if is_small and MANNER.is_ordered:  # among the next files' hints, its parts would be a seek each
                blob.head(1, max(0, blob.size_bytes - 1))
        return blob

    def status(self, path: str) -> Status:
        found = os.stat(path)
        kind = _KINDS.get(stat.S_IFMT(found.st_mode), Kind.SPECIAL)
        return Status(kind, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_dev, found.st_ino)

    def entries(self, folder: str) -> Iterator[tuple[str, Kind]]:
        with os.scandir(folder) as listing:
            for entry in listing:
                if entry.is_file(follow_symlinks=False):
                    yield entry.name, Kind.FILE
                elif entry.is_dir(follow_symlinks=False):
                    yield entry.name, Kind.FOLDER
                else:
                    yield entry.name, Kind.LINK if entry.is_symlink() else Kind.SPECIAL

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def local_path(self, path: str) -> str:
        return path

    def __reduce__(self) -> str:
        return "LOCAL"


LOCAL = LocalFileSystem()


class _Handle:
    """An open descriptor. It closes with its last reference, so it is never reused under a running read."""

    __slots__ = ("descriptor", "mapping")

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.mapping: mmap.mmap | None = None

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]
        close(self.descriptor)


def _seems_cached(descriptor: int, starts: Starts, size: int) -> bool | None:
    """Probe a few ranges for being cached. Hinting at all of them costs a third of the warm speed."""
    if len(starts) <= _PROBES:
        return None
    for probe in range(_PROBES):
        start = int(starts[probe * (len(starts) - 1) // (_PROBES - 1)])
        if not (found := is_cached(descriptor, start + int(probe * _GOLDEN_RATIO % 1 * size))):
            return found
    return True


class LocalBlob(Slot[_Handle], Blob):
    __slots__ = ("_checked_in", "path", "size_bytes", "version", "was_cold")
    fs = LOCAL

    def __init__(self, path: str) -> None:
        self.path, self.value, self.was_cold = path, None, False
        handle = self._open()
        status = os.fstat(handle.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("is not a regular file")
        self.size_bytes, self.version = status.st_size, (status.st_size, status.st_mtime_ns, status.st_ino)
        self.value, self._checked_in = handle, READING.calls.get(get_ident())

    def _open(self) -> _Handle:
        DESCRIPTORS.admit(self)
        return _Handle(os.open(self.path, READ_ONLY))

    def _reopen(self) -> _Handle:
        try:
            handle = self._open()
        except FileNotFoundError:
            raise self._changed() from None
        status = os.fstat(handle.descriptor)
        if (status.st_size, status.st_mtime_ns, status.st_ino) != self.version:
            raise self._changed()
        self.value = handle
        return handle

    def check(self) -> None:
        try:
            status = os.stat(self.path)  # by name, as an open file outlives `mv data old; mv new data`
        except FileNotFoundError:
            raise self._changed() from None
        if (status.st_size, status.st_mtime_ns, status.st_ino) != self.version:
            raise self._changed()

    def _changed(self) -> FileChangedError:
        self.value = None
        return FileChangedError(f"{self.path}: was changed or truncated while it was being read")

    def _checked(self) -> _Handle:
        handle, call = self.value, READING.calls.get(get_ident())
        if handle is None:
            handle = self._reopen()
        elif call is None or call is not self._checked_in:  # once is enough for a batch
            self.check()
        self._checked_in = call
        return handle

    def read_cached(self, offset: int, buffer: Array) -> bool:
        return pread_cached(self._checked().descriptor, buffer, offset) == buffer.nbytes

    def fetch(self, starts: Starts, sizes: Sizes) -> Blob:
        handle = self._checked()
        if MANNER.overlaps:
            return Fetched(self, pieces(starts, sizes, _GAP_BYTES, _PIECE_BYTES), self._read_piece)
        if not isinstance(sizes, int):
            for start, size in zip(starts, sizes):
                will_need(handle.descriptor, start, size)
        elif len(starts) == 1:
            will_need(handle.descriptor, starts[0], sizes if sizes < _AHEAD_BYTES else _AHEAD_BYTES)
        else:
            is_there = _seems_cached(handle.descriptor, starts, sizes)
            self.was_cold = is_there is False
            for start in () if is_there else sorted(map(int, starts)):
                will_need(handle.descriptor, start, sizes)
        return self

    def _read_piece(self, offset: int, size: int) -> bytes:
        """The hint stops the kernel from reading ahead past this piece."""
        handle = self.value or self._reopen()
        will_need(handle.descriptor, offset, size)
        return self.read(offset, size)

    @property
    def disk_order(self) -> int:  # type: ignore[override]
        return int(self.version[2])

    def head(self, size: int, offset: int = 0) -> bytes:
        if size > MOST_READ_BYTES:
            starts = range(offset, end := min(offset + size, self.size_bytes), MOST_READ_BYTES)
            return b"".join([self.read(start, min(end - start, MOST_READ_BYTES)) for start in starts])
        handle = self.value or self._reopen()
        return pread(handle.descriptor, size, offset)

    def read(self, offset: int, size: int) -> bytes:
        handle = self.value or self._reopen()
        data = pread(handle.descriptor, size if size < MOST_READ_BYTES else MOST_READ_BYTES, offset)
        return data if len(data) == size else data + super().read(offset + len(data), size - len(data))

    def read_into(self, offset: int, buffer: Array) -> None:
        handle = self.value or self._reopen()
        done = pread_into(handle.descriptor, buffer, offset)
        while done < len(buffer):
            if not (count := pread_into(handle.descriptor, buffer[done:], offset + done)):
                raise EOFError(f"is truncated: it ends before byte {offset + len(buffer)}")
            done += count

    def mapping(self, *, small_reads: bool = False) -> mmap.mmap:
        handle = self.value or self._reopen()
        if handle.mapping is None:
            handle.mapping = mmap.mmap(handle.descriptor, 0, access=mmap.ACCESS_READ)
            DESCRIPTORS.admit(self)  # Python's mmap keeps a descriptor of its own
            if small_reads:
                expect_random_access(handle.mapping)
        return handle.mapping

    def release(self) -> Blob:
        self.value = None
        return self
