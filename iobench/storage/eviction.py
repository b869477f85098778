"""Moving whole files into and out of the page cache, and checking that they left it."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterable

import numpy as np

from iobench.system.descriptors import READ_ONLY, will_need
from iobench.system.limits import file_system


def can_evict() -> bool:
    return hasattr(os, "posix_fadvise")


def evict(paths: Iterable[str], *, sync: bool = True) -> None:
    """Drop whole files from the cache. Dirty pages stay unless synced, and mapped pages stay regardless."""
    if not can_evict():
        return
    for path in paths:
        descriptor = os.open(path, READ_ONLY)
        try:
            if sync:
                try:  # noqa: SIM105
                    os.fdatasync(descriptor)
                except OSError:  # read-only file systems have nothing to sync
                    pass
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)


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


def resident_share(paths: Iterable[str]) -> float | None:
    """Return the share of these files' pages in the cache, or `None` if the kernel will not tell."""
    if not can_evict():
        return None
    mincore = ctypes.CDLL(None).mincore
    resident = total = 0
    for path in paths:
        status = os.stat(path)
        # For anyone else, mincore calls every page resident.
        if status.st_uid != os.geteuid() and not os.access(path, os.W_OK):
            return None
        if not total and file_system(path) == "zfs":  # it has a cache of its own, which mincore does not see
            return None
        if not status.st_size:
            continue
        pages = np.empty(-(-status.st_size // mmap.PAGESIZE), np.uint8)
        with open(path, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            address = np.frombuffer(mapping, np.uint8).ctypes.data
            if mincore(
                ctypes.c_void_p(address), ctypes.c_size_t(status.st_size), ctypes.c_void_p(pages.ctypes.data)
            ):
                return None
        resident += int(np.count_nonzero(pages & 1))
        total += len(pages)
    return resident / total if total else None
