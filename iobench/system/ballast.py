"""Holding memory in a process of our own, so that the page cache has only so much. Run as `python -m`."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from iobench.system.limits import cache_memory_bytes

_BLOCK_BYTES, _TOLERANCE_BYTES = 2**28, 2**24


@contextlib.contextmanager
def leaving_free(free_bytes: float) -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether the rest is still held. The holder ends with this process."""
    command = [sys.executable, "-P", "-m", __name__, str(int(free_bytes))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as holder:
        try:
            holder.stdout.readline()  # type: ignore[union-attr]
            yield lambda: holder.poll() is None
        finally:
            holder.kill()


def _hold(free_bytes: int) -> None:
    with contextlib.suppress(OSError):  # should memory run out, the kernel kills this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    blocks = []
    while (spare_bytes := cache_memory_bytes() - free_bytes) > _TOLERANCE_BYTES:
        blocks.append(np.ones(min(spare_bytes, _BLOCK_BYTES), np.uint8))  # numpy asks for huge pages
    print(flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _hold(int(sys.argv[1]))
