"""Whether `iobench profile` finds a planted cause, and whether its fixes deliver from a fresh start.

python -m benchmarks.planted_causes [--causes-only] [--publish] [SCRIPT ...]
"""

import argparse
import contextlib
import fnmatch
import json
import os
import re
import shlex
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import common
from benchmarks.planted import data, environments, running
from benchmarks.planted.cases import CASES, Case

SCRIPTS = Path(__file__).parent / "planted"
HEADER = ("Script", "Cause named", "Promised", "Patched", "Applied", "At most / by hand", "Samples", "Took")
NOISE = 0.05
TRAP_EPOCHS = 4
# Chance moves the number of distinct samples by a few percent; each trap cuts it by half or more.
LEAST_VARIETY = 0.8


@dataclass(frozen=True)
class Variant:
    """One way to start a script: unchanged, patched, applied or fixed by hand."""

    command: list[str]
    folder: Path
    log: Path
    is_fixed_by_hand: bool = False

    def run(self, **variables: object) -> str:
        return running.run(
            self.command, self.folder, self.log, PLANTED_FIXED=int(self.is_fixed_by_hand), **variables
        )

    def period_s(self, case: Case, seconds: float, settle_s: float) -> float:
        output = self.run(PLANTED_SECONDS=seconds, PLANTED_SETTLE=settle_s, PLANTED_CYCLE=case.cycle)
        lines = [line for line in output.splitlines() if line.startswith('{"period_s"')]
        if not lines:
            raise running.RunError(f"no period: see {self.log}")
        return float(json.loads(lines[0])["period_s"])

    def samples(self, case: Case) -> list[str]:
        log = self.folder / "samples.txt"
        log.unlink(missing_ok=True)
        self.run(PLANTED_LOG=log, PLANTED_STEPS=TRAP_EPOCHS * case.cycle)
        return log.read_text().splitlines()


@dataclass
class Outcome:
    case: Case
    bottleneck: str = "-"
    misses: list[str] = field(default_factory=list)
    promised: float | None = None
    at_most: float | None = None
    delivered: dict[str, float] = field(default_factory=dict)
    changed_by: list[str] | None = None  # None where samples were not compared
    failure: str = ""
    duration_s: float = 0

    def errors(self) -> dict[str, float]:
        if self.promised is None:
            return {}
        gains = {name: gain for name, gain in self.delivered.items() if name != "by hand"}
        return {name: abs(self.promised / gain - 1) for name, gain in gains.items()}

    def is_bound_exceeded(self) -> bool:
        return self.at_most is not None and self.delivered.get("by hand", 0) > self.at_most * (1 + NOISE)

    def row(self) -> tuple[str, ...]:
        cause, bound, samples = self.bottleneck, "-", "-"
        if self.misses:
            cause += f" (missed: {'; '.join(self.misses)})"
        if self.failure:
            cause += f" (failed: {self.failure})"
        if self.at_most:
            bound = f"{times(self.at_most)} / {times(self.delivered.get('by hand'))}"
        if self.is_bound_exceeded():
            bound += ", exceeded"
        if self.changed_by is not None:
            samples = f"changed: {', '.join(self.changed_by)}" if self.changed_by else "same"
        gains = (self.promised, self.delivered.get("patched"), self.delivered.get("applied"))
        return self.case.name, cause, *map(times, gains), bound, samples, f"{self.duration_s:.0f} s"


def times(gain: float | None) -> str:
    return f"{gain:.2f}x" if gain else "-"


def misses(case: Case, result: dict[str, Any], report: str) -> list[str]:
    found = []
    if result["verdict"]["bottleneck"] not in case.bottlenecks.split():
        found.append(" or ".join(case.bottlenecks.split()))
    advice = [problem["text"] for problem in result["problems"]]
    advice += [text for step in result["verdict"]["steps"] for text in step.values() if isinstance(text, str)]
    advice += [text for step in result["verdict"]["steps"] for text in step["details"]]
    advice += [remark for remark in result["verdict"]["remarks"] if remark.startswith("Not tried")]
    phases = {name: share for name, share in result["phases"].items() if name != "step"}
    for place, pattern, text in (
        ("first cost", case.cost, running.first_name(result, "costs")),
        ("first step cost", case.step_cost, running.first_name(result, "step_costs")),
        ("advice", case.advice, "\n".join(advice)),
        ("report", case.report, report),
        ("largest phase", case.phase, max(phases, key=phases.__getitem__, default="")),
    ):
        # A script's name often gives its cause away.
        if not re.search(pattern, text.replace(f"{case.name}.", ""), re.IGNORECASE):
            found.append(f"{place} {pattern.replace('|', ' or ')}")
    return found


def items_by_epoch(samples: list[str]) -> list[Counter[str]]:
    items, length = [line.split()[0] for line in samples], len(samples) // TRAP_EPOCHS
    return [Counter(items[start : start + length]) for start in range(0, len(items), length)]


def stayed_right(case: Case, today: list[str], samples: list[str]) -> bool:
    """A sample is a line of checksums, of which the first is its index's."""
    if items_by_epoch(samples) != items_by_epoch(today):
        return False
    if case.keeps == "values":
        return Counter(samples) == Counter(today)
    old_fields, fields = (zip(*map(str.split, lines)) for lines in (today, samples))
    return all(len(set(new)) >= LEAST_VARIETY * len(set(old)) for old, new in zip(old_fields, fields))


def were_proper(case: Case, today: list[str], profiled: list[str]) -> bool:
    """Whether the model got only samples of today's while it was profiled, each about as often."""
    if case.keeps == "values" and not set(profiled) <= set(today):
        return False
    usual, seen = (Counter(line.split()[0] for line in lines) for lines in (today, profiled))
    counts = [seen[item] for item in usual]
    return seen.keys() <= usual.keys() and max(counts) - min(counts) <= max(usual.values()) / TRAP_EPOCHS


def copied(folder: Path) -> Path:
    shutil.copytree(SCRIPTS, folder, ignore=shutil.ignore_patterns("__pycache__"))
    running.run(["git", "init", "-q"], folder, Path(os.devnull))
    return folder


def fixed_variants(outcome: Outcome, today: Variant, kept: Path) -> dict[str, Variant]:
    variants, patch = {}, kept.with_suffix(".patch")
    if outcome.promised:
        command = [*running.IOBENCH, "apply", str(kept.with_suffix(".json")), *today.command]
        variants["applied"] = Variant(command, today.folder, today.log)
    if outcome.promised and patch.exists() and patch.stat().st_size:
        folder = copied(today.folder.with_name("patched"))
        running.run(["git", "apply", patch], folder, today.log)
        variants["patched"] = Variant(today.command, folder, today.log)
    if outcome.at_most and outcome.case.has_hand_fix:
        variants["by hand"] = Variant(today.command, today.folder, today.log, is_fixed_by_hand=True)
    return variants


def gains(
    case: Case, today: Variant, fixed: dict[str, Variant], caches: bool, options: argparse.Namespace
) -> dict[str, float]:
    for variant in fixed.values():
        if caches and not variant.is_fixed_by_hand:
            variant.period_s(case, options.fill, 0)
    order, rounds = list({"today": today, **fixed}.items()), []
    for _ in range(options.rounds):
        rounds.append(
            {name: variant.period_s(case, options.seconds, options.settle) for name, variant in order}
        )
        order.reverse()
    return {name: statistics.median(periods["today"] / periods[name] for periods in rounds) for name in fixed}


def examine(outcome: Outcome, scratch: Path, options: argparse.Namespace) -> None:
    case, kept = outcome.case, options.keep / outcome.case.name
    command = [word.format(name=case.name, envs=options.envs) for word in shlex.split(case.command)]
    today = Variant(command, copied(scratch / "unchanged"), kept.with_suffix(".log"))
    profiled = scratch / "profiled.txt"
    logging = {"PLANTED_LOG": profiled} if case.keeps and options.log_profiled else {}
    result, report = running.profile(command, today.folder, kept, options.budget, **logging)
    outcome.bottleneck, outcome.duration_s = result["verdict"]["bottleneck"], result["duration_s"]
    outcome.misses = misses(case, result, report)
    if measured := running.steps_of(result, "measured"):
        outcome.promised = measured[-1]["total_speedup"]
    outcome.at_most = max(
        (step["total_speedup"] for step in running.steps_of(result, "at_most")), default=None
    )
    if options.causes_only:
        return
    if fixed := fixed_variants(outcome, today, kept):
        outcome.delivered = gains(case, today, fixed, bool((result["advised"] or {}).get("cached")), options)
    if case.keeps:
        samples = today.samples(case)
        outcome.changed_by = [
            name for name in fixed if not stayed_right(case, samples, fixed[name].samples(case))
        ]
        if logging and not were_proper(case, samples, profiled.read_text().splitlines()):
            outcome.changed_by.append("profiled")


def measure(case: Case, folder: Path, options: argparse.Namespace) -> Outcome:
    outcome = Outcome(case)
    environments.prepare(case.command, options.envs)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="planted-")))
        if case.needs_mount:
            stack.enter_context(common.slow_mount("busy", folder / "records", folder / "busy"))
        try:
            examine(outcome, scratch, options)
        except running.RunError as error:
            outcome.failure = str(error)
    print(*outcome.row(), sep=" | ", flush=True)
    return outcome


def summary(outcomes: list[Outcome]) -> str:
    named = sum(not (outcome.misses or outcome.failure) for outcome in outcomes)
    sentences = [f"The cause was named in {named} of {len(outcomes)} scripts."]
    errors = {f"{o.case.name}, {name}": error for o in outcomes for name, error in o.errors().items()}
    if errors:
        worst, median = max(errors, key=errors.__getitem__), statistics.median(errors.values())
        sentences.append(
            f"Over {len(errors)} delivered gains, the promise was off by a median of {median:.1%}, "
            f"and by {errors[worst]:.1%} at worst ({worst})."
        )
    if bounded := [outcome for outcome in outcomes if "by hand" in outcome.delivered]:
        exceeded = sum(outcome.is_bound_exceeded() for outcome in bounded)
        sentences.append(f"A fix by hand beat its bound by over {NOISE:.0%} in {exceeded} of {len(bounded)}.")
    if traps := [outcome for outcome in outcomes if outcome.changed_by is not None]:
        changed = sum(bool(outcome.changed_by) for outcome in traps)
        sentences.append(f"Samples changed in {changed} of {len(traps)} traps.")
    return " ".join(sentences)


def parse() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scripts", nargs="*", default=["*"], help="names or patterns, such as 'trap_*'")
    parser.add_argument("--causes-only", action="store_true", help="profile, but do not run the fixes")
    parser.add_argument("--budget", help="passed to `iobench profile`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="measured in each run")
    parser.add_argument("--settle", type=float, default=2, help="seconds discarded in each run")
    parser.add_argument(
        "--fill", type=float, default=10, help="seconds that a fix first gets to fill a cache"
    )
    parser.add_argument(
        "--log-profiled", action="store_true", help="also check a trap's samples under `profile`"
    )
    parser.add_argument("--envs", type=Path, help="where the other Python environments are, or get made")
    parser.add_argument("--keep", type=Path, help="where results, reports, patches and logs stay")
    parser.add_argument("--publish", action="store_true", help="put the table in benchmarks/README.md")
    options, names = parser.parse_args(), [case.name for case in CASES]
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    chosen = set()
    for pattern in options.scripts:
        chosen.update(fnmatch.filter(names, pattern) or parser.error(f"no script matches {pattern}"))
    return options, [case for case in CASES if case.name in chosen]


def main() -> None:
    options, cases = parse()
    options.keep = (options.keep or Path(tempfile.mkdtemp(prefix="planted-results-"))).resolve()
    options.keep.mkdir(parents=True, exist_ok=True)
    print(f"Results are kept in {options.keep}", file=sys.stderr)
    with common.data_folder() as root:
        options.envs = (options.envs or root / "envs").resolve()
        folder = common.made(root.resolve() / "planted", data.write)
        os.environ["PLANTED_DATA"] = str(folder)
        print(*HEADER, sep=" | ")
        outcomes = [measure(case, folder, options) for case in cases]
        table = common.table(HEADER, [outcome.row() for outcome in outcomes])
        text = f"{table}\n\n{summary(outcomes)}\n\n{common.machine(root, 'torch')}"
        common.publish("planted", text, write=options.publish)


if __name__ == "__main__":
    main()
