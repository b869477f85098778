"""Which files a loader reads, how large they all are, and what they cost when they are not cached."""

import math
import operator
import os
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

from iobench.core.errors import Error
from iobench.diagnosis.cold import cold_check
from iobench.results.profile import Files, Pipeline
from iobench.storage.base import walk_files
from iobench.storage.eviction import can_evict
from iobench.storage.local import LOCAL
from iobench.system.limits import is_in_memory

_LISTING_S = 0.5
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
_ARRAY_SUFFIXES = (".h5", ".hdf5", ".nc", ".npz", ".nii", ".nii.gz", ".b2nd", ".tif", ".tiff")


def _suffix_of(path: str) -> str:
    suffix = os.path.splitext(path)[1]
    return "" if suffix[1:].isdigit() else suffix  # a zarr chunk


def _size_bytes(path: str) -> int:
    status = LOCAL.find(path)
    return status.size_bytes if status else 0


def _dataset_bytes(inspected: dict[str, Any], folder: str, samples_share: float | None) -> tuple[int, bool]:
    """Return the size of all files that are like those seen, and whether it is only a lower bound."""
    opened = inspected["opened"]
    held_bytes = sum(_size_bytes(path) for path in inspected["held"] if path not in opened)
    if not opened:
        return held_bytes, False
    suffixes, deadline_s = set(map(_suffix_of, opened)), time.perf_counter() + _LISTING_S
    listed_bytes, is_whole = 0, True
    try:
        for path in walk_files(LOCAL, folder):
            listed_bytes += _size_bytes(path) if _suffix_of(path) in suffixes else 0
            if not (is_whole := time.perf_counter() < deadline_s):
                break
    except OSError:
        is_whole = False
    if samples_share is None or sum(opened.values()) > 1.2 * len(opened):
        return held_bytes + listed_bytes, not is_whole
    # The folder may also hold files that this loader never reads.
    by_count = round(statistics.fmean(map(_size_bytes, opened)) * inspected["opens"] / samples_share)
    return held_bytes + (min(by_count, listed_bytes) if is_whole else by_count), False


def _cold_facts(
    inspected: dict[str, Any], path: str, data: str | None, batch_samples: float
) -> dict[str, Any]:
    warm, cold = inspected["warm"], inspected.get("cold")
    if is_in_memory(path):
        return {"why_not_cold": "they are in memory"}
    if not can_evict():
        return {"why_not_cold": "this system cannot evict a file"}
    if not cold:
        hint = "give --data FOLDER before the script, which lets iobench evict them"
        return {"why_not_cold": "none of them lies below --data" if data else hint}
    stored_bytes = min(warm["read_bytes"], sum(map(_size_bytes, inspected["opened"])) / inspected["batches"])
    check = cold_check(None, cold["disk_bytes"] / max(1, stored_bytes), cold["batch_s"] / warm["batch_s"])
    if check == "failed":
        return {
            "why_not_cold": "they were not seen to leave the cache, perhaps as your script keeps them mapped"
        }
    return {
        "cold_batch_s": cold["batch_s"],
        "cold_check": check,
        "disk_bytes_per_sample": cold["disk_bytes"] / batch_samples or None,
    }


def _store_around(path: str) -> str | None:
    """Return the outermost zarr store that holds a chunk."""
    stores = [p for p in Path(path).parents if any((p / name).exists() for name in _ZARR_MARKS)]
    return str(stores[-1]) if stores else None


def _as_source(example: str, folder: str, is_alone: bool, shape: list[int] | None) -> list[str]:
    """Return the arguments with which `iobench run` would read what a sample reads."""
    from iobench.reading.reader import open as open_reader

    store = _store_around(example)
    if not shape or not (store or example.endswith(_ARRAY_SUFFIXES)):
        return []
    try:
        with open_reader(store or example) as reader:
            stored = max((reader.info(n).shape for n in range(min(len(reader), 8))), key=math.prod)
    except Error:
        return []
    path = (store or example) if is_alone or (store and folder.startswith(store)) else folder
    if list(stored[1:]) == shape:
        return [path, "--rows"]
    crop = [1] * (len(stored) - len(shape)) + shape[-len(stored) :]
    return [path, "--crop", ",".join(map(str, crop))] if all(map(operator.le, crop, stored)) else [path]


def pipeline_of(inspected: dict[str, Any], batch_size: int | None) -> Pipeline:
    samples, shape = inspected.get("batch_samples") or batch_size or 1, inspected["shape"]
    return Pipeline(
        batch_samples=samples,
        batch_bytes=round(inspected["batch_bytes"]),
        sample_shape=shape[1:] if shape and shape[0] == samples else shape,
        helper_threads=inspected["warm"]["helper_threads"],
        shared_file=inspected["shared_file"],
        is_sharded="batch_samples" in inspected or inspected["asks_which_worker"],
        batch_arrays=inspected["batch_arrays"],
        decodes_all=inspected.get("decodes_all", False),
        draftable=inspected.get("draftable"),
        cacheable=inspected.get("cacheable"),
        cached_sample_bytes=inspected.get("cached_bytes", 0) / inspected.get("few_samples", 1),
    )


def files_of(
    inspected: dict[str, Any], pipeline: Pipeline, samples: int | None, data: str | None
) -> Files | None:
    if not (paths := list({**inspected["opened"], **dict.fromkeys(inspected["held"])})):
        return None
    below = [path for path in paths if data and os.path.realpath(path).startswith(os.path.join(data, ""))]
    folder = os.path.commonpath([os.path.dirname(path) for path in below or paths])
    traced = inspected["batches"] * pipeline.batch_samples
    listed = data if below and data and len(paths) < 3 else folder
    dataset_bytes, is_lower_bound = _dataset_bytes(inspected, listed, traced / samples if samples else None)
    example = max(paths, key=lambda path: inspected["opened"].get(path, 1) * _size_bytes(path))
    return Files(
        folder=folder,
        example=example,
        as_source=_as_source(example, folder, len(paths) == 1, pipeline.sample_shape),
        suffixes=[suffix for suffix, _ in Counter(map(_suffix_of, paths)).most_common(3)],
        opened_per_sample=inspected["opens"] / traced,
        held_open=len(set(inspected["held"]) - set(inspected["opened"])),
        read_bytes_per_sample=inspected["warm"]["read_bytes"] / pipeline.batch_samples,
        used_bytes_per_sample=pipeline.batch_bytes / pipeline.batch_samples,
        dataset_bytes=dataset_bytes,
        is_lower_bound=is_lower_bound,
        warm_batch_s=inspected["warm"]["batch_s"],
        **_cold_facts(inspected, paths[0], data, pipeline.batch_samples),
    )
