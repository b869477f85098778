"""Comparing a result with its source, value by value."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from iobench.conversion.casting import Loss, cast
from iobench.conversion.chunking import grow
from iobench.conversion.exact import ExactReader
from iobench.conversion.outcomes import Progress
from iobench.conversion.settings import Changes
from iobench.core.errors import DamagedError, DataWarning, Error, OutageError
from iobench.core.grid import tiles
from iobench.core.items import Array, whole
from iobench.core.texts import column_kind
from iobench.reading.batching import each_item
from iobench.reading.source import Source
from iobench.sources.catalog import Labels
from iobench.sources.converted import ConvertedCatalog
from iobench.sources.label_texts import are_same
from iobench.sources.manifest import VERSION
from iobench.survey.checking import read_through
from iobench.survey.headers import attrs_as_json
from iobench.system.workers import Workers

_SLAB_BYTES = 32 * 2**20
_RESAMPLING_TOLERANCE = 1e-5
_TASK_ITEMS = 128
_SHARES = 16
MENDED = "is missing: it was left out as corrupt, but can be read now"


def _differences(expected: Array, found: Array) -> Array | None:
    """Return the positions that differ. Bytes are compared, so NaN equals NaN."""
    first, second = (values.reshape(-1).view(np.uint8) for values in (expected, found))
    if np.array_equal(first, second):
        return None
    differs = (first != second).reshape(-1, expected.dtype.itemsize).any(axis=1)
    return np.argwhere(differs.reshape(expected.shape or 1))


def _audible_differences(expected: Array, found: Array) -> Array | None:
    """The resampler's rounding depends on where a segment starts, so allow a small difference."""
    if expected.dtype.kind == "i":
        tolerance = max(1.0, _RESAMPLING_TOLERANCE * np.iinfo(expected.dtype).max)
    else:
        tolerance = max(_RESAMPLING_TOLERANCE, 2 * float(np.finfo(expected.dtype).eps))
    places = np.argwhere(~np.isclose(expected.astype(np.float64), found, 0, tolerance, equal_nan=True))
    return places if len(places) else None


def _compare_item(
    source: ExactReader, result: ExactReader, position: int, may_cast: bool, share: slice
) -> Iterator[Array | str]:
    """Yield what differs: in words, or as the places of the values."""
    info, stored = source.info(position), result.source.array(position)
    aspects = ["shape", "sample_rate"]
    if not may_cast:
        aspects.append("dtype")
    for aspect in aspects:
        wanted, actual = getattr(info, aspect), getattr(stored.info, aspect)
        if wanted != actual:
            yield f"has the {aspect.replace('_', ' ')} {actual}, not {wanted}"
            return
    if not share.start and not info.sample_rate and isinstance(result.source.catalog, ConvertedCatalog):
        before, after = (attrs_as_json(reader.source, position, []) for reader in (source, result))
        if before != after:
            yield "has other attributes"
    unit = tuple(max(1, side) for side in (stored.chunks or (1,) * len(info.shape)))
    if info.sample_rate:
        unit = (info.shape[0], 1)
    fortran = source.source.array(position).fortran_order
    slabs = list(
        tiles(
            whole(info.shape),
            grow(unit, info.shape, info.dtype.itemsize, _SLAB_BYTES, first_axes_first=fortran),
        )
    )
    if not (stored.seekable and source.source.array(position).seekable):
        # It has to be decoded whole, so the first share takes all of it.
        share = slice(0 if share.start else None)
    is_resampled = info.sample_rate != source.source.array(position).info.sample_rate
    for slab in slabs[share]:
        (expected,), (found,) = source.read([position], [slab]), result.read([position], [slab])
        dtype = found.dtype if may_cast or found.dtype == expected.dtype else np.dtype(np.float64)
        expected, found = (
            cast(values, dtype, Loss(), is_audio=bool(info.sample_rate)) for values in (expected, found)
        )
        if (places := (_audible_differences if is_resampled else _differences)(expected, found)) is not None:
            yield places + [axis.start for axis in slab or (slice(0, 1),)]


def compare_items(
    source: Source, result: Source, changes: Changes, by_rows: bool, share: slice
) -> dict[str, str]:
    """Runs in a worker. Compare the items at equal positions, in the slabs that `share` selects."""
    problems = {}

    def compare_one(position: int) -> dict[str, str]:
        key, found = source.catalog.keys.at(position), {}
        readers = ExactReader(source, changes), ExactReader(result, Changes())
        try:
            for difference in _compare_item(*readers, position, changes.cast is not None, share):
                if isinstance(difference, str):
                    found[key] = difference
                elif by_rows:
                    found.update({f"{key}/{row}": "differs" for row in np.unique(difference[:, 0]).tolist()})
                else:
                    found.setdefault(key, f"differs, first at {difference[0].tolist()}")
        except OutageError:
            raise
        except Error as error:
            found[key] = f"cannot be read: {error}"
        return found

    with warnings.catch_warnings(action="ignore", category=DataWarning):
        for found in each_item(result if result.fs.is_remote else source, compare_one):
            problems.update(found)
    source.close()
    result.close()
    return problems


def _can_be_read(item: Source) -> bool:
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            item.attrs(0)
            read_through(item, 0)
            item.check(0)
    except DamagedError:
        return False
    finally:
        item.close()
    return True


def _partners(source: Source, result: Source, left_out: dict[str, str], problems: dict[str, str]) -> Array:
    """Return where each of the source's items is in the result, or -1."""
    keys, found = source.catalog.keys, result.catalog.keys
    if keys == found or (source.count == result.count == 1 and not source.fs.is_folder(source.path)):
        return np.arange(source.count)
    partners = np.full(source.count, -1)
    following = 0
    for position, key in enumerate(keys):
        try:
            # In order first, because a list may name one file twice.
            partners[position] = (
                following if found[following : following + 1] == [key] else result.position(key)
            )
            following = partners[position] + 1
        except Error:
            if key not in left_out:
                problems[key] = "is missing"
            elif _can_be_read(source.take([position])):
                problems[key] = MENDED
    for position in np.setdiff1d(np.arange(result.count), partners).tolist():
        problems[found[position]] = "is not in the source"
    if (np.diff(partners[partners >= 0]) < 0).any():
        problems["the order of the items"] = "differs"
    return partners


def _spellings(label: Any) -> set[str]:
    """Layout version 1 has only numbers and texts, and spelt any other label as one of those."""
    if label is None or label != label:
        return {"", "nan"}
    spellings = {str(label), json.dumps(label, default=str)}
    if isinstance(label, bool):
        spellings.add(str(label).upper())
    elif isinstance(label, int | str):
        with contextlib.suppress(OverflowError, ValueError):
            spellings.add(str(float("nan" if label == "" else label)))
    return spellings


def compare_labels(expected: Labels, found: Labels, version: int) -> dict[str, str]:
    def holds(before: Array, after: Array) -> bool:
        if version > 1 or column_kind(before) == column_kind(after):
            return are_same(before, after)
        return all(str(new) in _spellings(old) for old, new in zip(before.tolist(), after.tolist()))

    problems = {}
    for name, labels in expected.items():
        if name in found:
            if not holds(labels, found[name]):
                problems[f"the label {name}"] = "differs"
        elif name != "split":  # it follows from the keys, so older results do without it
            problems[f"the label {name}"] = "is missing"
    return problems


def compare(
    source: Source,
    result: Source,
    changes: Changes,
    left_out: dict[str, str],
    workers: Workers,
    progress: Progress,
) -> dict[str, str]:
    problems: dict[str, str] = {}
    by_rows, source = source.options.rows, source.whole_arrays()
    partners = _partners(source, result, left_out, problems)
    paired = np.flatnonzero(partners >= 0)
    stored = result.catalog
    version = stored.manifest.header.version if isinstance(stored, ConvertedCatalog) else VERSION
    problems |= compare_labels(
        source.catalog.labels.take(paired), stored.labels.take(partners[paired]), version
    )
    step = min(_TASK_ITEMS, -(-len(paired) // _SHARES)) or 1
    shares = max(1, _SHARES // max(1, len(paired)))

    def jobs() -> Iterator[tuple[float, tuple[Any, ...]]]:
        for first in range(0, len(paired), step):
            part = paired[first : first + step]
            for share in range(shares):
                pair = source.take(part), result.take(partners[part])
                yield len(part) / shares, (*pair, changes, by_rows, slice(share, None, shares))

    done = 0.0
    for count, found in workers.run(compare_items, jobs()):
        done += count
        problems.update(found)
        progress("comparing", done, len(paired))
    return problems
