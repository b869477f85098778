"""`iobench run` on each simulated storage, with its advice followed as printed.

    python -m benchmarks.far_advice [--publish] [share|busy|disk|bucket ...]

The dataset is taken not to fit in memory, so every file is evicted before a loader reads it once.
"""

import contextlib
import io
import re
import statistics
import sys
import time
from pathlib import Path

import fsspec
import soundfile

from benchmarks import common, following
from iobench.results import Result
from iobench.storage.base import walk_files
from iobench.storage.eviction import evict
from iobench.storage.local import LOCAL
from iobench.storage.pools import DESCRIPTORS

_ROUNDS, _MOST_S, _FORGETTING_S = 3, 4, 3.1


def from_a_bucket(url):
    # With any more concurrency, s3fs asks for each object's size first.
    fetched = fsspec.filesystem("s3", max_concurrency=1).cat_file(url)
    return following.two_seconds(soundfile.read(io.BytesIO(fetched), dtype="float32")[0])


def cold_rate(loader, files):
    """A loader's second epoch: its workers are up. Whole turns of their batches count."""
    lanes, rates = max(1, loader.num_workers), []
    for _ in range(1 + _ROUNDS):
        DESCRIPTORS.empty()
        evict(files)
        time.sleep(_FORGETTING_S * bool(files))
        started_s, samples = time.perf_counter(), 0
        batches = iter(loader)
        for number, batch in enumerate(batches, 1):
            samples += len(batch)
            if not number % lanes and time.perf_counter() - started_s > _MOST_S:
                break
        rates.append(samples / (time.perf_counter() - started_s))
        if loader.num_workers:
            list(batches)  # or they would go on reading
    loader._iterator = None
    return statistics.median(rates[1:])


def advised(folder, storage):
    clips = common.speech(folder, 4096)
    with contextlib.ExitStack() as cleanup:
        if storage == "bucket":
            cleanup.enter_context(common.slow_bucket(folder))
            path, dataset, files = f"s3://{clips.name}", following.UsersDataset(clips, from_a_bucket), []
            dataset.paths = [file.replace(str(clips), path) for file in dataset.paths]
        else:
            mount = cleanup.enter_context(
                common.slow_mount(storage, folder, folder.with_name(f"{folder.name}-mount"))
            )
            path, dataset = (
                mount / clips.name,
                following.UsersDataset(mount / clips.name, following.with_soundfile),
            )
            files = dataset.paths
        following.run(
            f"iobench run {path} --crop 2s --memory 10M --json {folder}/far.json > {folder}/{storage}.txt"
        )
        result = Result.load(folder / "far.json")
        before, cells = cold_rate(following.users_loader(dataset, result, 0), files), []
        for step in result.verdict.steps:
            read = files
            if step.is_shell:
                following.run(step.command)
                made = Path(re.search(r"Dataset\('(.*?)'", step.code)[1])
                cleanup.callback(common.remove, made)
                read = list(walk_files(LOCAL, str(made)))
            after = cold_rate(following.loader_after(step, dataset, result), read)
            error = step.speedup * before / after - 1
            cells.append(
                f"{step.action}, {step.after.workers} workers: "
                f"{step.speedup:.2f}x / {after / before:.2f}x ({error:+.0%})"
            )
            print(f"{step.after.samples_per_s:.0f} for {after:.0f}/s after {before:.0f}", file=sys.stderr)
            before = after
    speed = f"{1e3 * result.storage.latency_s:.1f} ms, {result.storage.bytes_per_s / 1e6:.0f} MB/s"
    return f"`{storage}`", speed, "; ".join(cells), f"{result.duration_s:.0f} s"


def main():
    storages = [word for word in sys.argv[1:] if word != "--publish"] or ("share", "busy", "disk", "bucket")
    with common.data_folder() as folder:
        rows = common.announced(advised(folder, storage) for storage in storages)
        table = common.table(("Simulated storage", "Found", "Fixes, promised / delivered", "Took"), rows)
        common.publish("far-advice", f"{table}\n\n{common.machine(folder)}")


if __name__ == "__main__":
    main()
