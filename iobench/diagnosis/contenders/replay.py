"""A contender of `run` as trials see it: a way to load, on the data that it is tried on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from iobench.diagnosis.contenders.requests import Cells, Footprint, Request
from iobench.diagnosis.contenders.workload import Batching
from iobench.diagnosis.trials.interface import BatchSource, WrongOutputError
from iobench.reading.source import Source
from iobench.results import Sampler
from iobench.storage.pools import DESCRIPTORS, LIBRARY_HANDLES
from iobench.system.limits import is_in_memory

if TYPE_CHECKING:
    from iobench.diagnosis.contenders.loaders import Loader

_CHECKED_SAMPLES, _CHECKED_BYTES = 8, 16 * 2**20
_TOLERANCE = 1e-4


@dataclass
class Replay(BatchSource):
    batching: Batching
    kind: Literal["iobench", "library", "function", "nothing"]
    cells: Cells
    reader: str = ""
    """The library's name, or `module:function`."""
    original: Source | None = None
    """The items that this data was converted from."""
    whole: Source | None = None
    """The full dataset, for a steady measurement."""

    def __post_init__(self) -> None:
        batching, source = self.batching, self.cells.source
        self.batch_size, self.sample_bytes = batching.batch_size, batching.sample_bytes
        self.can_be_cold = self.kind != "nothing" and not is_in_memory(source.catalog.origin(0).path)
        self.may_repeat = batching.dataset_arrays <= DESCRIPTORS.capacity  # then all would stay open
        self._footprint = Footprint(source, batching.crop)

    def _loader_of(self, kind: str, source: Source, reader: str) -> "Loader":
        from iobench.diagnosis.contenders.loaders import LOADERS

        return LOADERS[kind](self.batching, source, reader)

    def prepare(self) -> None:
        self._loader = self._loader_of(self.kind, self.cells.source, self.reader)
        self._loader.prepare()
        if self.kind == "library":  # for its imports and compilation, but not for what it keeps open
            self._loader_of(self.kind, self.cells.source, self.reader).load(
                self.draw(1, np.random.default_rng(0))
            )
        self.release(mappings=True)

    def __len__(self) -> int:
        return len(self.cells)

    def draw(self, count: int, generator: np.random.Generator, share: float = 1) -> list[Request]:
        return self.cells.draw(count, generator, share)

    def load(self, requests: Sequence[Request]) -> Sequence[Any]:
        return self._loader.load(requests)

    def collate(self, samples: Any) -> Any:
        return self._loader.collate(samples)

    def release(self, *, mappings: bool) -> None:
        self._loader.release(mappings=mappings)
        if mappings:
            DESCRIPTORS.empty()
            LIBRARY_HANDLES.empty()

    def files(self, requests: list[Request]) -> list[str]:
        return self._footprint.files(requests)

    def check(self) -> None:
        """iobench is held against the format's library, and everything else against iobench on the source."""
        if self.kind not in ("iobench", "library"):
            return
        source, is_library = self.original or self.cells.source, self.kind == "library"
        reference = self._loader_of("iobench" if is_library or self.original else "library", source, "")
        requests = self.draw(
            max(1, min(_CHECKED_SAMPLES, _CHECKED_BYTES // self.sample_bytes)), np.random.default_rng(0)
        )
        for request, found, expected in zip(requests, self.load(requests), reference.load(requests)):
            array = source.array(request.position)
            if array.lossy and is_library:  # other decoders trim lossy audio differently
                continue
            resamples = self.batching.changes.sample_rate not in (None, array.info.sample_rate)
            if resamples and not self.original and found.shape == expected.shape:
                continue  # a library's crop starts on the other grid
            if found.shape != expected.shape or not np.allclose(
                found.numpy(), expected.numpy(), 0, _TOLERANCE * (array.lossy or resamples), True
            ):
                raise WrongOutputError(
                    f"gave other values than the source holds for {source.catalog.where(request.position)}"
                )
        reference.release(mappings=True)

    def whole_dataset(
        self, sampler: Sampler, generator: np.random.Generator
    ) -> tuple[int, Iterator[Request]]:
        source, axes = self.whole or self.cells.source, self.cells.spans.shape[1]
        self._loader = self._loader_of(self.kind, source, self.reader)

        def epochs() -> Iterator[Request]:
            while True:
                is_shuffled = sampler == "shuffle"
                positions = (
                    generator.permutation(source.count)
                    if is_shuffled
                    else generator.integers(source.count, size=4096)
                )
                yield from (
                    Request(int(position), generator.random((axes,)).tolist()) for position in positions
                )

        return source.count, epochs()
