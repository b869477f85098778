"""Which items of several sources belong together: as their lists say, or else by id."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from iobench.core.errors import Error, warn
from iobench.core.items import Array
from iobench.reading.source import Source
from iobench.sources.catalog import Catalog, RowCatalog
from iobench.sources.dialects import SPAN, is_data_path
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.ids import file_stem, pair, shared_id
from iobench.sources.keys import Strings, distinct

_START = re.compile(r"@\d[\d.e+-]*$")


def pair_sources(sources: Mapping[str, Source]) -> tuple[Strings, dict[str, Array]]:
    """Return each sample's id, and its position in each source, which is -1 where that has none."""
    catalogs = {name: source.catalog for name, source in sources.items()}
    rows = {n: c for n, c in catalogs.items() if isinstance(c, RowCatalog) and c.chosen is None}
    if len(rows) == len(sources) and all(len(catalog.ends) > 1 for catalog in rows.values()):
        return _pair_rows(rows, *pair_sources({n: source.whole_arrays() for n, source in sources.items()}))
    names, links = list(sources), {}
    for place, name in enumerate(names):
        for earlier in names[:place]:
            if (partners := _stated_partners(sources[earlier], sources[name])) is not None:
                links[name] = earlier, partners
                break
    ids, positions = pair({name: catalog.keys for name, catalog in catalogs.items()}, links)
    first_keys = np.fromiter(map(hash, catalogs[names[0]].keys), np.int64)
    return distinct(Strings.of(ids), [first_keys]), positions


def _pair_rows(
    catalogs: dict[str, RowCatalog], ids: Strings, arrays: dict[str, Array]
) -> tuple[Strings, dict[str, Array]]:
    """Rows meet within arrays that meet, such as `data` and `label` of each shard."""
    counts = np.diff(next(iter(catalogs.values())).ends, prepend=0)
    rows = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    positions = {}
    for name, catalog in catalogs.items():
        partners = np.repeat(arrays[name], counts)
        places = np.concatenate(([0], catalog.ends[:-1]))[partners] + rows
        positions[name] = np.where((partners >= 0) & (places < catalog.ends[partners]), places, -1)
    return Strings.of(
        f"{id}/{row}" for id, count in zip(ids, counts.tolist()) for row in range(count)
    ), positions


def _stated_partners(first: Source, second: Source) -> Array | None:
    """Return where each of the first's items has its partner in the second, if their lists say so."""
    a, b = first.catalog, second.catalog
    if not a.labels or not b.labels or isinstance(a, RowCatalog) or isinstance(b, RowCatalog):
        return None
    # Each column of a list has the others as its labels.
    is_one_list = first.path == second.path and a.labels.keys() != b.labels.keys()
    if is_one_list and isinstance(a, FileCatalog) and isinstance(b, FileCatalog):
        wanted, held = (np.arange(len(c.keys)) if c.rows is None else c.rows for c in (a, b))
        return _look_up(wanted.tolist(), held.tolist())
    if (partners := _by_crossed_paths(first, second)) is not None:
        return partners
    return _by_id_label(first, second)


def _look_up(wanted: Iterable[Any], held: Iterable[Any]) -> Array:
    places = {value: place for place, value in enumerate(held)}
    return np.array([places.get(value, -1) for value in wanted])


def _other_paths(catalog: Catalog, other: Catalog) -> Sequence[str] | None:
    """Return the label that holds the paths which are `other`'s items."""
    for name, cells in catalog.labels.items():
        if name not in other.labels and cells.dtype.kind == "T" and is_data_path(cells[0]):
            return [SPAN.sub("", cell) for cell in cells]
    return None


def _tails(cells: Sequence[str], keys: Sequence[str]) -> list[list[tuple[str, ...]]]:
    """A key has lost its cell's root, and perhaps its suffix. Return the last parts, which both have."""
    files = [_START.sub("", shared_id(key)) for key in keys]
    sides = [[file_stem(path).split("/") for path in paths] for paths in (cells, files)]
    depth = min(len(parts) for side in sides for parts in side)
    return [[tuple(parts[-depth:]) for parts in side] for side in sides]


def _by_crossed_paths(first: Source, second: Source) -> Array | None:
    """A converted column keeps the list's other columns, so a row is known by all of its cells."""
    a, b = first.catalog, second.catalog
    b_in_a, a_in_b = _other_paths(a, b), _other_paths(b, a)
    if b_in_a is None or a_in_b is None:
        return None
    (b_named, b_own), (a_named, a_own) = _tails(b_in_a, b.keys), _tails(a_in_b, a.keys)
    shared = [name for name in a.labels if name in b.labels]
    wanted = list(zip(a_own, b_named, *(map(str, a.labels[name].tolist()) for name in shared)))
    held = list(zip(a_named, b_own, *(map(str, b.labels[name].tolist()) for name in shared)))
    if wanted == held:
        return np.arange(len(held))
    partners = _look_up(wanted, held)
    if (partners < 0).all():
        warn(f"{first.path} and {second.path} each name partners, but not each other; they are paired by id")
        return None
    if len(set(held)) < len(set(zip(held, b.keys))):
        raise Error(
            f"{first.path} and {second.path} hold different rows of one list, which cannot be told apart; "
            "give the list a column of ids, and convert it again"
        )
    return partners


def _by_id_label(first: Source, second: Source) -> Array | None:
    """Kaldi's lists meet by their utterance ids. Elsewhere an id that is a number may just count rows."""
    wanted, held = (source.catalog.labels.get("id") for source in (first, second))
    if wanted is None or held is None or len(set(held.tolist())) < len(held):
        return None
    is_kaldi = all(source.path.endswith(".scp") for source in (first, second))
    if not is_kaldi and (wanted.dtype.kind != "T" or held.dtype.kind != "T"):
        return None
    partners = _look_up(map(str, wanted.tolist()), map(str, held.tolist()))
    if 2 * (partners >= 0).sum() < len(partners):
        return None
    try:
        by_name = pair({"first": first.catalog.keys, "second": second.catalog.keys})[1]["second"]
    except Error:
        return partners
    if (by_name < 0).any() or np.array_equal(by_name, partners):
        return partners
    if (partners < 0).any():
        return None
    warn(f"{first.path} and {second.path} are paired by their column 'id', though their file names disagree")
    return partners
