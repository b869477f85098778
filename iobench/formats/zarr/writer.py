"""zarr. Chunks and shards are assembled here, for speed; zarr-python writes the metadata."""

import math
import shutil
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from iobench.core.grid import grid_shape
from iobench.core.items import Array, Box
from iobench.formats.codecs import BLOSC_LEVELS
from iobench.formats.shards import encoded_chunks, grid_position, write_shard
from iobench.formats.writing import ArrayPlan, Site, Slabs, Target
from iobench.formats.zarr.completeness import COMPLETE_ATTRIBUTE


def _write_file(site: Site, path: str, contents: Any) -> str:
    with site.creating(path) as temporary, open(temporary, "wb") as stream:
        stream.write(contents)
    return path


def _write_documents(site: Site, documents: dict[str, Any]) -> list[str]:
    return [_write_file(site, site.path(key), buffer.to_bytes()) for key, buffer in documents.items()]


class ZarrTarget(Target):
    name = format_name = "zarr"
    suffix = ".zarr"
    is_container = is_chunked = has_shards = holds_attrs = True
    packs_from: int | None = 32
    zarr_format: Literal[2, 3] = 3

    def file_count(self, array: ArrayPlan) -> int:
        return 1 + math.prod(grid_shape(array.shape, array.block))

    def write(self, site: Site, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        path = "/".join([site.path(array.name), "c", *map(str, grid_position(block, array.block))])
        if array.shape:
            with site.creating(path) as temporary:
                write_shard(temporary, array, block, slabs)
        else:  # a scalar cannot be sharded
            for _, stored in encoded_chunks(array, slabs):
                _write_file(site, path, stored)
        return {path: True}

    def discard(self, site: Site, array: ArrayPlan) -> None:
        shutil.rmtree(site.path(array.name), ignore_errors=True)

    def _settings(self, array: ArrayPlan) -> dict[str, Any]:
        from zarr.codecs import BloscCodec

        blosc: Any = None
        if array.codec != "none":
            level, width = BLOSC_LEVELS[array.codec], array.dtype.itemsize
            blosc = BloscCodec(cname=array.codec, clevel=level, shuffle="shuffle", typesize=width)  # type: ignore[arg-type]
        return {"shards": array.block or None, "compressors": blosc}

    def describe(self, site: Site, arrays: Iterable[ArrayPlan]) -> list[str]:
        import zarr

        # In memory first: zarr-python would refuse, or delete, the chunks that are already there.
        documents: dict[str, Any] = {}
        for array in arrays:
            zarr.create_array(
                documents,
                name=array.name or None,
                shape=array.shape,
                dtype=array.dtype.newbyteorder("<"),
                chunks=array.chunks,
                fill_value=0,
                attributes={**array.attrs, COMPLETE_ATTRIBUTE: True},
                zarr_format=self.zarr_format,
                **self._settings(array),
            )
        if any("/" in key for key in documents):
            for root_document in ("zarr.json", ".zgroup", ".zattrs"):
                documents.pop(root_document, None)  # `embed` writes the root, last of all
        return _write_documents(site, documents)

    def embed(self, site: Site, group: str, version: int, columns: Mapping[str, Array]) -> list[str]:
        import zarr

        documents: dict[str, Any] = {}
        root = zarr.create_group(documents, attributes={group: version}, zarr_format=self.zarr_format)
        for name, column in columns.items():
            chunks = tuple(max(1, size) for size in column.shape)
            root.create_array(f"{group}/{name}", data=column, chunks=chunks, compressors=None)
        return _write_documents(site, dict(sorted(documents.items(), key=lambda entry: "/" not in entry[0])))

    def check_embedded(self, path: str, group: str, columns: Iterable[str]) -> None:
        """iobench reads less of the index's metadata than zarr-python does."""
        import zarr

        index: Any = zarr.open_group(path, mode="r", zarr_format=self.zarr_format)[group]
        for name in columns:
            if not isinstance(index.get(name), zarr.Array):
                raise ValueError(f"zarr cannot open {group}/{name}")


class Zarr2Target(ZarrTarget):
    """For trainers on zarr 2, which has no shards: each chunk is a file."""

    name = "zarr2"
    zarr_format = 2
    has_shards = False
    chunk_overhead_bytes = 256 * 1024

    def file_count(self, array: ArrayPlan) -> int:
        return 2 + math.prod(grid_shape(array.shape, array.chunks))

    def write(self, site: Site, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        folder = site.path(array.name)
        return {
            _write_file(
                site, f"{folder}/{'.'.join(map(str, grid_position(box, array.chunks))) or 0}", stored
            ): True
            for box, stored in encoded_chunks(array, slabs)
        }

    def _settings(self, array: ArrayPlan) -> dict[str, Any]:
        from numcodecs import Blosc

        return {
            "compressors": None if array.codec == "none" else Blosc(array.codec, BLOSC_LEVELS[array.codec])
        }
