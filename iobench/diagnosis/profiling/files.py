"""Which files a loader reads, how large they all are, and what they cost when they are not cached."""

import os
import statistics
import time
from collections import Counter

from iobench.diagnosis.profiling.experiments import Experiments
from iobench.diagnosis.profiling.passes import Traced, replay_traced, trace_files
from iobench.diagnosis.trials.interface import Failure
from iobench.diagnosis.trials.passes import cold_check
from iobench.results.profile import Files
from iobench.storage.eviction import can_evict
from iobench.storage.local import LOCAL
from iobench.system.limits import file_system, is_in_memory

_TRACING_SHARE, _LISTING_SHARE = 0.02, 0.015


def suffix_of(path: str) -> str:
    suffix = os.path.splitext(path)[1]
    return "" if suffix[1:].isdigit() else suffix  # a zarr chunk


def common_folder(paths: list[str]) -> str:
    return os.path.commonpath([os.path.dirname(path) for path in paths])


def is_below(path: str, data: str | None) -> bool:
    """A link may lead out of the folder that the user has named."""
    return data is not None and f"{LOCAL.real_path(path)}/".startswith(
        f"{LOCAL.real_path(data).rstrip('/')}/"
    )


def _size_bytes(path: str) -> int:
    status = LOCAL.find(path)
    return status.size_bytes if status else 0


def _dataset_bytes(traced: Traced, folder: str, samples: int | None, seconds: float) -> tuple[int, bool]:
    """Return the size of all files that are like those seen, and whether it is only a lower bound."""
    held_bytes = sum(_size_bytes(path) for path in traced.held if path not in traced.opened)
    if not traced.opened:
        return held_bytes, False
    suffixes, deadline_s = set(map(suffix_of, traced.opened)), time.perf_counter() + seconds
    mean_bytes = statistics.fmean(map(_size_bytes, traced.opened))
    listed_bytes, is_whole = 0, True
    try:
        for path in LOCAL.walk(folder):
            listed_bytes += _size_bytes(path) if suffix_of(path) in suffixes else 0
            if not (is_whole := time.perf_counter() < deadline_s):
                break
    except OSError:
        is_whole = False
    is_revisited = sum(traced.opened.values()) > 1.2 * len(traced.opened)
    if samples is None or is_revisited:
        return held_bytes + listed_bytes, not is_whole
    # The folder may also hold files that this loader never reads.
    by_count = round(mean_bytes * samples * len(traced.opened) / traced.samples)
    return held_bytes + (min(by_count, listed_bytes) if is_whole else by_count), False


def _why_not_cold(paths: list[str], data: str | None) -> str:
    if is_in_memory(paths[0]):
        return "they are in memory"
    if not can_evict():
        return "this system cannot evict a file"
    if data is None:
        return "give --data FOLDER before the script, which lets iobench evict them"
    return "" if any(is_below(path, data) for path in paths) else "none of them lies below --data"


def measure_files(experiments: Experiments, data: str | None) -> Traced | None:
    seconds = _TRACING_SHARE * experiments.clock.budget_s
    traced = experiments.call("tracing files", trace_files, seconds)
    if isinstance(traced, Failure) or not (paths := list({**traced.opened, **dict.fromkeys(traced.held)})):
        return None
    below = [path for path in paths if is_below(path, data)]
    folder, facts = common_folder(below or paths), experiments.measured.loader
    listed = data if below and data and len(paths) < 3 else folder
    dataset_bytes, is_lower_bound = _dataset_bytes(
        traced, listed, facts.samples, _LISTING_SHARE * experiments.clock.budget_s
    )
    files = Files(
        folder=folder,
        suffixes=[suffix for suffix, _ in Counter(map(suffix_of, paths)).most_common(3)],
        opened_per_sample=sum(traced.opened.values()) / traced.samples,
        held_open=len(set(traced.held) - set(traced.opened)),
        read_bytes_per_sample=traced.read_bytes / traced.samples,
        used_bytes_per_sample=traced.delivered_bytes / traced.samples,
        dataset_bytes=dataset_bytes,
        is_lower_bound=is_lower_bound,
        why_not_cold=_why_not_cold(paths, data),
    )
    stored_bytes = min(traced.read_bytes, sum(map(_size_bytes, below))) / traced.batches
    timed: dict[str, object] = {}
    # Warm comes first: tracing has just read these files, and the cold pass leaves them cached again.
    for evicted in ([], below) if not files.why_not_cold else ([],):
        replayed = experiments.call("timing the cache", replay_traced, traced.batches, 2 * seconds, evicted)
        if isinstance(replayed, Failure):
            break
        if not evicted:
            timed["warm_batch_s"] = replayed.batch_s
        elif (check := cold_check(replayed.resident_share, replayed.disk_bytes, stored_bytes)) == "failed":
            timed["why_not_cold"] = (
                "they were not seen to leave the cache, perhaps as your script keeps them mapped"
            )
        else:
            disk_bytes = (replayed.disk_bytes or 0) * traced.batches / traced.samples
            timed.update(
                cold_batch_s=replayed.batch_s, cold_check=check, disk_bytes_per_sample=disk_bytes or None
            )
    machine = experiments.measured.machine.model_copy(update={"file_system": file_system(paths[0])})
    experiments.note(files=files.model_copy(update=timed), machine=machine)
    return traced
