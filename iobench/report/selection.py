"""Which figures a report may show, and which of them it shows first."""

from dataclasses import dataclass

from iobench.core.units import format_number
from iobench.results import Contender, CurvePoint, Result, Trial


@dataclass(frozen=True)
class Row:
    """One contender at one worker count."""

    contender: Contender
    workers: int
    trials: list[Trial]
    """Cold, steady, warm."""
    mark: str
    """`today`, `fix 2` or nothing."""


@dataclass(frozen=True)
class Series:
    """One contender at one worker count, against the dataset's size."""

    contender: str
    workers: int
    mark: str
    forecast: list[CurvePoint]
    measured: list[CurvePoint]


def has_figure(trial: Trial) -> bool:
    return trial.cache_check != "failed"


def is_unverified(trial: Trial) -> bool:
    return trial.cache == "cold" and trial.cache_check == "unverified"


def cache(trial: Trial) -> str:
    return f"{trial.cache}, unverified" if is_unverified(trial) else trial.cache


def rate(trial: Trial) -> str:
    value = format_number(trial.samples_per_s)
    if not has_figure(trial):
        return "no figure"
    if trial.is_slow:
        return f"under {value}" if trial.is_bound else f"{value} (1 sample)"
    if trial.is_screening:
        return f"{value}*"
    if len(trial.repeats) == 1:
        return f"{value} (1 round)"
    return f"{value} ({format_number(trial.low)}-{format_number(trial.high)})"


def trials_of(result: Result) -> list[Trial]:
    """A dropped contender may have returned wrong data, so its speed means nothing."""
    running = {contender.name for contender in result.contenders if not contender.dropped}
    return [trial for trial in result.trials if trial.contender in running]


def _marks(result: Result) -> dict[tuple[str, int], str]:
    marks = {(c.name, result.workload.workers): "today" for c in result.contenders if c.role == "baseline"}
    for number, fix in enumerate(result.verdict.steps, 1):
        marks[fix.after.contender, fix.after.workers] = f"fix {number}"
    return marks


def rows(result: Result, *, every_count: bool = False) -> list[Row]:
    """Each contender with its fewest workers, and what the verdict names. The ceiling comes last."""
    marks, trials, found = _marks(result), trials_of(result), []
    for contender in sorted(result.contenders, key=lambda contender: contender.role == "ceiling"):
        own = sorted((t for t in trials if t.contender == contender.name), key=lambda trial: trial.cache)
        counts = sorted({trial.workers for trial in own})
        for workers in counts:
            mark = marks.get((contender.name, workers), "")
            if every_count or mark or workers == counts[0] or contender.role == "ceiling":
                found.append(Row(contender, workers, [t for t in own if t.workers == workers], mark))
    return found


def series(result: Result) -> list[Series]:
    """What runs today, then the readers that the fixes name, or iobench's where they name none."""
    marks, trials = _marks(result), trials_of(result)
    failed = {(trial.contender, trial.workers, trial.cache) for trial in trials if not has_figure(trial)}
    names = dict.fromkeys(name for name, _ in marks)
    if len(names) < 2:
        names |= dict.fromkeys(c.name for c in result.contenders if c.role == "reader")
    running, found = {trial.contender for trial in trials}, []
    for name in filter(running.__contains__, names):
        points = sorted(
            (p for p in result.curve if p.contender == name and (name, p.workers, p.cache) not in failed),
            key=lambda point: point.dataset_bytes,
        )
        for workers in sorted({point.workers for point in points}):
            own = [point for point in points if point.workers == workers]
            forecast, measured = [p for p in own if not p.measured], [p for p in own if p.measured]
            found.append(Series(name, workers, marks.get((name, workers), ""), forecast, measured))
    return found
