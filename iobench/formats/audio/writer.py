"""wav and FLAC, written by soundfile."""

import math

import numpy as np

from iobench.core.items import Box, DType, Shape
from iobench.formats.staging_folder import StagingFolder
from iobench.formats.writing import ArrayPlan, Slabs, Target

_RIFF_LIMIT_BYTES = 2**31 - 2**20
_MAX_CHANNELS = 1024


class WavTarget(Target):
    name = format_name = "wav"
    suffix = ".wav"
    is_audio = True
    libraries = ("soundfile",)

    def refusal(self, shape: Shape, dtype: DType, sample_rate: int, pcm_bits: int) -> str | None:
        if not sample_rate:
            return f"is not audio, so {self.name} cannot hold it"
        if shape[0] > _MAX_CHANNELS:
            return f"has {shape[0]:,} channels, and soundfile writes at most {_MAX_CHANNELS:,}"
        return f"{self.name} cannot hold float16 samples" if dtype == np.float16 else None

    def _encoding(self, array: ArrayPlan) -> dict[str, str]:
        is_long = math.prod(array.shape) * array.dtype.itemsize > _RIFF_LIMIT_BYTES
        if array.pcm_bits:
            subtype = "PCM_U8" if array.pcm_bits == 8 else f"PCM_{array.pcm_bits}"
        else:
            subtype = "DOUBLE" if array.dtype.itemsize == 8 else "FLOAT"
        return {"format": "RF64" if is_long else "WAV", "subtype": subtype}

    def write(self, folder: StagingFolder, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        import soundfile

        path = folder.path(array.name)
        with (
            folder.creating_by_library(path) as temporary,
            soundfile.SoundFile(
                temporary, "w", array.sample_rate, array.shape[0], **self._encoding(array)
            ) as sound,
        ):
            for _, samples in slabs:
                sound.write((samples.astype(np.int16) << 8 if samples.dtype == np.int8 else samples).T)
        return {path: True}


class FlacTarget(WavTarget):
    name = format_name = "flac"
    suffix = ".flac"
    expected_size_ratio = 0.7

    def refusal(self, shape: Shape, dtype: DType, sample_rate: int, pcm_bits: int) -> str | None:
        if sample_rate and not 0 < pcm_bits <= 24:
            return (
                f"decodes or resamples to {dtype}, which FLAC cannot hold without loss; "
                "add --cast int16, or convert to wav"
            )
        if sample_rate and (shape[0] > 8 or not shape[1] or sample_rate > 655_350):
            return "FLAC holds 1 to 8 channels at up to 655,350 Hz, and no empty clip; convert to wav"
        return super().refusal(shape, dtype, sample_rate, pcm_bits)

    def _encoding(self, array: ArrayPlan) -> dict[str, str]:
        return {"format": "FLAC", "subtype": "PCM_S8" if array.pcm_bits == 8 else f"PCM_{array.pcm_bits}"}
