"""Ending a script between two batches, so that its `with` and `finally` run."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from types import FrameType

from .places import module_of, outwards
from .sampling import is_idle

_WRITING_MODULES = (
    "torch.serialization",
    "safetensors",
    "torch.distributed.checkpoint",
    "keras.src.saving",
    "shutil",
)
_WRITING_FUNCTIONS = (
    "save",
    "savez",
    "savez_compressed",
    "dump",
    "save_checkpoint",
    "save_pretrained",
    "write",
)
_THREADS_S = 2


class Ended(SystemExit):
    """Not a KeyboardInterrupt, and no signal, which many trainers answer by saving over a checkpoint."""


def _wait_briefly_for_threads() -> None:
    """In place of Python's own wait, which a thread that fills a queue for ever would never end."""
    for at_exit in reversed(getattr(threading, "_threading_atexits", ())):
        at_exit()
    quiet_since_s, own = time.monotonic(), threading.current_thread()
    while any(not thread.daemon and thread is not own for thread in threading.enumerate()):
        if any(map(is_saving, sys._current_frames().values())):
            quiet_since_s = time.monotonic()
        if time.monotonic() - quiet_since_s > _THREADS_S:
            return
        time.sleep(0.02)


def _prepare_exit() -> None:
    threading._shutdown = _wait_briefly_for_threads  # type: ignore[attr-defined]


def leave() -> None:
    from .comparing import finish
    from .loaders import passes

    for one in list(passes):
        if one.thread == threading.get_ident():
            with contextlib.suppress(Exception):
                finish(one.iterator)
                one.iterator._shutdown_workers()
    _prepare_exit()
    raise Ended(0)


def is_saving(frame: FrameType) -> bool:
    """Going by names is safe here, as a wrong guess only makes iobench wait longer."""
    return not is_idle(frame) and any(
        module_of(outer).startswith(_WRITING_MODULES)
        or (outer.f_code.co_name in _WRITING_FUNCTIONS and not module_of(outer).startswith("multiprocessing"))
        for outer in outwards(frame)
    )


def interrupt(thread: int) -> None:
    """For a thread that reaches no batch. It ends as soon as it next runs Python code."""
    import ctypes

    _prepare_exit()
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Ended))
