"""What the figures suggest but only the user can decide."""

from collections.abc import Iterator

from iobench.core.crops import Crop
from iobench.core.units import format_bytes, format_number, format_seconds
from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.diagnosis.advice.storage import storage_remarks
from iobench.results import Measurements

_CEILING_SHARE, _NEGLIGIBLE_SHARE = 0.7, 0.02
_WASTEFUL_CHUNKS = 4
# Each worker keeps two batches ready, and the training loop holds one more.
_BATCHES_PER_WORKER = 2
_RESAMPLING = (
    " If it resamples, say so with --sample-rate: a resampled copy then competes, read by your function."
)


def shared_memory_remark(measured: Measurements, workers: int) -> str | None:
    workload, free_bytes = measured.workload, measured.machine.shared_memory_bytes
    if not workers or free_bytes is None:
        return None
    need_bytes = (_BATCHES_PER_WORKER * workers + workload.gpus) * workload.batch_size * workload.sample_bytes
    sizes = (
        f"{workers} workers need about {format_bytes(need_bytes)} of "
        f"/dev/shm, which has {format_bytes(free_bytes)}"
    )
    if need_bytes <= free_bytes:
        return f"{sizes}: enough."
    if need_bytes > workload.memory_bytes and need_bytes > measured.machine.cache_memory_bytes:
        return f"{sizes}: too little, and so is the free memory. Use smaller batches or fewer workers."
    return f"{sizes}: too little. In Docker, start with --shm-size={-(-2 * need_bytes // 2**30)}g."


def _on_memory(forecast: Forecast, now: Setup) -> str | None:
    dataset, workload = forecast.measured.dataset, forecast.measured.workload
    warm = forecast.trial(now, "warm")
    if warm is None or warm.is_slow or dataset.in_memory or forecast.assumes_cached:
        return None
    if forecast.contenders[now.contender].is_remote:
        return None
    memory = format_bytes(workload.memory_bytes)
    if forecast.cached_share(now.contender) == 1:
        cold = forecast.trial(now, "cold")
        slower = cold and warm.samples_per_s * (1 / cold.samples_per_s + forecast.reclaim_s(now))
        beyond = (
            f" Far beyond that it loads {format_number(slower)}x slower." if slower and slower >= 1.3 else ""
        )
        fits = "Going by the items seen, it fits" if dataset.is_size_estimated else "It all fits"
        return f"{fits} in memory, and will until it grows to {memory}.{beyond}"
    steps = workload.epoch_samples / (workload.batch_size * workload.gpus)
    fitting_s = steps * forecast.step_period_s(now, warm.samples_per_s)
    return (
        f"The data outgrows the cache at {memory}. With {format_bytes(dataset.size_bytes)} of free memory an "
        f"epoch would take {format_seconds(fitting_s)} instead of "
        f"{format_seconds(forecast.outlook(now).epoch_s)}."
    )


def _on_ceiling(forecast: Forecast, last: Setup) -> str | None:
    name = next((c.name for c in forecast.contenders.values() if c.role == "ceiling"), "")
    ceiling = forecast.trial(Setup(name, last.workers), "warm")
    if ceiling is None or forecast.rate(last) < _CEILING_SHARE * ceiling.samples_per_s:
        return None
    return (
        f"Little more is to be had from a DataLoader: with {last.workers or 'no'} workers, a reader that "
        f"does nothing reaches about {format_number(ceiling.samples_per_s)} samples/s."
    )


def _on_data(measured: Measurements) -> Iterator[str]:
    dataset, workload = measured.dataset, measured.workload
    if dataset.trainer:
        yield (
            f"Only what stock {dataset.trainer} loads is advised. Its augmentation "
            "comes on top of these figures, and "
            "often outweighs them: iobench profile -m nnunetv2.run.run_training ARGS times both."
        )
    if len(dataset.sample_rates) > 1 and not workload.sample_rate:
        rates = ", ".join(f"{rate:,}" for rate in dataset.sample_rates[:4])
        yield (
            f"The clips have several rates ({rates} Hz). If you resample "
            "on every read, say so with --sample-rate, and a resampled copy competes."
        )
    if workload.baseline == "librosa" and not workload.sample_rate:
        yield "librosa was timed at the files' own rate. Unless you give it sr=None, add --sample-rate."
    if dataset.unseekable_share and workload.crop != str(Crop()):
        yield (
            f"{dataset.unseekable_share:.0%} of the items cannot seek, "
            "so a crop decodes all that lies before it."
        )
    if dataset.group_rows > 1:
        group_bytes = dataset.size_bytes * dataset.group_rows // dataset.items
        yield (
            f"A random read decodes a whole row group: {dataset.group_rows:,} rows, or "
            f"{format_bytes(group_bytes)}, for each sample. Convert the table, or save it as Arrow with "
            "save_to_disk, whose rows are read one by one."
        )
    if dataset.chunks and (dataset.chunk_amplification or 0) > _WASTEFUL_CHUNKS:
        yield (
            f"Chunks of {'x'.join(map(str, dataset.chunks))} do not fit the read: each sample decodes "
            f"{format_number(dataset.chunk_amplification or 0)} times the bytes that it needs."
        )
    outgrows = dataset.size_bytes > workload.memory_bytes
    if dataset.trainer:
        return
    if "float64" in dataset.dtypes:
        yield "The data is float64. If float32 is precise enough, converting with --cast float32 halves it."
    elif "float32" in dataset.dtypes and outgrows:
        yield "The data is float32. If float16 or int16 is precise enough, converting with --cast halves it."


def remarks(forecast: Forecast, now: Setup, last: Setup) -> list[str]:
    measured = forecast.measured
    found = [
        *storage_remarks(forecast, now, last),
        _on_memory(forecast, now),
        _on_ceiling(forecast, last),
        *_on_data(measured),
    ]
    own = forecast.trial(Setup(now.contender, 0), "warm")
    if measured.rest_s_per_sample is not None and own:
        total_s = max(1 / own.samples_per_s, measured.rest_s_per_sample)
        rest_s = measured.rest_s_per_sample
        split = (
            f"about {format_seconds(total_s - rest_s)} is reading. The other {format_seconds(rest_s)} "
            "was added to every contender's time."
            if rest_s > _NEGLIGIBLE_SHARE * total_s
            else "nearly all of it is reading."
        )
        may_resample = bool(measured.dataset.sample_rates and not measured.workload.sample_rate)
        found.insert(
            0, f"Your function takes {format_seconds(total_s)} a sample: {split}{_RESAMPLING * may_resample}"
        )
    if now.workers and (shared := shared_memory_remark(measured, now.workers)) and "too little" in shared:
        found.append(shared)
    return list(filter(None, found))
