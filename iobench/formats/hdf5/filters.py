"""The filters that h5py lacks. hdf5plugin has them, and is optional because of its size."""

import contextlib
import functools
import math
from typing import Any

from iobench.core.errors import require
from iobench.core.items import DType, Shape
from iobench.formats.codecs import BLOSC_LEVELS

BLOSC = 32001
_BLOSC_VERSIONS = (2, 2)  # of the filter, and of Blosc's format
_BLOSC_COMPRESSORS = {"lz4": 1, "zstd": 5}
_BYTE_SHUFFLE = 1


@functools.cache
def register_filters() -> None:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401 (registers its filters)


def require_filters(dataset: Any) -> None:
    """Name the extra that h5py needs for this dataset. HDF5's own error would pass for damage."""
    import h5py

    settings = dataset.id.get_create_plist()
    codes = (settings.get_filter(place)[0] for place in range(settings.get_nfilters()))
    if not all(map(h5py.h5z.filter_avail, codes)):
        require("hdf5plugin", "hdf5-filters")


def blosc_options(codec: str, chunks: Shape, dtype: DType) -> dict[str, Any]:
    """Return `create_dataset`'s keywords for chunks that are encoded already, as the filter states them."""
    sizes = dtype.itemsize, math.prod(chunks) * dtype.itemsize
    values = (*_BLOSC_VERSIONS, *sizes, BLOSC_LEVELS[codec], _BYTE_SHUFFLE, _BLOSC_COMPRESSORS[codec])
    return {"compression": BLOSC, "compression_opts": values, "allow_unknown_filter": True}
