"""The one seam to whatever runs tasks: this process, a pool of processes, or any `Executor`."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from multiprocessing import resource_tracker
from typing import Any, TypeVar

from iobench.core.errors import Error, UsageError, require
from iobench.core.hints import with_same_spelling
from iobench.system.limits import usable_cpus
from iobench.system.signals import children_deaf_to_ctrl_c

Tag = TypeVar("Tag")
# Starting processes takes about this long, so shorter jobs are done before they could help.
_START_UP_S = 0.25
_HEAVY_BYTES = 128 * 2**20
_ABANDON_S, _FEEDER_S, _PATIENCE_S = 30, 1, 2


def _become_worker(parent_id: int) -> None:
    """Leave Ctrl-C to the parent, and never write on after it has been killed."""
    import psutil

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # numcodecs makes a lock. Other start methods name it, and warn of a leak after a kill.
    if "fork" in multiprocessing.get_all_start_methods():
        multiprocessing.set_start_method("fork", force=True)

    def watch_parent() -> None:
        try:
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        finally:
            os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def dask_client(scheduler: str) -> Any:
    try:
        return require("distributed", "dask").Client(scheduler, timeout=10, set_as_default=False)
    except (ImportError, OSError, ValueError) as error:
        raise Error(f"cannot use the scheduler at {scheduler}: {error}") from error


class Workers:
    def __init__(self, jobs: int | None = None, executor: Executor | str | None = None) -> None:
        if jobs is not None and jobs < 1:
            raise UsageError(f"jobs is a number of processes from 1 up, not {jobs}")
        self.jobs = jobs or usable_cpus()
        self._scheduler = executor if isinstance(executor, str) else None
        self._executor = None if isinstance(executor, str) else executor
        self._stop: Callable[[], Any] = lambda: None
        self._inline_s = 0.0
        self._owns_pool = False
        self._running: dict[Future[Any], Any] = {}

    def __enter__(self) -> "Workers":
        if self._scheduler:
            client = dask_client(self._scheduler)
            self._executor, self._stop = client.get_executor(pure=False), client.close
            self.jobs = max(self.jobs, sum(client.nthreads().values()))
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()
        self._stop()

    def abandon(self) -> None:
        """End the tasks in flight, so that none writes on after an error."""
        running, self._running = self._running, {}
        if running and self._owns_pool:
            self._stop()
            self._executor, self._owns_pool, self._stop = None, False, lambda: None
        else:
            # Waiting comes first, as dask calls a task cancelled while it still runs.
            for future in wait(running, 0 if self._lacks_workers() else _ABANDON_S).not_done:
                future.cancel()

    def _lacks_workers(self) -> bool:
        client = getattr(self._executor, "_client", None)  # only dask's executor can be asked
        with contextlib.suppress(AttributeError, OSError):
            return client is not None and not client.nthreads()
        return False

    def _wait_for_any(self) -> set[Future[Any]]:
        has_said = False
        while not (done := wait(self._running, _PATIENCE_S, FIRST_COMPLETED).done):
            if not has_said and (has_said := self._lacks_workers()):
                logging.getLogger("iobench").warning("The dask scheduler has no workers; waiting for one.")
        return done

    def _start_pool(self) -> None:
        # loky, unlike multiprocessing, needs neither a fork nor a guard in the caller's script.
        import loky

        if os.name == "posix":
            resource_tracker.ensure_running()  # later, with the first worker, this would unblock Ctrl-C
        pool = self._executor = loky.ProcessPoolExecutor(
            self.jobs, initializer=_become_worker, initargs=(os.getpid(),)
        )
        older_threads = set(threading.enumerate())

        def stop() -> None:
            pool.shutdown(kill_workers=True)
            # loky leaves this thread to free its locks, and warns of a leak if the program ends meanwhile.
            for thread in set(threading.enumerate()) - older_threads:
                if thread.name == "QueueFeederThread":
                    thread.join(_FEEDER_S)

        self._owns_pool, self._stop = True, stop

    def run(
        self, function: Callable[..., Any], tasks: Iterable[tuple[Tag, tuple[Any, ...]]], size_bytes: int = 0
    ) -> Iterator[tuple[Tag, Any]]:
        """Yield each task's tag and result as it finishes, with a bounded number in flight."""
        running = self._running = {}

        def finished() -> Iterator[tuple[Tag, Any]]:
            done = self._wait_for_any()
            for future in sorted(done, key=lambda future: future.exception() is not None):
                yield running.pop(future), future.result()

        try:
            for tag, arguments in tasks:
                is_long = self._inline_s > _START_UP_S or size_bytes > _HEAVY_BYTES
                if self._executor is None and self.jobs > 1 and is_long:
                    self._start_pool()
                if self._executor is None:
                    started_s = time.perf_counter()
                    result = function(*arguments)
                    self._inline_s += time.perf_counter() - started_s
                    yield tag, result
                    continue
                with children_deaf_to_ctrl_c() if self._owns_pool else contextlib.nullcontext():
                    running[self._executor.submit(with_same_spelling(function), *arguments)] = tag
                if len(running) >= 2 * self.jobs:
                    yield from finished()
            while running:
                yield from finished()
        except BrokenExecutor as error:
            raise Error(
                "a worker process died, perhaps for lack of memory; run the same command again"
            ) from error
