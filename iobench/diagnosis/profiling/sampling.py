"""A sampling profiler for one thread, which tells waiting from computing and one transform from another.

Those that run without ptrace do neither. A signal's handler would run only after a long call into C, and so
often see the next line; a thread sees the call itself.
"""

import random
import sys
import threading
import time
import traceback
from collections import defaultdict
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple, Self

import torch

from iobench.system.processes import ThreadState

_MEAN_PAUSE_S = 0.002
_SWITCH_S = 1e-5
_MOST_MEMBERS = 64
_CALLING = ("__call__", "forward", "__getitem__", "__iter__", "__next__")
_RATE_ARGUMENTS = ("target_sr", "out_rate", "new_freq")  # librosa, soxr and torchaudio


class Place(NamedTuple):
    code: CodeType
    instruction: int
    module: str


class Stack(NamedTuple):
    places: tuple[Place, ...]
    """Outermost first."""
    member: str
    """The innermost member of a list of transforms, such as a `Compose`."""


@dataclass
class Time:
    seconds: float = 0
    blocked_s: float = 0
    """Off the CPU, and not for another thread."""
    disk_s: float = 0
    """The part of that which is known to be for a disk."""
    awaiting_threads_s: float = 0
    """Less what those threads computed meanwhile."""

    @property
    def waiting_s(self) -> float:
        return self.blocked_s + max(0, self.awaiting_threads_s)


def _lists_of_transforms(owner: Any) -> list[Any]:
    lists = (
        [list(owner)] if isinstance(owner, torch.nn.Sequential) else getattr(owner, "__dict__", {}).values()
    )
    short = (found for found in lists if type(found) in (list, tuple) and len(found) <= _MOST_MEMBERS)
    return [members for members in short if all(map(callable, members))]


def _name(member: Any) -> str:
    """A wrapper that applies one transform at random goes by that one's name."""
    inner = getattr(member, "__dict__", {}).get("transform")
    member = inner if callable(inner) else member
    return str(getattr(member, "__name__", type(member).__name__))


def _member(frames: list[FrameType]) -> str:
    names: dict[int, str] = {}
    found = ""
    for frame in frames:
        is_method = frame.f_code.co_name in _CALLING or frame.f_code.co_name.endswith("call_impl")
        owner = frame.f_locals.get("self") if is_method else None
        found = names.get(id(owner)) or names.get(id(frame.f_code)) or found
        for members in _lists_of_transforms(owner) if owner is not None else ():
            plain = list(map(_name, members))
            for number, (member, name) in enumerate(zip(members, plain), 1):
                key = id(getattr(member, "__code__", member))
                names[key] = f"{name} #{number}" if plain.count(name) > 1 else name
    return found


class Sampler:
    """Samples what the thread that enters it does below any of `roots`."""

    def __init__(self, *roots: CodeType) -> None:
        self.times: dict[Stack, Time] = defaultdict(Time)
        self.resamples_to: set[int] = set()
        self.own_cpu_s = 0.0
        self._roots, self._is_on = roots, True

    def __enter__(self) -> Self:
        self._target, self._state = threading.get_ident(), ThreadState()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        sys.setswitchinterval(_SWITCH_S)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_on = False
        self._thread.join()

    def _sample(self) -> None:
        pauses, others_cpu_s = random.Random(0), time.process_time()
        while self._is_on:
            # With such pauses no loop falls into step, and a call that holds the GIL is weighed rightly.
            pause_s = pauses.expovariate(1 / _MEAN_PAUSE_S)
            due_s = time.perf_counter() + pause_s
            time.sleep(pause_s)
            seen = [(f, f.f_lasti) for f, _ in traceback.walk_stack(sys._current_frames()[self._target])][
                ::-1
            ]
            weight_s = _MEAN_PAUSE_S + max(0, time.perf_counter() - due_s)
            state = self._state.letter()
            is_blocked = state in b"SD"
            is_for_thread = is_blocked and self._state.may_await_a_thread()
            self.own_cpu_s = time.thread_time()
            before_s, others_cpu_s = others_cpu_s, time.process_time() - self.own_cpu_s
            root = next((place for place, (f, _) in enumerate(seen) if f.f_code in self._roots), None)
            if root is not None:
                total = self.times[self._stack(seen[root:])]
                total.seconds += weight_s
                total.blocked_s += weight_s * (is_blocked and not is_for_thread)
                total.disk_s += weight_s * (state == b"D")
                total.awaiting_threads_s += (weight_s - others_cpu_s + before_s) * is_for_thread

    def _stack(self, seen: list[tuple[FrameType, int]]) -> Stack:
        frames = [frame for frame, _ in seen]
        for frame in frames:
            if "resample" in frame.f_code.co_name:
                rates = map(frame.f_locals.get, _RATE_ARGUMENTS)
                self.resamples_to.update(int(rate) for rate in rates if isinstance(rate, int | float))
        places = (Place(f.f_code, instruction, f.f_globals.get("__name__", "")) for f, instruction in seen)
        return Stack(tuple(places), _member(frames))
