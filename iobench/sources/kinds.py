"""Which kind of file is the data, in a folder that mixes them."""

from collections import Counter
from collections.abc import Iterable

from iobench.formats import registry
from iobench.formats.base import Format
from iobench.formats.npy.reader import RawFormat

# A shard stands for many items, so a few pictures beside a table do not make the folder ambiguous.
_SHARD_ITEMS, _CLEAR_SHARE = 1000, 0.95


def _names(format: Format) -> set[str]:
    return {format.name, format.kind, *(suffix[1:] for suffix in format.suffixes)}


def parse_kinds(value: str | Iterable[str]) -> str:
    words = value.split(",") if isinstance(value, str) else value
    kinds = sorted({word.strip().lower().lstrip(".") for word in map(str, words)})
    known = {RawFormat.name, "image", *(name for format in registry.formats() for name in _names(format))}
    if not kinds or not known.issuperset(kinds):
        raise ValueError
    return ",".join("images" if kind == "image" else kind for kind in kinds)


def is_among(format: Format, kinds: str) -> bool:
    return not _names(format).isdisjoint(kinds.split(","))


def passed_over(format: Format) -> str:
    return f"another kind of data; kinds={format.kind!r} reads it"


def prevailing(formats: Iterable[Format]) -> str:
    """For a folder that holds only the kinds that give way to all others."""
    files, weights = Counter[str](), Counter[str]()
    for format in formats:
        files[format.kind] += 1
        weights[format.kind] += _SHARD_ITEMS if format.is_shard else 1
    ((kind, weight),) = weights.most_common(1)
    if weight < _CLEAR_SHARE * weights.total():
        held = ", ".join(f"{name} ({count:,})" for name, count in files.most_common())
        raise ValueError(f"holds several kinds of file: {held}; say which is the data with kinds=")
    return kind
