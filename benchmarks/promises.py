"""Whether `iobench run` keeps its promises: each fix is followed as printed, and timed by other code.

    python -m benchmarks.promises [--publish] [--runs N] [speech|ct-beyond ...]

Each dataset takes about twenty-five minutes. `ct-beyond` holds all of the machine's memory but 2 GB.
"""

import argparse
import collections
import contextlib
import itertools
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import iobench
from benchmarks import common, following
from iobench.conversion.fingerprint import Fingerprint
from iobench.results import Result
from iobench.storage.base import measure_tree, walk_files
from iobench.storage.eviction import evict
from iobench.storage.local import LOCAL
from iobench.system.ballast import leaving_free


def watched_run(folder, path, *flags):
    """Run the command. Return its result, its seconds, and the peak memory of all its processes."""
    started_s, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, "-m", "iobench", "run", path, *flags, "--json", folder / "result.json"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):
                sizes = (process.memory_info() for process in (run, *run.children(recursive=True)))
                peak_bytes = max(peak_bytes, max(size.rss - size.shared for size in sizes))
            time.sleep(1)
    return Result.load(folder / "result.json"), time.perf_counter() - started_s, peak_bytes


def _state(fix):
    return fix.after.contender, fix.after.workers


def _within(pairs, tolerance):
    errors = np.divide(*zip(*pairs)) - 1
    return f"{sum(abs(errors) <= tolerance)} of {len(errors)} ({errors.min():+.0%} to {errors.max():+.0%})"


class Outcomes:
    """What the advised loaders deliver. They are timed between the runs, so that both see the same drift."""

    def __init__(self, folder, dataset, is_cached):
        self.folder, self.dataset, self.is_cached = folder, dataset, is_cached
        self.fixes, self.made = {None: None}, {}
        self.rates, self.converting_s = collections.defaultdict(list), collections.defaultdict(list)

    def follow(self, result):
        for fix in result.verdict.steps:
            name = fix.after.contender
            if fix.action == "convert":  # several layouts are given the same destination
                advised = fix.command.split()[3]
                made = self.folder / f"followed-{len(self.made)}{Path(advised).suffix}"
                made = self.made.setdefault(name, made)
                if len(self.converting_s[name]) < 3:
                    self._convert(name, fix.command.replace(advised, str(made)))
                fix = fix.model_copy(update={"code": fix.code.replace(advised, str(made))})
            self.fixes[_state(fix)] = fix

    def _convert(self, name, command):
        common.remove(self.made[name])
        started_s = time.perf_counter()
        following.run(command)
        self.converting_s[name].append(time.perf_counter() - started_s)

    def time_round(self, result, states):
        for state in sorted(states, key=str):
            fix = self.fixes[state]
            read = list(walk_files(LOCAL, str(self.made.get(state and state[0], result.dataset.path))))
            if self.is_cached:
                subprocess.run(
                    ["xargs", "-0", "cat"], input="\0".join(read), text=True, stdout=subprocess.DEVNULL
                )
            settle_s = 2.5 if self.is_cached else 4
            self.rates[state].append(following.in_new_process(fix, self.dataset, result, settle_s, 3))

    def gain(self, before, after):
        return statistics.median(self.rates[after]) / statistics.median(self.rates[before])


def promises(folder, path, flags, dataset, runs, *, is_cached=True):
    outcomes, watched = Outcomes(folder, dataset, is_cached), []
    for _ in range(runs):
        watched.append(watched_run(folder, path, *flags))
        outcomes.follow(result := watched[-1][0])
        outcomes.time_round(result, [None, *map(_state, result.verdict.steps)])
    while scarce := [state for state in outcomes.fixes if len(outcomes.rates[state]) < min(3, runs)]:
        outcomes.time_round(result, scarce)
    gains, ranges, times, files, kept, close = collections.defaultdict(list), [], [], [], 0, 0
    for result, _, _ in watched:
        fixes, states = result.verdict.steps, [None, *map(_state, result.verdict.steps)]
        delivered = list(itertools.starmap(outcomes.gain, itertools.pairwise(states)))
        misses = [fix.basis for fix, gain in zip(fixes, delivered) if abs(fix.speedup / gain - 1) > 0.2]
        kept, close = kept + ("measured" not in misses), close + (not misses)
        for fix, gain in zip(fixes, delivered):
            gains[fix.action, fix.basis].append((fix.speedup, gain))
            if fix.basis == "forecast":
                ranges.append(fix.low <= gain <= fix.high)
            if fix.action == "convert":
                name = fix.after.contender
                cost = next(contender.quote for contender in result.contenders if contender.name == name)
                times.append((cost.duration_s, statistics.median(outcomes.converting_s[name])))
                files.append(cost.files == measure_tree(LOCAL, str(outcomes.made[name]))[1])
        for state, outlook in zip(states, [result.verdict.now, *(fix.after for fix in fixes)]):
            rates = " ".join(f"{rate:.0f}" for rate in outcomes.rates[state])
            print(f"{state or 'today'}: {outlook.samples_per_s:.0f}/s for {rates}", file=sys.stderr)
    for made in outcomes.made.values():
        common.remove(made)
    advised = collections.Counter(" + ".join(fix.action for fix in r.verdict.steps) for r, _, _ in watched)
    found = {
        "Advised": "; ".join(f"{fixes or 'nothing'}: {count}" for fixes, count in advised.most_common()),
        "Every measured gain within 20%": f"{kept} of {runs}",
        "Every gain within 20%, forecasts too": f"{close} of {runs}",
        **{
            f"`{action}`, {basis}, within 20%": _within(pairs, 0.2)
            for (action, basis), pairs in gains.items()
        },
    }
    if ranges:
        found["A forecast gain inside its range"] = f"{sum(ranges)} of {len(ranges)}"
    if times:
        found["A conversion's time within 30%"] = _within(times, 0.3)
        found["Its number of files exact"] = f"{sum(files)} of {len(files)}"
    longest_s, most_bytes = (max(run[part] for run in watched) for part in (1, 2))
    return {
        **found,
        "The longest run, and its largest process": f"{longest_s:.0f} s, {most_bytes / 1e6:,.0f} MB",
    }


def speech(folder, runs):
    clips = common.speech(folder, 3600, ["wav", "flac", "mp3"])
    dataset = following.UsersDataset(clips, following.with_soundfile)
    return promises(folder, clips, ("--crop", "2s", "--batch-size", "900"), dataset, runs)


def ct_beyond(folder, runs):
    volumes = common.volumes(folder, 50)
    dataset = following.UsersDataset(volumes, following.with_memmap)
    while not Fingerprint.of(iobench.open(volumes)._source).is_settled:
        time.sleep(10)  # arrays that were just written are read twice, so conversions would differ by run
    evict(walk_files(LOCAL, str(volumes)))
    with leaving_free(2.3e9):
        return promises(folder, volumes, ("--crop", "96,128,128"), dataset, runs, is_cached=False)


DATASETS = {
    "speech": ("3,600 cached wav, FLAC and MP3 clips, in batches of 900", speech),
    "ct-beyond": ("50 CT volumes, 5 times the cache", ct_beyond),
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("datasets", nargs="*", default=list(DATASETS))
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    with common.data_folder() as folder:
        for name in arguments.datasets:
            title, measure = DATASETS[name]
            table = common.table(
                (title, f"In {arguments.runs} runs"), measure(folder, arguments.runs).items()
            )
            common.publish(f"promises-{name}", f"{table}\n\n{common.machine(folder)}")


if __name__ == "__main__":
    main()
