"""Telling a chunk file that a conversion has lost from one that zarr-python left out.

A conversion writes every chunk. zarr-python drops those that hold only the fill value, and keeps our mark
when it copies or rewrites an array. In our own layout the two look the same, so a gap there is a warning.
"""

import copy
import os
import posixpath
import stat
from collections.abc import Mapping
from typing import Any

from iobench.formats.zarr.metadata import PlainLayout

COMPLETE_ATTRIBUTE = "iobench_complete"
MAYBE_LOST = (
    "lacks a chunk file that iobench wrote, which reads as zeros. That is right if another program has "
    "copied or rewritten the array; otherwise the file is lost"
)


def public_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({name: value for name, value in attrs.items() if name != COMPLETE_ATTRIBUTE})


def refuse_broken_link(folder: str, key: str) -> None:
    """A chunk that was not found is not absent if it, or a folder above it, links to nothing."""
    while key:
        path, key = f"{folder}/{key}", posixpath.dirname(key)
        try:
            is_link = stat.S_ISLNK(os.lstat(path).st_mode)
        except FileNotFoundError:
            continue
        if is_link and not os.path.isdir(path):
            raise FileNotFoundError(f"is damaged: {path} links to something that is missing")
        return


def expects_every_file(layout: PlainLayout | None, attrs: Mapping[str, Any]) -> bool:
    if COMPLETE_ATTRIBUTE not in attrs or layout is None:
        return COMPLETE_ATTRIBUTE in attrs
    is_ours = layout.sharding is not None if layout.key_prefix else layout.separator == "."
    return is_ours and layout.pipeline in ((), ("blosc",)) and not layout.fill_value
