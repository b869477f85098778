"""What the probe has reported from each of the trainer's processes."""

import contextlib
import json
import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import psutil

from iobench.probe.channel import EVENTS_SUFFIX

_HELPERS = re.compile(r"resource_tracker|multiprocessing\.forkserver")
"""They are started along with the first workers, and load nothing."""


class Place(NamedTuple):
    """An instruction in a function."""

    file: str
    module: str
    name: str
    is_own: bool
    first_line: int
    line: int
    end_line: int | None
    end_column: int | None
    """Where the expression ends, from Python 3.11 on."""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def function(self) -> str:
        return self.name.rpartition(".")[2]


class Stack(NamedTuple):
    places: tuple[Place, ...]
    """Outermost first."""
    member: str
    """The member of a list of transforms that runs."""


class Sample(NamedTuple):
    at_s: float
    weight_s: float
    is_training: bool
    stack: Stack
    state: Literal["R", "D", "S", "L"]
    """Running, or waiting for a disk, for anything else, or for a lock such as the GIL."""


class Take(NamedTuple):
    """A wait for a feed."""

    asked_s: float
    got_s: float
    feed: int
    kind: Literal["start", "first", "batch", "end"]
    version: int
    """The task that put the feed's setup in force: 0 is today's, and -1 a change that is under way."""
    thread: int
    has_gradients: bool

    @property
    def gives_batch(self) -> bool:
        return self.kind in ("first", "batch")

    @property
    def seconds(self) -> float:
        return self.got_s - self.asked_s


class Step(NamedTuple):
    """The end of a backward pass."""

    at_s: float
    began_s: float
    cpu_s: float


class Usage(NamedTuple):
    at_s: float
    children_cpu_s: float
    delay_s: float
    on_cuda: bool


class FileEvent(NamedTuple):
    at_s: float
    kind: Literal["read", "write", "list", "run"]
    path: str
    stack: Stack


class Whereabouts(NamedTuple):
    at_s: float
    is_paused: bool
    is_writing: bool
    stack: Stack


@dataclass(eq=False)
class Process:
    pid: int
    handle: psutil.Process | None = None
    parent: int = 0
    worker_of: int | None = None
    is_fork: bool = False
    rank: int = 0
    thread: int | None = None
    """The one that trains."""
    versions: dict[str, str] = field(default_factory=dict)
    debug_switches: list[str] = field(default_factory=list)
    spine: set[Place] = field(default_factory=set)
    """The calls that lead to a backward pass."""
    feeds: dict[int, dict[str, Any]] = field(default_factory=dict)
    sources: list[dict[str, Any]] = field(default_factory=list)
    """The calls that were seen to give the training thread new arrays."""
    discovered_s: float | None = None
    steps: list[Step] = field(default_factory=list)
    takes: list[Take] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    files: list[FileEvent] = field(default_factory=list)
    usage: list[Usage] = field(default_factory=list)
    fetches_s: list[float] = field(default_factory=list)
    modes: list[tuple[float, bool]] = field(default_factory=list)
    """When a model was set to training, or to evaluation."""
    changes: list[tuple[int, str, str]] = field(default_factory=list)
    """A feed, what the loop has changed in its dataset, and whether at a `step` or an `epoch`."""
    done: dict[int, float] = field(default_factory=dict)
    where: Whereabouts | None = None
    places: dict[int, Place] = field(default_factory=dict)
    stacks: dict[int, Stack] = field(default_factory=dict)


def is_running(process: psutil.Process | None) -> bool:
    try:
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Events:
    def __init__(self, folder: str) -> None:
        self.processes: dict[int, Process] = {}
        self.answers: dict[int, dict[str, Any]] = {}
        self.failures: dict[int, str] = {}
        """Why a setup was given up, by its task."""
        self.errors: list[tuple[str, bool]] = []
        """Of the driver, and whether each is one of usage."""
        self._folder = folder
        self._offsets: dict[str, int] = {}

    def read(self) -> None:
        for name in os.listdir(self._folder):
            if name.endswith(EVENTS_SUFFIX):
                self._read(os.path.join(self._folder, name), int(name.removesuffix(EVENTS_SUFFIX)))

    def _read(self, path: str, pid: int) -> None:
        has_ended, offset = not psutil.pid_exists(pid), self._offsets.pop(path, 0)
        with open(path, "rb") as file:
            file.seek(offset)
            lines = [line for line in file if line.endswith(b"\n")]
        if has_ended:  # a loop may start thousands of workers
            os.remove(path)
        else:
            self._offsets[path] = offset + sum(map(len, lines))
        process = self.processes.setdefault(pid, Process(pid))
        for line in lines:
            for event in json.loads(line):
                self._note(process, event)

    def _note(self, process: Process, event: list[Any]) -> None:
        match event:
            case ["sample", at_s, weight_s, is_training, stack, state]:
                process.samples.append(Sample(at_s, weight_s, is_training, process.stacks[stack], state))
            case ["take", *fields]:
                process.takes.append(Take(*fields))
            case ["step", *fields]:
                process.steps.append(Step(*fields))
            case ["file", at_s, kind, path, stack]:
                process.files.append(FileEvent(at_s, kind, path, process.stacks[stack]))
            case ["fetch", at_s]:
                process.fetches_s.append(at_s)
            case ["place", number, *fields]:
                process.places[number] = Place(*fields)
            case ["stack", number, places, member]:
                process.stacks[number] = Stack(tuple(process.places[place] for place in places), member)
            case ["usage", *fields]:
                process.usage.append(Usage(*fields))
            case ["hello", parent, worker_of, is_fork]:
                process.parent, process.worker_of, process.is_fork = parent, worker_of, is_fork
                with contextlib.suppress(psutil.Error):
                    process.handle = psutil.Process(process.pid)
                    if not is_fork and _HELPERS.search(" ".join(process.handle.cmdline())):
                        process.parent, process.worker_of = 0, None
            case ["where", at_s, is_paused, is_writing, stack]:
                process.where = Whereabouts(at_s, is_paused, is_writing, process.stacks[stack])
            case ["trainer", rank, thread, versions]:
                process.rank, process.thread, process.versions = rank, thread, versions
            case ["spine", stack, debug_switches]:
                process.spine.update(process.stacks[stack].places)
                process.debug_switches = debug_switches
            case ["feed", number, facts]:
                process.feeds[number] = facts
            case ["sources", at_s, sources]:
                process.discovered_s, process.sources = at_s, sources
            case ["mode", at_s, is_training]:
                process.modes.append((at_s, is_training))
            case ["changed", feed, name, when]:
                process.changes.append((feed, name, when))
            case ["done", task, at_s]:
                process.done[task] = at_s
            case ["answer", task, answer]:
                self.answers[task] = answer
            case ["failed", task, reason]:
                self.failures[task] = reason
            case ["error", text, is_of_usage]:
                self.errors.append((text, is_of_usage))
