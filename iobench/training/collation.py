"""Collate functions, and the memory that a batch is read into."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from iobench.core.errors import Error
from iobench.core.items import DType, Shape
from iobench.training.batches import arrays_in
from iobench.training.handover import is_lendable, shared_batch
from iobench.training.recycling import recycled


class Stacked(list[Any]):
    """Samples on their way from a Dataset to `collate`, with the batch that they were read into."""

    def __init__(self, samples: Iterable[Any], batch: Any) -> None:
        super().__init__(samples)
        self.batch = batch


def new_batch(shape: Shape, dtype: DType, what: str, *, leaves_as_is: bool) -> torch.Tensor:
    if leaves_as_is and 0 not in shape and get_worker_info() is not None:
        return shared_batch(shape, dtype)
    return torch.from_numpy(recycled(shape, dtype, what))


def collate(samples: Sequence[Any]) -> Any:
    """Return what torch's default collate does, without copying an `iobench.Dataset`'s batch again."""
    if isinstance(samples, Stacked):
        return samples.batch
    try:
        if type(samples[0]) is dict:
            return {name: collate([sample[name] for sample in samples]) for name in samples[0]}
        return default_collate(list(samples))
    except (KeyError, RuntimeError, TypeError) as error:
        if next(arrays_in(list(samples)), None) is None:  # labels such as None, dates or ragged lists
            return list(samples)
        if "equal size" in str(error) and not hasattr(error, "__notes__"):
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
    if isinstance(masks, str):
        masked = {masks}
    elif isinstance(masks, bool):
        masked = set()
    else:
        masked = set(masks)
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


def pad_in_kind(samples: Sequence[Any]) -> Any:
    """`for x, y in loader` goes on working with buckets."""
    batch = pad_collate(samples)
    return batch["data"] if type(samples[0]) is tuple else batch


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
