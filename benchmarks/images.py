"""Random resized crops to 224 from cached JPEGs, through `iobench.Loader` and its peers.

    python -m benchmarks.images [--publish] [--photos FOLDER] [small|converted|large|distance ...]

Takes about five minutes, and needs the `vision` group. `distance` needs `--photos`, with large real JPEGs.
"""

import argparse
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

import iobench
from benchmarks import common, far
from benchmarks.loader import at_their_best, race
from iobench.core.resizing import WINDOW_DRAWS
from iobench.system.limits import usable_cpus

SIDE = 224
CROP = iobench.ResizedCrop(SIDE)


def ours(path, batch_size):
    loader = iobench.Loader(iobench.Dataset(path, CROP, label="class"), batch_size)
    return lambda: (batch["data"] for batch in loader)


def in_workers(dataset, batch_size):
    loader = DataLoader(dataset, batch_size, True, num_workers=usable_cpus(), persistent_workers=True)
    return lambda: (pictures for pictures, _ in loader)


def image_folder(path, batch_size):
    from torchvision import datasets, transforms

    steps = transforms.Compose([transforms.RandomResizedCrop(SIDE), transforms.PILToTensor()])
    return in_workers(datasets.ImageFolder(path, steps), batch_size)


def with_decode_jpeg(path, batch_size):
    from torchvision import datasets, io
    from torchvision.transforms import v2

    def load(file):
        return io.decode_jpeg(io.read_file(file), io.ImageReadMode.RGB)

    return in_workers(datasets.ImageFolder(path, v2.RandomResizedCrop(SIDE), loader=load), batch_size)


def with_opencv(path, batch_size):
    """INTER_AREA is its only antialiased method. It is told the pictures' size, to decode them smaller."""
    import cv2
    from torchvision import datasets

    cv2.setNumThreads(0)
    sides = iobench.open(path).info(0).shape[1:]
    flags = {scale: getattr(cv2, f"IMREAD_REDUCED_COLOR_{scale}") for scale in (2, 4, 8)}

    def load(file):
        window = CROP.window(sides, np.random.random(WINDOW_DRAWS).tolist())
        least = min(axis.stop - axis.start for axis in window)
        scale = max(scale for scale in (1, 2, 4, 8) if scale == 1 or least >= scale * SIDE)
        part = tuple(slice(axis.start // scale, axis.stop // scale) for axis in window)
        pixels = cv2.imread(file, flags.get(scale, cv2.IMREAD_COLOR))[part]
        pixels = cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
        return torch.from_numpy(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)).permute(2, 0, 1)

    return in_workers(datasets.ImageFolder(path, loader=load), batch_size)


def with_spdl(path, batch_size):
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    files, sides = list(map(str, path.rglob("*.jpg"))), iobench.open(path).info(0).shape[1:]

    def load(file):
        rows, columns = CROP.window(sides, np.random.random(WINDOW_DRAWS).tolist())
        part = f"{columns.stop - columns.start}:{rows.stop - rows.start}:{columns.start}:{rows.start}"
        steps = f"crop={part},scale={SIDE}:{SIDE}:flags=bilinear,format=rgb24"
        return spdl.io.decode_packets(spdl.io.demux_image(file), filter_desc=steps)

    def epoch():
        steps = PipelineBuilder().add_source(np.random.permutation(files).tolist())
        steps = steps.pipe(load, concurrency=usable_cpus()).aggregate(batch_size)
        steps = steps.pipe(
            lambda frames: spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)
        )
        pipeline = steps.add_sink(3).build(num_threads=usable_cpus() + 1)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()

    return epoch


def with_turboloader(path, batch_size):
    """It reads only tar files, and gives float32."""
    import turboloader

    def pack(target):
        with tarfile.open(target, "w") as archive:
            for file in sorted(path.rglob("*.jpg")):
                archive.add(file, file.name)

    packed = common.made(path.with_suffix(".tar"), pack)
    options = dict(image_size=SIDE, output_format="pytorch", antialias=True, train_aug=True, hflip_prob=0)
    loader = turboloader.DataLoader(str(packed), batch_size, usable_cpus(), shuffle=True, **options)
    return lambda: (pictures for pictures, _ in loader)


PEERS = {
    "ImageFolder with Pillow": image_folder,
    "torchvision's `decode_jpeg`": with_decode_jpeg,
    "OpenCV": with_opencv,
    "SPDL": with_spdl,
    "TurboLoader": with_turboloader,
}


def against_peers(work, path, batch_size, rounds):
    epochs = {(name, ""): start(path, batch_size) for name, start in {"iobench": ours, **PEERS}.items()}
    return far.rows(work, at_their_best(race(epochs, (3, SIDE, SIDE), rounds=rounds)))


def small(folder, _):
    yield from against_peers("500x375", common.photos(folder, 2048), 64, 5)


def converted(folder, _):
    path = common.photos(folder, 2048)
    copy = common.made(folder / "photos-256", lambda copy: iobench.convert(path, copy, resize=256))
    epochs = {"iobench": ours(copy, 64), "ImageFolder on the original": image_folder(path, 64)}
    rates = race(epochs | {"ImageFolder on the copy": image_folder(copy, 64)}, (3, SIDE, SIDE), rounds=5)
    yield from far.rows("500x375 after `convert --resize 256`", rates)


def large(folder, _):
    path = common.photos(folder, 64, (4000, 3000))
    yield from against_peers("12 megapixels", path, 32, 5)
    code = (
        "import collections, re; from benchmarks.images import ours; "
        f"collections.deque(ours({str(path)!r}, 32)(), 1); "
        r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
    )
    # The import of torch alone takes several hundred MB more in a CUDA build.
    before, after = (
        int(subprocess.run([sys.executable, "-c", text], check=True, stdout=subprocess.PIPE).stdout) / 977
        for text in (code.replace("collections.deque(", "0 and ("), code)
    )
    yield "12 megapixels: the most resident memory", "", f"{after:.0f} MB", f"{before:.0f} MB are imports"


def distance(_, photos):
    files = sorted(photos.rglob("*.jpg")) if photos else []
    found = {"full": [], "reduced": []}
    for seed, file in enumerate(files):
        with Image.open(file) as opened:
            image = opened.convert("RGB")
        for crop in (CROP, iobench.ResizedCrop(SIDE, scale=(0.003, 0.02))):
            sample = iobench.Dataset(file, crop, seed=seed, colour=True)[0].permute(1, 2, 0).numpy()
            rows, columns = crop.window(
                image.size[::-1], np.random.default_rng((seed, 0)).random(1 + WINDOW_DRAWS)
            )
            part = image.crop((columns.start, rows.start, columns.stop, rows.stop))
            expected = np.asarray(part.resize((SIDE, SIDE), Image.BILINEAR), float)
            found["reduced" if min(part.size) >= 2 * SIDE else "full"].append(
                np.abs(sample - expected).mean()
            )
    for scale, distances in found.items() if files else ():
        work = f"{len(distances)} crops of real photos that allow a {scale} scale"
        yield (
            work,
            "Pillow's pixels",
            f"{np.mean(distances):.2f} of 255 apart",
            f"at most {max(distances):.2f}",
        )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*")
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--publish", action="store_true")
    given = parser.parse_args()
    chosen = [
        run for run in (small, converted, large, distance) if run.__name__ in given.words or not given.words
    ]
    with common.data_folder() as folder:
        measured = common.announced(row for run in chosen for row in run(folder, given.photos))
        table = common.table(("JPEGs", "Against", "Result", "iobench / peer"), measured)
        versions = (
            "torch",
            "torchvision",
            "pillow",
            "imagecodecs",
            "opencv-python-headless",
            "spdl",
            "turboloader",
        )
        common.publish("images", f"{table}\n\n{common.machine(folder, *versions)}")


if __name__ == "__main__":
    main()
