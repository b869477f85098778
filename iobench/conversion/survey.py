"""Every item's header, gathered before anything is written."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.conversion.outcomes import BadItemError
from iobench.conversion.settings import Changes
from iobench.errors import DamagedError, DataWarning, Error, TruncatedWarning
from iobench.formats.audio.adapted import adapt
from iobench.formats.base import StoredArray
from iobench.formats.checksums import checksum
from iobench.formats.unpacking import in_effect
from iobench.items import Array, DType, Info, Shape
from iobench.retries import retried
from iobench.sources.keys import Strings
from iobench.sources.manifest import PACKING
from iobench.sources.source import Source, caveats_of

Skips = tuple[type[Error], ...]
"""The kinds of error that leave an item out."""
_FACTS = np.dtype(
    [
        ("ndim", "i1"),
        ("dtype", "S4"),
        ("sample_rate", "i4"),
        ("pcm_bits", "i1"),
        ("seekable", "?"),
        ("fortran", "?"),
    ]
)


@dataclass
class Survey:
    """One row for each item that can be read, with its values as they will be stored."""

    positions: Array
    facts: Array
    shapes: Array
    """Padded with ones to the largest number of axes."""
    attrs: Strings
    """JSON, or empty."""

    def __len__(self) -> int:
        return len(self.positions)

    def shape(self, item: int) -> Shape:
        return tuple(self.shapes[item, : self.facts["ndim"][item]].tolist())

    def dtype(self, item: int) -> DType:
        code: str = self.facts["dtype"][item].decode()
        return np.dtype(code)

    def info(self, item: int) -> Info:
        return Info(self.shape(item), self.dtype(item), int(self.facts["sample_rate"][item]) or None)

    def elements(self) -> Array:
        return np.asarray(self.shapes.prod(axis=1))

    def sizes_bytes(self) -> Array:
        codes, inverse = np.unique(self.facts["dtype"], return_inverse=True)
        widths = np.array([np.dtype(code.decode()).itemsize for code in codes])
        return np.asarray(self.elements() * widths[inverse])

    def digest(self) -> list[int]:
        columns = (self.positions, self.facts, self.shapes, np.frombuffer(self.attrs.blob, np.uint8))
        return list(map(checksum, columns))

    def take(self, items: Array) -> "Survey":
        return Survey(self.positions[items], self.facts[items], self.shapes[items], self.attrs.take(items))

    @classmethod
    def join(cls, parts: Iterable[dict[str, Any]]) -> "Survey":
        """Join what `survey_items` returned."""
        positions, facts, shapes, attrs = [], [], [], []
        for part in parts:
            rows = part["rows"]
            positions.append(np.array([row[0] for row in rows], np.int64))
            facts.append(np.array([(len(row[1]), *row[2]) for row in rows], _FACTS))
            shapes.append(pad_rows([row[1] for row in rows], 1))
            attrs.append(Strings.of(row[3] for row in rows).blob)
        survey = cls(
            np.concatenate(positions),
            np.concatenate(facts),
            stack_padded(shapes, 1),
            Strings(b"".join(attrs)),
        )
        return survey.take(np.argsort(survey.positions))


def pad_rows(rows: Sequence[Sequence[int]], filler: int) -> Array:
    width = max([1, *map(len, rows)])
    return np.array([[*row, *[filler] * (width - len(row))] for row in rows], np.int64).reshape(-1, width)


def stack_padded(tables: Sequence[Array], filler: int) -> Array:
    width = max(table.shape[1] for table in tables)
    return np.concatenate(
        [np.pad(t, ((0, 0), (0, width - t.shape[1])), constant_values=filler) for t in tables]
    )


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode()
    raise TypeError


def _as_json(attrs: Mapping[str, Any], lost: list[str]) -> dict[str, Any]:
    kept = {}
    for name, value in attrs.items():
        try:
            kept[str(name)] = json.loads(json.dumps(value, default=_plain))
        except (TypeError, ValueError):
            lost.append(str(name))
    return kept


def attrs_as_json(source: Source, position: int, lost: list[str], packing: Mapping[str, Any] = {}) -> str:
    """Return an item's attributes, and add to `lost` the names of those that are not plain values."""
    kept, packing = _as_json(source.attrs(position), lost), _as_json(in_effect(packing), [])
    if any(
        np.ravel(kept.get(name, ())).tolist() != np.ravel(value).tolist() for name, value in packing.items()
    ):
        kept[PACKING] = packing
    return json.dumps(kept, sort_keys=True) if kept else ""


def survey_items(source: Source, first: int, changes: Changes, skips: Skips) -> dict[str, Any]:
    """A task: describe the items of `source`, which are those from `first` on. The result is plain JSON."""
    rows, bad = [], []
    lost_attrs: list[str] = []
    caveats: dict[str, str] = {}

    def describe(position: int) -> tuple[StoredArray, str]:
        array = source.array(position)
        attrs = "" if array.info.sample_rate else attrs_as_json(source, position, lost_attrs, array.packing)
        return adapt(array, changes.sample_rate, changes.mono), attrs

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        with contextlib.suppress(Error):  # together for speed, and then one by one to find the culprit
            source.describe(range(source.count))
        for position in range(source.count):
            try:
                array, attrs = retried(describe, position)
            except skips as error:
                bad.append((first + position, str(error)))
                continue
            except DamagedError as error:
                raise BadItemError(str(error)) from error
            lost_attrs += array.other_metadata
            for caveat in caveats_of(array):
                caveats.setdefault(caveat, source.catalog.where(position))
            rate, bits = array.info.sample_rate or 0, array.pcm_bits
            facts = (array.exact_dtype.str, rate, bits, array.seekable, array.fortran_order)
            rows.append((first + position, array.info.shape, facts, attrs))
    source.close()
    truncated = sorted({str(warning.message) for warning in caught if warning.category is TruncatedWarning})
    return {
        "rows": rows,
        "bad": bad,
        "lost_attrs": sorted(set(lost_attrs)),
        "truncated": truncated,
        "caveats": caveats,
    }


def caveats_in(parts: list[dict[str, Any]]) -> list[str]:
    """Name each caveat once, with the first item that has it."""
    firsts = {caveat: where for part in parts[::-1] for caveat, where in part["caveats"].items()}
    return [f"{where}: {caveat}" for caveat, where in firsts.items()]


def with_cast(survey: Survey, cast: str | None, is_mask: Array) -> Survey:
    """Return the survey with the dtypes that `cast` leads to. Masks and ids keep theirs."""
    if cast is None:
        return survey
    dtype, facts = np.dtype(cast), survey.facts.copy()
    is_audio = facts["sample_rate"] > 0
    if is_audio.any() and (dtype.kind == "u" or dtype == np.int64):
        raise Error(f"audio cannot be cast to {dtype}; choose int16, int32 or a float type")
    stored = {code: np.dtype(code.decode()) for code in np.unique(facts["dtype"][~is_audio & ~is_mask])}
    has_signals = is_audio.any() or any(known.kind == "f" for known in stored.values())
    chosen = is_audio.copy()
    for code, known in stored.items():
        # Integers beside floats are ids or masks. Alone they are the data, unless a float would round them.
        narrows = dtype.kind != "f" and (dtype.itemsize <= known.itemsize or len(stored) == 1)
        if known.kind == "f" or (
            known.kind in "iu" and not has_signals and (narrows or np.can_cast(known, dtype))
        ):
            chosen |= (facts["dtype"] == code) & ~is_mask
    unchanged = facts["dtype"] == dtype.str.encode()
    facts["dtype"][chosen] = dtype.str
    facts["pcm_bits"][is_audio & ~unchanged] = 8 * dtype.itemsize if dtype.kind == "i" else 0
    return dataclasses.replace(survey, facts=facts)
