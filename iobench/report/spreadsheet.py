"""A run's trials, or a profile's lines, as CSV."""

import csv
import io
from collections.abc import Iterable

from iobench.report import selection
from iobench.report.escaping import printable
from iobench.results import Result
from iobench.results.profile import Profile

_SETUP = ("contender", "format", "reader", "baseline", "cache", "cache_check", "workers")
_FIGURES = (
    "samples_per_s",
    "low",
    "high",
    "wanted_bytes_per_sample",
    "disk_bytes_per_sample",
    "cpu_s_per_sample",
)
_PERCENTILES = ("p50", "p95", "p99")


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts like a formula, and takes it as text after an apostrophe.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _table(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    # Quoted text stays one cell in the locales that split at semicolons too.
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(_cell, row) for row in rows
    )
    return text.getvalue()


def of_run(result: Result) -> str:
    sizes = {contender.name: contender.size_bytes for contender in result.contenders}
    rows: list[list[object]] = [
        [*_SETUP, "size_bytes", "rounds", *_FIGURES, *(f"batch_{p}_s" for p in _PERCENTILES)]
    ]
    for trial in selection.trials_of(result):
        setup = [*(getattr(trial, name) for name in _SETUP), sizes[trial.contender], len(trial.repeats)]
        figures = [
            *(getattr(trial, name) for name in _FIGURES),
            *map(trial.batch_latency_s.get, _PERCENTILES),
        ]
        rows.append([*setup, *(f if selection.has_figure(trial) else None for f in figures)])
    return _table(rows)


def of_profile(profile: Profile) -> str:
    rows = [(c.file, c.line, c.name, c.share, c.waiting, c.seconds()) for c in profile.costs]
    return _table([("file", "line", "name", "share", "waiting", "batch_s"), *rows])
