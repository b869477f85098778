"""The folders that `datasets` writes with `save_to_disk`. Their JSON files say which shards count."""

import json
import posixpath
from collections.abc import Iterable
from typing import Any

import numpy as np

from iobench.core.errors import Error
from iobench.core.texts import TEXT
from iobench.core.urls import join
from iobench.formats.base import Format
from iobench.formats.tables.arrow import ArrowFormat
from iobench.sources.catalog import Skipped
from iobench.sources.file_catalog import FileCatalog
from iobench.storage.base import FileSystem, as_file

_STATE, _SPLITS = "state.json", "dataset_dict.json"


class SavedDatasets:
    """All of them in a source. Saving again leaves the shards of the time before, which are not read."""

    def __init__(self, fs: FileSystem, root: str, files: Iterable[tuple[str, Format]]) -> None:
        self._fs, self._root = fs, root
        self._shards: dict[str, list[str]] = {}
        self._splits: dict[str, list[str]] = {}
        folders = {posixpath.dirname(file) for file, format in files if isinstance(format, ArrowFormat)}
        for folder in sorted(folders):
            if "_data_files" not in (state := self._json(folder, _STATE)):
                continue
            if state.get("_indices_data_files"):
                raise Error(
                    f"{join(root, folder)}: has its rows chosen by a file of indices; "
                    "save it again after flatten_indices()"
                )
            self._shards[folder] = [
                posixpath.join(folder, shard["filename"]) for shard in state["_data_files"]
            ]
        for folder in {posixpath.dirname(folder) for folder in self._shards if folder}:
            if splits := self._json(folder, _SPLITS).get("splits"):
                self._splits[folder] = splits

    def _json(self, folder: str, name: str) -> dict[str, Any]:
        if not self._fs.is_optional_file(path := join(self._root, posixpath.join(folder, name))):
            return {}
        try:
            value = json.load(as_file(self._fs.open(path)))
        except ValueError as error:
            raise ValueError(f"{posixpath.join(folder, name)} is corrupt: {error}") from None
        return value if isinstance(value, dict) else {}

    def _split_of(self, file: str) -> str | None:
        """Return nothing for a file in no `DatasetDict`, and `None` where that lacks its split."""
        above, name = posixpath.split(posixpath.dirname(file))
        if above not in self._splits or posixpath.dirname(file) not in self._shards:
            return ""
        return name if name in self._splits[above] else None

    def current(self, files: list[tuple[str, Format]], skipped: Skipped) -> list[tuple[str, Format]]:
        named = {
            shard for shards in self._shards.values() for shard in shards if self._split_of(shard) is not None
        }
        lost = sorted(named.difference(file for file, _ in files))
        lost += [posixpath.join(above, split) for above, splits in self._splits.items() for split in splits]
        for file in lost:
            if self._fs.find(join(self._root, file)) is None:
                skipped.add_unserved(file, "is missing, though `datasets` saved it")
        kept = []
        for file, format in files:
            if (
                isinstance(format, ArrowFormat)
                and posixpath.dirname(file) in self._shards
                and file not in named
            ):
                skipped.add(file, f"not named by {_STATE} or {_SPLITS}")
            else:
                kept.append((file, format))
        return kept

    def arranged(self, catalog: FileCatalog) -> FileCatalog:
        """Put each folder's shards in their saved order, and name the splits."""
        if any(shards != sorted(set(shards)) for shards in self._shards.values()):
            rows: dict[str, list[int]] = {}
            for position, file in enumerate(catalog.files):
                rows.setdefault(file, []).append(position)
            order, waiting = [], dict(self._shards)
            for file in rows:
                folder = posixpath.dirname(file)
                is_saved = file in self._shards.get(folder, ())
                for shard in waiting.pop(folder, ()) if is_saved else [file]:
                    order += rows.get(shard, [])
            catalog = catalog.take(np.array(order, int))
        if self._splits and "split" not in catalog.labels:
            splits = {file: self._split_of(file) for file in set(catalog.files)}
            if all(splits.values()) and len(set(splits.values())) > 1:
                catalog.labels["split"] = np.array([splits[f] for f in catalog.files], TEXT)
        return catalog
