"""HDF5, which is also what netCDF-4 and MATLAB 7.3 files are."""

import functools
import os
from collections.abc import Collection
from typing import Any

from iobench.formats.base import Container, Format, Library
from iobench.formats.hdf5.files import Hdf5File, open_with_h5py
from iobench.formats.listings import despite_damage
from iobench.ranges.files import File

_SHARED_SUFFIXES = (".hdf", ".mat", ".nc")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Hdf5Format(Format):
    name = "hdf5"
    suffixes = (".h5", ".hdf5", ".he5", ".nc4", *_SHARED_SUFFIXES)
    magic = (b"\x89HDF",)
    holds_many = True

    def claims(self, path: str) -> bool:
        if not path.lower().endswith(_SHARED_SUFFIXES):
            return True
        try:
            file = File(path)
            starts = [
                0,
                *(2**power for power in range(9, file.size_bytes.bit_length())),
            ]  # after a user block
            return any(file.head(len(_SIGNATURE), start) == _SIGNATURE for start in starts)
        except OSError:
            return True  # reading it says what is wrong

    def open(self, path: str) -> Container:
        return Hdf5File(path)

    def linked_files(self, path: str) -> Collection[str]:
        found, waiting = {os.path.realpath(path): path}, [path]
        while waiting:
            with despite_damage():  # which includes a file that is missing, or holds raw values
                for file in Hdf5File(waiting.pop()).named_files():
                    if (real := os.path.realpath(file)) not in found:
                        found[real] = file
                        waiting.append(file)
        return sorted(list(found.values())[1:])

    def libraries(self) -> tuple[Library, ...]:
        kept_file = functools.lru_cache(maxsize=64)(open_with_h5py)

        def open_dataset(path: str, name: str) -> Any:
            return kept_file(path)[name]

        return (Library("h5py", open_dataset, keep_open=True),)
