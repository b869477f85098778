"""HDF5. A file has one writer and does not survive a crash, so tasks encode parts, which are joined last."""

import contextlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import xxhash

from iobench.core.grid import tiles
from iobench.core.items import Box, box_shape, whole
from iobench.formats.chunk_files import grid_position, read_shard, write_shard
from iobench.formats.hdf5.container import open_with_h5py
from iobench.formats.hdf5.filters import blosc_options
from iobench.formats.staging_folder import StagingFolder
from iobench.formats.writing import ArrayPlan, Columns, ContainerTarget, Groups, Slabs
from iobench.storage.base import FileSystem, as_file

# From 1.10 on, HDF5's own structures carry checksums.
_LIBRARY_VERSIONS = ("v110", "v110")
_FILE_CHECKSUM = "file_checksum"
_HASHED_BYTES = 2**20


def _part_path(folder: StagingFolder, array: ArrayPlan, block: Box) -> str:
    name = xxhash.xxh3_128_hexdigest(os.fsencode(array.name))
    return os.path.join(folder.scratch, "-".join([name, *map(str, grid_position(block, array.block))]))


def _is_contiguous(array: ArrayPlan) -> bool:
    """Uncompressed chunks of whole rows are a contiguous array already, and that needs no index."""
    return (
        0 in array.shape or not array.shape or (array.codec == "none" and array.chunks[1:] == array.shape[1:])
    )


class _Stream(io.FileIO):
    """Keeps a failed write from HDF5, which could then not close the file and would crash the process."""

    _failure: OSError | None = None

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> None:
        try:
            if self._failure is None:
                action(*arguments)
        except OSError as error:
            self._failure = error

    def _write_all(self, data: memoryview) -> None:
        while data:
            data = data[super().write(data) :]

    def write(self, data: Any) -> int:
        self._attempt(self._write_all, memoryview(data))
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        self._attempt(super().truncate, size)
        return size or 0

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure


@contextlib.contextmanager
def _writing(path: str, mode: str) -> Iterator[tuple[Any, _Stream]]:
    import h5py

    with _Stream(path, "w+" if mode == "w" else mode) as stream:
        try:
            with h5py.File(stream, mode, libver=_LIBRARY_VERSIONS) as file:
                yield file, stream
        finally:
            stream.raise_failure()


def _join(folder: StagingFolder, array: ArrayPlan, file: Any, stream: _Stream) -> Any:
    blocks = tiles(whole(array.shape), array.block)
    if _is_contiguous(array):
        dataset = file.create_dataset(array.name, array.shape, array.dtype)
        for block in blocks:
            stream.raise_failure()
            with open(_part_path(folder, array, block), "rb") as part:
                for slab in tiles(block, array.slab):
                    values = np.empty(box_shape(slab), array.dtype)
                    part.readinto(values.reshape(-1).view(np.uint8).data)
                    dataset[slab] = values
        return dataset
    blosc = {} if array.codec == "none" else blosc_options(array.codec, array.chunks, array.dtype)
    dataset = file.create_dataset(array.name, array.shape, array.dtype, chunks=array.chunks, **blosc)
    for block in blocks:
        stream.raise_failure()
        for box, stored in read_shard(_part_path(folder, array, block), array, block):
            dataset.id.write_direct_chunk(tuple(axis.start for axis in box), stored)
    return dataset


class Hdf5Target(ContainerTarget):
    name = format_name = "hdf5"
    suffix = ".h5"
    is_single_file = is_chunked = True
    packs_from = 32
    libraries = ("numcodecs", "h5py")

    def file_count(self, arrays: Iterable[ArrayPlan], groups: Groups) -> int:
        return 0

    def write(self, folder: StagingFolder, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        path = _part_path(folder, array, block)
        with folder.creating(path) as temporary:
            if not _is_contiguous(array):
                write_shard(temporary, array, block, slabs)
            else:
                with open(temporary, "wb") as stream:
                    stream.writelines(values.tobytes() for _, values in slabs)
        return {path: False}

    def describe(self, folder: StagingFolder, arrays: Iterable[ArrayPlan], groups: Groups) -> list[str]:
        with _writing(folder.result, "w") as (file, stream):
            for array in arrays:
                dataset = _join(folder, array, file, stream)
                for name, value in array.attrs.items():
                    _set_attribute(dataset, name, value)
        return []

    def embed(self, folder: StagingFolder, group: str, version: int, columns: Columns) -> list[str]:
        with _writing(folder.result, "r+") as (file, _):
            for name, column in columns.items():
                file[f"{group}/{name}"] = column
            file.attrs[group] = version
            offset = file.create_dataset(f"{group}/{_FILE_CHECKSUM}", data=np.zeros(1, "<u8")).id.get_offset()
        with open(folder.result, "r+b") as stream:
            digest = _checksum_without(stream, offset)
            stream.seek(offset)
            stream.write(digest.to_bytes(8, "little"))
        return [folder.result]

    def check_embedded(self, fs: FileSystem, path: str, group: str, columns: Iterable[str]) -> None:
        with open_with_h5py(fs.local_path(path) or as_file(fs.open(path))) as file:
            if _FILE_CHECKSUM not in file[group]:  # it is optional in layout version 1
                return
            stored = file[group][_FILE_CHECKSUM]
            offset, expected = stored.id.get_offset(), int(stored[0])
        with as_file(fs.open(path)) as stream:
            if _checksum_without(stream, offset) != expected:
                raise ValueError("does not match its checksum")


def _checksum_without(stream: BinaryIO, offset: int) -> int:
    """Hash a whole file but for the eight bytes that hold the result."""
    digest = xxhash.xxh3_64()
    for start in range(0, offset, _HASHED_BYTES):
        digest.update(stream.read(min(_HASHED_BYTES, offset - start)))
    stream.seek(offset + 8)
    while data := stream.read(_HASHED_BYTES):
        digest.update(data)
    return digest.intdigest()


def _set_attribute(dataset: Any, name: str, value: Any) -> None:
    try:
        dataset.attrs[name] = value
    except (TypeError, ValueError):  # HDF5 has no nested values
        dataset.attrs[name] = json.dumps(value)
