"""What `torch.save` writes. torch says where each tensor lies, and nothing but weights is ever unpickled."""

import contextlib
import math
import pickle
import re
import sys
import zipfile
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from iobench.core.errors import Error, UnavailableError
from iobench.core.items import Array, Box, array_info
from iobench.formats.archives import SharedZipFile, data_offset, drain
from iobench.formats.base import (
    Container,
    Format,
    Library,
    Listing,
    StoredArray,
    StoredPath,
)
from iobench.formats.crcs import StoredMembers
from iobench.formats.indexed import IndexedFile
from iobench.formats.tensors.nesting import leaves, plain
from iobench.formats.tensors.placed import (
    AS_BFLOAT16,
    BFLOAT16,
    WIDENED,
    Sample,
    add_labels,
    place_of,
    tensor_at,
)
from iobench.storage.base import Blob, as_file
from iobench.storage.parts import OneFile, Part

# Before it, a crafted file could run code in spite of weights_only: CVE-2025-32434, CVE-2026-24747.
_SAFE_FROM = (2, 10)
_WHOLE = "whole"
_STORAGE = re.compile(r"/data/[^/]+$")


def _load(file: Any, location: str) -> Any:
    import torch

    if tuple(map(int, torch.__version__.split(".")[:2])) < _SAFE_FROM:
        raise UnavailableError(
            f"torch {torch.__version__} cannot load .pt files safely, even with weights_only; "
            "upgrade to torch 2.10, or save the tensors as safetensors"
        )
    try:
        return torch.load(file, location, weights_only=True)
    except pickle.UnpicklingError:  # torch's own message advises to turn the check off
        raise ValueError("is corrupt, or holds objects besides tensors, which are never unpickled") from None


def as_numpy(tensor: Any) -> Array:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return np.asarray((tensor.float() if str(tensor.dtype).endswith(BFLOAT16) else tensor).numpy())


def _load_one(file: Any, name: str) -> Any:
    return next(value for key, value in leaves(_load(file, "cpu")) if key == name)


class _LoadedWhole(StoredArray):
    """A tensor with gaps, or in a file of the old or of a repacked layout."""

    seekable = False

    def __init__(self, blob: Blob, name: str) -> None:
        self._blob, self._name = blob, name
        values = as_numpy(tensor := _load_one(as_file(blob), name))
        self.info = array_info(values.shape, values.dtype)
        if BFLOAT16 in str(tensor.dtype):
            self.encoding, self.other_metadata = AS_BFLOAT16, WIDENED

    def read(self, box: Box, out: Array) -> None:
        self._blob.check()
        out[...] = as_numpy(_load_one(as_file(self._blob), self._name))[box]


def _record_of(tensor: Any, records: Mapping[int, zipfile.ZipInfo]) -> int | None:
    """torch works a storage's offset out from its own way of writing, so the zip has to bear it out."""
    storage = tensor.untyped_storage()
    offset = getattr(storage, "_checkpoint_offset", -1)
    return offset if offset in records and records[offset].file_size == storage.nbytes() else None


def _obstacle(tensor: Any) -> str:
    import torch

    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is a sparse or nested tensor; save it dense"
    return "" if dtype == BFLOAT16 or dtype in np.sctypeDict else f"has the dtype {dtype}, which numpy lacks"


def _place(tensor: Any, records: Mapping[int, zipfile.ZipInfo]) -> str:
    """Return where the storage lies in the file, and the tensor in that."""
    storage, shape, order = tensor.untyped_storage(), list(tensor.shape), list(range(tensor.ndim))
    if not tensor.is_contiguous():
        order.sort(key=lambda axis: -tensor.stride(axis))
    first, size = (count * tensor.element_size() for count in (tensor.storage_offset(), math.prod(shape)))
    is_plain = tensor.permute(order).is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    if not is_plain or first + size > storage.nbytes():
        return _WHOLE
    offset, dtype = storage._checkpoint_offset, str(tensor.dtype).removeprefix("torch.")
    place = place_of(first, dtype, shape, () if order == sorted(order) else order)
    return f"{offset} {storage.nbytes()} {records[offset].CRC} {place}"


def _test_records(blob: Blob, *, with_storages: bool) -> list[zipfile.ZipInfo]:
    """torch writes checksums, unless told not to, and never tests them. Return the zip's entries."""
    if blob.head(2) != b"PK":
        return []
    with SharedZipFile(blob) as archive:
        for entry in archive.infolist():
            if entry.CRC and (with_storages or not _STORAGE.search(entry.filename)):
                with archive.open(entry) as stream:
                    drain(stream)
        return archive.infolist()


def _are_samples(value: Any) -> bool:
    """Whether it is a list of samples, such as `[{"x": x, "y": y}, ...]` or `[(x, y), ...]`."""
    return isinstance(value, list) and bool(value) and all(isinstance(v, Mapping | tuple) for v in value)


class _TorchFile(IndexedFile):
    def __init__(self, blob: Blob, *, is_member: bool) -> None:
        super().__init__(blob)
        self._is_member, self._stored, self._is_tested = is_member, StoredMembers(), False

    def _records(self) -> dict[int, zipfile.ZipInfo]:
        """Return the storage at each offset, if they all lie there as they do in memory."""
        entries = _test_records(self.blob, with_storages=False)
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            return {}
        for entry in (entry for entry in entries if entry.filename.endswith("/byteorder")):
            if (
                self.blob.read(data_offset(self.blob, entry.header_offset), entry.file_size)
                != sys.byteorder.encode()
            ):
                return {}
        return {data_offset(self.blob, e.header_offset): e for e in entries if _STORAGE.search(e.filename)}

    def _contents(self, records: Mapping[int, zipfile.ZipInfo]) -> Any:
        if records:
            with contextlib.suppress(NotImplementedError):  # quantised and nested tensors need their values
                return _load(as_file(self.blob), "meta")
        return _load(as_file(self.blob), "cpu")

    def scan(self) -> Listing:
        import torch

        listing, tensors, records = Listing(), {}, self._records()
        contents = self._contents(records)
        is_list = _are_samples(contents) and not self._is_member  # a member belongs to one sample
        samples: dict[str, Sample] = {}
        for name, value in leaves(contents):
            key, _, field = name.partition("/") if is_list else ("", "", name)
            sample = samples.setdefault(key, Sample(key, [], {}))
            if name in tensors or field in sample.labels:
                raise Error(f"{self.blob.path}: holds two values that would both be called {name!r}")
            if not isinstance(value, torch.Tensor):
                try:
                    sample.labels[field] = plain(value)
                except TypeError:
                    listing.skipped[name] = "is neither a tensor nor a plain value"
            elif obstacle := _obstacle(value):
                listing.unserved[name] = obstacle
            else:
                tensors[name] = value
                sample.fields.append(field)
        for key, fields, labels in () if listing.unserved else samples.values():
            if not fields:  # a file of settings, unless it stands where a sample or a label would
                is_data = tensors or self._is_member or any(isinstance(v, list) for v in labels.values())
                (listing.unserved if is_data else listing.skipped)[key or "values"] = "are no tensors"
        is_placed = all(_record_of(tensor, records) is not None for tensor in tensors.values())
        listing.names = list(tensors)
        listing.hints = {name: _place(t, records) if is_placed else _WHOLE for name, t in tensors.items()}
        add_labels(listing, list(samples.values()))
        return listing

    def _test_all(self) -> None:
        if not self._is_tested:
            _test_records(self.blob, with_storages=True)
            self._is_tested = True

    def file_at(self, name: str, place: str) -> tuple[Blob, str]:
        self._test_all()
        return self.blob, name

    def open_at(self, name: str, place: str) -> StoredArray:
        if place == _WHOLE:
            self._test_all()
            return _LoadedWhole(self.blob, name)
        *record, place = place.split()
        offset, size, crc = map(int, record)
        if not crc:
            return tensor_at(Part(self.blob, offset, size, self.blob.path), place)
        storage = self._stored.member(self.blob, offset, size, crc, self.blob.path)
        return self._stored.array_in(storage, partial(tensor_at, place=place))


class TorchFormat(Format):
    reads_urls = True
    name = "torch"
    suffixes = (".pt", ".pth")
    holds_many = is_auxiliary = True

    def open(self, path: StoredPath) -> Container:
        return _TorchFile(path.open(), is_member=isinstance(path.fs, OneFile))

    def libraries(self) -> tuple[Library, ...]:
        return (Library("torch.load", lambda path, name: as_numpy(_load_one(path, name))),)
