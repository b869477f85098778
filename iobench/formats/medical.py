"""Blosc2 arrays and NIfTI images, read by their own libraries (the `medical` extra)."""

import gzip
import math
import os
from collections.abc import Collection
from typing import Any

import numpy as np

from iobench.errors import require, warn
from iobench.formats.archives import drain
from iobench.formats.base import Format, Library, StoredArray
from iobench.formats.chunked import check_chunks
from iobench.formats.codecs import DEFLATE_RATIO
from iobench.formats.contiguous import SURPLUS, ContiguousArray
from iobench.formats.guarded import Guarded
from iobench.items import Array, Box, array_info
from iobench.ranges.files import File
from iobench.ranges.pools import LIBRARY_HANDLES, Held

_NIFTI_HEADER_BYTES = (348, 540)
_TRUNCATED = "is truncated: it is too short for its shape {}"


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
        self._voxels, self._pid = image.dataobj, os.getpid()
        self._attrs, self._file = _nifti_attrs(image), file
        self.seekable = not compressed
        self.codec = "gzip" if compressed else None
        corner = self._voxels[(slice(0, 1),) * len(image.shape)]  # scaling decides the dtype
        self.info = array_info(image.shape, corner.dtype)

    def read(self, box: Box, out: Array) -> None:
        self._file.check()
        if self._pid != os.getpid():  # a copy shares neither its lock nor its file with the parent
            self._voxels, self._pid = self._voxels.copy(), os.getpid()
        voxels = self._voxels
        if self.seekable or out.size < math.prod(voxels.shape):
            out[...] = voxels[box]
            return
        with gzip.open(self._file.path) as stream:  # nibabel stops short of the checksum
            layout = voxels.shape, voxels.dtype, voxels.offset, voxels.slope, voxels.inter
            out[...] = type(voxels)(stream, layout, mmap=False)[box]
            self._test_rest(stream)

    def check(self) -> None:
        if not self.seekable:
            self._file.check()
            with gzip.open(self._file.path) as stream:
                self._test_rest(stream)

    def _test_rest(self, stream: Any) -> None:
        size_bytes, end = stream.tell() + drain(stream), _end_of(self._voxels)
        if size_bytes < end:
            raise EOFError(_TRUNCATED.format(self._voxels.shape))
        if size_bytes > end:
            warn(f"{self._file.path}: {SURPLUS}")

    def attrs(self) -> dict[str, Any]:
        return dict(self._attrs)


def _end_of(voxels: Any) -> int:
    return int(voxels.offset + array_info(voxels.shape, voxels.dtype).size_bytes)


class NiftiFormat(Format):
    name = "nifti"
    suffixes = (".nii", ".nii.gz", ".hdr")

    def claims(self, path: str) -> bool:
        """Other formats have a .hdr too. An Analyze header starts with its own size."""
        if not path.lower().endswith(".hdr"):
            return True
        try:
            start = File(path).head(4)
        except OSError:
            return True  # reading it says what is wrong
        is_header = any(int.from_bytes(start, order) in _NIFTI_HEADER_BYTES for order in ("little", "big"))
        return is_header or any(map(os.path.exists, self.linked_files(path)))

    def linked_files(self, path: str) -> Collection[str]:
        stem, suffix = os.path.splitext(path)
        return [stem + (".IMG" if suffix == ".HDR" else ".img")] if suffix.lower() == ".hdr" else []

    def open(self, path: str) -> StoredArray:
        file = header = File(path)
        header.head(1)  # nibabel calls a file that it cannot read one of an unknown type
        image = _load_nifti(path)
        voxels = image.dataobj
        if isinstance(voxels.file_like, str) and voxels.file_like != path:
            try:
                file = File(voxels.file_like)
            except FileNotFoundError as error:
                raise ValueError(f"keeps its voxels in {voxels.file_like}, which is missing") from error
        compressed, end = file.path.lower().endswith(".gz"), _end_of(voxels)
        if end > file.size_bytes * (DEFLATE_RATIO if compressed else 1):
            raise EOFError(_TRUNCATED.format(voxels.shape))
        if compressed or (voxels.slope, voxels.inter) != (1, 0):
            array: StoredArray = _DecodedNifti(image, file, compressed)
        else:
            attrs, dtype = _nifti_attrs(image).copy, np.dtype(voxels.dtype)
            array = ContiguousArray(file, voxels.offset, voxels.shape, dtype, fortran_order=True, attrs=attrs)
        if end < file.size_bytes and not compressed:
            array.caveats = (SURPLUS,)
        if file is not header:
            array = Guarded(array, header)
        array.other_metadata = ("NIfTI headers but for their affine",)
        return array

    def libraries(self) -> tuple[Library, ...]:
        return (Library("nibabel", lambda path, name: _load_nifti(path).dataobj),)
