"""Ranged reads from S3, at a quarter of s3fs's CPU time. Its driver supplies the endpoint and credentials."""

import functools
import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from iobench.core.errors import UnavailableError
from iobench.storage.base import Status
from iobench.storage.overlap import taking_turns
from iobench.storage.remote.client import Answer, absent, persistently
from iobench.storage.remote.driver import DriverClient
from iobench.storage.remote.exchange import UnrangedError, UntrustedError, host
from iobench.storage.remote.web import answer_of, byte_range

_CREDENTIALS_KEPT_S = 60
_NO_BODY = hashlib.sha256().hexdigest()
_PLAIN_OPTIONS = {
    "anon",
    "client_kwargs",
    "config_kwargs",
    "endpoint_url",
    "key",
    "profile",
    "secret",
    "token",
}


class _Identity(NamedTuple):
    origin: str
    prefix: str
    """What comes before a key in a request's path."""
    region: str
    credentials: Any
    until_s: float


@functools.lru_cache(maxsize=8)
def _signing_key(secret: str, scope: str) -> bytes:
    return functools.reduce(
        lambda key, part: hmac.digest(key, part.encode(), "sha256"),
        scope.split("/"),
        f"AWS4{secret}".encode(),
    )


def _signed_headers(identity: _Identity, path: str) -> dict[str, str]:
    """Signature Version 4 of a GET without a query."""
    headers, credentials = {"host": identity.origin.partition("://")[2]}, identity.credentials
    if credentials is None:
        return headers
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers |= {"x-amz-content-sha256": _NO_BODY, "x-amz-date": now}
    if credentials.token:
        headers["x-amz-security-token"] = credentials.token
    names, scope = ";".join(headers), f"{now[:8]}/{identity.region}/s3/aws4_request"
    lines = "".join([f"{name}:{value}\n" for name, value in headers.items()])
    request = hashlib.sha256(f"GET\n{path}\n\n{lines}\n{names}\n{_NO_BODY}".encode()).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{request}".encode()
    signature = hmac.new(_signing_key(credentials.secret_key, scope), text, "sha256").hexdigest()
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
        f"SignedHeaders={names}, Signature={signature}"
    )
    return headers


class S3Client(DriverClient):
    """Whatever the server does not answer plainly is put to the driver, whose word is the last."""

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        self._bucket = address.partition("://")[2]
        self._identity: _Identity | None = None
        self.is_direct = options.keys() <= _PLAIN_OPTIONS

    async def _look_up_identity(self, file_system: Any) -> _Identity:
        await file_system.set_session()
        client = await file_system.get_s3(self._bucket)
        if self._options.get("anon") or not (credentials := client._request_signer._credentials):
            frozen = None
        else:
            frozen = await credentials.get_frozen_credentials()
        endpoint = urlsplit(client.meta.endpoint_url)
        place, prefix = endpoint.netloc, f"{endpoint.path.rstrip('/')}/{self._bucket}/"
        if place.endswith(".amazonaws.com") and "." not in self._bucket:
            place, prefix = f"{self._bucket}.{place}", "/"
        region = (client.meta.region_name or "aws-global").replace("aws-global", "us-east-1")
        return _Identity(
            f"{endpoint.scheme}://{place}", prefix, region, frozen, time.time() + _CREDENTIALS_KEPT_S
        )

    def _current_identity(self) -> _Identity:
        if self._identity is None or time.time() > self._identity.until_s:
            from fsspec.asyn import sync

            with taking_turns((self, "identity")):
                if self._identity is None or time.time() > self._identity.until_s:
                    self._identity = self.ask(
                        self._address, lambda s3: sync(s3.loop, self._look_up_identity, s3)
                    )
        return self._identity

    def _get_directly(self, url: str, start: int, size: int) -> Answer | None:
        if not self.is_direct or not (key := url[len(self._address) + 1 :]):
            return None
        identity = self._current_identity()
        path, server = identity.prefix + quote(key), host(identity.origin)

        def attempt(number: int) -> Answer | None:
            headers = _signed_headers(identity, path)
            headers["range"] = byte_range(start, size)
            reply = server.exchange(path, headers, size, number)
            if reply.status in (200, 206):
                return answer_of(reply, start, size)
            if reply.status != 404:
                return None
            code = re.search(rb"<Code>(\w+)", reply.body)
            if code and code[1] == b"NoSuchKey":
                raise absent(url)
            if code and code[1] == b"NoSuchBucket":
                raise UnavailableError(f"{self._address}: there is no such bucket")
            raise UnavailableError(f"{url}: {code[1].decode() if code else 'status 404, but not from S3'}")

        try:
            return persistently(url, attempt)
        except (UnrangedError, UntrustedError):
            self.is_direct = False
            return None

    def _by_driver(self, url: str, start: int, size: int, known: Status | None) -> Answer:
        before = known or DriverClient.status(self, url)
        answer = super().get(url, start, size, before)
        if answer.data and self._get_directly(url, start, 1) is None:  # such as a bucket in another region
            self.is_direct = False
        return answer

    def get(self, url: str, start: int, size: int, known: Status | None = None) -> Answer:
        return self._get_directly(url, start, size) or self._by_driver(url, start, size, known)

    def file_status(self, url: str) -> Status:
        answer = self._get_directly(url, 0, 1)
        return answer.status if answer else super().status(url)

    def status(self, url: str) -> Status:
        try:
            return self.file_status(url)
        except FileNotFoundError:
            return super().status(url)  # it may be a folder
