"""Collate functions, and the memory that a batch is read into."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from iobench.core.errors import Error
from iobench.core.items import DType, Shape, allocate
from iobench.training.handover import is_lendable, shared_batch

# Once this process has collated without a copy, its batches are read straight into shared memory.
_collates_in_place = False
_UNCLAIMED = "_iobench_unclaimed"


def as_batch(batch: torch.Tensor) -> torch.Tensor:
    """Let `collate` hand out this tensor, once, in place of a copy of its rows. Any other may be in use."""
    setattr(batch, _UNCLAIMED, True)
    return batch


def new_batch(shape: Shape, dtype: DType, what: str, *, leaves_as_is: bool) -> torch.Tensor:
    size_bytes = math.prod(shape) * dtype.itemsize
    if (leaves_as_is or _collates_in_place) and size_bytes and get_worker_info() is not None:
        return as_batch(shared_batch(shape, dtype))
    return as_batch(torch.from_numpy(allocate(shape, dtype, what)))


def _common_batch(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Claim the fresh batch whose rows these are, in order and viewed as they were read."""
    batch = tensors[0]._base
    if batch is None or batch.shape[:1] != (len(tensors),) or not batch.is_contiguous():
        return None
    start, shape, strides = batch.data_ptr(), batch.shape[1:], batch.stride()[1:]
    row_bytes = batch.nbytes // len(tensors)
    for place, tensor in enumerate(tensors):
        if not (
            type(tensor) is torch.Tensor
            and tensor._base is batch
            and tensor.data_ptr() == start + place * row_bytes
            and tensor.shape == shape
            and tensor.stride() == strides
            and tensor.dtype == batch.dtype
            and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        ):
            return None
    return batch if vars(batch).pop(_UNCLAIMED, False) else None


def collate(samples: Sequence[Any]) -> Any:
    """Return what torch's default collate does, without copying an `iobench.Dataset`'s batch again."""
    global _collates_in_place
    first = samples[0]
    if type(first) is dict:
        return {name: collate([sample[name] for sample in samples]) for name in first}
    if isinstance(first, torch.Tensor) and (batch := _common_batch(samples)) is not None:
        _collates_in_place = True
        return _sendable(batch)
    try:
        return default_collate(list(samples))
    except RuntimeError as error:
        if "equal size" in str(error):
            error.add_note("Give the Dataset a crop, or pad with collate_fn=iobench.pad_collate.")
        raise


def collated(values: torch.Tensor | Sequence[Any]) -> Any:
    return _sendable(values) if isinstance(values, torch.Tensor) else collate(values)


def _sendable(batch: torch.Tensor) -> torch.Tensor:
    """Share a worker's batch now. Its queue would do so on a thread whose failure hangs the trainer."""
    if get_worker_info() is not None and not is_lendable(batch):
        batch.share_memory_()  # type: ignore[no-untyped-call]
    return batch


def pad_collate(
    samples: Sequence[Any], pad: float | Mapping[str, float] = 0, masks: bool | str | Collection[str] = False
) -> dict[str, Any]:
    """Pad each tensor field to its largest shape, and add `<field>_shape` with each sample's own.

    Samples that are plain tensors become the field `data`. `masks` adds `<field>_mask`, true where a value is
    not padding, for all of these fields or those named.
    """
    if not isinstance(samples[0], Mapping):
        samples = [{"data": sample} for sample in samples]
    masked = {masks} if isinstance(masks, str) else set(() if isinstance(masks, bool) else masks)
    if unknown := masked - samples[0].keys():
        raise Error(f"masks names the field {min(unknown)!r}; the fields are {list(samples[0])}")
    batch: dict[str, Any] = {}
    for name, first in samples[0].items():
        values = [sample[name] for sample in samples]
        if type(first) is tuple:
            columns = zip(*values, strict=True)
            batch[name] = [pad_collate([{name: part} for part in parts], pad)[name] for parts in columns]
            continue
        if not isinstance(first, torch.Tensor | np.ndarray) or not first.ndim:
            batch[name] = collate(values)
            continue
        shapes = [tuple(value.shape) for value in values]
        if shapes.count(shapes[0]) == len(shapes):
            batch[name] = collate(values)
        else:
            filler = pad.get(name, 0) if isinstance(pad, Mapping) else pad
            batch[name] = _sendable(_padded(name, list(map(torch.as_tensor, values)), filler))
        batch[f"{name}_shape"] = _sendable(torch.tensor(shapes))
        if masks is True or name in masked:
            mask = np.zeros(batch[name].shape, bool)
            for row, shape in enumerate(shapes):
                mask[row][tuple(map(slice, shape))] = True
            batch[f"{name}_mask"] = _sendable(torch.from_numpy(mask))
    return batch


def _padded(name: str, values: list[torch.Tensor], filler: float) -> torch.Tensor:
    if len({value.ndim for value in values}) > 1:
        raise Error(f"the field {name!r} cannot be padded: its samples differ in their number of axes")
    dtype = functools.reduce(torch.promote_types, {value.dtype for value in values})  # as torch.stack does
    if not (dtype.is_floating_point or dtype.is_complex) and torch.tensor(filler).to(dtype).item() != filler:
        raise Error(f"the field {name!r} has the dtype {dtype}, which cannot hold the pad value {filler}")
    largest = [max(sizes) for sizes in zip(*(value.shape for value in values))]
    batch = torch.full((len(values), *largest), filler, dtype=dtype)
    for row, value in enumerate(values):
        batch[row][tuple(map(slice, value.shape))] = value
    return batch
