"""What a format provides. Any exception that it raises reaches the user as an `Error` naming the file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from iobench.core.errors import UnavailableError
from iobench.core.items import Array, Box, DType, Info, Shape
from iobench.storage.base import Blob, FileSystem
from iobench.storage.local import LOCAL
from iobench.storage.plans import ReadPlan

MERGE_GAP_BYTES = 8 * 1024
"""A gap this small costs less to read through than a second request does."""
SCALING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
"""How netCDF and xarray say that stored values stand for others (the CF conventions)."""
IMAGES = "images"
HIDDEN = "hidden"
"""Why a file or a member is skipped."""
SAMPLE, FIELD = "__key__", "__field__"
"""The labels that say which items make up one sample, where there are several."""
MOST_FIELDS = 64
"""More fields than this, and than samples, are more likely samples themselves."""


class Encoding(NamedTuple):
    """How an array's stored values stand for the ones that are read."""

    scaling: Mapping[str, Any] = MappingProxyType({})
    """Those of its attributes that are in `SCALING_ATTRIBUTES`."""
    background: Any = None
    """What a chunk that was never written reads as (zarr's fill value), in JSON, unless that is zero."""
    is_bfloat16: bool = False
    """Whether its float32 values are stored as bfloat16, which a Dataset restores."""


class Picture(NamedTuple):
    """What an image file says about showing its pixels. The defaults describe any other array."""

    colour_model: str | None = None
    """`grey`, `palette` or `RGB`. The first and last may have alpha as a further channel."""
    orientation: int = 0
    """The EXIF orientation from 1 to 8 that has been applied, or 0 if the file states none."""
    palette: Callable[[], Array] | None = None
    """Returns the RGB bytes of each index, where that is the colour model."""


class StoredArray(ABC):
    """One array on disk. It stays in the process that opened it, but may be inherited by a fork."""

    info: Info
    chunks: Shape | None = None
    codec: str | None = None
    seekable = True
    """False where a region costs about as much as the whole."""
    threads_from_bytes: float = math.inf
    """The size of a read from which it pays to run several at once, as its decoding releases the GIL."""
    fortran_order = False
    lossy = False
    other_metadata: tuple[str, ...] = ()
    """What the file says of the array besides `attrs`, by name. A conversion warns that it drops this."""
    dimensions: tuple[str, ...] | None = None
    """The names of its axes, if it names them all."""
    encoding = Encoding()
    picture = Picture()
    group_rows = 0
    """How many items are decoded together with this one."""

    @abstractmethod
    def read(self, box: Box, out: Array) -> None:
        """Fill `out` with a box that is not empty."""

    def plan(self, box: Box) -> ReadPlan:
        """Say which bytes a box needs. An array that a library reads names none."""
        return ReadPlan((), lambda fetched, out: self.read(box, out))

    def read_cached(self, box: Box, out: Array) -> bool:
        """Fill `out` if that needs no waiting, and say so. For reads so small that a plan costs as much."""
        return False

    def plan_runs(self, starts: Array, length: int) -> ReadPlan | None:
        """Return one plan for many runs along axis 0, or `None` if that is no faster than one for each."""
        return None

    def check(self) -> None:  # noqa: B027
        """Test a checksum of the whole array, as a whole read does, for those who read it in parts."""

    def attrs(self) -> dict[str, Any]:
        return {}

    @property
    def exact_dtype(self) -> DType:
        """The dtype that holds the stored values without loss. `read` also accepts an `out` of this dtype."""
        return self.info.dtype


class PlannedArray(StoredArray):
    """An array that leaves fetching its bytes to whoever runs its plans."""

    @abstractmethod
    def plan(self, box: Box) -> ReadPlan: ...

    def read(self, box: Box, out: Array) -> None:
        plan = self.plan(box)
        plan.decode(plan.fetch(), out)


@dataclass
class Listing:
    names: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """What is known not to be data, each with the reason."""
    hints: dict[str, str] = field(default_factory=dict)
    """What listing learnt of an array, for `Container.open_hinted`."""
    groups: list[str] = field(default_factory=list)
    """Those below the root."""
    labels: dict[str, Any] = field(default_factory=dict)
    """Columns in the order of the names: each an array, a list of values, or a tuple of names."""
    unserved: dict[str, str] = field(default_factory=dict)
    """What looks like data and cannot be served, each with the reason. The user has to leave it out."""
    is_ordered = False
    """Whether the names keep their order, and are not sorted."""
    column: str = ""
    """For a table: the column of the items, on which all shards have to agree."""


class Container(ABC):
    """A file or folder that holds named arrays."""

    @abstractmethod
    def listing(self) -> Listing: ...

    @abstractmethod
    def open(self, name: str) -> StoredArray: ...

    def open_hinted(self, name: str, hint: str) -> StoredArray:
        """Open an array faster. The file may have changed since the hint was taken."""
        return self.open(name)

    def attrs(self) -> dict[str, Any]:
        return {}

    def group_attrs(self, name: str) -> dict[str, Any]:
        """Return a group's attributes, or none if there is no such group."""
        return {} if name else self.attrs()

    def group(self, name: str) -> tuple[Collection[str], Collection[str]]:
        """Return the names of a group's members and of its attributes, if a conversion can write one."""
        return (), ()


@dataclass(frozen=True)
class Library:
    """A way in which people read a format without iobench."""

    name: str
    open: Callable[[str, str], Any]
    """From a path and an inner name to something with a `shape` that slices like an array."""
    keep_open: bool = False
    """Whether a competent loader keeps that object between samples."""
    usage: str = ""
    """The lines to show a user who should switch to this. Without them it is measured only on request."""
    open_remote: Callable[[Any, str, str], Any] | None = None
    """Like `open`, from an fsspec file system and a URL. Without it, each sample downloads its file."""


class StoredPath(str):
    """A path or URL, with the file system that it lies in."""

    fs: FileSystem

    def __new__(cls, fs: FileSystem, path: str) -> Self:
        made = super().__new__(cls, path)
        made.fs = fs
        return made

    def open(self) -> Blob:
        return self.fs.open(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredPath, (self.fs, str(self))


class Format(ABC):
    """Recognises and opens one kind of file. Instances are pickled, so they hold no handles."""

    name: str
    suffixes: tuple[str, ...] = ()
    """In lower case, with the dot."""
    magic: tuple[bytes, ...] = ()
    """How its files start, for those with an unknown suffix."""
    shares_suffix_with_memmaps = False
    """Whether people also give its suffix to files without a header."""
    metadata_files: tuple[str, ...] = ()
    """In a folder of this format, the files that change when an array is rewritten."""
    holds_many = False
    """Whether `open` may return a `Container`. Such files are opened when a folder is listed."""
    reads_urls = False
    """Whether it reaches its bytes through the path's file system alone, and so works on any storage."""
    is_shard = False
    """Whether one file holds many samples, each as a file of another format."""
    is_auxiliary = False
    """Whether such files often lie beside the data, as pictures, archives and checkpoints do."""

    @property
    def kind(self) -> str:
        """What `kinds=` calls it, together with its like."""
        return self.name

    def for_column(self, column: str | None) -> "Format":
        """Return the format that takes this column of a table for the items."""
        return self

    @abstractmethod
    def open(self, path: StoredPath) -> StoredArray | Container: ...

    def claims(self, path: StoredPath) -> bool:
        """Confirm a file whose suffix other programs use too."""
        return True

    def claims_folder(self, names: Collection[str]) -> bool:
        """Say whether a folder with these entries is one store of this format."""
        return False

    def linked_files(self, fs: FileSystem, path: str) -> Collection[str]:
        """Return the other files that hold this one's data, whether they exist or not."""
        return ()

    def libraries(self) -> tuple[Library, ...]:
        """Return the baselines for `iobench run`, the usual one first."""
        return ()


class HeaderFormat(Format):
    """A format that starts with a header, so that a batch's headers can be fetched together."""

    reads_urls = True
    trailer_bytes = 0
    """How much of a file's end `describe` usually reads too."""

    @abstractmethod
    def describe(self, blob: Blob) -> StoredArray: ...

    def open(self, path: StoredPath) -> StoredArray:
        return self.describe(path.open())


def open_in(format: Format, fs: FileSystem, path: str) -> StoredArray | Container:
    if format.reads_urls:
        return format.open(StoredPath(fs, path))
    if (local_path := fs.local_path(path)) is None:
        raise UnavailableError(f"{path}: the plugin for {format.name} reads only local files")
    return format.open(StoredPath(LOCAL, local_path))


def claims_in(format: Format, fs: FileSystem, path: str) -> bool:
    if format.reads_urls:
        return format.claims(StoredPath(fs, path))
    return (local_path := fs.local_path(path)) is None or format.claims(StoredPath(LOCAL, local_path))
