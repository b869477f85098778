"""Looking inside a loader, in a fork: its files, and what workers or a thread would do to it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import sys
import threading
import time
from typing import Any, Callable, Iterator

from ..stalls import io_counters
from . import side
from .caching import digest_of, size_of
from .discovery import address_of, arrays_in
from .drafting import draftable
from .files import held_files, watch
from .places import package_of
from .randomness import own_states, random_states, seed_all
from .repeated_work import Calls, cacheable
from .settings import Settings
from .variants import alone, has_default_collate, is_iterable, setup_of, some_indices, variant_of

_FEW_SAMPLES, _MOST_BATCHES, _MOST_PATHS = 4, 64, 2000
_MANY_WORKERS, _DRAFTED_SAMPLES = 4, 6


class _Worker:
    """Stands in for torch's worker info, and notes whether the dataset asks which worker it is in."""

    def __init__(self, dataset: Any, workers: int) -> None:
        self.dataset, self.seed, self.workers, self.was_asked = dataset, 0, workers, False

    def __getattr__(self, name: str) -> Any:
        self.was_asked |= name in ("id", "num_workers")
        return {"id": 0, "num_workers": self.workers}.get(name)


def _innermost(dataset: Any) -> Any:
    """Look through `Subset` and `ConcatDataset`."""
    if package_of(type(dataset).__module__) != "torch":
        return dataset
    parts = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", ())
    return _innermost(parts[0]) if parts else dataset


def _works_on_a_thread(load: Callable[[], Any]) -> bool:
    loaded: list[Any] = []
    thread = threading.Thread(target=lambda: loaded.append(load()))
    thread.start()
    thread.join()
    return bool(loaded)


def _reuses_memory(first: Any, second: Any) -> bool:
    addresses = [
        {address_of(array) for array in arrays_in(batch) if size_of(array)} for batch in (first, second)
    ]
    return bool(addresses[0] & addresses[1])


def _gives_whole_batches(loader: Any, own_iter: Callable[[Any], Any], batch: Any) -> bool:
    if type(batch) is not list or not has_default_collate(loader):
        return False
    try:
        whole = {**setup_of(loader), "workers": 0, "pins": False, "whole_batches": True}
        at_once = next(own_iter(variant_of(loader, whole, [batch])))
    except Exception:
        return False
    return digest_of(at_once) == digest_of(next(alone(loader, own_iter, [batch])))


def _counter(owners: tuple[Any, ...], entries: Iterator[Any]) -> str:
    """Return what a sampler or a stream counts as it goes. A checkpoint may hold that."""
    next(entries, None)
    settings = Settings(*owners)
    next(entries, None)
    return settings.changed(int)


def _second_batch_s(batches: Iterator[Any]) -> float:
    next(batches, None)
    started_s = time.thread_time()
    next(batches, None)
    return time.thread_time() - started_s


def _decodes_all(worker: _Worker, stream: Callable[[], Iterator[Any]]) -> bool:
    """A worker that does the others' work too takes the longer for a batch the more of them there are."""
    seconds = []
    for worker.workers in (1, _MANY_WORKERS):
        seconds.append(_second_batch_s(stream()))
    return seconds[1] > 0.6 * _MANY_WORKERS * seconds[0]


def _replay(batches: Iterator[Any], count: int) -> dict[str, float]:
    """With the same seeds, the same files are read."""
    seed_all()
    before, started_s = io_counters(os.getpid()), time.perf_counter()
    other_threads_s = time.process_time() - time.thread_time()
    for _ in itertools.islice(batches, count):
        pass
    seconds = time.perf_counter() - started_s
    other_threads_s = time.process_time() - time.thread_time() - other_threads_s
    grown = {name: value - before[name] for name, value in io_counters(os.getpid()).items()}
    return {
        "batch_s": seconds / count,
        "read_bytes": grown.get("rchar", 0) / count,
        "disk_bytes": grown.get("read_bytes", 0) / count,
        "helper_threads": other_threads_s / seconds,
    }


def _evict(paths: list[str], data: str) -> bool:
    """Only what really lies below the folder that the user has named: a link may lead out of it."""
    below = [
        path for path in paths if os.path.join(os.path.realpath(path), "").startswith(os.path.join(data, ""))
    ]
    for path in below:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            with contextlib.suppress(OSError):
                os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return bool(below)


def _trace(batches: Iterator[Any], calls: Calls, seconds: float) -> dict[str, Any]:
    sizes, batch, started_s = [], None, time.perf_counter()
    seed_all()
    watch.listener = calls.see
    sys.setprofile(calls)
    for batch in itertools.islice(batches, _MOST_BATCHES):
        sizes.append(size_of(batch))
        if time.perf_counter() - started_s > seconds:
            break
    sys.setprofile(None)
    watch.listener = None
    calls.next_sample()
    arrays = list(arrays_in(batch, 4))
    return {
        "traced_s": time.perf_counter() - started_s,
        "batches": len(sizes),
        "batch_bytes": sum(sizes) / len(sizes),
        "batch_arrays": len(arrays),
        "shape": list(max(arrays, key=size_of).shape) if arrays else None,
        "opened": dict(calls.paths.most_common(_MOST_PATHS)),
        "opens": sum(calls.paths.values()),
        "held": held_files(),
    }


def inspect(
    loader: Any, own_iter: Callable[[Any], Any], seconds: float, cache_folder: str, data: str | None
) -> dict[str, Any]:
    dataset, is_stream = _innermost(loader.dataset), is_iterable(loader)
    worker = _Worker(loader.dataset, max(1, loader.num_workers))
    if loader.num_workers or is_stream:
        sys.modules["torch.utils.data._utils.worker"]._worker_info = worker  # type: ignore[attr-defined]
    if loader.num_workers and loader.worker_init_fn:
        loader.worker_init_fn(0)
    indices = None if is_stream else some_indices(loader, _MOST_BATCHES, seconds)
    is_batched = bool(indices) and loader.batch_sampler is not None
    few = indices and [list(indices[0])[:_FEW_SAMPLES] if is_batched else indices[0]]

    def batches() -> Iterator[Any]:
        return alone(loader, own_iter, indices)

    def load(chosen: list[Any] | None = few) -> Any:
        return next(alone(loader, own_iter, chosen))

    first = load()  # pays for imports and compilation
    found: dict[str, Any] = {"shared_connection": side.has_dropped_a_connection()}
    pending = alone(loader, own_iter, few)  # which draws a seed
    before, own_before = random_states(dataset), own_states(dataset)
    found["reuses_memory"] = _reuses_memory(first, next(pending))
    found["draws"] = before != random_states(dataset)
    found["own_generators"] = [
        n for n, state in own_states(dataset).items() if own_before.get(n, state) != state
    ]
    package = package_of(type(dataset).__module__)
    calls = Calls("" if package == "torch" else package)
    found.update(_trace(batches(), calls, seconds))
    found["warm"] = _replay(batches(), found["batches"])
    if data and hasattr(os, "posix_fadvise") and _evict([*calls.paths, *found["held"]], data):
        found["cold"] = _replay(batches(), found["batches"])
    found.update(
        shared_file=side.moved_file(),
        asks_which_worker=worker.was_asked,
        reseeds=calls.reseeds,
        has_set_epoch=any(hasattr(type(each), "set_epoch") for each in (dataset, loader.dataset)),
        can_limit_threads=importlib.util.find_spec("threadpoolctl") is not None,
        works_on_a_thread=not loader.num_workers and _works_on_a_thread(load),
    )
    if is_stream:
        found["counter"] = _counter((dataset,), batches())
    else:
        sampler = loader._index_sampler
        found["counter"] = _counter((getattr(sampler, "sampler", None), sampler), iter(sampler))
    if indices and few:
        found["batch_samples"] = len(indices[0]) if is_batched else 1
        found["few_samples"] = len(few[0]) if is_batched else 1
        found["whole_batches"] = not calls.paths and _gives_whole_batches(loader, own_iter, indices[0])
        found.update(cacheable(calls, found["traced_s"], load, cache_folder))
        singles = [[index] for batch in indices for index in batch] if is_batched else indices
        loads = [functools.partial(load, [one]) for one in singles[:_DRAFTED_SAMPLES]]
        if found["opens"] < 1.5 * found["batches"] * found["batch_samples"]:  # a mask would not follow
            found.update(draftable(loads, draws=found["draws"] or bool(found["own_generators"])))
    elif worker.was_asked and loader.num_workers > 1:
        found["decodes_all"] = _decodes_all(worker, batches)
    return found
