"""What a conversion is asked to do."""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from iobench.core.crops import Crop
from iobench.core.errors import Error, UsageError
from iobench.core.hints import option, option_name
from iobench.core.resizing import Size, format_size
from iobench.formats.codecs import BLOSC_LEVELS
from iobench.formats.targets import TARGETS, TREE_TARGET
from iobench.formats.writing import Target
from iobench.reading.source import Source

DEFAULT_QUALITY = 90
CODECS = ("none", *BLOSC_LEVELS)


@dataclass(frozen=True)
class Changes:
    """The changes to the values that the user asked for."""

    cast: str | None = None
    sample_rate: int | None = None
    mono: bool = False

    def __post_init__(self) -> None:
        if self.sample_rate is not None and self.sample_rate < 1:
            raise UsageError(f"{self.sample_rate} is not a sample rate")

    def applied_to(self, source: Source) -> Source:
        """Return the source with the shapes and rates that a result will have."""
        return dataclasses.replace(source, sample_rate=self.sample_rate, mono=self.mono)


class Shrinking(NamedTuple):
    size: Size
    quality: int = DEFAULT_QUALITY

    def __str__(self) -> str:
        return f"resized to {format_size(self.size)}"


@dataclass(frozen=True)
class Settings:
    """Everything besides the source that decides the result's bytes."""

    to: str
    crop: Crop = field(default_factory=Crop)
    changes: Changes = field(default_factory=Changes)
    chunks: Crop | None = None
    shards: Crop | None = None
    codec: str | None = None
    pack: bool | None = None
    clip: bool = False
    """Whether a cast may change values that its dtype cannot hold."""
    resize: Size | None = None
    quality: int | None = None

    def __post_init__(self) -> None:
        if self.to not in TARGETS:
            raise UsageError(f"cannot convert to {self.to!r}; the targets are {', '.join(TARGETS)}")
        if self.codec not in (None, *CODECS):
            raise UsageError(f"{self.codec!r} is not a codec; choose from {', '.join(CODECS)}")
        if not self.target.is_chunked and (self.chunks or self.shards or self.codec not in (None, "none")):
            raise UsageError(f"{self.to} has no chunks, shards or codec to set")
        if self.target.keeps_bytes and self.changes != Changes():
            raise UsageError(
                f"{self.to} packs files as they are; to cast, resample or mix them, convert to zarr"
            )
        if self.shards and not self.target.has_shards:
            raise UsageError(f"{self.to} has no shards; zarr (v3) has")
        if self.pack and self.target.packs_from is None and not self.target.keeps_bytes:
            raise UsageError(f"{self.to} cannot pack several items into one file")
        self._check_resizing()
        try:
            (TREE_TARGET if self.resize else self.target).check_installed()
        except ImportError as error:
            raise Error(f"cannot convert to {self.to}: {error}") from None

    def _check_resizing(self) -> None:
        if self.resize and not self.target.keeps_bytes:
            raise UsageError(
                f"resized pictures go into a tree of images or into tar shards, not into {self.to}"
            )
        if not self.resize and (self.quality is not None or self.target is TREE_TARGET):
            needy = option_name("quality") if self.quality is not None else option("to", self.to)
            raise UsageError(f"{needy} needs {option_name('resize')}")
        if self.quality is not None and self.quality not in range(1, 101):
            raise UsageError(f"the quality is a whole number from 1 to 100, not {self.quality!r}")
        if self.pack and self.target is TREE_TARGET:
            raise UsageError("images are packed by converting them to tar")

    @property
    def shrinking(self) -> Shrinking | None:
        return Shrinking(self.resize, int(self.quality or DEFAULT_QUALITY)) if self.resize else None

    @property
    def target(self) -> Target:
        return TARGETS[self.to]


def dtype_name(cast: object) -> str | None:
    if cast is None:
        return None
    try:
        dtype = np.dtype(cast)  # type: ignore[call-overload]
        if dtype.kind in "iuf" and dtype.itemsize <= 8:
            return str(dtype.name)
    except TypeError:
        pass
    raise UsageError(f"cannot cast to {cast!r}; give an integer or float type such as int16 or float16")
