"""Two minutes of FLAC are decoded for a crop of two seconds."""

import librosa
import numpy as np
from loop import DATA, planted, sleeping, train

load = planted(librosa.load)


def the_rest(crop):
    crop = np.asarray(crop).reshape(-1)
    return crop / (np.abs(crop).max() + 1e-6)


class Recordings:
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        samples, _ = load(DATA / f"recordings/{index % 24}.flac", sr=None)
        start = np.random.randint(len(samples) - 32000)
        return the_rest(samples[start : start + 32000])


train(Recordings(), sleeping(0.02), the_rest, batch_size=8, shuffle=True, num_workers=2)
