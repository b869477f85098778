import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from iobench.cli import flags
from iobench.cli.console import progress_bar, show
from iobench.core.errors import Error, OutageError, TruncatedWarning

if TYPE_CHECKING:
    from iobench.core.items import Info
    from iobench.survey.summary import Survey

_MOST_LISTED = 5
_MOST_ITEMS, _MOST_S, _MOST_LAYOUTS = 2000, 2.0, 32


def _shares(counts: Mapping[str, int]) -> str:
    total, common = sum(counts.values()), Counter(counts).most_common(_MOST_LISTED)
    if len(counts) == 1:
        return common[0][0]
    listed = [f"{name} ({f'{n / total:.0%}' if 100 * n >= total else '<1%'})" for name, n in common]
    text = ", ".join(listed)
    if len(counts) > len(common):
        text += f" and {len(counts) - len(common):,} more"
    return text


def _shapes(infos: list["Info"]) -> Iterator[str]:
    from iobench.report.wording import shape

    for ndim in sorted({len(info.shape) for info in infos}):
        alike = sorted((info for info in infos if len(info.shape) == ndim), key=lambda info: info.size_bytes)
        axes = list(zip(*(info.shape for info in alike)))
        least, most = shape([min(axis) for axis in axes]), shape([max(axis) for axis in axes])
        yield (
            least if least == most else f"{least} to {most}, typically {shape(alike[len(alike) // 2].shape)}"
        )


def _fields(survey: "Survey") -> Iterator[tuple[str, str]]:
    """Say what a Dataset makes of members with one stem, or of the tensors of one file."""
    from iobench.sources.conventions import member_fields

    try:
        samples, fields = member_fields(survey.arrays.catalog.labels, survey.source.path) or ([], {})
    except Error as error:
        yield "Note", str(error)
        return
    if not fields:
        return
    yield "Samples", f"{len(samples):,}, each of {len(fields):,} items"
    info_at = dict(zip(survey.positions.tolist(), survey.item_infos()))
    for name, positions in list(fields.items())[:_MOST_LISTED]:
        if infos := [info_at[position] for position in positions.tolist() if position in info_at]:
            dtypes = _shares(Counter(info.dtype.name for info in infos))
            yield "Field", f"{name}: {' or '.join(_shapes(infos))}, {dtypes}"


def _facts(survey: "Survey") -> Iterator[tuple[str, str]]:
    from iobench.core.units import format_bytes, format_count, format_seconds
    from iobench.report.wording import shape

    infos, items, arrays = survey.item_infos(), survey.source.count, survey.arrays.count
    about = "" if survey.scale == 1 else "about "
    count = f"{items:,}"
    if items != arrays:
        count += f" (rows of {format_count(arrays, 'array')})"
    yield "Items", count
    yield "Formats", ", ".join(f"{name} ({number:,})" for name, number in survey.formats.items())
    if about:
        yield "Sample", f"size to chunks are estimated from {round(arrays / survey.scale):,} random arrays"
    on_disk, of_values = format_bytes(survey.size_on_disk_bytes), format_bytes(survey.data_bytes)
    yield (
        "Size",
        f"{about}{on_disk} {'stored' if survey.source.fs.is_remote else 'on disk'}, {of_values} of values",
    )
    fields = list(_fields(survey))
    yield from fields
    if not any(title == "Field" for title, _ in fields):
        yield from (("Shapes", shapes) for shapes in _shapes(infos))
        yield "Dtypes", _shares(Counter(info.dtype.name for info in infos))
    if seconds := [info.shape[-1] / info.sample_rate for info in infos if info.sample_rate]:
        yield "Rates", _shares(Counter(f"{info.sample_rate:,} Hz" for info in infos if info.sample_rate))
        total = format_seconds(sum(seconds) * survey.scale)
        yield (
            "Durations",
            f"{format_seconds(min(seconds))} to {format_seconds(max(seconds))}, {about}{total} in all",
        )
    described = survey.arrays.describe(survey.positions[:_MOST_LAYOUTS].tolist())
    layouts = Counter(
        f"{shape(array.chunks) if array.chunks else 'unchunked'}{f' {array.codec}' if array.codec else ''}"
        for array in described
    )
    chunks = _shares(layouts)
    if layouts.total() < len(infos):
        chunks += f" (of {layouts.total()} arrays that were looked at)"
    yield "Chunks", chunks
    if any(array.encoding.is_bfloat16 for array in described):
        yield "Note", "bfloat16 is counted as float32, which a reader gives; a Dataset gives bfloat16"


def command(
    path: flags.Source,
    check: Annotated[bool, typer.Option("--check", help="Read everything, and list what is broken.")] = False,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    pattern: flags.Pattern = None,
    root: flags.Root = None,
    column: flags.Column = None,
    rows: flags.Rows = False,
    dtype: flags.Dtype = None,
    shape: flags.Shape = None,
    offset: flags.Offset = None,
    order: flags.Order = None,
    unpack: flags.Unpack = None,
    kinds: flags.Kinds = None,
    exclude: flags.Exclude = None,
    split: flags.Split = None,
    segments: flags.Segments = None,
    storage_options: flags.StorageOptions = None,
) -> None:
    """Summarise a dataset, or find its broken files."""
    options: Any = {
        name: value for name, value in locals().items() if name not in ("path", "check", "jobs", "scheduler")
    }
    from iobench.core.units import format_count
    from iobench.formats.base import FIELD, SAMPLE
    from iobench.reading.source import Source
    from iobench.sources.accounting import refusal, refuse_unserved, unserved
    from iobench.sources.options import SourceOptions
    from iobench.survey.checking import broken_items
    from iobench.survey.summary import Survey

    source = Source.servable_part(path, SourceOptions.parse(options))
    facts, errors = [], []
    try:
        with warnings.catch_warnings(action="ignore", category=TruncatedWarning):
            survey = Survey.at_random(source, _MOST_ITEMS, _MOST_S)
            facts, errors = list(_facts(survey)), list(survey.errors.values())
    except Error as error:
        # Where no header can be read, the check still lists every file.
        if not check or isinstance(error, OutageError):
            raise
    labels = [name for name in source.catalog.labels if name not in (SAMPLE, FIELD)]
    if labels:
        facts.append(("Labels", ", ".join(labels)))
    facts += [("Skipped", line) for line in source.skipped.lines()]
    left_out = unserved(source.skipped, source.options)
    facts += [("Unserved", f"{key}: {left_out[key]}") for key in list(left_out)[:_MOST_LISTED]]
    if left_out:
        facts.append(("Refused", refusal(left_out)))
    if errors and not check:
        facts += [("Broken", error) for error in errors[:_MOST_LISTED]]
        facts.append(("Broken", f"{len(errors):,} by their headers; --check reads everything"))
    show(source.path)
    for title, text in facts:
        show(f"{title:<10} {text}")
    if check:
        with progress_bar() as progress:
            broken = sorted(broken_items(source, jobs, progress, scheduler))
        for message in broken:
            show(f"{'Broken':<10} {message}")
        total = format_count(source.whole_arrays().count, "array")
        if broken:
            raise Error(f"{source.path}: {len(broken):,} of {total} cannot be read whole")
        refuse_unserved(source.path, source.skipped, source.options)
        show(f"{'Checked':<10} {total} read to the end; none is broken")
