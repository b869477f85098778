"""The document of a run."""

from collections.abc import Iterator

from iobench.core.crops import Crop
from iobench.core.units import format_bytes, format_count, format_number, format_seconds
from iobench.report import growth, selection, wording
from iobench.report.document import (
    Answer,
    Bar,
    Block,
    Chart,
    Charts,
    Document,
    Facts,
    Fixes,
    Notes,
    Paragraph,
    Table,
)
from iobench.report.selection import Row
from iobench.results import CaveatKind, Outlook, Result, Trial, Workload

_WHAT_NEXT = "What do I run next?"
_MINOR_CAVEATS: tuple[CaveatKind, ...] = ("cold-unverified", "lower-caches", "masks")
_COST_TITLES = ("p50", "p95", "p99", "read", "CPU")


def document(result: Result, *, verbose: bool = False) -> Document:
    verdict, rows = result.verdict, selection.rows(result, every_count=verbose)
    blocks: list[Block | None] = [
        Answer(verdict.headline, verdict.reason, verdict.bottleneck),
        _what_next(result),
        _at_full_size(result),
        Charts(lambda: _charts(result)),
        _rates(result, rows),
        growth.table(result),
        _costs(result, rows) if verbose else None,
        Notes("Worth knowing", [*verdict.remarks, *_caveats(result, verbose)]),
        Facts("Workload and machine", list(_facts(result))),
    ]
    return Document(result.dataset.path, list(filter(None, blocks)))


def _charts(result: Result) -> list[Chart]:
    from iobench.report import charts  # matplotlib takes half a second to load

    return charts.draw(result)


def _what_next(result: Result) -> Block:
    verdict = result.verdict
    if len(verdict.steps) > 1:
        return Fixes(_WHAT_NEXT, "Cheapest first; each gain is over the fix before.", verdict.steps)
    if verdict.steps:
        return Fixes(_WHAT_NEXT, "", verdict.steps)
    if verdict.code:
        return Paragraph(
            "Mend your loader and run iobench again, or load with this:", _WHAT_NEXT, verdict.code
        )
    texts = {
        "none": "Nothing: keep the loader as it is.",
        "unknown": "Remove the cause above, and run iobench again.",
    }
    otherwise = "No change to the workers, the reader or the format was clearly faster."
    return Paragraph(texts.get(verdict.bottleneck, otherwise), _WHAT_NEXT)


def _figures(outlook: Outlook) -> dict[str, str]:
    more, less = ("", "") if outlook.measured else ("~", "~")
    if outlook.is_bound:
        more, less = ">", "<"
    rate = less + format_number(outlook.samples_per_s)
    if not outlook.measured and outlook.low and outlook.high:
        rate += f" ({format_number(outlook.low)}-{format_number(outlook.high)})"
    figures = {"Epoch": more + format_seconds(outlook.epoch_s), "Loader's samples/s": rate}
    if outlook.utilisation is not None and outlook.wait_s is not None:
        figures["Accelerator busy"] = f"{less}{outlook.utilisation:.0%}"
        figures["Waiting per step"] = more + format_seconds(outlook.wait_s) if outlook.wait_s > 0 else "none"
    return figures


def _at_full_size(result: Result) -> Table | None:
    if result.verdict.now is None:
        return None
    outlooks = {"today": result.verdict.now}
    if result.verdict.steps:
        outlooks["with the fixes"] = result.verdict.steps[-1].after
    columns = list(map(_figures, outlooks.values()))
    legend = []
    if not all(outlook.measured for outlook in outlooks.values()):
        legend.append("~ marks a forecast.")
    if result.workload.step_time_s is None:
        legend.append("An epoch is loading alone; --step-time adds your step.")
    rows = [[what, *(column[what] for column in columns)] for what in columns[0]]
    return Table(["At the full size", *outlooks], rows, legend=" ".join(legend))


def _cold_status(result: Result) -> str:
    checks = [trial.cache_check for trial in selection.trials_of(result) if trial.cache == "cold"]
    if not checks:
        return "No cold trials were run: every figure is from a warm cache."
    is_remote = result.storage and result.storage.is_remote
    meanings = {
        "verified": "verified" if is_remote else "verified (evicted and read from the storage)",
        "unverified": "unverified (evicted, but no read from the storage was seen; marked ?)",
        "failed": "failed (the data stayed cached, so there is no figure)",
    }
    counts = (f"{checks.count(check)} {text}" for check, text in meanings.items() if check in checks)
    return f"Cold trials: {'; '.join(counts)}."


def _cache(trial: Trial) -> str:
    return f"{trial.cache}?" if selection.is_unverified(trial) else trial.cache


def _rates(result: Result, rows: list[Row]) -> Block:
    if not rows:
        return Paragraph(_cold_status(result))
    trials = [trial for row in rows if row.contender.role != "ceiling" for trial in row.trials]
    most = max((trial.samples_per_s for trial in trials if selection.has_figure(trial)), default=1)
    lines: list[list[str | Bar | None]] = []
    for row in rows:
        name = f"{row.contender.name} [{row.mark}]" if row.mark else row.contender.name
        size = format_bytes(row.contender.size_bytes) if row.contender.size_bytes else ""
        workers = str(row.workers)
        for trial in row.trials:
            bar = Bar(trial.samples_per_s / most, trial.cache) if selection.has_figure(trial) else None
            lines.append([name, workers, _cache(trial), bar, selection.rate(trial), size])
            name = workers = size = ""
    legend = "wk: workers. Brackets hold a 90% interval."
    if any(trial.is_screening for trial in trials):
        legend += " * marks a short first look."
    if any(trial.cache == "steady" for trial in trials):
        legend += " steady: on the whole dataset."
    titles = ["Tried on a sample", "wk", "cache", "", "samples/s", "on disk"]
    return Table(titles, lines, legend=f"{legend} {_cold_status(result)}")


def _costs(result: Result, rows: list[Row]) -> Table | None:
    lines = []
    for row in rows:
        name = wording.setup(row.contender.name, row.workers)
        for trial in filter(selection.has_figure, row.trials):
            waits_s, read_bytes = (
                map(trial.batch_latency_s.get, _COST_TITLES[:3]),
                trial.disk_bytes_per_sample,
            )
            waits = ["-" if wait_s is None else format_seconds(wait_s) for wait_s in waits_s]
            read = "-" if read_bytes is None else format_bytes(read_bytes)
            lines.append([name, _cache(trial), *waits, read, format_seconds(trial.cpu_s_per_sample)])
            name = ""
    legend = (
        "p50 to p99: the wait for a batch. Bytes read from disk, and CPU: for one sample of "
        f"{format_bytes(result.workload.sample_bytes)}."
    )
    return Table(["Costs", "cache", *_COST_TITLES], lines, legend=legend, is_detail=True) if lines else None


def _caveats(result: Result, verbose: bool) -> Iterator[str]:
    yield from (f"Dropped {c.name}: {c.dropped}" for c in result.contenders if c.dropped)
    yield from (caveat.text for caveat in result.caveats if verbose or caveat.kind not in _MINOR_CAVEATS)


def _dataset(result: Result) -> str:
    facts, workload = result.dataset, result.workload
    items, stored = (
        format_count(facts.items, "item"),
        f"{format_bytes(facts.size_bytes)} of {', '.join(facts.formats)}",
    )
    if facts.fields > 1:
        items += f" of {facts.fields} fields"
    if facts.is_size_estimated:
        stored = f"about {stored}"
    if facts.sample_rates:
        stored += f" at {'/'.join(map(str, facts.sample_rates[:4]))} Hz"
    typically = "typically read as" if workload.sample_rate or workload.mono else "typically"
    return f"{items}, {stored}; {typically} {wording.shape(facts.typical_shape)} {'/'.join(facts.dtypes)}"


def _workload(load: Workload) -> dict[str, str]:
    parts = {
        "crop": "whole items" if load.crop == str(Crop()) else f"crop {load.crop}",
        "batch_size": f"batches of {load.batch_size:,}",
        "workers": wording.workers(load.workers),
        "baseline": f"read with {load.baseline}",
        "sampler": "shuffled" if load.sampler == "shuffle" else "drawn with replacement",
        "epoch_samples": f"{format_count(load.epoch_samples, 'sample')} an epoch",
        "memory_bytes": f"{format_bytes(load.memory_bytes)} of memory for caching",
    }
    if load.resize and load.crop == str(Crop()):
        del parts["crop"]
        parts = {"resize": f"random resized crops of {load.resize}", **parts}
    elif load.resize:
        parts = {"resize": f"resized to {load.resize}", **parts}
    if load.sample_rate:
        parts["sample_rate"] = f"resampled to {load.sample_rate:,} Hz"
    if load.mono:
        parts["mono"] = "mixed down to mono"
    if load.step_time_s:
        parts["step_time_s"] = (
            f"steps of {format_seconds(load.step_time_s)} on {format_count(load.gpus, 'GPU')}"
        )
    return parts


def _facts(result: Result) -> Iterator[tuple[str, str]]:
    facts, parts = result.dataset, _workload(result.workload)
    yield "Data", f"{facts.path}: {_dataset(result)}"
    for title, is_assumed in (("Given", False), ("Assumed", True)):
        if texts := [text for name, text in parts.items() if (name in result.workload.assumed) == is_assumed]:
            yield title, ", ".join(texts)
    for trial in result.emulations:
        yield "Emulated", f"{wording.setup(trial.contender, trial.workers)}: {trial.utilisation:.0%} busy"
    sample = f"{format_count(facts.sample_items, 'array')} ({format_bytes(facts.sample_bytes)} decoded)"
    yield "Run", f"{format_seconds(result.duration_s)}, on a sample of {sample}"
    yield from wording.machine_facts(result.machine)
