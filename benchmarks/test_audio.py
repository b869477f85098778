"""Crops of 2 s from 16 kHz speech clips of 4 to 12 s. A round visits each file at most once."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import h5py
import numpy as np
import pytest
import soundfile
import spdl.io
import tensorstore
import torch
import zarr

import iobench
from benchmarks import common
from benchmarks.duel import Contender, ours
from iobench.formats.audio.sndfile import mp3_preroll
from iobench.reading.executor import thread_count

FRAMES, BATCH = 32000, 64
SCALE = np.float32(2**-15)


class Clips:
    def __init__(self, path, per_round):
        self.path, self._per_round = path, per_round
        with iobench.open(path) as reader:
            self.keys = list(reader.keys)
            self.frames = np.array([reader.info(key).shape[1] for key in self.keys])
        self.paths = [str(path / key) for key in self.keys]

    def draw(self, rng):
        items = rng.permutation(len(self.keys))[: self._per_round]
        starts = rng.integers(self.frames[items] - FRAMES).tolist()
        requests = [(item, np.s_[:, start : start + FRAMES]) for item, start in zip(items.tolist(), starts)]
        return [requests[first : first + BATCH] for first in range(0, len(requests), BATCH)]

    def peer(self, name, read_crop, **options):
        def read(batch):
            return [read_crop(self.paths[item], frames.start) for item, (_, frames) in batch]

        return Contender(name, self.path, lambda: read, **options)

    def threaded(self, peer):
        """The same peer on as many threads as iobench decodes on, each with an equal part of the batch."""
        count, read = thread_count(), peer.start()
        pool = ThreadPoolExecutor(count)

        def read_parts(batch):
            step = -(-len(batch) // count)
            parts = pool.map(read, [batch[first : first + step] for first in range(0, len(batch), step)])
            return [crop for part in parts for crop in part]

        return Contender(f"{peer.name} on threads", self.path, lambda: read_parts, tolerance=peer.tolerance)


def seek_floats(path, start):
    return soundfile.read(path, FRAMES, start, dtype="float32")[0]


def seek_integers(path, start):
    return soundfile.read(path, FRAMES, start, dtype="int16")[0] * SCALE


def spdl_crop(data, start):
    """SPDL takes seconds. Half a frame more keeps them from rounding down."""
    return np.asarray(spdl.io.load_wav(data, (start + 0.5) / 16000, (FRAMES + 0.5) / 16000))[:FRAMES, 0]


def mapped(path):
    with open(path, "rb", buffering=0) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@pytest.fixture(scope="module")
def wavs(folder):
    return Clips(common.speech(folder, 2048), 1024)


def test_wav(compete, wavs):
    peers = [wavs.peer("float32", seek_floats), wavs.peer("int16", seek_integers)]
    peers += [
        wavs.peer("read", lambda path, start: spdl_crop(Path(path).read_bytes(), start) * SCALE),
        wavs.peer("mapped", lambda path, start: spdl_crop(mapped(path), start) * SCALE),
    ]
    rows = [
        ("`soundfile.read(start=, frames=)` as float32", ["float32"]),
        ("the same as int16, scaled by numpy", ["int16"]),
        ("SPDL's `load_wav`, on the file read or mapped", ["read", "mapped"]),
    ]
    compete(
        "wav crops, first visit", [ours(wavs.path, "2s", "always"), *peers], wavs.draw, rows, with_limit=True
    )


class DecodeThenCrop(torch.utils.data.Dataset):
    def __init__(self, paths):
        self._paths = paths

    def __getitem__(self, item):
        samples = soundfile.read(self._paths[item], dtype="float32")[0]
        start = np.random.randint(len(samples) - FRAMES)
        return torch.from_numpy(samples[None, start : start + FRAMES])


@pytest.mark.parametrize("workers", [0, 2])
def test_wav_through_a_dataloader(compete, wavs, workers):
    def start(dataset, collate):
        indices = []
        loader = torch.utils.data.DataLoader(
            dataset,
            batch_sampler=indices,
            num_workers=workers,
            persistent_workers=workers > 0,
            collate_fn=collate,
        )
        assert not list(loader)  # starts the workers

        def epoch(batches):
            indices[:] = [[item for item, _ in batch] for batch in batches]
            return loader

        return epoch

    # Each side draws its own offsets, so the check is that iobench's crop is a slice of the decoded file.
    crop = iobench.Dataset(wavs.path, "2s")[0].numpy().tobytes()
    assert crop in soundfile.read(wavs.paths[0], dtype="float32")[0].tobytes()
    sides = {
        "iobench": lambda package=iobench: start(package.Dataset(wavs.path, "2s"), package.collate),
        "whole": lambda: start(DecodeThenCrop(wavs.paths), None),
    }
    contenders = [
        Contender(name, wavs.path, side, "always", whole_round=True) for name, side in sides.items()
    ]
    rows = [("decode the whole file, then crop", ["whole"])]
    compete(
        f"the same through a DataLoader, {workers} workers", contenders, wavs.draw, rows, checks_output=False
    )


def seek_mp3(path, start):
    first = max(0, start - mp3_preroll(1, 16000))
    return soundfile.read(path, start + FRAMES - first, first, dtype="float32")[0][start - first :]


def decode_up_to_crop(path, start):
    with av.open(path) as container:
        queue = av.AudioFifo()
        for frame in container.decode(audio=0):
            frame.pts = None
            queue.write(frame)
            if queue.samples >= start + FRAMES:
                break
    return queue.read().to_ndarray()[0, start : start + FRAMES]


@pytest.mark.parametrize(
    ("suffix", "visit"), [("flac", "first"), ("mp3", "first"), ("m4a", "first"), ("m4a", "later")]
)
def test_compressed(compete, folder, suffix, visit):
    clips = Clips(common.speech(folder, 128, [suffix]), 128)
    if suffix == "flac":
        peers, against = (
            [clips.peer("float32", seek_floats), clips.peer("int16", seek_integers)],
            "soundfile, seeking",
        )
    elif suffix == "mp3":
        peers, against = [clips.peer("preroll", seek_mp3, tolerance=1e-4)], "soundfile, seeking with pre-roll"
    else:
        peers, against = [clips.peer("pyav", decode_up_to_crop, tolerance=1e-4)], "PyAV, up to the crop's end"
    if suffix != "m4a":
        peers, against = [*peers, *map(clips.threaded, peers)], f"{against}, on one thread or as many"
    contenders = [ours(clips.path, "2s", "always" if visit == "first" else "never"), *peers]
    rows = [(against, [peer.name for peer in peers])]
    compete(f"{suffix} crops, {visit} visit", contenders, clips.draw, rows)


def test_packed_zarr(compete, folder, wavs):
    path = common.made(
        folder / "speech.zarr", lambda path: iobench.convert(wavs.path, path, crop="2s", codec="none")
    )
    offsets = zarr.open(path)["iobench/start"][...].tolist()

    def start():
        pack = tensorstore.open(
            {"driver": "zarr3", "kvstore": f"file://{path}/pack-int16"}, read=True
        ).result()

        def read(batch):
            reads = [
                pack[offsets[item] + frames.start : offsets[item] + frames.stop].read()
                for item, (_, frames) in batch
            ]
            return [future.result() * SCALE for future in reads]

        return read

    contenders = [ours(path, "2s"), Contender("tensorstore", path, start)]
    rows = [("tensorstore", ["tensorstore"])]
    compete("crops of packed, uncompressed zarr audio", contenders, wavs.draw, rows, with_limit=True)


@pytest.mark.parametrize("visit", ["first", "later"])
def test_hdf5_with_a_dataset_for_each_clip(compete, folder, wavs, visit):
    def write(path):
        with h5py.File(path, "w") as file:
            for item, clip in enumerate(wavs.paths):
                file[f"{item:05}"] = soundfile.read(clip, dtype="int16")[0][None]

    path = common.made(folder / "speech.h5", write)

    def after_an_epoch(package=iobench):
        dataset = package.Dataset(path, FRAMES)
        dataset[:]
        return common.through_loader(dataset, package)

    def start(keeps_datasets):
        file = h5py.File(path)
        names = list(file)
        if keeps_datasets:
            datasets = [file[name] for name in names]
            return lambda batch: [datasets[item][region] for item, region in batch]
        return lambda batch: [file[names[item]][region] for item, region in batch]

    restarts = "always" if visit == "first" else "never"
    contenders = [
        ours(path, FRAMES, restarts),
        Contender("file", path, lambda: start(False), restarts),
    ]
    rows = [("h5py, file kept open", ["file"])]
    if visit == "later":
        contenders[0].timed = after_an_epoch
        contenders.append(Contender("datasets", path, lambda: start(True)))
        rows.append(("h5py, every dataset kept open", ["datasets"]))
    compete(
        f"crops of HDF5 with a dataset for each clip, {visit} visit",
        contenders,
        wavs.draw,
        rows,
        with_limit=True,
    )
