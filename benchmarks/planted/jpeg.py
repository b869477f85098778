"""Large photographs are decoded for a small crop."""

import numpy as np
from loop import DATA, planted, sleeping, train
from PIL import Image


@planted
def decode(path):
    return Image.open(path).convert("RGB")


class Photographs:
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        image = decode(DATA / f"photographs/{index % 32}.jpg")
        image = image.crop((100, 100, 612, 612)).resize((224, 224))
        return np.asarray(image, np.float32) / 255


train(Photographs(), sleeping(0.015), batch_size=8, shuffle=True, num_workers=2)
