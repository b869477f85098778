"""Loading batches ahead on threads, in order, with as many of them as pay."""

import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from iobench.storage.overlap import dismiss_threads
from iobench.training.batches import size_bytes

MOST_THREADS, MOST_AHEAD_BYTES = 16, 512 * 2**20
_SPARE_BATCHES = 2
_WINDOW_S, _STARVED_FROM, _REQUIRED_GAIN = 0.1, 0.05, 1.15
_MOST_PATIENCE = 256
_END = object()


class Width:
    """How many batches load at once. It doubles while the trainer waits, and goes back if that is no help."""

    def __init__(self, threads: int, may_grow: Callable[[], bool]) -> None:
        self.threads, self._may_grow = threads, may_grow
        self._before: tuple[int, float, float] | None = None
        """During a trial: the threads, the rate and the share of waiting that it has to beat."""
        self._patience = self._countdown = 0
        self.restart()

    def restart(self) -> None:
        """The batches that are under way say nothing of this width."""
        self._batches, self._waited_s, self._since_s = -self.threads, 0.0, time.perf_counter()

    def note(self, waited_s: float) -> None:
        self._batches, now_s = self._batches + 1, time.perf_counter()
        if self._batches <= 0:
            self._since_s = now_s
            return
        self._waited_s += waited_s
        if (wall_s := now_s - self._since_s) >= _WINDOW_S and self._batches >= max(2, self.threads):
            self._judge(self._batches / wall_s, self._waited_s / wall_s)
            self.restart()

    def _judge(self, rate: float, waiting: float) -> None:
        if before := self._before:
            self._before = None
            if rate < _REQUIRED_GAIN * before[1] and waiting > before[2] / 2:
                self.threads = before[0]
                self._patience = self._countdown = min(4 * self._patience + 4, _MOST_PATIENCE)
        self._countdown -= 1
        if (
            waiting > _STARVED_FROM
            and self._countdown < 0
            and self.threads < MOST_THREADS
            and self._may_grow()
        ):
            self._before, self.threads = (self.threads, rate, waiting), min(2 * self.threads, MOST_THREADS)


class _Prefetcher:
    def __init__(self, load: Callable[[Any], Any], tasks: Iterator[Any], width: Width) -> None:
        self._load, self._tasks, self._width = load, tasks, width
        self._changed = threading.Condition()
        self._loaded: dict[int, tuple[Any, BaseException | None]] = {}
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
                self._loaded[number] = batch, failure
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
            batch, failure = self._loaded.pop(self._taken)
            self._taken += 1
            self._width.note(time.perf_counter() - asked_s)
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
