"""Three reports of slow training that no format cures, replayed at a small scale.

python -m benchmarks.cases [--publish]
"""

import random
import time

import numpy as np
import torch

import iobench
from benchmarks import common, following
from iobench.synthetic import synthesize


def idle_gain(loader, step_s, steps):
    """How much faster a loop runs with its batches made beforehand: the most that any loader could give."""
    seconds = []
    for batches in (iter(loader), iter([None] * (steps + 1))):
        next(batches)
        started_s = time.perf_counter()
        for _ in range(steps):
            time.sleep(step_s)
            next(batches)
        seconds.append(time.perf_counter() - started_s)
    return f"{seconds[0] / seconds[1]:.2f}x at most"


def text_to_speech(folder):
    mels = common.made(folder / "mel", lambda path: synthesize("mel", path))
    verdict = iobench.run(mels, pattern="*-norm-feats.npy", batch_size=1, gpus=2, step_time="5s").verdict
    loader = torch.utils.data.DataLoader(following.UsersDataset(mels, np.load), shuffle=True)
    yield "Text to speech", verdict.bottleneck, verdict.headline, "1.0x", idle_gain(loader, 5, 2)


class _Model(torch.nn.Linear):
    forward_s = 0.0

    def forward(self, batch):
        time.sleep(self.forward_s)
        return super().forward(batch[:, :8])


def _train_rank(rank, clips, store, conclusions):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = _Model(8, 1)
    model.forward_s = (0.04, 0.06)[rank]
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    loader = torch.utils.data.DataLoader(following.UsersDataset(clips, following.with_soundfile), 4)
    loader = iobench.watch(loader, model=parallel, every_s=None)
    for _ in range(3):
        for batch in loader:
            parallel(batch).sum().backward()
    result = loader.result
    if rank == 0:
        conclusions.put((str(result), result.slow_rank))
    torch.distributed.barrier()


def voice_conversion(folder):
    clips, store = common.speech(folder, 45), folder / "store"
    verdict = iobench.run(clips, "2s", batch_size=4, gpus=2, step_time="0.1s").verdict
    loader = torch.utils.data.DataLoader(following.UsersDataset(clips, following.with_soundfile), 4)
    advice = f"{verdict.headline} {verdict.remarks[0]}"
    yield "Voice conversion", verdict.bottleneck, advice, "1.0x", idle_gain(loader, 0.1, 10)
    conclusions = torch.multiprocessing.get_context("spawn").SimpleQueue()
    store.unlink(missing_ok=True)
    torch.multiprocessing.spawn(_train_rank, (clips, store, conclusions), nprocs=2)
    conclusion, slow_rank = conclusions.get()
    yield "Voice conversion", "`watch`", conclusion, f"rank {slow_rank} is slower", "rank 1 was made slower"


def tagging(folder):
    words = [f"word{number}" for number in range(20_000)]
    sentences = [" ".join(random.choices(words, k=40)) for _ in range(20_000)]

    def encode(batch):
        return torch.tensor([[sum(map(ord, word)) for word in sentence.split()] for sentence in batch])

    def loop(batches):
        started_s = time.perf_counter()
        for _ in batches:
            time.sleep(0.01)
        return time.perf_counter() - started_s

    loader = torch.utils.data.DataLoader(sentences, 256, collate_fn=encode)
    watched = iobench.watch(loader, every_s=None)
    gain = loop(watched) / loop(list(loader))
    yield (
        "Tagging",
        "`watch`",
        str(watched.result),
        f"{watched.result.max_speedup:.1f}x at most",
        f"{gain:.1f}x",
    )


def main():
    torch.set_num_threads(1)
    rows = []
    with common.data_folder() as folder:
        for case in (text_to_speech, voice_conversion, tagging):
            rows += common.announced(case(folder))
    common.publish("cases", common.table(("Case", "Bottleneck", "Advice", "Promised", "Measured"), rows))


if __name__ == "__main__":
    main()
