"""From a profile's measurements to its verdict."""

import os

from iobench.core.units import format_count, format_seconds
from iobench.diagnosis.advice import bounds
from iobench.diagnosis.advice.fixes import Advised, in_words, measured_fixes, without_gain
from iobench.diagnosis.advice.gains import REWRITE
from iobench.diagnosis.advice.profile_remarks import remarks, settled_batch_s
from iobench.diagnosis.advice.remedies import where
from iobench.diagnosis.advice.verdict import Loading, Waiting, headline
from iobench.results.profile import Cause, Loop, Profile, ProfileMeasurements, ProfileVerdict, Work
from iobench.stalls import WAITING_SHARE

_CAUSES: dict[Cause, tuple[Work, ...]] = {
    "disk": ("wait", "idle", "list"),
    "decode": ("decode",),
    "transform": ("transform", "resample"),
    "collate": ("collate", "hand-over"),
    "startup": ("start",),
    "sampler": ("sampler",),
}
_DOING: dict[Work, str] = {
    "wait": "waiting for storage",
    "idle": "waiting, off the CPU",
    "list": "listing folders",
    "decode": "reading and decoding",
    "resample": "resampling",
    "transform": "computing",
    "collate": "collating",
    "hand-over": "passing batches from the workers",
    "start": "starting the workers",
    "sampler": "drawing indices",
}
_BY_FIX: dict[str, tuple[Cause, str]] = {
    "iterator": ("startup", "The loop makes a new iterator for each step, which starts the loader anew."),
    "batches": ("collate", "The samples are in memory, yet are fetched one by one and stacked again."),
    "persistent": ("startup", "The workers are started anew for each epoch, and the epochs are short."),
    "threads": ("workers", "Each worker starts threads of its own, and they fight over the cores."),
}


def _waiting(measured: ProfileMeasurements, reached: float = 1) -> Waiting:
    phases, loop = measured.phases, measured.loop
    assert loop
    does_more = 2 * phases["validation_wait"] > WAITING_SHARE or phases["other"] > WAITING_SHARE
    return Waiting(
        loop.wait_s + loop.step_s,
        phases["wait"] + phases["validation_wait"],
        is_assumed=measured.step_time_s is not None,
        validation_share=phases["validation_wait"] if does_more else None,
        most_gain=max(reached, bounds.most_gain(measured)),  # the machine may have drifted
    )


def is_problem(measured: ProfileMeasurements) -> bool:
    return _waiting(measured).is_problem


def _cause_in_lines(measured: ProfileMeasurements, loop: Loop) -> tuple[Cause, str]:
    if not measured.costs:
        return "workers", "The batches come too slowly, from code that is not Python's."
    cause = max(_CAUSES, key=lambda cause: measured.batch_s(*_CAUSES[cause]))
    start_s = loop.epoch_start_s / (loop.epoch_batches or 1)
    if measured.batch_s("sampler") > loop.wait_s / 2 and measured.loader.has_gradients:
        cause = "sampler"
    elif measured.loader.setup.workers and start_s > max(
        loop.wait_s / 2, measured.batch_s() / (loop.epoch_batches or 1) * 2
    ):
        return "startup", f"Each epoch's start takes {format_seconds(loop.epoch_start_s)}."
    work = max(_CAUSES[cause], key=measured.batch_s)
    top = max(measured.costs, key=lambda cost: cost.seconds(work))
    share = measured.batch_s(work) / measured.batch_s()
    place = "" if work in ("start", "hand-over") else f", most of all in {where(top)}"
    return cause, f"{share:.0%} of loading is {_DOING[work]}{place}."


def _cause(measured: ProfileMeasurements, loop: Loop, fixes: list[Advised]) -> tuple[Cause, str]:
    facts, (cause, reason) = measured.loader, _cause_in_lines(measured, loop)
    settings = [each.fix for each in fixes if not each.setup.saves_work]
    best = max(settings, key=lambda fix: fix.speedup, default=None)
    # Settings are the cause if they close half of the gap, on a scale of ratios.
    are_settings = bool(settings) and settings[-1].total_speedup ** 2 >= bounds.most_gain(measured)
    if best and best.action in _BY_FIX and (are_settings or len(fixes) == len(settings)):
        return _BY_FIX[best.action]
    if measured.idle_workers:
        return "workers", f"The stream has too few shards for {facts.setup.workers} workers. {reason}"
    if are_settings and cause not in ("disk", "sampler", "startup", "collate"):
        if not facts.setup.workers:
            return "workers", f"The training process loads each batch itself, between steps. {reason}"
        return "workers", f"The settings do not suit {format_count(measured.machine.cpus, 'core')}. {reason}"
    return cause, reason


def _until_the_cache_is_used_up(measured: ProfileMeasurements, loop: Loop) -> ProfileVerdict | None:
    period_s, workers = loop.wait_s + loop.step_s, measured.loader.setup.workers
    later_s = settled_batch_s(measured) or 0
    later_s = later_s / workers if workers else later_s + loop.step_s
    if not measured.files or later_s <= REWRITE.value * period_s:
        return None
    return ProfileVerdict(
        bottleneck="disk",
        headline=f"Not yet: a step waits {loop.wait_s / period_s:.0%} of its time, on cached files.",
        reason="The dataset outgrows the cache, and cold reads will not keep up with the step.",
        steps=[bounds.for_cold_reads(measured.files.folder, later_s / period_s)],
        remarks=remarks(measured, still_waits=False),
    )


def _without_waiting(measured: ProfileMeasurements, advised: list[Advised]) -> ProfileVerdict:
    reached = advised[-1].fix.total_speedup if advised else 1
    fixes = [*(each.fix for each in advised), *bounds.for_the_rest(measured, reached, is_waiting=False)]
    reason = f"No change to loading could gain more than {bounds.most_gain(measured):.2f}x."
    if measured.step_costs and (top := measured.step_costs[0]):
        place = f" ({os.path.basename(top.file)}:{top.line})" if top.file else ""
        reason += f" {top.share:.0%} of the time is {top.name}{place}."
    return ProfileVerdict(
        bottleneck="none",
        headline=headline(_waiting(measured), fixes, is_fine=not (fixes or measured.problems)),
        reason=reason,
        steps=fixes,
        remarks=remarks(measured, still_waits=False),
    )


def _with_waiting(measured: ProfileMeasurements, loop: Loop, advised: list[Advised]) -> ProfileVerdict:
    cause, reason = _cause(measured, loop, advised)
    reached, today = advised[-1].fix.total_speedup if advised else 1, measured.loader.setup
    unmeasured = [
        *bounds.for_loading(measured, advised),
        *bounds.for_the_rest(measured, reached, is_waiting=True),
    ]
    fixes = [*(each.fix for each in advised), *sorted(unmeasured, key=lambda fix: -fix.total_speedup)]
    told = bounds.obstacles_to_tell(measured, reached)
    untried = {
        obstacle.text: f"Not tried: {in_words(today, obstacle.setup)}. {obstacle.text}"
        for obstacle in measured.obstacles
        if obstacle.is_wrong and obstacle.text not in told
    }.values()
    pace: Waiting | Loading = _waiting(measured, reached)
    if measured.step_time_s == 0:
        pace = Loading(loop.wait_s + loop.step_s, bool(today.workers or today.reads_ahead))
    return ProfileVerdict(
        bottleneck=cause,
        headline=headline(pace, fixes, is_fine=False),
        reason=reason,
        steps=fixes,
        no_gain=without_gain(measured, advised),
        remarks=[
            *untried,
            *remarks(measured, still_waits=bounds.most_gain(measured) > REWRITE.value * reached),
        ],
    )


def conclude(measured: ProfileMeasurements) -> Profile:
    loop, fixes = measured.loop, measured_fixes(measured)
    assert loop
    if is_problem(measured):
        verdict = _with_waiting(measured, loop, fixes)
    else:
        verdict = _until_the_cache_is_used_up(measured, loop) or _without_waiting(measured, fixes)
    return Profile(
        **dict(measured),
        wait_share=loop.wait_s / (loop.wait_s + loop.step_s) if measured.step_time_s is None else None,
        verdict=verdict,
        advised=fixes[-1].setup if fixes else None,
    )
