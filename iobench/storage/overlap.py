"""Blocking requests side by side, on one bounded pool of threads that exist only while they are of use."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from iobench.system.descriptors import after_fork, descriptor_limit
from iobench.system.forks import READING

T = TypeVar("T")
R = TypeVar("R")
MOST_THREADS = max(4, min(128, descriptor_limit() // 8))
_IDLE_S = 10


class _Manner(threading.local):
    overlaps = False
    """Whether this thread reads from storage whose latency is high enough to be worth threads."""
    is_ordered = False
    """Whether it reads from storage that serves one request at a time, with a seek for each."""
    patron: int | None = None
    """On a thread of the pool: the id of the thread that submitted its job."""


MANNER = _Manner()
_GIVEN_UP: set[int | None] = set()
after_fork(_GIVEN_UP.clear)


def _patron() -> int:
    return MANNER.patron or threading.get_ident()


@contextlib.contextmanager
def giving_up(threads: Collection[int | None]) -> Iterator[None]:
    """Meanwhile these threads, and the jobs that they started, fail rather than wait out an outage."""
    _GIVEN_UP.update(threads)
    try:
        yield
    finally:
        _GIVEN_UP.difference_update(threads)


def is_given_up() -> bool:
    return _patron() in _GIVEN_UP


class PendingCall(Generic[R]):
    """Starts when a thread is free. Whoever needs it first runs it instead, so no job waits for a thread."""

    __slots__ = ("_call", "_error", "_patron", "_result", "_running", "_unclaimed")
    _result: R

    def __init__(self, function: Callable[..., R], *arguments: Any) -> None:
        self._unclaimed = [(function, arguments)]
        self._call = READING.calls.get(threading.get_ident())
        self._patron = _patron()
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        _POOL.submit(self)

    def run(self, *, unless_unstarted: bool = False) -> None:
        try:
            function, arguments = self._unclaimed.pop()
        except IndexError:
            return
        try:
            if not unless_unstarted:
                self._result = function(*arguments)
        except BaseException as error:
            self._error = error
        finally:
            self._running.release()

    def wait(self) -> None:
        with self._running:
            pass

    def cancel(self) -> None:
        self.run(unless_unstarted=True)

    def result(self) -> R:
        self.run()
        self.wait()
        if self._error:
            raise self._error
        return self._result


class _Pool:
    def __init__(self) -> None:
        self._restart()
        after_fork(self._restart)

    def _restart(self) -> None:
        self._jobs: queue.SimpleQueue[PendingCall[Any] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._unfinished = 0

    def submit(self, job: PendingCall[Any]) -> None:
        with self._lock:
            self._unfinished += 1
            if len(self._threads) < min(self._unfinished, MOST_THREADS):
                thread = threading.Thread(target=self._serve, name="iobench-fetcher", daemon=True)
                with contextlib.suppress(RuntimeError):  # no more are allowed, or Python is shutting down
                    thread.start()
                    self._threads.add(thread)
            self._jobs.put(job)

    def _serve(self) -> None:
        MANNER.overlaps = True
        with contextlib.suppress(queue.Empty):
            while job := self._jobs.get(timeout=_IDLE_S):
                READING.help(job._call)
                MANNER.patron = job._patron
                job.run()
                del job  # closing what only it refers to may take a library's lock
                READING.__exit__()
                with self._lock:
                    self._unfinished -= 1
        with self._lock:
            self._threads.discard(threading.current_thread())

    def dismiss(self) -> None:
        with self._lock:
            threads = list(self._threads)
            for _ in threads:
                self._jobs.put(None)
        # Wait only briefly if jobs are still running: they may belong to another reader.
        deadline_s = time.monotonic() + (0.1 if self._unfinished else 1)
        for thread in threads:
            thread.join(max(0, deadline_s - time.monotonic()))


_POOL = _Pool()
dismiss_threads = _POOL.dismiss


def _end(helpers: list[PendingCall[None]]) -> None:
    for helper in helpers:
        helper.cancel()
    for helper in helpers:  # none may write into a result later
        helper.wait()


def overlap(function: Callable[[T], R], items: Sequence[T], *, on_cores: int = 0) -> list[R]:
    """Call a function on all items at once. A failure stops further calls, and the earliest is raised.

    `on_cores` is for work that computes rather than waits: so many threads do it, in the caller's manner.
    """
    overlaps = MANNER.overlaps or not on_cores
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    waiting = deque(enumerate(items))

    def work() -> None:
        before, MANNER.overlaps = MANNER.overlaps, overlaps
        try:
            while waiting:
                try:
                    number, item = waiting.popleft()
                except IndexError:
                    return
                try:
                    results[number] = function(item)
                except Exception as error:
                    errors[number] = error
                    waiting.clear()
        finally:
            MANNER.overlaps = before

    helpers: list[PendingCall[None]] = []
    try:
        while len(helpers) < min(len(items), on_cores or MOST_THREADS + 1) - 1 and waiting:
            helpers.append(PendingCall(work))
        work()
        _end(helpers)
    except BaseException:  # such as Ctrl-C
        waiting.clear()
        with giving_up([_patron()]):
            _end(helpers)
        raise
    if errors:
        raise errors[min(errors)]
    return results


_MAKERS: dict[Hashable, Any] = {}
after_fork(_MAKERS.clear)


@contextlib.contextmanager
def taking_turns(key: Hashable) -> Iterator[None]:
    """For what many items share, such as an index: one thread fetches it, and the others then find it."""
    try:
        with _MAKERS.setdefault(key, threading.RLock()):
            yield
    finally:
        _MAKERS.pop(key, None)
