"""The folder that the probe shares with iobench: one file of orders, and a file of events for each process.

Files need no lock and no connection, so they survive a fork and work on every system.
"""

from __future__ import annotations

import _thread
import json
import os
import sys
from collections import deque
from typing import Any

from ..stalls import Clock

FOLDER_VARIABLE, APPLY_VARIABLE, LOADER_VARIABLE = "IOBENCH_PROBE", "IOBENCH_APPLY", "IOBENCH_PROBE_LOADER"
ORDERS, EVENTS_SUFFIX = "orders.json", ".events"

now = Clock.now


class Channel:
    """Without a folder it discards all events, as under `iobench apply`."""

    def __init__(self) -> None:
        self.folder: str | None = None
        self.orders: dict[str, Any] = {}
        self.events: deque[Any] = deque(maxlen=0)
        self._orders_text = b""
        self._writing = _thread.allocate_lock()

    def forget(self) -> None:
        """A fork has a copy of its parent's events, and perhaps of a lock that is held."""
        self.events.clear()
        self._writing = _thread.allocate_lock()

    def connect(self, folder: str) -> None:
        self.folder, self.events = folder, deque()

    def emit(self, *event: Any) -> None:
        self.events.append(event)

    def flush(self) -> None:
        with self._writing:  # an event refers to earlier ones
            self._write()

    def _write(self) -> None:
        events = []
        try:
            while True:
                events.append(self.events.popleft())
        except IndexError:
            if not events:
                return
        try:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            descriptor = os.open(f"{self.folder}/{os.getpid()}{EVENTS_SUFFIX}", flags, 0o600)
            try:
                os.write(descriptor, json.dumps(events, default=str).encode() + b"\n")
            finally:
                os.close(descriptor)
        except OSError:  # iobench is gone, which reading the orders finds
            pass

    def read_orders(self) -> None:
        """Once iobench is gone nothing else would end the script, so that counts as the order to leave."""
        try:
            with open(f"{self.folder}/{ORDERS}", "rb") as file:
                text = file.read()
        except FileNotFoundError:
            text = b'{"stop_at": 0, "leave": true}'
        except OSError:
            return
        if text != self._orders_text:
            self.orders, self._orders_text = json.loads(text), text
        if not _is_alive(self.orders.get("iobench")):
            self.orders = {"stop_at": 0, "leave": True}


def _is_alive(process: int | None) -> bool:
    return sys.platform != "linux" or not process or os.path.exists(f"/proc/{process}")


channel = Channel()
emit = channel.emit
