"""Telling a chunk file that a conversion has lost from one that zarr-python left out.

A conversion writes every chunk. zarr-python drops those that hold only the fill value, and keeps our mark
when it copies or rewrites an array. In our own layout the two look the same, so a gap there is damage.
"""

import copy
import posixpath
from collections.abc import Mapping
from typing import Any

from iobench.formats.zarr.metadata import PlainLayout
from iobench.storage.base import FileSystem

COMPLETE_ATTRIBUTE = "iobench_complete"
LOST = (
    "is damaged: it lacks a chunk file that iobench wrote; convert again. If another program has rewritten "
    f"the array, remove the conversion's index and the attribute {COMPLETE_ATTRIBUTE}"
)


class ZarrArray:
    """What both readers of zarr arrays offer besides a `StoredArray`'s members."""

    def expect_every_chunk(self) -> None:
        """Treat a missing chunk as damage, where zarr would read the fill value."""
        raise NotImplementedError


def public_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({name: value for name, value in attrs.items() if name != COMPLETE_ATTRIBUTE})


def refuse_broken_link(fs: FileSystem, folder: str, key: str) -> None:
    """A chunk that was not found is not absent if it, or a folder above it, links to nothing."""
    while key and fs.local_path(folder) and not fs.is_folder(path := f"{folder}/{key}"):
        if fs.is_link(path):
            raise FileNotFoundError(f"is damaged: {path} links to something that is missing")
        key = posixpath.dirname(key)


def expects_every_file(layout: PlainLayout | None, attrs: Mapping[str, Any]) -> bool:
    if COMPLETE_ATTRIBUTE not in attrs or layout is None:
        return COMPLETE_ATTRIBUTE in attrs
    is_ours = layout.sharding is not None if layout.key_prefix else layout.separator == "."
    return is_ours and layout.pipeline in ((), ("blosc",)) and not layout.fill_value
