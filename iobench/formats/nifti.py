"""NIfTI and Analyze images, described by nibabel (the `medical` extra)."""

import gzip
import io
import math
import os
from collections.abc import Collection
from typing import Any

import numpy as np

from iobench.core.errors import require
from iobench.core.items import Array, Box, array_info
from iobench.formats.base import Format, Library, StoredArray, StoredPath
from iobench.formats.codecs import DEFLATE_RATIO
from iobench.formats.contiguous import MOST_PADDING_BYTES, ContiguousArray, check_ends_at, refuse_surplus
from iobench.formats.guarded import Guarded
from iobench.storage.base import Blob, FileSystem, as_file

_NIFTI_HEADER_BYTES = (348, 540)
_TRUNCATED = "is truncated: it is too short for its shape {}"


def _load_nifti(path: str) -> Any:
    return require("nibabel", "medical").load(path, mmap=False)


def _is_gzipped(blob: Blob) -> bool:
    return blob.path.lower().endswith(".gz")


def _stream(blob: Blob) -> Any:
    return gzip.GzipFile(fileobj=as_file(blob)) if _is_gzipped(blob) else as_file(blob)


def _image(header: Blob, voxels: Blob) -> Any:
    if header.local_path:
        header.head(1)  # nibabel calls a file that it cannot read one of an unknown type
        return _load_nifti(header.local_path)
    nibabel, start = require("nibabel", "medical"), _stream(header).read(1024)
    streams = {"header": _stream(header), "image": _stream(voxels), "mat": io.BytesIO()}
    if voxels is not header and header.fs.is_file(matrix := f"{header.path[:-4]}.mat"):  # SPM's affine
        streams["mat"] = as_file(header.fs.open(matrix))
    name = os.path.basename(header.path)
    for kind in nibabel.all_image_classes:
        if kind.path_maybe_image(name, (start, name))[0]:
            return kind.from_file_map(kind.make_file_map(streams), mmap=False)
    raise ValueError("has no NIfTI header")


def _nifti_attrs(image: Any) -> dict[str, Any]:
    return {"affine": image.affine.tolist()} if hasattr(image, "affine") else {}


class _DecodedNifti(StoredArray):
    """Compressed or scaled voxels."""

    fortran_order = True

    def __init__(self, image: Any, blob: Blob) -> None:
        self._voxels, self._pid = image.dataobj, os.getpid()
        self._attrs, self._blob = _nifti_attrs(image), blob
        self.seekable = not _is_gzipped(blob)
        self.codec = None if self.seekable else "gzip"
        corner = self._voxels[(slice(0, 1),) * len(image.shape)]  # scaling decides the dtype
        self.info = array_info(image.shape, corner.dtype)

    def read(self, box: Box, out: Array) -> None:
        self._blob.check()
        if self._pid != os.getpid():  # a copy shares neither its lock nor its file with the parent
            self._voxels, self._pid = self._voxels.copy(), os.getpid()
        voxels = self._voxels
        if self.seekable or out.size < math.prod(voxels.shape):
            out[...] = voxels[box]
            return
        with _stream(self._blob) as stream:  # nibabel stops short of the checksum
            layout = voxels.shape, voxels.dtype, voxels.offset, voxels.slope, voxels.inter
            out[...] = type(voxels)(stream, layout, mmap=False)[box]
            self._test_rest(stream)

    def check(self) -> None:
        if not self.seekable:
            self._blob.check()
            with _stream(self._blob) as stream:
                self._test_rest(stream)

    def _test_rest(self, stream: Any) -> None:
        end = _end_of(self._voxels)
        if stream.seek(end) < end:
            raise EOFError(_TRUNCATED.format(self._voxels.shape))
        refuse_surplus(stream.read(MOST_PADDING_BYTES + 1))  # which reaches the checksum

    def attrs(self) -> dict[str, Any]:
        return dict(self._attrs)


def _end_of(voxels: Any) -> int:
    return int(voxels.offset + array_info(voxels.shape, voxels.dtype).size_bytes)


class NiftiFormat(Format):
    reads_urls = True
    name = "nifti"
    suffixes = (".nii", ".nii.gz", ".hdr")

    def claims(self, path: StoredPath) -> bool:
        """Other formats have a .hdr too. An Analyze header starts with its own size."""
        if not path.lower().endswith(".hdr"):
            return True
        try:
            start = path.open().head(4)
        except OSError:
            return True  # reading it says what is wrong
        is_header = any(int.from_bytes(start, order) in _NIFTI_HEADER_BYTES for order in ("little", "big"))
        return is_header or any(map(path.fs.find, self.linked_files(path.fs, str(path))))

    def linked_files(self, fs: FileSystem, path: str) -> Collection[str]:
        stem, suffix = os.path.splitext(path)
        if suffix.lower() != ".hdr":
            return []
        return [stem + (".IMG" if suffix == ".HDR" else ".img")]

    def open(self, path: StoredPath) -> StoredArray:
        blob = header = path.open()
        for linked in self.linked_files(path.fs, str(path)):
            try:
                blob = path.fs.open(linked)
            except FileNotFoundError as error:
                raise ValueError(f"keeps its voxels in {linked}, which is missing") from error
        image = _image(header, blob)
        voxels = image.dataobj
        compressed, end = _is_gzipped(blob), _end_of(voxels)
        if end > blob.size_bytes * (DEFLATE_RATIO if compressed else 1):
            raise EOFError(_TRUNCATED.format(voxels.shape))
        if compressed or (voxels.slope, voxels.inter) != (1, 0):
            array: StoredArray = _DecodedNifti(image, blob)
        else:
            attrs, dtype = _nifti_attrs(image).copy, np.dtype(voxels.dtype)
            array = ContiguousArray(blob, voxels.offset, voxels.shape, dtype, fortran_order=True, attrs=attrs)
        if not compressed:
            check_ends_at(blob, end)
        if blob is not header:
            array = Guarded(array, header)
        array.other_metadata = ("NIfTI headers but for their affine",)
        return array

    def libraries(self) -> tuple[Library, ...]:
        return (Library("nibabel", lambda path, name: _load_nifti(path).dataobj),)
