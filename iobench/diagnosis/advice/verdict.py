"""From measurements to a result: the verdict in words, and the curve."""

from iobench.core.units import format_bytes, format_number, format_seconds
from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.diagnosis.advice.ranking import ADVISE_FROM, CONFIRMING_ROUNDS, Candidate, Ranking
from iobench.diagnosis.advice.remarks import remarks, shared_memory_remark
from iobench.results import Bottleneck, Caveat, Measurements, Outlook, Result, Step, Verdict, Workload

_DISK_SHARE = 1 / 3
_NOISY_SPREAD = 1.5


def conclude(measured: Measurements) -> Result:
    forecast = Forecast(measured)
    ranking = Ranking(forecast)
    verdict = _verdict(forecast, ranking)
    curve = [point for point in measured.curve if point.measured]
    advised = {step.after.contender: step.after.workers for step in verdict.steps if step.action != "workers"}
    for name, contender in forecast.contenders.items():
        own = [setup for setup in forecast.setups if setup.contender == name]
        if own and contender.role not in ("ceiling", "reading", "plain"):
            fastest = max(own, key=forecast.rate)
            workers = (
                measured.workload.workers
                if contender.role == "baseline"
                else advised.get(name, fastest.workers)
            )
            curve += forecast.curve(Setup(name, workers)) if Setup(name, workers) in own else []
    doubts = _doubts(verdict, measured.workload)
    caveats = [*(caveat for caveat in measured.caveats if caveat.kind not in ("forecast", "noisy")), *doubts]
    return Result(**{**dict(measured), "curve": curve, "caveats": caveats, "verdict": verdict})


def _unknown(reason: str) -> Verdict:
    return Verdict(
        bottleneck="unknown", headline="iobench cannot tell whether loading is your problem.", reason=reason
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


def _verdict(forecast: Forecast, ranking: Ranking) -> Verdict:
    start = ranking.start
    if start is None or len(forecast.rounds(start)) < CONFIRMING_ROUNDS:
        return _unknown(_why_unknown(forecast))
    now = before = forecast.outlook(start)
    steps: list[Step] = []
    for candidate in ranking.candidates():
        if candidate.is_advised:
            steps.append(_step(forecast, candidate, before, steps[-1].total_speedup if steps else 1))
            before = steps[-1].after
    is_fed = ranking.is_fed(start)
    if not steps and not is_fed and ranking.best(("reader",), start) is None:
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
    if is_fed or (not steps and now.utilisation is None and cause != "disk" and not is_own_work):
        cause, reason = "none", _why_nothing(forecast, now)
    return Verdict(
        bottleneck=cause,
        headline=_headline(cause, now, steps),
        reason=reason,
        steps=steps,
        now=now,
        remarks=remarks(forecast, start, Setup(before.contender, before.workers)),
    )


def _warm_rate(forecast: Forecast, setup: Setup) -> float:
    trial = forecast.trial(setup, "warm")
    return trial.samples_per_s if trial else 0


def _cause(forecast: Forecast, start: Setup, steps: list[Step]) -> tuple[Bottleneck, str]:
    dataset, workload = forecast.measured.dataset, forecast.measured.workload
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
    if steps and steps[0].action == "workers" and steps[0].after.workers == steps[-1].after.workers:
        if not start.workers:
            return (
                "workers",
                "With no workers, the training process does all the loading itself, on one core.",
            )
        return (
            "workers",
            f"{start.workers} workers are not the best number for {forecast.measured.machine.cpus} CPUs.",
        )
    warm = forecast.trial(start, "warm")
    cost = format_seconds(warm.cpu_s_per_sample if warm else 0)
    return "decode", f"The disk is not the limit: {workload.baseline} spends {cost} of CPU on each sample."


def _why_nothing(forecast: Forecast, now: Outlook) -> str:
    workload, rate = forecast.measured.workload, format_number(now.samples_per_s)
    if workload.step_time_s is None:
        return f"It delivers {rate} samples/s, and nothing that was tried is clearly faster."
    asked = format_number(workload.batch_size * workload.gpus / workload.step_time_s)
    return (
        f"The loader can deliver {rate} samples/s, and the model asks for {asked}. Any idle time is "
        "in the step itself or in augmentation; iobench profile train.py tells which."
    )


def _headline(cause: Bottleneck, now: Outlook, steps: list[Step]) -> str:
    gain = format_number(steps[-1].total_speedup) if steps else None
    if now.utilisation is not None:
        busy = f"the accelerator is {now.utilisation:.0%} busy"
        if cause == "none":
            return f"Loading is not your problem: {busy}. Change nothing."
        cure = f"training can go {gain}x as fast" if gain else "nothing that was tried clearly helps"
        return f"Loading is your problem: {busy}, and {cure}."
    condition = f"Today it holds training back if a step takes under {format_seconds(now.limit_step_s)}"
    if cause == "none":
        return f"Change nothing: loading is as fast as it gets here. {condition}."
    opening = (
        f"Loading can go {gain}x as fast." if gain else "Nothing that was tried makes loading clearly faster."
    )
    return f"{opening} {condition}."


def _step(forecast: Forecast, candidate: Candidate, before: Outlook, earlier_speedup: float) -> Step:
    measured, contender = forecast.measured, forecast.contenders[candidate.setup.contender]
    after, workers = forecast.outlook(candidate.setup), candidate.setup.workers
    per_rank = -(-workers // measured.workload.gpus)
    code = contender.code.replace(
        "{workers}", f"num_workers={per_rank}" + ", persistent_workers=True" * bool(workers)
    )
    details = [shared_memory_remark(measured, workers) if workers > before.workers else None]
    if candidate.action == "workers":
        title = f"Set num_workers={per_rank} in your DataLoader"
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
            f"{format_bytes(contender.size_bytes)} in {quote.files:,} files, "
            f"about {format_seconds(quote.duration_s)}"
            f"{'; paid back within the first epoch' if epochs and epochs < 1 else payback}."
        )
    for setup in forecast.setups:
        plain = forecast.contenders[setup.contender]
        if plain.plain_of == contender.name:
            details.append(
                f"Through {plain.reader} instead of iobench it gives {format_number(forecast.rate(setup))} "
                f"samples/s with {setup.workers or 'no'} workers."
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
    )


def _doubts(verdict: Verdict, workload: Workload) -> list[Caveat]:
    doubts = []
    if verdict.now and not verdict.now.measured:
        remedy = "; --steady measures them" * ("memory_bytes" in workload.assumed)
        text = f"Figures at the full size are forecast from cold and warm trials{remedy}."
        doubts.append(Caveat(kind="forecast", text=text))
    if any(step.high > _NOISY_SPREAD * step.low for step in verdict.steps):
        doubts.append(
            Caveat(kind="noisy", text="The machine was noisy; a larger --budget narrows the intervals.")
        )
    return doubts
