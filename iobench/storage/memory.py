"""Files in a dict: the smallest file system. The conformance suite reads every format through it."""

import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass

from iobench.core.errors import FileChangedError
from iobench.storage.base import Blob, FileSystem, Kind, Status


@dataclass
class MemoryFileSystem(FileSystem):
    files: dict[str, bytes]

    def open(self, path: str, *, fetch_header: bool = False) -> Blob:
        if self.status(path).kind is Kind.FOLDER:
            raise ValueError("is not a regular file")
        return MemoryBlob(self, path)

    def status(self, path: str) -> Status:
        if path in self.files:
            return Status(Kind.FILE, len(self.files[path]), 0)
        if any(self.entries(path)):
            return Status(Kind.FOLDER, 0, 0)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def entries(self, folder: str) -> Iterator[tuple[str, Kind]]:
        prefix = f"{folder.rstrip('/')}/"
        parts = (path.removeprefix(prefix).partition("/") for path in self.files if path.startswith(prefix))
        return iter({name: Kind.FOLDER if rest else Kind.FILE for name, _, rest in parts}.items())


class MemoryBlob(Blob):
    fs: MemoryFileSystem

    def __init__(self, fs: MemoryFileSystem, path: str) -> None:
        self.fs, self.path, self._data = fs, path, fs.files[path]
        self.size_bytes, self.version = len(self._data), (hash(self._data),)

    def head(self, size: int, offset: int = 0) -> bytes:
        return self._data[offset : offset + size]

    def check(self) -> None:
        if self.fs.files.get(self.path) is not self._data:
            raise FileChangedError(f"{self.path}: was changed while it was being read")
