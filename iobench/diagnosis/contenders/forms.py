"""What contenders read (the original, a copy or a conversion), and the parts of it that trials get."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.core.items import whole
from iobench.core.urls import is_url
from iobench.diagnosis.contenders.samples import part_of
from iobench.diagnosis.contenders.workload import Batching
from iobench.diagnosis.trials.interface import Data
from iobench.formats.base import HeaderFormat
from iobench.formats.chunked import ChunkedArray
from iobench.formats.views import View
from iobench.reading.reader import Reader
from iobench.reading.source import MAX_DESCRIBED, Source
from iobench.sources.splits import ALL
from iobench.storage.base import forget_latencies, walk_files
from iobench.storage.eviction import evict
from iobench.storage.pools import DECODED_BYTES, DESCRIPTORS, LIBRARY_HANDLES, READ_AHEAD_BYTES, ROW_GROUPS
from iobench.system.limits import is_in_memory

_MOST_LISTED_FILES = 256
_LEAST_DESCRIPTORS = 128
_COLD_SHARE = 0.3
"""How much of some files an epoch may read before it meets its own pages too often."""


def close_all(source: Source) -> None:
    source.close()
    DESCRIPTORS.empty()
    LIBRARY_HANDLES.empty()


@dataclass
class Part(Data):
    """Items that stand for a dataset. A loader keeps only as much of them open as it could of the whole."""

    source: Source
    batching: Batching
    keeps_headers: bool
    file_share: float = 1
    """Of the dataset's files."""
    original: Source | None = None
    """The items that these were converted from."""

    def __post_init__(self) -> None:
        self.is_remote = is_url(self.source.catalog.origin(0).path)
        self.handles: dict[Any, Any] = {}
        """What a library has open."""

    def prepare(self) -> None:
        if self.batching.in_colour:
            self.source = dataclasses.replace(self.source, in_colour=True)
        self.source = dataclasses.replace(
            self.source, options=dataclasses.replace(self.source.options, split=ALL)
        )

    def enter(self) -> None:
        forget_latencies()  # a user's new process has seen none of the earlier reads
        scaled = math.ceil(DESCRIPTORS.capacity * self.file_share)
        DESCRIPTORS.capacity = min(DESCRIPTORS.capacity, max(_LEAST_DESCRIPTORS, scaled))

    def release(self) -> None:
        self.handles = {key: kept for key, kept in self.handles.items() if not isinstance(kept, np.ndarray)}
        for pool in (DESCRIPTORS, LIBRARY_HANDLES, DECODED_BYTES, READ_AHEAD_BYTES, ROW_GROUPS):
            pool.empty()
        if not self.keeps_headers:
            self.source.close()

    def readers(self) -> Reader | dict[str, Reader]:
        """What a trial gives to `iobench.Dataset` in place of the path."""
        names, source = self.batching.field_names, self.source
        if not names:
            return Reader(source)
        return {name: Reader(source.take(range(n, source.count, len(names)))) for n, name in enumerate(names)}

    def described(self, dataset: Any) -> None:
        """Read the headers that a long training would know."""
        if self.keeps_headers and not self.source.options.rows:
            for source in dataset._table.sources.values():
                source.describe(range(source.count))


@dataclass
class Form:
    sample: Source
    """Whole arrays, few enough to be cached. Those of one sample follow each other."""
    batching: Batching
    by_rows: bool
    sample_bytes: int
    """On the storage."""
    dataset_files: int
    others: Source | None = None
    """Further items, which cold trials can evict while the sample stays cached."""
    others_bytes: int = 0
    original: Source | None = None
    is_high_latency: bool = False
    is_cached: bool = False

    def __post_init__(self) -> None:
        path = self.sample.catalog.origin(0).path
        self.is_remote = is_url(path)
        self.can_be_cold = not (self.is_remote or is_in_memory(path))
        self._listed: dict[str, list[str]] = {}

    def _part(self, arrays: Source, original: Source | None = None) -> Part:
        files = len({arrays.catalog.origin(position).path for position in range(arrays.count)})
        keeps_headers = self.batching.dataset_arrays <= MAX_DESCRIBED
        source = arrays.as_rows() if self.by_rows else arrays
        return Part(source, self.batching, keeps_headers, files / max(1, self.dataset_files), original)

    def warm_part(self, share: float = 1) -> Part:
        part = self._part(part_of(self.sample, self.batching.fields, share), self.original)
        if not part.keeps_headers and self.batching.fields == 1 and not self.by_rows:
            # Listed this often, the items are as many as make a reader forget their headers.
            part.source = part.source.take(np.resize(np.arange(part.source.count), 2 * MAX_DESCRIBED))
            part.file_share = 1
        return part

    def whole_part(self, source: Source) -> Part:
        return Part(source, self.batching, keeps_headers=False)

    def most_cold_samples(self, read_bytes: float) -> int:
        """How many an epoch can have and stay cold, if each reads this much."""
        arrays, size_bytes = (
            (self.others, self.others_bytes) if self.others else (self.sample, self.sample_bytes)
        )
        once_each = 0 if self.by_rows else arrays.count // self.batching.fields
        return max(1, once_each, int(_COLD_SHARE * size_bytes / max(1, read_bytes)))

    def cold_part(self, samples: int, seed: int) -> tuple[Part, list[str]]:
        """Return at most so many samples' items, and their files."""
        arrays, fields = self.others or self.sample, self.batching.fields
        chosen = np.sort(np.random.default_rng(seed).permutation(arrays.count // fields)[:samples])
        arrays = arrays.take((fields * chosen[:, None] + np.arange(fields)).ravel())
        self.is_cached &= self.others is not None
        files = self.files(arrays)
        evict(files)  # dirty pages cannot be evicted, and data that was just written has them
        return self._part(arrays), files

    def files(self, arrays: Source) -> list[str]:
        concurrency = arrays.fs.concurrency(arrays.path, "footprint")
        found = concurrency.each(lambda position: self._files_of(arrays, position), range(arrays.count))
        close_all(arrays)
        return sorted(set(itertools.chain.from_iterable(found)))

    def _files_of(self, arrays: Source, position: int) -> list[str]:
        origin, fs = arrays.catalog.origin(position), arrays.fs
        if not isinstance(origin.format, HeaderFormat) and fs.is_folder(str(origin)):
            listed = list(itertools.islice(walk_files(fs, str(origin)), _MOST_LISTED_FILES + 1))
            is_many = len(listed) > _MOST_LISTED_FILES
            return (
                (_chunk_files(arrays, position) or list(walk_files(fs, str(origin)))) if is_many else listed
            )
        if origin.path not in self._listed:
            self._listed[origin.path] = list(filter(fs.find, arrays.files([position])))
        return self._listed[origin.path]

    def load_into_cache(self) -> None:
        if self.is_cached or not self.can_be_cold:
            return
        sample, self.is_cached = self.sample, True
        files, concurrency = self.files(sample), sample.fs.concurrency(sample.path, "warming")
        if (
            sum(concurrency.each(lambda path: sample.fs.status(path).size_bytes, files))
            < 2 * self.sample_bytes
        ):
            concurrency.each(_read_through, files)
        else:  # the sample is a small part of its files
            concurrency.each(lambda position: sample.read_exact(position).nbytes, range(sample.count))
        close_all(sample)


def _read_through(path: str) -> None:
    buffer = bytearray(2**20)
    with open(path, "rb", buffering=0) as stream:
        while stream.readinto(buffer):
            pass


def _chunk_files(arrays: Source, position: int) -> list[str]:
    """Those of a shortened array. Evicting all of a million chunk files would take the whole budget."""
    array = arrays.array(position)
    box = whole(array.info.shape)
    while isinstance(array, View):
        box = array.base_box(box)
        array = array.base
    if not isinstance(array, ChunkedArray):
        return []
    sides = [chunk * count for chunk, count in zip(array.chunks, array.chunks_per_shard)]
    grid = (range(axis.start // side, -(-axis.stop // side)) for axis, side in zip(box, sides))
    return [shard.blob.path for shard in map(array.shard, itertools.product(*grid)) if shard]
