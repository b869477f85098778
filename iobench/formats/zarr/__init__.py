"""zarr v2 and v3, in a folder or a zip file."""

import os
import zipfile
from collections.abc import Collection

from iobench.formats.base import Container, Format, Library, StoredArray
from iobench.formats.zarr.stores import METADATA_FILES, ZarrStore, open_with_library


class ZarrFormat(Format):
    name = "zarr"
    suffixes = (".zarr", ".zarr.zip", ".zip")
    holds_many = True

    def claims(self, path: str) -> bool:
        if path.lower().endswith(".zarr.zip"):
            return True
        if not zipfile.is_zipfile(path):
            return False
        with zipfile.ZipFile(path) as archive:
            return any(os.path.basename(name) in METADATA_FILES for name in archive.namelist())

    def claims_folder(self, names: Collection[str]) -> bool:
        return any(name in names for name in METADATA_FILES)

    def open(self, path: str) -> StoredArray | Container:
        store = ZarrStore(path)
        return store.open("") if store.is_array("") else store

    def libraries(self) -> tuple[Library, ...]:
        return (Library("zarr", open_with_library, keep_open=True),)
