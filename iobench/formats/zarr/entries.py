"""The files of a zarr store by key, in a folder or in a zip file."""

import os
import posixpath

from iobench.formats.archives import SharedZipFile
from iobench.ranges.files import File
from iobench.ranges.pools import LIBRARY_HANDLES, Held

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")


class Entries:
    def __init__(self, path: str) -> None:
        self.path, self.root = path, ""
        self.archive: Held[SharedZipFile] | None = None
        if not os.path.isdir(path):
            self._file = file = File.closed(path)
            self.archive = Held(LIBRARY_HANDLES, lambda: SharedZipFile(file))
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

    def read(self, key: str, most_bytes: int) -> tuple[bytes, File] | None:
        """Return an entry and the file as it was when they were read, or `None` if there is no such entry."""
        try:
            if self.archive:
                file, member = self._file, self.archive.get().getinfo(self.inner_path(key))
                size_bytes = member.file_size
            else:
                file = File(f"{self.path}/{key}")
                size_bytes = file.size_bytes
        except (KeyError, FileNotFoundError):
            return None
        if size_bytes > most_bytes:
            raise ValueError(f"has a corrupt {key}: it is larger than the limit of {most_bytes:,} bytes")
        if self.archive:
            with self.archive.get().open(member) as stream:  # it tests the checksum
                return stream.read(size_bytes + 1), file
        data = (file.value or file.handle()).read(0, size_bytes)
        file.value = None
        return data, file
