"""A watched loader inside real trainers."""

import accelerate
import torch

from iobench import watch


def test_accelerate_gives_the_same_batches():
    loader = torch.utils.data.DataLoader(range(4), 2)
    assert [batch.tolist() for batch in accelerate.Accelerator(cpu=True).prepare(watch(loader))] == [
        [0, 1],
        [2, 3],
    ]
