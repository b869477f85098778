"""The probe in one process: it marks the steps, samples on a thread, and carries out iobench's orders."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import math
import os
import random
import sys
import threading
import time

from ..stalls import Clock, rank_and_world_size
from . import devices, ending, side
from .channel import channel, emit, now
from .feeds import Feed, feeds
from .files import watch
from .places import Stacks, frames_of
from .sampling import Sampler, delay_s, wake_on_time
from .tasks import Tasks

_PAUSE_S, _REPORT_S = 0.012, 0.06
_SWITCH_S, _SHARED_SWITCH_S = 1e-5, 1e-4
_VERSIONED = ("torch", "numpy", "keras")
_WITHOUT_BOUNDARY_S = 3


def _rank() -> int:
    if group := rank_and_world_size():
        return group[0]
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))


class Session:
    def __init__(self, loader: int | None) -> None:
        self.steps, self.loader = 0, loader
        """`loader` is the feed whose worker this process is."""
        self.flags: dict[str, str] = {}
        self.stacks = Stacks()
        self._sampler, self._tasks = Sampler(self.stacks), Tasks()
        self._thread: int | None = None
        self._native_thread: int | None = None
        self._is_paused = self._has_left = False
        self._last_batch_step = 0
        self._own_switch_s: float | None = None
        self._leaving_since_s = math.inf

    def start(self, *, is_fork: bool) -> None:
        emit("hello", os.getppid(), self.loader, is_fork)
        channel.read_orders()
        channel.flush()
        feeds.reach_boundary, feeds.on_new = self.reach_boundary, self._announce
        feeds.on_failure = lambda feed, reason: emit("failed", feed.version, reason)
        watch.install()
        watch.stacks = None
        # Not a `threading.Thread`, which scripts count and join.
        _thread.start_new_thread(self._run, ())
        atexit.register(channel.flush)

    def _announce(self, feed: Feed) -> None:
        emit("feed", feed.number, {**feed.facts, **feed.details, "flags": self.flags})
        if (
            self._thread is None
            and self.loader is None
            and threading.current_thread() is threading.main_thread()
        ):
            self._adopt_thread()

    def _adopt_thread(self) -> None:
        self._thread = self._sampler.training_thread = threading.get_ident()
        self._native_thread = threading.get_native_id()
        versions = {name: getattr(sys.modules.get(name), "__version__", "") for name in _VERSIONED}
        emit("trainer", _rank(), self._thread, {"python": sys.version.split()[0], **versions})

    def step(self, began_s: float) -> None:
        """A backward pass, or its like, has ended."""
        self.steps += 1
        emit("step", now(), began_s, time.thread_time())
        if self.steps == 1:
            self._adopt_thread()
        if self.steps <= 4:
            emit("spine", self.stacks.number(frames_of(sys._getframe(1))), devices.debug_switches())
        self._tasks.after_step(self.steps)

    def before_step(self) -> None:
        """A loop that calls no wrapped feed gets its orders before the backward pass."""
        if self.steps > self._last_batch_step + 1:
            self.reach_boundary(at_feed=False)

    def reach_boundary(self, at_feed: bool = True) -> None:
        """Between two batches, the training thread pauses, ends or does tasks, if it has such orders."""
        orders = channel.orders
        if side.is_inside or self.loader is not None:
            return
        if threading.get_ident() != self._thread:
            if orders.get("leave") and self._has_left:
                ending.leave()
            return
        if at_feed:
            self._last_batch_step = self.steps
        watch.written.clear()
        if "stop_at" in orders and self.steps >= orders["stop_at"]:
            self._is_paused = True
            sys.setprofile(None)
            while not channel.orders.get("leave"):
                time.sleep(0.02)
            self._has_left = True
            ending.leave()
        if orders.get("tasks"):
            self._tasks.carry_out(orders["tasks"], is_first_rank=_rank() == 0)

    def _run(self) -> None:
        pauses, process, report_s = random.Random(), os.getpid(), now()
        wake_on_time()
        while os.getpid() == process:
            is_sampling = bool(channel.orders.get("samples")) and not self._has_left
            self._set_sampling(is_sampling)
            # Random pauses cannot keep time with the loop. A sample that is late, because a call held the
            # GIL, counts for that time too.
            pause_s = pauses.expovariate(1 / _PAUSE_S) if is_sampling else _REPORT_S
            due_s = now() + pause_s
            time.sleep(pause_s)
            with contextlib.suppress(Exception):  # the script may have changed what was being looked at
                if is_sampling:
                    busy_threads = self._sampler.look(_PAUSE_S + max(0, now() - due_s))
                    # Switching very often would slow a script that has busy threads of its own.
                    sys.setswitchinterval(_SHARED_SWITCH_S if busy_threads > 1 else _SWITCH_S)
                if now() > report_s:
                    report_s = now() + (_REPORT_S if self._thread else 2 * _REPORT_S)
                    self._report()

    def _set_sampling(self, is_on: bool) -> None:
        """Have Python switch threads sooner, or the sampler would see only calls that release the GIL."""
        if is_on and self._own_switch_s is None:
            self._own_switch_s, watch.stacks = sys.getswitchinterval(), self.stacks
            sys.setswitchinterval(_SWITCH_S)
        elif not is_on and self._own_switch_s is not None:
            sys.setswitchinterval(self._own_switch_s)
            self._own_switch_s = watch.stacks = None

    def _report(self) -> None:
        channel.read_orders()
        if channel.orders.get("samples"):
            children_s = sum(os.times()[2:4])
            emit("usage", now(), children_s, delay_s(self._native_thread), Clock.uses_cuda())
        if "stop_at" in channel.orders or channel.orders.get("asks_where"):
            self._report_whereabouts()
        channel.flush()

    def _report_whereabouts(self) -> None:
        main = threading.main_thread()
        thread = self._thread or main.ident or 0
        frames = sys._current_frames()
        frame = frames.get(thread)
        is_writing = any(map(ending.is_saving, frames.values()))
        # Before its first step a script opens logs, which stay open.
        is_writing |= self.steps > 0 and not self._is_paused and not self._has_left and watch.is_writing()
        emit("where", now(), self._is_paused, is_writing, self.stacks.number(frames_of(frame)))
        orders = channel.orders
        if not orders.get("leave") or (self._thread is None and os.getpid() not in orders.get("ends", ())):
            return
        self._leaving_since_s = now() if is_writing else min(self._leaving_since_s, now())
        is_overdue = self._thread is None or now() - self._leaving_since_s > _WITHOUT_BOUNDARY_S
        if is_overdue and not (self._has_left or self._is_paused or is_writing):
            self._has_left = True
            ending.interrupt(thread)
