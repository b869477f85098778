"""What a kind of storage provides. It fails with an `OSError`, whose errno tells absence from an outage."""

import contextlib
import errno
import functools
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from iobench.core.errors import DamagedError, kind_of
from iobench.core.items import Array
from iobench.storage.concurrency import ALWAYS_CONCURRENT, Concurrency

Starts: TypeAlias = Sequence[int] | Array
Sizes: TypeAlias = int | Sequence[int]
"""One size for all of the starts, or one for each."""
_COPIED_BYTES = 16 * 2**20


class Kind(Enum):
    FILE = auto()
    FOLDER = auto()
    LINK = auto()
    """Only among a folder's entries; everything else follows links."""
    SPECIAL = auto()
    """A pipe, socket or device."""


class Status(NamedTuple):
    kind: Kind
    size_bytes: int
    modified_ns: int
    changed_ns: int = 0
    """The ctime. Unlike the time of modification, no tool can set it."""
    device: int = 0
    inode: int = 0


class Blob(ABC):
    """One version of a file. Once that has been replaced, `check` and `fetch` raise `FileChangedError`."""

    __slots__ = ()
    fs: "FileSystem"
    path: str
    size_bytes: int
    version: tuple[Any, ...]
    was_cold: bool = False
    """Whether the last fetch of many ranges had to go to the storage."""
    is_mappable: bool = True
    disk_order: int = 0
    """A sort key that puts files in about the order in which they lie on the disk."""

    @abstractmethod
    def head(self, size: int, offset: int = 0) -> bytes:
        """Read bytes now; fewer come back where the file ends."""

    @abstractmethod
    def check(self) -> None:
        """Check that the path still leads to this version."""

    def fetch(self, starts: Starts, sizes: Sizes) -> "Blob":
        """Ask for ranges without waiting, and return the blob from which to read them."""
        self.check()
        return self

    def read(self, offset: int, size: int) -> bytes:
        data = self.head(size, offset)
        while len(data) < size:
            if not (more := self.head(size - len(data), offset + len(data))):
                raise EOFError(f"is truncated: it ends before byte {offset + size}")
            data += more
        return data

    def read_into(self, offset: int, buffer: Array) -> None:
        """Fill a flat uint8 array."""
        for done in range(0, len(buffer), _COPIED_BYTES):
            part = buffer.data[done : done + _COPIED_BYTES]
            part[:] = self.read(offset + done, len(part))

    def read_cached(self, offset: int, buffer: Array) -> bool:
        """Fill a contiguous array without a fetch, if all of its bytes are at hand. Say whether they were."""
        return False

    def mapping(self, *, small_reads: bool = False) -> Any:
        """Return a buffer as long as the file, for scattered copies. Only fetched ranges need be in it."""
        return self.read(0, self.size_bytes)

    @property
    def local_path(self) -> str | None:
        """For a library that is faster with a path, or needs one."""
        return self.fs.local_path(self.path)

    def apart(self) -> "Blob":
        """Return a copy with its own read-ahead buffer, through which to read one member of an archive."""
        return self

    def release(self) -> "Blob":
        """Let go of what keeps it open. A later read opens it again."""
        return self


class _Stream(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._blob.size_bytes - self._position))
        self._blob.read_into(self._position, np.frombuffer(buffer, np.uint8, size))
        self._position += size
        return size

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._blob.size_bytes)[whence]) < 0:
            raise OSError(errno.EINVAL, "is too short")
        self._position = position
        return position


@functools.lru_cache(maxsize=256)
def _concurrency(dataset: str, activity: str, reads_heads: bool) -> Concurrency:
    return Concurrency(reads_heads=reads_heads)


def forget_latencies() -> None:
    _concurrency.cache_clear()


class FileSystem(ABC):
    """Files and folders by path. It is pickled into workers, so it holds no connection."""

    is_remote = False
    """Whether each call is a network request, with no page cache in front of it."""

    @abstractmethod
    def open(self, path: str, *, fetch_header: bool = False) -> Blob:
        """`fetch_header` asks for the file's first bytes without waiting for them."""

    def open_at(self, path: str, offset: int, size: int) -> Blob:
        """Open a file of which this range is needed first. A negative offset counts from the end."""
        return self.open(path)

    def concurrency(self, dataset: str, activity: str, *, reads_heads: bool = False) -> Concurrency:
        return ALWAYS_CONCURRENT if self.is_remote else _concurrency(dataset, activity, reads_heads)

    def remembering(self) -> contextlib.AbstractContextManager[None]:
        """Inside this block, questions may be answered from earlier listings."""
        return contextlib.nullcontext()

    def list_below(self, folder: str) -> None:  # noqa: B027
        """Inside `remembering`: list a whole tree at once, if that is cheaper. A file is ignored."""

    @abstractmethod
    def status(self, path: str) -> Status: ...

    @abstractmethod
    def entries(self, folder: str) -> Iterator[tuple[str, Kind]]:
        """Yield what is directly in a folder by name, in any order."""

    def real_path(self, path: str) -> str:
        return path

    def is_link(self, path: str) -> bool:
        return False

    def local_path(self, path: str) -> str | None:
        return None

    def find(self, path: str) -> Status | None:
        """Return `None` where nothing is. A failure of the storage is not an answer, and is raised."""
        try:
            return self.status(path)
        except (OSError, ValueError) as error:
            if kind_of(error) is not DamagedError:
                raise
            return None

    def is_file(self, path: str) -> bool:
        status = self.find(path)
        return status is not None and status.kind is Kind.FILE

    def is_optional_file(self, path: str) -> bool:
        """Look for a file that most datasets lack."""
        return self.is_file(path)

    def is_folder(self, path: str) -> bool:
        status = self.find(path)
        return status is not None and status.kind is Kind.FOLDER


def kind_at(fs: FileSystem, path: str) -> Kind | None:
    status = fs.find(path)
    return status.kind if status else None


def as_file(blob: Blob) -> BinaryIO:
    """Return a file object for a format's library, with a position of its own."""
    return io.BufferedReader(_Stream(blob))


def walk_files(fs: FileSystem, path: str) -> Iterator[str]:
    """Yield a file, or every file in a folder and in those that it links to."""
    if not fs.is_folder(path):
        yield path
        return
    fs.list_below(path)
    folders, visited = [path], set()
    while folders:
        if (real := fs.real_path(folder := folders.pop())) not in visited:
            visited.add(real)
            inner = sorted((f"{folder}/{name}", kind) for name, kind in fs.entries(folder))
            kinds = {path: kind_at(fs, path) if kind is Kind.LINK else kind for path, kind in inner}
            yield from (path for path, kind in kinds.items() if kind is not Kind.FOLDER)
            folders += [path for path, kind in reversed(kinds.items()) if kind is Kind.FOLDER]


def measure_tree(fs: FileSystem, path: str) -> tuple[int, int]:
    """Return the bytes and the number of files at and below a path."""
    with fs.remembering():
        sizes = fs.concurrency(path, "status").each(
            lambda file: fs.status(file).size_bytes, [*walk_files(fs, path)]
        )
    return sum(sizes), len(sizes)
