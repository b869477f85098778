"""Which items of several sources belong together: as their lists say, or else by id."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from iobench.core.errors import Error
from iobench.core.hints import option
from iobench.core.items import Array
from iobench.core.texts import column_kind
from iobench.reading.source import Source
from iobench.sources.catalog import Catalog, RowCatalog
from iobench.sources.conventions import item_id
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.ids import file_stem, pair, shared_id
from iobench.sources.keys import Strings, distinct
from iobench.sources.labels import paths_in
from iobench.sources.segment_columns import ASIDE
from iobench.sources.segments import has_times
from iobench.sources.times import own_words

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
    _check(sources, positions, links.keys())
    first_keys = np.fromiter(map(hash, catalogs[names[0]].keys), np.int64)
    return distinct(Strings.of(ids), [first_keys]), positions


def _is_auxiliary(catalog: Catalog) -> bool:
    return isinstance(catalog, FileCatalog) and any(format.is_auxiliary for format in catalog.formats)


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
    if a.listing and b.listing and is_one_list(a, b):
        return _look_up(a.listing.rows.tolist(), b.listing.rows.tolist())
    if (partners := _by_crossed_paths(first, second)) is not None:
        return partners
    return _by_id_label(first, second)


def is_one_list(a: Catalog, b: Catalog) -> bool:
    if a.listing is None or b.listing is None:
        return False
    return a.listing.digest == b.listing.digest and a.listing.column != b.listing.column


def _look_up(wanted: Iterable[Any], held: Iterable[Any]) -> Array:
    places = {value: place for place, value in enumerate(held)}
    return np.array([places.get(value, -1) for value in wanted])


def _other_paths(catalog: Catalog, other: Catalog) -> Sequence[str] | None:
    """Return the label that holds the paths which are `other`'s items."""
    for name, cells in catalog.labels.items():
        if name not in other.labels and (paths := paths_in(cells, any_kind=_is_auxiliary(other))):
            return list(paths)
    return None


def _tails(cells: Sequence[str], keys: Sequence[str]) -> list[list[tuple[str, ...]]]:
    """A key has lost its cell's root, and perhaps its suffix. Return the last parts, which both have."""
    files = [_START.sub("", shared_id(key)) for key in keys]
    sides = [[file_stem(item_id(path)).split("/") for path in paths] for paths in (cells, files)]
    depth = min(len(parts) for side in sides for parts in side)
    return [[tuple(parts[-depth:]) for parts in side] for side in sides]


def _by_crossed_paths(first: Source, second: Source) -> Array | None:
    """Where a list was edited, or a conversion kept no rows, a row is still known by all of its cells."""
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
    if wanted is None or held is None or len(set(map(str, held.tolist()))) < len(held):
        return None
    catalogs = first.catalog, second.catalog
    # A conversion that kept no listing shows a Kaldi list by its having ids alone.
    is_kaldi = all(c.listing.is_kaldi if c.listing else list(c.labels) == ["id"] for c in catalogs)
    if not is_kaldi and (column_kind(wanted) != "T" or column_kind(held) != "T"):
        return None
    partners = _look_up(map(str, wanted.tolist()), map(str, held.tolist()))
    if 2 * (partners >= 0).sum() < len(partners):
        return None
    if is_kaldi and (partners >= 0).all():
        return partners
    try:
        by_name = pair({"first": first.catalog.keys, "second": second.catalog.keys})[1]["second"]
    except Error:
        return partners
    if (by_name < 0).any() or np.array_equal(by_name, partners):
        return partners
    if (partners < 0).any():
        return None
    raise Error(
        f"{first.path} and {second.path} pair in one way by their columns 'id', and in another by their file "
        "names; name each row's two files in one list, or rename one of the columns to pair by file name"
    )


def _check(sources: Mapping[str, Source], positions: dict[str, Array], linked: Collection[str]) -> None:
    """However the pairs were found, refuse them if a list says otherwise."""
    is_whole = np.all([places >= 0 for places in positions.values()], axis=0)
    fields = {n: (s, positions[n][is_whole]) for n, s in sources.items() if not s.options.rows}
    for (one, (a, in_a)), (other, (b, in_b)) in itertools.combinations(fields.items(), 2):
        if len(in_a) and not is_one_list(a.catalog, b.catalog):
            if other not in linked and one not in linked:
                _check_starts(a, in_a, b, in_b)
            _check_labels(a, in_a, b, in_b)
    for b, in_b in fields.values():
        others = [(a, in_a) for a, in_a in fields.values() if a is not b]
        if not any(is_one_list(a.catalog, b.catalog) for a, _ in others):
            _check_paths(others, b, in_b)


def _disagree(a: Source, row: int, column: str, b: Source, partner: int) -> Error:
    return Error(
        f"{a.path}: {a.catalog.keys[row]!r} would be paired with {b.catalog.keys[partner]!r} of {b.path}, "
        f"though its {column!r} is {str(a.catalog.labels[column][row])!r}; to pair as a list says, open each "
        f"of its columns of paths with {option('column')}, or call the ids of both lists 'id'"
    )


def _check_labels(a: Source, in_a: Array, b: Source, in_b: Array) -> None:
    """A column that both lists have, and that tells the rows apart, is an id whatever it is called."""
    for name, wanted in a.catalog.labels.items():
        held = b.catalog.labels.get(name)
        is_id = held is not None and (
            column_kind(held) == "T" or (held.dtype.kind in "iuf" and name.endswith("_id"))
        )
        if not is_id or held.dtype != wanted.dtype or held.ndim + wanted.ndim > 2:
            continue
        if column_kind(held) != column_kind(wanted):  # under numpy 1, texts have the dtype of any object
            continue
        if len(wrong := np.flatnonzero(wanted[in_a] != held[in_b])) and len(set(held.tolist())) == len(held):
            for sample in wrong[_look_up(wanted[in_a[wrong]].tolist(), held.tolist()) >= 0][:1]:
                raise _disagree(a, in_a[sample], name, b, in_b[sample])


def _check_paths(others: list[tuple[Source, Array]], b: Source, in_b: Array) -> None:
    """Of the columns that name `b`'s files most fully, one has to name those that were paired."""
    columns = [
        (a, in_a, name, [path and file_stem(item_id(path)) for path in paths])
        for a, in_a in others
        for name, cells in a.catalog.labels.items()
        if not own_words(name) & ASIDE and (paths := paths_in(cells[in_a], any_kind=_is_auxiliary(b.catalog)))
    ]
    root = b.catalog.root if isinstance(b.catalog, FileCatalog) else ""
    files = [file_stem(f"{root}/{_START.sub('', shared_id(key))}") for key in b.catalog.keys if columns]
    for depth in (3, 2, 1):
        held, faults = [tuple(file.split("/")[-depth:]) for file in files], []
        known = set(held)
        for a, in_a, name, stems in columns:
            wanted = [tuple(stem.split("/")[-depth:]) for stem in stems]
            if not known.isdisjoint(wanted):
                wrong = (n for n, place in enumerate(in_b.tolist()) if stems[n] and wanted[n] != held[place])
                if (sample := next(wrong, None)) is None:
                    return
                faults.append((a, in_a[sample], name, b, in_b[sample]))
        if faults:
            raise _disagree(*faults[0])


def _check_starts(a: Source, in_a: Array, b: Source, in_b: Array) -> None:
    """An id may join a segment with a file that was cut from it, but a file's name means the same time."""
    if not (has_times(a.catalog.segments) or has_times(b.catalog.segments)):
        return
    for one, other in zip(map(a.catalog.keys.at, in_a.tolist()), map(b.catalog.keys.at, in_b.tolist())):
        if _START.findall(shared_id(one)) != _START.findall(shared_id(other)):
            raise Error(
                f"{a.path}: {one!r} and its partner {other!r} of {b.path} are not the same segment of their "
                "files; give both the same times"
            )
