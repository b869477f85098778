"""Blosc2 arrays and NIfTI images, read by their own libraries (the `medical` extra)."""

import os
from collections.abc import Collection
from typing import Any

import numpy as np

from iobench.formats.base import Format, Library, StoredArray, require
from iobench.formats.chunked import check_chunks
from iobench.formats.contiguous import ContiguousArray
from iobench.items import Array, Box, array_info
from iobench.ranges.files import File
from iobench.ranges.pools import LIBRARY_HANDLES, Held


def _open_blosc2(path: str, name: str = "") -> Any:
    blosc2 = require("blosc2", "medical")
    # One thread: Blosc2's pool does not survive a fork.
    array = blosc2.open(path, mode="r", mmap_mode="r", dparams={"nthreads": 1})
    if not isinstance(array, blosc2.NDArray):
        raise ValueError(f"holds a Blosc2 {type(array).__name__}, not an array")
    return array


class _Blosc2Array(StoredArray):
    def __init__(self, path: str) -> None:
        self._file = File(path)
        self._array = Held(LIBRARY_HANDLES, lambda: _open_blosc2(path))
        array = self._array.get()
        self.info = array_info(array.shape, array.dtype)
        self.codec = array.cparams.codec.name.lower()
        if array.schunk.typesize != array.dtype.itemsize:
            raise ValueError(f"says dtype {array.dtype}, but its elements have {array.schunk.typesize} bytes")
        if self.info.size_bytes:
            check_chunks(array.chunks, array.dtype)
            self.chunks = tuple(array.blocks)

    def read(self, box: Box, out: Array) -> None:
        self._file.check()  # a mapping of a truncated file would crash the process
        out[...] = self._array.get()[box]

    def attrs(self) -> dict[str, Any]:
        return dict(self._array.get().schunk.vlmeta.items())


class Blosc2Format(Format):
    name = "blosc2"
    suffixes = (".b2nd",)

    def open(self, path: str) -> StoredArray:
        return _Blosc2Array(path)

    def libraries(self) -> tuple[Library, ...]:
        return (Library("blosc2", _open_blosc2),)


def _load_nifti(path: str) -> Any:
    return require("nibabel", "medical").load(path, mmap=False)


def _nifti_attrs(image: Any) -> dict[str, Any]:
    return {"affine": image.affine.tolist()} if hasattr(image, "affine") else {}


class _DecodedNifti(StoredArray):
    """Compressed or scaled voxels."""

    fortran_order = True

    def __init__(self, image: Any, file: File, compressed: bool) -> None:
        self._image, self._file = image, file
        self.seekable = not compressed
        self.codec = "gzip" if compressed else None
        array_info(image.shape, image.dataobj.dtype)
        corner = image.dataobj[(slice(0, 1),) * len(image.shape)]  # scaling decides the dtype
        self.info = array_info(image.shape, corner.dtype)

    def read(self, box: Box, out: Array) -> None:
        self._file.check()
        out[...] = self._image.dataobj[box]

    def attrs(self) -> dict[str, Any]:
        return _nifti_attrs(self._image)


class NiftiFormat(Format):
    name = "nifti"
    suffixes = (".nii", ".nii.gz", ".hdr")

    def claims(self, path: str) -> bool:
        stem, suffix = os.path.splitext(path)
        return suffix.lower() != ".hdr" or any(os.path.exists(stem + pair) for pair in (".img", ".IMG"))

    def linked_files(self, path: str) -> Collection[str]:
        stem, suffix = os.path.splitext(path)
        return [stem + (".IMG" if suffix == ".HDR" else ".img")] if suffix.lower() == ".hdr" else []

    def open(self, path: str) -> StoredArray:
        image = _load_nifti(path)
        voxels = image.dataobj
        file = File(voxels.file_like if isinstance(voxels.file_like, str) else path)
        compressed = file.path.lower().endswith(".gz")
        if compressed or (voxels.slope, voxels.inter) != (1, 0):
            array: StoredArray = _DecodedNifti(image, file, compressed)
        else:
            attrs, dtype = _nifti_attrs(image).copy, np.dtype(voxels.dtype)
            array = ContiguousArray(file, voxels.offset, voxels.shape, dtype, fortran_order=True, attrs=attrs)
        array.other_metadata = ("NIfTI headers but for their affine",)
        return array

    def libraries(self) -> tuple[Library, ...]:
        return (Library("nibabel", lambda path, name: _load_nifti(path).dataobj),)
