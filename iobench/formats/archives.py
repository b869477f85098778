"""Zip files that threads can share."""

import zipfile
from typing import IO, Any


class SharedZipFile(zipfile.ZipFile):
    _lock: Any

    def open(self, *arguments: Any, **options: Any) -> IO[bytes]:
        # Some Pythons seek relatively here, from wherever another thread's read has left the file.
        with self._lock:
            return super().open(*arguments, **options)
