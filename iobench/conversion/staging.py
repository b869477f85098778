"""The folder in which a result is built, with its lock and its journal of finished tasks."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from iobench.conversion.audience import EVERYONE, Audience, may_enter, readers_of, restrict, restrict_all
from iobench.conversion.destination import check_room, is_free
from iobench.core.errors import Error
from iobench.formats.staging_folder import StagingFolder
from iobench.sources.manifest import JOB, PARTIAL_SUFFIX, SIDECAR
from iobench.storage.base import measure_tree
from iobench.storage.local import LOCAL
from iobench.storage.pools import DESCRIPTORS, LIBRARY_HANDLES
from iobench.system.descriptors import sync

# The journal's keys. Work that an earlier release left unfinished has them too, so they cannot change.
FINGERPRINT = "stamp"
SURVEYED, WRITTEN = "described-", "write-"
"""Prefixes, each followed by a number."""


class Journal:
    """A file for each finished task. It is written after the task's data has reached the disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, name: str) -> Any:
        try:
            return json.loads((self._folder / name).read_bytes())
        except (FileNotFoundError, ValueError):  # a crash may have cut it short
            return None

    def put(self, name: str, record: Any) -> None:
        (self._folder / name).write_text(json.dumps(record))

    def forget(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def forget_all(self, prefix: str) -> None:
        for record in self._folder.glob(f"{prefix}*"):
            record.unlink()

    def has_any(self, prefix: str) -> bool:
        return any(self._folder.glob(f"{prefix}*"))


def close_files() -> None:
    """Windows neither renames nor removes an open file, and NFS keeps it. Readers open theirs again."""
    LIBRARY_HANDLES.empty()
    DESCRIPTORS.empty()


class Staging:
    journal: Journal
    _audience = EVERYONE

    def __init__(self, destination: str, suffix: str) -> None:
        self.destination = destination
        self._root = Path(destination + PARTIAL_SUFFIX)
        self._work = self._root / "work"
        self.folder = StagingFolder(str(self._work / f"result{suffix}"), str(self._work / "workshop"), LOCAL)
        self.lease = os.path.join(self.folder.scratch, f"lease-{uuid.uuid4().hex}.tmp")
        self.journal = Journal(self._work / "journal")

    def is_free(self) -> bool:
        """Whether the destination holds nothing but, perhaps, unfinished work."""
        return is_free(self.destination)

    def exists(self) -> bool:
        return self._root.exists()

    def check_room(self, size_bytes: float, files: int) -> None:
        used_bytes, used_files = measure_tree(LOCAL, str(self._root))
        check_room(self.destination, size_bytes - used_bytes, files - used_files)

    @contextlib.contextmanager
    def locked(self) -> Iterator[bool]:
        """Yield whether the mount can lock. The folder outlives an error only if it holds work to resume."""
        import filelock

        self._root.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._root / "lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise Error(
                f"{self.destination}: another conversion is writing it (it holds {lock.lock_file})"
            ) from None
        except (OSError, NotImplementedError):  # no locks on this mount; the caller warns
            pass
        try:
            yield lock.is_locked
        finally:
            if is_spent := not self.journal.has_any(WRITTEN):
                close_files()
                shutil.rmtree(self._work, ignore_errors=True)
            lock.release()  # before removing it, as NFS cannot remove a folder with an open file
            if is_spent:
                with contextlib.suppress(OSError):
                    (self._root / "lock").unlink(missing_ok=True)
                    self._root.rmdir()

    def keep_to(self, audience: Audience) -> None:
        """Let no one else read the work or the result. An empty destination folder's rights apply too."""
        if os.path.isdir(self.destination):
            audience &= readers_of(LOCAL, self.destination, ())
        self._audience = audience
        restrict(str(self._root), audience)
        if (found := may_enter(str(self._root))) & audience != found:
            raise Error(
                f"{self.destination}: its file system cannot keep out users who may not read the source; "
                "convert to another place, or make the source readable for all"
            )

    def end_lease(self) -> None:
        Path(self.lease).unlink(missing_ok=True)

    def begin(self, request: dict[str, Any], fingerprint: str, restart: bool) -> str | None:
        """Keep earlier work only if it is for the same request and source. Return a note if there was any."""
        earlier, note = self.journal.get(JOB), None
        if earlier and self.journal.has_any(WRITTEN) and not restart:
            before = earlier["request"]
            changed = [name for name in request | before if before.get(name) != request.get(name)]
            if changed:
                raise Error(
                    f"{self.destination}: an unfinished conversion had other options ({', '.join(changed)} "
                    "changed); repeat those to resume it, or add --restart to discard it"
                )
            is_same = earlier["source"] == fingerprint
            note = (
                "Resumed unfinished work."
                if is_same
                else "The source has changed, so the work starts afresh."
            )
        job = {"request": request, "source": fingerprint}
        if restart or earlier != job:
            self.clear()
        self._start(job)
        return note

    def _start(self, job: dict[str, Any]) -> None:
        for folder in (self._work / "journal", Path(self.folder.scratch)):
            folder.mkdir(parents=True, exist_ok=True)
        for leftover in Path(self.folder.scratch).glob("*.tmp"):
            leftover.unlink(missing_ok=True)
        if self.journal.get(JOB) is None:
            self.journal.put(JOB, job)
        Path(self.lease).touch()

    def discard_tasks(self) -> None:
        self.journal.forget_all(WRITTEN)
        close_files()
        if os.path.isdir(self.folder.result):
            shutil.rmtree(self.folder.result)
        Path(self.folder.result).unlink(missing_ok=True)

    def clear(self) -> None:
        close_files()
        # The journal goes first, so that no record outlives its data.
        for folder in (self._work / "journal", self._work):
            if folder.exists():
                shutil.rmtree(folder)

    def publish(self) -> None:
        """Move the index into place, and then the result, so that it appears whole or not at all."""
        if not is_free(self.destination):
            raise Error(
                f"{self.destination}: appeared during the conversion; move it and run the command again"
            )
        if os.path.isdir(self.destination):  # an empty folder beside the index would open as the result
            os.rmdir(self.destination)
        staged_index, index = f"{self.folder.result}.{SIDECAR}", f"{self.destination}.{SIDECAR}"
        close_files()
        restrict_all(self.folder.result, self._audience)
        if os.path.exists(staged_index):
            restrict(staged_index, self._audience)
            os.replace(staged_index, index)
        elif os.path.exists(index):  # left by an earlier result of this name
            os.remove(index)
        os.rename(self.folder.result, self.destination)
        sync(os.path.dirname(self.destination))
        self.clear()
