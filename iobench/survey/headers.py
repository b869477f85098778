"""Reading the headers of some items, as a task whose result can be journalled."""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from iobench.core.errors import Error, OutageError, TruncatedWarning
from iobench.core.items import Shape
from iobench.core.retries import retried
from iobench.formats.base import StoredArray
from iobench.formats.scaled import in_effect
from iobench.formats.views import pcm_bits_of
from iobench.reading.source import Source
from iobench.sources.manifest import BACKGROUND, DIMENSIONS, PICTURE, SCALING, picture_facts
from iobench.system.forks import READING


class Headers(NamedTuple):
    """Plain JSON."""

    rows: list[tuple[int, Shape, tuple[str, int, int, bool, bool], str]]
    """For each item that can be read: its position, shape, further facts and attributes."""
    errors: list[tuple[int, str]]
    lost_metadata: list[str]
    truncated: list[str]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode()
    raise TypeError


def plain_attrs(attrs: Mapping[str, Any], lost: list[str]) -> dict[str, Any]:
    kept = {}
    for name, value in attrs.items():
        try:
            kept[str(name)] = json.loads(json.dumps(value, default=_plain))
        except (TypeError, ValueError):
            lost.append(str(name))
    return kept


def attrs_as_json(source: Source, position: int, lost: list[str], array: StoredArray | None = None) -> str:
    """Return an item's attributes, and add to `lost` the names of those that are not plain values.

    With `array`, they include what else an index keeps of it.
    """
    kept = plain_attrs(source.attrs(position), lost)
    scaling = plain_attrs(in_effect(array.encoding.scaling), []) if array else {}
    if array and array.dimensions:
        kept[DIMENSIONS] = array.dimensions
    if array and array.picture.colour_model:
        kept[PICTURE] = picture_facts(array.picture)
    if array and array.encoding.background is not None:
        kept[BACKGROUND] = array.encoding.background
    if any(
        np.ravel(kept.get(name, ())).tolist() != np.ravel(value).tolist() for name, value in scaling.items()
    ):
        kept[SCALING] = scaling
    return json.dumps(kept, sort_keys=True) if kept else ""


def read_headers(items: Source, positions: Sequence[int], tolerated: tuple[type[Error], ...]) -> Headers:
    """Describe `items`, which lie at these positions of their source. A tolerated error is noted."""
    headers = Headers([], [], [], [])
    lost: list[str] = []

    def describe(item: int) -> tuple[StoredArray, str]:
        array = items.array(item)
        return array, "" if array.info.sample_rate else attrs_as_json(items, item, lost, array)

    def describe_or_fail(item: int) -> tuple[StoredArray, str] | Error:
        try:
            return retried(describe, item)
        except OutageError:
            raise
        except tolerated as error:
            return error

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TruncatedWarning)
        try:  # together for speed, and then one by one to find the culprit
            items.describe(range(items.count))
        except Error as error:
            if isinstance(error, OutageError):
                raise
        with READING:
            described = items.fs.concurrency(items.path, "attrs").each(
                describe_or_fail, range(len(positions))
            )
        for position, found in zip(positions, described):
            if isinstance(found, Error):
                headers.errors.append((position, str(found)))
                continue
            array, attrs = found
            lost += array.other_metadata
            rate = array.info.sample_rate or 0
            bits = pcm_bits_of(array) if rate else 0
            facts = (array.exact_dtype.str, rate, bits, array.seekable, array.fortran_order)
            headers.rows.append((position, array.info.shape, facts, attrs))
    items.close()
    truncated = {str(warning.message) for warning in caught if warning.category is TruncatedWarning}
    return headers._replace(lost_metadata=sorted(set(lost)), truncated=sorted(truncated))
