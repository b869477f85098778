"""Ending a command so that nothing is harmed.

All ranks pause at the same step. The launchers are suspended, so that none reacts to what follows. Writes
finish, and the ranks exit. Only then do the launchers get a signal, so no handler saves over a checkpoint.
"""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterable

import psutil

from iobench.diagnosis.profiling.events import Process, is_running
from iobench.diagnosis.profiling.trainer import Trainer
from iobench.probe.channel import now

_ORDER_S, _HEARD_S = 0.4, 1
_PAUSING_S, _UNWINDING_S, _LEFTOVERS_S, _WRITING_S = 5, 20, 2, 600
# These remove shared memory and semaphores once all others have ended.
_CLEANERS = ("resource_tracker", "torch_shm_manager")


def _each(act: Callable[[psutil.Process], object], processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            act(process)


def _words(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _is_cleaner(process: psutil.Process) -> bool:
    return any(name in _words(process) for name in _CLEANERS)


class Ending:
    def __init__(self, trainer: Trainer, say: Callable[[str], None]) -> None:
        self._trainer, self._say = trainer, say
        self._known: set[psutil.Process] = set()
        self._has_told_of_writing, self._writing_until_s = False, now() + _WRITING_S
        if trainer.launched.poll() is None:
            self._known.add(psutil.Process(trainer.launched.pid))

    def _probed(self) -> list[Process]:
        return [process for process in self._trainer.events.processes.values() if is_running(process.handle)]

    def _running(self) -> set[psutil.Process]:
        """All of the command's processes, those whose parent has ended too."""
        self._known = set(filter(is_running, [*self._known, *(p.handle for p in self._probed() if p.handle)]))
        _each(lambda process: self._known.update(process.children(recursive=True)), list(self._known))
        return set(filter(is_running, self._known))

    def _ancestors(self, processes: list[Process]) -> set[psutil.Process]:
        found: set[psutil.Process] = set()
        _each(lambda process: found.update(process.parents()), [p.handle for p in processes if p.handle])
        return found & self._running()

    def _mains(self) -> list[Process]:
        """The ranks or, before any batch, the innermost programs."""
        if ranks := [process for process in self._trainer.ranks() if is_running(process.handle)]:
            return ranks
        programs = [
            p
            for p in self._probed()
            if p.handle and not p.is_fork and "multiprocessing" not in _words(p.handle)
        ]
        outer = self._ancestors(programs)
        return [process for process in programs if process.handle not in outer]

    def _is_writing(self) -> bool:
        return any(p.where and p.where.is_writing and now() - p.where.at_s < _HEARD_S for p in self._probed())

    def _wait(self, until: Callable[[], bool], patience_s: float) -> bool:
        """Time spent in writing a file does not count."""
        began_s = quiet_since_s = now()
        while True:
            self._trainer.launched.poll()
            self._trainer.events.read()
            if self._is_writing() and now() < self._writing_until_s:
                quiet_since_s = now()
                if now() - began_s > 2 * _HEARD_S and not self._has_told_of_writing:
                    self._has_told_of_writing = True
                    self._say("iobench: waiting for the script to finish writing a file")
            elif until():
                return True
            elif now() > quiet_since_s + patience_s:
                return False
            time.sleep(0.03)

    def _pause(self, mains: list[Process]) -> None:
        """Ranks stop at one step, as a rank that is left alone in an all-reduce would hang or fail."""
        step, period_s = 0, 0.0
        if len(steps := max((process.steps for process in mains), key=len, default=[])) > 1:
            latest = steps[-20:]
            period_s = (latest[-1].at_s - latest[0].at_s) / (len(latest) - 1)
            step = len(steps) + 1 + math.ceil(_ORDER_S / period_s) if len(mains) > 1 else 0
        self._trainer.order(stop_at=step, samples=False)

        def are_paused() -> bool:
            return all(
                p.where and (p.where.is_paused or p.thread is None) for p in mains if is_running(p.handle)
            )

        if not self._wait(are_paused, _PAUSING_S + 3 * period_s) and step:
            self._trainer.order(stop_at=0)
            self._wait(are_paused, _PAUSING_S)

    def _kill(self, processes: Iterable[psutil.Process]) -> None:
        for process in filter(is_running, processes):
            self._say(f"iobench: process {process.pid} ({_words(process)[:60]}) does not end, and is killed")
            _each(psutil.Process.kill, [process])

    def _signal(self, process: psutil.Process) -> None:
        """Python answers SIGINT by unwinding, and a shell ends on SIGTERM."""
        is_python = process.pid in self._trainer.events.processes and psutil.POSIX
        process.send_signal(signal.SIGINT if is_python else signal.SIGTERM)

    def _others(self) -> set[psutil.Process]:
        return {process for process in self._running() if not _is_cleaner(process)}

    def _tell_to_end(self, processes: set[psutil.Process]) -> None:
        self._trainer.order(ends=[process.pid for process in processes])

    def _end_leftovers(self, launchers: set[psutil.Process]) -> None:
        _each(self._signal, launchers)
        _each(psutil.Process.resume, launchers)
        if launchers:
            self._wait(lambda: not any(map(is_running, launchers)), _LEFTOVERS_S)
        self._tell_to_end(self._others())
        if not self._wait(lambda: not self._others(), _LEFTOVERS_S if self._probed() else 0):
            _each(psutil.Process.terminate, self._others())
            if not self._wait(lambda: not self._others(), _PAUSING_S):
                self._kill(self._others())
        self._wait(lambda: not self._running() and self._trainer.launched.poll() is not None, _LEFTOVERS_S)

    def end(self) -> None:
        self._trainer.events.read()
        mains = self._mains()
        handles = {process.handle for process in mains if process.handle}
        self._pause(mains)
        launchers = self._ancestors(mains) - handles
        _each(psutil.Process.suspend, launchers)
        try:
            self._trainer.order(leave=True, ends=[process.pid for process in mains])
            if not self._wait(lambda: not any(map(is_running, handles)), _PAUSING_S):
                # Python waits for the processes that fill a queue, unless they are daemons.
                self._tell_to_end(self._others() - launchers)
                if not self._wait(lambda: not any(map(is_running, handles)), _UNWINDING_S):
                    self._kill(handles)
        finally:
            self._trainer.launched.mute()
            self._end_leftovers(launchers)
