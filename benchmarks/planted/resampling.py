"""Clips at 44.1 kHz are resampled whole on every read."""

import librosa
import numpy as np
import soundfile
from loop import DATA, planted, sleeping, train

resample = planted(librosa.resample)


def the_rest(crop):
    crop = np.asarray(crop).reshape(-1)
    return crop + np.random.normal(0, 0.01, len(crop)).astype(np.float32)


class Clips:
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        samples, rate = soundfile.read(DATA / f"clips/{index % 200}.wav", dtype="float32")
        samples = resample(samples, orig_sr=rate, target_sr=16000, res_type="soxr_vhq")
        start = np.random.randint(len(samples) - 32000)
        return the_rest(samples[start : start + 32000])


train(Clips(), sleeping(0.02), the_rest, batch_size=32, shuffle=True, num_workers=2)
