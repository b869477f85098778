"""A result in 80 columns. Prose is wrapped here; code is left whole, so that it can be pasted."""

import itertools
import textwrap

from rich.text import Text

from iobench.core.units import format_bytes, format_count, format_seconds
from iobench.report import growth, selection, wording
from iobench.report.escaping import printable, printable_python
from iobench.report.selection import Row
from iobench.results import Fix, Result

WIDTH = 80
_BAR_WIDTH = 12
_EIGHTHS = " ▏▎▍▌▋▊▉"
_COLOURS = {"cold": "blue", "warm": "yellow"}
ASCII_BARS = str.maketrans("█▉▊▋▌▍▎▏", "####||||")


def render(result: Result, *, verbose: bool = False) -> Text:
    rows = selection.rows(result, every_count=verbose)
    sections = [
        *_answers(result),
        _changes(result),
        _workload(result),
        _table(result, rows),
        _curve(result),
        *(_detail(result, rows) if verbose else []),
        _notes(result, verbose),
    ]
    return joined(sections)


def joined(sections: list[list[Text]]) -> Text:
    return Text("\n\n").join(Text("\n").join(lines) for lines in sections if lines)


def prose(text: str, lead: str = "", *, indent: int = 0, style: str = "") -> list[Text]:
    whole = printable(f"{lead} {text}".strip())
    wrapped = textwrap.wrap(whole, WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)
    lines = [Text(line, style) for line in wrapped]
    if lead:
        lines[0].stylize("bold", 0, len(lead))
    return lines


def step_lines(number: int, step: Fix) -> list[Text]:
    lines = prose(f"{step.title}: {wording.gain(step)}", f"{number}.", indent=3)
    lines += [Text(snippet.text, "cyan") for snippet in wording.snippets(step)]
    return lines + prose(" ".join(step.details), style="dim")


def _answers(result: Result) -> list[list[Text]]:
    verdict, (problem, why, what_next) = result.verdict, wording.QUESTIONS
    steps = [step_lines(number, step) for number, step in enumerate(verdict.steps, 1)]
    if len(steps) > 1:
        opening = prose("Cheapest first; each gain is over the step before.", what_next)
    else:
        opening = prose("" if steps else wording.no_step(result), what_next)
        opening += [Text(printable_python(verdict.code), "cyan")] * bool(verdict.code)
    return [
        prose(verdict.headline, problem) + prose(verdict.reason, why),
        opening + (steps[0] if steps else []),
        *steps[1:],
    ]


def _changes(result: Result) -> list[Text]:
    lines = [
        Text(f"  {what:<17}{before:>9}" + (f"  ->  {after}" if after else ""))
        for what, before, after in wording.changes(result)
    ]
    return lines and prose("", wording.changes_basis(result)) + lines


def _workload(result: Result) -> list[Text]:
    lines = [Text.assemble(("Data     ", "bold"), printable(result.dataset.path))]
    lines += fact("", wording.dataset(result))
    for title, text in wording.workload(result.workload):
        lines += fact(title, text)
    return lines


def fact(title: str, text: str) -> list[Text]:
    lines = textwrap.wrap(printable(text), WIDTH - 9)
    return [Text.assemble((f"{'' if n else title:<9}", "bold"), line) for n, line in enumerate(lines)]


def bar(share: float, width: int = _BAR_WIDTH) -> str:
    if share > 1:
        return "█" * (width - 1) + ">"
    whole, rest = divmod(max(1, round(share * width * 8)), 8)
    return ("█" * whole + _EIGHTHS[rest].strip()).ljust(width)


def _table(result: Result, rows: list[Row]) -> list[Text]:
    trials = [trial for row in rows for trial in row.trials]
    contending = (t for row in rows if row.contender.role != "ceiling" for t in row.trials)
    most = max((trial.samples_per_s for trial in contending if selection.has_figure(trial)), default=1)
    rate_width = max([15, *(len(wording.rate(trial)) for trial in trials)])
    name_width = WIDTH - rate_width - _BAR_WIDTH - 19
    rates_title = "samples/s (90% interval)".ljust(_BAR_WIDTH + rate_width + 2)
    title = f"{'Measured on a sample':<{name_width}} wk      {rates_title}"
    lines = [Text(f"{title} on disk", "bold")] if rows else []
    for row in rows:
        name = printable(row.contender.name) + (f" [{row.mark.replace(' ', '_')}]" if row.mark else "")
        names = [
            line.replace("[step_", "[step ")
            for line in textwrap.wrap(name, name_width, subsequent_indent=" ")
        ]
        size = format_bytes(row.contender.size_bytes) if row.contender.size_bytes else ""
        for number, (part, trial) in enumerate(itertools.zip_longest(names, row.trials)):
            line = Text.assemble((f"{part or '':<{name_width}}", "bold" if row.mark else ""))
            if trial:
                blocks = bar(trial.samples_per_s / most) if selection.has_figure(trial) else ""
                doubt = "?" if selection.is_unverified(trial) else ""
                line.append(f"{'' if number else row.workers:>3} {trial.cache + doubt:<5}")
                line.append(f"{blocks:<{_BAR_WIDTH}}", _COLOURS[trial.cache])
                line.append(f" {wording.rate(trial):<{rate_width}}{'' if number else size:>9}")
            line.rstrip()
            lines.append(line)
    legend = "wk: workers. " * bool(rows) + "cold?: unverified. " * any(map(selection.is_unverified, trials))
    lines += prose(legend + wording.cold_status(result))
    return lines + [line for text in wording.dropped(result) for line in prose(text, indent=2)]


def _curve(result: Result) -> list[Text]:
    table = growth.table(result)
    if not table.rows:
        return []
    most = max(cell.rate for row in table.rows for cell in row.cells if cell)
    lines = prose("", "Samples/s as the dataset grows") + prose(table.legend, style="dim")
    lines.append(Text((" " * 9 + "".join(f"{printable(title)[:28]:<29}" for title in table.titles)).rstrip()))
    for row in table.rows:
        line = Text(f"{format_bytes(row.size_bytes):>8} ")
        for cell in row.cells:
            line.append(bar(cell.rate / most, 6) if cell else " " * 6, "" if row.is_measured else "dim")
            line.append(f" {cell.text if cell else '':<22}")
        line.append(row.note)
        line.rstrip()
        lines.append(line)
    return lines


def _detail(result: Result, rows: list[Row]) -> list[list[Text]]:
    def cells(first: str, others: list[str] | tuple[str, ...]) -> str:
        return f"{first:<19}" + "".join(f"{cell:>10}" for cell in others)

    costs = [Text(cells("Costs", wording.COST_TITLES), "bold")]
    for row in rows:
        costs += prose(wording.setup(row.contender.name, row.workers), indent=1)
        costs += [Text(cells(f"  {wording.cache(trial)}", wording.costs(trial))) for trial in row.trials]
    facts = result.dataset
    run = f"{format_seconds(result.duration_s)}, on {format_count(facts.sample_items, 'item')}"
    return [
        costs + prose(wording.COST_LEGEND) if rows else [],
        [line for text in wording.emulations(result) for line in prose(text, "Emulated:", indent=2)],
        fact("Machine", wording.machine(result))
        + fact("Versions", wording.versions(result))
        + fact("Run", f"{run} ({format_bytes(facts.sample_bytes)})"),
    ]


def _notes(result: Result, verbose: bool) -> list[Text]:
    caveats = wording.caveats(result, in_full=verbose)
    lines = [line for text in (*result.verdict.remarks, *caveats) for line in prose(text, "-", indent=2)]
    if not verbose:
        hidden = len(wording.caveats(result, in_full=True)) - len(caveats)
        more = f", the machine and {format_count(hidden, 'caveat')}" if hidden else " and the machine"
        lines += prose(f"--verbose adds latencies, bytes, CPU, all workers{more}.", style="dim")
    return lines
