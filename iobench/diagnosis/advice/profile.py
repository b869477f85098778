"""From a profile's measurements to its verdict."""

import math
import os
from collections.abc import Iterator
from typing import Any

from iobench.core.intervals import Estimate, estimate, typical
from iobench.core.units import format_bytes, format_count, format_number, format_seconds
from iobench.diagnosis.advice import settings
from iobench.diagnosis.advice.profile_remarks import remarks, settled_batch_s
from iobench.results.profile import (
    Cause,
    Cost,
    LoaderSetup,
    Loop,
    Profile,
    ProfileMeasurements,
    ProfileStep,
    ProfileVerdict,
    Work,
)

_WAIT_SHARE, _FED_GAIN = 0.1, 1.3
_ADVISE_FROM, _CERTAIN_FROM, _UNCONFIRMED_FROM = 1.1, 1.03, 1.3
_SHARE_ERROR = 0.05
_CAUSES: dict[Cause, tuple[Work, ...]] = {
    "disk": ("wait", "idle"),
    "decode": ("decode",),
    "transform": ("transform", "resample"),
    "collate": ("collate",),
    "workers": ("hand-over",),
    "startup": ("start",),
}
_DOING: dict[Work, str] = {
    "wait": "waiting for storage",
    "idle": "waiting, off the CPU",
    "decode": "reading and decoding",
    "resample": "resampling",
    "transform": "computing",
    "collate": "collating",
    "hand-over": "passing batches from the workers",
    "start": "starting each epoch",
}


def is_problem(loop: Loop) -> bool:
    """Workers may also slow the step itself, by taking its cores."""
    period_s = loop.wait_s + loop.step_s
    return loop.wait_s >= _WAIT_SHARE * period_s or period_s >= _FED_GAIN * loop.fed_step_s


def conclude(measured: ProfileMeasurements) -> Profile:
    loop, costs = measured.loop, [*measured.costs, *_epoch_start(measured)]
    total_s = sum(cost.seconds() for cost in costs)
    costs = [cost.model_copy(update={"share": cost.seconds() / total_s}) for cost in costs if cost.seconds()]
    measured = measured.model_copy(update={"costs": sorted(costs, key=lambda cost: -cost.share)})
    wait_share = loop.wait_s / (loop.wait_s + loop.step_s) if loop else None
    return Profile(**dict(measured), wait_share=wait_share, verdict=_verdict(measured))


def _epoch_start(measured: ProfileMeasurements) -> Iterator[Cost]:
    """All workers stand idle meanwhile. The wait for the first batch also holds that batch's own time."""
    facts, loop = measured.loader, measured.loop
    tried_s = [trial.epoch_start_s for trial in measured.trials if trial.setup == facts.setup]
    start_s = loop.epoch_start_s if loop else sum(tried_s)
    if measured.costs and facts.setup.workers and (batches := loop.epoch_batches if loop else facts.batches):
        lanes = min(facts.setup.workers, batches)
        first_batches_s = measured.batch_s() * max(
            1, _computing_share(measured) * lanes / measured.machine.cpus
        )
        seconds = max(0, start_s - first_batches_s) * lanes / batches
        yield Cost.of(facts.file, facts.line, "each epoch's start", {"start": seconds})


def _computing_share(measured: ProfileMeasurements) -> float:
    return 1 - measured.batch_s("wait", "idle") / measured.batch_s()


def _period_s(measured: ProfileMeasurements) -> float | None:
    """From one step to the next today: in the script, unless another step time was given."""
    if (loop := measured.loop) and not measured.step_time_s:
        return loop.wait_s + loop.step_s
    periods_s = list(measured.periods_s(measured.loader.setup).values())
    return typical(periods_s) if periods_s else None


def _gain(measured: ProfileMeasurements, before: LoaderSetup, after: LoaderSetup) -> tuple[Estimate, int]:
    """Return the gain and its rounds. Pairing by round cancels the machine's drift."""
    old, new = measured.periods_s(before), measured.periods_s(after)
    rounds = sorted(old.keys() & new.keys())
    rounds = rounds[1:] if len(rounds) > 2 else rounds
    return estimate([old[round] / new[round] for round in rounds] or [1]), len(rounds)


def _where(cost: Cost) -> str:
    return f"{os.path.basename(cost.file)}:{cost.line} {cost.name}" if cost.file else cost.name


def _tried_step(measured: ProfileMeasurements, before: LoaderSetup, after: LoaderSetup) -> dict[str, Any]:
    facts, pipeline = measured.loader, measured.pipeline
    if after.contender != before.contender:
        return _reader_step(measured, after, is_first=not before.contender)
    is_new = not before.workers and after.workers > 0
    needs_sharding = is_new and pipeline is not None and not pipeline.is_sharded
    details = []
    if is_new and pipeline and pipeline.shared_file:
        details.append(
            f"First open {os.path.basename(pipeline.shared_file)} in each worker: they would share "
            "one position in it, and read each other's bytes."
        )
    if after.persistent and not before.persistent:
        details.append("Persistent workers do not see what you change in the dataset between epochs.")
    kinds = {"loader": after.reads_ahead != before.reads_ahead, "workers": after.workers != before.workers}
    if kinds["loader"]:
        details.append("It calls your dataset from several threads at once; threads=1 if that is not safe.")
    kinds |= {"threads": after.one_thread != before.one_thread}
    kinds |= {"persistent": after.persistent != before.persistent, "prefetch": True}
    words = settings.changes_in_words(before, after)
    if facts.kind == "augmenter":
        words = f"{after.workers} processes for augmentation"
    return {
        "action": next(kind for kind, is_changed in kinds.items() if is_changed),
        "title": f"{'Split the stream among workers, and use' if needs_sharding else 'Use'} {words}",
        "command": settings.code(before, after, facts, needs_sharding),
        "details": details,
    }


def _reader_step(measured: ProfileMeasurements, setup: LoaderSetup, *, is_first: bool) -> dict[str, Any]:
    contender = next(contender for contender in measured.contenders if contender.name == setup.contender)
    workers = f"num_workers={setup.workers}" + ", persistent_workers=True" * setup.persistent
    code = contender.code.replace("{workers}", workers).replace(
        ")\nloader", ",\n    transform=the_rest)\nloader"
    )
    if setup.reads_ahead:
        code = code.replace("torch.utils.data.DataLoader", "iobench.Loader")
    details = ["the_rest is all that your dataset does after reading; its time was charged."]
    if "crop=" in code:
        details.append("The crop is taken from your samples' shape.")
    if not is_first:
        code, details = code[code.index("dataset =") : code.index("\nloader")], []
    if not (quote := contender.quote):
        return {
            "action": "reader",
            "title": "Read the same files with iobench",
            "command": code,
            "details": details,
        }
    size = f"{format_bytes(contender.size_bytes)} in {format_count(quote.files, 'file')}"
    return {
        "action": contender.role,
        "title": f"Convert to {contender.name}"
        if contender.role == "convert"
        else "Copy the data to the faster disk",
        "command": quote.command,
        "code": code,
        "details": [f"{size}, about {format_seconds(quote.duration_s)}.", *details],
    }


def _tried_steps(measured: ProfileMeasurements, most_gain: float) -> tuple[list[ProfileStep], LoaderSetup]:
    steps, now, total = [], measured.loader.setup, 1.0
    for setup in measured.finalists:
        gain, rounds = _gain(measured, now, setup)
        is_sure = gain.low > _CERTAIN_FROM if rounds > 1 else gain.value >= _UNCONFIRMED_FROM
        # The emulated step is not the real one, which no gain can pass.
        value, low, high = (min(figure, most_gain / total) for figure in gain)
        if is_sure and value >= _ADVISE_FROM:
            total *= value
            step = _tried_step(measured, now, setup)
            steps.append(ProfileStep(speedup=value, low=low, high=high, total_speedup=total, **step))
            now = setup
    return steps, now


def _modelled_period_s(
    measured: ProfileMeasurements, setup: LoaderSetup, cpu_s: float, idle_s: float
) -> float:
    step_s, loop = measured.step_s or 0, measured.loop
    if not setup.workers:
        return max(step_s, cpu_s, idle_s / 8) if setup.reads_ahead else step_s + cpu_s + idle_s
    cpus = max(1, measured.machine.cpus // (loop.ranks if loop else 1))
    step_cpu_s = loop.step_cpu_s if loop and not measured.step_time_s else 0
    return max(step_s, (cpu_s + idle_s) / setup.workers, (cpu_s + step_cpu_s) / cpus)


def _code_step(
    measured: ProfileMeasurements, setup: LoaderSetup, total: float, most_gain: float
) -> ProfileStep | None:
    """What the costliest of the user's own lines leaves to gain, once the other steps are taken."""
    replaced: tuple[Work, ...] = ("wait", "decode", "resample") if setup.contender else ()
    works: list[Work] = [work for work in _DOING if work not in (*replaced, "start", "hand-over")]
    cost = max(measured.costs, key=lambda cost: cost.seconds(*works))
    idle_s = measured.batch_s(*(work for work in ("wait", "idle") if work in works))
    cpu_s = measured.batch_s(*works, "hand-over") - idle_s
    before_s = _modelled_period_s(measured, setup, cpu_s, idle_s)
    if setup.workers and measured.step_s:  # even a batch that is ready has to be received
        most_gain /= 1 + measured.batch_s("hand-over") / measured.step_s

    def gain(error: float) -> float:
        saved_s = max(0, cost.seconds(*works) + error * (cpu_s + idle_s))
        left = (cpu_s, max(0, idle_s - saved_s)) if cost.waiting else (max(0, cpu_s - saved_s), idle_s)
        after_s = max(_modelled_period_s(measured, setup, *left), _SHARE_ERROR * before_s / 2)
        return max(1, min(before_s / after_s, most_gain / total))

    if gain(0) < _ADVISE_FROM or not cost.seconds(*works):
        return None
    work = max(works, key=cost.seconds)
    remedy = {
        "wait": "Read from a faster disk at {}",
        "idle": "Stop waiting at {}",
        "decode": "Decode once, beforehand, what {} reads",
        "resample": "Resample once, beforehand, in place of {}",
        "collate": "Make the collation at {} cheaper",
    }.get(work, "Precompute, move to the GPU or drop {}")
    return ProfileStep(
        action="code",
        title=remedy.format(_where(cost)),
        speedup=gain(0),
        low=gain(-_SHARE_ERROR),
        high=gain(_SHARE_ERROR),
        total_speedup=total * gain(0),
        command="",
        details=["That is the gain if this line took no time at all."],
    )


def _cause(measured: ProfileMeasurements, steps: list[ProfileStep], most_gain: float) -> tuple[Cause, str]:
    facts, top = measured.loader, measured.costs[0]
    tuned = [
        step for step in steps if step.action in ("workers", "persistent", "threads", "prefetch", "loader")
    ]
    best = max(tuned, key=lambda step: step.speedup, default=None)
    cause = max(_CAUSES, key=lambda cause: measured.batch_s(*_CAUSES[cause]))
    # Settings are the cause if they close half of the gap, on a scale of ratios.
    are_settings = best and (tuned[-1].total_speedup ** 2 >= most_gain or best.action == "threads")
    if best and (best.action == "persistent" or (cause == "startup" and not facts.setup.persistent)):
        return "startup", "The workers are started anew for each epoch, and the epochs are short."
    if best and are_settings and cause != "disk":
        if best.action == "threads":
            return "workers", "Each worker starts threads of its own, and they fight over the cores."
        if not (facts.setup.workers or facts.setup.reads_ahead):
            return "workers", "With no workers, the training process loads each batch itself, between steps."
        return "workers", f"The loader's settings do not suit {format_count(measured.machine.cpus, 'core')}."
    work = max(_CAUSES[cause], key=measured.batch_s)
    works = _CAUSES[cause] if cause == "disk" else (work,)
    share = measured.batch_s(*works) / sum(cost.seconds() for cost in measured.costs)
    top = max(measured.costs, key=lambda cost: cost.seconds(work))
    where = "" if cause in ("startup", "workers") else f", most of all at {_where(top)}"
    return cause, f"{share:.0%} of the loader's time is {_DOING[work]}{where}."


def _no_problem(measured: ProfileMeasurements, period_s: float, step_s: float) -> ProfileVerdict:
    loop = None if measured.step_time_s else measured.loop
    share = loop.wait_s / period_s if loop else max(0, 1 - step_s / period_s)
    waits = f"a step of {format_seconds(period_s)} waits {share:.0%} of its time for data"
    lanes, later_s = max(1, measured.loader.setup.workers), settled_batch_s(measured)
    if later_s and (later_s / lanes + step_s * (not measured.loader.setup.workers)) > _FED_GAIN * period_s:
        return ProfileVerdict(
            bottleneck="disk",
            headline=f"Not yet: {waits}, but these files were cached.",
            reason="The dataset outgrows the cache, and cold reads will not keep up with the step.",
            remarks=remarks(measured, None),
        )
    return ProfileVerdict(
        bottleneck="none",
        headline=f"No: {waits}. Change nothing.",
        reason=f"No change to loading could gain more than {max(1, period_s / step_s):.2f}x.",
        remarks=remarks(measured, None),
    )


def _no_gain(measured: ProfileMeasurements, now: LoaderSetup) -> list[str]:
    """Name what was tried beside the advised settings, by how it differs from the nearest of those."""
    path = [measured.loader.setup, *measured.finalists]
    advised = path[: path.index(now) + 1]
    others = (trial.setup for trial in measured.trials if trial.setup not in advised)
    words = (min((settings.changes_in_words(base, setup) for base in advised), key=len) for setup in others)
    return list(dict.fromkeys(filter(None, words)))


def _verdict(measured: ProfileMeasurements) -> ProfileVerdict:
    period_s, step_s = _period_s(measured), measured.step_s
    loop = None if measured.step_time_s else measured.loop
    if period_s is None:
        headline = "iobench cannot tell: the loader could not be timed."
        return ProfileVerdict(bottleneck="unknown", headline=headline, reason="The notes below say why.")
    most_gain = period_s / step_s if step_s else math.inf
    if step_s and not (is_problem(loop) if loop else 1 - 1 / most_gain >= _WAIT_SHARE):
        return _no_problem(measured, period_s, step_s)
    if not step_s:
        headline = f"Only if a step takes under {format_seconds(period_s)}, the time from batch to batch."
        if not (measured.loader.setup.workers or measured.loader.setup.reads_ahead):
            headline = f"It depends on your step, to which loading adds {format_seconds(period_s)}."
    else:
        share = loop.wait_s / period_s if loop else 1 - step_s / period_s
        taken = "" if share >= _WAIT_SHARE else ", and the workers slow the rest"
        headline = (
            f"Yes: a step of {format_seconds(period_s)} {'waits' if loop else 'would wait'} {share:.0%} of "
            f"its time for data{taken}. Training could go at most {format_number(most_gain)}x as fast."
        )
    if not measured.costs:
        return ProfileVerdict(
            bottleneck="unknown", headline=headline, reason="The notes below say what failed."
        )
    steps, now = _tried_steps(measured, most_gain)
    cause, reason = _cause(measured, steps, most_gain)
    total = steps[-1].total_speedup if steps else 1
    steps += filter(None, [_code_step(measured, now, total, most_gain)])
    is_short = most_gain / total >= _ADVISE_FROM and not now.contender
    return ProfileVerdict(
        bottleneck=cause,
        headline=headline,
        reason=reason,
        steps=steps,
        no_gain=_no_gain(measured, now),
        remarks=remarks(measured, now if is_short else None),
    )
