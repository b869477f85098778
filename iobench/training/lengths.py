"""The lengths of all items: as a manifest or list states them, and else from their headers."""

from collections.abc import Iterator, Sequence

import numpy as np

from iobench.core.errors import DamagedError
from iobench.core.items import Array, Info
from iobench.core.retries import retried
from iobench.reading.source import Source
from iobench.sources.catalog import RowCatalog
from iobench.sources.converted import ConvertedCatalog
from iobench.sources.segments import SLACK_S, LimitKind

_PROBES, _AT_ONCE = 8, 256


def _infos(source: Source, positions: Sequence[int], skips: bool) -> list[Info | None]:
    try:
        return [array.info for array in retried(source.describe, positions)]
    except DamagedError:
        if not skips:
            raise
    return [None] if len(positions) == 1 else [_infos(source, [place], skips)[0] for place in positions]


def _from_headers(source: Source, positions: Array, skips: bool) -> Array:
    sizes = np.zeros((len(positions), 2), np.int64)
    for first in range(0, len(positions), _AT_ONCE):
        for row, info in enumerate(
            _infos(source, positions[first : first + _AT_ONCE].tolist(), skips), first
        ):
            if info and info.shape:
                sizes[row] = info.shape[0], info.shape[-1]
    return sizes


def _from_manifest(source: Source, catalog: ConvertedCatalog, positions: Array) -> Array:
    shapes, axes, rates = (catalog.columns[name][positions] for name in ("shape", "ndim", "sample_rate"))
    shapes = np.pad(shapes.astype(np.int64), ((0, 0), (0, 1)))  # a scalar has no axis
    last = shapes[np.arange(len(shapes)), axes.astype(np.int64) - 1]
    if source.sample_rate:
        last = np.where(rates > 0, -(-last * source.sample_rate // np.maximum(rates, 1)), last)
    return np.column_stack((shapes[:, 0], last))


def _columns(source: Source) -> Iterator[Array]:
    if (segments := source.catalog.segments) is not None:
        starts, limits = np.nan_to_num(segments[:, 0]), segments[:, 1]
        yield np.where(segments[:, 2] >= LimitKind.END, limits - starts, limits)
    columns = source.catalog.labels.values()
    yield from (column for column in columns if column.dtype.kind in "iuf" and column.ndim == 1)


def _from_list(source: Source, positions: Array) -> Array:
    """Take lengths from a list's column that agrees with a few headers. Return zeros if none does."""
    for column in _columns(source):
        stated = column[positions].astype(np.float64)
        known = np.flatnonzero((stated > 0) & np.isfinite(stated))
        if len(known) <= _PROBES:
            continue
        probes = known[np.linspace(0, len(known) - 1, _PROBES).astype(np.int64)]
        found = _infos(source, positions[probes].tolist(), skips=True)
        infos = {probe: info for probe, info in zip(probes.tolist(), found) if info and info.shape}
        rates = {info.sample_rate for info in infos.values()}
        if len(rates) != 1:
            continue
        rate, factors = rates.pop() or 0, [1.0]
        if rate:  # seconds, milliseconds, or samples before they are resampled
            stored_rate = source.catalog.open(int(positions[min(infos)])).info.sample_rate or rate
            factors = [rate, rate / 1000, rate / stored_rate]
        for factor in factors:
            if all(abs(stated[at] * factor - info.shape[-1]) <= SLACK_S * rate for at, info in infos.items()):
                return np.asarray(np.rint(np.nan_to_num(stated, posinf=0).clip(0) * factor), np.int64)
    return np.zeros(len(positions), np.int64)


def end_sizes(source: Source, positions: Array, skips: bool) -> Array:
    """Return the sizes of each item's first and last axis. A list tells the last alone."""
    catalog = source.catalog
    if isinstance(catalog, ConvertedCatalog):
        return _from_manifest(source, catalog, positions)
    if isinstance(catalog, RowCatalog):
        rows = positions if catalog.chosen is None else catalog.chosen[positions]
        _, firsts, arrays = np.unique(catalog.ends.searchsorted(rows, "right"), True, True)
        return _from_headers(source, positions[firsts], skips)[arrays]
    sizes = np.zeros((len(positions), 2), np.int64)
    sizes[:, 1] = _from_list(source, positions)
    unknown = np.flatnonzero(sizes[:, 1] == 0)
    sizes[unknown] = _from_headers(source, positions[unknown], skips)
    return sizes
