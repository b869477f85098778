"""CT volumes with masks, as nnDetection unpacks them."""

from collections.abc import Iterator
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Annotated, BinaryIO, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy.ndimage import gaussian_filter

from iobench.synthetic.kind import Floats, Kind, excerpt

Side = Annotated[int, Field(ge=1, le=4096)]

_PATCH = (96, 128, 128)
_AIR_HU, _AIR_NOISE_HU, _TISSUE_NOISE_HU = -1000, 9, 27
_MEAN_HU, _STD_HU = -350.0, 450.0
_TEXTURE_SIDE, _TEXTURE_BLUR = 512, 5.0
_SLICES_PER_TEXTURE = 12

# A smooth field, quantised to 256 levels around 128, picks the tissue: gas, fat, muscle, organ, bone.
_LEVELS = np.arange(256)
_TISSUE_HU = np.interp(
    _LEVELS, (66, 78, 118, 128, 150, 176, 186, 255), (-900, -115, -90, 20, 50, 70, 300, 1200)
).astype(np.float32)
_TISSUE_LABEL = np.where(_LEVELS < 131, 0, 1 + (_LEVELS - 131) // 30).astype(np.int8)


class Ct(Kind):
    default_count: ClassVar[int] = 8

    shape: tuple[Side, Side, Side] = (128, 256, 256)
    dtype: Literal["int16", "float16", "float32", "float64"] = "float32"
    values: Literal["hounsfield", "zscore"] = "hounsfield"
    masks: bool = True

    @model_validator(mode="after")
    def _z_scores_are_floats(self) -> Self:
        if self.values == "zscore" and self.dtype == "int16":
            raise ValueError("z-scored values need a float dtype")
        return self

    def item_bytes(self) -> float:
        return prod(self.shape) * (np.dtype(self.dtype).itemsize + self.masks)

    def run_flags(self) -> list[str]:
        crop = ",".join(str(min(sides)) for sides in zip(_PATCH, self.shape))
        return ["--crop", crop, *(["--pattern", "*[0-9].npy"] if self.masks else [])]

    def write(self, folder: Path, count: int, rng: np.random.Generator) -> Iterator[int]:
        noise = rng.standard_normal(1 << 22, np.float32)
        texture = gaussian_filter(
            noise[: _TEXTURE_SIDE**2].reshape(_TEXTURE_SIDE, -1), _TEXTURE_BLUR, mode="wrap"
        )
        texture *= 30 / texture.std()
        for index in range(count):
            # Each case has its own statistics, so z-scores do not repeat between cases.
            mean_hu, std_hu = _MEAN_HU * rng.uniform(0.95, 1.05), _STD_HU * rng.uniform(0.95, 1.05)
            with ExitStack() as stack:
                image = self._start(stack, folder / f"case_{index:04d}.npy", self.dtype)
                mask = (
                    self._start(stack, folder / f"case_{index:04d}_seg.npy", "int8") if self.masks else None
                )
                for voxels, labels in self._slices(texture, noise, rng):
                    if self.values == "zscore":
                        voxels = (voxels - mean_hu) / std_hu
                    image.write(voxels.astype(self.dtype, copy=False).data)
                    if mask:
                        mask.write(labels.data)
            yield index + 1

    def _start(self, stack: ExitStack, path: Path, dtype: str) -> BinaryIO:
        """Open an npy file for its slices to follow, so that no volume is ever in memory."""
        file = stack.enter_context(path.open("wb"))
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (1, *self.shape)}
        np.lib.format.write_array_header_1_0(file, header)
        return file

    def _slices(
        self, texture: Floats, noise: Floats, rng: np.random.Generator
    ) -> Iterator[tuple[Floats, NDArray[np.int8]]]:
        """Yield whole Hounsfield units and labels: an elliptic body in air, its tissues drifting along z."""
        depth, height, width = self.shape
        y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
        radius = np.hypot(y / rng.uniform(0.86, 0.94), x / rng.uniform(0.94, 1))
        inside = radius < 1
        tissue_share = np.clip((1 - radius) * min(height, width) / 6, 0, 1).astype(np.float32)
        air_hu = _AIR_HU * (1 - tissue_share)
        noise_hu = _AIR_NOISE_HU + (_TISSUE_NOISE_HU - _AIR_NOISE_HU) * tissue_share

        def shifted_texture() -> Floats:
            rows, columns = (np.arange(side) + rng.integers(_TEXTURE_SIDE) for side in (height, width))
            return texture.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap")

        ahead = shifted_texture()
        for z in range(depth):
            step = z % _SLICES_PER_TEXTURE
            if step == 0:
                behind, ahead = ahead, shifted_texture()
            # Sine and cosine keep the blend's variance constant.
            angle = np.pi / 2 * step / _SLICES_PER_TEXTURE
            field = behind * float(np.cos(angle)) + ahead * float(np.sin(angle)) + 128
            levels = field.astype(np.intp)
            voxels = _TISSUE_HU.take(levels, mode="clip") * tissue_share + air_hu
            voxels += excerpt(noise, height * width, rng).reshape(height, width) * noise_hu
            # Adding zero turns -0.0, which no scanner's integers become, into 0.0.
            yield np.rint(voxels) + 0, _TISSUE_LABEL.take(levels, mode="clip") * inside
