"""A document in 80 columns. Prose is wrapped here; code is left whole, so that it can be pasted."""

import itertools
import textwrap

from rich.text import Text

from iobench.report import wording
from iobench.report.document import (
    QUESTION,
    WHY,
    Answer,
    Bar,
    Block,
    Document,
    Facts,
    Fixes,
    Notes,
    Paragraph,
    Table,
)
from iobench.report.escaping import printable, printable_python

WIDTH = 80
_BAR_WIDTH, _LEAST_NAME_WIDTH, _FACT_INDENT = 10, 14, 9
_EIGHTHS = " ▏▎▍▌▋▊▉"
_COLOURS = {"cold": "blue", "warm": "yellow", "steady": "green"}
ASCII_BARS = str.maketrans("█▉▊▋▌▍▎▏", "####||||")


def render(document: Document) -> Text:
    return Text("\n\n").join(Text("\n").join(lines) for lines in map(_lines, document.blocks) if lines)


def _lines(block: Block) -> list[Text]:
    match block:
        case Answer():
            return _prose(block.headline, QUESTION) + _prose(block.reason, WHY)
        case Paragraph():
            code = [Text(printable_python(block.python), "cyan")] if block.python else []
            return _prose(block.text, block.lead) + code
        case Fixes():
            return _fixes(block)
        case Table():
            return _prose("", block.title) + _table(block) + _prose(block.legend, style="dim")
        case Notes():
            return [line for note in block.notes for line in _prose(note, "-", indent=2)]
        case Facts():
            return [line for fact in block.facts for line in _fact(*fact)]
    return []


def _prose(text: str, lead: str = "", *, indent: int = 0, style: str = "") -> list[Text]:
    whole = printable(f"{lead} {text}".strip())
    wrapped = textwrap.wrap(whole, WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)
    lines = [Text(line, style) for line in wrapped]
    if lead:
        lines[0].stylize("bold", 0, len(lead))
    return lines


def _fixes(block: Fixes) -> list[Text]:
    lines = _prose(block.introduction, block.title)
    for number, fix in enumerate(block.fixes, 1):
        lines += _prose(f"{fix.title}: {wording.gain(fix)}", f"{number}.", indent=3)
        lines += [Text(snippet.text, "cyan") for snippet in wording.snippets(fix)]
        lines += _prose(" ".join(fix.details), style="dim")
    return lines


def _fact(title: str, text: str) -> list[Text]:
    lines = textwrap.wrap(printable(text), WIDTH - _FACT_INDENT, break_on_hyphens=False)
    titled = itertools.zip_longest([title], lines, fillvalue="")
    return [Text.assemble((name.ljust(_FACT_INDENT), "bold"), line) for name, line in titled]


def _bar(bar: Bar) -> Text:
    whole, rest = divmod(max(1, round(bar.share * _BAR_WIDTH * 8)), 8)
    blocks = "█" * (_BAR_WIDTH - 1) + ">" if bar.share > 1 else "█" * whole + _EIGHTHS[rest].strip()
    return Text(blocks, _COLOURS[bar.kind])


def _table(table: Table) -> list[Text]:
    def text(cell: str | Bar | None) -> Text:
        return _bar(cell) if isinstance(cell, Bar) else Text(printable(cell or ""))

    rows = [list(map(text, row)) for row in (table.titles, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    widths[0] = min(widths[0], max(_LEAST_NAME_WIDTH, WIDTH - sum(width + 2 for width in widths[1:])))
    lines = []
    for name, *cells in rows if any(table.titles) else rows[1:]:
        first, *others = textwrap.wrap(name.plain, widths[0], subsequent_indent=" ") or [""]
        line = Text(first.ljust(widths[0]), "dim" if name is rows[0][0] else "")
        for column, cell in enumerate(cells, 1):
            cell.align("left" if table.is_bars(column) else "right", widths[column])
            line += Text("  ") + cell
        line.rstrip()
        lines += [line, *map(Text, others)]
    return lines
