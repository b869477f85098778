"""What a report says, apart from how it looks. The terminal, Markdown and HTML each render these blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from iobench.results import Fix


@dataclass(frozen=True)
class Answer:
    """The first thing to read."""

    headline: str
    reason: str
    bottleneck: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    lead: str = ""
    python: str = ""
    """Code that follows it."""


@dataclass(frozen=True)
class Fixes:
    title: str
    introduction: str
    fixes: Sequence[Fix]


class Bar(NamedTuple):
    share: float
    """Above 1 it is off the scale."""
    kind: Literal["cold", "warm", "steady"]
    """Which decides its colour."""


@dataclass(frozen=True)
class Table:
    """The first column names the rows, and may be wrapped. A column holds either text or bars."""

    titles: Sequence[str]
    rows: Sequence[Sequence[str | Bar | None]]
    title: str = ""
    legend: str = ""
    is_detail: bool = False
    """A page folds it away."""

    def is_bars(self, column: int) -> bool:
        return not any(isinstance(row[column], str) for row in self.rows)


@dataclass(frozen=True)
class Notes:
    title: str
    notes: Sequence[str]


@dataclass(frozen=True)
class Facts:
    title: str
    facts: Sequence[tuple[str, str]]


class Chart(NamedTuple):
    title: str
    svg: str
    caption: str


@dataclass(frozen=True)
class Charts:
    """Only a page draws them."""

    draw: Callable[[], list[Chart]]


Block = Answer | Paragraph | Fixes | Table | Notes | Facts | Charts
QUESTION, WHY = "Is loading my problem?", "Why?"


@dataclass(frozen=True)
class Document:
    subject: str
    blocks: Sequence[Block]
