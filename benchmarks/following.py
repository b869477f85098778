"""Doing what a verdict says, and measuring what comes of it with none of the harness's code."""

import os
import statistics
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


def follow(step, dataset, result):
    """Return the loader that a step leads to, running its command and its code as printed."""
    if step.action == "workers":
        return users_loader(dataset, result, step.after.workers)
    if step.is_shell:
        run(step.command)
    names = {}
    exec(step.code or step.command, names)
    if "loader" in names:
        return names["loader"]

    def seek(path):
        return names["load_crop"](path, np.random.randint(soundfile.info(path).frames - 32000), 32000)

    return users_loader(UsersDataset(result.dataset.path, seek), result, step.after.workers)


def throughput(loader, settle_s, measure_s, step_s=0):
    """Return samples per second over epochs, after the first `settle_s`."""
    started_s, first_s, samples = time.perf_counter(), None, 0
    while True:
        for batch in loader:
            time.sleep(step_s)
            now_s = time.perf_counter()
            if first_s is None:
                first_s = now_s if now_s - started_s >= settle_s else None
                continue
            samples += len(batch)
            if now_s - first_s >= measure_s:
                return samples / (now_s - first_s)


def interleaved(loaders, rounds, settle_s, measure_s, step_s=0):
    """Return each loader's median throughput."""
    from iobench.storage.pools import DESCRIPTORS

    rates = [[] for _ in loaders]
    for _ in range(rounds):
        for loader, measured in zip(loaders, rates):
            measured.append(throughput(loader, settle_s, measure_s, step_s))
            loader._iterator = None  # ends its workers, whose prefetching and mappings would disturb the next
            DESCRIPTORS.empty()
    return list(map(statistics.median, rates))
