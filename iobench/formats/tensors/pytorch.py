"""What `torch.save` writes. torch says where each tensor lies, and nothing but weights is ever unpickled."""

import math
import pickle
import sys
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from iobench.core.errors import UnavailableError
from iobench.core.items import Array, Box, array_info
from iobench.formats.archives import SharedZipFile, data_offset
from iobench.formats.base import Container, Library, Listing, StoredArray, StoreFormat
from iobench.formats.tensors.placed import BFLOAT16, WIDENED, TensorFile, as_one_sample, place_of
from iobench.storage.base import Blob, Store

# Before it, a crafted file could run code in spite of weights_only: CVE-2025-32434, CVE-2026-24747.
_SAFE_FROM = (2, 10)
_WHOLE, _MOST_DEPTH, _MOST_VALUES = "whole", 8, 1_000_000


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


def _leaves(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield what lies in nested dicts and lists of tensors, with names such as `encoder/0`."""
    is_nested = isinstance(value, list | tuple) and not all(isinstance(v, str | int | float) for v in value)
    if depth < _MOST_DEPTH and (is_nested or isinstance(value, Mapping)):
        for key, inner in enumerate(value) if is_nested else value.items():
            yield from _leaves(inner, f"{name}/{key}" if name else str(key), depth + 1)
    else:
        yield name, value


def as_numpy(tensor: Any) -> Array:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return np.asarray((tensor.float() if str(tensor.dtype).endswith(BFLOAT16) else tensor).numpy())


def _load_one(file: Any, name: str) -> Any:
    return next(value for key, value in _leaves(_load(file, "cpu")) if key == name)


class _LoadedWhole(StoredArray):
    """A tensor with gaps, or in a file of the old or of a repacked layout."""

    seekable = False

    def __init__(self, blob: Blob, name: str) -> None:
        self._blob, self._name = blob, name
        values = as_numpy(tensor := _load_one(blob.file(), name))
        self.info, self.is_bfloat16 = array_info(values.shape, values.dtype), BFLOAT16 in str(tensor.dtype)
        self.other_metadata = WIDENED if self.is_bfloat16 else ()

    def read(self, box: Box, out: Array) -> None:
        self._blob.check()
        out[...] = as_numpy(_load_one(self._blob.file(), self._name))[box]


def _lies_in(tensor: Any, records: dict[int, int]) -> bool:
    """torch works a storage's offset out from its own way of writing, so the zip has to bear it out."""
    storage = tensor.untyped_storage()
    return bool(records.get(getattr(storage, "_checkpoint_offset", -1)) == storage.nbytes())


def _place(tensor: Any, dtype: str) -> str:
    storage, shape, order = tensor.untyped_storage(), list(tensor.shape), list(range(tensor.ndim))
    if not tensor.is_contiguous():
        order.sort(key=lambda axis: -tensor.stride(axis))
    first, size = (count * tensor.element_size() for count in (tensor.storage_offset(), math.prod(shape)))
    is_plain = tensor.permute(order).is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    if not is_plain or first + size > storage.nbytes():
        return _WHOLE
    return place_of(storage._checkpoint_offset + first, dtype, shape, () if order == sorted(order) else order)


class _TorchFile(TensorFile):
    def _records(self) -> dict[int, int]:
        """Return the size of the storage at each offset, if they all lie there as they do in memory."""
        if self.blob.head(2) != b"PK":
            return {}
        with SharedZipFile(self.blob) as archive:
            entries = archive.infolist()
            orders = {archive.read(entry) for entry in entries if entry.filename.endswith("/byteorder")}
        if orders - {sys.byteorder.encode()} or any(e.compress_type != zipfile.ZIP_STORED for e in entries):
            return {}
        return {
            data_offset(self.blob, e.header_offset): e.file_size for e in entries if "/data/" in e.filename
        }

    def scan(self) -> Listing:
        import torch

        listing, values, tensors, records = Listing(), {}, {}, self._records()
        for count, (name, value) in enumerate(_leaves(_load(self.blob.file(), "meta" if records else "cpu"))):
            if count > _MOST_VALUES:
                raise ValueError(f"holds more than the limit of {_MOST_VALUES:,} values")
            if not isinstance(value, torch.Tensor):
                is_plain = isinstance(value, str | int | float | list | tuple | None)
                if is_plain and name and name.count("/") < _MOST_DEPTH - 1:
                    values[name] = value
                else:
                    listing.skipped[name] = "is not a tensor"
                continue
            dtype = str(value.dtype).removeprefix("torch.")
            if value.layout != torch.strided or not (dtype == BFLOAT16 or dtype in np.sctypeDict):
                listing.skipped[name] = "is sparse, or has a dtype that numpy lacks"
                continue
            tensors[name] = value, dtype
        is_placed = all(_lies_in(tensor, records) for tensor, _ in tensors.values())
        listing.names = list(tensors)
        listing.hints = {name: _place(*tensor) if is_placed else _WHOLE for name, tensor in tensors.items()}
        return as_one_sample(listing, values)

    def open_at(self, name: str, place: str) -> StoredArray:
        return _LoadedWhole(self.blob, name) if place == _WHOLE else super().open_at(name, place)


class TorchFormat(StoreFormat):
    name = "torch"
    suffixes = (".pt", ".pth")
    holds_many = gives_way = True

    def open_in(self, store: Store, path: str) -> Container:
        return _TorchFile(store.open(path))

    def libraries(self) -> tuple[Library, ...]:
        return (Library("torch.load", lambda path, name: as_numpy(_load_one(path, name))),)
