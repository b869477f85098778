"""The formats that an archive's member or a table's cell can have. `registry` adds archives and tables."""

import functools
import logging
from collections.abc import Callable, Iterable
from importlib import metadata

from iobench.formats.audio import AUDIO_FORMATS
from iobench.formats.base import Format
from iobench.formats.blosc2 import Blosc2Format
from iobench.formats.hdf5 import Hdf5Format
from iobench.formats.images import IMAGE_FORMATS
from iobench.formats.nifti import NiftiFormat
from iobench.formats.npy.npz import NpzFormat
from iobench.formats.npy.reader import NpyFormat
from iobench.formats.tensors.pytorch import TorchFormat
from iobench.formats.tensors.safetensors import SafetensorsFormat
from iobench.formats.zarr import ZarrFormat

ARRAY_FORMATS = (
    *AUDIO_FORMATS,
    NpyFormat(),
    NpzFormat(),
    ZarrFormat(),
    Hdf5Format(),
    Blosc2Format(),
    NiftiFormat(),
    *IMAGE_FORMATS,
)
TENSOR_FORMATS = (SafetensorsFormat(), TorchFormat())


@functools.cache
def plugins() -> tuple[Format, ...]:
    loaded = []
    for entry_point in metadata.entry_points(group="iobench.formats"):
        try:
            loaded.append(entry_point.load()())
        except Exception as error:  # a broken plugin must not stop the other formats
            logging.getLogger("iobench").warning("the format plugin %s failed: %s", entry_point.value, error)
    return tuple(loaded)


def item_formats() -> tuple[Format, ...]:
    return (*ARRAY_FORMATS, *TENSOR_FORMATS, *plugins())


def suffix_table(formats: Iterable[Format]) -> dict[str, Format]:
    """Of formats that share a suffix, the last wins. An auxiliary one loses to any other."""
    ranked = sorted(formats, key=lambda format: not format.is_auxiliary)
    return {suffix: format for format in ranked for suffix in format.suffixes}


def suffix_lookup(formats: Callable[[], Iterable[Format]]) -> Callable[[str], Format | None]:
    """Return a function from a path to its format. Plugins load at its first call."""
    table = functools.cache(lambda: suffix_table(formats()))

    def look_up(path: str) -> Format | None:
        known = table()
        stem, dot, last = path.rpartition(".")
        last = dot + last.lower()
        return known.get(last) or known.get(f".{stem.rpartition('.')[2].lower()}{last}")

    return look_up
