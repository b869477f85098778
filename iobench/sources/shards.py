"""Items that something else finds in shards: our index, NeMo's manifest, or a list of the shards."""

import dataclasses
import functools
import os
import re

import numpy as np

from iobench.core.errors import warn
from iobench.formats import registry
from iobench.formats.bundles.tar import TarFormat
from iobench.sources.catalog import Skipped
from iobench.sources.converted import sidecar_column
from iobench.sources.file_catalog import FileCatalog, FileCollector
from iobench.sources.manifest import SHARD_INDEX, Manifest
from iobench.storage.base import Store

NEMO_MANIFEST, NEMO_COLUMN = "tarred_audio_manifest.json", "shard_id"
_NEMO_REPEAT = re.compile(r"-sub\d+(?=\.\w+$|$)")
_SHARD_NUMBER = re.compile(r"(?<!\d)0*(\d+)\.tar$", re.IGNORECASE)


def shard_index(store: Store, folder: str) -> Manifest | None:
    path = f"{folder}/{SHARD_INDEX}"
    return Manifest(functools.partial(sidecar_column, store, path)) if store.is_optional_file(path) else None


def indexed(store: Store, folder: str, index: Manifest) -> FileCatalog:
    keys, shards = index.strings("keys"), index.strings("file_names")
    if added := sorted({name for name, _ in store.entries(folder) if name.endswith(".tar")} - set(shards)):
        warn(f"{folder}: {added[0]} was added after the conversion; to read it, delete {SHARD_INDEX}")
    listing, segments = index.listing()
    return FileCatalog(
        store,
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
    )


def expanded(listed: FileCatalog, skipped: Skipped) -> FileCatalog:
    """A list of shards stands for all of their items, each with the labels of its shard's row."""
    collector = FileCollector(listed.store, listed.root, skipped)
    collector.add_all([(file, listed.formats[n]) for file, n in zip(listed.files, listed.format_numbers)])
    catalog, rows = collector.catalog(sort=False), {file: row for row, file in enumerate(listed.files)}
    for name, column in listed.labels.take(np.array([rows[file] for file in catalog.files], int)).items():
        catalog.labels.setdefault(name, column)
    return catalog


def in_tars(listed: FileCatalog, shards: FileCatalog | None) -> FileCatalog:
    """Find the files that NeMo's manifest names in the tars beside it, or one folder up."""
    store, tar = listed.store, registry.by_name(TarFormat.name)
    for folder in () if shards else (listed.root, os.path.dirname(listed.root)):
        if files := sorted(name for name, _ in store.entries(folder) if name.endswith(tar.suffixes)):
            collector = FileCollector(store, folder, Skipped())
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
