"""The collate function pads element by element."""

import random

import torch
from loop import planted, sleeping, train


class Sentences:
    def __len__(self):
        return 50_000

    def __getitem__(self, index):
        return random.choices(range(30_000), k=random.randint(200, 500))


@planted
def pad(sentences):
    batch = torch.zeros(len(sentences), max(map(len, sentences)), dtype=torch.long)
    for row, sentence in enumerate(sentences):
        for column, token in enumerate(sentence):
            batch[row, column] = token
    return batch


train(Sentences(), sleeping(0.01), batch_size=32, shuffle=True, num_workers=2, collate_fn=pad)
