"""Forking a process that has been training, and ending everything that it started."""

import contextlib
import ctypes
import os
import stat
import sys
import threading
import warnings
from collections.abc import Callable, Collection

import psutil

_SET_CHILD_SUBREAPER = 36
# These remove the shared memory and semaphores of processes that were killed.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager", "backend.resource_tracker")
_CLEAN_UP_S = 1


def fork_afresh(work: Callable[[], object]) -> int:
    """Run `work` in a child and return its id. A new thread forks, as it has no OpenMP pool to lose."""
    children = []

    def fork() -> None:
        if child := os.fork():
            children.append(child)
            return
        try:
            work()
        finally:
            os._exit(0)

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()
    if not children:
        raise MemoryError("the process could not fork")
    return children[0]


def adopt_orphans() -> None:
    """Keep a process among this one's descendants when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(ancestor: int | None = None) -> list[psutil.Process]:
    try:
        return psutil.Process(ancestor).children(recursive=True)
    except psutil.Error:
        return []


def _is_cleaner(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    return False


def end_descendants(ancestor: int | None = None, spare: Collection[psutil.Process] = ()) -> None:
    """All are stopped before any is killed, so that none reacts by restarting another or saving a file."""
    for spares_cleaners in (True, False):
        found = [process for process in descendants(ancestor) if process not in spare]
        doomed = [process for process in found if not (spares_cleaners and _is_cleaner(process))]
        for signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in doomed:
                with contextlib.suppress(psutil.Error):
                    signal(process)
        psutil.wait_procs(found, _CLEAN_UP_S if ancestor is None else 0)


def open_files() -> dict[int, str]:
    """Return the path behind each of this process's descriptors that can read a regular file."""
    import fcntl

    paths = {}
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                path = os.readlink(f"/proc/self/fd/{descriptor}")
                if path.startswith("/") and not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY:
                    paths[descriptor] = path
    return paths


def own_file_positions() -> dict[int, int]:
    """Open the inherited files again, as reading would move the parent's place in them. Return the places."""
    import fcntl

    positions = {}
    for descriptor in open_files():
        with contextlib.suppress(OSError):
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if mode == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                fresh = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                positions[descriptor] = os.lseek(fresh, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(fresh, descriptor, os.get_inheritable(descriptor))
                os.close(fresh)
    return positions


def silence() -> None:
    """Discard all that this process prints. Only for a child of our own."""
    sys.stdout = sys.stderr = sink = open(os.devnull, "w")  # noqa: SIM115
    os.dup2(sink.fileno(), 1)
    os.dup2(sink.fileno(), 2)


class ThreadState:
    """What the kernel says of the calling thread, for another thread to ask. Elsewhere it always runs."""

    def __init__(self) -> None:
        self._files = []
        with contextlib.suppress(OSError):
            for name in ("stat", "wchan"):
                self._files.append(os.open(f"/proc/thread-self/{name}", os.O_RDONLY))

    def letter(self) -> bytes:
        """Return `R` if it runs, `D` if it waits for a disk, and `S` for any other sleep."""
        return os.pread(self._files[0], 128, 0).rpartition(b") ")[2][:1] if self._files else b"R"

    def may_await_a_thread(self) -> bool:
        """The kernel names the call that a thread sleeps in, or writes 0 where it will not."""
        return len(self._files) < 2 or os.pread(self._files[1], 64, 0).startswith(
            (b"0", b"futex", b"__futex")
        )
