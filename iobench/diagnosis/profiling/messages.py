"""What passes between `iobench profile` and the processes of the script."""

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from iobench.results.profile import LoaderFacts

FOLDER_VARIABLE, MODULES_VARIABLE = "IOBENCH_PROFILE", "IOBENCH_PROFILE_MODULES"
SOCKET, STACKS = "socket", "stacks"
AUGMENTERS = {
    "batchgenerators.dataloading.nondet_multi_threaded_augmenter": "NonDetMultiThreadedAugmenter",
    "batchgenerators.dataloading.multi_threaded_augmenter": "MultiThreadedAugmenter",
    "batchgenerators.dataloading.single_threaded_augmenter": "SingleThreadedAugmenter",
}
"""What nnU-Net and nnDetection have in place of a DataLoader, by module."""


class Moment(NamedTuple):
    wall_s: float
    cpu_s: float


class Wait(NamedTuple):
    """One call of the training loop into a loader."""

    loader: int
    kind: Literal["start", "first", "batch", "end"]
    """Making an epoch's iterator, its first batch, a later one, or the call that finds the epoch over."""
    asked: Moment
    handed: Moment
    backwards: int
    """The backward passes that the process has made so far."""
    is_fed: bool = False
    """Whether the batch was loaded beforehand, so that the next step had the machine to itself."""


class Progress(NamedTuple):
    rank: int
    loaders: list["LoaderFacts"]
    waits: list[Wait]
    backwards: int
    on_cuda: bool


class Feed(NamedTuple):
    """Asks for so many steps on batches that were loaded beforehand, on all ranks from the same batch."""

    loader: int
    from_batch: int
    steps: int


class Park(NamedTuple):
    """Asks the script to stand still from its next batch on."""


class SnapshotReady(NamedTuple):
    loader: int
    process_id: int
