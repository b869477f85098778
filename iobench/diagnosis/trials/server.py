"""The process that has torch loaded, and forks a child for each trial. Run as `python -m`."""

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

from iobench.diagnosis.trials.interface import BatchSource, Failure, Timing, TrialSettings, is_slow
from iobench.diagnosis.trials.passes import Passes
from iobench.diagnosis.trials.probe import probe


def _measure(source: BatchSource, settings: TrialSettings, give_up: Callable[[Timing], None] | None) -> Any:
    try:
        if settings.is_probe:
            return {"warm": probe(source, settings.seconds, give_up)}
        return Passes(source, settings).run()
    except Exception as error:
        return Failure.of(error)


def _in_child(source: BatchSource, settings: TrialSettings) -> Any:
    if not hasattr(os, "fork"):
        return _measure(source, settings, None)
    reading, writing = os.pipe()
    child = os.fork()
    if not child:

        def send(result: Any) -> None:
            try:
                with open(writing, "wb") as pipe:
                    pickle.dump(result, pipe)
                gc.collect()  # shuts the DataLoader's workers down
            finally:
                os._exit(0)

        try:
            send(_measure(source, settings, lambda timing: send({"warm": timing})))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        try:
            answer = pickle.load(pipe)
        except EOFError:
            answer = None
    status = os.waitpid(child, 0)[1]
    return answer or Failure(f"crashed with exit code {os.waitstatus_to_exitcode(status)}")


def _leave_with(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def serve(inbox: IO[bytes], answers: IO[bytes]) -> None:
    sources: dict[str, BatchSource] = {}
    while True:
        new, settings = pickle.load(inbox)
        try:
            if new is not None:
                sources[settings.contender] = new
                new.prepare()  # here, so that every child inherits it
            source = sources[settings.contender]
            gc.freeze()  # a collection in a child would copy every page of torch's objects
            answer = _in_child(source, settings)
            if settings.is_probe and isinstance(answer, dict) and not is_slow(answer["warm"], settings):
                source.warm_up()
                gc.collect()
        except Exception as error:
            answer = Failure.of(error)
        pickle.dump(answer, answers)
        answers.flush()


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a contender prints must not reach the answers
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if hasattr(os, "fork"):
        torch.multiprocessing.set_start_method("fork")
        threading.Thread(target=_leave_with, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError):
        serve(sys.stdin.buffer, answers)


if __name__ == "__main__":
    main()
