"""Files inside files: a member that lies there as it is, and one that has to be unpacked."""

import errno
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.core.items import Array
from iobench.storage.base import Blob, FileSystem, Kind, Sizes, Starts, Status
from iobench.storage.pools import READ_AHEAD_BYTES, Slot


class Part(Blob):
    """A range of a blob."""

    __slots__ = ("_offset", "_whole", "fs", "path", "size_bytes", "version")
    local_path = None

    def __init__(self, whole: Blob, offset: int, size: int, path: str) -> None:
        if offset < 0 or offset + size > whole.size_bytes:
            raise EOFError("is truncated: its archive ends before it does")
        self._whole, self._offset, self.size_bytes, self.path = whole, offset, size, path
        self.fs, self.version = whole.fs, whole.version

    @property
    def was_cold(self) -> bool:  # type: ignore[override]
        return self._whole.was_cold

    @property
    def is_mappable(self) -> bool:  # type: ignore[override]
        return self._whole.is_mappable

    @property
    def disk_order(self) -> int:  # type: ignore[override]
        return (self._whole.disk_order << 48) + self._offset

    def _placed(self, offset: int, size: int) -> int:
        if offset < 0 or offset + size > self.size_bytes:
            raise EOFError(f"is truncated: it ends before byte {offset + size}")
        return self._offset + offset

    def head(self, size: int, offset: int = 0) -> bytes:
        size = min(size, self.size_bytes - offset)
        return self._whole.head(size, self._placed(offset, size)) if size > 0 else b""

    def read(self, offset: int, size: int) -> bytes:
        return self._whole.read(self._placed(offset, size), size)

    def read_into(self, offset: int, buffer: Array) -> None:
        self._whole.read_into(self._placed(offset, len(buffer)), buffer)

    def read_cached(self, offset: int, buffer: Array) -> bool:
        return self._whole.read_cached(self._placed(offset, buffer.nbytes), buffer)

    def check(self) -> None:
        self._whole.check()

    def fetch(self, starts: Starts, sizes: Sizes) -> Blob:
        moved = (starts[0] + self._offset,) if len(starts) == 1 else np.add(starts, self._offset)
        fetched = self._whole.fetch(moved, sizes)
        return self if fetched is self._whole else Part(fetched, self._offset, self.size_bytes, self.path)

    def mapping(self, *, small_reads: bool = False) -> Any:
        whole = memoryview(self._whole.mapping(small_reads=small_reads))
        return whole[self._offset : self._offset + self.size_bytes]

    def release(self) -> Blob:
        self._whole.release()
        return self


class Extracted(Slot[bytes], Blob):
    """Bytes that only come all at once. Those that a header was read from serve the next read too."""

    local_path = None

    def __init__(self, archive: Blob, path: str, unpack: Callable[[], bytes]) -> None:
        self._archive, self._unpack, self.path, self.value = archive, unpack, path, None
        self.fs, self.version = archive.fs, archive.version
        self.size_bytes = len(self._bytes())

    def _bytes(self) -> bytes:
        if (data := self.value) is None:
            data = self._unpack()
            READ_AHEAD_BYTES.admit(self, len(data))
            self.value = data
        return data

    def head(self, size: int, offset: int = 0) -> bytes:
        return self._bytes()[offset : offset + size]

    def check(self) -> None:
        self._archive.check()

    def fetch(self, starts: Starts, sizes: Sizes) -> Blob:
        self.check()
        data, self.value = self.value or self._unpack(), None
        return _Held(self, data)


class _Held(Blob):
    local_path = None

    def __init__(self, blob: Blob, data: bytes) -> None:
        self.fs, self.path, self.version = blob.fs, blob.path, blob.version
        self._data, self.size_bytes = data, len(data)

    def head(self, size: int, offset: int = 0) -> bytes:
        return self._data[offset : offset + size]

    def check(self) -> None:
        """Nothing can change these bytes."""


@dataclass
class OneFile(FileSystem):
    """Lets any format open a member by its path."""

    blob: Blob

    def open(self, path: str, *, fetch_header: bool = False) -> Blob:
        self.status(path)
        return self.blob

    def status(self, path: str) -> Status:
        if path != self.blob.path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return Status(Kind.FILE, self.blob.size_bytes, 0)

    def entries(self, folder: str) -> Iterator[tuple[str, Kind]]:
        return iter(())
