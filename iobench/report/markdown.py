"""A short block for a bug report, with no user name, host name or absolute path."""

import re
from collections.abc import Callable, Iterator, Sequence

from iobench.core.units import format_bytes
from iobench.report import selection, wording
from iobench.report.anonymity import Anonymiser
from iobench.report.escaping import printable
from iobench.results import Fix, Result

_MARKUP = re.compile(r"[\\`*_\[\]<>|$&~#@]")


def _fenced(step: Fix, anonymiser: Anonymiser) -> list[str]:
    clean = anonymiser.shell if step.is_shell else anonymiser.python
    shared = step.model_copy(update={"command": clean(step.command), "code": anonymiser.python(step.code)})
    blocks = []
    for language, code in wording.snippets(shared):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        blocks.append(f"{fence}{language}\n{code}\n{fence}")
    return blocks


def escaper(anonymiser: Anonymiser) -> Callable[[str], str]:
    return lambda words: _MARKUP.sub(r"\\\g<0>", printable(anonymiser.prose(words)))


def steps(fixes: Sequence[Fix], anonymiser: Anonymiser) -> Iterator[str]:
    for number, step in enumerate(fixes, 1):
        yield f"**Step {number}.** {escaper(anonymiser)(step.title)}: {wording.gain(step)}"
        yield from _fenced(step, anonymiser)


def render(result: Result) -> str:
    verdict, anonymiser = result.verdict, Anonymiser(result, result.dataset.path, result.verdict.steps)
    text = escaper(anonymiser)
    blocks = [f"**{text(verdict.headline)}** {text(verdict.reason)}", *steps(verdict.steps, anonymiser)]
    if changes := wording.changes(result):
        figures = (
            f"{what.lower()} {before}{f' to {after}' if after else ''}" for what, before, after in changes
        )
        blocks.append(text(f"{wording.changes_basis(result)}: {', '.join(figures)}."))
    table = [
        "| Measured on a sample | Workers | Cold samples/s | Warm samples/s | On disk |",
        "|---|--:|--:|--:|--:|",
    ]
    for row in selection.rows(result):
        rates = {t.cache: wording.rate(t) + ", unverified" * selection.is_unverified(t) for t in row.trials}
        name = text(row.contender.name) + (f" **({row.mark})**" if row.mark else "")
        size = format_bytes(row.contender.size_bytes) if row.contender.size_bytes else ""
        table.append(
            f"| {name} | {row.workers} | {rates.get('cold', '')} | {rates.get('warm', '')} | {size} |"
        )
    facts = [
        f"Intervals are 90%. {wording.cold_status(result)}",
        f"Data: {wording.dataset(result)}",
        *(f"{title}: {parts}" for title, parts in wording.workload(result.workload)),
        f"Machine: {wording.machine(result)}",
        f"Versions: {wording.versions(result)}",
        *wording.dropped(result),
        *(f"Caveat: {caveat}" for caveat in wording.caveats(result, in_full=False)),
    ]
    blocks += ["\n".join(table), "\n".join(f"- {text(fact)}" for fact in facts)]
    return "\n\n".join(blocks) + "\n"
