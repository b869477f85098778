"""Moving whole files into and out of the page cache, and checking that they left it."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from iobench.core.urls import is_url
from iobench.storage.concurrency import Concurrency
from iobench.system.descriptors import READ_ONLY, will_need
from iobench.system.limits import file_system

T = TypeVar("T")


def can_evict() -> bool:
    return hasattr(os, "posix_fadvise")


def evict(paths: Iterable[str], *, sync: bool = True) -> None:
    """Drop whole files from the cache. Dirty pages stay unless synced, and mapped pages stay regardless."""
    if not can_evict():
        return

    def evict_one(path: str) -> None:
        descriptor = os.open(path, READ_ONLY)
        try:
            if sync:
                with contextlib.suppress(OSError):  # read-only file systems have nothing to sync
                    os.fdatasync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)

    Concurrency().each(evict_one, [path for path in paths if not is_url(path)])


def start_writing_back(descriptor: int, offset: int, size: int) -> None:
    """Send a range that was just written to the disk without waiting, so that a later sync is short."""
    if can_evict():  # Linux answers a request to drop dirty pages by writing them
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def start_loading(paths: Iterable[str], most_bytes: int) -> None:
    """Ask for files to be read into the cache without waiting. Whoever reads them reports their faults."""
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as stream:
            size_bytes = min(most_bytes, os.fstat(stream.fileno()).st_size)
            will_need(stream.fileno(), 0, size_bytes)
            most_bytes -= size_bytes


def _residency(path: str) -> tuple[int, int] | None:
    status = os.stat(path)
    # mincore reports every page as cached unless we own the file or may write to it.
    if status.st_uid != os.geteuid() and not os.access(path, os.W_OK):
        return None
    if not status.st_size:
        return 0, 0
    pages = np.empty(-(-status.st_size // mmap.PAGESIZE), np.uint8)
    with open(path, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        if ctypes.CDLL(None).mincore(
            ctypes.c_void_p(address), ctypes.c_size_t(status.st_size), ctypes.c_void_p(pages.ctypes.data)
        ):
            return None
    return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE


def residency(paths: Iterable[str]) -> tuple[int, int] | None:
    """Return the bytes of these files in the cache and in all, or `None` if the kernel will not tell."""
    paths = list(paths)
    # ZFS has a cache of its own, which mincore does not see.
    if not can_evict() or not paths or file_system(paths[0]) == "zfs":
        return None
    found = list(filter(None, Concurrency().each(_residency, paths)))
    return (
        (sum(part for part, _ in found), sum(size for _, size in found)) if len(found) == len(paths) else None
    )


def resident_share(paths: Iterable[str]) -> float | None:
    found = residency(paths)
    return found[0] / found[1] if found and found[1] else None
