"""`run`'s readers and conversions on the files that a loader reads, charged with the rest of its work."""

import time
from collections import Counter

from iobench.core.crops import Crop
from iobench.core.errors import Error
from iobench.core.items import Info
from iobench.diagnosis.advice.forecast import Forecast
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.profiling.emulation import Load, StandIn
from iobench.diagnosis.profiling.experiments import Experiments
from iobench.diagnosis.profiling.files import common_folder, is_below, suffix_of
from iobench.diagnosis.profiling.passes import Traced
from iobench.diagnosis.stages import staged
from iobench.formats import registry
from iobench.reading.source import Source
from iobench.results.profile import READING, Pipeline, ProfileMeasurements
from iobench.sources.options import SourceOptions
from iobench.storage.local import LOCAL

_LEAST_READING_SHARE = 0.25
_SHARE = 0.25
_LEAST_WAVEFORM = 2000
_STORE_DEPTH = 8
_CONVERT_FROM, _REVISITS_FROM = 1.3, 1.5


def _container_of(path: str) -> str | None:
    """Return the file if iobench reads it, or the store that it is a chunk of."""
    for _ in range(_STORE_DEPTH):
        if registry.by_suffix(path):
            return path
        path = path.rpartition("/")[0]
    return None


def _readable(traced: Traced) -> list[str]:
    """Return those that iobench reads of the kind of file that the loader takes most bytes from."""
    sizes = Counter[str]()
    for path in (paths := [*traced.opened, *traced.held]):
        sizes[suffix_of(path)] += status.size_bytes if (status := LOCAL.find(path)) else 0
    largest = sizes.most_common(1)[0][0]
    return sorted({found for path in paths if suffix_of(path) == largest and (found := _container_of(path))})


def is_worth_trying(measured: ProfileMeasurements, traced: Traced | None) -> bool:
    is_reading = measured.batch_s(*READING) >= _LEAST_READING_SHARE * measured.batch_s()
    is_ours = any(cost.name == "iobench.Dataset" for cost in measured.costs)
    can_change = measured.loader.kind in ("DataLoader", "dataset") and not is_ours
    return bool(traced and is_reading and can_change and _readable(traced))


def _read_pattern(info: Info, pipeline: Pipeline) -> tuple[Crop, bool, bool]:
    """Return the crop, and whether samples are rows and mono. Any doubt is charged as whole items."""
    shape = tuple(pipeline.sample_shape or ())
    if rate := info.sample_rate and (pipeline.resamples_to or info.sample_rate):
        if (
            len(shape) not in (1, 2)
            or max(shape) < _LEAST_WAVEFORM
            or max(shape) * info.shape[0] < shape[0] * shape[-1] * (len(shape) - 1)
        ):
            return Crop(), False, False
        return (
            Crop(seconds=max(shape) / rate),
            False,
            info.shape[0] > 1 and (len(shape) == 1 or min(shape) == 1),
        )
    if shape and shape == info.shape[1:] and info.shape[0] > 1:
        return Crop(), True, False
    lengths = shape[-len(info.shape) :]
    fits = len(lengths) == len(info.shape) and all(
        length <= size for length, size in zip(lengths, info.shape)
    )
    return Crop(lengths) if fits and lengths != info.shape else Crop(), False, False


def _flags(paths: list[str], measured: ProfileMeasurements, pipeline: Pipeline) -> tuple[Source, Flags]:
    pattern = f"*{suffix_of(paths[0])}" if len(paths) > 1 and LOCAL.is_file(paths[0]) else None
    source = Source.open(
        paths[0] if len(paths) == 1 else common_folder(paths), SourceOptions(pattern=pattern)
    )
    info = max(
        (array.info for array in source.describe(range(min(8, source.count)))), key=lambda i: i.size_bytes
    )
    crop, rows, mono = _read_pattern(info, pipeline)
    source = source.as_rows() if rows else source
    # The printed code has to keep the epoch's length, or short epochs would eat its gain.
    revisits = (measured.loader.samples or 0) > _REVISITS_FROM * source.count
    return source, Flags(
        crop,
        max(1, round(pipeline.batch_samples)),
        sampler="replacement" if revisits else None,
        epoch_samples=measured.loader.samples,
        sample_rate=pipeline.resamples_to if info.sample_rate else None,
        mono=mono,
    )


def try_readers(experiments: Experiments, traced: Traced | None, data: str | None) -> dict[str, StandIn]:
    """Return iobench on the files as they are and, if that is clearly faster, on their best conversion."""
    measured, clock = experiments.measured, experiments.clock
    if not traced or not (pipeline := measured.pipeline) or not measured.files or clock.left_s < 0:
        return {}
    try:
        source, flags = _flags(_readable(traced), measured, pipeline)
        origins = {source.catalog.origin(position).path for position in range(source.count)}
        evict = data is not None and all(is_below(path, data) for path in origins)
        with staged(
            lambda: source, flags, time.perf_counter(), _SHARE * clock.budget_s, clock.report, evict=evict
        ) as stages:
            stages.screen_readers()
    except Error as error:
        experiments.doubt(f"iobench's own readers could not be tried: {error}")
        return {}
    forecast, loads = Forecast(stages.measurements()), {}
    items = pipeline.batch_samples * max(
        1, measured.files.opened_per_sample * all(map(registry.by_suffix, traced.opened))
    )
    rest_cpu_s, rest_idle_s = measured.batch_s("transform", "collate"), measured.batch_s("idle")
    for setup in forecast.setups:
        warm = forecast.trial(setup, "warm")
        reading_s = items / forecast.rate(setup)
        cpu_s = min(reading_s, items * warm.cpu_s_per_sample) if warm else reading_s
        loads[setup.contender] = Load(rest_cpu_s + cpu_s, rest_idle_s + reading_s - cpu_s)
    if not loads:
        experiments.doubt("iobench's own readers need cold trials here, and so --data FOLDER.")
    chosen: list[str] = []
    for roles in (("reader",), ("copy", "convert")):
        names = [name for name in loads if forecast.contenders[name].role in roles]
        best = min(names, key=lambda name: loads[name].seconds, default=None)
        if best and all(loads[best].seconds * _CONVERT_FROM < loads[other].seconds for other in chosen):
            chosen.append(best)
    experiments.note(contenders=[forecast.contenders[name] for name in chosen])
    return {name: StandIn(loads[name], pipeline.batch_bytes) for name in chosen}
