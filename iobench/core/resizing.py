"""The sizes and windows of resized pictures, with the meaning that torchvision gives them."""

import math
import numbers
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from iobench.core.errors import UsageError
from iobench.core.items import Box, Shape

Interpolation: TypeAlias = Literal["bilinear", "bicubic", "nearest"]
Size: TypeAlias = int | tuple[int, int]
"""The shorter side, or the height and the width."""
SizeLike: TypeAlias = int | str | Sequence[int]

MOST_SIDE = 2**16
_ATTEMPTS = 10
WINDOW_DRAWS = 2 * _ATTEMPTS + 2
"""The random numbers that one window needs."""


def parse_size(size: SizeLike) -> Size:
    try:
        if isinstance(size, str):
            sides = [int(word) for word in re.split(r"\s*[,x\s]\s*", size.lower().strip("()[], "))]
        elif isinstance(size, numbers.Integral):
            sides = [int(size)]
        else:
            sides = list(map(operator.index, size))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        sides = []
    if isinstance(size, bool) or len(sides) not in (1, 2) or not all(0 < side <= MOST_SIDE for side in sides):
        raise UsageError(
            f"{size!r} is not a size; give the shorter side, such as 256, or a height and a width, "
            f"such as 224,224, of at most {MOST_SIDE:,}"
        )
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def format_size(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"{size[0]},{size[1]}"


def parse_interpolation(name: object) -> Interpolation | None:
    """torchvision's `InterpolationMode` serves too."""
    name = getattr(name, "value", name)
    if name is None or name in get_args(Interpolation):
        return name  # type: ignore[return-value]
    if name == "nearest-exact":
        return "nearest"
    raise UsageError(f"interpolation is 'bilinear', 'bicubic' or 'nearest', not {name!r}")


def resized_sides(sides: Shape, size: Size) -> tuple[int, int]:
    if not isinstance(size, int):
        return size
    height, width = sides
    return (size, int(size * width / height)) if height <= width else (int(size * height / width), size)


def is_same_aspect(sides: Shape, other: Shape) -> bool:
    """Whether one could be the other, resized."""
    return abs(sides[0] * other[1] - sides[1] * other[0]) < max(*sides, *other)


def scaled_window(window: Box, sides: Shape, other: Shape) -> Box:
    """Return the same part of a picture that has other sides. Its bounds are fractions of pixels."""
    if sides == other:
        return window
    return tuple(
        slice(axis.start * new / old, min(new, axis.stop * new / old))
        for axis, old, new in zip(window, sides, other)
    )


def _bounds(name: str, bounds: Sequence[float]) -> tuple[float, float]:
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (0 <= low <= high < math.inf and high and (low or name == "scale")):
        raise UsageError(f"{name} is a lower and an upper bound above 0, not {bounds!r}")
    return low, high


@dataclass(frozen=True, init=False)
class ResizedCrop:
    """A random part of a picture, resized, as torchvision's `RandomResizedCrop`.

    `scale` bounds its share of the area, and `ratio` its width over its height. One number is a square.
    """

    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def __init__(
        self, size: SizeLike, scale: Sequence[float] = (0.08, 1.0), ratio: Sequence[float] = (3 / 4, 4 / 3)
    ) -> None:
        sides = parse_size(size)
        vars(self).update(
            size=(sides, sides) if isinstance(sides, int) else sides,
            scale=_bounds("scale", scale),
            ratio=_bounds("ratio", ratio),
        )

    def window(self, sides: Shape, fractions: Sequence[float]) -> Box:
        """`fractions` ends with `WINDOW_DRAWS` random numbers in [0, 1)."""
        (height, width), (least, most), (narrowest, widest) = sides, self.scale, self.ratio
        for draw in range(-WINDOW_DRAWS, -2, 2):
            area = height * width * (least + (most - least) * fractions[draw])
            ratio = narrowest * (widest / narrowest) ** fractions[draw + 1]
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top = int(fractions[-2] * (height - rows + 1))
                left = int(fractions[-1] * (width - columns + 1))
                break
        else:  # the largest central part whose ratio is allowed
            rows = max(1, min(height, round(width / narrowest)))
            columns = max(1, min(width, round(height * widest)))
            top, left = (height - rows) // 2, (width - columns) // 2
        return slice(top, top + rows), slice(left, left + columns)
