"""A range of a file for a decoder in C, which would take a failed read for the end of the audio."""

import os

from iobench.storage.base import Blob


class Window:
    def __init__(self, blob: Blob, part: range) -> None:
        self._blob, self._part, self._position = blob, part, 0
        self._failure: BaseException | None = None

    def read(self, size: int) -> bytes:
        wanted = self._part[self._position : self._position + size]
        try:
            data = b"" if self._failure else self._blob.read(wanted.start, len(wanted))
        except BaseException as error:
            self._failure, data = error, b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._part))[whence])
        return self._position

    def tell(self) -> int:
        return self._position


def raise_failure(source: object) -> None:
    if isinstance(source, Window) and source._failure:
        raise source._failure
