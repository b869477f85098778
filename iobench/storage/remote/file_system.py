"""The file system for URLs. The paths that it hands out hold no logins or signatures."""

import contextlib
import copy
import functools
import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from iobench.core.errors import FileChangedError, UnavailableError, UsageError
from iobench.core.urls import absolute, address, is_url, parents, public, split_query, without_dots
from iobench.storage.base import Blob, FileSystem, Kind, Sizes, Starts, Status, walk_files
from iobench.storage.fetched import Fetched, pieces
from iobench.storage.local import LOCAL
from iobench.storage.overlap import overlap, taking_turns
from iobench.storage.pools import READ_AHEAD_BYTES, Slot
from iobench.storage.remote.access import Access
from iobench.storage.remote.access import StorageOptions as StorageOptions
from iobench.storage.remote.client import FOLDER, Answer, Client, absent
from iobench.storage.remote.driver import DriverClient
from iobench.storage.remote.file_servers import FtpClient, SftpClient
from iobench.storage.remote.google import GoogleClient
from iobench.storage.remote.hub import HubClient
from iobench.storage.remote.patience import RefusedError
from iobench.storage.remote.s3 import S3Client
from iobench.storage.remote.web import WebClient

SMALL_OBJECT_BYTES = 512 * 1024
"""Up to this size, a second request costs more than the bytes that the first could have brought along."""
_MOST_OPENING_BYTES = 4 * 2**20
_BLOCK_BYTES = 64 * 1024
_MOST_AHEAD_BYTES = 8 * 2**20
# A request costs about as much CPU time as receiving this much.
_GAP_BYTES, _PIECE_BYTES = 128 * 1024, 2 * 2**20
_KEPT_ANSWERS = 4
_CLOCK_MARGIN_S = 2
_CLIENTS: dict[str, Callable[[str, StorageOptions], Client]] = {
    **dict.fromkeys(("http", "https"), WebClient),
    **dict.fromkeys(("s3", "s3a"), S3Client),
    **dict.fromkeys(("gs", "gcs"), GoogleClient),
    **dict.fromkeys(("sftp", "ssh"), SftpClient),
    "ftp": FtpClient,
    "hf": HubClient,
}
_SETTINGS = re.compile(r"AWS_|HF_|SSL_CERT_|.*_(PROXY|CA_BUNDLE)$", re.I)


@functools.lru_cache(maxsize=256)
def _client(place: str, options: StorageOptions, environment: bytes) -> Client:
    return _CLIENTS.get(place.partition(":")[0], DriverClient)(place, options)


def _environment() -> bytes:
    settings = sorted(entry for entry in os.environ.items() if _SETTINGS.match(entry[0]))
    return hashlib.sha256(repr(settings).encode()).digest()


def _add(listing: dict[str, Status], folder: str, name: str, status: Status) -> None:
    """An empty object with a folder's name only marks that folder."""
    if name in (".", ".."):  # they would pass for hidden files
        raise UnavailableError(f"{folder}: has keys with {name!r} as a folder's name; rename them")
    other = listing.setdefault(name, status)
    if (other is FOLDER) != (status is FOLDER):
        if other.size_bytes or status.size_bytes:
            raise UnavailableError(f"{folder}/{name}: is both an object and a folder; rename one of them")
        listing[name] = FOLDER


class UrlFileSystem(FileSystem):
    """It asks only the addresses that were admitted. Paths that are no URLs are local, as lists mix both."""

    is_remote = True

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self._access = Access(StorageOptions(options or {}))
        self._signed: dict[str, str] = {}
        self.source = ""
        """The path that the file system was made for."""
        self._answering: Collection[str] = ()
        """Addresses that answered the parent process, so that a failure is an outage and not a typo."""
        self._clients: dict[str, Client] = {}
        self._listings: dict[str, dict[str, Status]] = {}
        self._listed_below: set[str] = set()
        self._remembering = self._small_lead = 0
        self.newest_s, self.absences = 0.0, 0
        """The latest time of change among the objects that were read, and how many were not there."""

    def __reduce__(self) -> tuple[Any, ...]:
        answering = {place for place, client in self._clients.copy().items() if client.patience.has_answered}
        state = {
            "_access": self._access,
            "_signed": self._signed,
            "_answering": {*answering, *self._answering},
        }
        return UrlFileSystem, (), state

    def admit(self, url: str, *, is_given: bool = False) -> str:
        """Return the path by which a URL is known from now on. It is from a list, unless the user gave it."""
        path = public(url)
        (self._access.given if is_given else self._access.listed).add(address(path))
        if path != url and self._signed.setdefault(path, url) != url:
            stem, suffix = posixpath.splitext(path)  # only the query tells them apart
            path = f"{stem}~{hashlib.sha256(url.encode()).hexdigest()[:12]}{suffix}"
            self._signed[path] = url
        if is_given and address(url) != address(path):  # a login also serves for a file's neighbours
            self._signed.setdefault(address(path), address(url))
        return path

    def _reach(self, path: str) -> tuple[Client, str]:
        """Return the client for a path, and the URL. A folder's signature serves for all below it."""
        url = path = path.rstrip("/")
        if self._signed and (known := next(filter(self._signed.get, (path, *parents(path))), None)):
            base, query = split_query(self._signed[known])
            url = base + path[len(known) :] + query
        if (client := self._clients.get(place := address(url))) is None:
            with taking_turns(self):
                client = _client(place, self._access.options_for(public(place)), _environment())
            client.patience.has_answered |= place in self._answering
            self._clients[place] = client
        return client, without_dots(url)

    def get(self, path: str, start: int, size: int, known: Status | None = None) -> Answer:
        client, url = self._reach(path)
        try:
            answer = client.get(url, start, size, known)
        except FileNotFoundError:
            self.absences += 1
            raise
        self.newest_s = max(self.newest_s, answer.status.modified_ns / 1e9 or answer.answered_s)
        return answer

    def open(self, path: str, *, fetch_header: bool = False) -> Blob:
        if not is_url(path):
            return LOCAL.open(path, fetch_header=fetch_header)
        blob = self.open_at(path, 0, SMALL_OBJECT_BYTES if self._small_lead >= 0 else _BLOCK_BYTES)
        if blob.size_bytes > _BLOCK_BYTES:
            self._small_lead = max(
                -8, min(8, self._small_lead + (1 if blob.size_bytes <= SMALL_OBJECT_BYTES else -1))
            )
        return blob

    def open_at(self, path: str, offset: int, size: int) -> Blob:
        if not is_url(path):
            return LOCAL.open(path)
        self._remembered(path)
        return RemoteBlob(self, path, offset, size if offset < 0 else max(1, min(size, _MOST_OPENING_BYTES)))

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        self._remembering += 1
        try:
            yield
        finally:
            self._remembering -= 1
            if not self._remembering:
                self._listings, self._listed_below = {}, set()

    def _remembered(self, path: str) -> Status | None:
        """Raise if a listing shows that nothing is there."""
        if not (listings := self._listings):
            return None
        if listings.get(inner := without_dots(path.rstrip("/"))):
            return FOLDER
        for depth, folder in enumerate(parents(inner)):
            if (listing := listings.get(folder)) is not None:
                status = listing.get(inner[len(folder) + 1 :])
                if status is None or (depth and status.kind is Kind.FILE):
                    raise absent(path)
                return None if depth or status.kind is Kind.LINK else status
            inner = folder
        return None

    def status(self, path: str) -> Status:
        if not is_url(path):
            return LOCAL.status(path)
        client, url = self._reach(path)
        if (status := self._remembered(path)) is None:
            status = client.status(url)
            if status is FOLDER and self._remembering and client.lists_statuses:
                self.entries(path)  # it is about to be asked what it holds
        return status

    def is_file(self, path: str) -> bool:
        if not is_url(path):
            return LOCAL.is_file(path)
        client, url = self._reach(path)
        try:
            return (self._remembered(path) or client.file_status(url)).kind is Kind.FILE
        except FileNotFoundError:
            return False

    def is_optional_file(self, path: str) -> bool:
        """A server that shows no listings may refuse every name but those that it has."""
        try:
            return self.is_file(path)
        except RefusedError:
            return False

    def entries(self, folder: str) -> Iterator[tuple[str, Kind]]:
        if not is_url(folder):
            return LOCAL.entries(folder)
        if (listing := self._listings.get(folder := folder.rstrip("/"))) is None:
            client, url = self._reach(folder)
            listing = {}
            for name, status in client.entries(url):
                _add(listing, folder, name, status)
            if self._remembering and client.lists_statuses:
                self._listings[folder] = listing
        if folder == self.source and (odd := next((name for name in listing if name[0] == "/"), None)):
            # As a key, that name would be an absolute path.
            raise UnavailableError(f"{folder}/{odd}: has // directly below the folder; rename it")
        return ((name, status.kind) for name, status in listing.items())

    def list_below(self, folder: str) -> None:
        folder = folder.rstrip("/")
        if not (self._remembering and is_url(folder)) or self._listed_below & {folder, *parents(folder)}:
            return
        client, url = self._reach(folder)
        if not (client.lists_statuses and self.is_folder(folder)):
            return
        if (files := client.files_below(url)) is None:
            return
        listings: dict[str, dict[str, Status]] = {folder: {}}
        for name, status in files.items():
            path = f"{folder}/{name}"
            for above in parents(path):
                is_known = above in listings
                _add(listings.setdefault(above, {}), above, path[len(above) + 1 :], status)
                if is_known:
                    break
                path, status = above, FOLDER
        self._listings.update(listings)
        self._listed_below.add(folder)

    def is_link(self, path: str) -> bool:
        return not is_url(path) and LOCAL.is_link(path)

    def real_path(self, path: str) -> str:
        return path if is_url(path) else LOCAL.real_path(path)

    def local_path(self, path: str) -> str | None:
        return None if is_url(path) else path

    def write(self, path: str, contents: bytes) -> None:
        self.driver(path).ask(path, lambda file_system: file_system.pipe_file(path, contents))

    def upload(self, file: str, path: str) -> None:
        self.driver(path).ask(path, lambda file_system: file_system.put_file(file, path))

    def remove(self, paths: Sequence[str]) -> None:
        def remove_one(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # `rm` would take a name with brackets for a pattern
                self.driver(path).ask(path, lambda file_system: file_system.rm_file(path))

        overlap(remove_one, paths)

    def end_uploads(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # a server may not know of such uploads
            self.driver(folder).end_uploads(folder)

    def files_in(self, folder: str) -> list[str]:
        with self.remembering():
            return list(walk_files(self, folder)) if self.is_folder(folder) else []

    def for_library(self, path: str) -> tuple[Any, str]:
        """Return an fsspec file system and the URL in it, as a library would be given them."""
        client, url = self._reach(path)
        return client.for_library(), url

    @property
    def has_secrets(self) -> bool:
        return bool(self._access.options or self._signed)

    def driver(self, path: str) -> DriverClient:
        client = self._reach(path)[0]
        if not isinstance(client, DriverClient):
            raise UsageError(f"{path}: a web server cannot be written to")
        return client


class RemoteBlob(Slot[tuple[Answer, ...]], Blob):
    """One version of an object. Every answer states its version, so the bytes of two never mix.

    The last answers are kept for parsing the header, and handed on to the first fetch.
    """

    fs: UrlFileSystem
    is_mappable = False

    def __init__(self, fs: UrlFileSystem, path: str, start: int, size: int) -> None:
        self.fs, self.path, self.value = fs, path, None
        self._absences = fs.absences
        answer = fs.get(path, start, size)
        self._status, self._confirmed_s = answer.status, answer.answered_s
        self.size_bytes, self.version = answer.status.size_bytes, answer.status[1:]
        self._comes_whole = len(answer.data) > size
        """Whether the server sends all of it for any range."""
        self._keep(answer)

    def _keep(self, answer: Answer) -> None:
        READ_AHEAD_BYTES.admit(self, len(answer.data))
        self.value = (answer, *(self.value or ())[: _KEPT_ANSWERS - 1])

    def _get(self, offset: int, size: int) -> Answer:
        try:
            answer = self.fs.get(self.path, offset, size, self._status)
        except FileNotFoundError:
            answer = None
        if answer is None or answer.status != self._status:
            raise FileChangedError(f"{self.path}: was replaced or removed while it was being read")
        return answer

    def _kept(self, offset: int, size: int) -> Answer | None:
        for answer in self.value or ():
            if answer.start <= offset and offset + size <= answer.start + len(answer.data):
                return answer
        return None

    def _read_piece(self, offset: int, size: int) -> bytes:
        answer = self._kept(offset, size) or self._get(offset, size)
        return answer.data[offset - answer.start : offset - answer.start + size]

    def head(self, size: int, offset: int = 0) -> bytes:
        if (size := min(size, self.size_bytes - offset)) <= 0:
            return b""
        if size > _PIECE_BYTES and not self._kept(offset, size):
            return self._fetched([offset], size).head(size, offset)
        if (answer := self._kept(offset, size)) is None:
            before = self._kept(offset - 1, 1)  # a sequential reader gets a growing read-ahead
            ahead = min(4 * len(before.data), _MOST_AHEAD_BYTES) if before else 0
            self._keep(answer := self._get(offset, max(size, ahead, _BLOCK_BYTES)))
        return answer.data[offset - answer.start : offset - answer.start + size]

    def _fetched(self, starts: Starts, sizes: Sizes) -> Fetched:
        limits = (self.size_bytes, self.size_bytes) if self._comes_whole else (_GAP_BYTES, _PIECE_BYTES)
        return Fetched(self, pieces(starts, sizes, *limits), self._read_piece)

    def fetch(self, starts: Starts, sizes: Sizes) -> Blob:
        taker = copy.copy(self)
        self.value = None
        return taker if taker._kept(0, self.size_bytes) else taker._fetched(starts, sizes)

    def apart(self) -> Blob:
        return copy.copy(self).release()

    def __copy__(self) -> "RemoteBlob":
        twin = RemoteBlob.__new__(RemoteBlob)
        vars(twin).update(vars(self))
        twin.value = self.value
        return twin

    def check(self) -> None:
        """Ask the server only if an object read since was newer or missing, which hints at a rewrite."""
        fs, absences = self.fs, self.fs.absences
        if absences != self._absences or fs.newest_s >= self._confirmed_s - _CLOCK_MARGIN_S:
            self._confirmed_s, self._absences = self._get(0, 1).answered_s, absences

    def release(self) -> Blob:
        self.value = None
        return self


def locate(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> tuple[FileSystem, str]:
    """Return the file system that a path or URL lies in, and what it is called there."""
    if "::" in (text := os.fspath(path)).partition("://")[0] and "://" in text:
        raise UsageError(f"{text}: chained URLs are not read; give the URL of the data itself")
    if not is_url(text := absolute(text)):
        return LOCAL, text
    fs = UrlFileSystem(options)
    fs.source = fs.admit(text, is_given=True)
    return fs, fs.source
