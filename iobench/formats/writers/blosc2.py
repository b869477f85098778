"""Blosc2, in the shape that nnU-Net uses: chunks of a few MiB, made of small blocks."""

from iobench.errors import require
from iobench.formats.codecs import BLOSC_LEVELS
from iobench.formats.writers.base import ArrayPlan, Site, Slabs, Target
from iobench.items import Box


class Blosc2Target(Target):
    name = format_name = "blosc2"
    suffix = ".b2nd"
    is_chunked = holds_attrs = True
    splits_arrays = False
    packs_from = 10_000
    slab_bytes = 4 * 2**20

    def check_installed(self) -> None:
        require("blosc2", "medical")

    def write(self, site: Site, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        blosc2 = require("blosc2", "medical")
        compression = {
            "codec": blosc2.Codec.ZSTD if array.codec == "zstd" else blosc2.Codec.LZ4,
            "clevel": BLOSC_LEVELS.get(array.codec, 0),
            "nthreads": 1,
        }
        grid = {"chunks": array.slab, "blocks": array.chunks} if array.shape and all(array.shape) else {}
        path = site.path(array.name)
        with site.creating_by_library(path) as temporary:
            stored = blosc2.empty(
                array.shape, array.dtype, urlpath=temporary, mode="w", cparams=compression, **grid
            )
            for slab, values in slabs:
                stored[slab] = values
            for name, value in array.attrs.items():
                if len(name.encode()) < 32:  # Blosc2's limit; the manifest holds every attribute
                    stored.schunk.vlmeta[name] = value
            del stored
        return {path: True}
