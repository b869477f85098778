"""Whether `iobench run` can be believed: repeatability, promises, false alarms, fio, and its own cost.

    python -m benchmarks.trust [--publish]

Takes about half an hour and needs fio.
"""

import collections
import contextlib
import os
import random
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil

import iobench
from benchmarks import common, device, following
from iobench.core.crops import Crop
from iobench.diagnosis.contenders.preparation import prepare
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.trials.process import TrialProcess
from iobench.diagnosis.trials.schedule import Schedule
from iobench.reading.reader import source_of
from iobench.results import Result
from iobench.storage.eviction import evict

RUNS = 10
_PIECES, _PIECE_BYTES = 128, 2**20


def watched_run(folder, path, *flags):
    """Run the command. Return its result, its seconds, and the peak memory of all its processes."""
    started_s, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, "-m", "iobench", "run", path, *flags, "--json", folder / "result.json"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):
                peak_bytes = max(peak_bytes, sum(map(_anonymous_bytes, (run, *run.children(recursive=True)))))
            time.sleep(1)
    return Result.load(folder / "result.json"), time.perf_counter() - started_s, peak_bytes


def _anonymous_bytes(process):
    with open(f"/proc/{process.pid}/smaps_rollup") as rollup:
        return 1024 * sum(
            int(line.split()[1]) for line in rollup if line.startswith(("Pss_Anon", "Pss_Shmem"))
        )


def repeated(label, runs):
    results = [result for result, _, _ in runs]
    counts = collections.Counter(" + ".join(step.action for step in r.verdict.steps) for r in results)
    yield f"{label}: steps in {RUNS} runs", "; ".join(f"{steps}: {n}" for steps, n in counts.most_common())
    for action in ("workers", "reader", "convert"):
        if gains := [step.speedup for r in results for step in r.verdict.steps if step.action == action]:
            yield f"{label}: the gain of `{action}` where advised", _span(gains)
    yield f"{label}: the longest run, and the most memory", _cost(*runs)


def promises(label, runs, dataset, **timing):
    """Do what the runs advised, and hold each one's promise against what its own last step delivers."""
    by_advice = collections.defaultdict(list)
    for result, _, _ in runs:
        by_advice[result.verdict.steps[-1].title].append(result)
    kept = 0
    for title, results in by_advice.items():
        result, step = results[0], results[0].verdict.steps[-1]
        started_s = time.perf_counter()
        loaders = [following.follow(step, dataset, result), following.users_loader(dataset, result, 0)]
        followed_s = time.perf_counter() - started_s
        after, before = following.interleaved(loaders, rounds=5, **timing)
        promised = [result.verdict.steps[-1].total_speedup for result in results]
        kept += sum(abs(promise * before / after - 1) <= 0.25 for promise in promised)
        found = f"{_span(promised)} promised in {len(results)} runs, {after / before:.1f}x delivered"
        yield f"{label}: {title}", found
        if step.action == "convert":
            yield from converted_copy(label, result, step, followed_s)
        following.remove_result(step)
    yield f"{label}: promises within 25%", f"{kept} of {RUNS}"


def converted_copy(label, result, step, seconds):
    path = step.command.split()[3]
    contender = next(contender for contender in result.contenders if contender.name == step.after.contender)
    quoted = contender.size_bytes, contender.quote.files, contender.quote.duration_s
    sizes = list(map(os.path.getsize(path)))
    facts = [
        f"{size_bytes / 1e9:.2f} GB in {files} files, {duration_s:.0f} s"
        for size_bytes, files, duration_s in (quoted, (sum(sizes), len(sizes), seconds))
    ]
    yield f"{label}: that conversion as quoted, and as done", "; ".join(facts)
    again = iobench.run(path, result.workload.crop, memory=result.workload.memory_bytes).verdict
    yield f"{label}: steps on that converted copy", " + ".join(step.action for step in again.steps) or "none"


def patches(folder):
    volumes, label = common.volumes(folder, 50), "CT, 5 times the cache"
    with common.ballast(2.3e9):
        runs = [watched_run(folder, volumes, "--crop", "96,128,128") for _ in range(RUNS)]
        yield from repeated(label, runs)
        dataset = following.UsersDataset(volumes, following.with_memmap)
        yield from promises(label, runs, dataset, settle_s=5, measure_s=6)


def speech(folder):
    clips, label = common.speech(folder, 3600, ["wav", "flac", "mp3"]), "wav, FLAC and MP3 in memory"
    runs = [watched_run(folder, clips, "--crop", "2s") for _ in range(RUNS)]
    yield from repeated(label, runs)
    dataset = following.UsersDataset(clips, following.with_soundfile)
    yield from promises(label, runs, dataset, settle_s=3, measure_s=4)


def _span(gains):
    return f"{min(gains):.1f}x to {max(gains):.1f}x"


def _cost(*runs):
    return f"{max(run[1] for run in runs):.0f} s, {max(run[2] for run in runs) / 1e6:,.0f} MB"


def a_million_files(folder):
    """The list names 2,048 real clips over and over, which a run cannot tell from a million."""
    clips = common.speech(folder, 2048)
    keys = list(iobench.open(clips).keys)
    (folder / "million.txt").write_text("\n".join(keys[line % len(keys)] for line in range(10**6)))
    yield (
        "A run on a list of a million clips",
        _cost(watched_run(folder, folder / "million.txt", "--root", clips)),
    )


def read_whole(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return len(os.pread(descriptor, _PIECE_BYTES, 0))
    finally:
        os.close(descriptor)


def fio_pass_s(paths):
    evict(paths)
    ranges = [(path, 0, _PIECE_BYTES) for path in random.sample(paths, len(paths))]
    return device.replay(ranges, "--ioengine=psync")


def against_fio(folder):
    """In each round both read every file the same number of times, with an eviction before each pass."""

    def write(path):
        path.mkdir()
        for number in range(_PIECES):
            np.save(path / f"{number}.npy", np.random.default_rng(number).random(_PIECE_BYTES // 8 - 16))

    pieces = common.made(folder / f"pieces-{_PIECES}", write)
    paths, baseline, fio_rates = list(map(str, pieces.iterdir())), "benchmarks.trust:read_whole", []
    with contextlib.closing(TrialProcess()) as process:
        contenders = prepare(source_of(pieces, {}), Flags(Crop(), baseline=baseline), 60)
        contenders.add_readers(steady=False)
        schedule = Schedule(
            contenders.records,
            contenders.replays,
            contenders.workload,
            process,
            240,
            time.perf_counter() + 600,
            lambda activity: None,
        )
        for _ in range(RUNS):
            schedule.run_round([(baseline, 0)], "")
            cold = next(trial for trial in schedule.trials() if trial.cache == "cold")
            passes, left_out = divmod(cold.repeats[-1].samples, _PIECES)
            assert not left_out
            fio_rates.append(_PIECES / statistics.mean(fio_pass_s(paths) for _ in range(passes)))
    ours = statistics.median(repeat.samples / repeat.seconds for repeat in cold.repeats)
    theirs = statistics.median(fio_rates)
    yield "Cold buffered reads of 1 MiB files, one at a time", f"{ours:,.0f}/s against fio's {theirs:,.0f}/s"


def main():
    rows = []
    with common.data_folder() as folder:
        for check in (against_fio, a_million_files, patches, speech):
            rows += common.announced(check(folder))
    common.publish("trust", common.table(("Check", "Found"), rows))


if __name__ == "__main__":
    main()
