"""Items that something else finds in shards: our index, NeMo's manifest, or a list of the shards."""

import dataclasses
import functools
import re
import tarfile
import zipfile

import numpy as np

from iobench.core.items import Array
from iobench.core.urls import base_name, is_web, parent
from iobench.formats import registry
from iobench.formats.base import Container
from iobench.formats.bundles.tar import TarFormat
from iobench.sources.additions import ADDED, added_files
from iobench.sources.catalog import Skipped
from iobench.sources.converted import sidecar_column
from iobench.sources.file_catalog import FileCatalog, FileCollector
from iobench.sources.keys import Strings
from iobench.sources.manifest import SHARD_INDEX, SHARD_MEMBER, Manifest
from iobench.storage.base import FileSystem, as_file

NEMO_MANIFEST, NEMO_COLUMN = "tarred_audio_manifest.json", "shard_id"
_TAIL_BYTES = 2**17
_NEMO_REPEAT = re.compile(r"-sub\d+(?=\.\w+$|$)")
_SHARD_NUMBER = re.compile(r"(?<!\d)0*(\d+)\.tar$", re.IGNORECASE)


def shard_index(fs: FileSystem, path: str) -> Manifest | None:
    """Return the index of a folder of shards, or of one tar."""
    if path.lower().endswith(TarFormat.suffixes) and fs.is_file(path):
        return _last_member(fs, path)
    index = f"{path}/{SHARD_INDEX}"
    return Manifest(functools.partial(sidecar_column, fs, index)) if fs.is_optional_file(index) else None


def _last_member(fs: FileSystem, path: str) -> Manifest | None:
    """A zip is read from its end, so the tar opens as the npz file that it ends with."""
    blob = fs.open(path)
    try:
        with zipfile.ZipFile(as_file(blob)) as columns:
            names, start = columns.namelist(), min(entry.header_offset for entry in columns.infolist())
        header = blob.read(max(0, start - tarfile.BLOCKSIZE), tarfile.BLOCKSIZE)
        entry = tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
    except (EOFError, NotImplementedError, ValueError, tarfile.TarError, zipfile.BadZipFile):
        return None
    if entry.name != SHARD_MEMBER or "header_checksum.npy" not in names:
        return None
    index = Manifest(functools.partial(sidecar_column, fs, path))
    # With members before or after those that it knows, this is a tar like any other.
    is_as_written = start - tarfile.BLOCKSIZE == index.header.data_bytes
    return index if is_as_written and not any(blob.head(_TAIL_BYTES, start + entry.size)) else None


def shard_paths(path: str, index: Manifest) -> tuple[str, Strings]:
    """Return the folder of the shards, and their names. One tar may have been given any name since."""
    names = index.strings("file_names")
    return (parent(path), Strings.of([base_name(path)])) if names == [""] else (path, names)


def added_to_shards(fs: FileSystem, path: str, index: Manifest) -> dict[str, str]:
    folder, names = shard_paths(path, index)
    if folder != path:
        return {}
    added = dict.fromkeys(added_files(fs, folder, names), ADDED)
    if is_web(folder):  # its listing has no sizes
        return added
    found = fs.concurrency(folder, "status").each(lambda name: fs.find(f"{folder}/{name}"), list(names))
    sizes = [status.size_bytes if status else 0 for status in found]
    if sum(sizes) != index.header.data_bytes:
        ends = np.zeros(len(names), np.int64)
        np.maximum.at(
            ends, index.column("shard"), [sum(map(int, p.split()[1:3])) for p in index.strings("places")]
        )
        for name, size_bytes, end in zip(names, sizes, ends.tolist()):
            if size_bytes > end + 3 * tarfile.BLOCKSIZE:
                raise ValueError(f"is damaged or was changed: {name} has grown since its conversion")
    return added


@dataclasses.dataclass
class IndexedShards(FileCatalog):
    checksums: Array = dataclasses.field(kw_only=True)

    def _name_and_hint(self, position: int, container: Container) -> tuple[str, str]:
        name, hint = super()._name_and_hint(position, container)
        return name, f"{hint} {self.checksums.item(position)}"

    def take(self, positions: Array) -> "IndexedShards":
        part = super().take(positions)
        assert isinstance(part, IndexedShards)
        part.checksums = self.checksums[positions]
        return part


def indexed(fs: FileSystem, path: str, index: Manifest) -> FileCatalog:
    keys, (folder, shards) = index.strings("keys"), shard_paths(path, index)
    listing, segments = index.listing()
    return IndexedShards(
        fs,
        folder,
        keys,
        shards.take(index.column("shard")),
        [registry.by_name(TarFormat.name)],
        np.zeros(len(keys), np.uint8),
        index.strings("names"),
        index.strings("places"),
        segments,
        index.labels(),
        listing,
        checksums=index.column("checksum"),
    )


def expanded(listed: FileCatalog, skipped: Skipped) -> FileCatalog:
    """A list of shards stands for all of their items, each with the labels of its shard's row."""
    collector = FileCollector(listed.fs, listed.root, skipped)
    collector.add_all([(file, listed.formats[n]) for file, n in zip(listed.files, listed.format_numbers)])
    catalog, rows = collector.catalog(sort=False), {file: row for row, file in enumerate(listed.files)}
    for name, column in listed.labels.take(np.array([rows[file] for file in catalog.files], int)).items():
        catalog.labels.setdefault(name, column)
    return catalog


def in_tars(listed: FileCatalog, shards: FileCatalog | None) -> FileCatalog:
    """Find the files that NeMo's manifest names in the tars beside it, or one folder up."""
    fs, tar = listed.fs, registry.by_name(TarFormat.name)
    for folder in () if shards else (listed.root, parent(listed.root)):
        if files := sorted(name for name, _ in fs.entries(folder) if name.endswith(tar.suffixes)):
            collector = FileCollector(fs, folder, Skipped())
            collector.add_all([(file, tar) for file in files])
            shards = collector.catalog(sort=False)
            break
    if shards is None or shards.names is None:
        return listed
    places: dict[str, list[int]] = {}
    for place, name in enumerate(shards.names):
        places.setdefault(name, []).append(place)

    def place_of(name: str, shard_id: object) -> int | None:
        held = places.get(name) or places.get(_NEMO_REPEAT.sub("", name), [])
        if len(held) > 1:
            numbers = (_SHARD_NUMBER.findall(shards.files[place]) for place in held)
            held = [place for place, number in zip(held, numbers) if number == [str(shard_id)]]
            if len(held) != 1:
                raise ValueError(f"names {name}, which is in several tars, and its shard_id tells none apart")
        return held[0] if held else None

    found = list(map(place_of, listed.files, listed.labels[NEMO_COLUMN].tolist()))
    if None in found:
        raise ValueError(
            f"names {listed.files[found.index(None)]}, which is in none of the tars in {shards.root}, "
            "or in one that is damaged"
        )
    return dataclasses.replace(shards.take(np.array(found)), keys=listed.keys, labels=listed.labels)
