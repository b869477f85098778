"""Ids: what a key says about its sample once the format is taken away. Fields are paired by them."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from iobench.errors import Error
from iobench.formats.registry import suffix_pattern
from iobench.items import Array
from iobench.sources.keys import Keys, Strings

# nnU-Net and nnDetection unpack these members beside their npz, as CASE.npy and CASE_seg.npy.
_CASE_MEMBER = re.compile(r"\.npz/(?:data|(seg))$", re.IGNORECASE)
_MASK_ENDINGS = ("_seg", "/seg")
_TAG_AT_END = re.compile(r"[-_./].*", re.DOTALL)
_TAG_AT_START = re.compile(r".*[-_./]", re.DOTALL)


def item_id(key: str) -> str:
    if member := _CASE_MEMBER.search(key):
        return key[: member.start()] + ("_seg" if member[1] else "")
    return suffix_pattern().sub("", key)


def file_stem(key: str) -> str:
    """Return the id as a path that stays below a folder."""
    parts = (part for part in item_id(key).replace("\\", "/").split("/") if part not in ("", "."))
    return (
        "/".join("__" if part == ".." else part.replace(":", "_").lstrip(".") or "_" for part in parts) or "_"
    )


def unpacked_twins(keys: Strings) -> list[int]:
    """Return the positions of npz members that also lie unpacked beside their archive."""
    if b".npz/" not in keys.blob.lower():
        return []
    unpacked = {item_id(key) for key in keys if key.lower().endswith((".npy", ".b2nd"))}
    return [place for place, key in enumerate(keys) if _CASE_MEMBER.search(key) and item_id(key) in unpacked]


def case_fields(keys: Keys, where: str) -> tuple[list[str], dict[str, Array]] | None:
    """Recognise the cases of an nnU-Net or nnDetection folder: their ids, and each field's positions."""
    if not isinstance(keys, Strings) or not re.search(rb"[_/]seg[.\0]", keys.blob):
        return None
    # The folder of a preprocessed nnU-Net dataset may hold further arrays; only whole pairs are trusted.
    ids = [item_id(key) for key in keys]
    masks = {id[:-4]: place for place, id in enumerate(ids) if id.endswith(_MASK_ENDINGS)}
    images = {
        id.removesuffix("/data"): place for place, id in enumerate(ids) if not id.endswith(_MASK_ENDINGS)
    }
    if 2 * len(masks.keys() & images.keys()) < max(len(images), 1):
        return None
    if len(masks) + len(images) < len(ids):
        raise Error(f"{where}: {_repeated(ids)} is there in two formats; choose one with pattern=")
    if unpaired := masks.keys() ^ images.keys():
        raise Error(
            f"{where}: most cases have an image and a _seg mask, but {_some(unpaired)} has only one of them; "
            "narrow the folder with pattern="
        )
    return list(images), {
        "data": np.array(list(images.values())),
        "seg": np.array([masks[id] for id in images]),
    }


def _repeated(ids: Iterable[str]) -> str:
    return Counter(ids).most_common(1)[0][0]


def _some(ids: Iterable[str]) -> str:
    first, *others = sorted(ids)
    return f"{first!r} (and {len(others):,} more)" if others else repr(first)


def _without_tags(ids: list[str], *, start: bool, end: bool) -> list[str]:
    """Drop what all of a field's ids share, as in `ID-norm-feats` or `mask_ID`."""
    if end and (tag := _TAG_AT_END.search(os.path.commonprefix([id[::-1] for id in ids])[::-1])):
        ids = [id[: -len(tag[0])] for id in ids]
    if start and (tag := _TAG_AT_START.match(os.path.commonprefix(ids))):
        ids = [id[len(tag[0]) :] for id in ids]
    return ids


def pair(fields: Mapping[str, Sequence[str]]) -> tuple[list[str], dict[str, Array]]:
    """Return the first field's ids, and where each field has them. An id that a field lacks is at -1."""
    first, *_ = keys = list(fields.values())
    if all(len(other) == len(first) and (len(first) == 1 or other == first) for other in keys):
        return [item_id(key) for key in first], dict.fromkeys(fields, np.arange(len(first)))
    plain = {name: [item_id(key) for key in field] for name, field in fields.items()}
    attempts = [
        {name: _without_tags(ids, start=start, end=end) for name, ids in plain.items()}
        for start in (False, True)
        for end in (False, True)
    ]
    best = max(attempts, key=lambda ids: len(set.intersection(*map(set, ids.values()))))
    positions = {}
    leading = next(iter(best.values()))
    for name, ids in best.items():
        places = {id: place for place, id in enumerate(ids)}
        if len(places) < len(ids) and ids is not leading:
            raise Error(
                f"field {name!r} has two items with the id {_repeated(ids)!r}; narrow it with pattern="
            )
        positions[name] = (
            np.arange(len(ids)) if ids is leading else np.array([places.get(id, -1) for id in leading])
        )
    return leading, positions
