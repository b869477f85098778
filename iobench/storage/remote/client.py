"""What a remote file system needs of one bucket or host."""

import errno
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from iobench.core.urls import public
from iobench.storage.base import Kind, Status
from iobench.storage.remote.patience import Patience

FOLDER = Status(Kind.FOLDER, 0, 0)


class Answer(NamedTuple):
    start: int
    data: bytes
    """The range that was asked for, or more, as far as the object reaches."""
    status: Status
    answered_s: float
    """By the server's clock, if it tells."""


def file_status(size_bytes: int, modified_s: float, tag: str) -> Status:
    """Times are whole seconds, so that listings and headers agree. The ETag stands in for an inode."""
    modified_ns = int(modified_s) * 10**9
    return Status(Kind.FILE, size_bytes, modified_ns, modified_ns, 0, zlib.crc32(tag.strip('W/"').encode()))


def absent(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), public(url))


class Client(ABC):
    """Raises `FileNotFoundError` only if the server says that the object does not exist.

    No error has a cause attached, as a library's own may quote a credential.
    """

    patience: Patience
    lists_statuses = True
    """Whether a listing is complete, and tells sizes and versions."""

    @abstractmethod
    def get(self, url: str, start: int, size: int, known: Status | None = None) -> Answer:
        """A negative start counts from the end. `known` is the version that the caller expects."""

    def file_status(self, url: str) -> Status:
        return self.get(url, 0, 1).status

    @abstractmethod
    def status(self, url: str) -> Status: ...

    @abstractmethod
    def entries(self, url: str) -> Iterator[tuple[str, Status]]: ...

    @abstractmethod
    def for_library(self) -> Any:
        """Return an fsspec file system as the user's own code would have it."""

    def files_below(self, url: str) -> dict[str, Status] | None:
        """Return them by relative path, if that is cheaper than listing each folder."""
        return None
