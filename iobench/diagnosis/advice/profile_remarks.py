"""What a profile's figures suggest beside its steps."""

import math
import os
from collections.abc import Iterator

from iobench.core.units import format_count, format_seconds
from iobench.diagnosis.advice.forecast import hit_share
from iobench.results.profile import LoaderSetup, ProfileMeasurements

_MUCH_SLOWER, _DISAGREES = 1.3, 2
_OTHERS_SHARE = 0.2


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


def _on_noise(measured: ProfileMeasurements) -> Iterator[str]:
    if measured.files and (warm_s := measured.files.warm_batch_s):
        least_s, most_s = measured.batch_s() - measured.batch_s("wait"), measured.batch_s()
        if not least_s / _DISAGREES < warm_s < most_s * _DISAGREES:
            yield (
                f"A batch took {format_seconds(most_s)} in one pass and {format_seconds(warm_s)} in another. "
                "The machine is busy or the samples are uneven, so trust the shares over the times."
            )


def _on_samples(measured: ProfileMeasurements) -> Iterator[str]:
    workers, pipeline = measured.loader.setup.workers, measured.pipeline
    if not pipeline or workers < 2:
        return
    if pipeline.shared_file and measured.loader.start_method == "fork":
        yield (
            f"Your workers share one position in {os.path.basename(pipeline.shared_file)}, and may read "
            "each other's bytes. Open it in each worker."
        )
    if not pipeline.is_sharded:
        yield (
            f"The dataset never calls get_worker_info, so unless it draws at random, "
            f"each sample comes {workers} times an epoch."
        )


def _on_loop(measured: ProfileMeasurements) -> Iterator[str]:
    if measured.loader.kind == "iterable":
        yield "This is no DataLoader, so it has no settings to try."
    if not (loop := measured.loop):
        if not measured.step_time_s:
            yield "No training loop ran, so gains are of loading alone. Give a step time, or the script."
        return
    if not loop.training_loaders:
        yield "No backward pass was seen, so this may not be your training loader."
    if loop.training_loaders > 1:
        yield f"{loop.training_loaders} loaders feed each step. This is the one that is waited for longest."
    if loop.others_share > _OTHERS_SHARE:
        yield f"{loop.others_share:.0%} of the time went to other loaders' loops, such as validation."


def remarks(measured: ProfileMeasurements, unfed: LoaderSetup | None) -> list[str]:
    """`unfed` is the advised setup, if the step still waits with it."""
    found = [*_on_samples(measured), *_on_cache(measured), *_on_noise(measured), *_on_loop(measured)]
    ranks, cpu_s = (
        measured.loop.ranks if measured.loop else 1,
        measured.batch_s() - measured.batch_s("wait", "idle"),
    )
    if unfed and measured.step_s:
        cores = math.ceil(ranks * cpu_s / measured.step_s)
        if cores + ranks > measured.machine.cpus and cores > 1:
            found.append(
                f"With the code as it is, workers on {format_count(cores, 'core')} would feed the step. "
                f"This machine has {measured.machine.cpus}."
            )
    return found
