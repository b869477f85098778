"""Whether `iobench run` can be believed: repeatability, promises, quotes, fio, and its own cost.

    python -m benchmarks.trust [--publish]

Takes about half an hour and needs fio.
"""

import collections
import contextlib
import itertools
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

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
from iobench.storage.local import LOCAL
from iobench.system.ballast import leaving_free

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


def _state(step):
    return step.after.contender, step.after.workers


def _within(promised, delivered, tolerance):
    errors = np.divide(promised, delivered) - 1
    return f"{sum(abs(errors) <= tolerance)} of {len(errors)} ({errors.min():+.0%} to {errors.max():+.0%})"


def promises(folder, path, flags, dataset, **timing):
    """Do what the runs advised, and hold each step's promise against what it then delivers."""
    runs = [watched_run(folder, path, *flags) for _ in range(RUNS)]
    results = [result for result, _, _ in runs]
    today = (results[0].workload.baseline, 0)
    loaders, conversions = {today: following.users_loader(dataset, results[0], 0)}, {}
    for result in results:
        for step in (step for step in result.verdict.steps if _state(step) not in loaders):
            name, followed = step.after.contender, step
            if step.action == "convert":  # several layouts are given the same destination
                advised = step.command.split()[3]
                if name not in conversions:
                    made = folder / f"followed-{len(conversions)}{Path(advised).suffix}"
                    started_s = time.perf_counter()
                    following.run(step.command.replace(advised, str(made)))
                    conversions[name] = made, time.perf_counter() - started_s
                code = step.code.replace(advised, str(conversions[name][0]))
                followed = step.model_copy(update={"action": "reader", "code": code})
            loaders[_state(step)] = following.follow(followed, dataset, result)
    rates = dict(zip(loaders, following.interleaved(list(loaders.values()), **timing)))
    gains, quotes, kept = collections.defaultdict(list), [], 0
    for result in results:
        steps, states = result.verdict.steps, [today, *map(_state, result.verdict.steps)]
        delivered = [rates[after] / rates[before] for before, after in itertools.pairwise(states)]
        kept += all(abs(step.speedup / gain - 1) <= 0.2 for step, gain in zip(steps, delivered))
        for step, gain in zip(steps, delivered):
            gains[step.action].append((step.speedup, gain))
            if step.action == "convert":
                made, seconds = conversions[step.after.contender]
                quote = next(c.quote for c in result.contenders if c.name == step.after.contender)
                quotes.append((quote.duration_s, seconds, quote.files == LOCAL.measure(str(made))[1]))
        promised = [result.verdict.now, *(step.after for step in steps)]
        pairs = (f"{s}: {o.samples_per_s:.0f} for {rates[s]:.0f}/s" for s, o in zip(states, promised))
        print(*pairs, sep="; ", file=sys.stderr)
    for made, _ in conversions.values():
        common.remove(made)
    counts = collections.Counter(" + ".join(step.action for step in r.verdict.steps) for r in results)
    quoted_s, taken_s, exact = zip(*quotes)
    return {
        "Steps advised": "; ".join(f"{steps or 'nothing'}: {n}" for steps, n in counts.most_common()),
        **{f"`{action}` within 20%": _within(*zip(*pairs), 0.2) for action, pairs in gains.items()},
        "Every step within 20%": f"{kept} of {RUNS}",
        "A conversion's time within 30%": _within(quoted_s, taken_s, 0.3),
        "Its number of files exact": f"{sum(exact)} of {len(exact)}",
        "The longest run, and the most memory": _cost(*runs),
    }


def patches(folder):
    volumes = common.volumes(folder, 50)
    dataset, flags = following.UsersDataset(volumes, following.with_memmap), ("--crop", "96,128,128")
    with leaving_free(2.3e9):
        return promises(folder, volumes, flags, dataset, rounds=3, settle_s=5, measure_s=5)


def speech(folder):
    clips = common.speech(folder, 3600, ["wav", "flac", "mp3"])
    dataset = following.UsersDataset(clips, following.with_soundfile)
    flags = ("--crop", "2s", "--batch-size", "900")
    return promises(folder, clips, flags, dataset, rounds=3, settle_s=2, measure_s=4)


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
    """In each round both read every file about equally often, with an eviction before each pass."""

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
            passes = max(1, round(cold.repeats[-1].samples / _PIECES))
            fio_rates.append(_PIECES / statistics.mean(fio_pass_s(paths) for _ in range(passes)))
    ours = statistics.median(repeat.samples / repeat.seconds for repeat in cold.repeats)
    theirs = statistics.median(fio_rates)
    yield "Cold buffered reads of 1 MiB files, one at a time", f"{ours:,.0f}/s against fio's {theirs:,.0f}/s"


def main():
    torch.set_num_threads(1)
    with common.data_folder() as folder:
        checks = [
            f"- {name}: {found}." for check in (against_fio, a_million_files) for name, found in check(folder)
        ]
        found = {"CT, 5 times the cache": patches(folder), "wav, FLAC and MP3 in the cache": speech(folder)}
        names = dict.fromkeys(name for column in list(found.values())[::-1] for name in column)
        rows = [(name, *(column.get(name, "-") for column in found.values())) for name in names]
        table = common.table((f"In {RUNS} runs", *found), rows)
        common.publish("trust", "\n".join([table, "", *checks, "", common.machine(folder)]))


if __name__ == "__main__":
    main()
