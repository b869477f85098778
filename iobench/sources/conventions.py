"""How trainers name and arrange their files: nnU-Net's and nnDetection's cases, and the names of masks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from iobench.core.errors import Error
from iobench.core.hints import option
from iobench.core.items import Array
from iobench.core.urls import is_web
from iobench.formats.base import FIELD, MOST_FIELDS, SAMPLE
from iobench.formats.registry import by_any_suffix, suffix_pattern
from iobench.sources.keys import Keys, Strings
from iobench.storage.base import FileSystem

PICKLE_SUFFIX, PICKLE = ".pkl", "a pickle, which is never loaded"
"""Each case's properties lie in one, so a conversion to one file an array copies them."""
# nnU-Net and nnDetection unpack these members beside their npz, as CASE.npy and CASE_seg.npy.
_CASE_MEMBER = re.compile(r"\.npz/(?:data|(seg))$", re.IGNORECASE)
_RAW_CASE = re.compile(r"(|.*/)(imagesTr|labelsTr)/(.+?)(_0\d{3})?")
_MASK_ENDINGS = ("_seg", "/seg")
_MASK_WORD = r"(?:masks?|labels?|segmentations?|ids)"
_TARGET_WORD = r"masks|labels(?:t[rs])?|gt|ground_?truths?|trimaps?|annotations?|depths?|disparity"
_TARGET_FOLDER = re.compile(rf"(?:.*[^a-z])?(?:{_TARGET_WORD})|segs?|segmentation(?:s|class|object)")
_TARGET_NAME = re.compile(rf"(?:.*[^a-z])?(?:{_TARGET_WORD}|mask|label|seg|segmentation|label_?ids)")
_MASK_MARKS = [
    re.compile(mark, re.IGNORECASE)
    for mark in (
        r"(?<![a-z])(?:segs?|gt)$",  # at the end only: `seg_01` is often a segment
        rf"(?:^|/)(?:(?:gt_)?{_MASK_WORD}(?:T[rs])?|segs?|gt)/",
        rf"(?<![a-z]){_MASK_WORD}(?![a-z])[^/]*$",
    )
]


def item_id(key: str, *, with_auxiliary: bool = True) -> str:
    if member := _CASE_MEMBER.search(key):
        return key[: member.start()] + ("_seg" if member[1] else "")
    return suffix_pattern(with_auxiliary=with_auxiliary).sub("", key)


def masks_and_ids(keys: Strings) -> Array:
    """Say which items are named as the masks or ids of the others. A mark on all keys tells nothing."""
    ids, marked = [item_id(key) for key in keys], np.zeros(len(keys), bool)
    for mark in _MASK_MARKS:
        more = marked | np.fromiter((mark.search(id) is not None for id in ids), bool)
        marked = marked if more.all() else more
    return marked


def names_masks(path: str, key: str) -> bool:
    """Whether the last folders of a source, or those of one of its keys, say that it holds masks."""
    folders = "/".join([*path.split("/")[-3:], *key.split("/")[:-1]]).lower()
    return bool(
        re.search(r"(?<![a-z])(?:masks|segs?(?![a-z_])|segmentation|labels|annot|trimap|gt)", folders)
    )


def is_named_as_mask(path: str, key: str, field: str = "") -> bool:
    """Whether an item's own name, its field's or its nearest folder's says so. Those further up may not."""
    *_, folder, name = f"{path}/{item_id(key)}".lower().replace("\\", "/").split("/")
    return bool(_TARGET_FOLDER.fullmatch(folder) or any(map(_TARGET_NAME.fullmatch, (name, field.lower()))))


def unpacked_twins(keys: Strings) -> list[int]:
    """Return the positions of npz members that also lie unpacked beside their archive."""
    if not re.search(rb"\.(?i:npz)/", keys.blob):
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
        raise Error(
            f"{where}: {most_repeated(ids)} is there in two formats; choose one with {option('pattern')}"
        )
    if unpaired := masks.keys() ^ images.keys():
        raise Error(
            f"{where}: most cases have an image and a _seg mask, but {_some(unpaired)} has only one of them; "
            f"narrow the folder with {option('pattern')}"
        )
    return list(images), {
        "data": np.array(list(images.values())),
        "seg": np.array([masks[id] for id in images]),
    }


def member_fields(labels: Mapping[str, Array], where: str) -> tuple[list[str], dict[str, Array]] | None:
    """Group the members with one key, or the tensors of one file. `None` says that each item is a sample."""
    if FIELD not in labels or SAMPLE not in labels:
        return None
    # A field has several items where it is read by rows.
    found = defaultdict[str, dict[str, list[int]]](dict)
    for position, (sample, field) in enumerate(zip(labels[SAMPLE].tolist(), labels[FIELD].tolist())):
        found[sample or f"item {position}"].setdefault(field, []).append(position)
    fields = list(dict.fromkeys(field for held in found.values() for field in held))
    choose = (
        f"choose fields with {option('pattern')}, or leave out fields or samples with {option('exclude')}"
    )
    if all(len(held) == 1 for held in found.values()):
        kinds = {format.kind for field in fields if (format := by_any_suffix(f".{field.partition('/')[0]}"))}
        if len(kinds) > 1:
            raise Error(f"{where}: its samples are of several kinds ({', '.join(sorted(kinds))}); {choose}")
        return None
    if len(fields) > max(MOST_FIELDS, len(found)):
        raise Error(
            f"{where}: has {len(fields):,} arrays such as {fields[0]!r} that could be fields or samples; "
            f"{choose}. For a sample of each, name the one field: Dataset({{'data': source}})"
        )
    if any(held.keys() == {""} for held in found.values()):
        named = ", ".join(filter(None, fields))
        raise Error(f"{where}: some samples are one array, and others have the fields {named}; {choose}")
    for field in fields:
        if lacking := [sample for sample, held in found.items() if field not in held]:
            raise Error(f"{where}: {_some(lacking)} lacks the field {field!r}, which others have; {choose}")
    ids = []
    for sample, held in found.items():
        count, *others = set(map(len, held.values()))
        if others:
            raise Error(f"{where}: the fields of {sample!r} differ in their numbers of rows; {choose}")
        ids += [sample] if count == 1 else [f"{sample}/{row}" for row in range(count)]
    return ids, {field: np.array([p for held in found.values() for p in held[field]]) for field in fields}


def raw_case_fields(keys: Keys) -> tuple[dict[str, str], dict[str, Array]] | None:
    """Recognise imagesTr and labelsTr. Return each field's pattern, and its positions case by case."""
    if not isinstance(keys, Strings) or b"labelsTr/" not in keys.blob:
        return None
    patterns, found = {}, defaultdict[str, dict[str, int]](dict)
    for position, key in enumerate(keys):
        if case := _RAW_CASE.fullmatch(item_id(key)):
            above, folder, name, channel = case[1], case[2], case[3], case[4] or ""
            if folder == "labelsTr":
                name, channel = name + channel, ""
            field = "label" if folder == "labelsTr" else f"image{channel}".removesuffix("_0000")
            pattern = f"{folder}/*{channel}.*" if channel else f"{folder}/*"
            patterns[field] = f"*{pattern}" if above else pattern
            found[field][above + name] = position
    if "label" not in found or len(found) < 2:
        return None
    names = sorted(set.intersection(*map(set, found.values())))
    positions = {field: np.array([found[field][name] for name in names]) for field in sorted(found)}
    return (dict(sorted(patterns.items())), positions) if names else None


def most_repeated(ids: Iterable[str]) -> str:
    return Counter(ids).most_common(1)[0][0]


def _some(ids: Iterable[str]) -> str:
    first, *others = sorted(ids)
    return f"{first!r} (and {len(others):,} more)" if others else repr(first)


def conversion_remarks(fs: FileSystem, folder: str) -> list[str]:
    if is_web(folder) or not any(
        fs.find(f"{folder}/{name}") for name in ("nnUNetPlans.json", "gt_segmentations")
    ):
        return []
    return [
        "nnU-Net needs this folder's JSON files and gt_segmentations as they are. For nnU-Net, "
        "convert only a configuration's folder, such as nnUNetPlans_3d_fullres."
    ]
