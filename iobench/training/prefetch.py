"""Loading batches ahead on threads, in order, within a bound on memory."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from iobench.storage.overlap import dismiss_threads, giving_up

MOST_AHEAD_BYTES = 256 * 2**20
"""For all that waits or is being decoded. The batch that is needed next may take two pieces beyond it."""
SPARE_BATCHES = 2
_MOST_WORKING_BYTES = 128 * 2**20

Reserve: TypeAlias = Callable[[int], None]
Load: TypeAlias = Callable[[Reserve], Iterator[Any]]
"""Yields a batch in pieces, and reserves the bytes of each before it allocates them."""


class _Abandoned(BaseException):
    pass


@dataclass(eq=False)
class _Job:
    load: Load
    pieces: deque[tuple[Any, int]] = field(default_factory=deque)
    held_pieces: int = 0
    held_bytes: int = 0
    """Of the pieces that are finished and not used up."""
    unfinished_bytes: int = 0
    working_bytes: int = 0
    is_done: bool = False
    is_abandoned: bool = False
    failure: BaseException | None = None


class Prefetcher:
    def __init__(self, wanted_threads: Callable[[], int]) -> None:
        """`wanted_threads` is asked at each batch."""
        self._wanted_threads, self._lanes, self._changed = wanted_threads, 1, threading.Condition()
        self._jobs: deque[_Job] = deque()
        self._started = 0
        self._threads: list[threading.Thread] = []
        self._has_ended, self._process = False, os.getpid()

    def submit(self, load: Load) -> None:
        with self._changed:
            self._jobs.append(_Job(load))
            if self._may_start():
                self._changed.notify_all()

    def take(self) -> Generator[Any, None, None]:
        """Yield the pieces of the oldest batch. Its failure is raised here, and leaves the others alone."""
        self._lanes = self._wanted_threads()
        while len(self._threads) < self._lanes:
            lane = (len(self._threads),)
            self._threads.append(threading.Thread(None, self._work, "iobench-loader", lane, daemon=True))
            self._threads[-1].start()
        job, used_bytes = self._jobs[0], None
        try:
            while True:
                with self._changed:
                    if used_bytes is not None:
                        job.held_pieces, job.held_bytes = job.held_pieces - 1, job.held_bytes - used_bytes
                        self._changed.notify_all()
                    self._changed.wait_for(lambda: job.pieces or job.is_done)
                if not job.pieces:
                    break
                used_bytes = job.pieces[0][1]
                yield job.pieces.popleft()[0]
        finally:
            with self._changed:
                job.is_abandoned = True
                if self._jobs:
                    self._jobs.popleft()
                self._started = max(0, self._started - 1)
                self._changed.notify_all()
        if job.failure:
            raise job.failure

    def _may_start(self) -> bool:
        return self._started < min(len(self._jobs), self._lanes + SPARE_BATCHES)

    def _work(self, lane: int) -> None:
        while True:
            with self._changed:
                while not (self._has_ended or (lane < self._lanes and self._may_start())):
                    self._changed.wait()
                if self._has_ended:
                    return
                job, self._started = self._jobs[self._started], self._started + 1
            self._run(job)
            del job

    def _run(self, job: _Job) -> None:
        try:
            for piece in job.load(lambda size_bytes: self._reserve(job, size_bytes)):
                with self._changed:
                    job.pieces.append((piece, job.unfinished_bytes))
                    job.held_pieces, job.held_bytes = (
                        job.held_pieces + 1,
                        job.held_bytes + job.unfinished_bytes,
                    )
                    job.unfinished_bytes = job.working_bytes = 0
                    self._changed.notify_all()
                del piece
        except BaseException as error:
            job.failure = error
        with self._changed:
            job.is_done = True
            job.unfinished_bytes = job.working_bytes = 0
            self._changed.notify_all()

    def _reserve(self, job: _Job, size_bytes: int) -> None:
        # A decoder holds the file's bytes and its own copy of the values.
        working_bytes = min(2 * size_bytes, _MOST_WORKING_BYTES)

        def fits() -> bool:
            if job is self._jobs[0] and job.held_pieces < 2:
                return True
            in_use = sum(
                other.held_bytes + other.unfinished_bytes + other.working_bytes for other in self._jobs
            )
            return in_use + size_bytes + working_bytes <= MOST_AHEAD_BYTES

        with self._changed:
            self._changed.wait_for(lambda: self._has_ended or job.is_abandoned or fits())
            if self._has_ended or job.is_abandoned:
                raise _Abandoned
            job.unfinished_bytes, job.working_bytes = job.unfinished_bytes + size_bytes, working_bytes

    def close(self) -> None:
        """Wait for what is under way, so that no thread outlives this."""
        if sys.is_finalizing() or os.getpid() != self._process:  # then its threads no longer run
            return
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()
        if threading.current_thread() in self._threads:  # a collection may run anywhere, even under the lock
            return
        with giving_up([thread.ident for thread in self._threads]):
            for thread in self._threads:
                thread.join()
        self._jobs.clear()
        dismiss_threads()
