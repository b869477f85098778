from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from iobench.cli import flags
from iobench.cli.console import progress_bar, show
from iobench.errors import Error

if TYPE_CHECKING:
    from iobench.inspection import Summary

_MOST_LISTED = 5


def _shares(counts: Mapping[str, int]) -> str:
    total, common = sum(counts.values()), Counter(counts).most_common(_MOST_LISTED)
    if len(counts) == 1:
        return common[0][0]
    listed = [f"{name} ({f'{n / total:.0%}' if 100 * n >= total else '<1%'})" for name, n in common]
    return ", ".join(listed) + f" and {len(counts) - len(common):,} more" * (len(counts) > len(common))


def _facts(summary: "Summary") -> Iterator[tuple[str, str]]:
    from iobench.report.wording import shape
    from iobench.units import format_bytes, format_count, format_seconds

    infos, is_exact = summary.infos, summary.arrays_seen == summary.arrays
    about = "" if is_exact else "about "
    rows = f" (rows of {format_count(summary.arrays, 'array')})" * (summary.items != summary.arrays)
    yield "Items", f"{summary.items:,}{rows}"
    yield "Formats", ", ".join(f"{name} ({number:,})" for name, number in summary.formats.items())
    if not is_exact:
        yield "Sample", f"size to chunks are estimated from {summary.arrays_seen:,} random arrays"
    yield (
        "Size",
        f"{about}{format_bytes(summary.size_bytes)} on disk, {format_bytes(summary.data_bytes)} of values",
    )
    for ndim in sorted({len(info.shape) for info in infos}):
        axes = list(zip(*(info.shape for info in infos if len(info.shape) == ndim)))
        least, most = shape([min(axis) for axis in axes]), shape([max(axis) for axis in axes])
        typical = f", typically {shape(summary.typical.shape)}" * (len(summary.typical.shape) == ndim)
        yield "Shapes", least if least == most else f"{least} to {most}{typical}"
    yield "Dtypes", _shares(Counter(info.dtype.name for info in infos))
    if seconds := [info.shape[-1] / info.sample_rate for info in infos if info.sample_rate]:
        yield "Rates", _shares(Counter(f"{info.sample_rate:,} Hz" for info in infos if info.sample_rate))
        total = format_seconds(sum(seconds) * summary.arrays / summary.arrays_seen)
        yield (
            "Durations",
            f"{format_seconds(min(seconds))} to {format_seconds(max(seconds))}, {about}{total} in all",
        )
    layouts = {
        f"{shape(chunks) if chunks else 'unchunked'}{f' {codec}' if codec else ''}": number
        for (chunks, codec), number in summary.layouts.items()
    }
    seen = summary.layouts.total()
    yield "Chunks", _shares(layouts) + f" (in {seen} of the arrays)" * (seen < len(infos))
    yield from (("Note", caveat) for caveat in summary.caveats)


def command(
    path: flags.Source,
    check: Annotated[bool, typer.Option("--check", help="Read everything, and list what is broken.")] = False,
    jobs: flags.Jobs = None,
    pattern: flags.Pattern = None,
    root: flags.Root = None,
    column: flags.Column = None,
    rows: flags.Rows = False,
    dtype: flags.Dtype = None,
    shape: flags.Shape = None,
    offset: flags.Offset = None,
    order: flags.Order = None,
    unpack: flags.Unpack = False,
) -> None:
    """Summarise a dataset, or find its broken files."""
    options: Any = {name: value for name, value in locals().items() if name not in ("path", "check", "jobs")}
    from iobench.inspection import broken_items, summarise
    from iobench.reader import source_of
    from iobench.units import format_count

    source = source_of(path, options)
    facts, errors = [], []
    try:
        summary = summarise(source)
        facts, errors = list(_facts(summary)), summary.errors
    except Error:
        if not check:  # where no header can be read, the check still lists every file
            raise
    facts += [("Labels", ", ".join(source.catalog.labels))] if source.catalog.labels else []
    facts += [("Skipped", line) for line in source.skipped.lines()]
    if errors and not check:
        facts += [("Broken", error) for error in errors[:_MOST_LISTED]]
        facts.append(("Broken", f"{len(errors):,} by their headers; --check reads everything"))
    show(source.path)
    for title, text in facts:
        show(f"{title:<10} {text}")
    if check:
        with progress_bar() as progress:
            broken = sorted(broken_items(source, jobs, progress))
        for message in broken:
            show(f"{'Broken':<10} {message}")
        total = format_count(source.whole_arrays().count, "array")
        if broken:
            raise Error(f"{source.path}: {len(broken):,} of {total} cannot be read whole")
        show(f"{'Checked':<10} {total} read to the end; none is broken")
