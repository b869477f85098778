"""`iobench.Loader` against other loaders.

    python -m benchmarks.loader [--publish] [wav|rows|windows|bucket|jpeg|busy|memory ...]

Each loader draws its own samples. Takes about five minutes, and needs FUSE and the `bench` group.
"""

import collections
import functools
import itertools
import os
import random
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import soundfile
import torch
from PIL import Image
from torch.utils.data import DataLoader

import iobench
from benchmarks import common, far
from benchmarks.common import PATCH
from iobench.synthetic import synthesize

FRAMES, BATCH, ROUNDS, MILLION = 32000, 64, 7, 1_000_000
SCALE = np.float32(2**-15)
warnings.filterwarnings("ignore", "This DataLoader will create")


def race(epochs, shape, make_cold=lambda: None, rounds=ROUNDS):
    """Return each loader's rates, round by round. An epoch is a function that returns the batches."""
    rates = {name: [] for name in epochs}
    for number in range(1 + rounds):
        for name in random.Random(number).sample(list(epochs), len(epochs)):
            make_cold()
            started_s, samples = time.perf_counter(), 0
            for batch in epochs[name]():
                assert tuple(batch.shape[1:]) == shape, (name, batch.shape)
                samples += len(batch)
            assert samples, name
            rates[name].append(samples / (time.perf_counter() - started_s))
    return {name: found[1:] for name, found in rates.items()}


def at_their_best(rates):
    """A name is a loader and its settings. Keep the best settings of each."""
    best = {}
    for (name, settings), found in rates.items():
        if name not in best or statistics.median(found) > statistics.median(best[name][1]):
            best[name] = settings, found
    return {f"{name} ({settings})" if settings else name: found for name, (settings, found) in best.items()}


def clips_in(folder):
    settings = {"count": 1500, "seconds": (4, 10)}
    return common.made(folder / "speech-1500", lambda path: synthesize("speech", path, **settings))


class Seeking(torch.utils.data.Dataset):
    """It is told each clip's length."""

    def __init__(self, paths, frames):
        self.paths, self.frames = paths, frames

    def __len__(self):
        return len(self.paths)

    def start(self, item):
        return random.randrange(self.frames[item] - FRAMES)

    def __getitem__(self, item):
        samples = soundfile.read(self.paths[item], FRAMES, self.start(item), dtype="int16")[0]
        return torch.from_numpy(samples[None] * SCALE)

    def batches(self):
        order = random.sample(range(len(self)), len(self))
        return [order[first : first + BATCH] for first in range(0, len(order), BATCH)]


def stacked(crops, count):
    batch = np.empty((count, 1, FRAMES), np.float32)
    for out, crop in zip(batch, crops):
        out[...] = crop
        out *= SCALE
    return batch


def bare_loop(clips):
    buffer = np.empty(FRAMES, np.int16)

    def crop(item):
        descriptor = os.open(clips.paths[item], os.O_RDONLY)
        os.preadv(descriptor, [buffer], 44 + 2 * clips.start(item))
        os.close(descriptor)
        return buffer

    return (stacked(map(crop, items), len(items)) for items in clips.batches())


def with_spdl(clips, threads, *, by_sample):
    from spdl.pipeline import PipelineBuilder

    from benchmarks.test_audio import mapped, spdl_crop

    def crop(load, item):
        return spdl_crop(load(clips.paths[item]), clips.start(item))

    if by_sample:
        steps = PipelineBuilder().add_source(itertools.chain(*clips.batches()))
        steps = steps.pipe(functools.partial(crop, lambda path: Path(path).read_bytes()), concurrency=threads)
        steps = steps.aggregate(BATCH).pipe(lambda crops: stacked(crops, len(crops)))
    else:
        steps = PipelineBuilder().add_source(clips.batches())
        steps = steps.pipe(
            lambda items: stacked((crop(mapped, item) for item in items), len(items)), concurrency=threads
        )
    pipeline = steps.add_sink(3).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


def wav(folder):
    dataset = iobench.Dataset(path := clips_in(folder), "2s")
    clips = Seeking([str(path / key) for key in dataset.keys], dataset.lengths.tolist())
    epochs = {("iobench", ""): iobench.Loader(dataset, BATCH).__iter__}
    for workers in (0, 2, 3):
        loader = DataLoader(clips, BATCH, True, num_workers=workers, persistent_workers=workers > 0)
        epochs["a DataLoader over soundfile, seeking", f"{workers} workers"] = loader.__iter__
    for threads, by_sample in itertools.product((1, 2, 4), (True, False)):
        name = "SPDL, a task for each sample" if by_sample else "SPDL, a task for each batch of mapped files"
        epochs[name, f"{threads} threads"] = functools.partial(with_spdl, clips, threads, by_sample=by_sample)
    epochs["a bare loop of open, pread and scale", ""] = functools.partial(bare_loop, clips)
    yield from far.rows("warm wav crops", at_their_best(race(epochs, (1, FRAMES))))


def rows(folder):
    path, count = common.tokens(folder), 1024 * 256
    table = np.memmap(path, np.uint16, "r").reshape(-1, 2048)

    def indexed(array):
        for indices in np.random.permutation(len(array))[:count].reshape(-1, 256):
            yield torch.from_numpy(array[indices])

    loader = iobench.Loader(iobench.Dataset(path, dtype="uint16", shape=(-1, 2048), rows=True), 256)
    epochs = {
        ("iobench", ""): lambda: itertools.islice(loader, count // 256),
        ("`memmap[indices]`, the mapping kept open", ""): functools.partial(indexed, np.asarray(table)),
    }
    yield from far.rows("warm 4 KiB rows, batches of 256", at_their_best(race(epochs, (2048,))))


def windows(folder):
    path, length = common.tokens(folder), 1024
    tokens = np.memmap(path, np.uint16, "r")

    def sliced(size, array):
        for _ in range(count // size):
            starts = torch.randint(len(array) - length, (size,)).tolist()
            yield torch.stack([torch.from_numpy(array[at : at + length].astype(np.int64)) for at in starts])

    def widened(loader):
        return (batch.long() for batch in loader)

    for size, count in ((16, 2**15), (256, 2**16)):
        loader = iobench.Loader(iobench.Dataset(path, length, length=count, dtype="uint16"), size)
        epochs = {
            ("iobench", ""): functools.partial(widened, loader),
            ("a nanoGPT-style stack of slices", ""): functools.partial(sliced, size, np.asarray(tokens)),
        }
        work = f"warm windows of 1,024 tokens as int64, batches of {size}"
        yield from far.rows(work, at_their_best(race(epochs, (length,))))


def bucket(folder):
    data, count = far.patch_data(folder, "zarr"), 48
    with common.slow_bucket(folder) as address:
        arrays = [far.open_with_tensorstore(address, data, path.name).result() for path in data.iterdir()]
        rng = np.random.default_rng(0)

        def with_tensorstore():
            boxes = (request for _ in range(count // far.VOLUMES) for request in far.draw_patches(rng)[0])
            reads = (arrays[item][box].read() for item, box in boxes)
            in_flight = collections.deque(itertools.islice(reads, 8))
            while in_flight:
                patches = []
                for _ in range(2):
                    patches.append(in_flight.popleft().result())
                    in_flight.extend(itertools.islice(reads, 1))
                yield np.stack(patches)

        loader = iobench.Loader(iobench.Dataset(f"s3://{data.name}", PATCH, length=count), 2)
        epochs = {"iobench": loader.__iter__, "tensorstore, 8 in flight": with_tensorstore}
        rates = race(epochs, (1, *PATCH), rounds=5)
    yield from far.rows("batches of two zarr patches from the simulated bucket", rates)


class ImageFolder(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, item):
        with open(self.paths[item], "rb") as file:
            picture = Image.open(file).convert("RGB")
        left, top = random.randrange(picture.width - 224), random.randrange(picture.height - 224)
        return torch.from_numpy(np.array(picture.crop((left, top, left + 224, top + 224)))).permute(2, 0, 1)


def jpeg(folder):
    name = common.photos(folder).name
    with common.slow_mount("busy", folder, folder.with_name(f"{folder.name}-mount")) as mount:
        dataset = iobench.Dataset(mount / name, (224, 224))
        pictures = ImageFolder([mount / name / key for key in dataset.keys])
        epochs = {
            "iobench": iobench.Loader(dataset, BATCH).__iter__,
            "an ImageFolder-style DataLoader, 2 workers": DataLoader(
                pictures, BATCH, True, num_workers=2, persistent_workers=True
            ).__iter__,
        }
        rates = race(epochs, (3, 224, 224), far.cold_on(mount, name, far.FORGETTING_S), rounds=3)
    yield from far.rows("cold JPEG crops on the simulated `busy`", rates)


def busy(folder):
    works = {
        "wav crops, batches of 256": (iobench.Dataset(clips_in(folder), "2s", length=256 * 60), 256),
        "zarr patches, batches of 2": (iobench.Dataset(far.patch_data(folder, "zarr"), PATCH, length=120), 2),
    }
    for work, (dataset, size) in works.items():
        shares, loader = [], iobench.Loader(dataset, size)
        collections.deque(loader, 0)
        for _ in range(5):
            batches = iter(DataLoader(dataset, size, True, collate_fn=iobench.collate))
            started_s = time.perf_counter()
            collections.deque(itertools.islice(batches, 10), 1)
            step_s, slept_s = 1.2 * (time.perf_counter() - started_s) / 10, 0
            for number, _ in enumerate(loader):
                woke_s = time.perf_counter()
                started_s = started_s if number else woke_s
                time.sleep(step_s)
                slept_s += (ended_s := time.perf_counter()) - woke_s
            shares.append(slept_s / (ended_s - started_s))
        result = f"{statistics.median(shares):.0%} busy ({min(shares):.0%}-{max(shares):.0%})"
        yield f"a step that sleeps for 1.2x a batch's loading time: {work}", "", result, ""


def most_memory_mb(listed, kind):
    """The proportional set size of this process and its workers, over 50,000 samples."""
    if kind == "paths":
        paths = [os.path.join(os.path.dirname(listed), line) for line in Path(listed).read_text().split()]
        dataset = Seeking(paths, np.full(len(paths), 4 * 16000))
    else:
        dataset = iobench.Dataset(listed, "2s")
    make = iobench.Loader if kind == "Loader" else functools.partial(DataLoader, num_workers=4)
    loader = make(dataset, BATCH, True)
    most, process = 0, psutil.Process()
    for number, _ in zip(range(50_000 // BATCH), loader):
        if not number % 50:
            most = max(most, sum(part.memory_full_info().pss for part in (process, *process.children())))
    return most / 1e6


def memory(folder):
    clips = clips_in(folder)
    keys = [f"{clips.name}/{key}\n" for key in iobench.open(clips).keys]
    (listed := folder / "million.txt").write_text("".join(itertools.islice(itertools.cycle(keys), MILLION)))

    def measured(kind):
        code = f"from benchmarks.loader import most_memory_mb as f; print(f({str(listed)!r}, {kind!r}))"
        return float(subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout)

    ours_mb = measured("Loader")
    for kind, peer in (("paths", "a list of paths and soundfile"), ("DataLoader", "the same Dataset")):
        theirs_mb = measured(kind)
        figures = f"{ours_mb / theirs_mb:.2f} of it", f"{ours_mb:.0f} / {theirs_mb:.0f} MB"
        yield "memory on a list of a million items", f"a DataLoader with 4 workers over {peer}", *figures


def main():
    torch.set_num_threads(1)
    words = [word for word in sys.argv[1:] if word != "--publish"]
    chosen = [
        run for run in (wav, rows, windows, bucket, jpeg, busy, memory) if run.__name__ in words or not words
    ]
    with common.data_folder() as folder:
        measured = common.announced(row for run in chosen for row in run(folder))
        table = common.table(("Work", "Against", "Result", "iobench / peer"), measured)
        common.publish("loader", f"{table}\n\n{common.machine(folder, 'torch', 'spdl', 'tensorstore')}")


if __name__ == "__main__":
    main()
