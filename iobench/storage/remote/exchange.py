"""Blocking HTTP requests on kept connections. An async client costs more CPU time, and may not fork."""

import base64
import functools
import http.client
import ssl
import time
import urllib.request
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast
from urllib.parse import unquote, urlsplit

from iobench.core.errors import UnavailableError
from iobench.storage.remote.client import PassingError
from iobench.storage.remote.response import Response
from iobench.system.descriptors import after_fork

MOST_UNRANGED_BYTES = 64 * 2**20
_TIMEOUTS_S = (2, 5, 10, 20, 30, 30)
_LEAST_PATIENCE_S = 0.03
_SLOWEST_BYTES_PER_S = 20e6
_RETRIED = {408, 429, 500, 502, 503, 504}


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """By their names in lower case."""
    body: bytes


@dataclass
class Traffic:
    """What this process has asked of remote storage."""

    requests: int = 0
    size_bytes: int = 0


TRAFFIC = Traffic()


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Host:
    def __init__(self, origin: str) -> None:
        self._address = urlsplit(origin)
        proxy = urllib.request.getproxies().get(self._address.scheme, "")
        is_direct = not proxy or urllib.request.proxy_bypass(self._address.netloc)
        self._proxy = None if is_direct else urlsplit(proxy if "://" in proxy else f"//{proxy}")
        self._idle: list[http.client.HTTPConnection] = []
        self._waits_s: deque[float] = deque(maxlen=128)
        self._answers, self._patience_s = 0, float(_TIMEOUTS_S[0])

    def _connect(self) -> http.client.HTTPConnection:
        address, proxy = self._address, self._proxy
        place = (proxy or address).netloc.rpartition("@")[2]
        if address.scheme == "https":
            connection: http.client.HTTPConnection = http.client.HTTPSConnection(place, context=_tls())
        else:
            connection = http.client.HTTPConnection(place)
        connection.response_class = Response
        if proxy:
            login = {"Proxy-Authorization": basic_login(proxy.netloc)} if proxy.username else {}
            connection.set_tunnel(address.netloc, headers=login)
        return connection

    def _note(self, wait_s: float) -> None:
        """Asking again is quicker than waiting for an answer that is much later than the usual ones."""
        self._waits_s.append(wait_s)
        self._answers += 1
        if not self._answers % 16:
            waits_s = sorted(self._waits_s.copy())
            usual_s, late_s = waits_s[len(waits_s) // 2], waits_s[len(waits_s) * 9 // 10]
            self._patience_s = max(_LEAST_PATIENCE_S, 2 * usual_s, 1.25 * late_s)

    def exchange(self, target: str, headers: Mapping[str, str], size: int, attempt: int) -> Reply:
        if broken := [name for name, value in headers.items() if "\n" in value or "\r" in value]:
            # http.client's own error would quote the value, and pass for a damaged item.
            raise UnavailableError(f"the header {broken[0]} holds a line break; strip it from the credential")
        try:  # the server may have closed all that lay idle, so only a first attempt takes one
            connection = self._connect() if attempt else self._idle.pop()
        except IndexError:
            connection = self._connect()
        timeout_s = _TIMEOUTS_S[attempt]
        patience_s = self._patience_s * 4**attempt + size / _SLOWEST_BYTES_PER_S if attempt < 2 else timeout_s
        TRAFFIC.requests += 1
        try:
            connection.timeout = timeout_s
            connection.request("GET", target, headers=headers)
            socket, sent_s = connection.sock, time.perf_counter()
            socket.settimeout(patience_s)
            response = cast(Response, connection.getresponse())
            self._note(time.perf_counter() - sent_s)
            if not response.isclosed():
                socket.settimeout(timeout_s)
            reply = Reply(response.status, response.fields, _body(response, size))
        except BaseException as error:
            connection.close()
            if isinstance(error, ValueError) and not isinstance(error, OSError):
                raise UnavailableError("a header or address holds what HTTP cannot send") from None
            if not isinstance(error, OSError | http.client.HTTPException):
                raise
            failure = error
        else:
            TRAFFIC.size_bytes += len(reply.body)
            self._idle.append(connection)
            if reply.status in _RETRIED:
                raise PassingError(f"status {reply.status}")
            return reply
        if isinstance(failure, ssl.SSLCertVerificationError):
            raise UntrustedError(f"{self._address.netloc}: {failure.verify_message}")
        raise PassingError(getattr(failure, "strerror", None) or type(failure).__name__)


class UntrustedError(UnavailableError):
    """A server's certificate is not known to the system."""


class UnrangedError(Exception):
    """A server sends all of a large file for a part of it."""


def _body(response: http.client.HTTPResponse, size: int) -> bytes:
    most_bytes = max(size, MOST_UNRANGED_BYTES)
    if response.length is not None and response.length <= most_bytes:
        return response.read()  # only this way does a cut body raise
    if response.length is None and len(body := response.read(most_bytes + 1)) <= most_bytes:
        return body
    raise UnrangedError


def basic_login(netloc: str) -> str:
    return "Basic " + base64.b64encode(unquote(netloc.rpartition("@")[0]).encode()).decode()


host = functools.lru_cache(maxsize=16)(_Host)
after_fork(host.cache_clear)
