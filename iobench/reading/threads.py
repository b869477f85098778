"""A few threads for heavy reads, in a process that has no DataLoader workers to do them."""

import contextlib
import functools
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from iobench.system.descriptors import READER_THREADS, after_fork
from iobench.system.limits import usable_cpus

_MOST_THREADS = 4


@functools.cache
def thread_count() -> int:
    """A child process is one of several workers already."""
    if (asked := os.environ.get("IOBENCH_THREADS", "")).isdigit():
        return max(1, int(asked))
    return 1 if multiprocessing.parent_process() else min(_MOST_THREADS, usable_cpus())


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count() - 1, READER_THREADS)


after_fork(thread_count.cache_clear)
after_fork(_helpers.cache_clear)


def spread(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run jobs on this thread and the helpers. Return each one's result, or the exception that it raised."""
    results: list[Any] = [None] * len(jobs)
    waiting = deque(enumerate(jobs))

    def work() -> None:
        while waiting:
            try:
                number, job = waiting.popleft()
            except IndexError:
                return
            try:
                results[number] = job()
            except Exception as error:
                results[number] = error

    helping = []
    try:
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            for _ in range(min(thread_count(), len(jobs)) - 1):
                helping.append(_helpers().submit(work))
        work()
    finally:
        waiting.clear()
        wait([helper for helper in helping if not helper.cancel()])  # none may write into a result later
    return results
