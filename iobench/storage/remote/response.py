"""An HTTP response with a cheap head. http.client parses it as an email, in a third of a read's CPU time."""

import http.client
import io
import re
import time
from typing import Any

_MOST_LINES, _MOST_LINE_BYTES = 200, 2**16
_STATUS_LINE = re.compile(r"HTTP/1\.(\d) (\d{3})\b")
_WITHOUT_BODY = (204, 304)
_LEAST_PROGRESS_BYTES = 32 * 1024


class _Watched(io.RawIOBase):
    """The socket's own time-out holds for the first byte, and `timeout_s` for any progress after it.

    A socket's starts anew with each byte, so by itself it would let a trickle go on for ever.
    """

    def __init__(self, socket: Any, raw: Any, timeout_s: float) -> None:
        """`raw` keeps the socket open."""
        self._socket, self._raw, self._timeout_s = socket, raw, timeout_s
        self._owed_bytes, self._due_s = 0, 0.0

    def readable(self) -> bool:
        return True

    def _receive(self, buffer: Any) -> int:
        while True:
            try:
                return int(self._socket.recv_into(buffer))
            except TimeoutError as error:
                if error.errno or time.monotonic() > self._due_s:  # an errno means a dead connection
                    raise

    def readinto(self, buffer: Any) -> int:
        count = self._receive(buffer)
        self._owed_bytes -= count
        if self._owed_bytes <= 0:
            self._owed_bytes, self._due_s = _LEAST_PROGRESS_BYTES, time.monotonic() + self._timeout_s
        elif count and time.monotonic() > self._due_s:
            raise TimeoutError("its answer only trickles in")
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


class Response(http.client.HTTPResponse):
    fields: dict[str, str]
    """By their names in lower case."""

    def __init__(self, socket: Any, *arguments: Any, timeout_s: float, **options: Any) -> None:
        super().__init__(socket, *arguments, **options)
        self.fp = io.BufferedReader(_Watched(socket, self.fp.detach(), timeout_s))

    def _head_lines(self) -> list[str]:
        lines: list[str] = []
        while len(lines) < _MOST_LINES and (line := self.fp.readline(_MOST_LINE_BYTES)).endswith(b"\n"):
            if line.isspace():
                return lines
            lines.append(line.decode("latin-1"))
        raise http.client.RemoteDisconnected("its head was cut short, or is too long")

    def begin(self) -> None:
        self.status = 100
        while self.status < 200:
            first, *lines = self._head_lines() or [""]
            if not (start := _STATUS_LINE.match(first)):
                raise http.client.BadStatusLine("not HTTP")
            self.status, is_old = int(start[2]), start[1] == "0"
        pairs = (line.partition(":") for line in lines)
        self.fields = fields = {name.lower(): value.strip() for name, _, value in pairs}
        self.chunked, self.chunk_left = fields.get("transfer-encoding", "").lower() == "chunked", None
        length = "0" if self.status in _WITHOUT_BODY else fields.get("content-length", "")
        self.length = int(length) if length.isdecimal() and len(length) < 20 and not self.chunked else None
        ends_by_closing = self.length is None and not self.chunked
        self.will_close = is_old or ends_by_closing or "close" in fields.get("connection", "").lower()
