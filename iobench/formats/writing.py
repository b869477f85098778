"""What a conversion target provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from iobench.core.items import Array, Box, DType, Shape
from iobench.formats.staging_folder import StagingFolder
from iobench.storage.base import FileSystem

Slabs = Iterable[tuple[Box, Array]]
"""The contents of a block, piece by piece: each a box of the stored array, with its values."""
Groups = Mapping[str, dict[str, Any]]
"""The attributes of groups by their paths, of which the root's is empty."""
Columns = Mapping[str, Array]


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
    """A format to convert to. Unless it is a `ContainerTarget`, each array becomes a file."""

    name: str
    format_name: str
    """The registered format that reads the result."""
    suffix: str
    is_container = False
    is_single_file = False
    """Whether the result is one file, which is joined from parts that the tasks write."""
    goes_into_buckets = False
    keeps_bytes = False
    """Whether it takes files, decoded only to resize them. Any other is given values to `write`."""
    is_chunked = False
    """Whether its arrays have chunks, a codec and attributes."""
    has_shards = False
    is_audio = False
    holds_datasets = False
    """Whether it keeps dimension names, fill values and the attributes of groups."""
    packs_from: int | None = None
    """The number of small items from which they are packed by default; `None` if they cannot be."""
    slab_bytes = 32 * 2**20
    chunk_overhead_bytes = 24 * 1024
    """What visiting one more chunk costs a reader, in bytes that it could have decoded instead."""
    expected_size_ratio = 1.0
    libraries: tuple[str, ...] = ()
    """The modules that writing imports, besides those that `check_installed` does."""

    def check_installed(self) -> None:
        """Raise `ImportError` with the install command if a library is missing."""

    def refusal(self, shape: Shape, dtype: DType, sample_rate: int, pcm_bits: int) -> str | None:
        """Say why an item cannot be held."""
        return None

    def write(self, folder: StagingFolder, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        """Write a block. Return the files touched, each with whether it is a finished part of the result."""
        raise NotImplementedError


class ContainerTarget(Target, ABC):
    """A format that holds all the arrays, and the manifest, in one store."""

    is_container = True

    @abstractmethod
    def file_count(self, arrays: Iterable[ArrayPlan], groups: Groups) -> int:
        """Count the files of the arrays, and of the groups below the root."""

    @abstractmethod
    def describe(self, folder: StagingFolder, arrays: Iterable[ArrayPlan], groups: Groups) -> list[str]:
        """Write what makes the arrays readable once all their blocks exist, and return those files."""

    @abstractmethod
    def embed(self, folder: StagingFolder, group: str, version: int, columns: Columns) -> list[str]:
        """Store the manifest, and return the files written."""

    @abstractmethod
    def check_embedded(self, fs: FileSystem, path: str, group: str, columns: Iterable[str]) -> None:
        """Raise if the store is damaged where the checksums in its manifest cannot reach."""


def folders_above(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name
