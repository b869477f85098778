"""Building a result in a bucket, which has no rename and no lock.

The result is written where it belongs. The journal inside it marks it unfinished, and is removed last.
"""

import contextlib
import json
import uuid
from collections.abc import Iterator
from typing import Any

from iobench.conversion.staging import WRITTEN, Journal, Staging
from iobench.core.errors import Error
from iobench.core.urls import address
from iobench.formats.staging_folder import BucketFolder
from iobench.sources.manifest import JOB, PARTIAL_SUFFIX
from iobench.storage.base import as_file
from iobench.storage.overlap import overlap
from iobench.storage.remote.file_system import UrlFileSystem
from iobench.system.signals import remove_temporary_folders

_LEASE = "lease-"


class _BucketJournal(Journal):
    """Its records are read once, as each is a request."""

    def __init__(self, fs: UrlFileSystem, folder: str) -> None:
        self._fs, self._prefix = fs, f"{folder}/"
        self.records: dict[str, bytes] = {}

    def load(self) -> None:
        paths = self._fs.files_in(self._prefix[:-1])
        contents = overlap(lambda path: as_file(self._fs.open(path)).read(), paths)
        self.records = {path.removeprefix(self._prefix): content for path, content in zip(paths, contents)}

    def get(self, name: str) -> Any:
        return json.loads(self.records.get(name, b"null"))

    def put(self, name: str, record: Any) -> None:
        self._fs.write(self._prefix + name, content := json.dumps(record).encode())
        self.records[name] = content

    def forget(self, *names: str) -> None:
        self._fs.remove([self._prefix + name for name in names if self.records.pop(name, None)])

    def forget_all(self, prefix: str) -> None:
        self.forget(*(name for name in self.records if name.startswith(prefix) and name != JOB))

    def has_any(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.records)


class BucketStaging(Staging):
    """A second conversion takes over: it removes the lease of the first, which then stops."""

    journal: _BucketJournal

    def __init__(self, fs: UrlFileSystem, destination: str) -> None:
        self._fs, self.destination, self._records = fs, destination, f"{destination}/{PARTIAL_SUFFIX}"
        self._lease_name = _LEASE + uuid.uuid4().hex
        self.lease = f"{self._records}/{self._lease_name}"
        self.folder = BucketFolder(destination, self.lease, fs)  # its temporaries are named after the lease
        self.journal = _BucketJournal(fs, self._records)
        self._has_finished = self._has_left = False
        self._earlier_leases: list[str] = []

    def is_free(self) -> bool:
        is_bucket = self.destination == address(self.destination)
        if self.exists() or self._fs.find(self.destination) is None:
            return True
        return is_bucket and not any(self._fs.entries(self.destination))

    def exists(self) -> bool:
        return self._fs.is_file(f"{self._records}/{JOB}")

    def check_room(self, size_bytes: float, files: int) -> None:
        """A bucket does not fill up."""

    @contextlib.contextmanager
    def locked(self) -> Iterator[bool]:
        self.journal.load()
        self._earlier_leases = [name for name in self.journal.records if name.startswith(_LEASE)]
        try:
            yield True
        finally:  # the workers have ended by now, so nothing appears behind the clean-up
            remove_temporary_folders(f"iobench-{self._lease_name}-")
            with contextlib.suppress(Error):  # so as not to hide the error that ended the work
                if self._has_left and not self.journal.has_any(WRITTEN):
                    self.clear()
                    self.journal.forget(JOB)
                if self._has_left or self._has_finished:
                    self._fs.end_uploads(self.destination)

    def end_lease(self) -> None:
        with contextlib.suppress(Error):
            if self.journal.get(self._lease_name) and self._fs.is_file(self.lease):
                self.journal.forget(self._lease_name)
                self._has_left = True

    def _start(self, job: dict[str, Any]) -> None:
        for name in self._earlier_leases:  # of a conversion that was killed, or is being taken over
            remove_temporary_folders(f"iobench-{name}-")
        self.journal.put(JOB, job)
        self.journal.forget_all(_LEASE)
        self.journal.put(self._lease_name, True)

    def discard_tasks(self) -> None:
        self.journal.forget_all(WRITTEN)
        if self.journal.get(JOB):  # otherwise the files there are someone else's
            files = self._fs.files_in(self.destination)
            self._fs.remove([file for file in files if not file.startswith(f"{self._records}/")])

    def clear(self) -> None:
        self.journal.forget_all("")
        self.discard_tasks()

    def publish(self) -> None:
        if not self._fs.is_file(self.lease):
            raise Error(f"{self.destination}: another conversion has taken it over")
        self.journal.load()
        self.journal.forget_all("")
        self.journal.forget(JOB)
        self._has_finished = True
