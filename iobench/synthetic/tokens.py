"""One headerless file of token ids, as nanoGPT prepares it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, PositiveInt

from iobench.synthetic.kind import Kind

_TABLE_TOKENS = 1 << 20
_BLOCK_TOKENS = 1 << 20


class Tokens(Kind):
    """Here an item is one token."""

    default_count: ClassVar[int] = 100_000_000

    vocabulary: Annotated[int, Field(ge=2, le=65536)] = 50257
    window: PositiveInt = 1024

    def item_bytes(self) -> float:
        return 2

    def run_flags(self) -> list[str]:
        return ["--dtype", "uint16", "--crop", str(self.window)]

    def write(self, folder: Path, count: int, rng: np.random.Generator) -> Iterator[int]:
        # Zipf-Mandelbrot, with low ids the most frequent as after byte-pair merging. Looking a uniform
        # draw up in a table of quantiles is far faster than searching the distribution for each token.
        cumulative = np.cumsum(1 / (np.arange(self.vocabulary) + 2.7))
        quantiles = (np.arange(_TABLE_TOKENS) + 0.5) / _TABLE_TOKENS * cumulative[-1]
        table = np.searchsorted(cumulative, quantiles).astype("<u2")
        with (folder / "train.bin").open("wb") as file:
            for start in range(0, count, _BLOCK_TOKENS):
                stop = min(count, start + _BLOCK_TOKENS)
                file.write(table.take(rng.integers(_TABLE_TOKENS, size=stop - start)).data)
                yield stop
