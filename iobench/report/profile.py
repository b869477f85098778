"""A profile as text, Markdown and CSV, and the sentences that those share with its page."""

import os
from typing import NamedTuple

from rich.text import Text

from iobench.core.units import format_bytes, format_count, format_number, format_seconds
from iobench.report import markdown, spreadsheet, terminal, wording
from iobench.report.anonymity import Anonymiser
from iobench.report.escaping import printable
from iobench.results.profile import Cost, Profile

TITLES = ("Where a sample's time goes", "Files", "What do I change?")
_MOST_ROWS, _LEAST_SHARE = 8, 0.01
_AROUND = ("collate", "hand-over", "start")


class Line(NamedTuple):
    place: str
    name: str
    share: float
    each: str
    note: str


def _line(profile: Profile, cost: Cost) -> Line:
    samples = profile.pipeline.batch_samples if profile.pipeline else 1
    waiting = cost.seconds("wait", "idle") / cost.seconds()
    note = "waiting" if waiting > 0.9 else f"{waiting:.0%} waiting" if waiting > 0.15 else ""
    if not note and cost.seconds("resample") > cost.seconds() / 4 and "resampl" not in cost.name.lower():
        note = f"{cost.seconds('resample') / cost.seconds():.0%} resampling"
    place = f"{os.path.basename(cost.file)}:{cost.line}" if cost.file else ""
    return Line(place, cost.name, cost.share, format_seconds(cost.seconds() / samples), note)


def lines(profile: Profile, *, verbose: bool = False) -> list[Line]:
    """What torch does around the dataset is shown however little it costs."""
    if profile.verdict.bottleneck == "none" and not verbose:
        return []
    own = [cost for cost in profile.costs if cost.seconds(*_AROUND) < cost.seconds() / 2 or cost.share > 0.1]  # type: ignore[arg-type]
    rest = [cost for place, cost in enumerate(own) if place >= _MOST_ROWS or cost.share < _LEAST_SHARE]
    rest = rest if len(rest) > 1 and not verbose else []
    shown = [_line(profile, cost) for cost in profile.costs if cost not in rest]
    others = [Line("", f"{len(rest)} other lines", sum(cost.share for cost in rest), "", "")] * bool(rest)
    return shown + others


def files(profile: Profile, *, verbose: bool = False) -> str:
    if profile.verdict.bottleneck == "none" and not verbose:
        return ""
    if not (seen := profile.files):
        return "No file was seen to be read." * bool(profile.costs)
    kind = "/".join(suffix.lstrip(".") for suffix in seen.suffixes if suffix)
    ways = [
        f"opens {format_number(seen.opened_per_sample)} {kind} file{'s' * (seen.opened_per_sample > 1.05)}"
    ]
    if seen.opened_per_sample < 0.2:
        ways = [f"comes from {kind} files that stay open"]
    used = format_bytes(seen.used_bytes_per_sample)
    read_bytes = max(seen.read_bytes_per_sample, seen.disk_bytes_per_sample or 0)
    # Next to nothing is counted of a file that is mapped into memory.
    is_counted = read_bytes > 0.005 * seen.used_bytes_per_sample
    ways.append(f"reads {format_bytes(read_bytes)} to deliver {used}" if is_counted else f"delivers {used}")
    memory_bytes = profile.machine.cache_memory_bytes
    fit = "outgrows" if seen.dataset_bytes > memory_bytes else "may fit" if seen.is_lower_bound else "fits"
    text = (
        f"A sample {', and '.join(ways)}. The dataset ({'over' if seen.is_lower_bound else 'about'} "
        f"{format_bytes(seen.dataset_bytes)}) {fit} the cache ({format_bytes(memory_bytes)})."
    )
    if seen.cold_batch_s and seen.warm_batch_s:
        text += (
            f" A batch takes {format_seconds(seen.cold_batch_s)} cold"
            f"{' (unverified)' * (seen.cold_check != 'verified')} "
            f"and {format_seconds(seen.warm_batch_s)} warm."
        )
    elif seen.why_not_cold:
        text += f" Cold reads were not timed: {seen.why_not_cold}."
    return text


def loader(profile: Profile) -> str:
    facts, loop = profile.loader, profile.loop
    parts = [
        f"{os.path.basename(facts.file)}:{facts.line}" * bool(facts.file),
        facts.dataset + (f" of {facts.samples:,}" if facts.samples else ""),
        f"batches of {facts.batch_size}{' (assumed)' * (facts.kind == 'dataset')}" * bool(facts.batch_size),
        wording.workers(facts.setup.workers) + " (persistent)" * facts.setup.persistent,
        f"{format_count(loop.steps, 'step')} watched" + f" on {loop.ranks} ranks" * (loop.ranks > 1)
        if loop
        else "",
    ]
    return ", ".join(filter(None, parts))


def what_to_change(profile: Profile) -> str:
    verdict = profile.verdict
    if verdict.bottleneck in ("none", "unknown") or not profile.trials:
        return ""
    if not verdict.steps:
        return "Nothing that was tried clearly helps."
    basis = "Gains are of loading alone. " * (not profile.step_s)
    return basis + "Cheapest first" + "; each gain is over the step before" * (len(verdict.steps) > 1) + "."


def notes(profile: Profile) -> list[str]:
    verdict = profile.verdict
    best = "the advice" if any(step.action != "code" for step in verdict.steps) else "today's settings"
    tried = [f"Tried too, and not surely better than {best}: {'; '.join(verdict.no_gain)}."]
    tried *= bool(verdict.no_gain)
    return [*tried, *verdict.remarks, *profile.caveats]


def to_text(profile: Profile, *, verbose: bool = False) -> Text:
    verdict, prose, shown = profile.verdict, terminal.prose, lines(profile, verbose=verbose)
    table = []
    width = max([0, *(len(line.place) for line in shown)])
    for line in shown:
        name = line.name if width + len(line.name) < 46 else line.name.split(": ", 1)[-1]
        label = printable(f"{line.place:<{width}} {name}")
        label = label if len(label) <= 46 else f"{label[:43]}..."
        row = Text(f"  {label:<46}{line.share:>5.0%}{line.each:>9}  ")
        row.append(*((line.note, "blue") if line.note else (terminal.bar(line.share).rstrip(), "yellow")))
        table.append(row)
    change = what_to_change(profile)
    steps = [
        line for number, step in enumerate(verdict.steps, 1) for line in terminal.step_lines(number, step)
    ]
    facts = terminal.fact("Loader", loader(profile))
    if verbose:
        facts += terminal.fact("Machine", wording.machine(profile)) + terminal.fact(
            "Versions", wording.versions(profile)
        )
    sections = [
        prose(verdict.headline, wording.QUESTIONS[0])
        + prose(verdict.reason, wording.QUESTIONS[1] * bool(shown)),
        table and prose("", TITLES[0]) + table,
        prose(text, f"{TITLES[1]}:") if (text := files(profile, verbose=verbose)) else [],
        (prose(change, TITLES[2]) if change else []) + steps,
        [line for note in notes(profile) for line in prose(note, "-", indent=2)] + facts,
    ]
    return terminal.joined(sections)


def to_markdown(profile: Profile) -> str:
    anonymiser = Anonymiser(profile, profile.files.folder if profile.files else "", profile.verdict.steps)
    verdict, text = profile.verdict, markdown.escaper(anonymiser)
    table = [f"| {TITLES[0]} | Share | Each | |", "|---|--:|--:|---|"]
    table += [
        f"| {text(f'{line.place} {line.name}'.strip())} | {line.share:.0%} | {line.each} | {line.note} |"
        for line in lines(profile)
    ]
    facts = [
        *notes(profile),
        f"Loader: {loader(profile)}",
        f"Machine: {wording.machine(profile)}",
        f"Versions: {wording.versions(profile)}",
    ]
    blocks = [
        f"**{text(f'{wording.QUESTIONS[0]} {verdict.headline}')}** {text(verdict.reason)}",
        "\n".join(table) * (len(table) > 2),
        text(files(profile)),
        text(what_to_change(profile)),
        *markdown.steps(verdict.steps, anonymiser),
        "\n".join(f"- {text(fact)}" for fact in facts),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_csv(profile: Profile) -> str:
    rows = [(c.file, c.line, c.name, c.share, c.waiting, c.seconds()) for c in profile.costs]
    return spreadsheet.table([("file", "line", "name", "share", "waiting", "batch_s"), *rows])
