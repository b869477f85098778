"""From the measurements of `run` to its verdict and its curve."""

from collections.abc import Iterator

from iobench.core.units import format_bytes, format_count, format_number, format_seconds
from iobench.diagnosis.advice.forecast import Forecast, Setup, gain_range
from iobench.diagnosis.advice.gains import REWRITE
from iobench.diagnosis.advice.ranking import Candidate, Ranking
from iobench.diagnosis.advice.run_remarks import remarks, shared_memory_remark
from iobench.diagnosis.advice.storage import latency_cause, storage_remarks
from iobench.diagnosis.advice.verdict import Loading, Waiting, headline
from iobench.results import Bottleneck, Caveat, Contender, Measurements, Outlook, Result, RunFix, RunVerdict

_DISK_SHARE = 1 / 3
_WIDE = 1.5
"""Of an interval or a range: its upper end over its lower."""
_WARM_DECIDES_FROM, _DWARFED_FROM = 10, 20


def conclude(measured: Measurements) -> Result:
    forecast = Forecast(measured)
    verdict = _verdict(forecast)
    if verdict.bottleneck == "unknown":
        today = Setup(measured.workload.baseline, measured.workload.workers)
        unknown = verdict.model_copy(update={"remarks": storage_remarks(forecast, today, today)})
        verdict = _from_warm_figures(measured) or unknown
    curve = list(measured.curve)
    for setup in _drawn(forecast, verdict):
        curve += forecast.curve(setup)
    caveats = [*measured.caveats, *dict.fromkeys(_doubts(verdict, forecast))]
    return Result(**{**dict(measured), "curve": curve, "caveats": caveats, "verdict": verdict})


def _drawn(forecast: Forecast, verdict: RunVerdict) -> list[Setup]:
    """Today's setup, the advised ones, and each other contender at its best."""
    workload = forecast.measured.workload
    drawn = [Setup(workload.baseline, workload.workers)]
    drawn += [Setup(fix.after.contender, fix.after.workers) for fix in verdict.steps]
    for name, contender in forecast.contenders.items():
        own = [setup for setup in forecast.setups if setup.contender == name]
        if own and contender.role not in ("ceiling", "plain") and set(own).isdisjoint(drawn):
            drawn.append(max(own, key=forecast.rate))
    return [setup for setup in forecast.setups if setup in drawn]


def _verdict(forecast: Forecast) -> RunVerdict:
    ranking = Ranking(forecast)
    if (today := ranking.today) is None:
        return _without_today(forecast)
    now = before = forecast.outlook(today)
    fixes: list[RunFix] = []
    for candidate in ranking.advised:
        fixes.append(_fix(forecast, candidate, before, fixes[-1].total_speedup if fixes else 1))
        before = fixes[-1].after
    pace = _pace(forecast, now)
    if not fixes and pace.is_problem is not False and (gap := _missing_trial(ranking, today)):
        return _unknown(gap)
    cause, reason = _cause(forecast, today, fixes)
    if pace.is_problem is False or not (fixes or pace.is_problem or cause == "disk"):
        cause, reason = "none", _why_nothing(forecast, now, fixes)
        fixes, before = [], now
    return RunVerdict(
        bottleneck=cause,
        headline=headline(pace, fixes, is_fine=cause == "none"),
        reason=reason,
        steps=fixes,
        now=now,
        remarks=remarks(forecast, today, Setup(before.contender, before.workers)),
    )


def _pace(forecast: Forecast, now: Outlook) -> Waiting | Loading:
    step_s = forecast.measured.workload.step_time_s
    if not step_s or now.utilisation is None:
        return Loading(now.limit_step_s, now.workers > 0, now.is_bound)
    return Waiting(
        step_s / now.utilisation, 1 - now.utilisation, is_assumed=True, is_lower_bound=now.is_bound
    )


def _unknown(reason: str) -> RunVerdict:
    return RunVerdict(
        bottleneck="unknown", headline="iobench cannot tell whether loading is your problem.", reason=reason
    )


def _from_warm_figures(measured: Measurements) -> RunVerdict | None:
    """A cache cannot explain a large gain away, so it is advised even where cold figures are wanting."""
    verdict = _verdict(Forecast(measured, assumes_cached=True))
    if not verdict.steps or verdict.steps[-1].total_speedup < _WARM_DECIDES_FROM:
        return None
    reason = (
        f"Even from the cache, {measured.workload.baseline} is far slower than it need be. The data outgrows "
        "the cache and cold reads could not be measured, so every rate here is the best case."
    )
    return verdict.model_copy(update={"reason": reason})


def _why_not_cold(measured: Measurements) -> str:
    return next((f" {caveat.text}" for caveat in measured.caveats if caveat.kind == "no-cold"), "")


def _without_today(forecast: Forecast) -> RunVerdict:
    measured, workload = forecast.measured, forecast.measured.workload
    baseline = next(contender for contender in measured.contenders if contender.role == "baseline")
    if baseline.dropped:
        reason = f"What you run today ({baseline.reader}) could not be measured: {baseline.dropped}"
        readers = [s for s in forecast.setups if forecast.contenders[s.contender].role == "reader"]
        if not readers:
            return _unknown(reason)
        best = max(readers, key=forecast.rate)
        return RunVerdict(
            bottleneck="unknown",
            headline="Today's loader fails, which comes before its speed. iobench reads the same files "
            f"at {format_number(forecast.rate(best))} samples/s.",
            reason=reason,
            code=_code(forecast, best),
        )
    today = Setup(baseline.name, workload.workers)
    if forecast.trial(today, "warm") and today not in forecast.setups:
        return _unknown(
            f"The data ({format_bytes(measured.dataset.size_bytes)}) outgrows the cache "
            f"({format_bytes(workload.memory_bytes)}), so cold reads decide, and none could be "
            f"measured.{_why_not_cold(measured)}"
        )
    return _unknown("The budget ended before enough had been measured. Run it again with a larger --budget.")


def _missing_trial(ranking: Ranking, today: Setup) -> str | None:
    """Say why the lack of a fix does not show that none would help."""
    forecast = ranking.forecast
    if not forecast.is_slow(today) and ranking.best(("reader",), today) is None:
        for contender in forecast.measured.contenders:
            if contender.role == "reader" and contender.dropped:
                return f"iobench's reader failed here: {contender.dropped}"
        return "The budget ended before enough had been measured. Run it again with a larger --budget."
    ranked = {setup.contender for setup in forecast.setups}
    for name, contender in forecast.contenders.items():
        warm = forecast.trial(Setup(name, 0), "warm")
        is_unranked = contender.role == "convert" and name not in ranked
        if is_unranked and warm and warm.samples_per_s >= REWRITE.value * forecast.rate(today):
            return (
                f"A conversion ({name}) is faster from the cache, but would outgrow it, and could not be "
                f"measured cold.{_why_not_cold(forecast.measured)}"
            )
    return None


def _cause(forecast: Forecast, today: Setup, fixes: list[RunFix]) -> tuple[Bottleneck, str]:
    dataset, workload = forecast.measured.dataset, forecast.measured.workload
    warm, cold = forecast.best_case(today), forecast.trial(today, "cold")
    assert warm
    if warm.is_slow:
        seconds, size = format_seconds(warm.repeats[0].seconds), format_bytes(workload.sample_bytes)
        took = f"was stopped after {seconds} of" if warm.is_bound else f"takes {seconds} for"
        if forecast.contenders[today.contender].is_remote:
            return "disk", f"{workload.baseline} {took} one sample of {size} from this storage."
        return "decode", f"{workload.baseline} {took} one sample of {size}, even from the cache."
    if reason := latency_cause(forecast, today):
        return "disk", reason
    disk_share = 1 - forecast.rate(today) / warm.samples_per_s
    if forecast.cached_share(today.contender) < 1 and disk_share >= _DISK_SHARE:
        reason = (
            f"The data ({format_bytes(dataset.size_bytes)}) outgrows the cache "
            f"({format_bytes(workload.memory_bytes)}), so {disk_share:.0%} of loading waits for the disk."
        )
        read_bytes = (cold and cold.disk_bytes_per_sample) or 0
        if read_bytes > 2 * workload.sample_bytes:
            reason += f" A sample of {format_bytes(workload.sample_bytes)} reads {format_bytes(read_bytes)}."
        return "disk", reason
    cost = f"with {workload.baseline}, a sample takes {format_seconds(warm.cpu_s_per_sample)} of CPU."
    if (
        not fixes
        or fixes[0].action != "workers"
        or fixes[-1].total_speedup >= _DWARFED_FROM * fixes[0].speedup
    ):
        return "decode", f"The disk is not the limit: {cost}"
    reason = "With no workers, the training process does all the loading itself, on one core."
    if today.workers:
        reason = f"{today.workers} workers are not the best number for {forecast.measured.machine.cpus} CPUs."
    return "workers", f"{reason} And {cost}" if len(fixes) > 1 else reason


def _why_nothing(forecast: Forecast, now: Outlook, fixes: list[RunFix]) -> str:
    workload, rate = forecast.measured.workload, format_number(now.samples_per_s)
    if workload.step_time_s:
        asked = format_number(workload.batch_size * workload.gpus / workload.step_time_s)
        return (
            f"The loader can deliver {rate} samples/s, and the model asks for {asked}. Any idle time is "
            "in the step itself or in augmentation; iobench profile python train.py tells which."
        )
    if fixes:
        gain = format_number(fixes[-1].total_speedup)
        return (
            f"A batch takes {format_seconds(now.limit_step_s)}, which few steps would notice. If yours is "
            f"that short, give --step-time: loading could go {gain}x as fast."
        )
    return f"It delivers {rate} samples/s, the disk does not hold it up, and nothing was clearly faster."


def _workers_per_rank(forecast: Forecast, setup: Setup) -> int:
    return -(-setup.workers // forecast.measured.workload.gpus)


def _code(forecast: Forecast, setup: Setup) -> str:
    return Contender.with_workers(
        forecast.contenders[setup.contender].code, _workers_per_rank(forecast, setup)
    )


def _title(forecast: Forecast, candidate: Candidate, before: Outlook) -> str:
    setup, per_rank = candidate.setup, _workers_per_rank(forecast, candidate.setup)
    contender = forecast.contenders[setup.contender]
    if candidate.action == "workers":
        title = f"Set num_workers={per_rank} in your DataLoader"
        return (
            f"{title}, for more requests in flight"
            if setup.workers > forecast.measured.machine.cpus
            else title
        )
    title = {
        "reader": f"Read the same files with {contender.reader}",
        "copy": "Copy the data to the faster disk",
        "convert": f"Convert to {contender.name}",
    }[candidate.action]
    return title if setup.workers == before.workers else f"{title}, with {per_rank or 'no'} workers"


def _cost(contender: Contender, saved_s: float) -> str:
    """`saved_s` is of each epoch."""
    assert contender.quote
    files, duration_s = format_count(contender.quote.files, "file"), contender.quote.duration_s
    if not contender.quote.is_counted:
        files = f"about {files}"
    text = (
        f"This writes {format_bytes(contender.size_bytes)} in {files}, in about {format_seconds(duration_s)}"
    )
    if duration_s < saved_s:
        return f"{text}; paid back within the first epoch."
    return f"{text}; paid back after {format_number(duration_s / saved_s)} epochs."


def _details(forecast: Forecast, contender: Contender, before: Outlook, after: Outlook) -> Iterator[str]:
    if after.workers > before.workers and (remark := shared_memory_remark(forecast.measured, after.workers)):
        yield remark
    if contender.quote:
        yield _cost(contender, before.epoch_s - after.epoch_s)
    yield from contender.losses
    for setup in forecast.setups:
        if (plain := forecast.contenders[setup.contender]).plain_of == contender.name:
            yield (
                f"Read with the {plain.reader} library instead of iobench, it gives about "
                f"{format_number(forecast.rate(setup))} samples/s with {setup.workers or 'no'} workers."
            )


def _fix(forecast: Forecast, candidate: Candidate, before: Outlook, earlier_speedup: float) -> RunFix:
    setup, gain = candidate.setup, candidate.gain
    contender, after, code = (
        forecast.contenders[setup.contender],
        forecast.outlook(setup),
        _code(forecast, setup),
    )
    is_measured, low, high = before.measured and after.measured, gain.low, gain.high
    if not is_measured:
        low, high = gain_range(forecast, gain.value, Setup(before.contender, before.workers), setup)
    return RunFix(
        action=candidate.action,
        basis="measured" if is_measured else "forecast",
        title=_title(forecast, candidate, before),
        speedup=gain.value,
        low=low,
        high=high,
        total_speedup=earlier_speedup * gain.value,
        command=contender.quote.command if contender.quote else code,
        code=code if contender.quote else "",
        details=list(_details(forecast, contender, before, after)),
        after=after,
        is_least=before.is_bound,
    )


def _noise(verdict: RunVerdict, forecast: Forecast) -> str | None:
    if any(fix.basis == "measured" and fix.high > _WIDE * fix.low for fix in verdict.steps):
        return "The machine was noisy; a larger --budget narrows the intervals."
    for candidate in Ranking(forecast).candidates if verdict.now else ():
        (name, workers), gain = candidate.setup, candidate.gain
        if candidate.is_advised and gain.rounds == 1:
            return "A fix was measured in one round only; a larger --budget gives it an interval."
        if not verdict.steps and gain.value >= REWRITE.value and not REWRITE.is_met_by(gain):
            return (
                f"{name} with {workers or 'no'} workers may be {format_number(gain.value)}x as fast, but the "
                "machine was too noisy to tell; give a larger --budget."
            )
    return None


def _doubts(verdict: RunVerdict, forecast: Forecast) -> Iterator[Caveat]:
    outlooks = [outlook for outlook in (verdict.now, *(fix.after for fix in verdict.steps)) if outlook]
    if forecasts := [outlook for outlook in outlooks if not outlook.measured]:
        text = "A forecast comes from cold and warm trials on a sample of the data."
        if any((outlook.high or 0) > _WIDE * (outlook.low or 1) for outlook in forecasts):
            size = format_bytes(forecast.measured.dataset.size_bytes).replace(" ", "")
            text += f" Its range is wide; --sizes {size} measures the rates instead."
        yield Caveat(kind="forecast", text=text)
    for outlook in outlooks:
        trial = forecast.best_case(Setup(outlook.contender, outlook.workers))
        if trial and trial.batch_size and trial.batch_size < forecast.measured.workload.batch_size:
            text = (
                f"{outlook.contender} was timed in batches of {trial.batch_size:,}, as whole ones need more "
                "time or memory than there is."
            )
            yield Caveat(kind="sample", text=text)
    if noise := _noise(verdict, forecast):
        yield Caveat(kind="noisy", text=noise)
