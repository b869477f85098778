"""Throughput against the dataset's size as a table: what was measured, and the forecast where it bends."""

import itertools
import math
from typing import NamedTuple

from iobench.core.units import format_bytes, format_number
from iobench.report import selection
from iobench.report.document import Bar, Table
from iobench.report.selection import Series
from iobench.results import Result

_BENDS_FROM = 1.1
_BEYOND_THE_CACHE = (1, 1.5, 5)


class Cell(NamedTuple):
    rate: float
    text: str


class _Size(NamedTuple):
    size_bytes: int
    cells: list[Cell | None]


def _forecast_at(series: Series, size_bytes: int) -> Cell | None:
    for left, right in itertools.pairwise(series.forecast):
        if 0 < left.dataset_bytes <= size_bytes <= right.dataset_bytes > left.dataset_bytes:
            along = math.log(size_bytes / left.dataset_bytes, right.dataset_bytes / left.dataset_bytes)
            rate = left.samples_per_s * math.pow(right.samples_per_s / left.samples_per_s, along)
            return Cell(rate, f"~{format_number(rate)}")
    return None


def _measured_at(series: Series, size_bytes: int, doubt: str) -> Cell | None:
    rates = {p.cache: p.samples_per_s for p in series.measured if p.dataset_bytes == size_bytes}
    if steady := rates.get("steady"):
        return Cell(steady, format_number(steady))
    cold = f" (cold{doubt} {format_number(rates['cold'])})" if "cold" in rates else ""
    return Cell(rates["warm"], format_number(rates["warm"]) + cold) if "warm" in rates else None


def _forecast_rows(result: Result, shown: list[Series]) -> list[_Size]:
    own_bytes, memory_bytes = result.dataset.size_bytes, result.workload.memory_bytes
    sizes = [round(memory_bytes * factor) for factor in _BEYOND_THE_CACHE]
    if own_bytes > memory_bytes:
        sizes = [own_bytes, *(size for size in sizes if not math.isclose(size, own_bytes, rel_tol=0.2))]
    rows: list[_Size] = []
    for size_bytes in sorted(sizes):
        row = _Size(size_bytes, [_forecast_at(series, size_bytes) for series in shown])
        pairs = zip(rows[-1].cells, row.cells) if rows else ()
        bends = any(before and after and before.rate > _BENDS_FROM * after.rate for before, after in pairs)
        if any(row.cells) and (bends or not rows or size_bytes == own_bytes):
            rows.append(row)
    return rows if len(rows) > 1 or own_bytes > memory_bytes else []


def table(result: Result) -> Table | None:
    """For today's loader and the one that the advice ends with."""
    every = selection.series(result)
    measured = [series for series in every[1:] if series.measured]
    shown = every[:1] + (measured or every[1:])[-1:]
    points = [point for series in shown for point in series.measured]
    steady_sizes = {point.dataset_bytes for point in points if point.cache == "steady"}
    has_sizes = bool(steady_sizes - {result.dataset.size_bytes})
    doubt = "?" if any(map(selection.is_unverified, result.trials)) else ""
    memory_bytes = result.workload.memory_bytes
    # A trial caches only the parts that it reads, so its warm figure says nothing of a size beyond the cache.
    fitting = {point.dataset_bytes for point in points if point.dataset_bytes <= memory_bytes}
    sizes = steady_sizes if has_sizes else steady_sizes | fitting
    rows = [_Size(size, [_measured_at(series, size, doubt) for series in shown]) for size in sizes]
    if has_sizes:
        notes = {size: "over the cache" for size in steady_sizes if size > memory_bytes}
        legend = "Each size was read until its rate held."
    else:
        forecasts = {row.size_bytes: row for row in _forecast_rows(result, shown)}
        for row in rows:  # a loader that was not measured at this size has its forecast
            forecast = forecasts.pop(row.size_bytes, row)
            row.cells[:] = [cell or other for cell, other in zip(row.cells, forecast.cells)]
        rows += forecasts.values()
        notes = {memory_bytes: "cache full", result.dataset.size_bytes: "your data"}
        legend = (
            "Small sizes were measured on parts of the data. ~ marks a forecast; --sizes measures instead."
        )
    rows = sorted((row for row in rows if any(row.cells)), key=lambda row: row.size_bytes)
    if not rows:
        return None
    most, lines = max(cell.rate for row in rows for cell in row.cells if cell), []
    for size_bytes, cells in rows:
        note, line = notes.get(size_bytes), list[str | Bar | None]()
        line.append(f"{format_bytes(size_bytes)}, {note}" if note else format_bytes(size_bytes))
        for cell in cells:
            line += [cell.text, Bar(cell.rate / most, "warm")] if cell else ["", None]
        lines.append(line)
    titles = ["Size"]
    for series in shown:
        titles += [series.mark or series.contender, ""]
    return Table(titles, lines, "Samples/s as the dataset grows", legend)
