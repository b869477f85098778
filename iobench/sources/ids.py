"""Ids: what a key says about its sample once the format is taken away. Fields are paired by them."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence

import numpy as np

from iobench.core.errors import Error
from iobench.core.hints import option
from iobench.core.items import Array
from iobench.sources.conventions import item_id, most_repeated
from iobench.sources.keys import REPEAT_MARK

_TAG_MARK = re.compile(r"[-_./]")
_REPEAT = re.compile(rf"(.*(?:\.[A-Za-z]\w*|@[\d.]+)){REPEAT_MARK.pattern}")


def shared_id(key: str) -> str:
    """Return the id that the repeats of a list's key have in common. `take#2.wav` is no repeat."""
    id = item_id(key)
    return item_id(repeat[1]) if "#" in id and (repeat := _REPEAT.fullmatch(id)) else id


def is_repeat(key: str) -> bool:
    return shared_id(key) != item_id(key)


def file_stem(key: str) -> str:
    """Return an item's path in a conversion. A picture keeps its suffix, which tells it from its mask."""
    stem = item_id(key, with_auxiliary=False)
    parts = (part for part in stem.replace("\\", "/").split("/") if part not in ("", "."))
    return (
        "/".join("__" if part == ".." else part.replace(":", "_").lstrip(".") or "_" for part in parts) or "_"
    )


def _tags(ids: list[str]) -> list[slice]:
    """Return the ways to drop what all of a field's ids share, as in `ID-norm-feats` or `mask_ID`."""
    start, end = (os.path.commonprefix(texts) for texts in (ids, [id[::-1] for id in ids]))  # noqa: RUF071
    heads = [0, *(mark.end() for mark in _TAG_MARK.finditer(start))]
    tails = [0, *(mark.end() for mark in _TAG_MARK.finditer(end))]
    shortest = min(map(len, ids))
    cuts = sorted(itertools.product(heads, tails), key=sum)
    return [slice(head, -tail or None) for head, tail in cuts if head + tail < shortest] or [slice(None)]


def _best_tag(ids: list[str], tags: list[slice], wanted: set[str]) -> tuple[int, slice]:
    """Return how many wanted ids a field has at most, and the first cut that gives as many."""
    counts = []
    for tag in tags:
        counts.append(len(wanted.intersection([id[tag] for id in ids])))
        if counts[-1] == min(len(wanted), len(ids)):
            break
    return max(counts), tags[counts.index(max(counts))]


def _without_tags(fields: list[list[str]]) -> list[list[str]]:
    """Cut each field's ids as little as lets the most of them meet the first field's."""
    first, *others = fields
    tags = [_tags(ids) for ids in others]
    most = sum(min(len(set(first)), len(ids)) for ids in others)
    best, best_count = [slice(None)] * len(fields), 0
    for tag in _tags(first):
        wanted = {id[tag] for id in first}
        matches = [_best_tag(ids, choices, wanted) for ids, choices in zip(others, tags)]
        count = sum(count for count, _ in matches)
        if count > best_count:
            best, best_count = [tag, *(cut for _, cut in matches)], count
        if count == most:
            break
    return [[id[tag] for id in ids] for ids, tag in zip(fields, best)]


def pair(
    fields: Mapping[str, Sequence[str]], links: Mapping[str, tuple[str, Array]] | None = None
) -> tuple[list[str], dict[str, Array]]:
    """Return the first field's ids, and where each field has them. An id that a field lacks is at -1.

    `links` are the partners that lists state: for a field, an earlier one and where that one's items are.
    """
    first, *_ = keys = list(fields.values())
    in_step = all(len(other) == len(first) and (len(first) == 1 or other == first) for other in keys)
    ids_by_field = [list(map(shared_id, field)) for field in (keys[:1] if in_step else keys)]
    leading, *_ = ids_by_field = ids_by_field * len(keys) if in_step else _without_tags(ids_by_field)
    positions: dict[str, Array] = {}
    for (name, field), ids in zip(fields.items(), ids_by_field):
        if links and name in links:
            earlier, partners = links[name]
            positions[name] = np.where(positions[earlier] < 0, -1, partners[positions[earlier]])
        elif ids is leading:
            positions[name] = np.arange(len(ids))
        else:
            places = {id: place for place, id in enumerate(ids)}
            if len(places) == len(ids):
                positions[name] = np.array([places.get(id, -1) for id in leading])
            elif ids == leading and len(places) == len(ids) - sum(map(is_repeat, field)):
                positions[name] = np.arange(len(ids))  # two lists that repeat the same rows
            else:
                raise Error(
                    f"field {name!r} has two items with the id {most_repeated(ids)!r}; "
                    f"narrow it with {option('pattern')}"
                )
    return leading, positions
