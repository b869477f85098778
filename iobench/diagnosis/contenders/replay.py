"""A contender of `run` as trials see it: a way to load, on the data that it is tried on."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from iobench.core.urls import is_url
from iobench.diagnosis.contenders.requests import Cells, Footprint, Request
from iobench.diagnosis.contenders.workload import Batching
from iobench.diagnosis.trials.interface import BatchSource, WrongOutputError
from iobench.formats.audio.adapted import AdaptedAudio
from iobench.formats.audio.baselines import SEEKING
from iobench.formats.base import StoredArray
from iobench.reading.source import Source
from iobench.results import Sampler
from iobench.storage.pools import DESCRIPTORS, LIBRARY_HANDLES
from iobench.system.limits import is_in_memory
from iobench.training.batches import arrays_in

if TYPE_CHECKING:
    from iobench.diagnosis.contenders.loaders import Loader

_CHECKED_SAMPLES, _CHECK_S = 8, 0.5
_MOST_DECODED_BYTES = 2**27
_TOLERANCE = 1e-4


def _is_too_long_to_check(array: StoredArray) -> bool:
    """A library has to decode all of a lossy recording."""
    return array.lossy and array.info.size_bytes > _MOST_DECODED_BYTES


def _values(tensor: Any) -> Any:
    """numpy has no bfloat16."""
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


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
    stored_share: float = 1
    reads_ahead: bool = False

    def __post_init__(self) -> None:
        batching, source = self.batching, self.cells.source
        self.batch_size, self.sample_bytes = batching.batch_size, batching.sample_bytes
        path = source.catalog.origin(0).path
        self.is_remote, self.overlaps = self.kind != "nothing" and is_url(path), self.kind == "iobench"
        self.can_be_cold = not (self.kind == "nothing" or self.is_remote or is_in_memory(path))
        self.may_repeat = batching.dataset_files <= DESCRIPTORS.capacity  # then all would stay open
        # The user's function is given a sample's first item, and finds the others itself.
        self._is_single = self.cells.fields == 1 or self.kind in ("function", "nothing")
        self._footprint = Footprint(source, batching.crop)

    def _loader_of(self, kind: str, source: Source, reader: str) -> "Loader":
        from iobench.diagnosis.contenders.loaders import LOADERS

        source = replace(source, in_colour=True) if self.batching.in_colour else source
        return LOADERS[kind](self.batching, source, reader)

    def prepare(self) -> None:
        self._loader = self._loader_of(self.kind, self.cells.source, self.reader)
        self._loader.prepare()
        if self.is_high_latency and self.can_be_cold:  # so that no trial has to look the files up
            self._footprint.look_up(self.draw(len(self), np.random.default_rng(0)))
        self.release(mappings=True)

    def warm_up(self) -> None:
        """Through a loader of its own, for the imports and compilation but not for what it keeps open."""
        self._loader_of(self.kind, self.cells.source, self.reader).load(
            self.draw(1, np.random.default_rng(0))
        )
        self.release(mappings=True)

    def __len__(self) -> int:
        return len(self.cells)

    def draw(self, count: int, generator: np.random.Generator, share: float = 1) -> list[Request]:
        return self.cells.draw(count, generator, share)

    def load(self, requests: Sequence[Request]) -> Sequence[Any]:
        if self._is_single:
            return self._loader.load(requests)
        return list(zip(*map(self._loader.load, self.cells.by_field(requests))))

    def collate(self, samples: Any) -> Any:
        if self._is_single:
            return self._loader.collate(samples)
        return [self._loader.collate(list(field)) for field in zip(*samples)]

    def release(self, *, mappings: bool) -> None:
        self._loader.release(mappings=mappings)
        if mappings:
            DESCRIPTORS.empty()
            LIBRARY_HANDLES.empty()

    def files(self, requests: list[Request]) -> list[str]:
        return self._footprint.files(
            [request for field in self.cells.by_field(requests) for request in field]
        )

    def check(self) -> None:
        """iobench is held against the format's library, and everything else against iobench on the source."""
        if self.kind == "function" and self.original:
            self._check_function(self.original)
        if self.kind not in ("iobench", "library"):
            return
        source, is_library = self.original or self.cells.source, self.kind == "library"
        reference = self._loader_of("iobench" if is_library or self.original else "library", source, SEEKING)
        deadline_s, requests = (
            time.perf_counter() + _CHECK_S,
            self.draw(_CHECKED_SAMPLES, np.random.default_rng(0)),
        )
        for request in (request for fields in zip(*self.cells.by_field(requests)) for request in fields):
            array = source.array(request.position)
            if array.lossy and is_library:  # other decoders trim lossy audio differently
                continue
            if time.perf_counter() > deadline_s or (not self.original and _is_too_long_to_check(array)):
                break
            (found,), (expected,) = self._loader.load([request]), reference.load([request])
            resamples = self.batching.changes.sample_rate not in (None, array.info.sample_rate)
            resamples |= isinstance(array, AdaptedAudio)  # as a table's Audio feature may ask
            if resamples and not self.original and found.shape == expected.shape:
                continue  # a library's crop starts on the other grid
            if found.shape != expected.shape or not np.allclose(
                _values(found), _values(expected), 0, _TOLERANCE * (array.lossy or resamples), True
            ):
                raise WrongOutputError(
                    f"gave other values than the source holds for {source.catalog.where(request.position)}"
                )
        reference.release(mappings=True)

    def _check_function(self, original: Source) -> None:
        """It may crop at random, and may itself resample, so only the length and the kind can be held."""
        requests = self.draw(1, np.random.default_rng(0))
        found, expected = (
            list(arrays_in(loader.load(requests)))
            for loader in (self._loader, self._loader_of("function", original, self.reader))
        )
        if [a.dtype for a in found] != [a.dtype for a in expected] or not all(
            len(a.shape) == len(b.shape) and np.allclose(a.shape, b.shape, 0.01)
            for a, b in zip(found, expected)
        ):
            raise WrongOutputError("gives samples of another shape or dtype")

    def whole_dataset(
        self, sampler: Sampler, generator: np.random.Generator
    ) -> tuple[int, Iterator[Request]]:
        source, axes = self.whole or self.cells.source, self.cells.spans.shape[1]
        self._loader = self._loader_of(self.kind, source, self.reader)

        count = source.count // self.cells.fields

        def epochs() -> Iterator[Request]:
            while True:
                drawn = (
                    generator.permutation(count)
                    if sampler == "shuffle"
                    else generator.integers(count, size=4096)
                )
                for position in (drawn * self.cells.fields).tolist():
                    yield Request(position, generator.random((axes,)).tolist())

        return count, epochs()
