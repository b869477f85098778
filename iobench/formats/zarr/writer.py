"""zarr. Chunks and shards are assembled here, for speed; zarr-python writes the metadata."""

import base64
import math
import struct
import warnings
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from iobench.core.grid import grid_shape
from iobench.core.items import Box, DType
from iobench.formats.chunk_files import encoded_chunks, grid_position, write_shard
from iobench.formats.codecs import BLOSC_LEVELS
from iobench.formats.scaling import XARRAY_ATTRIBUTES
from iobench.formats.staging_folder import StagingFolder
from iobench.formats.writing import ArrayPlan, Columns, ContainerTarget, Groups, Slabs, folders_above
from iobench.formats.zarr.completeness import COMPLETE_ATTRIBUTE
from iobench.formats.zarr.entries import MAX_DOCUMENT_BYTES, Entries
from iobench.storage.base import FileSystem

# So that the number of files does not depend on the values.
_EVERY_CHUNK: Any = {"write_empty_chunks": True}
_ROOT_DOCUMENTS = ("zarr.json", ".zgroup", ".zattrs")


def _write_file(folder: StagingFolder, path: str, contents: Any) -> str:
    with folder.creating(path) as temporary, open(temporary, "wb") as stream:
        stream.write(contents)
    return path


def _write_documents(folder: StagingFolder, documents: dict[str, Any]) -> list[str]:
    """Write the root's metadata last: once it is there, other programs take the store for complete."""
    paths = {}
    for is_inner in (True, False):
        for key in (key for key in documents if ("/" in key) == is_inner):
            paths[key] = _write_file(folder, folder.path(key), documents[key].to_bytes())
        folder.flush()
    return list(map(paths.__getitem__, documents))


def _as_dtype(value: Any, dtype: DType) -> Any:
    """Return a fill value as this dtype holds it, or `None`: a cast may leave it no meaning."""
    try:
        with np.errstate(over="ignore"):
            held = dtype.type(complex(*value) if isinstance(value, list) else value).item()
    except (OverflowError, TypeError, ValueError):
        return None
    return held if value is not None and (dtype.kind in "fc" or held == value) else None


def _xarray_fill_value(value: Any) -> Any:
    """Return `_FillValue` as xarray writes it in v3."""
    if isinstance(value, complex):
        return [_xarray_fill_value(value.real), _xarray_fill_value(value.imag)]
    return base64.b64encode(struct.pack("<d", value)).decode() if isinstance(value, float) else value


def _metadata(array: ArrayPlan, zarr_format: int) -> dict[str, Any]:
    """An array with named axes is written as xarray would, and so without any attribute of ours."""
    fill, missing = _as_dtype(array.background, array.dtype), _as_dtype(array.missing_value, array.dtype)
    if array.dimensions is None:
        return {"fill_value": fill or 0, "attributes": {**array.attrs, COMPLETE_ATTRIBUTE: True}}
    attrs = {name: value for name, value in array.attrs.items() if name not in XARRAY_ATTRIBUTES}
    if missing is None and fill != fill:  # NaN
        missing = fill
    if zarr_format == 2:  # xarray masks whatever equals the array's own fill value
        return {"fill_value": missing, "attributes": {**attrs, "_ARRAY_DIMENSIONS": list(array.dimensions)}}
    if missing is not None:
        attrs["_FillValue"] = _xarray_fill_value(missing)
    return {"fill_value": fill or 0, "attributes": attrs, "dimension_names": array.dimensions}


class ZarrTarget(ContainerTarget):
    name = format_name = "zarr"
    suffix = ".zarr"
    is_chunked = has_shards = holds_datasets = goes_into_buckets = True
    packs_from: int | None = 32
    zarr_format: Literal[2, 3] = 3
    libraries = ("numcodecs", "zarr")

    def file_count(self, arrays: Iterable[ArrayPlan], groups: Groups) -> int:
        metadata_files = 1 if self.zarr_format == 3 else 2  # of each array and each group
        inner_groups = {name for group in groups if group for name in folders_above(f"{group}/")}
        files = 0
        for array in arrays:
            inner_groups.update(folders_above(array.name))
            in_one_file = array.block if self.has_shards else array.chunks
            files += metadata_files + math.prod(grid_shape(array.shape, in_one_file))
        return files + metadata_files * len(inner_groups)

    def write(self, folder: StagingFolder, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        path = "/".join([folder.path(array.name), "c", *map(str, grid_position(block, array.block))])
        if array.shape:
            with folder.creating(path) as temporary:
                write_shard(temporary, array, block, slabs)
        else:  # a scalar cannot be sharded
            for _, stored in encoded_chunks(array, slabs):
                _write_file(folder, path, stored)
        return {path: True}

    def _settings(self, array: ArrayPlan) -> dict[str, Any]:
        from zarr.codecs import BloscCodec

        blosc: Any = None
        if array.codec != "none":
            level, width = BLOSC_LEVELS[array.codec], array.dtype.itemsize
            blosc = BloscCodec(cname=array.codec, clevel=level, shuffle="shuffle", typesize=width)  # type: ignore[arg-type]
        return {"shards": array.block or None, "compressors": blosc}

    def describe(self, folder: StagingFolder, arrays: Iterable[ArrayPlan], groups: Groups) -> list[str]:
        import zarr

        # In memory first: zarr-python would refuse, or delete, the chunks that are already there.
        documents: dict[str, Any] = {}
        for name, attrs in sorted(groups.items()):
            zarr.create_group(documents, path=name, attributes=attrs, zarr_format=self.zarr_format)
        is_dataset = False
        for array in arrays:
            is_dataset |= bool(groups and array.dimensions)
            zarr.create_array(
                documents,
                name=array.name or None,
                shape=array.shape,
                dtype=array.dtype.newbyteorder("<"),
                chunks=array.chunks,
                **_metadata(array, self.zarr_format),
                zarr_format=self.zarr_format,
                **self._settings(array),
            )
        if is_dataset:
            # Before the index is added, which xarray would take for a group of variables.
            with warnings.catch_warnings(action="ignore"):  # zarr warns that v3 does not specify this
                zarr.consolidate_metadata(documents, zarr_format=self.zarr_format)
        elif not groups and any("/" in key for key in documents):
            for root_document in _ROOT_DOCUMENTS:
                documents.pop(root_document, None)  # `embed` writes the root, last of all
        return _write_documents(folder, documents)

    def embed(self, folder: StagingFolder, group: str, version: int, columns: Columns) -> list[str]:
        import zarr

        documents: dict[str, Any] = {}
        root = zarr.create_group(documents, attributes={group: version}, zarr_format=self.zarr_format)
        root.create_group(group, attributes={group: version})
        for name, column in columns.items():
            chunks = tuple(max(1, size) for size in column.shape)
            root.create_array(
                f"{group}/{name}", data=column, chunks=chunks, compressors=None, config=_EVERY_CHUNK
            )
        # Keep a root that `describe` wrote, as it has the source's attributes.
        if any(folder.fs.is_file(folder.path(name)) for name in _ROOT_DOCUMENTS):
            documents = {key: buffer for key, buffer in documents.items() if "/" in key}
        return _write_documents(folder, documents)

    def check_embedded(self, fs: FileSystem, path: str, group: str, columns: Iterable[str]) -> None:
        """iobench reads less of the index's metadata than zarr-python does."""
        import zarr
        from zarr.core.buffer.cpu import Buffer

        columns, entries = list(columns), Entries(fs, path)
        names = ("zarr.json",) if self.zarr_format == 3 else (".zgroup", ".zarray", ".zattrs")
        keys = [
            node + name for node in ("", f"{group}/", *(f"{group}/{c}/" for c in columns)) for name in names
        ]
        found = fs.concurrency(path, "nodes").each(lambda key: entries.read(key, MAX_DOCUMENT_BYTES), keys)
        documents = {key: Buffer.from_bytes(entry[0]) for key, entry in zip(keys, found) if entry}
        root = zarr.open_group(documents, mode="r", zarr_format=self.zarr_format, use_consolidated=False)
        index: Any = root[group]
        for name in columns:
            if not isinstance(index.get(name), zarr.Array):
                raise ValueError(f"zarr cannot open {group}/{name}")


class Zarr2Target(ZarrTarget):
    """For trainers on zarr 2, which has no shards: each chunk is a file."""

    name = "zarr2"
    zarr_format = 2
    has_shards = False
    chunk_overhead_bytes = 256 * 1024

    def write(self, folder: StagingFolder, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        written = {}
        for box, stored in encoded_chunks(array, slabs):
            name = ".".join(map(str, grid_position(box, array.chunks))) or "0"
            path = _write_file(folder, f"{folder.path(array.name)}/{name}", stored)
            written[path] = True
        return written

    def _settings(self, array: ArrayPlan) -> dict[str, Any]:
        from numcodecs import Blosc

        return {
            "compressors": None if array.codec == "none" else Blosc(array.codec, BLOSC_LEVELS[array.codec])
        }
