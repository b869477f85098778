"""Any storage that fsspec has a driver for."""

import datetime
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from iobench.core.errors import Error, FileChangedError, UnavailableError
from iobench.core.urls import public
from iobench.storage.base import Kind, Status
from iobench.storage.remote.client import FOLDER, Answer, Client, file_status
from iobench.storage.remote.connections import Connections
from iobench.storage.remote.failures import meaning
from iobench.storage.remote.patience import PassingError, Patience
from iobench.system.forks import READING

T = TypeVar("T")
_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs"), "adlfs"),
    **dict.fromkeys(("sftp", "ssh"), "paramiko"),
    "hf": "huggingface_hub",
}
_TIMES = ("LastModified", "last_modified", "mtime", "updated", "created")
_TAGS = ("ETag", "etag", "generation", "blob_id")
_DEADLINES_S, _SLOWEST_BYTES_PER_S = (5, 10, 20, 60, 300), 64 * 1024


def status_of(info: Mapping[str, Any]) -> Status:
    if info["type"] == "directory":
        return FOLDER
    if info["type"] != "file":
        return Status(Kind.LINK if "link" in info["type"] else Kind.SPECIAL, 0, 0)
    modified = next(filter(None, map(info.get, _TIMES)), 0)
    tag = next(filter(None, map(info.get, _TAGS)), modified)
    if isinstance(modified, str):
        modified = datetime.datetime.fromisoformat(modified)
    modified_s = modified.timestamp() if isinstance(modified, datetime.datetime) else modified
    return file_status(int(info["size"]), modified_s, str(tag))


def call(file_system: Any, deadline_s: float | None, method: str, *arguments: Any, **options: Any) -> Any:
    """A driver's own time-out lets an answer trickle for ever. Only an async one can be given a deadline."""
    if not file_system.async_impl:
        return getattr(file_system, method)(*arguments, **options)
    from fsspec.asyn import sync

    coroutine = getattr(file_system, f"_{method}")
    return sync(file_system.loop, coroutine, *arguments, timeout=deadline_s, **options)


class DriverClient(Client):
    is_thread_safe = False

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        self._address, self._options, self.patience = address, options, Patience()
        self._connections = Connections(self._connect, is_thread_safe=self.is_thread_safe)
        self._for_library = Connections(self._new_file_system, is_thread_safe=True)

    def _new_file_system(self) -> Any:
        import fsspec
        from fsspec.dircache import DirCache

        protocol = self._address.partition("://")[0]
        try:
            made = fsspec.url_to_fs(self._address, **{**self._options, "skip_instance_cache": True})[0]
        except ImportError as error:
            advice = f"pip install {_PACKAGES[protocol]}" if protocol in _PACKAGES else str(error)
        else:
            if isinstance(made.dircache, DirCache):
                made.dircache.use_listings_cache = False
            return made
        raise UnavailableError(f"{public(self._address)}: {protocol}:// needs its fsspec driver: {advice}")

    def _connect(self) -> Any:
        return self._new_file_system()

    def for_library(self) -> Any:
        with self._for_library.lent() as file_system:
            return file_system

    def ask_once(self, url: str, question: Callable[[Any], T]) -> T:
        try:
            with self._connections.lent() as file_system, READING:
                return question(file_system)
        except (Error, PassingError):
            raise
        except Exception as error:
            failure = meaning(url, error, self._options)
        raise failure

    def ask(self, url: str, question: Callable[[Any], T]) -> T:
        return self.patience.persistently(url, lambda number: self.ask_once(url, question))

    def deadline_s(self, attempt: int, size: int) -> float | None:
        """The first contact has none, as it may have to find credentials."""
        if not self.patience.has_answered:
            return None
        return _DEADLINES_S[min(attempt, len(_DEADLINES_S) - 1)] + size / _SLOWEST_BYTES_PER_S

    def _file_status(self, file_system: Any, url: str, deadline_s: float | None) -> Status:
        return status_of(call(file_system, deadline_s, "info", url))

    def _read(self, file_system: Any, url: str, start: int, end: int, deadline_s: float | None) -> bytes:
        data: bytes = call(file_system, deadline_s, "cat_file", url, start=start, end=end)
        return data

    def get(self, url: str, start: int, size: int, known: Status | None = None) -> Answer:
        return self._get_version(url, start, size, known or self.file_status(url), is_fresh=known is None)

    def _get_version(self, url: str, start: int, size: int, before: Status, *, is_fresh: bool) -> Answer:
        """Drivers do not say which version they read, so it is asked for on both sides of the read."""
        if before.kind is not Kind.FILE:
            raise ValueError("is not a regular file")
        first = max(0, before.size_bytes + start) if start < 0 else start
        end = max(first, min(before.size_bytes, first + size))
        # A whole file comes in one answer, so of one version. Asking for a byte more shows if it has grown.
        is_whole = is_fresh and end - first == before.size_bytes

        def read(file_system: Any, deadline_s: float | None) -> bytes:
            data, failure = b"", None
            try:
                data = self._read(file_system, url, first, end + is_whole, deadline_s) if first < end else b""
            except (OSError, ValueError) as error:  # such as a range that the new version lacks
                if isinstance(meaning(url, error, {}), PassingError):
                    raise
                failure = error
            is_complete = failure is None and len(data) == end - first
            if not (is_whole and is_complete) and self._file_status(file_system, url, deadline_s) != before:
                raise FileChangedError(f"{public(url)}: was replaced while it was being read")
            if not is_complete:
                raise failure or PassingError("it sent another range than was asked for")
            return data

        def attempt(number: int) -> bytes:
            deadline_s = self.deadline_s(number, end - first)
            return self.ask_once(url, lambda file_system: read(file_system, deadline_s))

        return Answer(first, self.patience.persistently(url, attempt), before, time.time())

    def file_status(self, url: str) -> Status:
        def attempt(number: int) -> Status:
            deadline_s = self.deadline_s(number, 0)
            return self.ask_once(url, lambda file_system: self._file_status(file_system, url, deadline_s))

        return self.patience.persistently(url, attempt)

    def status(self, url: str) -> Status:
        return status_of(self.ask(url, lambda file_system: file_system.info(url)))

    def _list(self, file_system: Any, url: str) -> Any:
        return file_system.ls(url, detail=True)

    def _listed(self, url: str, list_: Callable[[Any, str], Any]) -> Iterator[tuple[str, Status]]:
        top, infos = self.ask(url, lambda driver: (driver._strip_protocol(url), list_(driver, url)))
        prefix = f"{top.rstrip('/')}/".lstrip("/")
        for info in infos:
            name = info["name"].lstrip("/")
            is_marker = name.endswith("/") and info["type"] != "directory"  # as consoles make for folders
            if name.startswith(prefix) and not is_marker:
                yield name.removeprefix(prefix).rstrip("/"), status_of(info)

    def entries(self, url: str) -> Iterator[tuple[str, Status]]:
        """A key `a//b` shows in `a` as a folder without a name. What that holds is listed as `/b`."""
        for name, status in self._listed(url, self._list):
            if name:
                yield name, status
                continue
            for path, inner in (self.files_below(url) or {}).items():
                if path.startswith("/"):
                    below = path.lstrip("/").partition("/")[2]
                    yield (path[: -len(below) - 1], FOLDER) if below else (path, inner)

    def files_below(self, url: str) -> dict[str, Status] | None:
        """fsspec's own `find` passes over each folder that it fails to list."""
        from fsspec.asyn import AsyncFileSystem
        from fsspec.registry import get_filesystem_class

        own_find = getattr(get_filesystem_class(url.partition("://")[0]), "_find", AsyncFileSystem._find)
        if own_find is AsyncFileSystem._find:
            return None
        found = self._listed(url, lambda file_system, url: file_system.find(url, detail=True).values())
        return {name: status for name, status in found if status is not FOLDER}

    def end_uploads(self, url: str) -> None:
        """Discard the parts of uploads below a folder that were never completed."""
