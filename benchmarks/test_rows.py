"""Cold rows and token windows of 4 KiB from one memmap of 2 GiB. `benchmarks.loader` has the warm ones."""

import mmap

import numpy as np
import pytest

from benchmarks import common
from benchmarks.duel import Contender, ours

WIDTH, BATCH, BATCHES = 2048, 256, 8
TOKENS = 2**30


class Batch(list):
    """Requests, with the same choice as the array that a memmap takes."""

    indices: np.ndarray


@pytest.mark.parametrize("compete", ["cold"], indirect=True)
@pytest.mark.parametrize("kind", ["rows", "token windows"])
def test_one_large_memmap(compete, folder, kind):
    path = common.tokens(folder)
    are_rows = kind == "rows"
    options = {"rows": True, "shape": (-1, WIDTH)} if are_rows else {}

    def draw(rng):
        batches = []
        for indices in rng.integers(TOKENS // WIDTH if are_rows else TOKENS - WIDTH, size=(BATCHES, BATCH)):
            batches.append(
                Batch((at, None) if are_rows else (0, slice(at, at + WIDTH)) for at in indices.tolist())
            )
            batches[-1].indices = indices
        return batches

    def start(advice):
        with open(path, "rb") as stream:
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.madvise(advice)
        tokens = np.frombuffer(mapping, np.uint16)
        rows = (
            tokens.reshape(-1, WIDTH) if are_rows else np.lib.stride_tricks.sliding_window_view(tokens, WIDTH)
        )
        return lambda batch: rows[batch.indices]

    contenders = [
        ours(path, None if are_rows else WIDTH, dtype="uint16", **options),
        Contender("plain", path, lambda: start(mmap.MADV_NORMAL), "cold"),
        Contender("random", path, lambda: start(mmap.MADV_RANDOM), "cold"),
    ]
    rows = [("`memmap[indices]`", ["plain"]), ("the same with `MADV_RANDOM`", ["random"])]
    compete(f"4 KiB {kind} of one memmap", contenders, draw, rows, with_limit=True)
