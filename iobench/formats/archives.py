"""Zip files that threads can share."""

import struct
import zipfile
import zlib
from typing import IO, Any

from iobench.storage.base import Blob, as_file

_PIECE_BYTES = 2**20
_UTF8_NAME = 0x800
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class SharedZipFile(zipfile.ZipFile):
    _lock: Any

    def __init__(self, blob: Blob) -> None:
        try:
            super().__init__(blob.local_path or as_file(blob))
        except zipfile.BadZipFile as error:
            if isinstance(error.__context__, OSError):  # zipfile calls a file that it cannot read "not a zip"
                raise error from error.__context__
            raise
        finally:
            blob.check()
        # A wrong length in the directory makes the entries after it pass for a comment or a name.
        if any(b"PK\1\2" in entry.comment or "PK\1\2" in entry.orig_filename for entry in self.filelist):
            self.close()
            raise zipfile.BadZipFile("is corrupt: an entry of its directory runs into the next")

    def open(self, *arguments: Any, **options: Any) -> IO[bytes]:
        # Some Pythons seek relatively here, from wherever another thread's read has left the file.
        with self._lock:
            return super().open(*arguments, **options)


def name_checksum(entry: zipfile.ZipInfo) -> int:
    return zlib.crc32(entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437"))


def data_offset(blob: Blob, header_offset: int, name_crc: int | None = None) -> int:
    """With `name_crc`, the member has to have the name that the directory gives it."""
    magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(blob.read(header_offset, _LOCAL_HEADER.size))
    name_offset = header_offset + _LOCAL_HEADER.size
    if magic != b"PK\3\4" or (
        name_crc is not None and zlib.crc32(blob.read(name_offset, name_bytes)) != name_crc
    ):
        raise ValueError("is corrupt: it is not where the zip's directory says")
    return int(name_offset + name_bytes + extra_bytes)


def drain(stream: Any) -> int:
    """Read to the end, where a stream tests its checksum, and return the count of bytes."""
    return sum(map(len, iter(lambda: stream.read(_PIECE_BYTES), b"")))
