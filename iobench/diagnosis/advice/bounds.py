"""The most that a fix could gain, where it could not be measured."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from iobench.diagnosis.advice.fixes import Advised, spelt
from iobench.diagnosis.advice.gains import SETTING
from iobench.diagnosis.advice.remedies import Remedy, remedies
from iobench.results.profile import LoaderSetup, Obstacle, ProfileFix, ProfileMeasurements

_SHARE_ERROR = 0.05
"""Added to a line's sampled share, so that its bound holds."""
_LEAST_LEFT = 0.02
_WORTH_FROM = SETTING.value + _SHARE_ERROR
_MOST_OBSTACLES = 2
_STEP_LINE_SHARE, _STEP_LINE_SHARE_BESIDE_WAITING = 0.15, 0.3


def _contention_share(measured: ProfileMeasurements) -> float:
    loop = measured.loop
    return loop.contention_s / loop.wall_s if loop and loop.wall_s else 0


def most_gain(measured: ProfileMeasurements, *, of_this_feed: bool = False) -> float:
    """If nothing ever waited for a batch, or for a core that loading holds."""
    phases = measured.phases
    own_share = phases["wait" if measured.loader.has_gradients else "validation_wait"]
    share = own_share if of_this_feed else phases["wait"] + phases["validation_wait"]
    return 1 / max(_LEAST_LEFT, 1 - share - _contention_share(measured))


def _bound(total: float, reached: float, **fields: Any) -> ProfileFix:
    gain = max(1, total / reached)
    return ProfileFix(basis="at_most", speedup=gain, low=1, high=gain, total_speedup=total, **fields)


def _gain_without(measured: ProfileMeasurements, remedy: Remedy, setup: LoaderSetup, reached: float) -> float:
    """Over today, with `setup` in force. Times are shares of today's wall clock."""
    period, least = 1 / reached, 1 / most_gain(measured, of_this_feed=True)
    share = min(1, sum(cost.share for cost in remedy.costs) + _SHARE_ERROR) if remedy.costs else 1
    is_serial = not (setup.workers or setup.on_thread) and measured.loader.kind not in ("queue", "keras")
    left = period - share * (period - least if is_serial else period)
    if measured.loop and measured.loop.wall_s:  # this part is on the training thread, whatever the workers
        serial_s = sum(cost.seconds("sampler", "hand-over") for cost in remedy.costs)
        left = min(left, period - serial_s / measured.loop.wall_s)
    return 1 / max(least, left)


def obstacles_to_tell(measured: ProfileMeasurements, reached: float) -> dict[str, Obstacle]:
    """The first few that differ, if a gain is left to be had."""
    found: dict[str, Obstacle] = {}
    if most_gain(measured, of_this_feed=True) >= _WORTH_FROM * reached:
        for obstacle in measured.obstacles:
            if len(found) < _MOST_OBSTACLES:
                found.setdefault(obstacle.text, obstacle)
    return found


def for_loading(measured: ProfileMeasurements, fixes: list[Advised]) -> Iterator[ProfileFix]:
    """A measured fix may only hide a known cause, so its remedy is still given, as another way."""
    today, most = measured.loader.setup, most_gain(measured, of_this_feed=True)
    reached = fixes[-1].fix.total_speedup if fixes else 1
    path = [today, *(fix.setup for fix in fixes)]
    for obstacle in obstacles_to_tell(measured, reached).values():
        before = min(path, key=lambda setup: sum(a != b for a, b in zip(setup, obstacle.setup)))
        fields = spelt(measured, before, obstacle.setup)
        if obstacle.is_wrong:
            fields["title"] = f"After a change, u{fields['title'][1:]}"
            fields["command"] = "\n".join(filter(None, [obstacle.code, fields["command"]]))
        total, workers = most, obstacle.setup.workers
        if workers and not today.workers and not obstacle.setup.saves_work:  # they, and the step beside them
            total = min(most, max(reached, workers + 1))
        yield _bound(total, reached, **fields, details=[obstacle.text])
    settings = [fix for fix in fixes if not fix.setup.saves_work]
    setup, base = (settings[-1].setup, settings[-1].fix.total_speedup) if settings else (today, 1)
    for remedy in remedies(measured):
        total = _gain_without(measured, remedy, setup, base)
        is_further = total >= _WORTH_FROM * reached and len(settings) == len(fixes)
        is_known = bool(remedy.code and remedy.costs)
        if total >= _WORTH_FROM * (1 if is_known else reached):
            yield _bound(
                total,
                reached,
                action="convert" if remedy.shell else "code",
                title=remedy.title if is_further else f"Or, at the root: {remedy.title}",
                command=remedy.shell or remedy.code,
                code=remedy.code if remedy.shell else "",
                details=[remedy.detail] if remedy.detail else [],
            )


def for_the_rest(measured: ProfileMeasurements, reached: float, *, is_waiting: bool) -> Iterator[ProfileFix]:
    """The other loader, and the step's own lines. What they save comes on top of the measured fixes."""

    def without(share: float) -> float:
        return 1 / max(_LEAST_LEFT, 1 / reached - share)

    other, phase = (
        ("validation", "validation_wait") if measured.loader.has_gradients else ("training", "wait")
    )
    if (total := without(measured.phases[phase])) >= _WORTH_FROM * reached:  # type: ignore[index]
        details = [
            "iobench tries fixes on the loader that is waited for longest, so profile again afterwards."
        ]
        yield _bound(
            total, reached, action="code", title=f"Mend the {other} loader too", command="", details=details
        )
    least_share = _STEP_LINE_SHARE_BESIDE_WAITING if is_waiting else _STEP_LINE_SHARE
    for cost in measured.step_costs:
        if cost.kind in ("host", "saving") and cost.share >= least_share:
            line = f"{cost.name} ({os.path.basename(cost.file)}:{cost.line})"
            title = f"Call {line} less often, or make it cheaper"
            total = without(cost.share + _SHARE_ERROR * (1 - cost.share))
            yield _bound(total, reached, action="code", title=title, command="")


def for_cold_reads(folder: str, gain: float) -> ProfileFix:
    return ProfileFix(
        action="copy",
        basis="forecast",
        title="Keep cold reads up with the step; this finds the cheapest way",
        speedup=gain,
        low=gain,
        high=gain,
        total_speedup=gain,
        command=shlex.join(["iobench", "run", folder]),
    )
