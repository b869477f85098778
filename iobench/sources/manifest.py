"""The index that a conversion stores with its result. docs/convert.md describes it."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from iobench.core.items import Array
from iobench.core.texts import TEXT, column_kind
from iobench.formats.base import Picture
from iobench.formats.checksums import checksum
from iobench.sources.catalog import Catalog, Labels, ListRows
from iobench.sources.keys import Strings
from iobench.sources.label_texts import as_texts, from_texts

VERSION = 2
GROUP = "iobench"
"""In a zarr group or an HDF5 file: the group of columns, and the root's attribute that announces it."""
SIDECAR = "iobench-index"
"""Elsewhere: an npz file of columns, inside the result under this name or beside it with this suffix."""
SHARD_INDEX = "iobench-shards"
"""Beside tar shards: an npz file of the columns that say where each item lies in them."""
SHARD_MEMBER = "__iobench-shards__"
"""The same as the last member of a result that is one tar. WebDataset passes over such names."""
TREE_INDEX = ".iobench-pictures"
"""In a tree of resized pictures: an npz file of checksums. It is hidden, as reading needs none of it."""
PARTIAL_SUFFIX = ".iobench-partial"
"""Of the folder in which a result is built. In a bucket, that folder lies inside the result."""
JOB = "job"
"""The record in it that is written first and removed last."""
OWN_ARRAY = -1
SCALING = "iobench_packing"
"""Among an item's attributes: its scaling, where the source states that in another way than by them."""
DIMENSIONS, BACKGROUND = "iobench_dimensions", "iobench_fill_value"
"""Likewise: the names of its axes, and zarr's own fill value."""
PICTURE = "iobench_picture"
"""Likewise: a picture's colour model, the orientation that was applied, and its palette in hex."""


def picture_facts(picture: Picture) -> list[Any]:
    palette = picture.palette().tobytes().hex() if picture.palette else ""
    return [picture.colour_model, picture.orientation, palette]


def picture_from(colour_model: str, orientation: int, palette: str) -> Picture:
    def colours() -> Array:
        return np.frombuffer(bytes.fromhex(palette), np.uint8).reshape(-1, 3)

    return Picture(colour_model, orientation, colours if palette else None)


def text_column(strings: Iterable[str]) -> Array:
    return np.frombuffer(Strings.of(strings).blob, np.uint8)


def stored_labels(values: Array) -> tuple[Array, dict[str, Any]]:
    """Return a column of labels as numbers or bytes, which any target holds, and what restores it."""
    if values.dtype.kind in "biufc":
        return values, {"text": False}
    if values.dtype.kind in "Mm":
        return values.view(np.int64), {"text": False, "dtype": values.dtype.name}
    if column_kind(values) in "TU" and values.ndim == 1:
        return text_column(values.tolist()), {"text": True}
    return text_column(as_texts(values)), {"text": True, "json": True}


@dataclass(frozen=True)
class Header:
    iobench: str
    """The version that wrote it."""
    request: dict[str, Any]
    """The settings and source options, to tell whether another conversion is the same."""
    source: str
    pattern: str | None
    listed: bool
    """Whether a file list chose the items."""
    renamed: bool
    """Whether the keys have other suffixes than in the source."""
    items: int
    layout: str
    skipped: dict[str, str]
    largest_error: float
    clipped_values: int
    format: str
    data_bytes: int
    labels: list[dict[str, Any]] = field(default_factory=list)
    checksums: dict[str, int] = field(default_factory=dict)
    version: int = 0
    mean_distance: float = 0


def seal(header: Header, columns: dict[str, Array], source: Catalog, kept: Array) -> dict[str, Array]:
    """Return every column to store, with what a list said of the kept items, and a header of checksums."""
    columns, labels = dict(columns), source.labels.take(kept)
    if source.listing:
        columns["list"] = text_column([json.dumps(source.listing[:-1])])
        columns["list_rows"] = source.listing.rows[kept]
    if source.segments is not None:
        columns["list_stretches"] = source.segments[kept]
    described = []
    for place, (name, values) in enumerate(labels.items()):
        columns[f"label_{place}"], kind = stored_labels(values)
        described.append({"name": name, **kind})
    header = dataclasses.replace(
        header,
        version=VERSION,
        labels=described,
        checksums={name: checksum(column) for name, column in columns.items()},
    )
    columns["header"] = np.frombuffer(json.dumps(dataclasses.asdict(header)).encode(), np.uint8)
    columns["header_checksum"] = np.array([checksum(columns["header"])], np.uint64)
    return columns


@dataclass
class Manifest:
    """Loads each column when it is asked for, and checks it."""

    load: Callable[[str], Array]

    def __post_init__(self) -> None:
        text = self.load("header")
        self.checksum = checksum(text)
        if self.checksum != self.load("header_checksum")[0]:
            raise ValueError("is damaged: the header of its iobench index does not match its checksum")
        stored = json.loads(text.tobytes())
        check_version(stored["version"])
        self.header = Header(
            **{f.name: stored[f.name] for f in dataclasses.fields(Header) if f.name in stored}
        )

    def column(self, name: str) -> Array:
        column = self.load(name)
        if checksum(column) != self.header.checksums[name]:
            raise ValueError(
                f"is damaged: the column {name!r} of its iobench index does not match its checksum"
            )
        return column

    def strings(self, name: str) -> Strings:
        return Strings(self.column(name).tobytes())

    def listing(self) -> tuple[ListRows | None, Array | None]:
        """Return the items' rows in their list and their segments, where those were stored."""
        if "list" not in self.header.checksums:
            return None, None
        digest, column, is_kaldi = json.loads(self.strings("list").at(0))
        segments = self.column("list_stretches") if "list_stretches" in self.header.checksums else None
        return ListRows(digest, column, is_kaldi, self.column("list_rows")), segments

    def groups(self) -> dict[str, dict[str, Any]]:
        """Return the attributes of the groups that were carried over."""
        return dict(json.loads(self.strings("groups").at(0))) if "groups" in self.header.checksums else {}

    def labels(self) -> Labels:
        labels = Labels()
        for place, label in enumerate(self.header.labels):
            name, column = label["name"], f"label_{place}"
            if label.get("json"):
                labels[name] = from_texts(self.strings(column))
            elif label["text"]:
                labels[name] = np.array(list(self.strings(column)), TEXT)
            else:
                values = self.column(column)
                labels[name] = values.view(label.get("dtype", values.dtype))
        return labels


def check_version(version: int) -> None:
    if version > VERSION:
        raise ValueError(
            f"has layout version {version}, and this iobench reads up to {VERSION}; upgrade iobench"
        )
