"""Packing files into tar shards. One task writes one shard."""

import json
import os
import posixpath
from typing import IO, Any

import numpy as np
import xxhash

from iobench.conversion.naming import folded
from iobench.conversion.originals import Original, file_sizes
from iobench.conversion.outcomes import BadItemError
from iobench.conversion.settings import Shrinking
from iobench.conversion.shrinking import Shrunk, Tally, files_to_write
from iobench.core.errors import DamagedError, Error
from iobench.formats import registry
from iobench.formats.base import FIELD, SAMPLE
from iobench.formats.bundles.tar import add_member, end_tar
from iobench.formats.staging_folder import StagingFolder
from iobench.reading.source import Source
from iobench.sources.catalog import Catalog
from iobench.sources.conventions import item_id
from iobench.sources.ids import file_stem
from iobench.sources.label_texts import as_json
from iobench.sources.segments import has_times

_SHARD_BYTES_RANGE, _SHARDS_WANTED, _MOST_MEMBERS = (16 * 2**20, 256 * 2**20), 8, 10_000
_WRAPPING_BYTES = 4 * 512 + 64
"""The most that a member needs besides its bytes and its name: two headers, a pax record, and padding."""


def _labels_text(catalog: Catalog, position: int) -> bytes:
    row = {
        name: as_json(column[position : position + 1].tolist()[0])
        for name, column in catalog.labels.items()
        if name not in (SAMPLE, FIELD)
    }
    return json.dumps(row).encode() if row else b""


def _samples(source: Source) -> tuple[list[list[int]], list[int]]:
    """Group the items that must share a shard: those of one file or sample. Bound each group's size."""
    catalog, numbers = source.catalog, dict[Any, int]()
    samples, sizes, counted = list[list[int]](), list[int](), set[str]()
    has_labels = not has_times(catalog.segments)
    for position, (path, size_bytes) in enumerate(file_sizes(source)):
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


def plan_shards(
    source: Source, full_bytes: int | None = None, ratio: float = 1
) -> tuple[list[list[int]], list[int]]:
    """Return the positions of each shard's items, and an upper bound on their size before any resizing."""
    samples, sizes = _samples(source)
    most_bytes = _shard_bytes(int(ratio * (full_bytes or sum(sizes)))) / ratio - _WRAPPING_BYTES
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
        self.tally = Tally()
        self._taken: set[str] = set()
        self._files: dict[str, tuple[str, str, int]] = {}

    def add(self, position: int, file: Original) -> list[Any]:
        """Return the item's name and place in the shard, its checksum, and its source's if that differs."""
        path = file.blob.path
        if path not in self._files:
            name, digest = self._name(position, file), xxhash.xxh3_64()
            place = add_member(self._stream, name, file.size_bytes, file.pieces(digest))
            self._files[path] = name, place, digest.intdigest()
            self.tally.add(file, self._items.catalog.keys.at(position))
        name, place, checksum = self._files[path]
        row = [posixpath.join(name, file.inner).rstrip("/"), place, checksum]
        return [*row, file.source_checksum] if isinstance(file, Shrunk) else row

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
    items: Source, name: str, shrinking: Shrinking | None, folder: StagingFolder, lease: str, skips_bad: bool
) -> dict[str, Any]:
    """Runs in a worker. The record has a row for each item, or its error if it was left out.

    A shard without a name is the whole result, and is left open for its index.
    """
    rows: list[Any] = []
    with folder.creating(path := folder.path(name)) as temporary:
        with open(temporary, "wb") as stream:
            shard = _Shard(stream, items)
            for position, file in enumerate(files_to_write(items, shrinking)):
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
    return {**record, "tally": shard.tally.record()} if shrinking else record
