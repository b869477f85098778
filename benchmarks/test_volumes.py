"""Patches of 96x128x128 from 192x512x512 float32 volumes: one from each a round, in batches of two."""

import blosc2
import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
import tensorstore
import zarr

import iobench
from benchmarks import common
from benchmarks.common import PATCH
from benchmarks.duel import Contender, ours

VOLUMES = 12


def draw(rng):
    corners = rng.integers(np.subtract((192, 512, 512), PATCH) + 1, size=(VOLUMES, 3)).tolist()
    regions = [
        (slice(0, 1), *(slice(low, low + side) for low, side in zip(corner, PATCH))) for corner in corners
    ]
    requests = list(zip(rng.permutation(VOLUMES).tolist(), regions))
    return [requests[first : first + 2] for first in range(0, VOLUMES, 2)]


def slicing(name, path, open_all, restarts="never"):
    def start():
        arrays = open_all()
        return lambda batch: [arrays[item][region] for item, region in batch]

    return Contender(name, path, start, restarts)


@pytest.fixture(scope="module")
def npy(folder):
    return common.volumes(folder, VOLUMES)


@pytest.fixture(scope="module")
def memmaps(npy):
    paths = sorted(npy.glob("*.npy"))

    def keep():
        arrays = [np.load(path, mmap_mode="r") for path in paths]
        return lambda batch: [arrays[item][region] for item, region in batch]

    def reopen(batch):
        return [np.load(paths[item], mmap_mode="r")[region] for item, region in batch]

    return [Contender("reopened", npy, lambda: reopen), Contender("kept", npy, keep, "cold")]


def converted(folder, npy, name, **options):
    return common.made(folder / name, lambda path: iobench.convert(npy, path, crop=PATCH, **options))


MEMMAP_ROWS = [
    ('`np.load(mmap_mode="r")` for each patch', ["reopened"]),
    ("the same, mappings kept", ["kept"]),
]


def test_npy(compete, npy, memmaps):
    compete(
        "patches of npy volumes",
        [ours(npy, PATCH), *memmaps],
        draw,
        MEMMAP_ROWS,
        with_limit=True,
        warm_draws=8,
    )


def test_sharded_zarr(compete, folder, npy):
    path = converted(folder, npy, "ct-lz4.zarr", chunks=(32, 32, 32), codec="lz4")
    arrays = [path / case.stem for case in sorted(npy.glob("*.npy"))]

    def with_zarrs():
        with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
            return [zarr.open_array(array, mode="r") for array in arrays]

    def start_tensorstore():
        stores = [
            tensorstore.open({"driver": "zarr3", "kvstore": f"file://{a}"}, read=True).result()
            for a in arrays
        ]
        return lambda batch: [
            read.result() for read in [stores[item][region].read() for item, region in batch]
        ]

    contenders = [
        ours(path, PATCH),
        slicing("zarr", path, lambda: [zarr.open_array(array, mode="r") for array in arrays]),
        slicing("zarrs", path, with_zarrs),
        Contender("tensorstore", path, start_tensorstore),
    ]
    rows = [
        ("zarr-python", ["zarr"]),
        ("the better of tensorstore and zarrs, per CPU second", ["tensorstore", "zarrs"], "cpu_s"),
    ]
    compete("patches of sharded zarr, 32^3, blosc-lz4", contenders, draw, rows, with_limit=True)


def test_chunked_hdf5(compete, folder, npy):
    path = converted(folder, npy, "ct-lz4.h5", chunks=(32, 32, 32), codec="lz4")

    def datasets():
        file = h5py.File(path)
        return [file[case.stem] for case in sorted(npy.glob("*.npy"))]

    contenders = [ours(path, PATCH), slicing("h5py", path, datasets)]
    compete("patches of HDF5, 32^3, blosc-lz4", contenders, draw, [("h5py", ["h5py"])], with_limit=True)


def test_the_advised_conversion(compete, folder, npy, memmaps):
    path = converted(
        folder, npy, "ct-plain.zarr", codec="none"
    )  # what `iobench run` advises with little memory

    def write(b2nd):
        b2nd.mkdir()
        layout = {"chunks": (1, 96, 128, 128), "blocks": (1, 32, 32, 32)}
        for case in npy.glob("*.npy"):
            compression = {"codec": blosc2.Codec.LZ4HC, "clevel": 8}
            blosc2.asarray(
                np.load(case), urlpath=str(b2nd / f"{case.stem}.b2nd"), cparams=compression, **layout
            )

    b2nd = common.made(folder / "ct-b2nd", write)

    def mapped():
        return [
            blosc2.open(str(f), mode="r", mmap_mode="r", dparams={"nthreads": 1})
            for f in sorted(b2nd.iterdir())
        ]

    rows = [
        ('`np.load(mmap_mode="r")` on the original', ["reopened", "kept"]),
        ("blosc2 with nnU-Net's layout", ["blosc2"]),
    ]
    contenders = [ours(path, PATCH), *memmaps, slicing("blosc2", b2nd, mapped, "cold")]
    compete(
        "patches of the advised conversion (uncompressed zarr)",
        contenders,
        draw,
        rows,
        with_limit=True,
        warm_draws=4,
    )
