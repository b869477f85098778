"""Any storage that fsspec has a driver for."""

import datetime
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from iobench.core.errors import Error, FileChangedError, UnavailableError
from iobench.core.urls import public, redacted
from iobench.storage.base import Kind, Status
from iobench.storage.overlap import taking_turns
from iobench.storage.remote.client import (
    FOLDER,
    Answer,
    Client,
    PassingError,
    absent,
    file_status,
    persistently,
)
from iobench.system.descriptors import after_fork
from iobench.system.forks import READING

T = TypeVar("T")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_TIMES = ("LastModified", "last_modified", "mtime", "updated", "created")
_TAGS = ("ETag", "etag", "generation", "blob_id")
_ATTEMPTS = 3  # drivers try several times themselves
_NO_BUCKET = ("specified bucket", "specified container")
_ON_RIGHTS = "check the credentials, and that they may list the bucket as well as read it"
_SECRET_VARIABLES = ("KEY", "SECRET", "TOKEN", "CONNECTION_STRING")


def _forget_event_loop() -> None:
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()


after_fork(_forget_event_loop)


def _status(info: Mapping[str, Any]) -> Status:
    if info["type"] == "directory":
        return FOLDER
    modified = next(filter(None, map(info.get, _TIMES)), 0)
    tag = next(filter(None, map(info.get, _TAGS)), modified)
    if isinstance(modified, str):
        modified = datetime.datetime.fromisoformat(modified)
    modified_s = modified.timestamp() if isinstance(modified, datetime.datetime) else modified
    return file_status(int(info["size"]), modified_s, str(tag))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from () if "endpoint" in name or "region" in name else _texts_in(inner)
    elif isinstance(value, str):
        yield value


class DriverClient(Client):
    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        self._address, self._options = address, options
        # A parent's is kept, as closing it would wait for an event loop that the fork left behind.
        self._file_systems: dict[int, Any] = {}

    @property
    def file_system(self) -> Any:
        with taking_turns(self):
            if (process := os.getpid()) not in self._file_systems:
                self._file_systems[process] = self._new_file_system()
        return self._file_systems[process]

    def _new_file_system(self) -> Any:
        import fsspec

        protocol = self._address.partition("://")[0]
        try:
            made = fsspec.url_to_fs(self._address, **{**self._options, "skip_instance_cache": True})[0]
        except ImportError as error:
            advice = f"pip install {_PACKAGES[protocol]}" if protocol in _PACKAGES else str(error)
            reason = f"{protocol}:// needs its fsspec driver: {advice}"
        except Exception as error:
            reason = self._reason(error)
        else:
            made.dircache.use_listings_cache = False
            return made
        raise UnavailableError(f"{public(self._address)}: {reason}")

    def _reason(self, error: Exception) -> str:
        text = redacted(str(error) or type(error).__name__)
        variables = (value for name, value in os.environ.items() if any(map(name.count, _SECRET_VARIABLES)))
        for secret in map(str.strip, (*_texts_in(self._options), *variables)):
            text = text.replace(secret, "...") if len(secret) > 3 else text
        return text

    def ask(self, url: str, question: Callable[[Any], T]) -> T:
        file_system = self.file_system

        def attempt(number: int) -> T:
            failure: Exception
            try:
                with READING:
                    return question(file_system)
            except (Error, PassingError):
                raise
            except Exception as error:
                reason = self._reason(error)
                if any(word in reason for word in _NO_BUCKET):
                    failure = UnavailableError(f"{public(self._address)}: there is no such bucket")
                elif isinstance(error, FileNotFoundError | NotADirectoryError):
                    failure = absent(url)
                elif isinstance(error, PermissionError):
                    failure = UnavailableError(f"{public(url)}: {reason}; {_ON_RIGHTS}")
                elif isinstance(error, TypeError | NotImplementedError) or "Parameter validation" in reason:
                    failure = UnavailableError(f"{public(url)}: {reason}")
                elif "Credential" in type(error).__name__:
                    failure = UnavailableError(
                        f"{public(url)}: {reason}; a public bucket needs the option anon"
                    )
                else:
                    failure = PassingError(reason)
            raise failure

        return persistently(url, attempt, _ATTEMPTS)

    def get(self, url: str, start: int, size: int, known: Status | None = None) -> Answer:
        """Drivers do not say which version they read, so it is asked for on both sides of the read."""
        before = known or self.status(url)
        if before.kind is not Kind.FILE:
            raise ValueError("is not a regular file")
        first = max(0, before.size_bytes + start) if start < 0 else start
        end = min(before.size_bytes, first + size)

        def read(file_system: Any) -> bytes:
            try:
                data: bytes = file_system.cat_file(url, start=first, end=end) if first < end else b""
            finally:
                if self.status(url) != before:
                    raise FileChangedError(f"{public(url)}: was replaced while it was being read")
            if len(data) != max(0, end - first):
                raise PassingError("its body was cut short")
            return data

        return Answer(first, self.ask(url, read), before, time.time())

    def status(self, url: str) -> Status:
        return _status(self.ask(url, lambda file_system: file_system.info(url)))

    file_status = status

    def _relative(self, url: str, infos: Any) -> Iterator[tuple[str, Status]]:
        prefix = self.file_system._strip_protocol(url).strip("/") + "/"
        for info in infos:
            name = info["name"].lstrip("/")
            is_marker = name.endswith("/") and info["type"] != "directory"  # as consoles make for folders
            if name.startswith(prefix) and name != prefix and not is_marker:
                yield name.removeprefix(prefix).rstrip("/"), _status(info)

    def entries(self, url: str) -> Iterator[tuple[str, Status]]:
        return self._relative(url, self.ask(url, lambda file_system: file_system.ls(url, detail=True)))

    def files_below(self, url: str) -> dict[str, Status] | None:
        """fsspec's own `find` passes over each folder that it fails to list."""
        if "_find" not in vars(type(self.file_system)):
            return None
        found = self.ask(url, lambda file_system: file_system.find(url, detail=True))
        return {name: status for name, status in self._relative(url, found.values()) if status is not FOLDER}
