"""The task that writes blocks. It can run anywhere, and any number of times."""

import contextlib
import dataclasses
import math
import operator
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.conversion.casting import cast
from iobench.conversion.exact import ExactReader, flat_request
from iobench.conversion.outcomes import BadItemError
from iobench.conversion.plan import Block
from iobench.conversion.settings import Settings
from iobench.core.errors import DamagedError, DataWarning, Error
from iobench.core.grid import tiles
from iobench.core.items import Array, Box, DType, Info, box_shape, whole
from iobench.core.retries import retried
from iobench.formats.checksums import checksum
from iobench.formats.staging_folder import StagingFolder
from iobench.reading.batching import in_batches
from iobench.reading.source import Source

_BATCH_ITEMS = 64
_OVERSHOOT = 2
"""Decoded or resampled audio can exceed full scale by this factor. Clipping it is normal, so no error."""


@dataclass
class WriteTask:
    source: Source
    """Just the items of the blocks."""
    items: Array
    """Their numbers in the plan, in order."""
    infos: list[Info]
    blocks: list[Block]
    folder: StagingFolder
    settings: Settings
    skip_bad: bool
    lease: str
    """A file that is there while the work is wanted. Not every executor can stop a running task."""


def _is_one_read(block: Block) -> bool:
    """Whether the block is a whole item that fits in one slab."""
    array = block.array
    return block.starts is None and 0 not in array.shape and all(map(operator.le, array.shape, array.slab))


class _Writer:
    def __init__(self, task: WriteTask) -> None:
        self.task = task
        self.reader = ExactReader(task.source, task.settings.changes)
        self.checks: list[tuple[int, list[int], list[int], int]] = []
        self.bad: dict[int, str] = {}
        self._ahead: dict[int, Array | None] = {}

    def _check(self, item: int, box: Box, values: Array) -> None:
        self.checks.append(
            (item, [axis.start for axis in box], [axis.stop for axis in box], checksum(values))
        )

    def _cast(self, item: int, values: Array, dtype: DType, *, is_audio: bool) -> Array:
        loss = self.reader.loss
        clipped = loss.clipped_values
        result = cast(values, dtype, loss, is_audio=is_audio)
        if loss.clipped_values == clipped or self.task.settings.clip:
            return result
        if is_audio and (values.dtype.kind != "f" or np.abs(values).max() <= _OVERSHOOT):
            return result
        where = self.task.source.catalog.where(int(self.task.items.searchsorted(item)))
        raise Error(
            f"{where}: has values that {dtype} cannot hold (too large, too small or NaN); "
            "cast to another type, or add --clip to store the nearest value, and 0 for NaN"
        )

    def _read_checked(self, positions: list[int], boxes: list[Box]) -> list[Array]:
        source = self.task.source
        for position, array, box in zip(positions, source.describe(positions), boxes):
            if self.reader.info(position).shape != self.task.infos[position].shape:
                raise Error(f"{source.catalog.where(position)}: changed during the conversion")
            # A whole read tests the checksums itself.
            is_read_whole = box == whole(array.info.shape) or not array.seekable
            if not any(axis.start for axis in box) and not is_read_whole:
                source.check(position)
        return self.reader.read(positions, boxes)

    def _read(self, items: list[int], boxes: list[Box]) -> list[Array | None]:
        if not self.task.folder.fs.is_file(self.task.lease):
            raise Error(
                f"{self.task.lease}: is gone, so the conversion has ended or this worker cannot see it"
            )
        try:
            return list(retried(self._read_checked, self.task.items.searchsorted(items).tolist(), boxes))
        except DamagedError as error:
            if not self.task.skip_bad:
                raise BadItemError(str(error)) from error
            if len(items) == 1:
                self.bad[items[0]] = str(error)
                return [None]
            return [self._read([item], [box])[0] for item, box in zip(items, boxes)]

    def reading_ahead(self, blocks: list[Block]) -> Iterator[Block]:
        """Blocks that are one small item each are read together, which hides the storage's latency."""
        for batch in in_batches(blocks, lambda block: block.size_bytes):
            small = [b for b in batch if _is_one_read(b)]
            if len(small) > 1:
                items = [int(block.items[0]) for block in small]
                self._ahead = dict(zip(items, self._read(items, [block.box for block in small])))
            yield from batch

    def slabs(self, block: Block) -> Iterator[tuple[Box, Array]]:
        return self.own_slabs(block) if block.starts is None else self.pack_slabs(block, block.starts)

    def own_slabs(self, block: Block) -> Iterator[tuple[Box, Array]]:
        item, array = int(block.items[0]), block.array
        for slab in tiles(block.box, array.slab):
            values = self._ahead.pop(item) if item in self._ahead else self._read([item], [slab])[0]
            if values is None:
                raise BadItemError
            values = self._cast(item, values, array.dtype, is_audio=array.sample_rate > 0)
            self._check(item, slab, values)
            yield slab, values

    def pack_slabs(self, block: Block, starts: Array) -> Iterator[tuple[Box, Array]]:
        infos = [self.task.infos[position] for position in self.task.items.searchsorted(block.items)]
        ends = starts + np.array([math.prod(info.shape) for info in infos], np.int64)
        for slab in tiles(block.box, block.array.slab):
            low, high = slab[0].start, slab[0].stop
            values = np.zeros(box_shape(slab), block.array.dtype)
            members = np.flatnonzero((starts < high) & (ends > low) & (ends > starts)).tolist()
            for first in range(0, len(members), _BATCH_ITEMS):
                batch = members[first : first + _BATCH_ITEMS]
                spans = [slice(max(low, int(starts[m])), min(high, int(ends[m]))) for m in batch]
                requests = [
                    flat_request(infos[m], span.start - int(starts[m]), span.stop - int(starts[m]))
                    for m, span in zip(batch, spans)
                ]
                parts = self._read(block.items[batch].tolist(), [box for box, _ in requests])
                for member, span, (_, within), part in zip(batch, spans, requests, parts):
                    if part is not None:
                        is_audio = infos[member].sample_rate is not None
                        flat = (part.T if is_audio else part).reshape(-1)[within]
                        flat = self._cast(int(block.items[member]), flat, values.dtype, is_audio=is_audio)
                        self._check(int(block.items[member]), (span,), flat)
                        values[span.start - low : span.stop - low] = flat
            yield slab, values


def source_checksums(task: WriteTask) -> list[int]:
    """Runs in a worker. Read the source again, and return the checksums that `write_blocks` would now."""
    writer = _Writer(dataclasses.replace(task, skip_bad=True))
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        for block in task.blocks:
            with contextlib.suppress(BadItemError):
                deque(writer.slabs(block), maxlen=0)
    task.source.close()
    return [check[3] for check in writer.checks]


def write_blocks(task: WriteTask) -> dict[str, Any]:
    """Return, as plain JSON, the checksums taken from the source and those of the finished files."""
    writer, folder = _Writer(task), dataclasses.replace(task.folder)
    touched: list[str] = []
    files = []
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # the survey has noted them
        for block in writer.reading_ahead(task.blocks):
            try:
                written = task.settings.target.write(folder, block.array, block.box, writer.slabs(block))
            except BadItemError:
                if task.skip_bad:
                    continue
                raise
            touched += written
            finished = [path for path, is_finished in written.items() if is_finished]
            files += [
                (block.array_number, path[len(folder.result) + 1 :], folder.checksum(path))
                for path in finished
            ]
    task.source.close()
    folder.make_durable(touched)
    loss = writer.reader.loss
    return {
        "checks": writer.checks,
        "files": files,
        "bad": list(writer.bad.items()),
        "loss": (loss.largest_error, loss.clipped_values),
    }
