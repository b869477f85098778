"""One sample of a contender, under a limit on time and memory: is it fit for trials at all?"""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import psutil

from iobench.diagnosis.trials.interface import Timing

MOST_GROWTH_BYTES = 600 * 10**6
_POLL_S = 0.01
_ONE_OFF_MODULES = ("importlib._bootstrap", "numba.core")


def _is_importing_or_compiling() -> bool:
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return any(frame.f_globals.get("__name__", "").startswith(_ONE_OFF_MODULES) for frame, _ in frames)


def time_first_sample(dataset: Any, limit_s: float, give_up: Callable[[Timing], None] | None) -> Timing:
    """Time a sample twice, as the first pays for imports. Past a limit, call `give_up` from a thread."""
    process, is_done = psutil.Process(), threading.Event()
    before_bytes, growth_bytes, started_s = process.memory_info().rss, 0, time.perf_counter()

    def watch(give_up: Callable[[Timing], None]) -> None:
        nonlocal before_bytes, growth_bytes, started_s
        while not is_done.wait(_POLL_S):
            if _is_importing_or_compiling():
                before_bytes, started_s = process.memory_info().rss, time.perf_counter()
            growth_bytes = max(growth_bytes, process.memory_info().rss - before_bytes)
            if (seconds := time.perf_counter() - started_s) > limit_s or growth_bytes > MOST_GROWTH_BYTES:
                give_up(
                    Timing(
                        1, seconds, seconds, None, waits_s=[seconds], growth_bytes=growth_bytes, is_bound=True
                    )
                )

    if give_up:
        threading.Thread(target=watch, args=(give_up,), daemon=True).start()
    for _ in range(2):
        started_s, cpu_s = time.perf_counter(), time.process_time()
        dataset[0]
        seconds, cpu_s = time.perf_counter() - started_s, time.process_time() - cpu_s
        if seconds > limit_s / 2:
            break
    is_done.set()
    return Timing(1, seconds, min(seconds, cpu_s), None, waits_s=[seconds], growth_bytes=growth_bytes)
