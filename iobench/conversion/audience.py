"""Who may read a source, so that no one else can read its copy."""

import contextlib
import functools
import itertools
import operator
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from iobench.conversion.sidecars import sidecar_files
from iobench.core.urls import is_url, is_web, join, parent, parents
from iobench.formats.writing import Target
from iobench.reading.source import Source
from iobench.sources import lists
from iobench.sources.converted import ConvertedCatalog
from iobench.sources.manifest import SHARD_INDEX
from iobench.storage.base import FileSystem, walk_files
from iobench.storage.remote.file_system import UrlFileSystem

_READ, _ENTER = 0o4, 0o1
_FILES_AT_ONCE = 512
_LABEL_ENDINGS = (*lists.SUFFIXES, ".parquet", SHARD_INDEX)
_OWNER_ENTRY, _OTHERS_ENTRY = 0x01, 0x20


@dataclass(frozen=True)
class Audience:
    """Everyone, one group, or no one besides the owner. Other cases get the stricter choice."""

    is_everyone: bool = False
    group: int | None = None

    def __and__(self, other: "Audience") -> "Audience":
        if self.is_everyone or self == other:
            return other
        return self if other.is_everyone else OWNER


EVERYONE, OWNER = Audience(is_everyone=True), Audience()


def _acl_rights(path: str) -> list[int]:
    """Return the rights that a POSIX ACL gives to groups and to named users."""
    try:
        entries = os.getxattr(path, "system.posix_acl_access")[4:]
    except (AttributeError, OSError):
        return []
    unpacked = struct.iter_unpack("<HHI", entries)
    return [rights for tag, rights, _ in unpacked if tag not in (_OWNER_ENTRY, _OTHERS_ENTRY)]


def _allowed(path: str, needed: int) -> Audience:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):  # nothing of it is copied
        return EVERYONE
    except OSError:
        return OWNER
    if any(rights & needed != needed for rights in (status.st_mode >> 3, *_acl_rights(path))):
        return OWNER
    return EVERYONE if status.st_mode & needed == needed else Audience(group=status.st_gid)


def _common(audiences: Iterable[Audience]) -> Audience:
    return functools.reduce(operator.and_, audiences, EVERYONE)


def readers_of(fs: FileSystem, source: str, files: Iterable[str]) -> Audience:
    """Return who can read a source and all of its files, through every folder and link on the way."""
    if os.name == "nt":  # a new file takes the rights of its folder there
        return EVERYONE

    @functools.cache
    def through(folder: str) -> Audience:
        """File names are data too, so folders inside the source must be listable, not just enterable."""
        is_inside = f"{folder}/".startswith(f"{source}/")
        found = _allowed(folder, _READ | _ENTER if is_inside else _ENTER)
        ways = {folder, os.path.realpath(folder)}
        return found & _common(map(through, (up for way in ways for up in itertools.islice(parents(way), 1))))

    def of_file(path: str) -> Audience:
        if is_url(path):  # only an address that needs no login is known to be open
            is_open = is_web(path) and not (isinstance(fs, UrlFileSystem) and fs.has_secrets)
            return EVERYONE if is_open else OWNER
        ways = (path, os.path.realpath(path)) if os.path.islink(path) else (path,)
        return _allowed(path, _READ) & _common(through(os.path.dirname(way)) for way in ways)

    found, remaining = of_file(source), iter(files)
    while found != OWNER and (block := list(itertools.islice(remaining, _FILES_AT_ONCE))):
        found &= _common(fs.concurrency(source, "status").each(of_file, block))
    return found


def _files_of_labels(source: Source) -> Iterator[str]:
    """Yield the files that keys and labels may have come from, besides those of the items."""
    fs, catalog = source.fs, source.catalog
    if isinstance(catalog, ConvertedCatalog):
        yield catalog.stored.sidecar or catalog.stored.path
    elif fs.is_remote or not catalog.labels:
        return
    elif fs.is_folder(source.path):
        yield from (file for file in walk_files(fs, source.path) if file.lower().endswith(_LABEL_ENDINGS))
    elif catalog.listing and catalog.listing.is_kaldi:
        yield from (join(parent(source.path), name) for name, _ in fs.entries(parent(source.path)))


def readers_of_source(source: Source, target: Target) -> Audience:
    """Return who can read every file that a conversion to `target` takes data from."""
    files = itertools.chain(source.files(), sidecar_files(source, target).values(), _files_of_labels(source))
    return readers_of(source.fs, source.path, files)


def may_enter(folder: str) -> Audience:
    return _common(_allowed(path, _ENTER) for path in (folder, *parents(os.path.realpath(folder))))


def restrict(path: str, audience: Audience) -> None:
    """Take rights away from those who are not in the audience. None are added."""
    if audience.is_everyone:
        return
    status, kept = os.stat(path), ~stat.S_IRWXO
    if audience.group is not None and audience.group != status.st_gid:
        with contextlib.suppress(OSError):  # the user may not be in that group
            os.chown(path, -1, audience.group)
            status = os.stat(path)
    if status.st_gid != audience.group or _acl_rights(path):  # the group's bits limit all entries of an ACL
        kept &= ~stat.S_IRWXG
    with contextlib.suppress(OSError):  # some mounts have no modes; `may_enter` tells
        os.chmod(path, stat.S_IMODE(status.st_mode) & kept)


def restrict_all(path: str, audience: Audience) -> None:
    """Restrict every file below `path` too, as one may be moved out of its folder."""
    if audience.is_everyone:
        return
    for folder, folders, files in os.walk(path):
        for name in (*folders, *files):
            restrict(os.path.join(folder, name), audience)
    restrict(path, audience)
