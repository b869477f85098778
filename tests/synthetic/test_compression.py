"""The stand-ins compress about as real data does. `pytest -s` prints the table in datasets/README.md."""

import io
import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numcodecs import Blosc

from iobench.synthetic import synthesize

# What the real samples measure: blosc-lz4, blosc-zstd and, for speech, FLAC.
REAL_RATIOS = {
    "speech": (1.28, 1.5, 1.88),
    "ct int16": (1.52, 1.92),
    "ct float32": (2.28, 3.31),
    "ct z-scored": (1.27, 1.39),
    "ct masks": (5.41, 21.67),
    "mel": (1.14, 1.21),
}


def blosc_ratios(chunks):
    chunks = [np.ascontiguousarray(chunk) for chunk in chunks]
    codecs = [Blosc(name, 5, Blosc.SHUFFLE) for name in ("lz4", "zstd")]
    return [sum(c.nbytes for c in chunks) / sum(len(codec.encode(c)) for c in chunks) for codec in codecs]


def speech_ratios(paths):
    clips, flac_bytes = [], 0
    for path in paths:
        clip, sample_rate = soundfile.read(path, dtype="int16")
        soundfile.write(flac := io.BytesIO(), clip, sample_rate, format="FLAC")
        clips.append(clip)
        flac_bytes += len(flac.getvalue())
    return [*blosc_ratios(clips), sum(clip.nbytes for clip in clips) / flac_bytes]


def volume_ratios(volume):
    corners = itertools.product(*(range(0, side, 32) for side in volume.shape))
    return blosc_ratios(volume[z : z + 32, y : y + 32, x : x + 32] for z, y, x in corners)


def stand_in_ratios(name, folder):
    if name == "speech":
        synthesize("speech", folder, count=20)
        return speech_ratios(folder.rglob("*.wav"))
    if name == "mel":
        synthesize("mel", folder, count=20)
        return blosc_ratios(map(np.load, folder.rglob("*-norm-feats.npy")))
    settings = {"ct int16": {"dtype": "int16"}, "ct z-scored": {"values": "zscore"}}.get(name, {})
    synthesize("ct", folder, count=1, shape=(64, 256, 256), **settings)
    return volume_ratios(
        np.load(folder / ("case_0000_seg.npy" if name == "ct masks" else "case_0000.npy"))[0]
    )


def real_ratios(name, corpus):
    if name == "speech":
        patterns = ("libri-*.wav", "2412-*.flac", "LJ*.wav")
        return speech_ratios(path for pattern in patterns for path in corpus.glob(f"audio/lhotse/{pattern}"))
    if name == "mel":
        matrices = map(np.load, corpus.glob("numpy/lhotse/*.npy"))
        return blosc_ratios((matrix - matrix.mean(0)) / matrix.std(0) for matrix in matrices)
    file = "example_seg.nii.gz" if name == "ct masks" else "example_ct.nii.gz"
    volume = np.asarray(
        pytest.importorskip("nibabel").load(corpus / "nifti/totalsegmentator" / file).dataobj
    ).T
    volume = volume.astype({"ct int16": "int16", "ct masks": "int8"}.get(name, "float32"))
    return volume_ratios((volume - volume.mean()) / volume.std() if name == "ct z-scored" else volume)


@pytest.mark.parametrize("name", REAL_RATIOS)
def test_a_stand_in_compresses_within_a_tenth_of_real_data(name, tmp_path):
    ratios = stand_in_ratios(name, tmp_path)
    print(f"\nstand-in {name}: {np.round(ratios, 2)}")
    assert ratios == pytest.approx(REAL_RATIOS[name], rel=0.1)


@pytest.mark.skipif("IOBENCH_CORPUS" not in os.environ, reason="IOBENCH_CORPUS names no folder of samples")
@pytest.mark.parametrize("name", REAL_RATIOS)
def test_the_recorded_ratios_are_those_of_the_real_samples(name):
    ratios = real_ratios(name, Path(os.environ["IOBENCH_CORPUS"]))
    print(f"\nreal {name}: {np.round(ratios, 2)}")
    assert ratios == pytest.approx(REAL_RATIOS[name], rel=0.03)
