"""A worker's private memory over an epoch of 200,000 files, with at most 256 of them open.

python -m benchmarks.scale_epoch [--publish]
"""

import resource

import psutil
import torch

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))  # before iobench sizes its caches

import iobench  # noqa: E402
from benchmarks import common  # noqa: E402
from iobench.synthetic import synthesize  # noqa: E402

FILES, BATCH = 200_000, 200


def private_bytes(process):
    """Pages copied from the parent count. Batches in flight, which come and go, do not."""
    return sum(area.private_dirty for area in process.memory_maps() if "/dev/shm" not in area.path)


def main():
    with common.data_folder() as folder:
        settings = {"count": FILES, "seconds": (0.5, 1.5)}
        clips = common.made(folder / f"short-{FILES}", lambda path: synthesize("speech", path, **settings))
        dataset = iobench.Dataset(clips, "0.5s")
        loader = torch.utils.data.DataLoader(dataset, BATCH, True, num_workers=2, collate_fn=iobench.collate)
        read, private_mb = 0, {}
        for batch in loader:
            read += len(batch)
            if (share := read / FILES) in (0.05, 0.25, 0.5, 0.75, 0.99):
                private_mb[f"{share:.0%}"] = max(map(private_bytes, psutil.Process().children())) / 1e6
        assert read == FILES
        first_mb = next(iter(private_mb.values()))
        growth = [f"{size_mb - first_mb:+.0f} MB" for size_mb in private_mb.values()]
        common.publish(
            "epoch", common.table(("Share of the epoch", *private_mb), [("Private memory", *growth)])
        )


if __name__ == "__main__":
    main()
