"""Each sample opens a file on a simulated busy cluster file system."""

import pickle

from loop import DATA, planted, sleeping, train


@planted
def read(path):
    with open(path, "rb") as file:
        return file.read()


class Records:
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return pickle.loads(read(DATA / f"busy/{index % 64}.pkl"))


train(Records(), sleeping(0.02), batch_size=16, shuffle=True, num_workers=2)
