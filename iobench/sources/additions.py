"""Data that was put into a result after its conversion. The index would hide it."""

import posixpath
import unicodedata
from collections.abc import Iterable

from iobench.formats import registry
from iobench.formats.base import Container
from iobench.formats.npy.reader import RawFormat
from iobench.sources.manifest import GROUP
from iobench.storage.base import FileSystem, walk_files

ADDED = "was added after the conversion, and is not in its index (put it in the source, and convert again)"


def _is_data(file: str) -> bool:
    """The files of a zarr store have no suffix, but the store has."""
    parts = file.split("/")
    if any(part.startswith(".") or part == "__MACOSX" for part in parts):
        return False
    return any("." in part and registry.by_any_suffix(part) for part in parts) or file.lower().endswith(
        RawFormat.suffixes
    )


def added_files(fs: FileSystem, folder: str, written: Iterable[str]) -> list[str]:
    known = set(written)
    files = (path[len(folder) + 1 :] for path in walk_files(fs, folder))
    if not (others := [file for file in files if file not in known and _is_data(file)]):
        return []
    known = {unicodedata.normalize("NFD", file) for file in known}  # as some file systems store names
    return sorted(file for file in others if unicodedata.normalize("NFD", file) not in known)


def added_arrays(container: Container, written: Iterable[str], groups: Iterable[str]) -> list[str]:
    """Only a group with a strange member costs a look at every array."""
    arrays, folders = set(written), {"", *groups}
    for name in arrays:
        while (name := posixpath.dirname(name)) not in folders:
            folders.add(name)
    known = {GROUP, *folders, *arrays}
    members = (posixpath.join(up, name) for up in sorted(folders) for name in container.group(up)[0])
    if not (strange := [member for member in members if member not in known]):
        return []
    listing, known = container.listing(), {unicodedata.normalize("NFD", name) for name in known}
    found = dict.fromkeys((*listing.names, *listing.unserved, *filter(_is_data, strange)))
    return [
        name
        for name in found
        if unicodedata.normalize("NFD", name) not in known and not name.startswith(f"{GROUP}/")
    ]
