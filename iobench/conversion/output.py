"""What a `Job` asks of each kind of result: arrays, tar shards of files, and a tree of pictures."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from iobench.conversion.casting import Loss
from iobench.conversion.outcomes import Progress
from iobench.reading.source import Source
from iobench.sources.manifest import Header
from iobench.system.workers import Workers

Part = TypeVar("Part")
Record = dict[str, Any]
"""What a finished task reports, as plain JSON for the journal."""
Problems = dict[str, str]
"""What is wrong, by item or file."""


@dataclass(frozen=True)
class Task(Generic[Part]):
    """A part of the result that one worker writes. Running it twice does no harm."""

    number: int
    size_bytes: int
    part: Part


@dataclass(frozen=True)
class Summary:
    """What the result's header says about the finished tasks."""

    layout: str
    data_bytes: int
    bad: dict[int, str]
    """The errors of the items that could not be read, by their positions in the source."""
    is_renamed: bool = False
    loss: Loss = field(default_factory=Loss)
    losses: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """Both are of what only writing has shown."""


class Result(ABC):
    """A complete result, published or still in its staging folder."""

    header: Header
    is_packed: bool

    @abstractmethod
    def read_back(self, workers: Workers, progress: Progress) -> dict[int, Problems]:
        """Check the data against its checksums. Return the problems by the task that wrote the data."""

    def check(self, workers: Workers, progress: Progress) -> Problems:
        """Check all that can be checked without the source."""
        return merged(self.read_back(workers, progress))

    @abstractmethod
    def compare(self, source: Source, workers: Workers, progress: Progress) -> Problems:
        """Compare the items and their labels with the source's."""

    def compare_sidecars(self, source: Source) -> Problems:
        """Compare the files that were copied beside the items."""
        return {}

    def compare_names(self, source: Source) -> Problems:
        """Find the keys and labels that `compare` accepts, but a new conversion would not write."""
        return {}


class Output(ABC, Generic[Part]):
    """A planned result. A job calls its methods in the order below."""

    plan_key: str
    digest: list[int]
    """Stored in the journal under `plan_key`. Finished tasks count only while it stays the same."""
    total_bytes: int
    """Of all tasks."""
    needed_bytes: float
    """On the destination's disk."""
    file_count: int
    losses: list[str]
    remarks: list[str]

    @abstractmethod
    def tasks(self) -> Iterator[Task[Part]]: ...

    @abstractmethod
    def reread(self, tasks: Iterable[Task[Part]], workers: Workers) -> Iterator[tuple[Task[Part], list[Any]]]:
        """Yield the checksums that each task's part of the source has now."""

    @abstractmethod
    def checksums_in(self, record: Record) -> list[Any]:
        """Return the checksums that a task's part of the source had when it was written."""

    @abstractmethod
    def write(self, tasks: Iterable[Task[Part]], workers: Workers) -> Iterator[tuple[Task[Part], Record]]: ...

    @abstractmethod
    def collect(self, records: Iterable[Record]) -> Summary:
        """Take in the records of all tasks, in order."""

    @abstractmethod
    def finish(self, header: Header) -> Result:
        """Write the index of what was collected, and open the result."""

    @abstractmethod
    def could_be_mapped(self) -> bool:
        """Whether a program might write the source through a memory map, which leaves its times unchanged."""

    def write_list(self, destination: str) -> str | None:
        """Write a list of the converted files if one is due, and return what to tell the user."""
        return None


def merged(problems: dict[int, Problems]) -> Problems:
    return {name: reason for task in sorted(problems) for name, reason in problems[task].items()}
