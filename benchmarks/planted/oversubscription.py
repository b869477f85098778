"""Each worker's BLAS starts a thread for every core."""

import numpy as np
from loop import DATA, planted, sleeping, train


@planted
def whiten(image):
    return np.linalg.solve(image @ image.T + np.eye(len(image)), image)


class Slices:
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return whiten(np.load(DATA / f"slices/{index % 64}.npy"))


train(Slices(), sleeping(0.02), batch_size=4, shuffle=True, num_workers=2)
