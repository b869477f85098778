"""The process that has torch loaded, and forks a fresh one for each trial. Run as `python -m`."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import IO, Any

import torch

import iobench.training.loader  # noqa: F401 (once, for all trials)
from iobench.diagnosis.trials.first_sample import time_first_sample
from iobench.diagnosis.trials.interface import Data, Failure, Timing, TrialSettings
from iobench.diagnosis.trials.timing import time_cold, time_steadily
from iobench.diagnosis.trials.traffic import count_drivers_requests

_USUAL_THREADS = torch.get_num_threads()


def _execute(code: str, data: Data) -> dict[str, Any]:
    names = {"data": data}
    exec(code, names)
    return names


def _measure(
    data: Data, settings: TrialSettings, give_up: Callable[[Timing], None] | None
) -> Timing | Failure:
    try:
        data.enter()
        if settings.collects_garbage:
            gc.unfreeze()
            gc.collect()  # the first one copies the pages of this fork
        if data.is_remote:
            count_drivers_requests()
        names = _execute(settings.code, data)
        if settings.mode == "check":
            return Timing()
        if settings.mode == "first sample":
            return time_first_sample(names["dataset"], settings.seconds, give_up)
        return (time_cold if settings.mode == "cold" else time_steadily)(names["loader"], data, settings)
    except Exception as error:
        return Failure.of(error)


def _in_child(data: Data, settings: TrialSettings) -> Timing | Failure:
    if not hasattr(os, "fork"):
        return _measure(data, settings, None)
    reading, writing = os.pipe()
    child = os.fork()
    if not child:

        def send(result: Timing | Failure) -> None:
            try:
                with open(writing, "wb") as pipe:
                    pickle.dump(result, pipe)
                for worker in torch.multiprocessing.active_children():  # or it would read on
                    worker.kill()
            finally:
                os._exit(0)

        try:
            torch.set_num_threads(_USUAL_THREADS)
            send(_measure(data, settings, send))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()  # it ends once the workers have gone too
    status = os.waitpid(child, 0)[1]
    if not answer:
        return Failure(f"crashed with exit code {os.waitstatus_to_exitcode(status)}")
    return pickle.loads(answer)  # type: ignore[no-any-return]


def _leave_with(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def serve(inbox: IO[bytes], answers: IO[bytes]) -> None:
    kept: dict[int, Data] = {}
    while True:
        key, new, settings = pickle.load(inbox)
        try:
            if new is not None:
                new.prepare()  # here, so that every child inherits it
                kept[key] = new
            data = kept[key]
            gc.freeze()  # a collection in a child would copy every page of torch's objects
            answer = _in_child(data, settings)
            is_first = settings.mode == "first sample" and isinstance(answer, Timing)
            if is_first and not answer.is_slow(settings):  # type: ignore[union-attr]
                _execute(settings.code, data)["dataset"][0]  # for its imports and compiling
                data.release()
                gc.collect()
        except Exception as error:
            answer = Failure.of(error)
        pickle.dump(answer, answers)
        answers.flush()


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a contender prints must not reach the answers
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a fork hangs once OpenMP's threads have run
    if hasattr(os, "fork"):
        torch.multiprocessing.set_start_method("fork")
        threading.Thread(target=_leave_with, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError):
        serve(sys.stdin.buffer, answers)


if __name__ == "__main__":
    main()
