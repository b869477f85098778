"""What converting and verifying return."""

from collections.abc import Callable
from dataclasses import dataclass, field

from iobench.core.errors import Error

Progress = Callable[[str, float, float], None]
"""Called with a stage's name, the work done and the stage's total. Stages that move data count bytes."""

_NAMED_PROBLEMS = 20


def no_progress(stage: str, done: float, total: float) -> None:
    pass


@dataclass(frozen=True)
class Conversion:
    """A finished conversion or, after a dry run, the estimate of one."""

    destination: str
    items: int
    size_bytes: int
    files: int
    duration_s: float
    layout: str
    notes: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The corrupt items that were left out, each with its error."""
    largest_error: float = 0.0
    clipped_values: int = 0
    losses: list[str] = field(default_factory=list)
    """The notes about metadata that other programs will not find in the result."""
    is_packed: bool = False
    """Whether items are joined, in one array or in tar shards, instead of being stored apart."""
    mean_distance: float = 0.0
    """Out of 255: how far encoding them again has moved the pixels of resized pictures."""
    is_new: bool = True
    """False if it had been converted already, and was only checked."""


@dataclass(frozen=True)
class Verification:
    items: int
    size_bytes: int
    notes: list[str] = field(default_factory=list)


class VerificationError(Error):
    """`problems` names every item or file that differs, with the reason."""

    def __init__(self, path: str, problems: dict[str, str]) -> None:
        super().__init__(path, problems)
        self.path, self.problems = path, problems

    def __str__(self) -> str:
        return self.describe(_NAMED_PROBLEMS)

    def describe(self, most: int | None = None) -> str:
        lines = [f"  {name}: {reason}" for name, reason in list(self.problems.items())[:most]]
        if len(self.problems) > len(lines):
            lines.append(f"  and {len(self.problems) - len(lines):,} more")
        return "\n".join([f"{self.path}: does not verify", *lines])


class BadItemError(Error):
    """The source, and not the destination, is at fault."""
