"""One pass over a Loader: the batches that it has yet to draw, and how far it has been handed out."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from iobench.training.ranks import Meeting
from iobench.training.state import State


class Task(NamedTuple):
    """One batch to load."""

    indices: Any
    tickets: Sequence[int]
    """Each sample's number for `Seeds`. There may be more of them than indices."""
    position: int
    digest: int | None = None
    """The sampler's digest. With `position`, it is saved as the state once this batch is handed out."""


@dataclass(eq=False)
class Epoch:
    start: State
    tasks: Iterator[Task]
    entropy: int
    """The seed of this rank's crops."""
    worker_generator: Any = None
    is_settled: bool = True
    """Whether the order is fixed already, so that tasks can be drawn ahead of the loop."""
    resumed: State | None = None
    on_finish: Callable[[], object] = bool
    meeting: Meeting | None = None
    last: Task | None = None
    handed: int = 0
    is_open: bool = True
    is_finished: bool = False
    is_aside: bool = False
    """Whether it is an evaluation or only lists the indices, and so is no training epoch."""
    outer: "Epoch | None" = None
    """One that was under way when this one began."""
    data: str | None = None
    _drawn: deque[Task] = field(default_factory=deque)

    def __iter__(self) -> "Epoch":
        return self

    def __next__(self) -> Task:
        return self._drawn.popleft() if self._drawn else next(self.tasks)

    def put_back(self, tasks: Sequence[Task]) -> None:
        self._drawn.extendleft(reversed(tasks))

    def has_more(self) -> bool:
        if not self._drawn and (task := next(self.tasks, None)) is not None:
            self._drawn.append(task)
        return bool(self._drawn)

    @property
    def is_peek(self) -> bool:
        return self.handed <= 1 and not self.is_finished

    def state(self) -> State:
        if self.last is None:
            return self.start
        return dataclasses.replace(self.start, position=self.last.position, digest=self.last.digest)
