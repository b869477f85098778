"""What the figures suggest but only the user can decide."""

from collections.abc import Iterator

from iobench.core.crops import Crop
from iobench.core.units import format_bytes, format_number, format_seconds
from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.diagnosis.advice.gains import REWRITE
from iobench.diagnosis.advice.storage import storage_remarks
from iobench.results import Measurements

_CEILING_SHARE = 0.7
_WASTEFUL_CHUNKS = 4
# Each worker keeps two batches ready, and the training loop holds one more.
_BATCHES_PER_WORKER = 2


def _shared_bytes(measured: Measurements, workers: int) -> int:
    workload = measured.workload
    return (_BATCHES_PER_WORKER * workers + workload.gpus) * workload.batch_size * workload.sample_bytes


def shared_memory_remark(measured: Measurements, workers: int) -> str | None:
    """Say so if there is too little for these workers."""
    free_bytes, need_bytes = measured.machine.shared_memory_bytes, _shared_bytes(measured, workers)
    if not workers or free_bytes is None or need_bytes <= free_bytes:
        return None
    sizes = (
        f"{workers} workers need about {format_bytes(need_bytes)} of "
        f"/dev/shm, which has {format_bytes(free_bytes)}"
    )
    if need_bytes > max(measured.workload.memory_bytes, measured.machine.cache_memory_bytes):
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
        fits = "Going by the items seen, it fits" if dataset.is_size_estimated else "It all fits"
        text = f"{fits} in memory, and will until it grows to {memory}."
        cold = forecast.trial(now, "cold")
        if cold and (slower := warm.samples_per_s / cold.samples_per_s) >= REWRITE.value:
            text += f" Far beyond that it loads about {format_number(slower)}x slower."
        return text
    steps = workload.epoch_samples / (workload.batch_size * workload.gpus)
    fitting_s = steps * forecast.period_s(now, warm.samples_per_s)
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
        f"Little more is to be had from a DataLoader: with {last.workers} workers, a reader that "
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
    if dataset.unseekable_share and workload.crop != str(Crop()) and not workload.resize:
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
        shared_memory_remark(measured, now.workers),
    ]
    return list(filter(None, found))
