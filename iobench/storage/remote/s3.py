"""S3. Plain ranged reads are made here, at a quarter of s3fs's CPU time, and all else by s3fs."""

import re
import time
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import quote

from iobench.core.errors import UnavailableError
from iobench.storage.base import Status
from iobench.storage.overlap import taking_turns
from iobench.storage.remote.client import FOLDER, Answer, absent
from iobench.storage.remote.driver import DriverClient
from iobench.storage.remote.exchange import UntrustedError, host
from iobench.storage.remote.failures import http_status, meaning
from iobench.storage.remote.patience import RETRIED_STATUSES, Patience, RefusedError, busy
from iobench.storage.remote.redirects import dropping_headers
from iobench.storage.remote.replies import Reply, read_range
from iobench.storage.remote.s3_signing import Identity, identity_of, signed_headers

_CREDENTIALS_KEPT_S = 60
_PART_OF_MANY = re.compile(r"[?&](continuation-token|partNumber)=")


def _keep_token_from_redirects(transport: Any) -> None:
    trace = dropping_headers(lambda name: name.startswith("x-amz-"))
    get_session = getattr(transport, "_get_session", None)

    async def get_traced_session(*arguments: Any) -> Any:
        session = await get_session(*arguments)  # type: ignore[misc]
        if trace not in session.trace_configs:
            session.trace_configs.append(trace)
        return session

    if get_session:
        transport._get_session = get_traced_session
    elif hasattr(transport, "_session"):  # an older aiobotocore has one session
        transport._session.trace_configs.append(trace)


class S3Client(DriverClient):
    """Sends signed requests itself, and falls back on the fsspec driver for any unclear answer."""

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        self._bucket = address.partition("://")[2]
        self._identity: Identity | None = None
        self._identity_until_s = 0.0
        self._with_credentials = Patience()
        self.is_direct = True

    def _new_file_system(self) -> Any:
        made = super()._new_file_system()
        _keep_token_from_redirects(made.connect()._endpoint.http_session)
        return made

    def _connect(self) -> Any:
        made = self._new_file_system()
        made.connect().meta.events.register_first("needs-retry.s3", self._take_over_retry)
        return made

    def _take_over_retry(self, response: Any, caught_exception: Any, request_dict: Any, **_: Any) -> None:
        """The driver keeps only the retry of a page or a part, as ours would start all of them anew."""
        if _PART_OF_MANY.search(request_dict["url"]):
            return
        if caught_exception:
            raise meaning(self._address, caught_exception, self._options)
        if response[0].status_code in RETRIED_STATUSES:
            raise busy(response[0].status_code, response[0].headers)

    def _current_identity(self) -> Identity | None:
        if self.is_direct and time.time() > self._identity_until_s:
            from fsspec.asyn import sync

            def ask_driver(s3: Any) -> Identity | None:
                return cast(Identity | None, sync(s3.loop, identity_of, s3, self._bucket))

            def look_up(number: int) -> Identity | None:
                return self.ask_once(self._address, ask_driver)

            with taking_turns((self, "identity")):
                if time.time() > self._identity_until_s:
                    self._identity = self._with_credentials.persistently(self._address, look_up)
                    self._identity_until_s = time.time() + _CREDENTIALS_KEPT_S
        return self._identity if self.is_direct else None

    def _send_directly(self, url: str, wanted: dict[str, str], size: int, attempt: int) -> Reply | None:
        if (identity := self._current_identity()) is None:
            return None
        path = identity.prefix + quote(url[len(self._address) + 1 :])
        try:
            reply = host(identity.route).exchange(
                url, path, signed_headers(identity, path) | wanted, size, attempt
            )
        except UntrustedError:  # the driver brings its own authorities
            self.is_direct = False
            return None
        if reply.status != 404:
            return reply if reply.status in (200, 206, 416) else None
        code = re.search(rb"<Code>(\w+)", reply.body)
        if code and code[1] == b"NoSuchKey":
            raise absent(url)
        if code and code[1] == b"NoSuchBucket":
            raise UnavailableError(f"{self._address}: there is no such bucket")
        raise UnavailableError(f"{url}: {code[1].decode() if code else 'status 404, but not from S3'}")

    def _send_by_driver(self, url: str, wanted: dict[str, str], size: int, attempt: int) -> Reply:
        """`cat_file` would drop the headers, which tell the version and the encoding."""
        from fsspec.asyn import sync

        async def get(s3: Any) -> Reply:
            bucket, key, version = s3.split_path(url)
            named = {"Bucket": bucket, "Key": key, "VersionId": version, "Range": wanted.get("range")}
            arguments = {name: value for name, value in named.items() if value} | s3.req_kw
            try:
                response = await s3._call_s3("get_object", **arguments)
            except OSError as error:
                if http_status(error)[0] != 416:
                    raise
                return Reply(416, {}, b"")
            try:
                metadata = response["ResponseMetadata"]
                return Reply(
                    metadata["HTTPStatusCode"], metadata["HTTPHeaders"], await response["Body"].read()
                )
            finally:
                response["Body"].close()

        deadline_s = self.deadline_s(attempt, size)
        reply: Reply = self.ask_once(url, lambda s3: sync(s3.loop, get, s3, timeout=deadline_s))
        return reply

    def _send(self, url: str, wanted: dict[str, str], size: int, attempt: int) -> Reply:
        if reply := self._send_directly(url, wanted, size, attempt):
            return reply
        reply = self._send_by_driver(url, wanted, size, attempt)
        if self.is_direct and self._identity:
            self._identity_until_s = 0  # the credentials may have expired, or the bucket is in another region
            self.is_direct = self._send_directly(url, {"range": "bytes=0-0"}, 1, attempt) is not None
        return reply

    def get(self, url: str, start: int, size: int, known: Status | None = None) -> Answer:
        if url == self._address:
            raise ValueError("is not a regular file")

        def attempt(number: int) -> Answer:
            return read_range(url, lambda wanted: self._send(url, wanted, size, number), start, size)

        return self.patience.persistently(url, attempt)

    def file_status(self, url: str) -> Status:
        return super().status(url) if url == self._address else self.get(url, 0, 1).status

    def status(self, url: str) -> Status:
        try:
            return self.file_status(url)
        except FileNotFoundError:
            return super().status(url)  # it may be a folder
        except RefusedError:  # the rights may cover only what is below it
            try:
                is_folder = any(self.entries(url))
            except FileNotFoundError:
                is_folder = False
            if not is_folder:
                raise
            return FOLDER

    def end_uploads(self, url: str) -> None:
        def end(s3: Any) -> None:
            bucket, key, _ = s3.split_path(url)
            found = s3.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/".lstrip("/"))
            for upload in found.get("Uploads", ()):
                s3.call_s3(
                    "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                )

        self.ask(url, end)
