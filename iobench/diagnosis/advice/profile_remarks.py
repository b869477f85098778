"""What a profile's figures suggest beside its fixes."""

import math
from collections.abc import Iterator

from iobench.core.units import format_count, format_seconds
from iobench.diagnosis.advice.forecast import hit_share
from iobench.results.profile import Loop, ProfileMeasurements

_MUCH_SLOWER, _SLOWER_RANK, _UNSTEADY = 1.3, 0.1, 2


def settled_batch_s(measured: ProfileMeasurements) -> float | None:
    """Forecast a batch's time once the cache has turned over, if the data outgrows it."""
    files, memory_bytes = measured.files, measured.machine.cache_memory_bytes
    if not files or not files.cold_batch_s or not files.warm_batch_s or files.dataset_bytes <= memory_bytes:
        return None
    hits = hit_share(memory_bytes / files.dataset_bytes, "shuffle", min(1, files.opened_per_sample))
    return hits * files.warm_batch_s + (1 - hits) * max(files.cold_batch_s, files.warm_batch_s)


def _on_cache(measured: ProfileMeasurements) -> Iterator[str]:
    if not (files := measured.files) or not files.warm_batch_s:
        return
    fits = files.dataset_bytes <= measured.machine.cache_memory_bytes
    if later_s := settled_batch_s(measured):
        if later_s > _MUCH_SLOWER * files.warm_batch_s:
            yield f"In the long run, expect one process to need about {format_seconds(later_s)} for a batch."
    elif not fits and files.why_not_cold:
        yield "The dataset outgrows the cache, so loading may slow down once the cached files are used up."
    elif fits and not files.is_lower_bound:
        now_s, warm_s = measured.batch_s(), files.warm_batch_s
        if now_s > _MUCH_SLOWER * warm_s and measured.batch_s("wait") > (now_s - warm_s) / 2:
            yield (
                "Many of these files were not cached yet. They all fit, so from the second epoch on a "
                f"batch takes {format_seconds(warm_s)} instead of {format_seconds(now_s)}."
            )


def _on_ranks(loop: Loop) -> Iterator[str]:
    if not loop.each_rank:
        return
    fastest, *_, slowest = sorted(loop.each_rank, key=lambda rank: rank.wait_s + rank.compute_s)
    more_wait_s, more_compute_s = slowest.wait_s - fastest.wait_s, slowest.compute_s - fastest.compute_s
    if more_wait_s + more_compute_s > _SLOWER_RANK * (loop.wait_s + loop.step_s):
        how = "waits longer for its batches" if more_wait_s > more_compute_s else "computes longer"
        yield (
            f"Rank {slowest.rank} is slower than rank {fastest.rank} by "
            f"{format_seconds(more_wait_s + more_compute_s)} a step, as it {how}. All ranks go at its pace."
        )


def _on_loop(measured: ProfileMeasurements, loop: Loop) -> Iterator[str]:
    for switch in loop.debug_switches:
        yield f"{switch} is on, which slows every step. It is meant for debugging."
    yield from _on_ranks(loop)
    if measured.loader.kind == "iterable":
        yield "This is no DataLoader, so it has no settings to try."
    if measured.step_time_s == 0:
        yield "No training loop ran, so gains are of loading alone. Give --step-time, or profile the script."
    elif measured.step_time_s:
        yield f"A sleep of {format_seconds(measured.step_time_s)} stood in for the step."
    else:
        if not loop.training_loaders:
            yield "No backward pass was seen, so this may not be your training loader."
        if loop.training_loaders > 1:
            yield f"{loop.training_loaders} loaders feed each step. This one is waited for longest."
        if loop.unseen:
            yield f"Not seen within the budget, and so not counted: {', '.join(loop.unseen)}."


def _on_noise(measured: ProfileMeasurements, loop: Loop) -> Iterator[str]:
    periods_s = [*measured.periods_s(measured.loader.setup).values(), loop.wall_s or 0]
    if max(periods_s) > _UNSTEADY * min(periods_s):
        yield (
            f"With today's settings a step took from {format_seconds(min(periods_s))} to "
            f"{format_seconds(max(periods_s))}, so a gain may be far from its figure."
        )


def remarks(measured: ProfileMeasurements, *, still_waits: bool) -> list[str]:
    """`still_waits` says whether the step still waits after the measured fixes."""
    loop = measured.loop
    assert loop
    found = [*_on_noise(measured, loop), *_on_loop(measured, loop), *_on_cache(measured)]
    cpu_s = measured.batch_s() - measured.batch_s("wait", "idle", "sampler", "start", "hand-over")
    if measured.files and measured.files.warm_batch_s:  # which did not have to share the cores
        cpu_s = min(cpu_s, measured.files.warm_batch_s)
    if still_waits and measured.step_time_s != 0 and measured.loader.has_gradients:
        cores = math.ceil(loop.ranks * cpu_s / loop.fed_step_s)
        if cores > measured.machine.cpus:
            found.append(
                f"With the code as it is, workers on {format_count(cores, 'core')} would feed the step. "
                f"This machine has {measured.machine.cpus}."
            )
    return found
