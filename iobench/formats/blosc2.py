"""Blosc2 arrays, read and written by their own library (the `medical` extra)."""

import math
from typing import Any

from iobench.core.errors import require
from iobench.core.grid import grid_shape
from iobench.core.items import Array, Box, array_info
from iobench.formats.base import Format, Library, StoredArray, StoredPath
from iobench.formats.chunked import check_chunks
from iobench.formats.codecs import BLOSC_LEVELS
from iobench.formats.staging_folder import StagingFolder
from iobench.formats.writing import ArrayPlan, Slabs, Target
from iobench.storage.base import Blob
from iobench.storage.pools import LIBRARY_HANDLES, Held


def _open_path(path: str, name: str = "") -> Any:
    # One thread: Blosc2's pool does not survive a fork.
    return require("blosc2", "medical").open(path, mode="r", mmap_mode="r", dparams={"nthreads": 1})


def _open_array(blob: Blob) -> Any:
    blosc2, path = require("blosc2", "medical"), blob.local_path
    array = _open_path(path) if path else blosc2.ndarray_from_cframe(blob.read(0, blob.size_bytes), copy=True)
    if not isinstance(array, blosc2.NDArray):
        raise ValueError(f"holds a Blosc2 {type(array).__name__}, not an array")
    return array


class _Blosc2Array(StoredArray):
    def __init__(self, blob: Blob) -> None:
        self._blob, self._array = blob, Held(LIBRARY_HANDLES, lambda: _open_array(blob))
        array = self._array.get()
        self.info = array_info(array.shape, array.dtype)
        self.codec = array.cparams.codec.name.lower()
        if array.schunk.typesize != array.dtype.itemsize:
            raise ValueError(f"says dtype {array.dtype}, but its elements have {array.schunk.typesize} bytes")
        if self.info.size_bytes:
            check_chunks(array.chunks, array.dtype)
            if math.prod(grid_shape(array.shape, array.chunks)) > array.schunk.nchunks:
                raise EOFError(f"is corrupt: it has too few chunks for its shape {array.shape}")
            self.chunks = tuple(array.blocks)

    def read(self, box: Box, out: Array) -> None:
        self._blob.check()  # a mapping of a truncated file would crash the process
        out[...] = self._array.get()[box]

    def attrs(self) -> dict[str, Any]:
        return dict(self._array.get().schunk.vlmeta.items())


class Blosc2Format(Format):
    reads_urls = True
    name = "blosc2"
    suffixes = (".b2nd",)

    def open(self, path: StoredPath) -> StoredArray:
        return _Blosc2Array(path.open())

    def libraries(self) -> tuple[Library, ...]:
        return (Library("blosc2", _open_path),)


class Blosc2Target(Target):
    """In the shape that nnU-Net uses: chunks of a few MiB, made of small blocks."""

    name = format_name = "blosc2"
    suffix = ".b2nd"
    is_chunked = True
    packs_from = 10_000
    slab_bytes = 4 * 2**20
    libraries = ("numcodecs",)

    def check_installed(self) -> None:
        require("blosc2", "medical")

    def write(self, folder: StagingFolder, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        blosc2 = require("blosc2", "medical")
        compression = {
            "codec": blosc2.Codec.ZSTD if array.codec == "zstd" else blosc2.Codec.LZ4,
            "clevel": BLOSC_LEVELS.get(array.codec, 0),
            "nthreads": 1,
        }
        grid = {"chunks": array.slab, "blocks": array.chunks} if array.shape and all(array.shape) else {}
        path = folder.path(array.name)
        with folder.creating_by_library(path) as temporary:
            stored = blosc2.empty(
                array.shape, array.dtype, urlpath=temporary, mode="w", cparams=compression, **grid
            )
            for slab, values in slabs:
                stored[slab] = values
            for name, value in array.attrs.items():
                if len(name.encode()) < 32:  # Blosc2's limit; the manifest holds every attribute
                    stored.schunk.vlmeta[name] = value
            del stored
        return {path: True}
