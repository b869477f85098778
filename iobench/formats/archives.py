"""Zip files that threads can share."""

import struct
import zipfile
from typing import IO, Any

from iobench.storage.base import Blob

_PIECE_BYTES = 2**20
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class SharedZipFile(zipfile.ZipFile):
    _lock: Any

    def __init__(self, blob: Blob) -> None:
        try:
            super().__init__(blob.local_path or blob.file())
        except zipfile.BadZipFile as error:
            if isinstance(error.__context__, OSError):  # zipfile calls a file that it cannot read "not a zip"
                raise error from error.__context__
            raise
        finally:
            blob.check()

    def open(self, *arguments: Any, **options: Any) -> IO[bytes]:
        # Some Pythons seek relatively here, from wherever another thread's read has left the file.
        with self._lock:
            return super().open(*arguments, **options)


def data_offset(blob: Blob, header_offset: int) -> int:
    magic, *lengths = _LOCAL_HEADER.unpack(blob.read(header_offset, _LOCAL_HEADER.size))
    if magic != b"PK\3\4":
        raise ValueError("is corrupt: it is not where the zip's directory says")
    return header_offset + _LOCAL_HEADER.size + int(sum(lengths))


def drain(stream: Any) -> int:
    """Read to the end, where a stream tests its checksum, and return the count of bytes."""
    return sum(map(len, iter(lambda: stream.read(_PIECE_BYTES), b"")))
