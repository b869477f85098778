"""Deciding how long to watch the script as it is."""

import contextlib
import math

from iobench.diagnosis.profiling.events import Process
from iobench.diagnosis.profiling.observation import Observation
from iobench.diagnosis.profiling.timeline import Timeline, step_times
from iobench.diagnosis.profiling.trainer import Finished, Trainer
from iobench.probe.channel import now
from iobench.stalls import WAITING_SHARE

_WATCHED_SHARE, _CALM_SHARE, _DRAINED_SHARE = 0.12, 0.4, 0.06
"""Shares of the budget: for watching at first; in all if nothing waits; and for each look at a device."""
_TRIALS_SHARE = 0.55
"""What is kept for trials if the loop does wait."""
_WANTED_STEPS, _LEAST_STEPS = 12, 3
_FLUSH_S, _SLOW_STEP_S = 0.25, 1


def _steps_since(trainer: Trainer, since_s: float) -> int:
    return min((sum(at_s >= since_s for at_s in step_times(rank)) for rank in trainer.ranks()), default=0)


def _settled_s(trainer: Trainer) -> float:
    """Return when steps begin to count. The first compile and warm up, and the next are slowed by the search
    for the feed, which matters only if they are short.
    """
    ranks = trainer.ranks()
    if not ranks[0].steps:
        return trainer.budget.started_s
    discovered_s, steps = max(rank.discovered_s or math.inf for rank in ranks), ranks[0].steps
    is_slow = discovered_s < math.inf and len(steps) > 3 and steps[3].at_s - steps[2].at_s > _SLOW_STEP_S
    return steps[1].at_s if is_slow else discovered_s


def _watch(trainer: Trainer, since_s: float, seconds: float, steps: int, spare_share: float) -> None:
    """Go on past `seconds` for those steps, while more than a share of the budget is left."""
    trainer.wait(lambda: False, min(trainer.budget.left_s, since_s + seconds - now()))
    trainer.wait(
        lambda: _steps_since(trainer, since_s) > steps,
        trainer.budget.left_s - spare_share * trainer.budget.seconds,
    )


def left_loader_s(process: Process) -> float | None:
    """When the loop went on without its loader, as it does with `itertools.cycle`."""
    if not process.takes or process.takes[-1].kind != "end" or process.takes[-1].thread != process.thread:
        return None
    last = process.takes[-1]
    batches = sum(take.feed == last.feed and take.gives_batch for take in process.takes)
    later = sum(step.at_s > last.got_s for step in process.steps)
    # A loop that accumulates gradients has taken its last few batches beforehand.
    has_trained_on_it = any(step.at_s < last.asked_s for step in process.steps) and last.has_gradients
    return last.got_s if has_trained_on_it and later > max(_WANTED_STEPS, batches) else None


def observe(trainer: Trainer, since_s: float) -> Observation | None:
    ranks = trainer.ranks()
    left_s = [left_loader_s(rank) or 0 for rank in ranks]
    for start_s in (max([since_s, *left_s]), 0):
        if _steps_since(trainer, start_s) >= _LEAST_STEPS:
            return Observation(ranks, list(trainer.events.processes.values()), start_s, now())
    return None


def _watch_on(trainer: Trainer, seen: Observation, since_s: float) -> None:
    """An epoch's end may bring what takes most of the time, so it is awaited if the budget allows."""
    timeline, budget_s = seen.timeline, trainer.budget.seconds
    is_calm = sum(timeline.waits_s.values()) < WAITING_SHARE * timeline.wall_s
    spare_s = 0 if is_calm else _TRIALS_SHARE * budget_s
    steps = len(step_times(seen.process))
    if timeline.epoch_steps and not timeline.boundaries:
        missing = math.ceil(timeline.epoch_steps) - steps + 2
        if missing * timeline.wall_s < trainer.budget.left_s - spare_s:
            trainer.wait(
                lambda: len(step_times(seen.process)) > steps + missing, trainer.budget.left_s - spare_s
            )
            return
    if is_calm and not timeline.boundaries:
        _watch(trainer, since_s, _CALM_SHARE * budget_s, 0, 0)
    # Validation may be under way.
    trainer.wait(lambda: len(step_times(seen.process)) > steps, trainer.budget.left_s - spare_s / 2)


def watch(trainer: Trainer, *, since_s: float | None = None) -> Observation | None:
    """Return None if there were too few steps. With `since_s`, the loop is the probe's own."""
    is_own_loop = since_s is not None
    trainer.budget.report("watching the steps")
    with contextlib.suppress(Finished):
        trainer.wait(lambda: _settled_s(trainer) < math.inf, 0.9 * trainer.budget.left_s)
        since_s = max(since_s or 0, _settled_s(trainer))
        if since_s < math.inf:
            _watch(trainer, since_s, _WATCHED_SHARE * trainer.budget.seconds, _WANTED_STEPS, 0.7)
            _watch(trainer, since_s, 0, _LEAST_STEPS, 0)
            if not is_own_loop and (seen := observe(trainer, since_s)):
                _watch_on(trainer, seen, since_s)
        trainer.wait(lambda: False, _FLUSH_S)
    return observe(trainer, since_s or _settled_s(trainer))


def watch_drained(trainer: Trainer, seen: Observation, where: str) -> Timeline | None:
    """Watch some steps in which the host waits for the device, at its `feeds` or `everywhere`."""
    task, process = trainer.assign("drain", where=where, on_all_ranks=True), seen.process
    if trainer.wait(lambda: task in process.done, trainer.budget.left_s):
        _watch(trainer, process.done[task], _DRAINED_SHARE * trainer.budget.seconds, _LEAST_STEPS + 1, 0)
    until_s = now()
    trainer.assign("drain", where=None, on_all_ranks=True)
    trainer.wait(lambda: False, _FLUSH_S)
    steps_s = [at_s for at_s in step_times(process) if process.done.get(task, math.inf) < at_s < until_s]
    return Timeline(process, seen.lines, steps_s[1], until_s) if len(steps_s) > _LEAST_STEPS else None
