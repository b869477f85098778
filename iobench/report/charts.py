"""The charts of the HTML page, as inline SVG. They are narrow, so that a phone can show them legibly."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from iobench.core.units import format_bytes, format_number, format_seconds
from iobench.report import selection, wording
from iobench.report.document import Chart
from iobench.report.escaping import printable
from iobench.report.selection import Row
from iobench.results import Result

_WIDTH_INCHES = 4.3
_INK, _GREY, _COLD = "#1c2430", "#66707e", "#3274b5"
# Okabe and Ito's colours, which differ for the colour-blind too.
_LINES = ("#4b5563", "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = {"cold": "v", "warm": "^", "steady": "o", None: "o"}
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a name may hold dollar signs
    "svg.fonttype": "none",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": _INK,
    "axes.labelcolor": _GREY,
    "axes.edgecolor": "#c5ccd6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e9ecf1",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "legend.frameon": False,
    "legend.handlelength": 1.0,
}


def draw(result: Result) -> list[Chart]:
    """Return the charts that this result has figures for."""
    markers = "▲\u00a0warm, ▼\u00a0cold"
    if any(map(selection.is_unverified, result.trials)):
        markers += " (some unverified)"
    charts: dict[str, tuple[Callable[[Result], Figure | None], str]] = {
        "As the dataset grows": (
            _size,
            f"Dashed lines and their bands are forecasts. Measured: {markers}, ●\u00a0until the rate held. "
            f"The cliff comes where data outgrows memory ({format_bytes(result.workload.memory_bytes)}).",
        ),
        "With more workers": (_workers, f"Measured: {markers}."),
        "Where a sample's time goes": (_time, "Waiting is the time that the process spent off the CPU."),
        "Where its bytes go": (
            _bytes,
            "Read-ahead and whole chunks add to what is read; compression takes from it.",
        ),
    }
    drawn = []
    for title, (chart, caption) in charts.items():
        # The browser draws the text, so a glyph that matplotlib's own font lacks does no harm.
        with (
            matplotlib.style.context(["default", _STYLE, {"svg.hashsalt": title}]),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph")
            if figure := chart(result):
                drawn.append(Chart(title, _svg(figure), caption))
    return drawn


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = text.getvalue()
    # Its style sheet would apply to the whole page, and its groups' ids would repeat in every chart.
    return re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :], flags=re.DOTALL)


def _figure(height_inches: float) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH_INCHES, height_inches), layout="constrained")
    return figure, figure.add_subplot()


def _label(text: str, width: int = 54) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder=" ...")


def _legend(figure: Figure, axes: Axes, columns: int = 1) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower left", ncols=columns)


def _colour(result: Result, contender: str, workers: int | None = None) -> str:
    """With `workers`, each line of one contender has its own."""
    drawn = [(series.contender, series.workers) for series in selection.series(result)]
    swept = [
        (row.contender.name, row.workers) for row in selection.rows(result, every_count=True) if row.workers
    ]
    firsts = dict.fromkeys(name for name, _ in [*drawn, *swept, (contender, 0)])
    keys: list[object] = [*firsts, *(setup for n, setup in enumerate(drawn) if setup[0] in dict(drawn[:n]))]
    return _LINES[
        keys.index((contender, workers) if (contender, workers) in keys else contender) % len(_LINES)
    ]


def _rate_axis(axes: Axes) -> None:
    axes.set_ylabel("samples/s")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.12)
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,g}" if value < 1000 else f"{value:,.0f}")
    axes.grid(axis="y")


def _size(result: Result) -> Figure | None:
    every = selection.series(result)
    if not every:
        return None
    figure, axes = _figure(3.1 + 0.2 * len(every))
    for series in every:
        colour, forecast = _colour(result, series.contender, series.workers), series.forecast
        sizes = [point.dataset_bytes for point in forecast]
        axes.plot(sizes, [point.samples_per_s for point in forecast], "--", color=colour)
        bands = ([getattr(p, edge) or p.samples_per_s for p in forecast] for edge in ("low", "high"))
        axes.fill_between(sizes, next(bands), next(bands), color=colour, alpha=0.1, linewidth=0)
        steady = [point for point in series.measured if point.cache == "steady"]
        axes.plot([p.dataset_bytes for p in steady], [p.samples_per_s for p in steady], color=colour)
        fits_bytes = result.workload.memory_bytes
        for point in (p for p in series.measured if p.cache != "warm" or p.dataset_bytes <= fits_bytes):
            axes.plot(point.dataset_bytes, point.samples_per_s, _MARKERS[point.cache], color=colour)
        axes.plot(
            [],
            [],
            "s",
            color=colour,
            label=_label(wording.setup(series.contender, series.workers, series.mark)),
        )
    axes.set_xscale("log")
    own_bytes, memory_bytes = result.dataset.size_bytes, result.workload.memory_bytes
    marks = [(own_bytes, "your data", _INK)]
    if memory_bytes < axes.get_xlim()[1]:
        marks.append((memory_bytes, "memory", "#c0392b"))
    for number, (size_bytes, name, colour) in enumerate(sorted(marks, reverse=True)):
        axes.axvline(size_bytes, color=colour, linewidth=0.9)
        axes.annotate(
            f"{name}\n{format_bytes(size_bytes)}",
            (size_bytes, 1),
            (-3 if number else 3, 0),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            ha="right" if number else "left",
            va="top",
            color=colour,
        )
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(lambda value, _: format_bytes(value))
    axes.set_xlabel("size of the dataset")
    _rate_axis(axes)
    _legend(figure, axes)
    return figure


def _workers(result: Result) -> Figure | None:
    rows = [row for row in selection.rows(result, every_count=True) if row.contender.role != "ceiling"]
    names = [row.contender.name for row in rows]
    swept = [name for name in dict.fromkeys(names) if names.count(name) > 1]
    if not swept:
        return None
    figure, axes = _figure(3.1 + 0.2 * len(swept))
    for name in swept:
        colour = _colour(result, name)
        own = [t for row in rows if row.contender.name == name for t in row.trials if selection.has_figure(t)]
        for cache in ("cold", "warm"):
            trials = [trial for trial in own if trial.cache == cache]
            counts, rates = [t.workers for t in trials], [t.samples_per_s for t in trials]
            axes.plot(
                counts, rates, marker=_MARKERS[cache], color=colour, linewidth=1.6 if cache == "warm" else 0.7
            )
            axes.vlines(counts, [t.low for t in trials], [t.high for t in trials], colour, linewidth=0.8)
        axes.plot([], [], "s", color=colour, label=_label(f" {name}"))
    load = result.workload
    if load.step_time_s:
        asked = load.batch_size * load.gpus / load.step_time_s
        axes.axhline(
            asked, color="#c0392b", linewidth=1, label=f" the accelerator asks for {format_number(asked)}"
        )
    axes.set_xticks(sorted({row.workers for row in rows}))
    axes.set_xlabel("DataLoader workers")
    _rate_axis(axes)
    _legend(figure, axes)
    return figure


def _bar_chart(rows: list[Row], unit: str) -> tuple[Figure, Axes, list[float]]:
    """Leave room for two bars under each name. Names beside the bars would leave no width for them."""
    names = [_label(wording.setup(row.contender.name, row.workers, row.mark), 58) for row in rows]
    figure, axes = _figure(0.85 + sum(0.66 + 0.16 * name.count("\n") for name in names))
    places, top = [], 0.0
    for row, name in zip(rows, names):
        top += 0.9 * name.count("\n")
        axes.text(0, top + 0.3, name, va="bottom", color=_INK if row.mark else _GREY, in_layout=False)
        places.append(top + 1)
        top += 3.6
    axes.set(ylim=(top - 0.7, -0.8 - 0.9 * names[0].count("\n")), yticks=[], xlabel=unit)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    return figure, axes, places


def _figure_beside(axes: Axes, end: float, place: float, text: str) -> None:
    axes.annotate(
        text, (end, place), (4, 0), textcoords="offset points", va="center", fontsize=8, in_layout=False
    )


def _key(figure: Figure, axes: Axes, colours: dict[str, str]) -> None:
    axes.set_xlim(0, axes.get_xlim()[1] * 1.4)
    for label, colour in colours.items():
        axes.plot([], [], "s", color=colour, label=label)
    _legend(figure, axes, len(colours))


def _leading_rows(result: Result) -> list[Row]:
    """Without workers one process does all the work, so its time divides into CPU and waiting."""
    rows = selection.rows(result)
    named = {row.contender.name for row in rows if row.mark or row.contender.role == "reader"}
    return [row for row in rows if not row.workers and row.contender.name in named]


def _time(result: Result) -> Figure | None:
    rows = _leading_rows(result)
    if not rows:
        return None
    figure, axes, places = _bar_chart(rows, "time for one sample")
    for row, top in zip(rows, places):
        for number, trial in enumerate(
            t for t in row.trials if selection.has_figure(t) and t.cache != "steady"
        ):
            total_s = 1 / trial.samples_per_s
            axes.barh(top + number, total_s, 0.85, color="#b9c6d6")
            axes.barh(top + number, min(total_s, trial.cpu_s_per_sample), 0.85, color=_LINES[0])
            _figure_beside(axes, total_s, top + number, f"{format_seconds(total_s)} {selection.cache(trial)}")
    axes.xaxis.set_major_formatter(lambda value, _: format_seconds(value) if value else "0")
    _key(figure, axes, {"CPU": _LINES[0], "waiting": "#b9c6d6"})
    return figure


def _bytes(result: Result) -> Figure | None:
    pairs = [
        (row, trial)
        for row in _leading_rows(result)
        for trial in row.trials
        if trial.cache == "cold" and trial.cache_check == "verified" and trial.disk_bytes_per_sample
    ]
    if not pairs:
        return None
    figure, axes, places = _bar_chart([row for row, _ in pairs], "bytes for one cold sample")
    colours = {"wanted": _LINES[2], "read from disk": _COLD}
    for (_, trial), top in zip(pairs, places):
        sizes = (trial.wanted_bytes_per_sample, trial.disk_bytes_per_sample or 0)
        for number, (size_bytes, colour) in enumerate(zip(sizes, colours.values())):
            axes.barh(top + number, size_bytes, 0.85, color=colour)
            _figure_beside(axes, size_bytes, top + number, format_bytes(size_bytes))
    axes.xaxis.set_major_formatter(lambda value, _: format_bytes(value) if value else "0")
    _key(figure, axes, colours)
    return figure
