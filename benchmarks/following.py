"""Doing what a verdict says, and measuring what comes of it with none of the harness's code."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks.common import PATCH


class UsersDataset(torch.utils.data.Dataset):
    """What people write: one file for each sample."""

    def __init__(self, folder, load):
        self.paths = sorted(str(path) for path in Path(folder).rglob("*.*") if path.is_file())
        self._load = load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.from_numpy(self._load(self.paths[index]))


def two_seconds(samples):
    start = np.random.randint(len(samples) - 32000)
    return samples[start : start + 32000]


def with_librosa(path):
    import librosa

    return two_seconds(librosa.load(path, sr=None)[0])


def with_soundfile(path):
    return two_seconds(soundfile.read(path, dtype="float32")[0])


def with_memmap(path):
    volume = np.load(path, mmap_mode="r")
    corner = np.random.randint(np.subtract(volume.shape[1:], PATCH) + 1)
    return np.array(volume[(slice(None), *(slice(low, low + side) for low, side in zip(corner, PATCH)))])


def users_loader(dataset, result, workers):
    workload = result.workload
    sampler = torch.utils.data.RandomSampler(
        dataset, workload.sampler == "replacement", workload.epoch_samples
    )
    return torch.utils.data.DataLoader(
        dataset, workload.batch_size, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )


def run(command):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    ran = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
    assert not ran.returncode, f"{command}\n{ran.stderr}"


def loader_after(fix, dataset, result):
    """Return the loader that a fix leads to, by its code as printed. `None` is today's."""
    if fix is None or fix.action == "workers":
        return users_loader(dataset, result, fix.after.workers if fix else 0)
    exec(fix.code or fix.command, names := {})
    if "loader" in names:
        return names["loader"]
    seeking = UsersDataset(result.dataset.path, lambda path: names["load_crop"](path, 32000))
    return users_loader(seeking, result, fix.after.workers)


def throughput(loader, settle_s, measure_s):
    """Return samples a second after the first `settle_s`, over whole turns of the workers or whole epochs."""
    started_s, first_s, samples = time.perf_counter(), None, 0
    unit = len(loader) if len(loader) <= 16 else max(1, loader.num_workers)
    while True:
        for number, batch in enumerate(loader, 1):
            samples, now_s = samples + len(batch), time.perf_counter()
            if number % unit:
                continue
            if first_s is None and now_s - started_s >= settle_s:
                first_s, samples = now_s, 0
            elif first_s is not None and now_s - first_s >= measure_s:
                return samples / (now_s - first_s)


def in_new_process(fix, dataset, result, settle_s, measure_s):
    """Return the throughput after a fix, in a process that has done nothing else."""
    job = pickle.dumps((fix, dataset, result, settle_s, measure_s))
    return float(subprocess.check_output([sys.executable, "-m", "benchmarks.following"], input=job))


if __name__ == "__main__":
    *_loading, _settle_s, _measure_s = pickle.load(sys.stdin.buffer)
    print(throughput(loader_after(*_loading), _settle_s, _measure_s))
