"""Blocking HTTP requests on kept connections. An async client costs more CPU time, and may not fork."""

import base64
import functools
import http.client
import math
import os
import ssl
import time
import urllib.request
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast
from urllib.parse import unquote, urlsplit

from iobench.core.errors import UnavailableError
from iobench.storage.remote.patience import RETRIED_STATUSES, BusyError, PassingError, UnreachedError, busy
from iobench.storage.remote.replies import Reply, most_body_bytes, unranged
from iobench.storage.remote.response import Response
from iobench.system.descriptors import after_fork

_TIMEOUTS_S = (2, 5, 10, 20, 30)
_LEAST_PATIENCE_S = 0.03
_SLOWEST_BYTES_PER_S = 20e6


@dataclass
class Traffic:
    """What this process has asked of remote storage."""

    requests: int = 0
    size_bytes: int = 0


TRAFFIC = Traffic()


class UntrustedError(UnavailableError):
    """A server's certificate is not known to the system."""


class Route(NamedTuple):
    """How the environment says that a server is reached."""

    origin: str
    proxy: str
    authorities: tuple[str | None, ...]
    bundle: str | None = None
    """A file of authorities that replaces the system's."""

    @classmethod
    def to(cls, origin: str) -> "Route":
        scheme, _, place = origin.partition("://")
        proxy = urllib.request.getproxies().get(scheme, "")
        if not proxy or urllib.request.proxy_bypass(place):
            proxy = ""
        elif "://" not in proxy:
            proxy = f"http://{proxy}"
        return cls(origin, proxy, tuple(map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))))

    @property
    def is_plain(self) -> bool:
        """Whether `host` can take it. Other kinds of proxy are a driver's business."""
        return not self.proxy or self.proxy.lower().startswith("http://")


@functools.cache
def _tls(authorities: tuple[str | None, ...], bundle: str | None) -> ssl.SSLContext:
    """OpenSSL reads the variables itself."""
    return ssl.create_default_context(cafile=bundle)


def check_headers(headers: Mapping[str, str]) -> None:
    """A client's own error would quote the value, and pass for a damaged item."""
    if broken := [name for name, value in headers.items() if "\n" in value or "\r" in value]:
        raise UnavailableError(f"the header {broken[0]} holds a line break; strip it from the credential")


def failure_in(reply: Reply, route: Route) -> PassingError:
    """A proxy reports a host that it cannot find or reach by the statuses of an outage."""
    is_forwarded = route.proxy and route.origin.startswith("http://")
    is_servers = reply.status < 500 or "retry-after" in reply.headers or b"<Code>" in reply.body
    if is_forwarded and not is_servers:
        return UnreachedError(f"status {reply.status} from the proxy")
    return busy(reply.status, reply.headers)


class _Host:
    def __init__(self, route: Route) -> None:
        self._route, self._address = route, urlsplit(route.origin)
        self._proxy = proxy = urlsplit(route.proxy) if route.proxy else None
        self._proxy_login = (
            {"proxy-authorization": basic_login(proxy.netloc)} if proxy and proxy.username else {}
        )
        self._is_forwarded = proxy is not None and self._address.scheme == "http"
        self._idle: list[http.client.HTTPConnection] = []
        self._waits_s: deque[float] = deque(maxlen=128)
        self._answers, self._patience_s = 0, float(_TIMEOUTS_S[0])

    def _connect(self) -> http.client.HTTPConnection:
        address, proxy = self._address, self._proxy
        place = (proxy or address).netloc.rpartition("@")[2]
        if address.scheme == "http":
            return http.client.HTTPConnection(place)
        if proxy and proxy.port is None:
            place += f":{http.client.HTTP_PORT}"
        context = _tls(self._route.authorities, self._route.bundle)
        connection = http.client.HTTPSConnection(place, context=context)
        if proxy:
            connection.set_tunnel(address.netloc, headers=dict(self._proxy_login))
        return connection

    def _note(self, wait_s: float) -> None:
        """Asking again is quicker than waiting for an answer that is much later than the usual ones."""
        self._waits_s.append(wait_s)
        self._answers += 1
        if not self._answers % 16:
            waits_s = sorted(self._waits_s.copy())
            usual_s, late_s = waits_s[len(waits_s) // 2], waits_s[len(waits_s) * 9 // 10]
            self._patience_s = max(_LEAST_PATIENCE_S, 2 * usual_s, 1.25 * late_s)

    def exchange(self, url: str, target: str, headers: Mapping[str, str], size: int, attempt: int) -> Reply:
        """GET `target`. `url` is what errors call it."""
        check_headers(headers)
        if self._is_forwarded:  # proxies allow a tunnel only to the port of TLS
            target, headers = self._route.origin + target, {**headers, **self._proxy_login}
        timeout_s = _TIMEOUTS_S[min(attempt, len(_TIMEOUTS_S) - 1)]
        patience_s = self._patience_s * 4**attempt + size / _SLOWEST_BYTES_PER_S if attempt < 2 else timeout_s
        try:  # the server may have closed all that lay idle, so only a first attempt takes one
            connection = self._connect() if attempt else self._idle.pop()
        except IndexError:
            connection = self._connect()
        TRAFFIC.requests += 1
        response = None
        try:
            connection.timeout = timeout_s
            connection.response_class = cast(Any, functools.partial(Response, timeout_s=timeout_s))
            connection.request("GET", target, headers=headers)
            socket, sent_s = connection.sock, time.perf_counter()
            # Setting it gives up the GIL, and among a hundred threads that costs as much as sending does.
            if not math.isclose(socket.gettimeout() or 0, patience_s, rel_tol=0.25):
                socket.settimeout(patience_s)
            response = cast(Response, connection.getresponse())
            self._note(time.perf_counter() - sent_s)
            reply = Reply(response.status, response.fields, _body(url, response, size))
        except BaseException as error:
            connection.close()
            if isinstance(error, ValueError) and not isinstance(error, OSError):
                raise UnavailableError("a header or address holds what HTTP cannot send") from None
            if not isinstance(error, OSError | http.client.HTTPException):
                raise
            failure = error
        else:
            TRAFFIC.size_bytes += len(reply.body)
            if reply.status in RETRIED_STATUSES:
                connection.close()
                raise failure_in(reply, self._route)
            self._idle.append(connection)
            return reply
        if isinstance(failure, ssl.SSLCertVerificationError):
            raise UntrustedError(
                f"{self._address.netloc}: its certificate is not trusted ({failure.verify_message}); "
                "SSL_CERT_FILE can name a private authority"
            )
        if isinstance(failure, OSError):
            reason = failure.strerror or str(failure)
        else:
            reason = "its answer was cut short, or is not HTTP"
        raise BusyError(reason) if response else UnreachedError(reason)


def _body(url: str, response: http.client.HTTPResponse, size: int) -> bytes:
    most_bytes = most_body_bytes(size)
    if response.length is not None and response.length <= most_bytes:
        return response.read()  # only this way does a cut body raise
    if response.length is None and len(body := response.read(most_bytes + 1)) <= most_bytes:
        return body
    raise unranged(url)


def basic_login(netloc: str) -> str:
    name, _, password = netloc.rpartition("@")[0].partition(":")
    return "Basic " + base64.b64encode(unquote(f"{name}:{password}").encode()).decode()


host = functools.lru_cache(maxsize=16)(_Host)
after_fork(host.cache_clear)
