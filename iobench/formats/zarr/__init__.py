"""zarr v2 and v3, in a folder or a zip file."""

from collections.abc import Collection

from iobench.core.errors import DamagedError, kind_of
from iobench.formats.base import Container, Format, Library, StoredArray, StoredPath
from iobench.formats.zarr.container import ZarrContainer, open_remote_with_library, open_with_library
from iobench.formats.zarr.entries import METADATA_FILES, Entries


class ZarrFormat(Format):
    reads_urls = True
    name = "zarr"
    suffixes = (".zarr", ".zarr.zip", ".zip")
    metadata_files = ("zarr.json", ".zarray")
    holds_many = True

    def claims(self, path: StoredPath) -> bool:
        if path.lower().endswith(".zarr.zip"):
            return True
        try:
            return bool(Entries(path.fs, str(path)).zipped_nodes())
        except Exception as error:
            return kind_of(error) is not DamagedError  # reading it then says what is wrong

    def claims_folder(self, names: Collection[str]) -> bool:
        return any(name in names for name in METADATA_FILES)

    def open(self, path: StoredPath) -> StoredArray | Container:
        container = ZarrContainer(Entries(path.fs, str(path)))
        return container.root_array() or container

    def libraries(self) -> tuple[Library, ...]:
        return (Library("zarr", open_with_library, keep_open=True, open_remote=open_remote_with_library),)
