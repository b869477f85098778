"""HDF5, which is also what netCDF-4 and MATLAB 7.3 files are."""

import functools
from typing import Any

from iobench.formats.base import Container, Format, Library
from iobench.formats.hdf5.files import Hdf5File, open_with_h5py

_SHARED_SUFFIXES = (".hdf", ".mat", ".nc")


class Hdf5Format(Format):
    name = "hdf5"
    suffixes = (".h5", ".hdf5", ".he5", ".nc4", *_SHARED_SUFFIXES)
    magic = (b"\x89HDF",)
    holds_many = True

    def claims(self, path: str) -> bool:
        import h5py

        return not path.lower().endswith(_SHARED_SUFFIXES) or bool(h5py.is_hdf5(path))

    def open(self, path: str) -> Container:
        return Hdf5File(path)

    def libraries(self) -> tuple[Library, ...]:
        kept_file = functools.lru_cache(maxsize=64)(open_with_h5py)

        def open_dataset(path: str, name: str) -> Any:
            return kept_file(path)[name]

        return (Library("h5py", open_dataset, keep_open=True),)
