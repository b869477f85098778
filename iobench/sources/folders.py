"""Walking a folder as people have it."""

import fnmatch
import functools
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from iobench.core.errors import warn
from iobench.formats import registry
from iobench.formats.base import Format, StoreFormat
from iobench.formats.npy.reader import RawFormat
from iobench.sources.catalog import Skipped
from iobench.sources.conventions import PICKLE, PICKLE_SUFFIX
from iobench.sources.file_catalog import FileCatalog, FileCollector, Members, SidecarFormat
from iobench.sources.manifest import PARTIAL_SUFFIX, SIDECAR
from iobench.sources.options import SourceOptions
from iobench.storage.base import Kind, Store

NOT_DATA = "not in a format that iobench reads"
_CONVERTED = SidecarFormat()
_AT_ONCE = 256
# What follows the path in the key of a stretch or a repeat.
_KEY_END = r"(?:@\d[\d.e+-]*)?(?:#\d+)?(?:/|$)"


def matcher(pattern: str) -> Callable[[str], bool]:
    """Match a glob against a key, or against any run of its parts. Case is ignored."""
    globs = {pattern, pattern.replace("**/", "")}
    bodies = (fnmatch.translate(glob.replace("\\", "/").removeprefix("./").rstrip("/")) for glob in globs)
    # `translate` ends in an anchor; a match may also end at the end of a part.
    expression = re.compile(f"(?:.*/)?(?:{'|'.join(body[:-2] for body in bodies)}){_KEY_END}", re.I | re.S)
    return lambda key: bool(expression.match(key))


def format_of(name: str, raw: RawFormat | None, options: SourceOptions) -> Format | None:
    format = registry.by_suffix(name)
    if raw is None:
        return format
    if format is None:
        return raw if options.pattern or name.lower().endswith(raw.suffixes) else None
    return raw if format.shares_suffix_with_memmaps else format


class _Folder(NamedTuple):
    identity: tuple[int, int]
    entries: dict[str, Kind]
    format: Format | None
    """If it is a container."""


def _look_into(store: Store, root: str, folder: str) -> _Folder:
    path = os.path.join(root, folder)
    entries = dict(store.entries(path))
    status = store.status(path)
    if PARTIAL_SUFFIX in entries and store.is_remote:
        return _Folder((0, 0), {PARTIAL_SUFFIX: Kind.FOLDER}, None)
    if folder and (format := _CONVERTED if SIDECAR in entries else registry.by_entries(entries)):
        return _Folder((status.device, status.inode), {}, format)
    if store.is_remote:  # one listing of all below is cheapest, unless that would hold every chunk of a store
        inner = [name for name, kind in entries.items() if kind is Kind.FOLDER]
        if inner and not any(map(registry.by_suffix, inner)):
            store.list_below(path)
    return _Folder((status.device, status.inode), entries, None)


def walk(store: Store, root: str, skipped: Skipped) -> Iterator[tuple[str, Format | None]]:
    """Yield each file below `root`, and each folder that is a container with its format, by relative path."""
    visited = set()
    folders = deque([""])
    seen: dict[str, _Folder] = {}
    look_into = functools.partial(_look_into, store, root)
    while folders:
        if folders[0] not in seen:
            coming = [folder for folder in itertools.islice(folders, _AT_ONCE) if folder not in seen]
            seen.update(zip(coming, store.pace(root, "folders").each(look_into, coming)))
        identity, entries, format = seen.pop(folder := folders.popleft())
        if identity in visited and identity[1]:
            skipped.add(folder, "a link to a folder that is already counted")
            continue
        visited.add(identity)
        if format:
            yield folder.rstrip("/"), format
            continue
        path = os.path.join(root, folder)
        linked = [path + name for name, kind in entries.items() if kind is Kind.LINK and name[0] != "."]
        targets = dict(zip(linked, store.pace(root, "status").each(store.kind, linked))) if linked else {}
        links = []
        for name, listed in entries.items():
            if name != PARTIAL_SUFFIX and (name[0] == "." or name in ("__MACOSX", "lost+found")):
                skipped.add(folder + name, "hidden")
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


def list_folder(store: Store, root: str, options: SourceOptions, skipped: Skipped) -> FileCatalog:
    collector = FileCollector(store, root, skipped)
    raw = options.raw_format()

    def examine(found: tuple[str, Format, bool]) -> tuple[bool, Members | None]:
        file, format, is_folder = found
        is_claimed = is_folder or format.claims_in(store, f"{root}/{file}")
        return is_claimed, collector.members(file, format) if is_claimed and format.holds_many else None

    doubtful = []
    for file, container in walk(store, root, skipped):
        format = container or format_of(file, raw, options)
        if format is None and file.lower().endswith(RawFormat.suffixes):
            skipped.add(file, "perhaps a headerless memmap, which needs its dtype")
        elif format is None:
            skipped.add(file, PICKLE if file.lower().endswith(PICKLE_SUFFIX) else NOT_DATA)
        elif format.holds_many or type(format).claims_in is not StoreFormat.claims_in:
            doubtful.append((file, format, container is not None))
        else:
            collector.add(file, format)
    for first in range(0, len(doubtful), _AT_ONCE):
        block = doubtful[first : first + _AT_ONCE]
        examined = store.pace(root, "containers").each(examine, block)
        for (file, format, _), (is_claimed, members) in zip(block, examined):
            if not is_claimed:
                skipped.add(file, NOT_DATA)
            elif members is None:
                collector.add(file, format)
            else:
                collector.add_members(file, format, members)
    if options.pattern:
        matches = matcher(options.pattern)
        # A pattern that ends in a suffix chooses files, so it has passed this one over knowingly.
        if not registry.suffix_pattern().search(options.pattern.rsplit("/", 1)[-1]):
            for file, cause in collector.unlisted.items():
                if not matches(file):
                    warn(f"{root}/{file}: any arrays in it that match the pattern are left out: {cause}")
    return collector.catalog(sort=True)
