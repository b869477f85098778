"""Collate functions, and the memory that a batch is read into."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from iobench.items import DType, Shape, allocate

# Once this process has collated without a copy, its batches are read straight into shared memory.
_collates_in_place = False


def new_batch(shape: Shape, dtype: DType, what: str, *, leaves_as_is: bool) -> torch.Tensor:
    if (leaves_as_is or _collates_in_place) and math.prod(shape) and get_worker_info() is not None:
        storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)  # type: ignore[no-untyped-call]
        return torch.from_numpy(np.empty(0, dtype)).set_(storage, 0, shape)
    return torch.from_numpy(allocate(shape, dtype, what))


def _common_batch(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Return the tensor whose rows these are, in order and unaltered in shape."""
    batch = tensors[0]._base
    if batch is None or batch.shape[:1] != (len(tensors),) or not batch.is_contiguous():
        return None
    start, shape, strides = batch.data_ptr(), batch.shape[1:], batch.stride()[1:]
    row_bytes = batch.nbytes // len(tensors)
    for place, tensor in enumerate(tensors):
        if not (
            isinstance(tensor, torch.Tensor)
            and tensor._base is batch
            and tensor.data_ptr() == start + place * row_bytes
            and tensor.shape == shape
            and tensor.stride() == strides
            and tensor.dtype == batch.dtype
        ):
            return None
    return batch


def collate(samples: Sequence[Any]) -> Any:
    """Return what torch's default collate does, without copying an `iobench.Dataset`'s batch again."""
    global _collates_in_place
    first = samples[0]
    if type(first) is dict:
        return {name: collate([sample[name] for sample in samples]) for name in first}
    if isinstance(first, torch.Tensor) and (batch := _common_batch(samples)) is not None:
        _collates_in_place = True
        return batch
    return default_collate(list(samples))


def pad_collate(samples: Sequence[Any], pad: float | Mapping[str, float] = 0) -> dict[str, Any]:
    """Pad each tensor field to its largest shape, and add `<field>_shape` with each sample's own.

    Samples that are plain tensors become the field `data`.
    """
    if not isinstance(samples[0], Mapping):
        samples = [{"data": sample} for sample in samples]
    batch: dict[str, Any] = {}
    for name, first in samples[0].items():
        values = [sample[name] for sample in samples]
        if not isinstance(first, torch.Tensor) or not first.ndim:
            batch[name] = collate(values)
            continue
        shapes = [tuple(value.shape) for value in values]
        if shapes.count(shapes[0]) == len(shapes):
            batch[name] = collate(values)
        else:
            largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
            filler = pad.get(name, 0) if isinstance(pad, Mapping) else pad
            batch[name] = torch.full((len(values), *largest), filler, dtype=first.dtype)
            for row, value in zip(batch[name], values):
                row[tuple(map(slice, value.shape))] = value
        batch[f"{name}_shape"] = torch.tensor(shapes)
    return batch
