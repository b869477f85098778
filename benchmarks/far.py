"""The Loader against its peers on simulated far storage: cold, on a first visit, from one process.

    python -m benchmarks.far [--publish] [WORD ...]

Words choose rows. Takes about ten minutes, and needs FUSE (libfuse3-dev) and the `bench` group.
"""

import contextlib
import functools
import io
import itertools
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import soundfile
import zarr

import iobench
from benchmarks import common
from benchmarks.common import PATCH
from iobench.storage.base import walk_files
from iobench.storage.eviction import evict
from iobench.storage.local import LOCAL
from iobench.storage.pools import DESCRIPTORS, LIBRARY_HANDLES

FRAMES, ROUNDS, VOLUMES = 32000, 5, 8
SHAPE = (192, 512, 512)
# Long enough for the stand-ins to forget names and attributes, as they would in a large dataset.
FORGETTING_S = 3.1


def race(starts, draw, path, make_cold=lambda: None):
    """Return each contender's rates, round by round.

    A start is outside the clock, and returns a function from batches of requests to batches of samples.
    iobench comes first, and draws its own crops. The peers' are checked against its reader at `path`.
    """
    rates, rng = {name: [] for name in starts}, np.random.default_rng(0)
    for number in range(1 + ROUNDS):
        batches, firsts = draw(rng), {}
        for name in random.Random(number).sample(list(starts), len(starts)):
            read, count = starts[name](), 0
            make_cold()
            started_s = time.perf_counter()
            for batch in read(batches):
                firsts.setdefault(name, batch)
                count += len(batch)
            rates[name].append(count / (time.perf_counter() - started_s))
            assert count == sum(map(len, batches))
            del read
        if path and not number:
            expected = np.stack(iobench.open(path).read_batch(batches[0])).ravel()
            assert all(np.array_equal(firsts[name].ravel(), expected) for name in list(starts)[1:])
    return {name: found[1:] for name, found in rates.items()}


def ours(path, crop, **options):
    def start():
        return common.through_loader(iobench.Dataset(path, crop, **options), is_first_visit=True)

    return start


def rows(work, rates):
    ours, *peers = rates
    for peer in peers:
        ratios = np.divide(rates[ours], rates[peer])
        figures = " / ".join(
            f"{statistics.median(rates[name]):,.{int(max(rates[name]) < 30)}f}" for name in (ours, peer)
        )
        yield work, peer, f"{np.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})", figures


def on_threads(count, read, *, across_batches=True):
    pool = ThreadPoolExecutor(count)

    def read_all(batches):
        samples = pool.map(lambda request: read(*request), itertools.chain(*batches))
        return (np.stack(list(itertools.islice(samples, len(batch)))) for batch in batches)

    def read_each(batches):
        return (stacked for batch in batches for stacked in read_all([batch]))

    return lambda: read_all if across_batches else read_each


def cold_on(mount, name, pause_s):
    files = list(walk_files(LOCAL, f"{mount}/{name}"))

    def make_cold():
        DESCRIPTORS.empty(), LIBRARY_HANDLES.empty()
        evict(files, sync=False)
        time.sleep(pause_s)

    return make_cold


class Clips:
    def __init__(self, folder):
        self.path = common.speech(folder, 2048)
        reader = iobench.open(self.path)
        self.keys, self.frames = (
            list(reader.keys),
            np.array([reader.info(key).shape[1] for key in reader.keys]),
        )

    def draw(self, count, size, rng):
        items = rng.permutation(len(self.keys))[:count]
        starts = rng.integers(self.frames[items] - FRAMES).tolist()
        requests = [(item, np.s_[:, start : start + FRAMES]) for item, start in zip(items.tolist(), starts)]
        return [requests[first : first + size] for first in range(0, count, size)]

    def decoder(self, fetch):
        def read(item, region):
            samples = soundfile.read(fetch(self.keys[item]), FRAMES, region[1].start, dtype="int16")[0]
            return samples * np.float32(2**-15)

        return read


def wav_on_a_mount(folder, profile):
    clips = Clips(folder)
    with common.slow_mount(profile, folder, folder.with_name(f"{folder.name}-{profile}")) as mount:
        path = mount / clips.path.name
        starts = {"iobench": ours(path, "2s")}
        if profile == "disk":
            seek = clips.decoder(lambda key: path / key)
            starts["soundfile, seeking"] = on_threads(1, seek)
        else:
            fetch = clips.decoder(lambda key: io.BytesIO((path / key).read_bytes()))
            starts["32 threads fetch whole files for soundfile"] = on_threads(32, fetch)
            starts["the same, one batch at a time"] = on_threads(32, fetch, across_batches=False)
        draw = functools.partial(clips.draw, 256 if profile == "disk" else 1024, 64)
        make_cold = cold_on(mount, path.name, FORGETTING_S * (profile != "disk"))
        yield from rows(f"wav crops on `{profile}`", race(starts, draw, path, make_cold))


def patch_data(folder, kind):
    source = common.volumes(folder, VOLUMES)

    def write(path):
        path.mkdir()
        for file in sorted(source.glob("*.npy")):
            values, chunks = np.load(file), (1, 32, 32, 32)
            if kind == "zarr":
                blosc = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
                layout = dict(chunks=chunks, shards=(1, 192, 256, 256), compressors=blosc)
                zarr.create_array(path / f"{file.stem}.zarr", data=values, **layout)
            else:
                with h5py.File(path / f"{file.stem}.h5", "w") as h5:
                    h5.create_dataset("data", data=values, chunks=chunks, **hdf5plugin.Blosc("lz4"))

    return source if kind == "npy" else common.made(folder / f"ct-{VOLUMES}-{kind}", write)


def draw_patches(rng, size=VOLUMES):
    corners = rng.integers(np.subtract(SHAPE, PATCH) + 1, size=(VOLUMES, 3)).tolist()
    boxes = [(slice(None), *(slice(low, low + side) for low, side in zip(c, PATCH))) for c in corners]
    requests = list(enumerate(boxes))
    return [requests[first : first + size] for first in range(0, VOLUMES, size)]


def _with_h5py(path, box):
    with h5py.File(path) as file:
        return file["data"][box]


_LIBRARIES = {
    "npy": ("numpy", lambda path, box: np.array(np.load(path, mmap_mode="r")[box])),
    "zarr": ("zarr-python", lambda path, box: zarr.open_array(path, mode="r")[box]),
    "HDF5": ("h5py", _with_h5py),
}


def patches_on_a_mount(folder, profile, kind):
    data, (library, read) = patch_data(folder, kind), _LIBRARIES[kind]
    with common.slow_mount(profile, folder, folder.with_name(f"{folder.name}-{profile}")) as mount:
        paths = sorted((mount / data.name).iterdir())
        starts = {
            "iobench": ours(mount / data.name, PATCH),
            f"{library} on 8 threads": on_threads(8, lambda item, box: read(paths[item], box)),
        }
        make_cold = cold_on(mount, data.name, FORGETTING_S)
        yield from rows(f"{kind} patches on `{profile}`", race(starts, draw_patches, data, make_cold))


def wav_from_the_bucket(folder, size):
    import obstore.store
    import s3fs

    clips = Clips(folder)
    with common.slow_bucket(folder) as address:
        name = clips.path.name
        store = obstore.store.S3Store(name, endpoint=address, client_options={"allow_http": True})
        # With any more concurrency, s3fs asks for each object's size first.
        s3 = s3fs.S3FileSystem(
            endpoint_url=address, max_concurrency=1, config_kwargs={"max_pool_connections": 64}
        )
        with_obstore = clips.decoder(lambda key: io.BytesIO(store.get(key).bytes()))
        starts = {
            "iobench": ours(f"s3://{name}", "2s"),
            "64 threads on obstore": on_threads(64, with_obstore),
            "the same, one batch at a time": on_threads(64, with_obstore, across_batches=False),
            "64 threads on s3fs": on_threads(
                64, clips.decoder(lambda key: io.BytesIO(s3.cat_file(f"{name}/{key}")))
            ),
        }
        draw = functools.partial(clips.draw, 1024, size)
        yield from rows(f"wav crops from the bucket, batches of {size}", race(starts, draw, clips.path))


def open_with_tensorstore(address, data, name):
    import tensorstore

    kvstore = {"driver": "s3", "bucket": data.name.lower(), "path": f"{name}/", "endpoint": address}
    kvstore |= {"aws_region": "us-east-1", "aws_credentials": {"type": "anonymous"}}
    return tensorstore.open({"driver": "zarr3", "kvstore": kvstore}, read=True)


def patches_from_the_bucket(folder):
    data = patch_data(folder, "zarr")
    names = sorted(path.name for path in data.iterdir())
    with common.slow_bucket(folder) as address:

        def with_tensorstore(batch):
            opened = [open_with_tensorstore(address, data, names[item]) for item, _ in batch]
            reads = [array.result()[box].read() for array, (_, box) in zip(opened, batch)]
            return np.stack([read.result() for read in reads])

        starts = {
            "iobench": ours(f"s3://{data.name}", PATCH),
            "tensorstore, 8 in flight": lambda: functools.partial(map, with_tensorstore),
        }
        yield from rows("zarr patches from the bucket, batches of 8", race(starts, draw_patches, data))


def wav_from_a_bad_bucket(folder, size):
    clips = Clips(folder)
    with contextlib.ExitStack() as servers:
        flags = {"sound": [], "5% faults": ["--faults", "0.05"], "1% stragglers": ["--stragglers", "0.01"]}
        addresses = {
            name: servers.enter_context(common.slow_bucket(folder, *more)) for name, more in flags.items()
        }
        starts = {
            name: ours(f"s3://{clips.path.name}", "2s", storage_options={"endpoint_url": address})
            for name, address in addresses.items()
        }
        rates = race(starts, functools.partial(clips.draw, 2048, size), None)
    for name in list(flags)[1:]:
        work = f"wav crops from the bucket with {name}, batches of {size}"
        yield from rows(work, {name: rates[name], "itself without": rates["sound"]})


def main():
    races = [(wav_on_a_mount, profile) for profile in ("share", "busy", "disk")]
    races += [(patches_on_a_mount, profile, kind) for kind in _LIBRARIES for profile in ("share", "busy")]
    races += [(wav_from_the_bucket, 64), (patches_from_the_bucket,)]
    races += [(wav_from_a_bad_bucket, 64)]
    words = [word for word in sys.argv[1:] if word != "--publish"]
    chosen = [race for race in races if all(word in f"{race[0].__name__} {race[1:]}" for word in words)]
    with common.data_folder() as folder:
        measured = common.announced(row for run, *arguments in chosen for row in run(folder, *arguments))
        table = common.table(
            ("Work (simulated storage)", "Against", "Ratio", "Samples/s, iobench / peer"), measured
        )
        versions = ("soundfile", "zarr", "h5py", "tensorstore", "obstore", "s3fs")
        common.publish("far", f"{table}\n\n{common.machine(folder, *versions)}")


if __name__ == "__main__":
    main()
