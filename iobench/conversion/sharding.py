"""Packing files into tar shards as they are. One task writes one shard."""

import json
import os
import posixpath
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import xxhash

from iobench.conversion.naming import folded
from iobench.conversion.outcomes import BadItemError
from iobench.core.errors import DamagedError, Error
from iobench.core.retries import retried
from iobench.formats import registry
from iobench.formats.base import FIELD, SAMPLE
from iobench.formats.bundles.tar import add_member, end_tar
from iobench.formats.staging_folder import StagingFolder
from iobench.reading.source import Source
from iobench.sources.catalog import Catalog
from iobench.sources.conventions import item_id
from iobench.sources.converted import ConvertedCatalog
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.ids import file_stem
from iobench.sources.label_texts import as_json
from iobench.sources.segments import has_times
from iobench.sources.shards import IndexedShards
from iobench.storage.base import Blob
from iobench.system.forks import READING

_SHARD_BYTES_RANGE, _SHARDS_WANTED, _MOST_MEMBERS = (16 * 2**20, 256 * 2**20), 8, 10_000
_AT_ONCE, _START_BYTES, _PIECE_BYTES = 64, 2**19, 4 * 2**20
_WRAPPING_BYTES = 4 * 512 + 64
"""The most that a member needs besides its bytes and its name: two headers, a pax record, and padding."""
NOT_FILES = "tar packs files as they are, and this item is not one; convert to zarr"


@dataclass(frozen=True)
class Original:
    blob: Blob
    inner: str
    start: bytes
    """Its first piece, which was fetched together with those of others."""

    def pieces(self, digest: xxhash.xxh3_64) -> Iterator[bytes]:
        digest.update(self.start)
        yield self.start
        for offset in range(len(self.start), self.blob.size_bytes, _PIECE_BYTES):
            digest.update(piece := self.blob.read(offset, min(_PIECE_BYTES, self.blob.size_bytes - offset)))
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
            return Original(blob, inner, blob.read(0, min(_START_BYTES, blob.size_bytes)))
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


def _labels_text(catalog: Catalog, position: int) -> bytes:
    row = {
        name: as_json(column[position : position + 1].tolist()[0])
        for name, column in catalog.labels.items()
        if name not in (SAMPLE, FIELD)
    }
    return json.dumps(row).encode() if row else b""


def _sizes(source: Source) -> Iterator[tuple[str, int]]:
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


def _samples(source: Source) -> tuple[list[list[int]], list[int]]:
    """Group the items that must share a shard: those of one file or sample. Bound each group's size."""
    catalog, numbers = source.catalog, dict[Any, int]()
    samples, sizes, counted = list[list[int]](), list[int](), set[str]()
    has_labels = not has_times(catalog.segments)
    for position, (path, size_bytes) in enumerate(_sizes(source)):
        sample: Any = path or position
        if SAMPLE in catalog.labels and (origin := catalog.origin(position)).format.is_shard:
            sample = origin.path, catalog.labels[SAMPLE][position] or path
        if (number := numbers.setdefault(sample, len(samples))) == len(samples):
            samples.append([])
            sizes.append(0)
        wrapping_bytes = _WRAPPING_BYTES + len(os.fsencode(catalog.keys.at(position)))
        if has_labels and not samples[number] and (text := _labels_text(catalog, position)):
            sizes[number] += wrapping_bytes + len(text)
        if path not in counted:
            counted.add(path)
            sizes[number] += wrapping_bytes + size_bytes
        samples[number].append(position)
    return samples, sizes


def _shard_bytes(total_bytes: int) -> int:
    return int(np.clip(total_bytes // _SHARDS_WANTED, *_SHARD_BYTES_RANGE))


def shard_count(total_bytes: int, samples: int) -> int:
    """Estimate the number of shards without looking at each file."""
    return max(-(-total_bytes // _shard_bytes(total_bytes)), -(-samples // _MOST_MEMBERS))


def plan_shards(source: Source, full_bytes: int | None = None) -> tuple[list[list[int]], list[int]]:
    """Return the positions of each shard's items, and an upper bound on each shard's size."""
    samples, sizes = _samples(source)
    most_bytes = _shard_bytes(full_bytes or sum(sizes)) - _WRAPPING_BYTES
    shards, shard_sizes, room = list[list[int]](), list[int](), 0
    for positions, size_bytes in zip(samples, sizes):
        if not room or shard_sizes[-1] + size_bytes > most_bytes:
            shards.append([])
            shard_sizes.append(0)
            room = _MOST_MEMBERS
        shards[-1] += positions
        shard_sizes[-1] += size_bytes
        room -= 1
    return shards, shard_sizes


class _Shard:
    """Members are named as WebDataset wants: a sample's name, which has no dot, and then a field."""

    def __init__(self, stream: IO[bytes], items: Source) -> None:
        self._stream, self._items, self._labels = stream, items, items.catalog.labels
        self._has_labels = not has_times(items.catalog.segments)  # segments' labels go only into the index
        self._stems: dict[str, str] = {}
        self._taken: set[str] = set()
        self._files: dict[str, tuple[str, str, int]] = {}

    def add(self, position: int, file: Original) -> list[Any]:
        """Return the item's name in the shard, its place, and its file's checksum."""
        path = file.blob.path
        if path not in self._files:
            name, digest = self._name(position, file), xxhash.xxh3_64()
            place = add_member(self._stream, name, file.blob.size_bytes, file.pieces(digest))
            self._files[path] = name, place, digest.intdigest()
        name, place, checksum = self._files[path]
        return [posixpath.join(name, file.inner).rstrip("/"), place, checksum]

    def _name(self, position: int, file: Original) -> str:
        path, catalog = file.blob.path, self._items.catalog
        format = registry.by_any_suffix(path) or registry.by_content(file.blob.fs, path)
        assert format is not None
        field = next((s for s in format.suffixes if path.lower().endswith(s)), format.suffixes[0])[1:]
        field = "zarr.zip" if field == "zip" else field  # the only kind of zip that is read from a tar
        key, sample = catalog.keys.at(position).removesuffix(f"/{file.inner}"), path
        if FIELD in self._labels and catalog.origin(position).format.is_shard:
            field = str(self._labels[FIELD][position]).partition("/")[0] or field
            key = sample = str(self._labels[SAMPLE][position]) or key
        if sample not in self._stems:
            stem = wanted = file_stem(item_id(key)).replace(".", "_")
            while folded(stem) in self._taken:
                stem = f"{wanted}-{len(self._taken)}" if stem == wanted else f"{stem}_"
            self._stems[sample] = stem
            self._taken.add(folded(stem))
            self._add_labels(position, stem)
        return f"{self._stems[sample]}.{field}"

    def _add_labels(self, position: int, stem: str) -> None:
        if self._has_labels and (text := _labels_text(self._items.catalog, position)):
            add_member(self._stream, f"{stem}.json", len(text), [text])


def write_shard(
    items: Source, name: str, folder: StagingFolder, lease: str, skips_bad: bool
) -> dict[str, Any]:
    """Runs in a worker. The record has a row for each item, or its error if it was left out.

    A shard without a name is the whole result, and is left open for its index.
    """
    rows: list[Any] = []
    with folder.creating(path := folder.path(name)) as temporary:
        with open(temporary, "wb") as stream:
            shard = _Shard(stream, items)
            for position, file in enumerate(originals(items, checks_headers=True)):
                if isinstance(file, DamagedError) and not skips_bad:
                    raise BadItemError(str(file))
                rows.append(shard.add(position, file) if isinstance(file, Original) else str(file))
            if name:
                end_tar(stream)
        if not folder.fs.is_file(lease):
            raise Error("the conversion that this task belongs to has ended")
        size_bytes = os.path.getsize(temporary)
    folder.flush()
    record = {"rows": rows, "checksum": folder.checksum(path), "size_bytes": size_bytes}
    folder.make_durable([path])
    return record
