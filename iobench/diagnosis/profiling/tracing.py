"""Noticing which files a loader reads, also where C code opens them, without root or ptrace."""

import contextlib
import os
import sys
import threading
import time
from types import FrameType
from typing import Any, Self

from iobench.diagnosis.profiling.places import is_own
from iobench.storage.local import LOCAL
from iobench.system.processes import open_files

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib")
_PROGRAM_SUFFIXES = (".py", ".pyc", ".so", ".nbi", ".nbc", ".log", ".lock", ".ttf", " (deleted)")
_POLL_S = 0.0002
_MOST_PATH_LENGTH = 1024


class FileTracer:
    """Sees Python's own `open`, paths that are passed to any Python function, and descriptors that appear."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.opened: dict[str, int] = {}
        """How many samples used each file."""
        self.held = sorted(filter(None, map(self._data_file, set(open_files().values()))))
        self._real: dict[str, str | None] = {}
        self._of_this_sample: set[str] = set()
        self._hooked: set[str] = set()
        self._is_on = True

    def __enter__(self) -> Self:
        sys.addaudithook(self._audit)
        self._poller = threading.Thread(target=self._poll, daemon=True)
        self._poller.start()
        threading.setprofile(self._profile)
        sys.setprofile(self._profile)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(None)
        self._is_on = False
        self._poller.join()

    @staticmethod
    def _data_file(path: str) -> str | None:
        with contextlib.suppress(OSError):
            if LOCAL.is_file(path):
                real = LOCAL.real_path(path)
                is_system = real.startswith(_SYSTEM_FOLDERS) and not real.startswith("/dev/shm/")
                if is_own(real) and not is_system and not real.endswith(_PROGRAM_SUFFIXES):
                    return os.path.abspath(path)
        return None

    def _see(self, value: Any, *, is_polled: bool = False) -> None:
        if not self._is_on or not issubclass(type(value), str | bytes | os.PathLike):
            return
        with contextlib.suppress(AttributeError):  # a path that is still being made
            value = os.fspath(value)
            if len(value) < _MOST_PATH_LENGTH and ("." in (path := os.fsdecode(value)) or "/" in path):
                if path not in self._real:
                    self._real[path] = None
                    self._real[path] = self._data_file(path)
                if file := self._real[path]:
                    real = LOCAL.real_path(file)
                    if not is_polled:
                        self._hooked.add(real)
                    if real not in self._of_this_sample:
                        self._of_this_sample.add(real)
                        self.opened[file] = self.opened.get(file, 0) + 1

    def next_sample(self) -> None:
        self._of_this_sample = set()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & os.O_WRONLY:
            self._see(arguments[0])

    def _profile(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if (
            event == "call"
            and frame.f_globals is not globals()
            and not code.co_filename.startswith("<frozen")
        ):
            values = list(map(frame.f_locals.get, code.co_varnames[: min(3, code.co_argcount)]))
            if code.co_name == "__getitem__" and values and values[0] is self._dataset:
                self.next_sample()
            for value in values:
                self._see(value)

    def _poll(self) -> None:
        before = set(open_files().values())
        while self._is_on:
            time.sleep(_POLL_S)
            now = set(open_files().values())
            # A sighting may be handled after its sample has ended, so one that a hook has too is left to it.
            for path in now - before - self._hooked:
                self._see(path, is_polled=True)
            before = now
