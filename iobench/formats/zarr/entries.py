"""The files of a zarr store by key, in a folder or in a zip file."""

import posixpath
from typing import IO

from iobench.formats.archives import SharedZipFile
from iobench.formats.zarr.completeness import refuse_broken_link
from iobench.storage.base import Blob, FileSystem, as_file
from iobench.storage.pools import LIBRARY_HANDLES, Held

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
MAX_DOCUMENT_BYTES = 2**30


class Entries:
    def __init__(self, fs: FileSystem, path: str) -> None:
        self.fs, self.path, self.root = fs, path, ""
        self.archive: Held[SharedZipFile] | None = None
        is_taken_for_folder = fs.is_remote and not path.lower().endswith(".zip")  # asking is two requests
        if not (is_taken_for_folder or fs.is_folder(path)):
            self._blob = blob = fs.open(path).release()
            self.archive = Held(LIBRARY_HANDLES, lambda: SharedZipFile(blob))
            # A store that was zipped from outside has its root one folder down.
            self.root = posixpath.commonpath(self._zipped_nodes() or [""])

    def _zipped_nodes(self) -> list[str]:
        members = map(posixpath.split, self.archive.get().namelist() if self.archive else ())
        return sorted({folder for folder, name in members if name in METADATA_FILES})

    def zipped_nodes(self) -> list[str]:
        return [node[len(self.root) :].lstrip("/") for node in self._zipped_nodes()]

    def inner_path(self, key: str) -> str:
        return posixpath.join(self.root, key).rstrip("/")

    def zipped_keys(self, name: str) -> list[str]:
        """Return the keys below a node, relative to it."""
        prefix = posixpath.join(self.inner_path(name), "")
        members = self.archive.get().namelist() if self.archive else ()
        return [key[len(prefix) :] for key in members if key.startswith(prefix)]

    def open(self, key: str) -> tuple[IO[bytes], int, Blob] | None:
        """Return an entry, its size and the file that it lies in, or `None` if there is no such entry."""
        try:
            if self.archive:
                member = self.archive.get().getinfo(self.inner_path(key))
                return self.archive.get().open(member), member.file_size, self._blob
            blob = self.fs.open(f"{self.path}/{key}")
        except (KeyError, FileNotFoundError):
            if not self.archive:
                refuse_broken_link(self.fs, self.path, key)
            return None
        return as_file(blob), blob.size_bytes, blob

    def read(self, key: str, most_bytes: int) -> tuple[bytes, Blob] | None:
        if (found := self.open(key)) is None:
            return None
        stream, size_bytes, blob = found
        with stream:
            if size_bytes > most_bytes:
                raise ValueError(f"has a corrupt {key}: it is larger than the limit of {most_bytes:,} bytes")
            return stream.read(size_bytes + 1), blob.release()  # a zip tests its checksum at the end
