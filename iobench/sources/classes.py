"""Classes from the names of folders, numbered as ImageFolder numbers those of the training split."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from iobench.core.errors import DamagedError, kind_of
from iobench.core.hints import option
from iobench.core.texts import TEXT
from iobench.core.urls import join, parent, split
from iobench.formats import registry
from iobench.formats.base import FIELD, IMAGES, SAMPLE
from iobench.sources import kinds
from iobench.sources.catalog import Catalog, Skipped
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.splits import TRAIN, are_splits, role_of
from iobench.sources.walking import is_hidden
from iobench.storage.base import FileSystem, Kind

Tree: TypeAlias = dict[str, "Tree"]
Parts: TypeAlias = tuple[str, ...]

_NO_CLASS = -1
_SPLIT_ABOVE = 3
"""How far above the classes a split's folder is looked for, as in `val/images/cat`."""
_PART_OF_A_DATASET = re.compile(
    r"(?<![a-z])(?:(?:jpeg|png)?images(?:t[rs])?|imgs|masks|labels(?:t[rs])?|annotations|trimaps|gtfine|"
    r"leftimg8bit|segmentation(?:s|class|object))(?![a-z])",
    re.IGNORECASE,
)


class _Holder(NamedTuple):
    """A folder whose subfolders may be classes."""

    path: Parts
    classes: set[str]
    role: str | None


def _folders_in(fs: FileSystem, path: str) -> set[str]:
    try:
        entries = dict(fs.entries(path))
    except OSError as error:
        if kind_of(error) is not DamagedError and not isinstance(error, PermissionError):
            raise
        return set()
    return {
        name
        for name, kind in entries.items()
        if not (is_hidden(name) or kinds.is_in_training_output(f"{name}/", IMAGES))
        and (kind is Kind.FOLDER or (kind is Kind.LINK and fs.is_folder(join(path, name))))
    }


def _are_splits(tree: Tree) -> bool:
    return bool(tree) and are_splits(dict.fromkeys(tree, 1))


def _holders(tree: Tree, path: Parts = (), role: str | None = None) -> Iterator[_Holder]:
    """Go down through splits, parts such as `images`, and folders that hold one other."""
    are_parts = any(map(_PART_OF_A_DATASET.search, tree))
    hold_splits = set(map(_are_splits, tree.values()))
    wrap_splits = True in hold_splits and (False in hold_splits or any(map(role_of, tree)))
    if are_parts or wrap_splits or _are_splits(tree) or (len(tree) == 1 and any(tree.values())):
        for name, inner in tree.items():
            yield from _holders(inner, (*path, name), role_of(name) or role)
    elif tree:
        yield _Holder(path, set(tree), role)


def _trained_beside(fs: FileSystem, folder: str, classes: set[str]) -> set[str] | None:
    """Return the classes of the training split beside a folder's own, or `None` if that is out of reach."""
    above, trained = folder, set[str]()
    for _ in range(_SPLIT_ABOVE):
        above, name = split(above)
        if (role := role_of(name)) == TRAIN:
            break
        if role and fs.is_remote:  # nothing outside the location that was named is asked for
            return None if are_splits({name: 1}) else set()
        for other in _folders_in(fs, above) if role else ():
            if role_of(other) == TRAIN:
                trained |= _sharing_a_class(fs, join(above, other), classes, _SPLIT_ABOVE)
    return trained


def _sharing_a_class(fs: FileSystem, folder: str, classes: set[str], depth: int) -> set[str]:
    if not (names := _folders_in(fs, folder)).isdisjoint(classes):
        return names
    wrappers = [name for name in names if depth > 1 and (len(names) == 1 or _PART_OF_A_DATASET.search(name))]
    return set().union(*(_sharing_a_class(fs, join(folder, name), classes, depth - 1) for name in wrappers))


def _folders_of_pictures(catalog: FileCatalog) -> tuple[list[Parts], np.ndarray]:
    """Return the folders, and each item's place among them."""
    paths = catalog.keys if catalog.names is None else catalog.names
    folders: dict[str, int] = {}
    is_picture, places = {}, np.full(len(paths), _NO_CLASS)
    for position, path in enumerate(paths):
        if (suffix := path[path.rfind(".") :]) not in is_picture:
            is_picture[suffix] = getattr(registry.by_any_suffix(suffix), "kind", None) == IMAGES
        if is_picture[suffix]:
            places[position] = folders.setdefault(path.rpartition("/")[0], len(folders))
    return [tuple(folder.split("/")) if folder else () for folder in folders], places


def _numbered(catalog: FileCatalog, holders: list[_Holder]) -> tuple[list[_Holder], list[str], bool]:
    """Return the holders of classes, the classes in their order, and whether that order is sure."""
    fs, trained, others, is_sure = catalog.fs, set[str](), set[str](), True
    on_disk = {holder.path: join(catalog.root, "/".join(holder.path)).rstrip("/") for holder in holders}
    all_names = {
        holder.path: holder.classes | _folders_in(fs, on_disk[holder.path])
        if catalog.names is None and (holder.role or len(holder.classes) > 1)
        else holder.classes
        for holder in holders
    }
    trained = trained.union(*(all_names[holder.path] for holder in holders if holder.role == TRAIN))
    if not trained and catalog.names is None:
        for holder in holders:
            if len(holder.classes) == 1 and role_of(split(on_disk[holder.path])[1]):
                all_names[holder.path] = _folders_in(fs, on_disk[holder.path])
            beside = _trained_beside(fs, on_disk[holder.path], holder.classes)
            trained, is_sure = trained | (beside or set()), is_sure and beside is not None
    # One folder by itself, such as `test/unknown`, is a class only if another split has it.
    known = trained.union(*(names for names in all_names.values() if len(names) > 1))
    holders = [holder for holder in holders if len(known) > 1 and holder.classes <= known]
    others = others.union(*(all_names[holder.path] for holder in holders)) - trained
    return holders, sorted(trained) + sorted(others), is_sure


def add_classes(catalog: FileCatalog, skipped: Skipped) -> list[str]:
    """Add `label` and `class` before any items are left out, and return the names that were added."""
    if catalog.names is None and not any(format.kind == IMAGES for format in catalog.formats):
        return []
    folders, places = _folders_of_pictures(catalog)
    tree: Tree = {}
    for folder in folders:
        branch = tree
        for name in folder:
            branch = branch.setdefault(name, {})
    holders, classes, is_sure = _numbered(catalog, list(_holders(tree)))
    if not holders:
        return []
    paths, number_of = {holder.path for holder in holders}, {name: n for n, name in enumerate(classes)}

    def number(folder: Parts) -> int:
        depths = (depth for depth in range(len(folder)) if folder[:depth] in paths)
        return next((number_of[folder[depth]] for depth in depths), _NO_CLASS)

    numbers = np.array([*map(number, folders), _NO_CLASS])[places]
    texts = [name.encode(errors="replace").decode() for name in itertools.chain(classes, [""])]
    columns = {"label": numbers, "class": np.array(texts, TEXT)[numbers]}
    if not is_sure:
        del columns["label"]
        skipped.labels["label"] = (
            f"the training split numbers the classes; open {parent(catalog.root)}, "
            f"and choose with {option('split')}"
        )
    added = [name for name in columns if name not in catalog.labels]
    catalog.labels.update({name: columns[name] for name in added})
    return added


def drop_unless_all_classed(catalog: Catalog, added: list[str], skipped: Skipped) -> None:
    """Once items have been left out: each of the rest has to be a sample, and lie in a class's folder."""
    labels = catalog.labels
    if not (added := [name for name in added if name in labels]):
        return
    column = labels[added[0]]
    lacking = np.flatnonzero(column == ("" if added[0] == "class" else _NO_CLASS))
    if len(lacking) or (FIELD in labels and len(set(labels[SAMPLE].tolist())) < len(column)):
        for name in added:
            del labels[name]
            if len(lacking):
                key = catalog.keys[int(lacking[0])]
                skipped.labels[name] = (
                    f"{key} is not a picture in a class's folder; leave it out with {option('exclude')}"
                )
