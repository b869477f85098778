"""Normalised mel spectrograms and phoneme ids, as TensorFlowTTS dumps them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import AfterValidator, Field
from scipy.ndimage import gaussian_filter

from iobench.synthetic.kind import Floats, Kind, excerpt, ordered

Frames = Annotated[int, Field(ge=1, le=100_000)]

_FRAMES_PER_PHONEME = 6
_NPY_HEADER_BYTES = 128


class Mel(Kind):
    default_count: ClassVar[int] = 1000

    frames: Annotated[tuple[Frames, Frames], AfterValidator(ordered)] = (260, 870)
    bins: Annotated[int, Field(ge=1, le=1024)] = 80

    def item_bytes(self) -> float:
        return sum(self.frames) / 2 * 4 * (self.bins + 1 / _FRAMES_PER_PHONEME) + 2 * _NPY_HEADER_BYTES

    def run_flags(self) -> list[str]:
        return ["--pattern", "*-norm-feats.npy"]

    def write(self, folder: Path, count: int, rng: np.random.Generator) -> Iterator[int]:
        (folder / "ids").mkdir()
        (folder / "norm-feats").mkdir()
        bank = self._spectrogram(rng)
        for index in range(count):
            frames = int(rng.integers(*self.frames, endpoint=True))
            angle = rng.uniform(0.2, 1.4)
            features = excerpt(bank, frames, rng) * float(np.cos(angle))
            features += excerpt(bank, frames, rng) * float(np.sin(angle))
            phonemes = rng.integers(1, 149, frames // _FRAMES_PER_PHONEME + 1, np.int32)
            np.save(folder / "norm-feats" / f"utt{index:06d}-norm-feats.npy", features)
            np.save(folder / "ids" / f"utt{index:06d}-ids.npy", phonemes)
            yield index + 1

    def _spectrogram(self, rng: np.random.Generator) -> Floats:
        """Loudness that all bins share, formants and fine detail, at unit variance."""
        bank = np.zeros((20_000, self.bins), np.float32)
        for bins, blur, weight in ((1, (5, 0), 0.75), (self.bins, (3, 4), 0.6), (self.bins, 0, 0.28)):
            layer = gaussian_filter(rng.standard_normal((len(bank), bins), np.float32), blur)
            bank += layer * (weight / layer.std())
        return bank
