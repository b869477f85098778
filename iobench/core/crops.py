"""How much of an item one sample takes."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from iobench.core.errors import Error, UsageError
from iobench.core.items import Box, Info, Shape
from iobench.core.units import parse_seconds

Lengths: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True)
class Crop:
    """A duration, or lengths for the last axes (`None` takes an axis whole). With neither, the whole item."""

    lengths: Lengths = ()
    seconds: float | None = None

    @classmethod
    def parse(cls, crop: "CropLike") -> "Crop":
        if crop is None or isinstance(crop, Crop):
            return crop or cls()
        try:
            if not isinstance(crop, str):
                parts = list(crop) if isinstance(crop, Sequence) or getattr(crop, "ndim", 0) else [crop]  # type: ignore[arg-type]
                lengths = tuple(None if part is None else operator.index(part) for part in parts)
            elif re.fullmatch(r"[\d.]+\s*[a-z]+", text := crop.strip().lower()):
                return cls(seconds=parse_seconds(text))
            else:
                words = re.split(r"\s*[,x\s]\s*", text.strip("()[], "))
                lengths = tuple(None if word in (":", "none") else int(word) for word in words)
            if all(length is None or length > 0 for length in lengths):
                return cls(lengths if any(lengths) else ())
        except (TypeError, ValueError):
            pass
        raise UsageError(
            f"{crop!r} is not a crop; give a duration such as 2s, or a shape such as 96,128,128 "
            "(':' takes an axis whole)"
        )

    def __str__(self) -> str:
        if self.seconds is not None:
            return f"{self.seconds:.10g}s"
        return ",".join(":" if length is None else str(length) for length in self.lengths) or ":"

    def lengths_in(self, info: Info, what: str) -> Lengths:
        """Return a length or `None` for each axis of the item called `what`."""
        lengths = self.lengths
        if self.seconds is not None:
            if info.sample_rate is None:
                raise Error(f"{what}: a crop of {self} needs audio; crop this array by a shape in elements")
            lengths = (max(1, round(self.seconds * info.sample_rate)),)
        spare_axes = len(info.shape) - len(lengths)
        if spare_axes < 0:
            raise Error(
                f"{what}: the crop {self} has {len(lengths)} axes, but the item has only "
                f"{len(info.shape)}: its shape is {info.shape}"
            )
        return (None,) * spare_axes + lengths

    def shape_in(self, info: Info, what: str) -> Shape:
        """Return how much of each axis a crop really reads."""
        lengths = self.lengths_in(info, what)
        return tuple(min(length or size, size) for length, size in zip(lengths, info.shape))


class CenterCrop(Crop):
    """The middle of an item, as torchvision's `CenterCrop`. One number is a square."""

    def __init__(self, size: "CropLike") -> None:
        crop = Crop.parse(size)
        is_square = len(crop.lengths) == 1 and not isinstance(size, tuple | list)
        super().__init__(crop.lengths * 2 if is_square else crop.lengths, crop.seconds)


CropLike: TypeAlias = str | int | Sequence[int | None] | Crop | None


def refuse_one_side(crop: object) -> None:
    """For resized pictures, where torchvision takes one number for a square."""
    if type(crop) is Crop and len(crop.lengths) == 1:
        raise UsageError(
            f"the crop {crop} would cut only the width of a picture; give {crop},{crop} for a square"
        )


def place(lengths: Lengths, shape: Shape, fractions: Sequence[float]) -> Box:
    """Put a crop at `fractions` (in [0, 1), aligned with the last axes) of its room.

    Where the item is too short the box starts at 0 and overhangs the end.
    """
    box = []
    for axis, length in enumerate(lengths, -len(lengths)):
        size = shape[axis]
        if length is None:
            box.append(slice(0, size))
        else:
            start = int(fractions[axis] * (size - length + 1)) if size > length else 0
            box.append(slice(start, start + length))
    return tuple(box)


def centred(lengths: Lengths, shape: Shape) -> Box:
    """Where the item is too short the box overhangs both ends."""
    box = []
    for length, size in zip(lengths, shape):
        room = size - (length or size)
        start = round(room / 2) if room > 0 else -(-room // 2)
        box.append(slice(start, start + size - room))
    return tuple(box)


def clip(box: Box, shape: Shape) -> Box:
    """Return the part of an overhanging box that lies inside the item."""
    return tuple([slice(min(max(a.start, 0), n), min(max(a.stop, 0), n)) for a, n in zip(box, shape)])
