"""The document of a profile."""

import os
from collections.abc import Iterator

from iobench.core.units import format_bytes, format_count, format_number, format_seconds
from iobench.report import wording
from iobench.report.document import Answer, Bar, Block, Document, Facts, Fixes, Notes, Paragraph, Table
from iobench.results.profile import Cost, Files, Profile

_PHASES = {
    "step": "training steps",
    "wait": "waiting for training batches",
    "validation": "validation",
    "validation_wait": "waiting for validation batches",
    "other": "checkpoints and logs",
}
_KINDS = {
    "function": "called by the loop",
    "queue": "a queue",
    "augmenter": "a queue",
    "loop": "the loop's own body",
    "keras": "through Keras",
}
_STEP_NOTES = {"model": "the model", "device": "device", "saving": "saving", "ranks": "other ranks"}
_MOST_STEP_ROWS, _LEAST_STEP_SHARE, _COSTLY_STEP_SHARE = 5, 0.02, 0.3
_MOST_ROWS, _LEAST_SHARE = 8, 0.01
_Line = list[str | Bar | None]


def document(profile: Profile, *, verbose: bool = False) -> Document:
    verdict = profile.verdict
    shows_loading = verbose or verdict.bottleneck != "none"
    blocks: list[Block | None] = [
        *(Paragraph(problem.text, "Mend this first:") for problem in profile.problems),
        Answer(verdict.headline, verdict.reason, verdict.bottleneck),
        _what_to_change(profile),
        _loading_lines(profile, verbose) if shows_loading else None,
        _step_lines(profile, verbose),
        _files(profile) if shows_loading else None,
        Notes("Worth knowing", list(_notes(profile))),
        Facts("Loader and machine", [*_facts(profile), *wording.machine_facts(profile.machine)]),
    ]
    return Document(profile.subject, list(filter(None, blocks)))


def _what_to_change(profile: Profile) -> Fixes | None:
    fixes = profile.verdict.steps
    measured, sentences = [fix for fix in fixes if fix.basis == "measured"], []
    if not measured:
        sentences.append("These gains could not be measured.")
    if len(measured) > 1:
        sentences.append("Each measured gain is over the fix before.")
    if profile.can_be_applied:
        sentences.append(
            "`iobench apply FILE COMMAND` trains with the measured fixes, from the FILE of --json."
        )
    return Fixes("What do I change?", " ".join(sentences), fixes) if fixes else None


def _line(file: str, line: int, name: str, share: float, seconds: float, note: str) -> _Line:
    label = f"{os.path.basename(file)}:{line} {name}" if file else name
    return [label, f"{share:.0%}", Bar(share, "warm"), format_seconds(seconds) if seconds else "", note]


def sample_s(profile: Profile, cost: Cost) -> float:
    return cost.seconds() / (
        profile.pipeline.batch_samples if profile.pipeline else profile.loader.batch_size or 1
    )


def _note(cost: Cost) -> str:
    waiting, resampling = (
        cost.seconds("wait", "idle") / cost.seconds(),
        cost.seconds("resample") / cost.seconds(),
    )
    if waiting > 0.15:
        return f"{waiting:.0%} waiting"
    return f"{resampling:.0%} resampling" if 0.25 < resampling < 0.9 else ""


def _loading_lines(profile: Profile, verbose: bool) -> Table | None:
    costs = profile.costs
    shown = costs if verbose else [cost for cost in costs[:_MOST_ROWS] if cost.share >= _LEAST_SHARE]
    rows = [_line(c.file, c.line, c.name, c.share, sample_s(profile, c), _note(c)) for c in shown]
    rest = costs[len(shown) :]
    if (rest_share := sum(cost.share for cost in rest)) >= _LEAST_SHARE:
        rows.append(_line("", 0, format_count(len(rest), "other line"), rest_share, 0, ""))
    return Table(["Line", "share", "", "each", ""], rows, "Where a sample's time goes") if rows else None


def _step_lines(profile: Profile, verbose: bool) -> Table | None:
    """They are shown where loading is not the problem, or where one of the script's own is costly."""
    costs = profile.step_costs
    is_costly = any(cost.kind in ("host", "saving") and cost.share >= _COSTLY_STEP_SHARE for cost in costs)
    if not (profile.loop and (verbose or is_costly or profile.verdict.bottleneck == "none")):
        return None
    if not verbose:
        costs = [cost for cost in costs if cost.share >= _LEAST_STEP_SHARE][:_MOST_STEP_ROWS]
    wall_s = profile.loop.wall_s or 0
    rows = [
        _line(c.file, c.line, c.name, c.share, c.share * wall_s, _STEP_NOTES.get(c.kind, "")) for c in costs
    ]
    return Table(["Line", "share", "", "each", ""], rows, "Where the step's time goes") if rows else None


def _reading(seen: Files) -> str:
    kind = "/".join(suffix.lstrip(".") for suffix in seen.suffixes if suffix)
    noun = "files" if seen.opened_per_sample > 1.05 else "file"
    opens = f"opens {format_number(seen.opened_per_sample)} {kind} {noun}"
    if seen.opened_per_sample < 0.2:
        opens = f"comes from {kind} files that stay open"
    used, read_bytes = format_bytes(seen.used_bytes_per_sample), seen.read_bytes_per_sample
    read_bytes = max(read_bytes, seen.disk_bytes_per_sample or 0)
    if read_bytes <= 0.005 * seen.used_bytes_per_sample:  # next to nothing is counted of a mapped file
        return f"A sample {opens}, and delivers {used}."
    return f"A sample {opens}, and reads {format_bytes(read_bytes)} to deliver {used}."


def _files(profile: Profile) -> Paragraph | None:
    if not (seen := profile.files):
        return Paragraph("No file was seen to be read.", "Files:") if profile.pipeline else None
    memory_bytes = profile.machine.cache_memory_bytes
    about, fit = ("over", "may fit") if seen.is_lower_bound else ("about", "fits")
    if seen.dataset_bytes > memory_bytes:
        fit = "outgrows"
    text = (
        f"{_reading(seen)} The dataset ({about} {format_bytes(seen.dataset_bytes)}) {fit} the cache "
        f"({format_bytes(memory_bytes)})."
    )
    if seen.cold_batch_s and seen.warm_batch_s:
        cold = "cold" if seen.cold_check == "verified" else "cold (unverified)"
        times = format_seconds(seen.cold_batch_s), format_seconds(seen.warm_batch_s)
        text += f" A batch takes {times[0]} {cold} and {times[1]} warm."
    elif seen.why_not_cold:
        text += f" Cold reads were not timed: {seen.why_not_cold}."
    return Paragraph(text, "Files:")


def _notes(profile: Profile) -> Iterator[str]:
    verdict = profile.verdict
    if verdict.no_gain:
        best = "the advice" if any(fix.basis == "measured" for fix in verdict.steps) else "today's settings"
        yield f"Tried too, and not surely better than {best}: {'; '.join(verdict.no_gain)}."
    yield from verdict.remarks
    yield from profile.caveats


def _loader(profile: Profile) -> Iterator[str]:
    facts, loop = profile.loader, profile.loop
    if facts.file:
        yield f"{os.path.basename(facts.file)}:{facts.line}"
    if facts.dataset:
        yield f"{facts.dataset} of {facts.samples:,}" if facts.samples else facts.dataset
    if facts.batch_size:
        yield f"batches of {facts.batch_size}" + (" (assumed)" if facts.kind == "dataset" else "")
    if not facts.has_gradients:
        yield "for validation"
    yield _KINDS.get(facts.kind) or wording.workers(facts.setup.workers)
    if facts.setup.persistent:
        yield "persistent"
    if loop:
        watched = f"{format_count(loop.steps, 'step')} watched"
        yield f"{watched} on {loop.ranks} ranks" if loop.ranks > 1 else watched


def _facts(profile: Profile) -> Iterator[tuple[str, str]]:
    yield "Loader", ", ".join(_loader(profile))
    shares = [f"{_PHASES[phase]} {share:.0%}" for phase, share in profile.phases.items() if share >= 0.005]
    if shares and profile.step_time_s is None:
        yield "Time", ", ".join(shares)
    for rank in profile.loop.each_rank if profile.loop else ():
        times = f"waits {format_seconds(rank.wait_s)}, and works {format_seconds(rank.compute_s)}"
        yield f"Rank {rank.rank}", f"{times} outside the backward pass"
