"""Loading takes about as long as a step, and the two take turns."""

import numpy as np
import scipy.ndimage
from loop import DATA, planted, sleeping, train

blur = planted(scipy.ndimage.gaussian_filter)


class Slices:
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        image = np.load(DATA / f"slices/{index % 64}.npy")
        image = blur(image, 3)
        return (image - image.mean()) / image.std()


train(Slices(), sleeping(0.06), batch_size=16, shuffle=True)
