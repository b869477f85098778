"""The workers have time to spare."""

import numpy as np
import scipy.ndimage
from loop import DATA, sleeping, train


class Slices:
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return scipy.ndimage.gaussian_filter(np.load(DATA / f"slices/{index % 64}.npy"), 3)


train(Slices(), sleeping(0.1), batch_size=16, shuffle=True, num_workers=2)
