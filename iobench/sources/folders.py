"""Walking a folder as people have it."""

import fnmatch
import os
import re
from collections import deque
from collections.abc import Callable, Iterator

from iobench.core.errors import warn
from iobench.formats import registry
from iobench.formats.base import Format
from iobench.formats.npy.reader import RawFormat
from iobench.sources.catalog import Skipped
from iobench.sources.conventions import PICKLE, PICKLE_SUFFIX
from iobench.sources.file_catalog import FileCatalog, FileCollector, SidecarFormat
from iobench.sources.manifest import PARTIAL_SUFFIX, SIDECAR
from iobench.sources.options import SourceOptions
from iobench.storage.base import Kind, Store

NOT_DATA = "not in a format that iobench reads"
_CONVERTED = SidecarFormat()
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


def walk(store: Store, root: str, skipped: Skipped) -> Iterator[tuple[str, Format | None]]:
    """Yield each file below `root`, and each folder that is a container with its format, by relative path."""
    visited = set()
    folders = deque([""])
    while folders:
        folder = folders.popleft()
        path = os.path.join(root, folder)
        status = store.status(path)
        if (status.device, status.inode) in visited and status.inode:
            skipped.add(folder, "a link to a folder that is already counted")
            continue
        visited.add((status.device, status.inode))
        entries = dict(store.entries(path))
        if folder and (format := _CONVERTED if SIDECAR in entries else registry.by_entries(entries)):
            yield folder.rstrip("/"), format
            continue
        links = []
        for name, listed in entries.items():
            if name[0] == "." or name in ("__MACOSX", "lost+found"):
                skipped.add(folder + name, "hidden")
            elif name.endswith(PARTIAL_SUFFIX):
                skipped.add(folder + name, "an unfinished conversion")
            elif f"{name}.{SIDECAR}" in entries:
                yield folder + name, _CONVERTED
            elif (kind := store.kind(path + name) if listed is Kind.LINK else listed) in (Kind.FILE, None):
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
    for file, container in walk(store, root, skipped):
        format = container or format_of(file, raw, options)
        if format is None and file.lower().endswith(RawFormat.suffixes):
            skipped.add(file, "perhaps a headerless memmap, which needs its dtype")
        elif format is None or not (container or format.claims_in(store, f"{root}/{file}")):
            skipped.add(file, PICKLE if file.lower().endswith(PICKLE_SUFFIX) else NOT_DATA)
        elif format.holds_many:
            collector.add_members(file, format)
        else:
            collector.add(file, format)
    if options.pattern:
        matches = matcher(options.pattern)
        # A pattern that ends in a suffix chooses files, so it has passed this one over knowingly.
        if not registry.suffix_pattern().search(options.pattern.rsplit("/", 1)[-1]):
            for file, cause in collector.unlisted.items():
                if not matches(file):
                    warn(f"{root}/{file}: any arrays in it that match the pattern are left out: {cause}")
    return collector.catalog(sort=True)
