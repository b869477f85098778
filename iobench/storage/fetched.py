"""Ranges that threads are fetching. It stands in where there is no page cache, or hints to it are ignored."""

import bisect
import threading
from collections.abc import Callable

import numpy as np

from iobench.storage.base import Blob, Sizes, Starts
from iobench.storage.overlap import PendingCall
from iobench.system.descriptors import after_fork

MOST_AHEAD_BYTES = 256 * 2**20
"""The most that a process fetches ahead. Beyond it, a range is fetched when it is needed."""
_WINDOW_BYTES = 32 * 2**20


class _Allowance:
    def __init__(self) -> None:
        self._restart()
        after_fork(self._restart)

    def _restart(self) -> None:
        self.left_bytes, self._lock = MOST_AHEAD_BYTES, threading.RLock()

    def add(self, size_bytes: int) -> None:
        with self._lock:
            self.left_bytes = min(MOST_AHEAD_BYTES, self.left_bytes + size_bytes)


_ALLOWANCE = _Allowance()


def pieces(starts: Starts, sizes: Sizes, gap_bytes: int, piece_bytes: int) -> list[tuple[int, int]]:
    """Join ranges that lie near each other, and cut long ones. Return each piece's start and end."""
    lows = np.asarray(starts, np.int64)
    joined: list[list[int]] = []
    for low, high in sorted(zip(lows.tolist(), (lows + sizes).tolist())):
        last = joined[-1] if joined else None
        if last and low <= last[1] + (gap_bytes if high - last[0] <= piece_bytes else -1):
            last[1] = max(last[1], high)
        else:
            joined.append([low, high])
    return [(at, min(at + piece_bytes, high)) for low, high in joined for at in range(low, high, piece_bytes)]


class Fetched(Blob):
    """Serves one read, on one thread. What was not asked for comes from the blob itself."""

    is_mappable = False
    local_path = None

    def __init__(self, blob: Blob, spans: list[tuple[int, int]], read: Callable[[int, int], bytes]) -> None:
        self._jobs: dict[int, PendingCall[bytes]] = {}
        self._blob, self._spans, self._read = blob, spans, read
        self.fs, self.path = blob.fs, blob.path
        self.size_bytes, self.version = blob.size_bytes, blob.version
        self._lows = [low for low, _ in spans]
        self._next = self._held_bytes = 0
        self._start_ahead(0)

    def _start(self, number: int) -> PendingCall[bytes]:
        low, high = self._spans[number]
        self._jobs[number] = job = PendingCall(self._read, low, high - low)
        self._held_bytes += high - low
        _ALLOWANCE.add(low - high)
        return job

    def _drop(self, number: int) -> None:
        low, high = self._spans[number]
        self._jobs.pop(number).cancel()
        self._held_bytes -= high - low
        _ALLOWANCE.add(high - low)

    def _start_ahead(self, current: int) -> None:
        while self._next < len(self._spans):
            if self._held_bytes >= _WINDOW_BYTES or _ALLOWANCE.left_bytes <= 0:
                oldest = next(iter(self._jobs), current)
                if oldest >= current:
                    return
                self._drop(oldest)
            else:
                if self._next not in self._jobs:
                    self._start(self._next)
                self._next += 1

    def _piece(self, number: int) -> bytes:
        job = self._jobs.get(number)
        if job is None:
            while self._held_bytes >= _WINDOW_BYTES:
                self._drop(next(iter(self._jobs)))
            job = self._start(number)
        self._start_ahead(number)
        return job.result()

    def head(self, size: int, offset: int = 0) -> bytes:
        parts, end = [], min(offset + size, self.size_bytes)
        while offset < end:
            number = bisect.bisect_right(self._lows, offset) - 1
            if number < 0 or offset >= self._spans[number][1]:
                parts.append(self._blob.head(end - offset, offset))
                break
            low, high = self._spans[number]
            parts.append(self._piece(number)[offset - low : end - low])
            offset = high
        return b"".join(parts)

    def check(self) -> None:
        self._blob.check()

    def __del__(self) -> None:
        for number in list(self._jobs):
            self._drop(number)
