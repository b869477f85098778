"""zarr v2 and v3, in a folder or a zip file."""

from collections.abc import Collection

from iobench.errors import DamagedError, kind_of
from iobench.formats.base import Container, Format, Library, StoredArray
from iobench.formats.zarr.entries import METADATA_FILES, Entries
from iobench.formats.zarr.stores import ZarrStore, open_with_library


class ZarrFormat(Format):
    name = "zarr"
    suffixes = (".zarr", ".zarr.zip", ".zip")
    holds_many = True

    def claims(self, path: str) -> bool:
        if path.lower().endswith(".zarr.zip"):
            return True
        try:
            return bool(Entries(path).zipped_nodes())
        except Exception as error:
            return kind_of(error) is not DamagedError  # reading it then says what is wrong

    def claims_folder(self, names: Collection[str]) -> bool:
        return any(name in names for name in METADATA_FILES)

    def open(self, path: str) -> StoredArray | Container:
        store = ZarrStore(path)
        return store.root_array() or store

    def libraries(self) -> tuple[Library, ...]:
        return (Library("zarr", open_with_library, keep_open=True),)
