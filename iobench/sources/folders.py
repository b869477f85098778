"""Walking a folder as people have it."""

import fnmatch
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterator

from iobench.errors import DamagedError, kind_of, warn
from iobench.formats import registry
from iobench.formats.base import Format
from iobench.formats.npy import RawFormat
from iobench.sources.catalog import Skipped
from iobench.sources.files import FileCatalog, FileCollector, SidecarFormat
from iobench.sources.manifest import PARTIAL_SUFFIX, SIDECAR
from iobench.sources.options import SourceOptions

NOT_DATA = "not in a format that iobench reads"
PICKLE_SUFFIX, PICKLE = ".pkl", "a pickle, which is never loaded"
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
    return raw if format.name == "npy" else format  # np.memmap files are often given this suffix


def walk(root: str, skipped: Skipped) -> Iterator[tuple[str, Format | None]]:
    """Yield each file below `root`, and each store folder with its format, by its relative path."""
    visited = set()
    folders = deque([""])
    while folders:
        folder = folders.popleft()
        path = os.path.join(root, folder)
        status = os.stat(path)
        if (status.st_dev, status.st_ino) in visited and status.st_ino:
            skipped.add(folder, "a link to a folder that is already counted")
            continue
        visited.add((status.st_dev, status.st_ino))
        with os.scandir(path) as listing:
            entries = {entry.name: entry for entry in listing}
        if folder and (store := _CONVERTED if SIDECAR in entries else registry.by_entries(entries)):
            yield folder.rstrip("/"), store
            continue
        links = []
        for name, entry in entries.items():
            if name[0] == "." or name in ("__MACOSX", "lost+found"):
                skipped.add(folder + name, "hidden")
            elif name.endswith(PARTIAL_SUFFIX):
                skipped.add(folder + name, "an unfinished conversion")
            elif f"{name}.{SIDECAR}" in entries:
                yield folder + name, _CONVERTED
            elif (found := _entry_type(entry)) in (stat.S_IFREG, None):  # a broken link fails when read
                if not name.endswith(SIDECAR):
                    yield folder + name, None
            elif found != stat.S_IFDIR:
                skipped.add(folder + name, "a pipe, socket or device")
            elif entry.is_symlink():
                links.append(f"{folder}{name}/")
            else:
                folders.appendleft(f"{folder}{name}/")
        folders.extend(sorted(links))  # last, so that a folder keeps its real name


def file_type(path: str) -> int | None:
    """Return what is at a path, as `stat.S_IFMT` does, or `None`. A storage failure is not an answer."""
    try:
        return stat.S_IFMT(os.stat(path).st_mode)
    except (OSError, ValueError) as error:
        if kind_of(error) is not DamagedError:
            raise
        return None


def _entry_type(entry: os.DirEntry[str]) -> int | None:
    if entry.is_symlink():
        return file_type(entry.path)
    return stat.S_IFREG if entry.is_file() else stat.S_IFDIR if entry.is_dir() else file_type(entry.path)


def list_folder(root: str, options: SourceOptions, skipped: Skipped) -> FileCatalog:
    collector = FileCollector(root, skipped)
    raw = options.raw_format()
    for file, store in walk(root, skipped):
        format = store or format_of(file, raw, options)
        if format is None and file.lower().endswith(RawFormat.suffixes):
            skipped.add(file, "perhaps a headerless memmap, which needs its dtype")
        elif format is None or not (store or format.claims(f"{root}/{file}")):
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
