"""What a conversion target provides."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from iobench.core.items import Array, Box, DType, Shape
from iobench.formats.staging_folder import StagingFolder
from iobench.storage.base import FileSystem

Slabs = Iterable[tuple[Box, Array]]
"""The contents of a block, piece by piece: each a box of the stored array, with its values."""
Groups = Mapping[str, dict[str, Any]]
"""The attributes of groups by their paths, of which the root's is empty."""


@dataclass(frozen=True)
class ArrayPlan:
    """One stored array. Blocks are written independently, and are held in memory one slab at a time."""

    name: str
    """Its path inside the result; empty where the array is the whole result."""
    shape: Shape
    dtype: DType
    chunks: Shape
    slab: Shape
    block: Shape
    codec: str = "none"
    sample_rate: int = 0
    pcm_bits: int = 0
    attrs: dict[str, Any] = field(default_factory=dict)
    dimensions: tuple[str, ...] | None = None
    background: Any = None
    missing_value: Any = None
    """The CF conventions' `_FillValue`, as a plain number."""


class Target:
    name: str
    format_name: str
    """The registered format that reads the result."""
    suffix: str
    is_container = False
    """Whether the result is one store. Otherwise it is a file for each array."""
    is_single_file = False
    goes_into_buckets = False
    keeps_bytes = False
    """Whether it takes the files as they are. Any other target is given values to `write`."""
    is_chunked = False
    has_shards = False
    is_audio = False
    holds_attrs = False
    holds_datasets = False
    """Whether it keeps dimension names, fill values and the attributes of groups."""
    group_files = 0
    can_be_bare_array = True
    splits_arrays = True
    """Whether several tasks can write one array."""
    packs_from: int | None = None
    """The number of small items from which they are packed by default; `None` if they cannot be."""
    slab_bytes = 32 * 2**20
    chunk_overhead_bytes = 24 * 1024
    """What visiting one more chunk costs a reader, in bytes that it could have decoded instead."""
    expected_size_ratio = 1.0
    space_factor = 1
    """The disk that writing needs, as a multiple of the result."""

    def check_installed(self) -> None:
        """Raise `ImportError` with the install command if a library is missing."""

    def refusal(self, shape: Shape, dtype: DType, sample_rate: int, pcm_bits: int) -> str | None:
        """Say why an item cannot be held."""
        return None

    def file_count(self, array: ArrayPlan) -> int:
        return 1

    def write(self, folder: StagingFolder, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        """Write a block. Return the files touched, each with whether it is a finished part of the result."""
        raise NotImplementedError

    def discard(self, folder: StagingFolder, array: ArrayPlan) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(folder.path(array.name))

    def describe(self, folder: StagingFolder, arrays: Iterable[ArrayPlan], groups: Groups) -> list[str]:
        """Write what makes the arrays readable once all their blocks exist, and return those files."""
        return []

    def embed(
        self, folder: StagingFolder, group: str, version: int, columns: Mapping[str, Array]
    ) -> list[str]:
        """Store the manifest inside a container, and return the files written."""
        raise NotImplementedError

    def check_embedded(self, fs: FileSystem, path: str, group: str, columns: Iterable[str]) -> None:
        """Raise if a container is damaged where the checksums in its manifest cannot reach."""
