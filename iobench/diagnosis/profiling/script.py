"""Running the user's script as Python would, hearing from its processes, and ending all of them."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import IO, Any, cast

import psutil

from iobench.core.errors import UsageError
from iobench.diagnosis.profiling import messages
from iobench.diagnosis.profiling.hangs import stuck_at
from iobench.diagnosis.profiling.messages import Feed, Park, Progress, SnapshotReady, Wait
from iobench.diagnosis.profiling.snapshot import Snapshot
from iobench.results.profile import LoaderFacts
from iobench.storage.local import LOCAL
from iobench.system.processes import adopt_orphans, descendants, end_descendants

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


def python_arguments(words: Sequence[str]) -> list[str]:
    """Return what follows `python`. A command such as torchrun is itself a Python script."""
    first, *rest = words
    if os.path.basename(first).rstrip("0123456789.") == "python" and rest:
        return rest
    if first == "-m" or LOCAL.find(first):
        return list(words)
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if command := shutil.which(first, path=folders):
        return [command, *rest]
    raise UsageError(f"{first}: there is no such script; give train.py ARGS, -m MODULE ARGS or module:object")


class Script:
    """Ends, when it is closed, every descendant of this process."""

    def __init__(self, arguments: Sequence[str], folder: str) -> None:
        self.loaders: dict[int, list[LoaderFacts]] = defaultdict(list)
        self.waits: dict[int, list[Wait]] = defaultdict(list)
        self.snapshots: dict[int, Snapshot] = {}
        self.backwards, self.on_cuda = 0, False
        self._folder, self._is_heard, self._ends_a_line = folder, True, True
        self._agents: list[Connection] = []
        self._listener: socket.socket | None = None
        adopt_orphans()
        path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
        self._environment = {
            **os.environ,
            messages.FOLDER_VARIABLE: folder,
            messages.MODULES_VARIABLE: " ".join(["torch", *messages.AUGMENTERS]),
            "PYTHONPATH": path,
            "PYTHONUNBUFFERED": "1",
        }
        self._arguments = arguments

    def start_listening(self) -> None:
        open(f"{self._folder}/{messages.STACKS}", "w").close()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{self._folder}/{messages.SOCKET}")
        self._listener.listen(128)

    def start(self) -> None:
        # In its own session it never gets Ctrl-C, which many trainers answer by saving a checkpoint.
        self._process = subprocess.Popen(
            [sys.executable, *self._arguments],
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def _relay_output(self) -> None:
        """Standard output is the report's alone."""
        with cast(IO[bytes], self._process.stdout) as output:
            while data := os.read(output.fileno(), 2**16):
                if self._is_heard:
                    self._ends_a_line = data.endswith(b"\n")
                    with contextlib.suppress(OSError):
                        os.write(2, data)

    def stop_relaying(self) -> None:
        if self._is_heard and not self._ends_a_line:
            os.write(2, b"\n")
        self._is_heard = False

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def listen(self, seconds: float) -> None:
        deadline_s = time.monotonic() + seconds
        while (left_s := deadline_s - time.monotonic()) > 0:
            ready: Any
            for ready in wait([*filter(None, [self._listener]), *self._agents], left_s):
                if isinstance(ready, socket.socket):
                    self._agents.append(Connection(ready.accept()[0].detach()))
                else:
                    self._hear(ready)

    def _hear(self, agent: Connection) -> None:
        try:
            message = agent.recv()
        except (EOFError, OSError):
            self._agents.remove(agent)
            return
        match message:
            case Progress(rank, loaders, waits, backwards, on_cuda):
                self.loaders[rank] = loaders or self.loaders[rank]
                self.waits[rank] += waits
                self.backwards, self.on_cuda = max(self.backwards, backwards), self.on_cuda or on_cuda
            case SnapshotReady(loader, process_id):
                self._agents.remove(agent)
                self.snapshots[loader] = Snapshot(agent, process_id)

    def tell(self, message: Feed | Park) -> None:
        for agent in self._agents:
            with contextlib.suppress(OSError):
                agent.send(message)

    def stuck_at(self) -> str:
        with open(f"{self._folder}/{messages.STACKS}", errors="replace") as stacks:
            return stuck_at(descendants(), stacks)

    def close(self) -> None:
        self.stop_relaying()
        if self._listener:
            os.remove(f"{self._folder}/{messages.SOCKET}")
            if is_one_of_several_ranks():
                time.sleep(0.5)  # the others leave first, or they would fail on losing this one
        end_descendants()
        for closing in (*self._agents, *self.snapshots.values(), self._listener):
            if closing:
                closing.close()
        with contextlib.suppress(AttributeError):  # it never started
            self._process.poll()


def is_one_of_several_ranks() -> bool:
    """torchrun has started `iobench profile` once for each rank."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"


def follow_first_rank(arguments: Sequence[str], timeout_s: float) -> int:
    """Run this rank's script for the first rank's `iobench profile`, until that is done. Return a status."""
    deadline_s, folder = time.monotonic() + timeout_s, None
    while not folder and time.monotonic() < deadline_s:
        time.sleep(0.1)
        for process in descendants(os.getppid()):
            with contextlib.suppress(psutil.Error):
                folder = folder or process.environ().get(messages.FOLDER_VARIABLE)
    if not folder:
        return 1
    with contextlib.closing(Script(arguments, folder)) as script:
        script.start()
        while LOCAL.find(f"{folder}/{messages.SOCKET}"):
            if status := script.status:
                script.listen(0.2)
                return status
            time.sleep(0.05)
    return 0
