"""A fork waits for other threads' reads. The child would inherit each lock that a library holds for them."""

import os
import sys
import threading
import time
from threading import get_ident

# A read that is stuck on its storage must not stop the trainer from starting its workers.
_MOST_WAIT_S = 10


class _Reading:
    """Entered around every call into a format. Any number of threads may be inside."""

    def __init__(self) -> None:
        self._door = threading.RLock()
        self._depths: dict[int, int] = {}
        self.calls: dict[int, object] = {}
        """For each thread that is inside, a token of its outermost entry."""
        self._module_count = self._closings = 0

    def __enter__(self) -> None:
        thread = get_ident()
        if depth := self._depths.get(thread):
            self._depths[thread] = depth + 1
        else:
            with self._door:
                self._depths[thread], self.calls[thread] = 1, object()
            self._stay_first()

    def __exit__(self, *exception: object) -> None:
        thread = get_ident()
        if self._depths[thread] > 1:
            self._depths[thread] -= 1
        else:
            del self._depths[thread], self.calls[thread]

    def help(self, call: object) -> None:
        """Enter on behalf of another thread's call, without the lock: a fork may hold it to wait for that."""
        thread = get_ident()
        self._depths[thread], self.calls[thread] = 1, call

    def _stay_first(self) -> None:
        """Register again after new imports, so that our hook runs before a library's hook takes its lock."""
        if len(sys.modules) != self._module_count and hasattr(os, "register_at_fork"):
            self._module_count = len(sys.modules)
            os.register_at_fork(before=self._close, after_in_parent=self._open, after_in_child=self._restart)

    def _close(self) -> None:
        self._door.acquire()
        self._closings += 1
        if self._closings > 1:  # another hook of this fork has waited already
            return
        deadline_s = time.monotonic() + _MOST_WAIT_S
        while self._depths.copy().keys() - {get_ident()} and time.monotonic() < deadline_s:
            time.sleep(0.001)

    def _open(self) -> None:
        if self._closings:  # a hook that was added in mid-fork has closed nothing
            self._closings -= 1
            self._door.release()

    def _restart(self) -> None:
        self._door, self._closings = threading.RLock(), 0
        self._depths = {thread: depth for thread, depth in self._depths.items() if thread == get_ident()}
        self.calls = {thread: object() for thread in self._depths}


READING = _Reading()
READING._stay_first()
