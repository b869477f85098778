"""Looking at the stacks of a process's threads, and at whether each computes or waits.

A signal's handler would interrupt the script's system calls, and py-spy needs ptrace. A thread needs neither.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from types import FrameType

from .channel import emit, now
from .places import Stacks, frames_of, is_own, module_of, transform_member

_IDLE_MODULES = (
    *("threading", "queue", "selectors", "concurrent.futures.thread", "multiprocessing.connection"),
    *("multiprocessing.queues", "multiprocessing.synchronize"),
)
_LOADING_MODULES = (
    "torch.utils.data",
    "iobench.",
    "multiprocessing.reduction",
    "batchgenerators",
    "monai.data",
)


def _read(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 512)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def state_of(thread: int | None) -> str:
    """Return `D` if a thread waits for a disk, `L` for a lock, `S` for anything else, and `R` if it runs.

    The lock may be the GIL, or that of a library whose own threads compute.
    """
    letter = _read(f"/proc/self/task/{thread}/stat").rpartition(b") ")[2][:1]
    if letter == b"S":
        call = _read(f"/proc/self/task/{thread}/wchan")
        return "L" if call.startswith((b"0", b"futex", b"__futex")) else "S"
    return "D" if letter == b"D" else "R"


def delay_s(thread: int | None) -> float:
    """How long a thread has been ready to run while all cores were taken."""
    words = _read(f"/proc/self/task/{thread}/schedstat").split()
    return int(words[1]) / 1e9 if words else 0


def wake_on_time() -> None:
    """Linux lets a thread's timers run 50 us late, the one after which it demands the GIL too.

    A script that releases the GIL more often than that would be seen only where it does so.
    """
    with contextlib.suppress(OSError), open(f"/proc/{threading.get_native_id()}/timerslack_ns", "w") as slack:
        slack.write("1")


def is_idle(frame: FrameType) -> bool:
    """Waiting for a decoder's output is part of loading."""
    return module_of(frame) in _IDLE_MODULES and module_of(frame.f_back or frame) != "subprocess"


def _may_load(frames: list[FrameType]) -> bool:
    return any(is_own(f.f_code.co_filename) or module_of(f).startswith(_LOADING_MODULES) for f in frames)


class Sampler:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self.training_thread: int | None = None

    def look(self, weight_s: float) -> int:
        """Return how many threads were seen at work."""
        moment, own, stacks = now(), threading.get_ident(), []
        # First all that changes once the other threads have the GIL again, which is soon.
        for thread, frame in sys._current_frames().items():
            if thread == self.training_thread or (thread != own and not is_idle(frame)):
                frames = frames_of(frame)
                stacks.append((thread, frames, [each.f_lasti for each in frames]))
        seen = []
        for thread, frames, instructions in stacks:
            is_training = thread == self.training_thread
            if is_training or _may_load(frames):
                # On the training thread only a loader's transforms count, and not the model's layers.
                member = transform_member(frames[_first_loading(frames) if is_training else 0 :])
                seen.append((thread, is_training, self._stacks.number(frames, member, instructions)))
        threads = threading._active  # type: ignore[attr-defined]
        for thread, is_training, stack in seen:
            state = state_of(getattr(threads.get(thread), "native_id", None))
            emit("sample", moment, weight_s, is_training, stack, state)
        return len(seen)


def _first_loading(frames: list[FrameType]) -> int:
    return next((depth for depth, frame in enumerate(frames) if frame.f_code.co_name == "fetch"), len(frames))
