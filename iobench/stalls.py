"""`watch`: how much of a real training loop is spent waiting for data.

This file stands alone. It needs Python 3.8 and the standard library, so it can be copied into a trainer.
It uses torch only if the trainer has imported it. iobench's probe takes its `Clock` from here too.
"""

from __future__ import annotations

import atexit
import copy
import json
import os
import pickle
import sys
import threading
import weakref
from collections import Counter, OrderedDict, deque
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from glob import glob
from logging import Logger
from math import inf
from time import perf_counter, sleep, time
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Generic, Iterable, Iterator, Tuple, TypeVar

__all__ = ["Result", "Row", "watch"]

Batch = TypeVar("Batch")
# A moment: the host's clock and, with CUDA in use, an event queued behind the device's work.
_Mark = Tuple[float, Any]

# From this share of the time on, waiting is a problem. MLPerf Storage asks for an accelerator 90% busy.
WAITING_SHARE = 0.1
_SLOW_FORWARD_RATIO = 1.2
_RESTARTS_SEEN = 5
_FIRST_CHORES_S, _CHORES_S = 0.1, 5.0
_STORE_TIMEOUT_S, _STRAGGLER_S = 2.0, 1.0
# Only on Linux does `perf_counter` start from the same moment in every process and version of Python.
_ORIGIN_S = 0.0 if sys.platform == "linux" else time() - perf_counter()
_HOST_CLOCK = "CUDA cannot be timed, so queued work on the device may count as waiting"
_NO_MODEL = "model= did not survive pickling, so no forward pass is timed"
_ADVICE = "To find the slow lines of the loader: iobench profile train.py ARGS."
# Code that reads both of these attributes is building a loader of its own from this one's settings.
_REBUILDERS_READ = frozenset({"collate_fn", "timeout"})
_REBUILT = (
    "The watched loader's settings were copied, as Accelerate's prepare and skip_first_batches do. "
    "The copy cannot be timed: watch the loader that they return"
)


@dataclass(frozen=True)
class Row:
    """One rank's loop so far. The times are means."""

    rank: int
    epochs: int
    batches: int
    wait_s: float  # for a batch that is not its epoch's first
    step_s: float  # from getting a batch to asking for the next; 0 until a step has been timed
    first_batch_s: float  # for an epoch's first batch, starting the workers included
    restart_s: float  # what changing epochs costs, spread over all steps
    forward_s: float | None  # per step; None without `model=`
    disk_bytes: int | None  # in all, by the process and its workers; None where the system does not say
    clock: str  # "host" or "cuda"
    on_other_thread: bool = False  # whether batches are taken by a thread that did not call `watch`

    @property
    def wait_share(self) -> float:
        """The share of a step spent waiting, each epoch's first batch apart."""
        return self.wait_s / (self.wait_s + self.step_s) if self.step_s else 0.0

    @property
    def max_speedup(self) -> float:
        """How many times as fast the loop would run if every batch came at once, first ones too."""
        if not self.step_s:
            return 1.0
        later_share = (self.batches - self.epochs) / max(1, self.batches - 1)
        return 1 + (self.wait_s * later_share + self.restart_s) / self.step_s


@dataclass(frozen=True)
class Result:
    """What a loop has shown so far. Its `str` is the conclusion, on one line."""

    ranks: tuple[Row, ...]
    world_size: int = 1
    _notes: tuple[str, ...] = field(default=(), repr=False)  # what could not be measured

    @property
    def wait_share(self) -> float:
        """That of the rank that waits most."""
        return max(row.wait_share for row in self.ranks)

    @property
    def max_speedup(self) -> float:
        """The most that any loader could gain, going by the rank that would gain most."""
        return max(row.max_speedup for row in self.ranks)

    @property
    def slow_rank(self) -> int | None:
        """The rank whose forward pass is clearly the slowest, if there is one."""
        times = sorted((row.forward_s, row.rank) for row in self.ranks if row.forward_s)
        return times[-1][1] if times and times[-1][0] >= _SLOW_FORWARD_RATIO * times[0][0] else None

    def __str__(self) -> str:
        sentences = [self._conclusion()]
        if self.wait_share >= WAITING_SHARE:
            sentences.append(_ADVICE)
        return " ".join([*sentences, *self._notes])

    def _conclusion(self) -> str:
        timed = [row for row in self.ranks if row.step_s]
        if not timed:
            return self._without_steps()
        worst = max(timed, key=lambda row: row.wait_share)
        parts = [self._on_waiting(worst), f"no loader could gain more than {self.max_speedup:.2f}x"]
        first_batch = f"an epoch's first batch takes {_duration(worst.first_batch_s)}"
        if self._restarts_dominate():
            first_batch += " (try persistent workers)"
        parts.append(first_batch)
        if worst.disk_bytes is not None:
            parts.append(f"{sum(row.disk_bytes or 0 for row in self.ranks) / 1e6:,.0f} MB read from disk")
        if self.world_size > 1:
            parts.extend(self._on_ranks(timed))
        if worst.on_other_thread:
            parts.insert(
                0, "Another thread takes the batches, so if it prefetches, this timed it and not the loop"
            )
        return "; ".join(parts) + "."

    def _without_steps(self) -> str:
        row = self.ranks[0]
        if row.batches == row.epochs >= _RESTARTS_SEEN:
            return (
                f"Every batch has come from a new iterator, in {_duration(row.first_batch_s)}, so no step "
                "was timed; if the loop calls next(iter(loader)), make the iterator once."
            )
        return "Too few steps have finished to judge the loader."

    def _restarts_dominate(self) -> bool:
        return any(
            row.step_s and row.restart_s >= max(row.wait_s, WAITING_SHARE * (row.step_s + row.restart_s))
            for row in self.ranks
        )

    def _on_waiting(self, worst: Row) -> str:
        starved = [row.rank for row in self.ranks if row.wait_share >= WAITING_SHARE]
        if starved and self.world_size > 1:
            headline = f"Data holds up {_name_ranks(starved)}"
        elif starved:
            headline = "Data holds up the loop"
        elif self._restarts_dominate():
            headline = "Starting epochs holds up the loop"
        else:
            headline = "The loader keeps up"
        where = f" on rank {worst.rank}" if self.world_size > 1 else ""
        return (
            f"{headline}: {worst.wait_share:.0%} of a step is waiting{where} "
            f"({_duration(worst.wait_s)} against {_duration(worst.step_s)} of work)"
        )

    def _on_ranks(self, timed: list[Row]) -> Iterator[str]:
        forward_s = {row.rank: row.forward_s for row in timed if row.forward_s}
        if self.slow_rank in forward_s:
            slow_s, fast_s = max(forward_s.values()), min(forward_s.values())
            yield (
                f"rank {self.slow_rank} computes slowest "
                f"(forward pass {_duration(slow_s)} against {_duration(fast_s)})"
            )
        elif len(forward_s) > 1:
            yield "the ranks compute about equally fast"
        elif not forward_s:
            yield "no forward pass was timed (model=), so a slower device would not show"
        if missing := sorted(set(range(self.world_size)) - {row.rank for row in timed}):
            yield f"no figures from {_name_ranks(missing)}"


def _name_ranks(ranks: list[int]) -> str:
    if len(ranks) > 8:
        return f"{len(ranks)} ranks"
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"ranks {', '.join(map(str, ranks))}"


def _duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms")
    if value >= 10:
        return f"{value:.0f} {unit}"
    if value >= 1:
        return f"{value:.1f} {unit}"
    return f"{value:.2f} {unit}"


def _to_stderr(line: str) -> None:
    print(f"iobench: {line}", file=sys.stderr, flush=True)


def watch(
    loader: Iterable[Batch],
    *,
    model: Any = None,
    every_s: float | None = 60.0,
    log: Callable[[str], object] = _to_stderr,
) -> Watched[Batch]:
    """Wrap any iterable of batches, and time the waiting for them against the work between them.

    The conclusion is kept in `.result`. Rank 0 also passes it to `log` after the first epoch and then every
    `every_s` seconds, unless that is None. With a torch `model` the forward pass is timed too, which shows a
    rank that computes more slowly. A line that watches the same loader again continues its earlier figures.
    """
    if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
        raise TypeError(f"watch needs something to iterate over, not {type(loader).__name__}")
    if model is not None and not hasattr(model, "register_forward_hook"):
        raise TypeError(f"model= takes a torch module, not {type(model).__name__}")
    caller = sys._getframe(1)
    meter = _meter_for(loader, f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}")
    every_s = inf if every_s is None else every_s
    return _wrap(loader, _Loop(meter, _without_ddp(model), every_s, log))


def _without_ddp(model: Any) -> Any:
    """DDP's own forward broadcasts buffers, so it would include the wait for other ranks."""
    ddp = getattr(sys.modules.get("torch.nn.parallel"), "DistributedDataParallel", None)
    return model.module if ddp and isinstance(model, ddp) else model


_meters: dict[tuple[int, str], _Meter] = {}
_meters_by_line: Counter[str] = Counter()


def _meter_for(loader: object, line: str) -> _Meter:
    """Let `for batch in watch(loader)` inside the epoch loop accumulate too."""
    key = (id(loader), line)
    if key in _meters:
        return _meters[key]
    # Naming by line pairs the ranks' loaders even if one rank watches more of them than the others.
    _meters_by_line[line] += 1
    meter = _Meter(f"iobench/watch/{line}/{_meters_by_line[line]}")
    with suppress(TypeError):  # without a weak reference, a later object could inherit the id
        weakref.finalize(loader, _meters.pop, key, None)
        _meters[key] = meter
    return meter


def _poses_as(loader: object) -> bool:
    """Whether the wrapper claims to be of the loader's class, which trainers check with `isinstance`.

    It does so only for loaders: C code would crash on a wrapper that claimed to be a tensor.
    """
    return any("Loader" in kind.__name__ for kind in type(loader).__mro__)


def _restarts(iterator: object) -> bool:
    """A plain iterator goes on where it stopped. A prefetcher's `__iter__` does more than `return self`."""
    code = getattr(getattr(type(iterator), "__iter__", None), "__code__", None)
    return code is not None and bool(code.co_names)


def _is_group_to(module: str, loader: object) -> bool:
    """Lightning unpacks these by their exact type, which a wrapper cannot have. Others just iterate."""
    if module.partition(".")[0] not in ("lightning", "pytorch_lightning"):
        return False
    if not isinstance(loader, (dict, list, tuple)):
        return False
    members = loader.values() if isinstance(loader, dict) else loader
    return not all(isinstance(member, (int, float, str)) for member in members)


def _wrap(loader: Iterable[Batch], loop: _Loop) -> Watched[Batch]:
    """Make a class for this loader, since Python and the trainers ask the class what an object can do."""
    kind: Any = type(loader)
    weak_loop = weakref.ref(loop)  # a class lingers until a full collection, and must not hold the model

    def rebuild(cls: type, *args: Any, **options: Any) -> Any:
        """Lightning calls `type(loader)` to put in its own sampler."""
        rebuilt, loop = kind(*args, **options), weak_loop()
        return rebuilt if loop is None else _wrap(rebuilt, loop)

    def forward(name: str) -> Callable[..., Any]:
        return lambda self, *args, **options: getattr(self._watch_loader, name)(*args, **options)

    members: dict[str, Any] = {"__new__": rebuild, "_watch_poses": _poses_as(loader)}
    members.update({n: forward(n) for n in ("__len__", "state_dict", "load_state_dict") if hasattr(kind, n)})
    if hasattr(kind, "__next__"):
        members["__next__"] = Watched._watch_next
    bases: tuple[type, ...] = (Watched,)
    if issubclass(kind, Watched):
        bases = (kind,)
    elif members["_watch_poses"] and loader.__class__ is not kind:  # Accelerate's have two classes
        bases = (Watched, kind)
    watched: Watched[Batch] = object.__new__(type(f"Watched{kind.__name__}", bases, members))
    for name, value in (("loader", loader), ("loop", loop), ("pass", None), ("reads", set())):
        object.__setattr__(watched, f"_watch_{name}", value)
    return watched


def _unpickle(loader: Any, name: str, every_s: float, log: Any, had_model: bool) -> Watched[Any]:
    loop = _Loop(_meter_for(loader, f"{name}/copy"), None, every_s, log)
    if had_model:
        loop.meter.notes[_NO_MODEL] = f"{_NO_MODEL}."
    return _wrap(loader, loop)


class Watched(Generic[Batch]):
    """A loader with a `result`. Everything else is the loader's own."""

    _watch_loader: Any
    _watch_loop: _Loop
    _watch_pass: _Pass[Batch] | None  # for a loader that is its own iterator
    _watch_reads: set[str]
    _watch_poses: bool

    if TYPE_CHECKING:  # these exist where the loader has them

        def __len__(self) -> int: ...
        def __next__(self) -> Batch: ...

    @property
    def result(self) -> Result:
        return self._watch_loop.result()

    def __iter__(self) -> Iterator[Batch]:
        tensorflow = sys.modules.get("tensorflow")
        if tensorflow is not None and getattr(tensorflow, "inside_function", bool)():  # tracing would not end
            raise TypeError("watch cannot time a loop inside tf.function; compile only the step")
        if _is_group_to(sys._getframe(1).f_globals.get("__name__", ""), self._watch_loader):
            # Not a TypeError, which Lightning would replace with its own.
            raise ValueError("Lightning takes a dict, list or tuple for several loaders: watch each of them")
        loop, meter = self._watch_loop, self._watch_loop.meter
        loop.begin()
        if meter.epochs == 1 and meter.closing is None and self._watch_pass is None:
            loop.chores(epoch_ended=True)  # a loop that counts its steps never meets the epoch's end
        start = loop.mark()
        iterator = iter(self._watch_loader)
        if self._watch_pass is not None:
            self._watch_pass._handed = None  # the time since its last batch was not a step
        if iterator is self._watch_loader and not self._watch_poses and not _restarts(iterator):
            return self._watch_resume()
        return _Pass(iterator, loop, (start, loop.mark()))

    def _watch_next(self) -> Batch:
        return next(self._watch_resume())

    def _watch_resume(self) -> _Pass[Batch]:
        own_pass = self._watch_pass
        if own_pass is None:
            self._watch_loop.begin()
            own_pass = _Pass(self._watch_loader, self._watch_loop, None)
            object.__setattr__(self, "_watch_pass", own_pass)
        return own_pass

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_watch_") or name in _OWN or (name.startswith("__") and not self._watch_poses):
            return object.__getattribute__(self, name)
        if name in _REBUILDERS_READ:
            self._watch_reads.add(name)
            if self._watch_reads == _REBUILDERS_READ:
                self._watch_loop.note(_REBUILT)
        return getattr(self._watch_loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._watch_loader, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._watch_loader, name)

    def __del__(self) -> None:
        """An inherited one would shut down the loader, which may live on."""

    def __bool__(self) -> bool:
        return bool(self._watch_loader)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._watch_loader  # trainers keep lists of what they have prepared

    def __hash__(self) -> int:
        return object.__hash__(self._watch_loader)

    def __copy__(self) -> Watched[Batch]:
        loader = self._watch_loader
        return _wrap(copy.copy(loader) if self._watch_poses else loader, self._watch_loop)

    def __deepcopy__(self, memo: dict[int, Any]) -> Watched[Batch]:
        loader, loop = copy.deepcopy(self._watch_loader, memo), self._watch_loop
        return _wrap(loader, replace(loop, meter=_meter_for(loader, f"{loop.meter.peers.name}/copy")))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickle whenever the loader does, and so without the model, or a `log` that has a state."""
        loop, log = self._watch_loop, _to_stderr
        with suppress(Exception):
            if isinstance(getattr(loop.log, "__self__", sys), (ModuleType, Logger, type)):
                log = pickle.loads(pickle.dumps(loop.log))
        return _unpickle, (
            self._watch_loader,
            loop.meter.peers.name,
            loop.every_s,
            log,
            loop.model is not None,
        )


_OWN = frozenset({"result", "__iter__", "__next__", "__copy__", "__deepcopy__", "__reduce_ex__"})


@dataclass(frozen=True, eq=False)
class _Loop:
    """The arguments of one `watch`. They are kept off the meter, which must not keep a loader alive.

    None of its methods raises: whatever goes wrong in measuring, the training goes on.
    """

    meter: _Meter
    model: Any
    every_s: float
    log: Callable[[str], object]
    thread: int = field(default_factory=threading.get_ident)

    def say(self, line: str) -> None:
        try:
            self.log(line)
        except Exception as error:
            with suppress(Exception):
                _to_stderr(f"{line} (log= raised {error!r})")

    def note(self, topic: str, cause: str = "") -> None:
        """Say, once and then in each conclusion, what cannot be measured."""
        if topic not in self.meter.notes:
            self.meter.notes[topic] = f"{topic} ({cause})." if cause else f"{topic}."
            self.say(self.meter.notes[topic])

    @contextmanager
    def trying(self, otherwise: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(otherwise, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")

    def leave_cuda(self) -> None:
        """Call while handling an error from CUDA's events."""
        self.meter.clock.device, self.meter.has_left_cuda = None, True
        self.meter.queued.clear()
        with self.trying(_HOST_CLOCK):
            raise

    def begin(self) -> None:
        if self.meter.began_at == inf:
            with self.trying("Disk reads are not counted"):
                self.meter.begin()

    def mark(self) -> _Mark:
        try:
            return self.meter.mark()
        except Exception:
            self.leave_cuda()
            return self.meter.mark()

    def collect(self) -> None:
        try:
            self.meter.collect()
        except Exception:
            self.leave_cuda()

    def result(self, gather: bool = True, patient: bool = True) -> Result:
        meter = self.meter
        self.collect()
        with self.trying("Disk reads are not counted"):
            meter.sample_disk()
        rows: tuple[Row, ...] = (meter.row(),)
        with self.trying("The other ranks could not be asked"):
            meter.peers.locate()
            rows = meter.peers.exchange(meter.row(), meter.closing is not None, gather, patient)
        return Result(rows, meter.peers.world_size, tuple(meter.notes.values()))

    def chores(self, epoch_ended: bool = False) -> None:
        """Do all that is too slow for every step. The caller counts it neither as waiting nor as work."""
        meter = self.meter
        if not meter.has_left_cuda:
            with self.trying(f"{_HOST_CLOCK}; model= would name the device"):
                meter.clock.find_device(self.model)
        meter.on_other_thread = threading.get_ident() != self.thread
        with self.trying("No conclusion could be drawn"):
            due = perf_counter() - meter.reported_at >= self.every_s
            due |= epoch_ended and not meter.has_reported and self.every_s < inf
            result = self.result(gather=meter.peers.locate() == 0 and (due or epoch_ended), patient=due)
            if due and meter.peers.rank == 0 and any(row.step_s for row in result.ranks):
                meter.reported_at, meter.has_reported = perf_counter(), True
                self.say(str(result))
        # Often at first, so that the ranks of a short run know of each other.
        now = perf_counter()
        pause_s = min(max(_FIRST_CHORES_S, (now - meter.began_at) / 2), _CHORES_S, self.every_s)
        meter.chores_done_at, meter.chores_due_at = now, now + pause_s


class _Pass(Generic[Batch]):
    """One iterator over the loader."""

    def __init__(self, iterator: Iterator[Batch], loop: _Loop, opening: tuple[_Mark, _Mark] | None) -> None:
        self._iterator = iterator
        self._loop = loop
        self._opening = opening
        self._at_start = True
        self._began = (0, 0, 0)  # the process, and the meter's epochs and batches at the first batch
        self._handed: _Mark | None = None
        self._forward = _ForwardTimer(loop)

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        loop, meter = self._loop, self._loop.meter
        asked = loop.mark()
        if self._handed is not None:
            meter.add_step(self._handed, asked, self._forward.spans)
            self._handed = None
            if meter.queued:
                loop.collect()
        if asked[0] >= meter.chores_due_at:
            loop.chores()
            asked = loop.mark()
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._end_epoch(asked)
            raise
        handed = loop.mark()
        if self._at_start:
            meter.add_first_batch([*filter(None, [self._opening]), (asked, handed)])
            self._at_start, self._opening = False, None
            self._began = (os.getpid(), meter.epochs, meter.batches + 1)
            _passes.add(self)
            self._forward.attach(loop.model)
            handed = loop.mark()
        else:
            meter.add(meter.wait, asked, handed)
        meter.batches += 1
        self._forward.spans.clear()
        self._handed = handed
        return batch

    def _end_epoch(self, asked: _Mark) -> None:
        if self._at_start:
            return
        meter = self._loop.meter
        meter.closing = (asked, self._loop.mark())
        self._at_start = True
        self._forward.detach()
        # The chores would slow a loop of very short epochs if they came after each.
        if (
            meter.epochs == 1
            or (not meter.has_reported and self._loop.every_s < inf and meter.step.count)
            or meter.peers.world_size > 1
            or asked[0] - meter.chores_done_at > _FIRST_CHORES_S
        ):
            self._loop.chores(epoch_ended=True)

    def _abandon(self) -> None:
        """End an epoch that the loop left, by `break` or, like Lightning, by counting its batches."""
        self._forward.detach()  # validation must not find the hooks still on the model
        if self._at_start or sys.is_finalizing():  # by then a new thread would never start
            return
        meter = self._loop.meter
        pid, epochs, batches = self._began
        if pid == os.getpid() and epochs == meter.epochs and batches < meter.batches:
            self._end_epoch(self._loop.mark())

    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name in ("_iterator", "_forward") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._iterator, name)

    def __del__(self) -> None:
        with suppress(AttributeError, TypeError):  # half made, or Python is shutting down
            self._abandon()


_passes: weakref.WeakSet[_Pass[Any]] = weakref.WeakSet()


@atexit.register
def _conclude_unfinished() -> None:
    for unfinished in list(_passes):
        unfinished._abandon()


class _ForwardTimer:
    """A module's pre-hook and hook in one: only the latter is given an output."""

    def __init__(self, loop: _Loop) -> None:
        self.loop = loop
        self.spans: list[tuple[_Mark, _Mark]] = []
        self.start: _Mark | None = None
        self.handles: list[Any] = []

    def attach(self, model: Any) -> None:
        if model is not None:
            with self.loop.trying("The forward pass cannot be timed"):  # TorchScript takes no hooks
                for register in (model.register_forward_pre_hook, model.register_forward_hook):
                    handle = register(self)
                    hooks = handle.hooks_dict_ref()
                    self.handles.append((handle, hooks))
                    # deepcopy and pickle look this up on the instance.
                    hooks.__reduce_ex__ = partial(_reduce_without_timers, hooks)

    def detach(self) -> None:
        while self.handles:
            handle, hooks = self.handles.pop()
            handle.remove()
            if not any(isinstance(hook, _ForwardTimer) for hook in hooks.values()):
                vars(hooks).pop("__reduce_ex__", None)

    def __call__(self, module: object, inputs: object, *output: object) -> None:
        if _is_compiling():
            return
        clock = self.loop.meter.clock
        if clock.device is not None and clock.is_capturing():
            return
        if not output:
            self.start = self.loop.mark()
        elif self.start is not None:
            self.spans.append((self.start, self.loop.mark()))
            self.start = None


def _reduce_without_timers(hooks: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    """A copy of the model, such as a moving average or a checkpoint, gets only the user's own hooks."""
    kept = [(number, hook) for number, hook in hooks.items() if not isinstance(hook, _ForwardTimer)]
    return OrderedDict, (), None, None, iter(kept)


def _is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and hasattr(compiler, "is_compiling") and bool(compiler.is_compiling())


class Clock:
    """The host's time, and that of the CUDA device that the loop computes on.

    The host runs ahead of the device, so its wait for a batch costs nothing while the device still has work.
    There are two ways to leave that work out. A `mark` is timed on the device, and does not slow the loop.
    `drain` waits for the device, so that the host's clock and stack are right afterwards.
    """

    def __init__(self) -> None:
        self.device: int | None = None

    @staticmethod
    def now() -> float:
        """The host's seconds, which can be compared between processes."""
        return _ORIGIN_S + perf_counter()

    @staticmethod
    def uses_cuda() -> bool:
        cuda = sys.modules.get("torch.cuda")
        return cuda is not None and bool(cuda.is_initialized())

    @classmethod
    def devices_in_use(cls) -> list[int]:
        """Those on which torch has memory, the current one first. No context is created on any other."""
        if not cls.uses_cuda():
            return []
        cuda = sys.modules["torch.cuda"]
        devices = dict.fromkeys([cuda.current_device(), *range(cuda.device_count())])
        return [device for device in devices if cuda.memory_reserved(device)]

    def find_device(self, model: Any = None) -> None:
        """Take marks on the model's device from now on, or else on the first that is in use."""
        parameter = None
        if model is not None and self.uses_cuda():
            parameter = next(iter(model.parameters()), None)
        if parameter is not None and parameter.device.type == "cuda":
            self.device = int(parameter.device.index)
        else:
            self.device = next(iter(self.devices_in_use()), None)

    def mark(self) -> _Mark:
        if self.device is None:
            return perf_counter(), None
        cuda = sys.modules["torch.cuda"]
        event = cuda.Event(enable_timing=True)
        event.record(cuda.current_stream(self.device))
        return perf_counter(), event

    @staticmethod
    def is_capturing() -> bool:
        """While a CUDA graph is captured, an event cannot be timed and the device cannot be waited for."""
        return bool(getattr(sys.modules["torch.cuda"], "is_current_stream_capturing", bool)())

    @classmethod
    def drain(cls, devices: Iterable[int | None]) -> None:
        """Wait until the devices have done their queued work. None is the current one."""
        with suppress(AttributeError, RuntimeError):  # a build of torch that cannot capture
            if cls.is_capturing():
                return
        for device in devices:
            sys.modules["torch.cuda"].synchronize(device)


class _Total:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.count = 0

    def mean_s(self) -> float:
        return self.seconds / max(1, self.count)


class _Meter:
    """The running totals of one loader. A span on the device is added once the device has passed it."""

    def __init__(self, name: str) -> None:
        self.peers = _Peers(name)
        self.clock = Clock()
        self.mark = self.clock.mark
        self.wait, self.step, self.forward, self.first_batch, self.restart = (_Total() for _ in range(5))
        self.queued: deque[tuple[_Total, Any, Any, int]] = deque()
        self.epochs = self.batches = 0
        self.warmed_up = self.has_reported = self.on_other_thread = self.has_left_cuda = False
        self.notes: dict[str, str] = {}  # by their topic
        self.closing: tuple[_Mark, _Mark] | None = None
        self.began_at = self.reported_at = self.chores_done_at = self.chores_due_at = inf
        self.disk_start_bytes: int | None = None
        self.disk_bytes: int | None = None
        self.disk_sampled_for: tuple[int, bool] | None = None

    def begin(self) -> None:
        self.began_at = self.reported_at = perf_counter()
        self.disk_start_bytes = _disk_bytes(os.getpid())

    def add(self, total: _Total, start: _Mark, end: _Mark, count: int = 1) -> None:
        if start[1] is None or end[1] is None:
            total.seconds += end[0] - start[0]
            total.count += count
        elif start[1].device == end[1].device and not self.has_left_cuda:
            self.queued.append((total, start[1], end[1], count))

    def add_step(self, start: _Mark, end: _Mark, forward_spans: list[tuple[_Mark, _Mark]]) -> None:
        if not self.warmed_up:
            # The very first step compiles and allocates, and often is what starts CUDA.
            self.warmed_up, self.chores_due_at = True, -inf
            return
        for span in forward_spans:
            self.add(self.forward, *span, count=0)
        self.add(self.step, start, end)

    def add_first_batch(self, spans: list[tuple[_Mark, _Mark]]) -> None:
        for index, span in enumerate(spans):
            self.add(self.first_batch, *span, count=int(index == 0))
        # The run's own start and end happen once, so only what lies between two epochs is a loss.
        if self.epochs:
            if self.closing is not None:
                self.add(self.restart, *self.closing)
            for span in spans:
                self.add(self.restart, *span)
        self.closing = None
        self.epochs += 1

    def collect(self) -> None:
        """Add the spans that the device has finished. Synchronising would slow the loop, or hang."""
        while self.queued and self.queued[0][2].query() and self.queued[0][1].query():
            total, start, end, count = self.queued.popleft()
            total.seconds += max(0.0, start.elapsed_time(end)) / 1e3
            total.count += count

    def row(self) -> Row:
        return Row(
            rank=self.peers.rank,
            epochs=self.epochs,
            batches=self.batches,
            wait_s=self.wait.mean_s(),
            step_s=self.step.mean_s(),
            first_batch_s=self.first_batch.mean_s(),
            restart_s=self.restart.seconds / max(1, self.batches - 1),
            forward_s=self.forward.seconds / max(1, self.step.count) or None,
            disk_bytes=self.disk_bytes,
            clock="host" if self.clock.device is None else "cuda",
            on_other_thread=self.on_other_thread,
        )

    def sample_disk(self) -> None:
        # Once the loop stands still, what the process goes on to read is not the loader's.
        progress = (self.batches, self.closing is None)
        if self.disk_start_bytes is not None and progress != self.disk_sampled_for:
            self.disk_sampled_for = progress
            # A worker is uncounted between its exit and its reaping, so keep the highest reading.
            read_bytes = (_disk_bytes(os.getpid()) or 0) - self.disk_start_bytes
            self.disk_bytes = max(self.disk_bytes or 0, read_bytes)


def io_counters(pid: int) -> dict[str, int]:
    """Linux's counters of a process, such as `rchar` and `read_bytes`. Other systems give none."""
    try:
        with open(f"/proc/{pid}/io") as file:
            return {name: int(count) for name, count in (line.split(":") for line in file)}
    except (OSError, ValueError):
        return {}


def _disk_bytes(pid: int) -> int | None:
    """What a process and its descendants read from disk. Linux adds reaped ones to their parent."""
    total = io_counters(pid).get("read_bytes")
    if total is None:
        return None
    for path in glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError), open(path) as file:
            total += sum(_disk_bytes(int(child)) or 0 for child in file.read().split())
    return total


class _Peers:
    """Swaps rows through the process group's store. A collective would hang once a rank had left."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rank, self.world_size = 0, 1
        self.others: dict[int, Row] = {}
        self.awaited_epoch = 0
        self.store_failed = False
        self.thread: threading.Thread | None = None

    def locate(self) -> int:
        """Return this process's rank, which outlasts the group."""
        self.rank, self.world_size = rank_and_world_size() or (self.rank, self.world_size)
        return self.rank

    def exchange(self, row: Row, epoch_ended: bool, gather: bool, patient: bool) -> tuple[Row, ...]:
        distributed = _distributed()
        stuck = self.thread is not None and self.thread.is_alive()
        if distributed is not None and self.world_size > 1 and not self.store_failed and not stuck:
            # Ranks end an epoch moments apart. Wait for them once, in case one has gone for good.
            linger = gather and patient and epoch_ended and row.epochs > self.awaited_epoch
            if linger:
                self.awaited_epoch = row.epochs
            # In a thread, because even a plain `set` can block while the store's host is frozen.
            arguments = (distributed, row, epoch_ended, gather, _STRAGGLER_S if linger else 0.0)
            self.thread = threading.Thread(target=self._talk, args=arguments, daemon=True)
            self.thread.start()
            self.thread.join(_STORE_TIMEOUT_S)
        rows = [row, *self.others.copy().values()]
        return tuple(sorted(rows, key=lambda each: each.rank))

    def _talk(self, distributed: Any, row: Row, epoch_ended: bool, gather: bool, linger_s: float) -> None:
        deadline = perf_counter() + linger_s
        try:
            store = distributed.distributed_c10d._get_default_store()
            store.set(f"{self.name}/{row.rank}", json.dumps([asdict(row), epoch_ended]))
            behind = [rank for rank in range(self.world_size) if rank != row.rank] if gather else []
            while True:
                behind = [rank for rank in behind if self._fetch(store, rank) < (row.epochs, True)]
                if not behind or perf_counter() >= deadline:
                    return
                sleep(0.01)
        except Exception:  # the store's host has left, which is no reason to stop the training
            self.store_failed = True

    def _fetch(self, store: Any, rank: int) -> tuple[int, bool]:
        """Refresh a rank's row, and return how far it has come."""
        # `get` would wait for a missing key, and older stores have no `check`. This returns at once.
        text = store.compare_set(f"{self.name}/{rank}", "", "")
        if not text:
            return 0, False
        fields, epoch_ended = json.loads(text)
        self.others[rank] = Row(**fields)
        return fields["epochs"], epoch_ended


def rank_and_world_size() -> tuple[int, int] | None:
    """None without a process group."""
    distributed = _distributed()
    return None if distributed is None else (distributed.get_rank(), distributed.get_world_size())


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None
