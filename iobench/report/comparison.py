"""What changed between two results, beyond the noise of their rounds."""

import functools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import stats

from iobench.core.errors import UsageError
from iobench.core.intervals import TRIMMED, Estimate, typical
from iobench.core.units import format_count, format_number, format_seconds
from iobench.report import selection, wording
from iobench.report.escaping import printable
from iobench.report.profile import sample_s
from iobench.results import Record, Result, Trial
from iobench.results.profile import Profile

LEAST_ROUNDS = 3
# A result has some twenty trials: at 90%, two would seem to change in every comparison.
_CONFIDENCE = 0.99
# Free memory moves between any two runs.
_MEMORY_TOLERANCE = 0.2
_DATASET_FIELDS = ("items", "size_bytes", "formats", "dtypes", "typical_shape", "chunks")


class Speed(NamedTuple):
    name: str
    samples_per_s: float
    rounds: list[float]


@dataclass(frozen=True)
class Difference:
    before: Speed
    after: Speed

    @functools.cached_property
    def ratio(self) -> Estimate | None:
        """After over before; `None` with too few rounds to know the noise."""
        return _ratio(self.before.rounds, self.after.rounds)

    @property
    def is_change(self) -> bool:
        return self.ratio is not None and not self.ratio.low <= 1 <= self.ratio.high

    def __str__(self) -> str:
        after, name = self.after, printable(self.after.name)
        rates = (
            f"{format_number(self.before.samples_per_s)} -> {format_number(after.samples_per_s)} samples/s"
        )
        ratio = ", {:.2f}x ({:.2f}-{:.2f})".format(*self.ratio) if self.ratio else ""
        return f"{name}\n    {rates}{ratio}"


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference]
    warnings: list[str]
    broken: list[str]
    """The contenders that ran before and were dropped after."""
    unmatched: int
    details: list[str] = field(default_factory=list)

    def failures(self, least_ratio: float) -> list[str]:
        """Why a guard fails. One that can judge nothing must not pass."""
        slower = sum(d.is_change and d.ratio.value < least_ratio for d in self.differences if d.ratio)
        reasons = [f"{name} no longer runs" for name in self.broken]
        if slower:
            reasons.append(f"{format_count(slower, 'trial')} fell below {least_ratio:g}x, beyond the noise")
        if not any(difference.ratio for difference in self.differences):
            reasons.append(f"no trial has {LEAST_ROUNDS} rounds in both results, so nothing can be judged")
        return reasons

    def text(self, *, verbose: bool = False) -> str:
        judged = [(d, d.ratio.value) for d in self.differences if d.ratio]
        changed = {
            "Slower": [d for d, ratio in judged if d.is_change and ratio < 1],
            "Faster": [d for d, ratio in judged if d.is_change and ratio > 1],
        }
        others = {
            "Within the noise": [d for d, _ in judged if not d.is_change],
            "Too few rounds to judge": [d for d in self.differences if not d.ratio],
        }
        lines = [f"No longer runs: {printable(name)}" for name in self.broken]
        if judged and not any(changed.values()):
            lines.append("No speed changed beyond the noise.")
        for title, group in (changed | others).items():
            if group:
                lines.append(f"{title}: {format_count(len(group), 'trial')}")
                lines += [f"  {difference}" for difference in group if verbose or title in changed]
        if self.unmatched:
            lines.append(f"In one result only: {format_count(self.unmatched, 'trial')}")
        return (
            "\n".join([*lines, *map(printable, self.details)]) or "Neither result has a trial with a figure."
        )


def _ratio(old: list[float], new: list[float]) -> Estimate | None:
    """Rounds of two runs are not paired, so this is Yuen's test of trimmed means, on logarithms."""
    if min(len(old), len(new)) < LEAST_ROUNDS:
        return None
    value = typical(new) / typical(old)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        test = stats.ttest_ind(np.log(new), np.log(old), equal_var=False, trim=TRIMMED)
        low, high = np.exp(test.confidence_interval(_CONFIDENCE)).tolist()
    return Estimate(value, value, value) if math.isnan(low) else Estimate(value, low, high)


def _differing(before: Record, after: Record, names: tuple[str, ...] | None = None) -> Iterator[str]:
    for name in names or type(before).model_fields:
        old, new = getattr(before, name), getattr(after, name)
        if name == "versions":
            yield from (
                f"{key} {old[key]} -> {new[key]}" for key in old if old[key] != new.get(key, old[key])
            )
        elif name.endswith("memory_bytes") and math.isclose(old or 0, new or 0, rel_tol=_MEMORY_TOLERANCE):
            continue
        elif old != new and name != "assumed":
            yield f"{name} {old} -> {new}"


def _speed(trial: Trial) -> Speed:
    name = f"{wording.setup(trial.contender, trial.workers)}, {selection.cache(trial)}"
    return Speed(name, trial.samples_per_s, [r.samples / r.seconds for r in trial.repeats if r.samples])


def _doubts(unlike: dict[str, Iterator[str]]) -> list[str]:
    return [f"the {what} differ: {text}" for what, parts in unlike.items() if (text := ", ".join(parts))]


def _speed_of_loop(profile: Profile) -> Speed:
    periods_s = profile.loop.periods_s if profile.loop else profile.periods_s(profile.loader.setup).values()
    samples = profile.loader.batch_size or (profile.pipeline.batch_samples if profile.pipeline else 1)
    rates = [samples / period_s for period_s in periods_s]
    return Speed("the training loop" if profile.loop else "the loader", typical(rates) if rates else 0, rates)


def _compare_profiles(before: Profile, after: Profile) -> Comparison:
    """Lines are matched by name, as an edit moves them."""
    old, new = (
        {cost.name: format_seconds(sample_s(p, cost)) for cost in p.costs if cost.share >= 0.05}
        for p in (before, after)
    )
    details = [f"  {name}: {old.get(name, 'under 5%')} -> {new.get(name, 'under 5%')}" for name in old | new]
    details = ["Each sample:", *details] if old and new else []
    if before.wait_share is not None and after.wait_share is not None:
        details.insert(0, f"Waiting for data: {before.wait_share:.0%} -> {after.wait_share:.0%} of a step")
    unlike = {
        "loaders": _differing(before.loader, after.loader, ("dataset", "samples", "batch_size")),
        "machines": _differing(before.machine, after.machine),
    }
    doubts = _doubts(unlike)
    first, second = _speed_of_loop(before), _speed_of_loop(after)
    if first.name != second.name or (not before.loop and before.step_time_s != after.step_time_s):
        doubts.append("the two did not feed the same step")
    return Comparison([Difference(first, second)], doubts, [], 0, details)


def compare(before: Result | Profile, after: Result | Profile) -> Comparison:
    if isinstance(before, Profile) and isinstance(after, Profile):
        return _compare_profiles(before, after)
    if isinstance(before, Profile) or isinstance(after, Profile):
        raise UsageError("a profile can be compared only with another profile, and a run with a run")
    old, new = (
        {(t.contender, t.workers, t.cache): t for t in selection.trials_of(result) if selection.has_figure(t)}
        for result in (before, after)
    )
    pairs = [(old[key], new[key]) for key in old if key in new]
    differences = [Difference(*map(_speed, pair)) for pair in pairs]
    unlike = {
        "workloads": _differing(before.workload, after.workload),
        "datasets": _differing(before.dataset, after.dataset, _DATASET_FIELDS),
        "machines": _differing(before.machine, after.machine),
    }
    doubts = _doubts(unlike)
    if any(selection.is_unverified(first) != selection.is_unverified(second) for first, second in pairs):
        doubts.append("some cold trials are verified in one result only")
    ran = {name for name, _, _ in old}
    broken = [contender.name for contender in after.contenders if contender.dropped and contender.name in ran]
    return Comparison(differences, doubts, broken, len(old.keys() ^ new.keys()))
