"""Files on a web server. A folder is a page of links, or holds one of the files that mark a zarr store."""

import functools
import html
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from iobench.core.errors import UnavailableError
from iobench.core.urls import is_web, public, split_query
from iobench.storage.base import Kind, Status
from iobench.storage.overlap import overlap
from iobench.storage.remote.access import without_credentials
from iobench.storage.remote.client import FOLDER, Answer, Client, absent
from iobench.storage.remote.exchange import Route, basic_login, host
from iobench.storage.remote.patience import Patience, RefusedError
from iobench.storage.remote.replies import Reply, decoded, read_range
from iobench.storage.remote.web_driver import WebDriver

_LINK = re.compile(r"""<a\s[^>]*?href=(?:"([^"?#]+)|'([^'?#]+)|([^\s"'?#>]+))""", re.I)
_STORE_MARKS = ("zarr.json", ".zgroup", ".zarray", "iobench-index")
_UNESCAPED = "/%:@!$&'()*+,;=~?"
_SERVED = (200, 206, 416)
_MOST_REDIRECTS = 10
_MOST_SHORTCUTS, _SHORTCUT_S, _SHORTCUT_ATTEMPTS = 16384, 600, 3


class _PageError(UnavailableError):
    """A page of links came in place of a file."""


def _is_page(reply: Reply) -> bool:
    return reply.status != 416 and reply.headers.get("content-type", "").startswith("text/html")


def _server(url: SplitResult) -> tuple[str, str | None, int]:
    try:
        return url.scheme, url.hostname, url.port or {"http": 80, "https": 443}[url.scheme]
    except ValueError:
        raise UnavailableError(f"{public(url.geturl())}: its port is not a number up to 65535") from None


class WebClient(Client):
    """The user's headers and login go to its own scheme, host and port, and to no other."""

    lists_statuses = False

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        own, self.patience = urlsplit(address), Patience()
        self._server, self._is_plain = _server(own), options.keys() <= {"headers"}
        self._headers = {name.lower(): str(value) for name, value in dict(options.get("headers", {})).items()}
        if own.username:
            self._headers["authorization"] = basic_login(own.netloc)
        self._address, self._options = address, options
        self._drivers: dict[bool, WebDriver] = {}
        self._route = functools.lru_cache(maxsize=64)(Route.to)
        self._shortcuts: dict[str, tuple[str, float]] = {}
        """Where URLs have redirected to, and until when that is relied on."""

    def _driver(self, *, is_own: bool) -> WebDriver:
        options = self._options if is_own else without_credentials(self._options)
        return self._drivers.get(is_own) or self._drivers.setdefault(
            is_own, WebDriver(self._address, options, self.patience)
        )

    def for_library(self) -> Any:
        return self._driver(is_own=True).for_library()

    def _send(self, url: str, place: str, wanted: dict[str, str], size: int, attempt: int) -> Reply:
        parts = urlsplit(place)
        is_own = _server(parts) == self._server
        headers = {"user-agent": "iobench", **(self._headers if is_own else {}), **wanted}
        route = self._route(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
        target = quote(f"{parts.path or '/'}?{parts.query}" if parts.query else parts.path or "/", _UNESCAPED)
        if self._is_plain and route.is_plain:
            return host(route).exchange(url, target, headers, size, attempt)
        return self._driver(is_own=is_own).exchange(url, route, target, headers, size, attempt)

    def _follow(self, url: str, wanted: dict[str, str], size: int, attempt: int) -> tuple[Reply, str]:
        place = url
        for _ in range(_MOST_REDIRECTS if self._options.get("allow_redirects", True) else 1):
            reply = self._send(url, place, wanted, size, attempt)
            location = reply.headers.get("location", "") if reply.status // 100 == 3 else ""
            if not location or not is_web(place := urljoin(place, location)):
                break
        return reply, place

    def _by_shortcut(self, url: str, wanted: dict[str, str], size: int, attempt: int) -> Reply | None:
        """Go straight to the last redirect's target. Return `None` if that fails, as signed URLs expire."""
        place, until_s = self._shortcuts.get(url, ("", 0))
        if not place or attempt >= _SHORTCUT_ATTEMPTS or time.monotonic() > until_s:
            return None
        reply = self._send(url, place, wanted, size, attempt)
        return reply if reply.status in _SERVED and not _is_page(reply) else None

    def _file(self, url: str, wanted: dict[str, str], size: int, attempt: int) -> Reply:
        reply, reached = self._follow(url, wanted, size, attempt)
        if reply.status in (404, 410):
            raise absent(url)
        if reply.status not in _SERVED:
            kind = RefusedError if reply.status in (400, 401, 403) else UnavailableError
            raise kind(f"{public(url)}: the server refused it with status {reply.status}")
        if _is_page(reply):
            if urlsplit(reached).path[-1:] in ("/", "") or "." not in public(url).rpartition("/")[2]:
                self.patience.has_answered = True
                raise _PageError(f"{public(url)}: the server sent a web page, and not a file")
            raise RefusedError(
                f"{public(url)}: the server sent a web page, perhaps to log in, and not the file"
            )
        if reached == url:
            self._shortcuts.pop(url, None)
        else:
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[url] = reached, time.monotonic() + _SHORTCUT_S
        return reply

    def get(self, url: str, start: int, size: int, known: Status | None = None) -> Answer:
        """Only further reads of a version go straight to where it was found, so opening sees a new target."""

        def attempt(number: int) -> Answer:
            def send(wanted: dict[str, str]) -> Reply:
                reply = self._by_shortcut(url, wanted, size, number) if known else None
                return reply or self._file(url, wanted, size, number)

            return read_range(url, send, start, size)

        return self.patience.persistently(url, attempt)

    def file_status(self, url: str) -> Status:
        try:
            return self.get(url, 0, 1).status
        except _PageError:
            return FOLDER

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
        reply, reached = self.patience.persistently(
            url, lambda number: self._follow(f"{folder}/{query}", {}, 0, number)
        )
        page = decoded(url, reply).body if reply.status == 200 and _is_page(reply) else b""
        links = map("".join, _LINK.findall(page.decode(errors="replace")))
        base = urlsplit(reached if urlsplit(reached).path.endswith("/") else f"{folder}/")
        found = {}
        for link in links:
            target = urlsplit(urljoin(base.geturl(), html.unescape(link)))
            name = unquote(target.path).removeprefix(unquote(base.path))
            if target.hostname == base.hostname and re.fullmatch(r"[^/]+/?", name):
                spelled = re.sub(r"[?#]|%(?=\w\w)", lambda mark: quote(mark[0]), name.rstrip("/"))
                found[spelled] = FOLDER if name.endswith("/") else Status(Kind.FILE, 0, 0)
        # Many servers show no page, and others hide names that start with a dot.
        if not found.keys() & _STORE_MARKS:
            found.update(dict.fromkeys(self._marks(folder, query), Status(Kind.FILE, 0, 0)))
        return iter(found.items())
