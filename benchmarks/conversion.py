"""The speed and memory of conversions.

    python -m benchmarks.conversion [--publish]

Needs ffmpeg and 45 GB of disk.
"""

import os
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil
import zarr
from zarr.codecs import BloscCodec

import iobench
from benchmarks import common
from iobench.storage.base import walk_files
from iobench.storage.eviction import evict
from iobench.storage.local import LOCAL
from iobench.synthetic import synthesize

ROUNDS = 5


def against(ours, theirs, source, result):
    """Return both median times and their median paired ratio. The source is in the cache for both."""
    seconds = {ours: [], theirs: []}
    for number in range(ROUNDS):
        for side in (ours, theirs)[:: 1 if number % 2 else -1]:
            for path in walk_files(LOCAL, str(source)):
                with open(path, "rb", buffering=0) as stream:
                    while stream.read(2**20):
                        pass
            started_s = time.perf_counter()
            side()
            seconds[side].append(time.perf_counter() - started_s)
            common.remove(result)
    ratio = statistics.median(np.divide(seconds[theirs], seconds[ours]))
    return (
        f"{statistics.median(seconds[ours]):.1f} s",
        f"{statistics.median(seconds[theirs]):.1f} s",
        f"{ratio:.1f}x",
    )


def speed(folder):
    def stack(path):
        cases = sorted(common.volumes(folder, 12).glob("*.npy"))[:8]
        np.save(path, np.concatenate([np.load(case)[0] for case in cases]))

    memmap, result = common.made(folder / "stack.npy", stack), folder / "result.zarr"
    for chunks in ((32, 32, 32), (64, 256, 256)):
        shards = (128, 512, 512)

        def plain(chunks=chunks, shards=shards):
            values, lz4 = np.load(memmap, mmap_mode="r"), BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")
            layout = {"shape": values.shape, "dtype": values.dtype, "chunks": chunks, "shards": shards}
            zarr.create_array(result, **layout, compressors=lz4)[:] = values

        def ours(chunks=chunks, shards=shards):
            iobench.convert(memmap, result, chunks=chunks, shards=shards, codec="lz4")

        work = f"1.6 GB memmap to zarr, chunks {'x'.join(map(str, chunks))}"
        yield work, "`zarr_array[:] = memmap`", *against(ours, plain, memmap, result)

    clips, wavs = common.speech(folder, 256, ["m4a"]), folder / "wavs"

    def loop():
        wavs.mkdir()
        for number, clip in enumerate(clips.rglob("*.m4a")):
            subprocess.run(
                ["ffmpeg", "-nostdin", "-v", "error", "-i", clip, wavs / f"{number}.wav"], check=True
            )

    timings = against(lambda: iobench.convert(clips, wavs, "wav", cast="int16"), loop, clips, wavs)
    yield "256 m4a clips to PCM16 wav", "ffmpeg for each clip", *timings


def watched(source, result, *flags):
    """Convert from a cold source. Return the time, and the most private memory that one process had."""
    evict(walk_files(LOCAL, str(source)))
    started_s, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, "-m", "iobench", "convert", source, result, *flags]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None:
            try:
                memories = [process.memory_info() for process in (job, *job.children())]
                peak_bytes = max(peak_bytes, *(memory.rss - memory.shared for memory in memories))
            except psutil.Error:
                pass
            time.sleep(0.1)
    assert job.returncode == 0
    seconds = time.perf_counter() - started_s
    common.remove(result)
    return f"{seconds:.1f} s", f"{peak_bytes / 1e6:.0f} MB"


def scale(folder):
    result, raw = folder / "result.zarr", folder / "large.bin"
    cases = sorted(common.volumes(folder, 12).glob("*.npy"))
    for count in (10, 100):
        with open(raw, "ab") as stream:
            for number in range(os.path.getsize(raw) // (192 * 512 * 512 * 4), count):
                np.load(cases[number % len(cases)]).tofile(stream)
        for order, shape in (("C", "-1,512,512"), ("F", "512,512,-1"), ("F", "-1,512,512")):
            flags = ("--dtype", "float32", f"--shape={shape}", "--order", order, "--crop", "96,128,128")
            sides = shape.replace("-1", str(192 * count)).replace(",", "x")
            what = f"{os.path.getsize(raw) / 1e9:.0f} GB array of {sides}, {order} order"
            yield what, *watched(raw, result, *flags)
    raw.unlink()
    for count in (20_000, 200_000):
        settings = {"count": count, "seconds": (0.5, 1.5)}
        clips = common.made(
            folder / f"short-{count}", lambda path, s=settings: synthesize("speech", path, **s)
        )
        yield f"{count:,} clips of about 1 s", *watched(clips, result, "--crop", "0.5s")


def main():
    with common.data_folder() as folder:
        if "--scale-only" not in sys.argv:
            speeds = common.table(("Conversion", "Against", "iobench", "Peer", "Ratio"), speed(folder))
            common.publish("conversion", f"{speeds}\n\n{common.machine(folder, 'zarr', 'numcodecs', 'av')}")
        if "--speed-only" not in sys.argv:
            header = ("Source, converted to zarr", "Time", "Private memory of the largest process")
            common.publish("conversion-scale", common.table(header, common.announced(scale(folder))))


if __name__ == "__main__":
    main()
