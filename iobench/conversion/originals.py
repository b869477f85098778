"""The files behind a source's items, for the targets that take files and not values."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from iobench.conversion.comparing import MENDED, compare_labels
from iobench.conversion.outcomes import Progress
from iobench.conversion.output import Problems
from iobench.core.errors import DamagedError, Error
from iobench.core.retries import retried
from iobench.reading.source import Source
from iobench.sources.converted import ConvertedCatalog
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.manifest import Manifest
from iobench.sources.shards import IndexedShards
from iobench.storage.base import Blob
from iobench.system.forks import READING
from iobench.system.workers import Workers

_AT_ONCE, _START_BYTES, _PIECE_BYTES = 64, 2**19, 4 * 2**20
_TASK_ITEMS = 512
NOT_FILES = "tar packs files as they are, and this item is not one; convert to zarr"


@dataclass(frozen=True)
class Original:
    blob: Blob
    inner: str
    start: bytes
    """Its first piece, which was fetched together with those of others."""
    size_bytes: int

    def pieces(self, digest: xxhash.xxh3_64) -> Iterator[bytes]:
        digest.update(self.start)
        yield self.start
        for offset in range(len(self.start), self.size_bytes, _PIECE_BYTES):
            digest.update(piece := self.blob.read(offset, min(_PIECE_BYTES, self.size_bytes - offset)))
            yield piece

    def checksum(self) -> int:
        deque(self.pieces(digest := xxhash.xxh3_64()), maxlen=0)
        return digest.intdigest()


def _file_of(source: Source, position: int) -> tuple[Blob, str]:
    catalog = source.catalog
    try:
        if isinstance(catalog, FileCatalog | ConvertedCatalog) and (found := catalog.file_of(position)):
            return found
    except Exception as error:
        raise source.failure(position, error) from error
    raise Error(f"{catalog.where(position)}: {NOT_FILES}")


def originals(source: Source, *, checks_headers: bool) -> Iterator[Original | DamagedError]:
    """Yield the file behind each item."""

    def fetch(position: int) -> Original:
        if checks_headers:
            source.array(position)
        blob, inner = _file_of(source, position)
        if checks_headers and isinstance(source.catalog, ConvertedCatalog | IndexedShards):
            source.check(position)
        try:
            return Original(blob, inner, blob.read(0, min(_START_BYTES, blob.size_bytes)), blob.size_bytes)
        except Exception as error:
            raise source.failure(position, error) from error

    def fetch_or_fail(position: int) -> Original | DamagedError:
        try:
            return retried(fetch, position)
        except DamagedError as error:
            return error

    concurrency = source.fs.concurrency(source.path, "originals")
    for first in range(0, source.count, _AT_ONCE):
        with READING:
            block = concurrency.each(fetch_or_fail, range(source.count)[first : first + _AT_ONCE])
        yield from block
    source.close()


def file_checksums(items: Source, checks_headers: bool = False) -> list[int | str]:
    """Runs in a worker. Return the checksum of each item's file, or why it cannot be read."""
    files = originals(items, checks_headers=checks_headers)
    return [file.checksum() if isinstance(file, Original) else f"cannot be read: {file}" for file in files]


def file_sizes(source: Source) -> Iterator[tuple[str, int]]:
    """Yield the path and the size of each item's file."""
    fs, catalog = source.fs, source.catalog

    def find(position: int) -> tuple[str, int]:
        listed = catalog.listed_origin(position) if isinstance(catalog, FileCatalog) else None
        if listed and not listed.format.is_shard:
            status = fs.find(listed.path)
            return listed.path, status.size_bytes if status else 0
        try:
            blob = retried(_file_of, source, position)[0]
        except DamagedError:  # writing reports it
            return "", 0
        return blob.path, blob.size_bytes

    with fs.remembering():
        if fs.is_remote and fs.is_folder(source.path):
            fs.list_below(source.path)
        for first in range(0, source.count, _AT_ONCE):
            with READING:
                block = fs.concurrency(source.path, "sizes").each(
                    find, range(source.count)[first : first + _AT_ONCE]
                )
            yield from block
    source.close()


def _decodes(source: Source, position: int) -> bool:
    try:
        source.read_exact(position)
    except DamagedError:
        return False
    return True


def compare_files(source: Source, index: Manifest, workers: Workers, progress: Progress) -> Problems:
    """Compare a source's files and labels with those from which a result was made."""
    source, skipped = source.whole_arrays(), index.header.skipped
    keys, stored = source.catalog.keys, index.strings("keys")
    kept = np.flatnonzero([key not in skipped for key in keys])
    if stored != [keys.at(position) for position in kept.tolist()]:
        problems = {key: "is missing" for key in keys if key not in stored and key not in skipped}
        problems |= {key: "is not in the source" for key in stored if key not in keys}
        return problems or {"the order of the items": "differs"}
    problems = compare_labels(source.catalog.labels.take(kept), index.labels(), index.header.version)
    left_out = source.take(np.setdiff1d(np.arange(len(keys)), kept))
    for place, file in enumerate(originals(left_out, checks_headers=True)):
        key = left_out.catalog.keys.at(place)
        if isinstance(file, Original) and (
            not index.header.request.get("resize") or _decodes(left_out, place)
        ):
            problems[key] = MENDED
    expected = index.column(
        "source_checksum" if "source_checksum" in index.header.checksums else "checksum"
    ).tolist()
    tasks = ((at, (source.take(kept[at : at + _TASK_ITEMS]),)) for at in range(0, len(kept), _TASK_ITEMS))
    for done, (first, checksums) in enumerate(workers.run(file_checksums, tasks), 1):
        for item, found in enumerate(checksums, first):
            if found != expected[item]:
                problems[stored.at(item)] = found if isinstance(found, str) else "differs"
        progress("comparing", min(done * _TASK_ITEMS, len(kept)), len(kept))
    return problems
