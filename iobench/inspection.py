"""`iobench inspect`: what a dataset holds, and which of its items are broken."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from iobench.conversion.survey import caveats_in
from iobench.conversion.workers import Workers
from iobench.errors import DamageWarning, DataWarning, Error
from iobench.formats.base import StoredArray
from iobench.harness.inspection import Overview
from iobench.items import Info, Shape, whole
from iobench.ranges.grid import tiles
from iobench.retries import retried
from iobench.sources.source import Source

_MOST_ITEMS, _MOST_S = 2000, 2.0
_MOST_LAYOUTS = 32
_TASK_ITEMS = 256
_TILE_BYTES = 64 * 2**20
# Where a format cannot seek, each tile decodes all that lies before it.
_UNSEEKABLE_TILE_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Summary:
    """Counts come from the whole dataset, and all else from the `arrays_seen`."""

    items: int
    arrays: int
    arrays_seen: int
    formats: dict[str, int]
    size_bytes: int
    data_bytes: int
    infos: list[Info]
    typical: Info
    layouts: Counter[tuple[Shape | None, str | None]]
    """Chunks and codec, for a few of the arrays."""
    errors: list[str]
    caveats: list[str]


def summarise(source: Source) -> Summary:
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        overview = Overview.of(source, _MOST_ITEMS, _MOST_S)
        glance, arrays = overview.glance, source.whole_arrays()
        positions = glance.survey.positions[:_MOST_LAYOUTS].tolist()
        return Summary(
            items=source.count,
            arrays=arrays.count,
            arrays_seen=len(glance.survey) + len(glance.errors),
            formats=overview.formats,
            size_bytes=overview.size_bytes,
            data_bytes=glance.data_bytes,
            infos=overview.infos(),
            typical=overview.typical()[0],
            layouts=Counter((array.chunks, array.codec) for array in arrays.describe(positions)),
            errors=glance.errors,
            caveats=caveats_in(glance.parts),
        )


def _tile(array: StoredArray) -> Shape:
    """The largest block of whole chunks within the limit, cut along the axis that is slowest on disk."""
    shape = array.info.shape
    tile, chunks = list(shape), array.chunks or (1,) * len(shape)
    most = (_TILE_BYTES if array.seekable else _UNSEEKABLE_TILE_BYTES) // array.info.dtype.itemsize
    is_reversed = array.fortran_order or array.info.sample_rate
    for axis in range(len(shape))[:: -1 if is_reversed else 1]:
        if math.prod(tile) > most:
            fitting = most // (math.prod(tile) // tile[axis])
            tile[axis] = min(shape[axis], max(1, fitting // chunks[axis]) * chunks[axis])
    return tuple(tile)


def _read_through(source: Source, share: int, shares: int) -> dict[int, str]:
    """Read every `shares`-th tile of each item, and return the errors by position."""
    broken = {}
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        warnings.simplefilter("error", DamageWarning)
        for position in range(source.count):
            try:
                array = source.array(position)
                boxes = tiles(whole(array.info.shape), _tile(array)) if array.info.size_bytes else iter(())
                for number, box in enumerate(boxes):
                    if number % shares == share:
                        retried(source.read_exact, position, box)
                        if not number and box != whole(array.info.shape):
                            source.check(position)
            except Error as error:
                broken[position] = str(error)
    source.close()
    return broken


def broken_items(
    source: Source, jobs: int | None = None, progress: Callable[[str, float, float], None] | None = None
) -> Iterator[str]:
    """Read everything, and yield one message for each array that is broken or ends early."""
    arrays = source.whole_arrays()
    arrays.close()  # a file warns of truncation only as it is opened
    with Workers(jobs) as workers:
        wanted_tasks = 8 * workers.jobs
        step = min(_TASK_ITEMS, -(-arrays.count // wanted_tasks))
        shares = max(1, wanted_tasks // arrays.count)
        parts = (range(first, min(arrays.count, first + step)) for first in range(0, arrays.count, step))
        tasks = ((part, (arrays.take(part), share, shares)) for part in parts for share in range(shares))
        done, reported = 0, set()
        for part, broken in workers.run(_read_through, tasks):
            for position, message in broken.items():
                if part[position] not in reported:
                    reported.add(part[position])
                    yield message
            done += len(part)
            if progress:
                progress("reading", done, arrays.count * shares)
