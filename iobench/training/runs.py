"""Rows and windows, of which a batch costs less to copy than to hand from one thread to another."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from iobench.reading.executor import thread_count
from iobench.training.devices import Sent
from iobench.training.epochs import Epoch, Task
from iobench.training.feeds import Feed, Send
from iobench.training.fetching import Fetcher, Request
from iobench.training.prefetch import SPARE_BATCHES, Prefetcher, Reserve

_MOST_BATCHES, _MOST_BYTES = 64, 4 * 2**20
_BRIEF_S = 4e-3
"""A run that takes much longer would only delay its first batch."""


class InRuns(Feed):
    """Several batches in a row are read in one copy, for as long as that takes next to no time."""

    def __init__(self, epoch: Epoch, fetcher: Fetcher, send: Send, threads: Callable[[], int]) -> None:
        super().__init__(epoch, fetcher, send)
        self._reader = _RunReader(fetcher, send)
        self._threads = functools.partial(self._reader.threads, threads)
        self._prefetcher = Prefetcher(self._threads)
        self._runs: deque[int] = deque()
        """The number of batches in each that is under way."""
        self._ready: deque[Any] = deque()

    def take(self) -> tuple[Task, Sent]:
        if not self._ready:
            self._submit_runs()
            if not self._runs:
                raise StopIteration
            self._ready = deque([None] * self._runs.popleft())  # in case the wait is interrupted
            with contextlib.closing(self._prefetcher.take()) as pieces:
                (self._ready,) = pieces
        task, read = self._under_way.popleft(), self._ready.popleft()
        if read is None:
            read = self._reader.result(self._request(task), None)
        if isinstance(read, Exception):
            raise read
        if self._fetcher.stacks:
            return task, read
        return task, self._send(self._fetcher.finish(self._request(task), read))

    def _submit_runs(self) -> None:
        while len(self._runs) <= self._threads() + SPARE_BATCHES and self._epoch.has_more():
            tasks = [task for _, task in zip(range(self._reader.batches), self._epoch)]
            self._under_way.extend(tasks)
            self._prefetcher.submit(functools.partial(self._reader.read, list(map(self._request, tasks))))
            self._runs.append(len(tasks))

    def close(self) -> None:
        self._prefetcher.close()


class _RunReader:
    def __init__(self, fetcher: Fetcher, send: Send) -> None:
        self._fetcher, self._send = fetcher, send
        self.batches = 1
        """For the next run."""

    def threads(self, for_storage: Callable[[], int]) -> int:
        """Where the data is cached, one thread copies while another is in Python."""
        return max(for_storage(), min(2, thread_count()) if self.batches > 1 else 1)

    def read(self, requests: list[Request], reserve: Reserve) -> Iterator[deque[Any]]:
        """Yield, for each batch, what `InRuns.take` needs of it or its failure."""
        size_bytes = self._fetcher.gathered_bytes * sum(len(request.indices) for request in requests)
        reserve(size_bytes)
        started_s = time.perf_counter()
        reads = None
        if len(requests) > 1:
            with contextlib.suppress(Exception):  # each batch then meets its own failure
                reads = self._fetcher.read_run(requests)
        results = deque(map(self.result, requests, reads or [None] * len(requests)))
        growth = min(
            4, _BRIEF_S / max(1e-6, time.perf_counter() - started_s), _MOST_BYTES / max(1, size_bytes)
        )
        self.batches = max(1, min(_MOST_BATCHES, int(growth * len(requests))))
        yield results

    def result(self, request: Request, read: Any) -> Any:
        """A batch that has not been read with its run is read now."""
        fetcher = self._fetcher
        try:
            if read is None:
                read = fetcher.load(request) if fetcher.stacks else list(fetcher.read(request, None))
            return self._send(read) if fetcher.stacks else read
        except Exception as error:
            return error
