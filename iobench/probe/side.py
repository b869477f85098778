"""Running a check in a fork of the trainer, where it can change neither the loader nor the random state."""

from __future__ import annotations

import contextlib
import gc
import os
import stat
import sys
import time
import traceback
import warnings
from typing import Any, Callable

from .channel import channel, emit
from .files import open_descriptors

is_inside = False
_shared_files: dict[int, tuple[str, int]] = {}
"""In the fork: the path of each inherited file, and the position in it."""
_connections: list[int] = []


def detach() -> None:
    """Give up all that is shared with the trainer. A dataset that needs one of its connections then fails."""
    import fcntl

    gc.freeze()  # garbage may have a finaliser that removes a temporary folder
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor, path in {1: "", 2: "", **open_descriptors()}.items():
        with contextlib.suppress(OSError):
            mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if stat.S_ISREG(mode) and descriptor > 2 and not flags & (os.O_WRONLY | os.O_APPEND):
                if not path.startswith(("/dev/shm/", "/proc/", channel.folder or "/proc/")):
                    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                    position = os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                    os.dup2(own, descriptor)
                    os.close(own)
                    _shared_files[descriptor] = path, position
            elif descriptor != nothing and not stat.S_ISDIR(mode):
                os.dup2(nothing, descriptor)
                if stat.S_ISSOCK(mode) and descriptor > 2:
                    _connections.append(descriptor)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    warnings.simplefilter("ignore")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # the fork has none of OpenMP's threads
        if sys.platform == "linux":
            torch.multiprocessing.set_sharing_strategy("file_descriptor")


def has_dropped_a_connection() -> bool:
    """A client that has found its connection dead would have shared it with a worker."""
    paths = open_descriptors()
    return any(paths.get(descriptor) != os.devnull for descriptor in _connections)


def moved_file() -> str | None:
    """A file whose position the loading moves is one that forked workers would share."""
    for descriptor, (path, position) in _shared_files.items():
        with contextlib.suppress(OSError):
            if os.lseek(descriptor, 0, os.SEEK_CUR) != position:
                return path
    return None


def _answer(task: int, work: Callable[[], Any]) -> None:
    detach()
    try:
        emit("answer", task, work())
    except BaseException:
        emit("answer", task, {"failure": traceback.format_exc().strip().rpartition("\n")[2]})
    channel.flush()


def run_aside(task: int, work: Callable[[], Any], timeout_s: float) -> None:
    """Fork from the training thread, as torch does, and wait. iobench gets the answer from the fork."""
    global is_inside
    import multiprocessing

    if not hasattr(os, "fork") or multiprocessing.current_process().daemon:
        emit("answer", task, {"failure": "this process cannot fork"})
        return
    process = multiprocessing.get_context("fork").Process(target=_answer, args=(task, work))
    is_inside = True
    try:
        process.start()
    finally:
        is_inside = False
    # `join` with a timeout waits on a pipe, which `detach` has closed in the fork.
    deadline_s = time.monotonic() + timeout_s
    while process.is_alive() and time.monotonic() < deadline_s:
        time.sleep(0.01)
    if process.is_alive():
        process.kill()
        process.join()
        failure = f"it hung for {timeout_s:.0f} s in a forked process, which was killed"
        emit("answer", task, {"failure": failure})
    elif process.exitcode:
        emit("answer", task, {"failure": f"a forked process ended with {process.exitcode}"})
