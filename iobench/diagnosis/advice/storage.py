"""What a run says of the storage: what the limit is, what a bucket bills, and how far it scales."""

import itertools
from collections.abc import Iterator

from iobench.core.units import format_bytes, format_count, format_number, format_seconds
from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.results import Scaling

_BOUND_FROM, _WAITS_BELOW, _SCALES_FROM = 0.6, 0.6, 0.5


def limit_of(forecast: Forecast, setup: Setup) -> str | None:
    """Name what a setup's cold reads wait for, if they mostly wait."""
    storage, cold, cpus = (
        forecast.measured.storage,
        forecast.trial(setup, "cold"),
        forecast.measured.machine.cpus,
    )
    if storage is None or cold is None:
        return None
    if cold.samples_per_s * cold.cpu_s_per_sample > _WAITS_BELOW * min(cpus, max(1, setup.workers)):
        return None
    read_bytes = cold.disk_bytes_per_sample or cold.wanted_bytes_per_sample
    if cold.samples_per_s * read_bytes > _BOUND_FROM * storage.bytes_per_s:
        return "bandwidth"
    return "latency" if storage.overlaps or not storage.is_high_latency else "seeking"


def latency_cause(forecast: Forecast, setup: Setup) -> str | None:
    """High-latency storage can be the limit even for cached data, as each file has to be opened."""
    storage, baseline = forecast.measured.storage, forecast.measured.workload.baseline
    busy_share = forecast.busy_share(setup)
    if storage is None or not storage.is_high_latency or busy_share > _WAITS_BELOW:
        return None
    waits = f"{baseline} waits for the storage {1 - busy_share:.0%} of its time"
    if forecast.cached_share(setup.contender) == 1:
        return f"The data fits in the cache, but {waits}, to open each file."
    cold = forecast.trial(setup, "cold")
    return {
        "bandwidth": f"Bandwidth is the limit: {waits}, which sends {format_bytes(storage.bytes_per_s)}/s, "
        "and a sample "
        f"reads {format_bytes((cold and cold.disk_bytes_per_sample) or 0)}.",
        "latency": f"Latency is the limit: {waits}, as a request takes {format_seconds(storage.latency_s)} "
        "and few are in flight.",
        "seeking": f"Seeking is the limit: {waits}, which serves one request at a time, "
        f"in {format_seconds(storage.latency_s)}.",
    }.get(limit_of(forecast, setup) or "")


def _on_speed(forecast: Forecast, now: Setup) -> Iterator[str]:
    if storage := forecast.measured.storage:
        text = (
            f"The storage has a latency of {format_seconds(storage.latency_s)} and sends "
            f"{format_bytes(storage.bytes_per_s)}/s."
        )
        if limit := limit_of(forecast, now):
            text += f" Today's cold reads are limited by {limit}."
        elif forecast.trial(now, "cold"):
            text += " Neither limits today's cold reads."
        yield text


def _bill(forecast: Forecast, setup: Setup) -> str | None:
    trial, epoch = forecast.trial(setup, "cold"), forecast.measured.workload.epoch_samples
    if trial is None or not trial.requests_per_sample:
        return None
    requests, size_bytes = trial.requests_per_sample, trial.disk_bytes_per_sample or 0
    shown = format_number(requests)
    noun = "request" if shown == "1" else "requests"
    return (
        f"{shown} {noun} and {format_bytes(size_bytes)} a sample, or "
        f"{format_number(requests * epoch)} and {format_bytes(size_bytes * epoch)} an epoch"
    )


def _on_bills(forecast: Forecast, now: Setup, last: Setup) -> Iterator[str]:
    reader = next((Setup(name, 0) for name, c in forecast.contenders.items() if c.role == "reader"), now)
    ways = {"Today": now, "With iobench's reader": reader}
    if last.contender not in (now.contender, reader.contender):
        ways["After the last fix"] = last
    if bills := [f"{way}: {bill}." for way, setup in ways.items() if (bill := _bill(forecast, setup))]:
        yield " ".join(["Requests and bytes may be billed.", *bills])


def _on_scaling(points: list[Scaling]) -> Iterator[str]:
    if not points:
        return
    rates = ", ".join(f"{format_number(p.samples_per_s)} on {format_count(p.nodes, 'node')}" for p in points)
    verdict = (
        f"The storage still scales at {points[-1].nodes} nodes."
        if len(points) > 1
        else "Add nodes to see more."
    )
    for fewer, more in itertools.pairwise(points):
        if more.samples_per_s / fewer.samples_per_s - 1 < _SCALES_FROM * (more.nodes / fewer.nodes - 1):
            verdict = f"It stops scaling after {format_count(fewer.nodes, 'node')}."
            break
    if points[-1].machines < points[-1].nodes:
        verdict += " These nodes are workers on one machine, whose CPUs and network may be the limit instead."
    yield f"Cold samples/s of iobench's reader: {rates}. {verdict}"


def storage_remarks(forecast: Forecast, now: Setup, last: Setup) -> list[str]:
    return [
        *_on_speed(forecast, now),
        *_on_bills(forecast, now, last),
        *_on_scaling(forecast.measured.scaling),
    ]
