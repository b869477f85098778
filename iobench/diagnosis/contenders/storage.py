"""The latency and the bandwidth of the storage, measured on the dataset's own files."""

import itertools
import statistics
import time
from collections.abc import Iterator

import numpy as np

from iobench.results import Storage
from iobench.storage.base import Blob, FileSystem
from iobench.storage.eviction import can_evict, evict, resident_share
from iobench.storage.overlap import overlap
from iobench.survey.summary import Survey
from iobench.system.limits import is_in_memory

_MOST_FILES, _IN_FLIGHT = 256, 64
_SMALL_BYTES, _LARGE_BYTES, _MOST_PLACES = 4096, 2 * 2**20, 1024
_Place = tuple[Blob, int]


def _places(fs: FileSystem, paths: list[str]) -> list[_Place]:
    """Return ranges that lie far enough apart not to load each other, in random order."""
    blobs = fs.concurrency(paths[0], "probe").each(lambda path: fs.open_at(path, 0, 1).release(), paths)
    places = []
    for blob in blobs:
        stride = max(1, blob.size_bytes // _LARGE_BYTES * len(blobs) // _MOST_PLACES) * _LARGE_BYTES
        places += [(blob, start) for start in range(0, blob.size_bytes, stride)]
    return [places[number] for number in np.random.default_rng(0).permutation(len(places))]


def _read(place: _Place, size: int) -> int:
    blob, start = place
    size = min(size, blob.size_bytes - start)
    return len(blob.fetch([start], size).read(start, size))


def _waves(places: list[_Place], size: int, seconds: float) -> Iterator[tuple[int, int, float]]:
    """Read ever more places at once. Yield each wave's requests, bytes and time."""
    deadline_s, count = time.perf_counter() + seconds, 8
    while True:
        evict({blob.path for blob, _ in places[:count]}, sync=False)
        overlap(lambda place: place[0].head(0), places[:count])
        started_s = time.perf_counter()
        sizes = overlap(lambda place: _read(place, size), places[:count])
        yield len(sizes), sum(sizes), time.perf_counter() - started_s
        if time.perf_counter() > deadline_s or count >= min(len(places), 2 * _IN_FLIGHT):
            return
        count *= 4


def measure_storage(survey: Survey, seconds: float) -> Storage | None:
    """Return `None` where nothing can be made cold. Each of three figures takes about `seconds`."""
    fs, files = survey.source.fs, survey.arrays.files(survey.positions.tolist())
    paths = sorted(set(itertools.islice(files, _MOST_FILES)))
    paths = [
        path for path, status in zip(paths, fs.concurrency(paths[0], "status").each(fs.find, paths)) if status
    ]
    is_remote = fs.local_path(paths[0]) is None
    if not is_remote and (is_in_memory(paths[0]) or not can_evict()):
        return None
    places = _places(fs, paths)
    survey.arrays.close()
    evict(paths)
    if not places or (not is_remote and (resident_share(paths[:8]) or 0) > 0.5):
        return None
    waits_s: list[float] = []
    for place in places[:_IN_FLIGHT]:
        place[0].head(0)  # opens it, outside the time
        started_s = time.perf_counter()
        _read(place, _SMALL_BYTES)
        waits_s.append(time.perf_counter() - started_s)
        if sum(waits_s) > seconds:
            break
    small, large = (list(_waves(places, size, seconds)) for size in (_SMALL_BYTES, _LARGE_BYTES))
    return Storage(
        latency_s=statistics.median(waits_s),
        requests_per_s=max(count / wave_s for count, _, wave_s in small),
        bytes_per_s=max(size_bytes / wave_s for _, size_bytes, wave_s in large),
        is_remote=is_remote,
    )
