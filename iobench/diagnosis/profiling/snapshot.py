"""A forked copy of the user's process that holds their loader, and forks again for each experiment.

No experiment can then change the loader, the random state or the next experiment, and any can be ended.
"""

import contextlib
import copy
import faulthandler
import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from typing import Any, Concatenate, ParamSpec, TypeVar

import psutil
from torch.utils.data import DataLoader, dataloader

from iobench.core.errors import Error
from iobench.diagnosis.profiling.hangs import stuck_at
from iobench.diagnosis.profiling.loaders import as_loader, describe, made, rebuilt
from iobench.diagnosis.profiling.places import Site
from iobench.diagnosis.trials.interface import Failure
from iobench.results.profile import LoaderFacts, LoaderSetup
from iobench.system import processes

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
_GRACE_S = 5
_kept: list[Any] = []


def detach() -> None:
    """Give up what is shared with the user's process, so that nothing here can disturb it."""
    os.setsid()
    processes.silence()
    processes.own_file_positions()
    processes.adopt_orphans()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    for found in gc.get_objects():
        if issubclass(type(found), dataloader._MultiProcessingDataLoaderIter):
            _kept.append(dict(vars(found)))
            vars(found).update(_shutdown=True, _data_queue=None, _index_queues=None)
        elif issubclass(type(found), DataLoader):
            vars(found)["_iterator"] = None
    gc.freeze()  # garbage may have a finaliser that removes a temporary folder
    vars(resource_tracker._resource_tracker).update(_fd=None, _pid=None)
    vars(forkserver._forkserver).update(_forkserver_pid=None)


def _in_child(work: Callable[[], Any], timeout_s: float) -> Any:
    answers, answering = multiprocessing.Pipe(duplex=False)

    def answer() -> None:
        processes.own_file_positions()
        try:
            answering.send(work())
        except BaseException as error:
            answering.send(Failure.of(error))
        time.sleep(_GRACE_S)  # its workers are still its descendants when it is ended

    spare, deadline_s = processes.descendants(), time.monotonic() + timeout_s
    with tempfile.TemporaryFile("a+") as stacks, answers, answering:
        faulthandler.register(signal.SIGURG, stacks)
        child = psutil.Process(processes.fork_afresh(answer))
        try:
            while not answers.poll(0.05):
                if child.status() == psutil.STATUS_ZOMBIE:
                    return Failure(f"crashed with exit code {int(child.wait() or 0)}")
                if time.monotonic() > deadline_s:
                    where = stuck_at([child, *processes.descendants(child.pid)], stacks)
                    return Failure(f"did not finish in {timeout_s:.0f} s{where}")
            return answers.recv()
        finally:
            processes.end_descendants(spare=spare)


def warm_up(loader: DataLoader[Any]) -> None:
    """Import and compile once for all experiments. Files that a dataset opens late stay on the copy."""
    with contextlib.suppress(Exception):
        next(iter(rebuilt(loader, LoaderSetup(workers=0), dataset=copy.copy(loader.dataset))))


def serve(connection: Connection, subject: Any) -> None:
    loader = as_loader(subject)
    try:
        while True:
            work, arguments, options, timeout_s = connection.recv()
            if work is warm_up:
                connection.send(work(loader))
            else:
                connection.send(_in_child(lambda: work(loader, *arguments, **options), timeout_s))  # noqa: B023
    finally:
        processes.end_descendants()


class Snapshot:
    """The other end of `serve`."""

    def __init__(self, connection: Connection, process_id: int) -> None:
        self._connection, self._process = connection, psutil.Process(process_id)

    @classmethod
    def of(cls, subject: Any, site: Site, folder: str, timeout_s: float) -> tuple["Snapshot", LoaderFacts]:
        ours, theirs = multiprocessing.Pipe()

        def become() -> None:
            ours.close()
            detach()
            multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]
            try:
                theirs.send(describe(ready := made(subject), site))
            except Error as error:
                theirs.send(error)
            except BaseException:
                theirs.send(Error(f"the loader could not be made:\n{traceback.format_exc().strip()}"))
            else:
                serve(theirs, ready)

        snapshot = cls(ours, processes.fork_afresh(become))
        theirs.close()
        try:
            answer = snapshot._answer(timeout_s)
            if isinstance(answer, Failure):
                raise Error(f"making the loader {answer.reason}; if it needs longer, give a larger budget")
            if isinstance(answer, Error):
                raise answer
        except BaseException:
            snapshot.close()
            raise
        return snapshot, answer

    def _answer(self, timeout_s: float) -> Any:
        try:
            if self._connection.poll(timeout_s):
                return self._connection.recv()
            self.close()
            return Failure(f"did not finish in {timeout_s:.0f} s")
        except (EOFError, OSError):
            return Failure("crashed the process")

    def call(
        self,
        timeout_s: float,
        work: Callable[Concatenate[DataLoader[Any], Arguments], Answer],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Answer | Failure:
        """Return `work(loader, ...)` from a new child."""
        with contextlib.suppress(OSError):
            self._connection.send((work, arguments, options, timeout_s))
        answer: Answer | Failure = self._answer(timeout_s + _GRACE_S * (work is not warm_up))
        return answer

    def close(self) -> None:
        self._connection.close()
        with contextlib.suppress(psutil.Error):
            if not psutil.wait_procs([self._process], 0.5)[0]:  # it is in the middle of an experiment
                processes.end_descendants(self._process.pid)
                if not psutil.wait_procs([self._process], 1)[0]:
                    self._process.kill()
                    self._process.wait(1)
