"""From measurements to a result: the verdict in words, and the curve."""

from iobench.core.units import format_bytes, format_count, format_number, format_seconds
from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.diagnosis.advice.ranking import (
    ADVISE_FROM,
    CERTAIN_FROM,
    CONFIRMING_ROUNDS,
    FED_UTILISATION,
    Candidate,
    Ranking,
)
from iobench.diagnosis.advice.remarks import remarks, shared_memory_remark
from iobench.diagnosis.advice.storage import far_cause, storage_remarks
from iobench.results import Bottleneck, Caveat, Measurements, Outlook, Result, Step, Verdict

_DISK_SHARE = 1 / 3
_NOISY_SPREAD = 1.5
# Assumptions, for want of a step time: few steps would notice such a batch, and few are as long.
_QUICK_BATCH_S, _LONG_STEP_S = 0.005, 5
_WARM_DECIDES_FROM, _DWARFED_FROM = 10, 20


def conclude(measured: Measurements) -> Result:
    forecast = Forecast(measured)
    verdict = _verdict(forecast)
    if verdict.bottleneck == "unknown":
        verdict = _from_warm_figures(measured) or verdict
    if verdict.bottleneck == "unknown":
        today = Setup(measured.workload.baseline, measured.workload.workers)
        verdict = verdict.model_copy(update={"remarks": storage_remarks(forecast, today, today)})
    drawn = [Setup(step.after.contender, step.after.workers) for step in verdict.steps]
    for name, contender in forecast.contenders.items():
        own = [setup for setup in forecast.setups if setup.contender == name]
        if contender.role == "baseline":
            drawn.append(Setup(name, measured.workload.workers))
        elif own and contender.role not in ("ceiling", "reading", "plain") and set(own).isdisjoint(drawn):
            drawn.append(max(own, key=forecast.rate))
    curve = [point for point in measured.curve if point.measured]
    curve += [point for setup in forecast.setups if setup in drawn for point in forecast.curve(setup)]
    doubts = _doubts(verdict, forecast)
    caveats = [*(caveat for caveat in measured.caveats if caveat.kind not in ("forecast", "noisy")), *doubts]
    return Result(**{**dict(measured), "curve": curve, "caveats": caveats, "verdict": verdict})


def _unknown(reason: str) -> Verdict:
    return Verdict(
        bottleneck="unknown", headline="iobench cannot tell whether loading is your problem.", reason=reason
    )


def _from_warm_figures(measured: Measurements) -> Verdict | None:
    """A cache cannot explain a large gain away, so it is advised even where cold figures are wanting."""
    verdict = _verdict(Forecast(measured, assumes_cached=True))
    if not verdict.steps or verdict.steps[-1].total_speedup < _WARM_DECIDES_FROM:
        return None
    reason = (
        f"Even from the cache, {measured.workload.baseline} is far slower than it need be. The data outgrows "
        "the cache and cold reads could not be measured, so every rate here is the best case."
    )
    return verdict.model_copy(update={"reason": reason})


def _with_failed_baseline(forecast: Forecast) -> Verdict | None:
    """Nothing can be held against it, but what does read the data can be named."""
    baseline = next(contender for contender in forecast.measured.contenders if contender.role == "baseline")
    readers = [setup for setup in forecast.setups if forecast.contenders[setup.contender].role == "reader"]
    if not baseline.dropped or not readers:
        return None
    best = forecast.outlook(max(readers, key=forecast.rate))
    code = _code(forecast, Setup(best.contender, best.workers))
    return Verdict(
        bottleneck="unknown",
        headline="Today's loader fails, which comes before its speed. iobench reads the same files "
        f"at {format_number(best.samples_per_s)} samples/s.",
        reason=f"{baseline.reader} could not be measured: {baseline.dropped}",
        code=code,
    )


def _why_not_cold(measured: Measurements) -> str:
    return next((f" {caveat.text}" for caveat in measured.caveats if caveat.kind == "no-cold"), "")


def _unranked_conversion(forecast: Forecast, now: Outlook) -> str | None:
    """Name a conversion that may well be faster, but lacks the cold figure that its size calls for."""
    ranked = {setup.contender for setup in forecast.setups}
    for name, contender in forecast.contenders.items():
        is_unranked = contender.role == "convert" and name not in ranked
        if is_unranked and _warm_rate(forecast, Setup(name, 0)) >= ADVISE_FROM * now.samples_per_s:
            return name
    return None


def _why_unknown(forecast: Forecast) -> str:
    measured = forecast.measured
    baseline = next(contender for contender in measured.contenders if contender.role == "baseline")
    if baseline.dropped:
        return f"What you run today ({baseline.reader}) could not be measured: {baseline.dropped}"
    if (
        forecast.trial(Setup(baseline.name, measured.workload.workers), "warm")
        and forecast.cached_share(baseline.name) < 1
    ):
        return (
            f"The data ({format_bytes(measured.dataset.size_bytes)}) outgrows the cache "
            f"({format_bytes(measured.workload.memory_bytes)}), so cold "
            f"reads decide, and none could be measured.{_why_not_cold(measured)}"
        )
    return "The budget ended before enough had been measured. Run it again with a larger --budget."


def _verdict(forecast: Forecast) -> Verdict:
    ranking, workload = Ranking(forecast), forecast.measured.workload
    start = ranking.start
    if start is None or (len(forecast.rounds(start)) < CONFIRMING_ROUNDS and not ranking.advised):
        return _with_failed_baseline(forecast) or _unknown(_why_unknown(forecast))
    now = before = forecast.outlook(start)
    steps: list[Step] = []
    for candidate in ranking.advised:
        steps.append(_step(forecast, candidate, before, steps[-1].total_speedup if steps else 1))
        before = steps[-1].after
    if workload.step_time_s is None and now.limit_step_s < _QUICK_BATCH_S:
        return _quick_enough(forecast, now, steps)
    is_fed = ranking.is_fed(start)
    if not steps and not is_fed and not forecast.is_slow(start) and ranking.best(("reader",), start) is None:
        dropped = [c.dropped for c in forecast.measured.contenders if c.role == "reader" and c.dropped]
        return _unknown(f"iobench's reader failed here: {dropped[0]}" if dropped else _why_unknown(forecast))
    if not steps and not is_fed and (name := _unranked_conversion(forecast, now)):
        return _unknown(
            f"A conversion ({name}) is faster from the cache, but would outgrow it, and could not be "
            f"measured cold.{_why_not_cold(forecast.measured)}"
        )
    cause, reason = _cause(forecast, start, steps)
    is_own_work = (forecast.measured.rest_s_per_sample or 0) * _warm_rate(
        forecast, Setup(start.contender, 0)
    ) > 0.5
    is_limited = cause == "disk" or is_own_work or _matters_under_s(now) > _LONG_STEP_S
    if is_fed or (not steps and now.utilisation is None and not is_limited):
        cause, reason = "none", _why_nothing(forecast, now)
    return Verdict(
        bottleneck=cause,
        headline=_headline(forecast, cause, now, steps),
        reason=reason,
        steps=steps,
        now=now,
        remarks=remarks(forecast, start, Setup(before.contender, before.workers)),
    )


def _matters_under_s(now: Outlook) -> float:
    """Return the step time below which --step-time would say yes."""
    return now.limit_step_s * FED_UTILISATION / (1 if now.workers else 1 - FED_UTILISATION)


def _subject(forecast: Forecast) -> str:
    return "reading alone" if forecast.measured.rest_s_per_sample is None else "loading"


def _quick_enough(forecast: Forecast, now: Outlook, steps: list[Step]) -> Verdict:
    start = Setup(now.contender, now.workers)
    reason = f"A batch takes {format_seconds(now.limit_step_s)}, which few steps would notice."
    if steps:
        reason += (
            f" If yours is that short, give --step-time: {_subject(forecast)} could go "
            f"{format_number(steps[-1].total_speedup)}x as fast."
        )
    return Verdict(
        bottleneck="none",
        headline="No, unless a training step takes under "
        f"{format_seconds(_matters_under_s(now))}. Change nothing.",
        reason=reason,
        now=now,
        remarks=remarks(forecast, start, start),
    )


def _warm_rate(forecast: Forecast, setup: Setup) -> float:
    trial = forecast.trial(setup, "warm")
    return trial.samples_per_s if trial else 0


def _cause(forecast: Forecast, start: Setup, steps: list[Step]) -> tuple[Bottleneck, str]:
    dataset, workload = forecast.measured.dataset, forecast.measured.workload
    if (warm := forecast.trial(start, "warm")) and warm.is_slow:
        took = (
            f"was stopped after {format_seconds(warm.repeats[0].seconds)} of"
            if warm.is_bound
            else f"takes {format_seconds(warm.repeats[0].seconds)} for"
        )
        slow = f"{workload.baseline} {took} one sample of {format_bytes(workload.sample_bytes)}"
        if forecast.contenders[start.contender].is_remote:
            return "disk", f"{slow} from this storage."
        return "decode", f"{slow}, even from the cache."
    if reason := far_cause(forecast, start):
        return "disk", reason
    disk_share = 1 - forecast.rate(start) / _warm_rate(forecast, start)
    cold = forecast.trial(start, "cold")
    if cold and forecast.cached_share(start.contender) < 1 and disk_share >= _DISK_SHARE:
        reason = (
            f"The data ({format_bytes(dataset.size_bytes)}) outgrows the "
            f"cache ({format_bytes(workload.memory_bytes)}),"
            f" so {disk_share:.0%} of loading is waiting for the disk."
        )
        if (cold.disk_bytes_per_sample or 0) > 2 * cold.wanted_bytes_per_sample:
            reason += (
                f" A sample of {format_bytes(cold.wanted_bytes_per_sample)} reads "
                f"{format_bytes(cold.disk_bytes_per_sample or 0)}."
            )
        return "disk", reason
    cost = (
        f"{workload.baseline} spends {format_seconds(warm.cpu_s_per_sample if warm else 0)} "
        "of CPU on each sample."
    )
    if steps and steps[0].action == "workers" and steps[-1].total_speedup < _DWARFED_FROM * steps[0].speedup:
        reason = (
            f"{start.workers} workers are not the best number for {forecast.measured.machine.cpus} CPUs."
            if start.workers
            else "With no workers, the training process does all the loading itself, on one core."
        )
        return "workers", reason + f" And {cost}" * (len(steps) > 1)
    return "decode", f"The disk is not the limit: {cost}"


def _why_nothing(forecast: Forecast, now: Outlook) -> str:
    workload, rate = forecast.measured.workload, format_number(now.samples_per_s)
    if workload.step_time_s is None:
        return f"It delivers {rate} samples/s, and the disk does not hold it up."
    asked = format_number(workload.batch_size * workload.gpus / workload.step_time_s)
    return (
        f"The loader can deliver {rate} samples/s, and the model asks for {asked}. Any idle time is "
        "in the step itself or in augmentation; iobench profile train.py tells which."
    )


def _headline(forecast: Forecast, cause: Bottleneck, now: Outlook, steps: list[Step]) -> str:
    gain = f"{'at least ' * now.is_bound}{format_number(steps[-1].total_speedup)}x as fast" if steps else None
    if now.utilisation is not None:
        hedge = "at most " if now.is_bound else "only " * (cause != "none")
        busy = f"the accelerator {hedge}{now.utilisation:.0%} busy"
        if cause == "none":
            return f"No: loading keeps {busy}. Change nothing."
        cure = f"training can go {gain}" if gain else "nothing that was tried clearly helps"
        return f"Yes: loading keeps {busy}, and {cure}."
    subject, batch = _subject(forecast), f"{'over ' * now.is_bound}{format_seconds(now.limit_step_s)}"
    if now.is_bound or _matters_under_s(now) > _LONG_STEP_S:
        answer = f"Yes: loading a batch takes {batch}."
    else:
        answer = (
            f"That depends on your step: loading a batch takes {batch}, so a step of under "
            f"{format_seconds(_matters_under_s(now))} waits over a tenth of its time."
        )
    if gain:
        return f"{answer} {subject.capitalize()} can go {gain}."
    tried = f"stock {trainer} loads" if (trainer := forecast.measured.dataset.trainer) else "was tried"
    return f"{answer} Nothing that {tried} is clearly faster{': change nothing' * (cause == 'none')}."


def _code(forecast: Forecast, setup: Setup) -> str:
    per_rank = -(-setup.workers // forecast.measured.workload.gpus)
    options = f"num_workers={per_rank}" + ", persistent_workers=True" * bool(per_rank)
    return forecast.contenders[setup.contender].code.replace("{workers}", options)


def _step(forecast: Forecast, candidate: Candidate, before: Outlook, earlier_speedup: float) -> Step:
    measured, contender = forecast.measured, forecast.contenders[candidate.setup.contender]
    after, workers = forecast.outlook(candidate.setup), candidate.setup.workers
    per_rank, code = -(-workers // measured.workload.gpus), _code(forecast, candidate.setup)
    details = [shared_memory_remark(measured, workers) if workers > before.workers else None]
    if candidate.action == "workers":
        title = f"Set num_workers={per_rank} in your DataLoader"
        title += ", for more requests in flight" * (workers > measured.machine.cpus)
    else:
        how = {
            "reader": f"Read the same files with {contender.reader}",
            "copy": "Copy the data to the faster disk",
        }
        title = how.get(candidate.action, f"Convert to {contender.name}")
        if workers != before.workers:
            title += f", with {per_rank or 'no'} workers"
    if contender.quote:
        quote, saved_s = contender.quote, before.epoch_s - after.epoch_s
        epochs = quote.duration_s / saved_s if saved_s > 0 else None
        payback = "" if epochs is None else f"; paid back after {format_number(epochs)} epochs"
        details.append(
            f"{format_bytes(contender.size_bytes)} in "
            f"{'about ' * (not quote.is_counted)}{format_count(quote.files, 'file')}, "
            f"about {format_seconds(quote.duration_s)}"
            f"{'; paid back within the first epoch' if epochs and epochs < 1 else payback}."
        )
    details += contender.losses
    for setup in forecast.setups:
        plain = forecast.contenders[setup.contender]
        if plain.plain_of == contender.name:
            details.append(
                f"Read with the {plain.reader} library instead of iobench, it gives "
                f"{format_number(forecast.rate(setup))} samples/s with {setup.workers or 'no'} workers."
            )
    return Step(
        action=candidate.action,
        title=title,
        speedup=candidate.gain.value,
        low=candidate.gain.low,
        high=candidate.gain.high,
        total_speedup=earlier_speedup * candidate.gain.value,
        command=contender.quote.command if contender.quote else code,
        code=code if contender.quote else "",
        details=list(filter(None, details)),
        after=after,
        is_least=before.is_bound,
    )


def _noise(verdict: Verdict, forecast: Forecast) -> str | None:
    if any(step.high > _NOISY_SPREAD * step.low for step in verdict.steps):
        return "The machine was noisy; a larger --budget narrows the intervals."
    if any(len(forecast.rounds(Setup(s.after.contender, s.after.workers))) == 1 for s in verdict.steps):
        return "A step was measured in one round only; a larger --budget gives it an interval."
    if verdict.steps or not verdict.now:
        return None
    for _, setup, gain, _ in Ranking(forecast).candidates:
        if gain.value >= ADVISE_FROM and gain.low <= CERTAIN_FROM:
            return (
                f"{setup.contender} with {setup.workers or 'no'} workers may be {format_number(gain.value)}x "
                "as fast, but the machine was too noisy to tell; give a larger --budget."
            )
    return None


def _doubts(verdict: Verdict, forecast: Forecast) -> list[Caveat]:
    doubts, workload = [], forecast.measured.workload
    if verdict.now and not verdict.now.measured:
        remedy = "; --steady measures them" * ("memory_bytes" in workload.assumed)
        text = f"Figures at the full size are forecast from cold and warm trials{remedy}."
        doubts.append(Caveat(kind="forecast", text=text))
    if noise := _noise(verdict, forecast):
        doubts.append(Caveat(kind="noisy", text=noise))
    return doubts
