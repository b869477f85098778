"""Walking a folder as people have it."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from iobench.core.urls import join
from iobench.formats import registry
from iobench.formats.base import HIDDEN, Format
from iobench.sources.catalog import Skipped
from iobench.sources.file_catalog import SidecarFormat
from iobench.sources.manifest import PARTIAL_SUFFIX, SIDECAR
from iobench.storage.base import FileSystem, Kind, kind_at

COUNTED_LINK = "a link to a folder that is already counted"
_CONVERTED = SidecarFormat()
_AT_ONCE = 256


def is_hidden(name: str) -> bool:
    return name[0] == "." or name in ("__MACOSX", "lost+found")


class _Folder(NamedTuple):
    identity: tuple[int, int]
    entries: dict[str, Kind]
    format: Format | None
    """If it is a container."""


def _look_into(fs: FileSystem, root: str, folder: str) -> _Folder:
    path = join(root, folder)
    entries = dict(fs.entries(path))
    status = fs.status(path)
    if PARTIAL_SUFFIX in entries and fs.is_remote:
        return _Folder((0, 0), {PARTIAL_SUFFIX: Kind.FOLDER}, None)
    if folder and (format := _CONVERTED if SIDECAR in entries else registry.by_entries(entries)):
        return _Folder((status.device, status.inode), {}, format)
    if fs.is_remote:  # one listing of all below is cheapest, unless that would hold every chunk of a store
        inner = [name for name, kind in entries.items() if kind is Kind.FOLDER]
        if inner and not any(map(registry.by_suffix, inner)):
            fs.list_below(path)
    return _Folder((status.device, status.inode), entries, None)


def walk(fs: FileSystem, root: str, skipped: Skipped) -> Iterator[tuple[str, Format | None]]:
    """Yield each file below `root`, and each folder that is a container with its format, by relative path."""
    visited = set()
    folders = deque([""])
    seen: dict[str, _Folder] = {}
    look_into, kind_of = functools.partial(_look_into, fs, root), functools.partial(kind_at, fs)
    while folders:
        if folders[0] not in seen:
            coming = [folder for folder in itertools.islice(folders, _AT_ONCE) if folder not in seen]
            seen.update(zip(coming, fs.concurrency(root, "folders").each(look_into, coming)))
        identity, entries, format = seen.pop(folder := folders.popleft())
        if identity in visited and identity[1]:
            skipped.add(folder, COUNTED_LINK)
            continue
        visited.add(identity)
        if format:
            yield folder.rstrip("/"), format
            continue
        path = join(root, folder)
        linked = [path + name for name, kind in entries.items() if kind is Kind.LINK and name[0] != "."]
        targets = dict(zip(linked, fs.concurrency(root, "status").each(kind_of, linked))) if linked else {}
        links = []
        for name, listed in entries.items():
            if name != PARTIAL_SUFFIX and is_hidden(name):
                skipped.add(folder + name, HIDDEN)
            elif name.endswith(PARTIAL_SUFFIX):
                skipped.add(folder + name, "an unfinished conversion")
            elif f"{name}.{SIDECAR}" in entries:
                yield folder + name, _CONVERTED
            elif (kind := targets[path + name] if listed is Kind.LINK else listed) in (Kind.FILE, None):
                if not name.endswith(SIDECAR):  # a broken link is an item, and fails when read
                    yield folder + name, None
            elif kind is not Kind.FOLDER:
                skipped.add(folder + name, "a pipe, socket or device")
            elif listed is Kind.LINK:
                links.append(f"{folder}{name}/")
            else:
                folders.appendleft(f"{folder}{name}/")
        folders.extend(sorted(links))  # last, so that a folder keeps its real name
