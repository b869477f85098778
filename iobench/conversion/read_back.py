"""Reading a result back against the checksums in its manifest."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from iobench.conversion.outcomes import Progress
from iobench.core.errors import OutageError, blame
from iobench.core.items import Array, Box, box_shape, shift
from iobench.core.stages import VERIFYING
from iobench.formats.base import StoredArray
from iobench.formats.checksums import checksum, file_checksum
from iobench.formats.targets import TARGETS
from iobench.formats.writing import ContainerTarget
from iobench.reading.batching import in_batches
from iobench.sources.converted import ConvertedCatalog, ResultArrays
from iobench.sources.manifest import GROUP, OWN_ARRAY
from iobench.storage.eviction import start_loading
from iobench.system.workers import Workers

_SPAN_ELEMENTS = 2**22
_LOADED_AHEAD_BYTES = 256 * 2**20
_MISMATCH = "does not match its checksum"


class Piece(NamedTuple):
    """The part of an item that one checksum covers."""

    key: str
    array_name: str
    dtype: str
    box: Box
    checksum: int

    @property
    def size_bytes(self) -> int:
        return math.prod(box_shape(self.box)) * np.dtype(self.dtype).itemsize


def _read(array: StoredArray, box: Box) -> Array:
    if any(axis.stop > size for axis, size in zip(box, array.info.shape, strict=True)):
        raise ValueError(f"has shrunk to the shape {array.info.shape}")
    values = np.empty(box_shape(box), array.exact_dtype)
    array.read(box, values)
    return values


def _spans(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Neighbours in a pack are read together."""
    span: list[Piece] = []
    for piece in pieces:
        if span and not (
            piece.array_name == span[0].array_name
            and len(piece.box) == 1
            and piece.box[0].stop - span[0].box[0].start <= _SPAN_ELEMENTS
        ):
            yield span
            span = []
        span.append(piece)
    if span:
        yield span


def check_pieces(arrays: ResultArrays, pieces: list[Piece], files: list[tuple[str, int]]) -> dict[str, str]:
    """Runs in a worker. Return what is wrong, by item or file."""
    paths = [f"{arrays.path}/{name}" if name else arrays.path for name, _ in files]
    if not arrays.fs.is_remote:
        start_loading(paths, _LOADED_AHEAD_BYTES)  # the disk works while the first pieces are decoded

    def fault(number: int) -> str | None:
        try:
            return None if file_checksum(paths[number], arrays.fs) == files[number][1] else _MISMATCH
        except (OSError, ValueError) as error:
            return getattr(error, "strerror", None) or str(error)

    # Memory stays bounded, as a task's files hold a bounded amount between them.
    faults = arrays.fs.concurrency(arrays.path, "checksums").each(fault, range(len(files)))
    problems = {f"file {name}".strip(): text for (name, _), text in zip(files, faults) if text}
    groups = [list(group) for _, group in itertools.groupby(pieces, lambda piece: piece.array_name)]
    for batch in in_batches(groups, lambda group: sum(piece.size_bytes for piece in group)):
        for found in arrays.fs.concurrency(arrays.path, "pieces").each(
            partial(_damaged_items, arrays), batch
        ):
            problems.update(found)
    arrays.close()
    return problems


def _damaged_items(arrays: ResultArrays, pieces: list[Piece]) -> dict[str, str]:
    problems = {}
    opened: dict[str, StoredArray] = {}
    pending = list(_spans(pieces))[::-1]
    while pending:
        span = pending.pop()
        key, name, dtype, first, _ = span[0]
        box = first if len(span) == 1 else (slice(first[0].start, span[-1].box[0].stop),)
        try:
            if name not in opened:
                opened = {name: arrays.open(name, dtype)}
            values = _read(opened[name], box)
        except OutageError:
            raise
        except Exception as error:
            if len(span) > 1:
                pending += [[piece] for piece in span[::-1]]
            else:
                problems[key] = str(blame("cannot be read", error))
            continue
        for key, _, _, part, expected in span:
            if checksum(values[shift(part, box)]) != expected:
                where = ", ".join(f"{axis.start}:{axis.stop}" for axis in part)
                problems.setdefault(key, f"{_MISMATCH} in {name or 'the array'}[{where}]")
    return problems


def check_arrays(result: ConvertedCatalog, workers: Workers, progress: Progress) -> dict[int, dict[str, str]]:
    """Return the problems, by the number of the task that wrote the data."""
    column = result.manifest.column
    tasks, items, starts, stops, hashes = (
        column(f"check_{n}") for n in ("task", "item", "start", "stop", "hash")
    )
    file_tasks, file_hashes = column("file_task"), column("file_hash")
    files = result.manifest.strings("file_names")
    for name in result.manifest.header.checksums:
        column(name)  # raises if it is damaged
    arrays = result.columns["array"]
    ndims = np.where(result.columns["start"] == OWN_ARRAY, result.columns["ndim"], 1)
    total_bytes = result.manifest.header.data_bytes
    total_elements = int((stops - starts).prod(axis=1).sum())

    def rows_of(numbers: Array, task: int) -> range:
        return range(numbers.searchsorted(task), numbers.searchsorted(task, "right"))

    def jobs() -> Iterator[tuple[tuple[int, int], tuple[ResultArrays, list[Piece], list[tuple[str, int]]]]]:
        for task in np.union1d(tasks, file_tasks).tolist():
            pieces = []
            for row in rows_of(tasks, task):
                item = int(items[row])
                box = tuple(map(slice, starts[row, : ndims[item]].tolist(), stops[row].tolist()))
                name, dtype = result.array_names.at(arrays[item]), result.array_dtypes.at(arrays[item])
                pieces.append(Piece(result.keys.at(item), name, dtype, box, int(hashes[row])))
            named = [(files.at(row), int(file_hashes[row])) for row in rows_of(file_tasks, task)]
            yield (
                (task, sum(math.prod(box_shape(piece.box)) for piece in pieces)),
                (result.stored, pieces, named),
            )

    problems, done = {}, 0
    progress(VERIFYING, 0, total_bytes)
    for (task, elements), found in workers.run(check_pieces, jobs(), total_bytes):
        done += elements
        progress(VERIFYING, total_bytes * done / max(1, total_elements), total_bytes)
        if found:
            problems[task] = found
    return problems


def check_container(result: ConvertedCatalog) -> dict[str, str]:
    """Check what was written around the manifest, and so has no checksum in it."""
    arrays, header = result.stored, result.manifest.header
    target = TARGETS[header.request["to"]]
    if arrays.sidecar or not isinstance(target, ContainerTarget):
        return {}
    try:
        target.check_embedded(arrays.fs, arrays.path, GROUP, ["header", "header_checksum", *header.checksums])
    except OutageError:
        raise
    except Exception as error:
        return {"the container": str(blame("is damaged or was changed", error))}
    return {}
