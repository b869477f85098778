"""Recognising a dataset's splits by their names, and choosing among them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from iobench.core.errors import Error, UsageError
from iobench.core.hints import option
from iobench.core.items import Array
from iobench.core.texts import TEXT
from iobench.formats import registry
from iobench.sources.catalog import Catalog
from iobench.sources.keys import Strings

ALL, TRAIN = "all", "train"
_ROLES = {
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WORD = re.compile(rf"(?<![a-zA-Z])(?i:({'|'.join(_ROLES)})(?:set)?)(?![a-z]|[A-Z]{{2}})")
_WORD_IN_BYTES = re.compile(rb"(?<![a-z])(?:train|val|dev|test|eval)")
_HUB_SHARD = re.compile(r"(.+?)-\d{5}-of-\d{5}")
_DEEPEST = 6


class NoSplitsError(Error):
    pass


def role_of(name: str) -> str | None:
    """Return `train`, `validation` or `test` for a name such as `train-clean-100` or `val2017`."""
    word = _WORD.search(name)
    return _ROLES[word[1].lower()] if word else None


def _is_shard(part: str) -> bool:
    format = registry.by_any_suffix(part)
    return format is not None and format.is_shard


def _name_in(part: str, *, is_folder: bool) -> str:
    """A folder is named after its split. A file's name also has a number, or what it holds."""
    if is_folder and registry.by_any_suffix(part) is None:
        return part
    if shard := _HUB_SHARD.match(part):
        return shard[1]
    word = _WORD.search(part)
    return word[0] if word else re.split(r"[-_.]", part)[0]


def _other_words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]{2,}", _WORD.sub(" ", name).lower())) or {""}


def are_splits(counts: Mapping[str, int], *, hold_shards: bool = False) -> bool:
    """`counts` has the items under each name. `train` alone among others may be a class of vehicles."""
    roles = {name: role for name in counts if (role := role_of(name))}
    bare = {_ROLES[name.lower()] for name in roles if name.lower() in _ROLES}
    if hold_shards and TRAIN in roles.values() and len(counts) > 1:
        return True
    # `seg_train` and `seg_test` have a word in common, and `bullet_train` and `test_tube` none.
    words = Counter(word for name in roles for word in _other_words(name))
    if not bare and max(words.values(), default=0) < 2:
        return False
    if len(roles) == len(counts):
        return len(set(roles.values())) > 1 or bool(bare)
    is_most = 2 * sum(counts[name] for name in roles) >= sum(counts.values())
    return len(set(roles.values())) > 1 and (is_most or len(bare) > 1)


def _splits_of(keys: Strings) -> Array | None:
    """Find the first depth whose names are splits. Keys in one folder are taken together."""
    if not (words := len(_WORD_IN_BYTES.findall(bytes(keys.blob).lower()))):
        return None
    # Samples are named after splits only if most are. That spares looking at each of their names.
    looks_at_names = 2 * words >= len(keys) or len(keys) < 1000
    numbers: dict[tuple[str, str], int] = {}
    groups = np.empty(len(keys), np.int64)
    for position, key in enumerate(keys):
        folder, _, name = key.rpartition("/")
        last = _name_in(name, is_folder=False) if looks_at_names else ""
        groups[position] = numbers.setdefault((folder, last), len(numbers))
    paths = [(folder.split("/") if folder else [], last) for folder, last in numbers]
    sizes = np.bincount(groups).tolist()
    hold_shards = all(any(map(_is_shard, folders)) for folders, _ in paths)
    for depth in range(_DEEPEST):
        names, counts, are_files = [], Counter[str](), True
        for (folders, last), size in zip(paths, sizes):
            if depth < len(folders):
                names.append(_name_in(folders[depth], is_folder=True))
                are_files &= names[-1] != folders[depth]
            else:
                names.append(last if depth == len(folders) else "")
            counts[names[-1]] += size
        if are_files and len(counts) == 1:
            continue
        if are_files and not hold_shards and 2 * sum(counts[n] for n in counts if role_of(n)) < len(keys):
            continue
        if are_splits(counts, hold_shards=hold_shards):
            texts = [name.encode(errors="replace").decode() for name in names]
            return np.array(texts, TEXT)[groups]
    return None


def add_splits(catalog: Catalog) -> None:
    """Add the label `split`. A list's paths say nothing, as it has chosen its files."""
    if "split" in catalog.labels or catalog.listing or not isinstance(catalog.keys, Strings):
        return
    if (splits := _splits_of(catalog.keys)) is not None:
        catalog.labels["split"] = splits


def names_in(column: Array) -> list[str]:
    return sorted(map(str, set(column.tolist()))) if column.ndim == 1 and column.dtype.kind in "TUO" else []


def of_split(path: str, catalog: Catalog, split: str) -> Catalog:
    """`val` also finds `validation`, and `train` all of `train.100` and `train.360`."""
    if split == ALL:
        return catalog
    if (column := catalog.labels.get("split")) is None:
        own = path.rpartition("/")[2]
        if own == split or role_of(own) == _ROLES.get(split.lower(), ""):
            return catalog
        raise NoSplitsError(f"{path}: has no splits that iobench recognises, so none is called {split!r}")
    texts = np.array(list(map(str, column.tolist())), object)
    names = sorted(set(texts.tolist()))
    wanted = [name for name in names if name.casefold() == split.casefold()]
    wanted = wanted or [name for name in names if role_of(name) == _ROLES.get(split.lower(), "")]
    if not wanted:
        raise Error(f"{path}: has no split {split!r}; it has {_listed(names)}")
    chosen = np.flatnonzero(np.fromiter(map(set(wanted).__contains__, texts), bool))
    return catalog if len(chosen) == len(texts) else catalog.take(chosen)


def refuse_mixed_splits(path: str, column: Array) -> None:
    names = names_in(column)
    roles = {role_of(name) for name in names if name}
    if len(roles) > 1:
        raise UsageError(
            f"{path}: has the splits {_listed(names)}; choose one with {option('split')}, "
            f"or take them together with {option('split', ALL)}"
        )


def _listed(names: Iterable[str]) -> str:
    first, *others = [name for name in names if name] or [""]
    return ", ".join([first, *others[:7], *(["..."] if len(others) > 7 else [])])
