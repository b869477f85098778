"""HDF5, which is also what netCDF-4 and MATLAB 7.3 files are."""

import functools
from collections.abc import Collection
from typing import Any

from iobench.formats.base import Container, Format, Library, StoredPath
from iobench.formats.hdf5.container import Hdf5File, open_with_h5py
from iobench.formats.hdf5.filters import require_filters
from iobench.formats.listings import despite_damage
from iobench.storage.base import FileSystem

_SHARED_SUFFIXES = (".hdf", ".mat", ".nc")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Hdf5Format(Format):
    reads_urls = True
    name = "hdf5"
    suffixes = (".h5", ".hdf5", ".he5", ".nc4", *_SHARED_SUFFIXES)
    magic = (b"\x89HDF",)
    holds_many = True

    def claims(self, path: StoredPath) -> bool:
        if not path.lower().endswith(_SHARED_SUFFIXES):
            return True
        try:
            blob = path.open()
            after_user_blocks = (2**power for power in range(9, blob.size_bytes.bit_length()))
            return any(blob.head(len(_SIGNATURE), start) == _SIGNATURE for start in (0, *after_user_blocks))
        except OSError:
            return True  # reading it says what is wrong

    def open(self, path: StoredPath) -> Container:
        return Hdf5File(path.open())

    def linked_files(self, fs: FileSystem, path: str) -> Collection[str]:
        found, waiting = {fs.real_path(path): path}, [path]
        while waiting:
            with despite_damage():  # which includes a file that is missing, or holds raw values
                for file in Hdf5File(fs.open(waiting.pop())).named_files():
                    if (real := fs.real_path(file)) not in found:
                        found[real] = file
                        waiting.append(file)
        return sorted(list(found.values())[1:])

    def libraries(self) -> tuple[Library, ...]:
        kept_file = functools.lru_cache(maxsize=64)(open_with_h5py)
        checked: set[str] = set()

        def dataset_in(file: Any, path: str, name: str) -> Any:
            dataset = file[name]
            if path not in checked:  # once, as h5py is being timed
                require_filters(dataset)
                checked.add(path)
            return dataset

        def open_dataset(path: str, name: str) -> Any:
            return dataset_in(kept_file(path), path, name)

        @functools.lru_cache(maxsize=64)
        def kept_remote_file(file_system: Any, url: str) -> Any:
            return open_with_h5py(file_system.open(url, cache_type="blockcache", block_size=2**20))

        def open_remote(file_system: Any, url: str, name: str) -> Any:
            return dataset_in(kept_remote_file(file_system, url), url, name)

        return (Library("h5py", open_dataset, keep_open=True, open_remote=open_remote),)
