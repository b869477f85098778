"""Which members of an archive make up a sample. Where webdataset reads a tar, the samples are its own."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from iobench.formats.base import MOST_FIELDS


@dataclass
class Sample:
    key: str
    """As the members' names start, with `#2` and so on where a key comes again."""
    members: dict[str, tuple[str, int]] = field(default_factory=dict)
    """By field: the member's name with that key, and its position in the archive."""


def plain_name(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _split(name: str, *, at_first_dot: bool) -> tuple[str, str]:
    """Return the key and the field."""
    folder, slash, file = name.rpartition("/")
    if "." not in file:
        return name, ""
    stem, _, rest = file.partition(".") if at_first_dot else file.rpartition(".")
    return folder + slash + stem, rest.lower()


def _keys_end_at_first_dot(names: Sequence[str], *, is_tar: bool) -> bool:
    """True for `a.seg.png` and `b.seg.png`. In `take.1.wav` and `take.2.wav` that dot is in the key."""
    fields = defaultdict[str, set[str]](set)
    for key, name in (_split(name, at_first_dot=True) for name in names):
        fields[key].add(name)
    dotted = Counter(name for held in fields.values() for name in held if "." in name)
    if not dotted or len(dotted) > max(MOST_FIELDS, len(fields)):
        return False
    if any(len({"." in name for name in held}) == 2 for held in fields.values()):
        return True
    name, count = dotted.most_common(1)[0]
    return 2 * count > len(fields) and (not name[0].isdigit() or (is_tar and count > 1))


def _runs(parts: list[tuple[str, str]]) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield the neighbours that share a key, as positions by field."""
    for key, positions in itertools.groupby(range(len(parts)), lambda position: parts[position][0]):
        run: dict[str, int] = {}
        for position in positions:
            if parts[position][1] in run:
                yield key, run
                run = {}
            run[parts[position][1]] = position
        yield key, run


def samples_of(names: Sequence[str], *, is_tar: bool) -> list[Sample]:
    """A folder that was packed in any order has a sample's members apart, so those join where they fit."""
    at_first_dot = _keys_end_at_first_dot(names, is_tar=is_tar)
    parts = [_split(name, at_first_dot=at_first_dot) for name in names]
    taken, samples = {key for key, _ in parts}, []
    latest: dict[str, Sample] = {}
    repeats = defaultdict[str, Iterator[int]](lambda: itertools.count(2))
    for key, run in _runs(parts):
        sample = latest.get(key)
        if sample is None or not sample.members.keys().isdisjoint(run):
            unused = (
                (new for number in repeats[key] if (new := f"{key}#{number}") not in taken) if sample else ()
            )
            sample = latest[key] = Sample(next(iter(unused), key))
            samples.append(sample)
        for name, position in run.items():
            sample.members[name] = sample.key + names[position][len(key) :], position
    return samples
