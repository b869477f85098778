"""Whether a result can go where it is asked to."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import PurePath

from iobench.core.errors import Error, UsageError
from iobench.core.units import format_bytes
from iobench.core.urls import base_name, is_url, join
from iobench.formats import registry
from iobench.formats.targets import DEFAULT_TARGET, TARGETS, TREE_TARGET, target_name
from iobench.formats.writing import Target
from iobench.reading.source import Source
from iobench.sources import lists
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.manifest import PARTIAL_SUFFIX, SIDECAR
from iobench.storage.base import FileSystem
from iobench.storage.local import LOCAL
from iobench.system.limits import free_inodes

_SPARE_SHARE = 1.02


def suggested_target(destination: str, *, is_resized: bool = False) -> str:
    name = target_name(os.path.splitext(base_name(destination))[1])
    if name in TARGETS:
        return name
    if name and registry.by_any_suffix(base_name(destination)):
        targets = ", ".join(TARGETS)
        raise UsageError(f"{destination}: its suffix is not that of a target ({targets}); choose another")
    return (TREE_TARGET if is_resized else DEFAULT_TARGET).name


def is_one_tar(destination: str, target: Target) -> bool:
    return (
        target.keeps_bytes
        and target is not TREE_TARGET
        and base_name(destination).lower().endswith(target.suffix)
    )


def check_name(destination: str, target: Target) -> None:
    """Refuse a name under which the result would not open as what it is."""
    path = PurePath(destination)
    if path.name.endswith(SIDECAR) or any(part.endswith(PARTIAL_SUFFIX) for part in path.parts):
        raise UsageError(f"{destination}: iobench uses such names itself; choose another")
    name = base_name(destination)
    suffix, format = PurePath(name).suffix.lower(), registry.by_any_suffix(name) if "." in name else None
    is_misleading = suffix != target.suffix and (
        any(suffix == other.suffix for other in TARGETS.values() if other.suffix)
        or (format is not None and format.is_auxiliary)
    )
    if target.is_single_file:
        is_misleading |= suffix in lists.SUFFIXES or (
            format is not None and format.name != target.format_name
        )
    if is_url(destination) and is_one_tar(destination, target):
        raise UsageError(f"{destination}: a bucket takes a folder of shards; give --to tar and no {suffix}")
    if is_url(destination) and not target.goes_into_buckets:
        raise UsageError(
            f"{destination}: only zarr and tar go into a bucket; convert to a folder, and upload that"
        )
    if is_misleading:
        raise UsageError(f"{destination}: is named like a {suffix} file, but the target is {target.name}")


def _linked_folders(source: Source) -> Iterator[str]:
    """Yield the links through which a folder reaches its items."""
    catalog, seen = source.whole_arrays().catalog, {""}
    if not isinstance(catalog, FileCatalog) or catalog.root != source.path:
        return
    for folder in catalog.files:
        while (folder := folder.rpartition("/")[0]) not in seen:
            seen.add(folder)
            if source.fs.is_link(path := join(source.path, folder)):
                yield path


def check_apart(fs: FileSystem, paths: list[str], destination: str) -> None:
    """`paths` are the source's own, and then any others through which it reaches its items."""
    real = PurePath(destination if is_url(destination) else LOCAL.real_path(destination))
    parts = [PurePath(fs.real_path(path)) for path in paths]
    if PurePath(destination).is_relative_to(paths[0]) or any(
        real.is_relative_to(part) or part.is_relative_to(real) for part in parts
    ):
        raise Error(
            f"{destination}: overlaps the source {paths[0]}, which is never written; choose another place"
        )


def check_place(source: Source, destination: str) -> None:
    check_apart(source.fs, [source.path, *_linked_folders(source)], destination)
    if os.path.ismount(destination):
        raise Error(f"{destination}: is a mount point, which cannot be replaced; name a new folder inside it")


def is_free(destination: str) -> bool:
    return not os.path.lexists(destination) or (os.path.isdir(destination) and not os.listdir(destination))


def nearest_folder(destination: str) -> str:
    """Return the nearest parent that exists or, for a bucket, the temporary folder."""
    if is_url(destination):
        return tempfile.gettempdir()
    return next(str(folder) for folder in PurePath(destination).parents if os.path.isdir(folder))


def room_needed(target: Target, result_bytes: float) -> float:
    """A single file is joined from its parts, so for a while both are on the disk."""
    return 2 * result_bytes if target.is_single_file else result_bytes


def check_room(destination: str, size_bytes: float, files: int) -> None:
    folder = nearest_folder(destination)
    free_bytes, inodes = shutil.disk_usage(folder).free, free_inodes(folder)
    if size_bytes * _SPARE_SHARE > free_bytes:
        raise Error(
            f"{destination}: needs about {format_bytes(size_bytes)} of space, "
            f"and {format_bytes(free_bytes)} is free"
        )
    if inodes is not None and files > inodes:
        raise Error(
            f"{destination}: needs {files:,} more files, and the file system has {inodes:,} inodes free"
        )
