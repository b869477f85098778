"""Where a result is built: in a folder that is renamed when it is done, or straight in a bucket."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from iobench.core.urls import base_name, join
from iobench.formats.checksums import file_checksum
from iobench.storage.base import FileSystem
from iobench.storage.eviction import evict
from iobench.storage.overlap import PendingCall
from iobench.storage.remote.file_system import UrlFileSystem
from iobench.system.descriptors import sync

_SMALL_UPLOAD_BYTES, _UPLOADS_IN_FLIGHT = 2**21, 32


@dataclass(frozen=True)
class StagingFolder:
    result: str
    """The path at which the result is built."""
    scratch: str
    """A folder on the same storage for files that are not part of the result."""
    fs: FileSystem

    def path(self, name: str) -> str:
        return join(self.result, name) if name else self.result

    @contextlib.contextmanager
    def creating(self, path: str) -> Iterator[str]:
        """Yield a temporary path that becomes `path`, so that a task which runs twice does no harm."""
        temporary = os.path.join(self.scratch, f"{uuid.uuid4().hex}.tmp")
        try:
            yield temporary
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(temporary, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(temporary)

    @contextlib.contextmanager
    def creating_by_library(self, path: str) -> Iterator[str]:
        """C libraries hide a full disk. Appending a block, and removing it again, raises the real error."""
        with self.creating(path) as temporary:
            try:
                yield temporary
            finally:
                with open(temporary, "ab") as stream:
                    size_bytes = stream.tell()
                    stream.write(bytes(4096))
                    stream.truncate(size_bytes)

    def checksum(self, path: str) -> int:
        """Of a file that this task has created."""
        return file_checksum(path)

    def remove(self, path: str) -> None:
        """Remove a file or a folder, if it is there."""
        if os.path.isdir(path):
            shutil.rmtree(path, ignore_errors=True)
        elif os.path.lexists(path):
            os.remove(path)

    def flush(self) -> None:
        """Wait until every file created so far is in place."""

    def make_durable(self, paths: list[str]) -> None:
        """Sync files and the folders that name them, then evict them so that the check reads the disk."""
        folders, top = set(), os.path.dirname(self.result)
        for path in paths:
            sync(path)
            while (path := os.path.dirname(path)).startswith(top) and path not in folders:
                folders.add(path)
        for folder in folders:
            sync(folder)
        evict(paths, sync=False)


@dataclass(frozen=True)
class BucketFolder(StagingFolder):
    """Each object is made in the temporary folder, and uploaded whole. Each task needs its own copy."""

    fs: UrlFileSystem
    _checksums: dict[str, int] = field(default_factory=dict, init=False)
    _uploads: deque[PendingCall[None]] = field(default_factory=deque, init=False)

    @contextlib.contextmanager
    def creating(self, path: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix=f"iobench-{base_name(self.scratch)}-") as folder:
            yield (temporary := f"{folder}/object")
            self._checksums[path] = file_checksum(temporary)
            if os.path.getsize(temporary) > _SMALL_UPLOAD_BYTES:
                self.fs.upload(temporary, path)
                return
            with open(temporary, "rb") as stream:
                self._uploads.append(PendingCall(self.fs.write, path, stream.read()))
        if len(self._uploads) >= _UPLOADS_IN_FLIGHT:
            self._uploads.popleft().result()

    def checksum(self, path: str) -> int:
        return self._checksums.pop(path)

    def remove(self, path: str) -> None:
        self.fs.remove(self.fs.files_in(path))

    def flush(self) -> None:
        for upload in self._uploads:  # wait for all before raising, so that none outlives the error
            upload.run()
            upload.wait()
        while self._uploads:
            self._uploads.popleft().result()

    def make_durable(self, paths: list[str]) -> None:
        self.flush()

    def __reduce__(self) -> tuple[object, ...]:
        return BucketFolder, (self.result, self.scratch, self.fs)
