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

from iobench.conversion.outcomes import BadItemError
from iobench.core.errors import DamagedError, Error
from iobench.core.retries import retried
from iobench.formats import registry
from iobench.formats.base import FIELD, SAMPLE
from iobench.formats.bundles.tar import TarTarget
from iobench.formats.writing import Site
from iobench.reading.source import Source
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.ids import file_stem
from iobench.storage.base import Blob
from iobench.system.forks import READING

_SHARD_BYTES_RANGE, _SHARDS_WANTED, _MOST_MEMBERS = (16 * 2**20, 256 * 2**20), 8, 10_000
_AT_ONCE, _PIECE_BYTES = 64, 4 * 2**20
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
    try:
        if isinstance(source.catalog, FileCatalog) and (found := source.catalog.file_of(position)):
            return found
    except Exception as error:
        raise source.failure(position, error) from error
    raise Error(f"{source.catalog.where(position)}: {NOT_FILES}")


def originals(source: Source, *, checks_headers: bool) -> Iterator[Original | DamagedError]:
    """Yield the file behind each item."""

    def fetch(position: int) -> Original:
        if checks_headers:
            source.array(position)
        blob, inner = _file_of(source, position)
        try:
            return Original(blob, inner, blob.read(0, min(_PIECE_BYTES, blob.size_bytes)))
        except Exception as error:
            raise source.failure(position, error) from error

    def fetch_or_fail(position: int) -> Original | DamagedError:
        try:
            return retried(fetch, position)
        except DamagedError as error:
            return error

    pace = source.store.pace(source.path, "originals")
    for first in range(0, source.count, _AT_ONCE):
        with READING:
            block = pace.each(fetch_or_fail, range(source.count)[first : first + _AT_ONCE])
        yield from block
    source.close()


def plan_shards(source: Source, full_bytes: int | None = None) -> tuple[list[list[int]], int]:
    """Return the positions of each shard's items, and about how many bytes there are in all."""
    catalog = source.catalog
    if not isinstance(catalog, FileCatalog):
        raise Error(f"{catalog.where(0)}: {NOT_FILES}")
    samples: dict[Any, list[int]] = {}  # what has to share a shard: a file's items, and a sample's files
    stems = catalog.labels[SAMPLE].tolist() if SAMPLE in catalog.labels else range(source.count)
    for position, (file, number, stem) in enumerate(
        zip(catalog.files, catalog.format_numbers.tolist(), stems)
    ):
        samples.setdefault((file, stem) if catalog.formats[number].is_shard else file, []).append(position)
    groups = list(samples.values())
    probes = [position for group in groups[:: len(groups) // _AT_ONCE + 1] for position in group[:_AT_ONCE]]
    found = originals(source.take(probes), checks_headers=False)
    sizes = {file.blob.path: file.blob.size_bytes for file in found if isinstance(file, Original)}
    each_bytes = max(1, sum(sizes.values()) // len(groups[:: len(groups) // _AT_ONCE + 1]))
    shard_bytes = np.clip((full_bytes or each_bytes * len(groups)) // _SHARDS_WANTED, *_SHARD_BYTES_RANGE)
    step = int(np.clip(shard_bytes // each_bytes, 1, _MOST_MEMBERS))
    shards = [[p for group in groups[at : at + step] for p in group] for at in range(0, len(groups), step)]
    return shards, each_bytes * len(groups)


class _Shard:
    """Members are named as WebDataset wants: a sample's name, which has no dot, and then a field."""

    def __init__(self, stream: IO[bytes], items: Source) -> None:
        self._stream, self._items, self._labels = stream, items, items.catalog.labels
        self._stems: dict[str, str] = {}
        self._taken: set[str] = set()
        self._files: dict[str, tuple[str, str, int]] = {}

    def add(self, position: int, file: Original) -> list[Any]:
        """Return the item's name in the shard, its place, and its file's checksum."""
        path = file.blob.path
        if path not in self._files:
            name, digest = self._name(position, file), xxhash.xxh3_64()
            place = TarTarget.add(self._stream, name, file.blob.size_bytes, file.pieces(digest))
            self._files[path] = name, place, digest.intdigest()
        name, place, checksum = self._files[path]
        return [posixpath.join(name, file.inner).rstrip("/"), place, checksum]

    def _name(self, position: int, file: Original) -> str:
        path, catalog = file.blob.path, self._items.catalog
        format = registry.by_any_suffix(path) or registry.by_content(file.blob.store, path)
        assert format is not None
        field = next((s for s in format.suffixes if path.lower().endswith(s)), format.suffixes[0])[1:]
        field = "zarr.zip" if field == "zip" else field  # in a tar, any other zip is no item
        key, sample = catalog.keys.at(position).removesuffix(f"/{file.inner}"), path
        if FIELD in self._labels and catalog.origin(position).format.is_shard:
            field = str(self._labels[FIELD][position]).partition("/")[0] or field
            key = sample = str(self._labels[SAMPLE][position]) or key
        if sample not in self._stems:
            stem = wanted = file_stem(registry.without_any_suffix(key)).replace(".", "_")
            while stem in self._taken:
                stem = f"{wanted}-{len(self._taken)}" if stem == wanted else f"{stem}_"
            self._stems[sample] = stem
            self._taken.add(stem)
            self._add_labels(position, stem)
        return f"{self._stems[sample]}.{field}"

    def _add_labels(self, position: int, stem: str) -> None:
        row = {name: column[position : position + 1].tolist()[0] for name, column in self._labels.items()}
        row = {name: value for name, value in row.items() if name not in (SAMPLE, FIELD)}
        if row and self._items.catalog.segments is None:  # those of stretches are in the index alone
            text = json.dumps(row).encode()
            TarTarget.add(self._stream, f"{stem}.json", len(text), [text])


def write_shard(items: Source, name: str, site: Site, lease: str, skips_bad: bool) -> dict[str, Any]:
    """A task. Its record has a row for each item, which is its error if it was left out."""
    rows: list[Any] = []
    with site.creating(path := site.path(name)) as temporary:
        with open(temporary, "wb") as stream:
            shard = _Shard(stream, items)
            for position, file in enumerate(originals(items, checks_headers=True)):
                if isinstance(file, DamagedError) and not skips_bad:
                    raise BadItemError(str(file))
                rows.append(shard.add(position, file) if isinstance(file, Original) else str(file))
            TarTarget.end(stream)
        if not site.store.is_file(lease):
            raise Error("the conversion that this task belongs to has ended")
        size_bytes = os.path.getsize(temporary)
    site.flush()
    record = {"rows": rows, "checksum": site.checksum(path), "size_bytes": size_bytes}
    site.make_durable([path])
    return record
