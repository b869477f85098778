"""Files on a web server. A folder is a page of links, or holds one of the files that mark a store."""

import email.utils
import functools
import html
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from iobench.core.errors import UnavailableError, UsageError
from iobench.core.units import format_bytes
from iobench.core.urls import is_web, public, split_query
from iobench.storage.base import Kind, Status
from iobench.storage.overlap import overlap
from iobench.storage.remote.client import (
    FOLDER,
    Answer,
    Client,
    PassingError,
    absent,
    file_status,
    persistently,
)
from iobench.storage.remote.driver import DriverClient
from iobench.storage.remote.exchange import MOST_UNRANGED_BYTES, Reply, UnrangedError, basic_login, host

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)""", re.I)
_STORE_MARKS = ("zarr.json", ".zgroup", ".zarray", "iobench-index")
_UNESCAPED = "/%:@!$&'()*+,;=~?"
_MOST_REDIRECTS = 5


class RefusedError(UnavailableError):
    """The server will not say whether there is such a file."""


@functools.lru_cache(maxsize=256)
def _seconds(date: str) -> float:
    parsed = email.utils.parsedate_tz(date)
    return email.utils.mktime_tz(parsed) if parsed else 0


def byte_range(start: int, size: int) -> str:
    return f"bytes={start}" if start < 0 else f"bytes={start}-{start + size - 1}"


def answer_of(reply: Reply, start: int, size: int) -> Answer:
    """Take a reply of status 200, 206 or 416 for a range."""
    headers, first, body, size_bytes = reply.headers, 0, reply.body, len(reply.body)
    if reply.status == 416:  # it is empty, or has shrunk
        body, size_bytes = b"", 0
    elif reply.status == 206:
        sent = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
        first, last, size_bytes = map(int, sent.groups()) if sent else (0, -2, 0)
        wanted = max(0, size_bytes + start) if start < 0 else start
        if len(body) != last + 1 - first or first > wanted or last + 1 < min(size_bytes, wanted + size):
            raise PassingError("it sent another range than was asked for")
    status = file_status(size_bytes, _seconds(headers.get("last-modified", "")), headers.get("etag", ""))
    return Answer(first, body, status, _seconds(headers.get("date", "")) or time.time())


class WebClient(Client):
    lists_statuses = False

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - {"headers"}:
            raise UsageError(f"the only storage option for a web server is 'headers', not {min(unknown)!r}")
        self._headers = {"User-Agent": "iobench", **options.get("headers", {})}
        self.driver = DriverClient(address, options)

    def _follow(self, url: str, wanted: dict[str, str], size: int, attempt: int) -> tuple[Reply, str]:
        own = dict(self._headers)
        if (first := urlsplit(url)).username:
            own["Authorization"] = basic_login(first.netloc)
        for _ in range(_MOST_REDIRECTS):
            parts = urlsplit(url)
            place = parts.netloc.rpartition("@")[2]
            is_same_host = (parts.scheme, parts.hostname, parts.port) == (
                first.scheme,
                first.hostname,
                first.port,
            )
            target = quote((parts.path or "/") + f"?{parts.query}" * bool(parts.query), _UNESCAPED)
            headers = own | wanted if is_same_host else wanted
            try:
                reply = host(f"{parts.scheme}://{place}").exchange(target, headers, size, attempt)
            except UnrangedError:
                raise UnavailableError(
                    f"{public(url)}: its server sends no ranges, without which the limit for a file is "
                    f"{format_bytes(MOST_UNRANGED_BYTES)}; download it"
                ) from None
            location = reply.headers.get("location", "") if reply.status // 100 == 3 else ""
            if not location or not is_web(url := urljoin(url, location)):
                break
        return reply, url

    def _get(self, url: str, start: int, size: int) -> Answer | None:
        """Return `None` for a page of links."""

        def attempt(number: int) -> Answer | None:
            reply, reached = self._follow(url, {"Range": byte_range(start, size)}, size, number)
            if reply.status in (404, 410):
                raise absent(url)
            if reply.status not in (200, 206, 416):
                kind = RefusedError if reply.status in (400, 401, 403) else UnavailableError
                raise kind(f"{public(url)}: the server refused it with status {reply.status}")
            if not reply.headers.get("content-type", "").startswith("text/html"):
                return answer_of(reply, start, size)
            if urlsplit(reached).path[-1:] in ("/", "") or "." not in public(url).rpartition("/")[2]:
                return None
            raise RefusedError(
                f"{public(url)}: the server sent a web page, perhaps to log in, and not the file"
            )

        return persistently(url, attempt)

    def get(self, url: str, start: int, size: int, known: Status | None = None) -> Answer:
        if (answer := self._get(url, start, size)) is None:
            raise UnavailableError(f"{public(url)}: the server sent a web page, and not a file")
        return answer

    def file_status(self, url: str) -> Status:
        answer = self._get(url, 0, 1)
        return answer.status if answer else FOLDER

    def status(self, url: str) -> Status:
        try:
            return self.file_status(url)
        except (FileNotFoundError, RefusedError):
            if any(self.entries(url)):
                return FOLDER
            raise

    def _marks(self, folder: str, query: str) -> Iterator[str]:
        def is_there(name: str) -> bool:
            try:
                return self.file_status(f"{folder}/{name}{query}").kind is Kind.FILE
            except (FileNotFoundError, RefusedError):
                return False

        return (name for name, found in zip(_STORE_MARKS, overlap(is_there, _STORE_MARKS)) if found)

    def entries(self, url: str) -> Iterator[tuple[str, Status]]:
        folder, query = split_query(url)
        reply, _ = persistently(url, lambda number: self._follow(f"{folder}/{query}", {}, 0, number))
        is_page = reply.status == 200 and reply.headers.get("content-type", "").startswith("text/html")
        links = _LINK.findall(reply.body.decode(errors="replace")) if is_page else []
        base, found = unquote(urlsplit(folder).path) + "/", {}
        for link in links:
            target = urlsplit(urljoin(f"{folder}/", html.unescape(link)))
            name = unquote(target.path).removeprefix(base)
            if target.hostname == urlsplit(folder).hostname and re.fullmatch(r"[^/]+/?", name):
                spelled = re.sub(r"[?#]|%(?=\w\w)", lambda mark: quote(mark[0]), name.rstrip("/"))
                found[spelled] = FOLDER if name.endswith("/") else Status(Kind.FILE, 0, 0)
        # Many servers show no page, and others hide names that start with a dot.
        if not found.keys() & _STORE_MARKS:
            found.update(dict.fromkeys(self._marks(folder, query), Status(Kind.FILE, 0, 0)))
        return iter(found.items())
