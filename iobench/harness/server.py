"""The process that has torch loaded, and forks a child for each visit. Run as `python -m`."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from typing import IO, Any

import numpy as np
import torch

from iobench.harness.entries import Arena, Order
from iobench.harness.loaders import Loader, make_loader
from iobench.harness.trial import Visit


def _describe(error: BaseException) -> str:
    lines = [line for line in str(error).strip().splitlines() if line]
    return f"{type(error).__name__}: {lines[-1] if lines else 'no message'}".removeprefix(
        "WrongOutputError: "
    )


def _prepare(arena: Arena, name: str) -> Loader:
    """Pay once, here, for imports, compilation and the headers that a loader keeps over epochs."""
    entry = arena.entries[name]
    loader = make_loader(arena, entry, entry.cells.source)
    loader.prepare()
    if entry.loader == "library":
        make_loader(arena, entry, entry.cells.source).load(entry.cells.draw(1, np.random.default_rng(0)))
    loader.release(mappings=True)
    return loader


def _visit(arena: Arena, loader: Loader, order: Order) -> Any:
    try:
        entry = arena.entries[order.contender]
        if order.steady and entry.whole:
            loader = make_loader(arena, entry, entry.whole)
        return Visit(arena, loader, order).run()
    except Exception as error:
        return _describe(error)


def _in_child(arena: Arena, loader: Loader, order: Order) -> Any:
    if not hasattr(os, "fork"):
        return _visit(arena, loader, order)
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(_visit(arena, loader, order), pipe)
            gc.collect()  # shuts the DataLoader's workers down
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        try:
            answer = pickle.load(pipe)
        except EOFError:
            answer = None
    status = os.waitpid(child, 0)[1]
    return answer or f"crashed with exit code {os.waitstatus_to_exitcode(status)}"


def _leave_with(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def serve(orders: IO[bytes], answers: IO[bytes]) -> None:
    arena = pickle.load(orders)
    loaders: dict[str, Loader] = {}
    while True:
        message = pickle.load(orders)
        if isinstance(message, dict):
            arena.entries.update(message)
            continue
        try:
            if message.contender not in loaders:
                loaders[message.contender] = _prepare(arena, message.contender)
                gc.collect()
                gc.freeze()  # a collection in a child would copy every page of torch's objects
            answer = _in_child(arena, loaders[message.contender], message)
        except Exception as error:
            answer = _describe(error)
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
