"""The formats that a conversion can write."""

from iobench.formats.audio.writer import FlacTarget, WavTarget
from iobench.formats.blosc2 import Blosc2Target
from iobench.formats.bundles.tar import TarTarget
from iobench.formats.hdf5.writer import Hdf5Target
from iobench.formats.images.writer import PictureTreeTarget
from iobench.formats.npy.writer import NpyTarget
from iobench.formats.writing import Target
from iobench.formats.zarr.writer import Zarr2Target, ZarrTarget

TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        ZarrTarget(),
        Zarr2Target(),
        Hdf5Target(),
        NpyTarget(),
        Blosc2Target(),
        WavTarget(),
        FlacTarget(),
        TarTarget(),
        PictureTreeTarget(),
    )
}
DEFAULT_TARGET, TREE_TARGET = TARGETS["zarr"], TARGETS["images"]
_OTHER_NAMES = {"h5": "hdf5", "b2nd": "blosc2", "zarr3": "zarr", "memmap": "npy", "webdataset": "tar"}


def target_name(name: str) -> str:
    name = name.lower().lstrip(".")
    return _OTHER_NAMES.get(name, name)


def target_that(**abilities: bool) -> Target:
    """Return the first target with these attributes."""
    return next(
        t for t in TARGETS.values() if all(getattr(t, name) == value for name, value in abilities.items())
    )
