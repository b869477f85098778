"""Reading one field of a batch, straight into one tensor where its samples are alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from iobench.core.errors import Error
from iobench.core.items import Box, allocate, box_shape
from iobench.formats.base import StoredArray
from iobench.reading.source import Source
from iobench.training.collation import new_batch
from iobench.training.placement import Pad, overhangs, padded_read

PIECE_BYTES = 64 * 2**20


class Piece(NamedTuple):
    """Some or all samples of a batch, as they were read."""

    rows: list[int]
    fields: Mapping[str, torch.Tensor | list[torch.Tensor]]
    """Stacked where they have one shape."""


def read_field(
    source: Source,
    positions: list[int],
    arrays: list[StoredArray],
    boxes: Sequence[Box],
    pad: Pad,
    *,
    leaves_as_is: bool,
) -> torch.Tensor | list[torch.Tensor]:
    kinds = [(box_shape(box), array.info.dtype) for array, box in zip(arrays, boxes)]
    shape, dtype = kinds[0]
    if len(kinds) > 1 and shape and kinds.count(kinds[0]) == len(kinds):
        batch = new_batch((len(kinds), *shape), dtype, source.path, leaves_as_is=leaves_as_is)
        tensors: torch.Tensor | list[torch.Tensor] = batch
        outs = list(batch.numpy())
    else:
        outs = [allocate(shape, dtype, source.path) for shape, dtype in kinds]
        tensors = list(map(torch.from_numpy, outs))
    boxes, afterwards = list(boxes), []
    for number, (array, box) in enumerate(zip(arrays, boxes)):
        if overhangs(box, array.info.shape):
            try:
                boxes[number], outs[number], wrap = padded_read(box, array.info.shape, pad, outs[number])
            except Error as error:
                raise Error(f"{source.catalog.where(positions[number])}: {error}") from None
            afterwards.append(wrap)
    source.fill(positions, arrays, boxes, outs)
    for wrap in filter(None, afterwards):
        wrap()
    if not any(array.encoding.is_bfloat16 for array in arrays):
        return tensors
    if isinstance(tensors, torch.Tensor) and all(array.encoding.is_bfloat16 for array in arrays):
        return tensors.bfloat16()
    return [
        tensor.bfloat16() if array.encoding.is_bfloat16 else tensor for tensor, array in zip(tensors, arrays)
    ]


def sizes_bytes(arrays: Sequence[StoredArray], boxes: Sequence[Box]) -> list[int]:
    sizes = []
    for array, box in zip(arrays, boxes):
        size = array.info.dtype.itemsize
        for axis in box:
            size *= axis.stop - axis.start
        sizes.append(size)
    return sizes


def parts_of(sizes: Iterable[int], enough_bytes: float) -> Iterator[tuple[slice, int]]:
    """Yield runs of samples with their bytes. A run ends with the sample that makes it large enough."""
    start = stop = total_bytes = 0
    for stop, size_bytes in enumerate(sizes, 1):
        total_bytes += size_bytes
        if total_bytes >= enough_bytes:
            yield slice(start, stop), total_bytes
            start, total_bytes = stop, 0
    if start < stop:
        yield slice(start, stop), total_bytes
