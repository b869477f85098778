"""Starting what is to be profiled, with the probe on its way into each Python process."""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO, Any, Protocol, cast

from iobench import probe
from iobench.core.errors import Error, UsageError, blame
from iobench.probe.channel import APPLY_VARIABLE, FOLDER_VARIABLE

STARTUP = os.path.join(os.path.dirname(probe.__file__), "startup")
DRIVER = "_iobench.probe.driver"
"""For `python -m`, in a command that has the probe."""


class Launched(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    def mute(self) -> None: ...


def resolved(words: Sequence[str]) -> list[str]:
    """Return a command as it was typed. A bare script, or `-m`, gets the Python that iobench runs on."""
    first, *rest = words
    if os.path.basename(first) == "env":
        rest = [_with_startup(word) for word in rest]
    if first == "-m" or (first.endswith(".py") and os.path.isfile(first)):
        return [sys.executable, *words]
    folders = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    if found := shutil.which(first, path=folders) or shutil.which(os.path.abspath(first)):
        return [found, *rest]
    if os.path.isfile(first):
        return ["bash" if first.endswith(".sh") else sys.executable, *words]
    if "=" in first:
        raise UsageError(f"{first} sets a variable: put it before iobench, or put env before it")
    raise UsageError(f"{first}: there is no such command or script")


def _with_startup(word: str) -> str:
    return word.replace("=", f"={STARTUP}{os.pathsep}", 1) if word.startswith("PYTHONPATH=") else word


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
    kept = {
        name: value for name, value in os.environ.items() if name not in (FOLDER_VARIABLE, APPLY_VARIABLE)
    }
    return {**kept, "PYTHONPATH": path, **variables}


class Command:
    """Its output goes to stderr, as stdout is the report's alone."""

    def __init__(self, words: Sequence[str], folder: str) -> None:
        try:
            # Apart from our terminal it never gets Ctrl-C, which many trainers answer by saving a checkpoint.
            self._process = subprocess.Popen(
                words,
                env=environment({FOLDER_VARIABLE: folder, "PYTHONUNBUFFERED": "1"}),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise blame(words[0], error) from error
        self.pid, self._is_heard, self._ends_a_line = self._process.pid, True, True
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def _relay_output(self) -> None:
        with cast(IO[bytes], self._process.stdout) as output:
            while data := os.read(output.fileno(), 2**16):
                if self._is_heard:
                    self._ends_a_line = data.endswith(b"\n")
                    with contextlib.suppress(OSError):
                        os.write(2, data)

    def poll(self) -> int | None:
        return self._process.poll()

    def mute(self) -> None:
        """A launcher that is ended has much to say, and nothing of interest."""
        self._relay.join(0.1)
        if self._is_heard and not self._ends_a_line:
            os.write(2, b"\n")
        self._is_heard = False


def _drive_in_fork(subject: Any, site: dict[str, Any], step_s: float, folder: str) -> None:
    from iobench.probe import driver, side, starting

    os.setsid()
    side.detach()
    os.environ.update(environment({FOLDER_VARIABLE: folder}))
    starting.start_profiling(folder)
    driver.drive_subject(subject, site, step_s)


class Fork:
    """A copy of this process that iterates an object, so that the object itself stays as it is."""

    def __init__(self, subject: Any, site: dict[str, Any], step_s: float, folder: str) -> None:
        if not hasattr(os, "fork"):
            raise Error("this system cannot fork; use the command: iobench profile module:object")
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=_drive_in_fork, args=(subject, site, step_s, folder))
        self._process.start()
        self.pid = cast(int, self._process.pid)

    def poll(self) -> int | None:
        return self._process.exitcode

    def mute(self) -> None:
        """It prints nothing."""
