"""Loading batches ahead on threads, in order, with as many of them as pay."""

import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from iobench.storage.overlap import dismiss_threads
from iobench.training.batches import size_bytes

MOST_THREADS, MOST_AHEAD_BYTES = 16, 512 * 2**20
_SPARE_BATCHES = 2
_WINDOW_S, _STARVED_FROM, _REQUIRED_GAIN = 0.1, 0.05, 1.15
_CLEAR_GAIN, _CONFIRMING_WINDOWS, _COMPUTES_FROM_CORES = 1.6, 3, 0.5
_MOST_PATIENCE = 256
_END = object()


class _Window(NamedTuple):
    threads: int
    rate: float
    waiting: float
    """The trainer's share of time."""
    cores: float
    """What the loading threads keep busy."""

    def beats(self, other: "_Window") -> bool:
        # Work that computes gains only by using more cores. Anything else is the machine's own drift.
        if other.cores > _COMPUTES_FROM_CORES and self.cores < _REQUIRED_GAIN * other.cores:
            return False
        return self.rate >= _REQUIRED_GAIN * other.rate


class Width:
    """How many batches load at once. It doubles while the trainer waits, and goes back if that is no help."""

    def __init__(self, threads: int, may_grow: Callable[[], bool]) -> None:
        self.threads, self._may_grow = threads, may_grow
        self._before: _Window | None = None
        """During a trial: what it has to beat."""
        self._patience = self._countdown = self._unconfirmed = 0
        self.restart()

    def restart(self) -> None:
        """The batches that are under way say nothing of this width."""
        self._batches, self._since_s = -self.threads, time.perf_counter()
        self._waited_s = self._cpu_s = 0.0

    def note(self, waited_s: float, cpu_s: float) -> None:
        self._batches, now_s = self._batches + 1, time.perf_counter()
        if self._batches <= 0:
            self._since_s = now_s
            return
        self._waited_s, self._cpu_s = self._waited_s + waited_s, self._cpu_s + cpu_s
        if (wall_s := now_s - self._since_s) >= _WINDOW_S and self._batches >= max(2, self.threads):
            self._judge(
                _Window(self.threads, self._batches / wall_s, self._waited_s / wall_s, self._cpu_s / wall_s)
            )
            self.restart()

    def _judge(self, now: _Window) -> None:
        if before := self._before:
            if not now.beats(before) and now.waiting > before.waiting / 2:
                self.threads = before.threads
                self._patience = self._countdown = min(4 * self._patience + 4, _MOST_PATIENCE)
            elif now.rate < _CLEAR_GAIN * before.rate and self._unconfirmed:
                self._unconfirmed -= 1  # a small gain may be noise, and a thread that is kept costs memory
                return
            self._before = None
        self._countdown -= 1
        if (
            now.waiting > _STARVED_FROM
            and self._countdown < 0
            and self.threads < MOST_THREADS
            and self._may_grow()
        ):
            self._before, self._unconfirmed = now, _CONFIRMING_WINDOWS
            self.threads = min(2 * self.threads, MOST_THREADS)


class _Prefetcher:
    def __init__(self, load: Callable[[Any], Any], tasks: Iterator[Any], width: Width) -> None:
        self._load, self._tasks, self._width = load, tasks, width
        self._changed = threading.Condition()
        self._loaded: dict[int, tuple[Any, BaseException | None, float]] = {}
        self._threads: list[threading.Thread] = []
        self._started = self._taken = self._batch_bytes = 0
        self._has_ended = False

    def _has_room(self) -> bool:
        room = self._width.threads
        if self._batch_bytes:
            room = min(room + _SPARE_BATCHES, max(1, MOST_AHEAD_BYTES // self._batch_bytes))
        return self._started - self._taken < room

    def _work(self, lane: int) -> None:
        while True:
            before_s = time.thread_time()
            try:
                with self._changed:
                    while not (self._has_ended or (lane < self._width.threads and self._has_room())):
                        self._changed.wait()
                    if self._has_ended:
                        return
                    number, self._started = self._started, self._started + 1
                    task = next(self._tasks, _END)
                batch, failure = _END if task is _END else self._load(task), None
                self._batch_bytes = max(self._batch_bytes, size_bytes(batch), 1)
            except BaseException as error:
                batch, failure = _END, error
            with self._changed:
                self._loaded[number] = batch, failure, time.thread_time() - before_s
                self._has_ended |= batch is _END
                self._changed.notify_all()
            del batch

    def take(self) -> Any:
        while len(self._threads) < self._width.threads:
            arguments = (len(self._threads),)
            self._threads.append(threading.Thread(None, self._work, "iobench-loader", arguments, daemon=True))
            self._threads[-1].start()
        asked_s = time.perf_counter()
        with self._changed:
            while self._taken not in self._loaded:
                self._changed.wait()
            batch, failure, cpu_s = self._loaded.pop(self._taken)
            self._taken += 1
            self._width.note(time.perf_counter() - asked_s, cpu_s)
            self._changed.notify_all()
        if failure:
            raise failure
        return batch

    def close(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()
        for thread in self._threads:
            if (
                thread.is_alive() and thread is not threading.current_thread()
            ):  # a collection may run anywhere
                thread.join()
        self._loaded.clear()
        dismiss_threads()


def ahead(load: Callable[[Any], Any], tasks: Iterator[Any], width: Width) -> Generator[Any, None, None]:
    """Yield `load(task)` for each task. A failure is raised in its turn, and no thread outlives this."""
    prefetcher = _Prefetcher(load, tasks, width)
    width.restart()
    try:
        while (batch := prefetcher.take()) is not _END:
            yield batch
    finally:
        if not sys.is_finalizing():  # then its threads no longer run
            prefetcher.close()
