"""Noticing the files that Python code opens and the folders that it lists, through an audit hook."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

from .channel import channel, emit, now
from .places import Stacks, frames_of, is_own, is_probe, module_of

_KINDS = {"open": "read", "os.listdir": "list", "os.scandir": "list", "subprocess.Popen": "run"}
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/usr/share/", "/usr/lib")
_PROGRAM_SUFFIXES = (".py", ".pyc", ".so", ".nbi", ".nbc", ".lock", ".ttf")
_MOST_EACH_S = 200


def is_data(path: str) -> bool:
    if channel.folder and path.startswith(channel.folder):
        return False
    if path.startswith(_SYSTEM_FOLDERS) or (path.startswith("/dev/") and not path.startswith("/dev/shm/")):
        return False
    return is_own(path) and not path.endswith(_PROGRAM_SUFFIXES)


class FileWatch:
    """An audit hook cannot be removed, so one serves a process and its forks."""

    def __init__(self) -> None:
        self.stacks: Stacks | None = None
        """Set while events are wanted."""
        self.listener: Callable[[str], None] | None = None
        self.written: set[str] = set()
        """Opened for writing since the last batch."""
        self._second = self._count = 0
        self._is_installed = False

    def install(self) -> None:
        if self._is_installed:
            return
        self._is_installed, kinds, note = True, _KINDS, self._note

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in kinds:
                note(kinds[event], arguments)

        sys.addaudithook(audit)

    def _note(self, kind: str, arguments: tuple[Any, ...]) -> None:
        try:
            caller = sys._getframe(2)
            if is_probe(caller) or module_of(caller).startswith(("importlib", "linecache", "tokenize")):
                return
            path = os.path.abspath(os.fsdecode(arguments[0]))
        except (TypeError, ValueError, OSError):  # a descriptor
            return
        if kind != "run" and not is_data(path):
            return
        if kind == "read" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
            kind = "write"
            self.written.add(os.path.realpath(path))
        if self.listener and kind == "read":
            self.listener(path)
        if self.stacks is not None and not self._is_flooded():
            emit("file", now(), kind, path, self.stacks.number(frames_of(caller)))

    def is_writing(self) -> bool:
        return not self.written.isdisjoint(open_descriptors().values())

    def _is_flooded(self) -> bool:
        second = int(now())
        if second != self._second:
            self._second, self._count = second, 0
        self._count += 1
        return self._count > _MOST_EACH_S


def open_descriptors() -> dict[int, str]:
    if not os.path.isdir("/proc/self/fd"):
        return {}
    paths = {}
    for name in os.listdir("/proc/self/fd"):
        try:
            paths[int(name)] = os.readlink(f"/proc/self/fd/{name}")
        except OSError:
            continue
    return paths


def held_files() -> list[str]:
    """Return the data files that are open for reading, or mapped into memory."""
    if sys.platform != "linux":
        return []
    import fcntl

    paths = set()
    for descriptor, path in open_descriptors().items():
        try:
            if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY:
                paths.add(path)
        except OSError:
            continue
    with open("/proc/self/maps", errors="replace") as maps:
        paths.update(line.split(None, 5)[5].strip() for line in maps if "s " in line[:45] and " /" in line)
    return sorted(path for path in paths if path[0] == "/" and is_data(path) and os.path.isfile(path))


watch = FileWatch()
