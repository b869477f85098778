"""The formats that a conversion can write."""

from iobench.formats.writers.audio import FlacTarget, WavTarget
from iobench.formats.writers.base import Target
from iobench.formats.writers.blosc2 import Blosc2Target
from iobench.formats.writers.hdf5 import Hdf5Target
from iobench.formats.writers.npy import NpyTarget
from iobench.formats.writers.zarr import Zarr2Target, ZarrTarget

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
    )
}
