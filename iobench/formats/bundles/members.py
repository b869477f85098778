"""An archive's listing: each member is an item, a label, known not to be data, or unserved."""

import posixpath
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from iobench.formats.base import (
    FIELD,
    HIDDEN,
    SAMPLE,
    Container,
    Format,
    HeaderFormat,
    Listing,
    StoredArray,
    open_in,
)
from iobench.formats.bundles import roles
from iobench.formats.bundles.grouping import Sample, plain_name, samples_of
from iobench.formats.indexed import IndexedFile
from iobench.formats.listings import despite_damage
from iobench.storage.base import Blob
from iobench.storage.parts import OneFile

_UNKNOWN = "is in no format that iobench reads inside an archive"


class Member(NamedTuple):
    name: str
    place: str = ""
    read: Callable[[], bytes] = bytes
    obstacle: str = ""
    """Why it cannot be read."""


def visible_samples(names: list[str], *, is_tar: bool) -> tuple[list[Sample], list[int]]:
    """Return the samples of the members that are not hidden, and those members' positions in `names`."""
    names = list(map(plain_name, names))
    # Ignore the folder that holds all items, which may be hidden itself, such as `.cache/data`.
    folders = {posixpath.dirname(name) for name in names if roles.format_of(name)}
    folder = posixpath.commonpath(folders or [""])
    shown = [at for at, name in enumerate(names) if not roles.is_hidden(name.removeprefix(f"{folder}/"))]
    return samples_of([names[at] for at in shown], is_tar=is_tar), shown


class Archive(IndexedFile):
    is_tar = False

    @abstractmethod
    def members(self) -> Iterator[Member]:
        """Yield all but its folders."""

    @abstractmethod
    def member(self, place: str, path: str) -> Blob: ...

    def _member_of(self, name: str, place: str) -> tuple[Blob, str]:
        length, _, place = place.partition(" ")
        return self.member(place, f"{self.blob.path}/{name[: int(length)]}"), name[int(length) + 1 :]

    def file_at(self, name: str, place: str) -> tuple[Blob, str]:
        return self._member_of(name, place)

    def open_at(self, name: str, place: str) -> StoredArray:
        return self._array_in(*self._member_of(name, place))

    @staticmethod
    def _array_in(blob: Blob, inner: str) -> StoredArray:
        format = roles.format_of(blob.path)
        if isinstance(format, HeaderFormat):
            return format.describe(blob)
        assert format is not None
        opened = open_in(format, OneFile(blob), blob.path)
        return opened.open(inner) if isinstance(opened, Container) else opened

    def scan(self) -> Listing:
        listing, members = Listing(), list(self.members())
        samples, shown = visible_samples([member.name for member in members], is_tar=self.is_tar)
        for position in sorted(set(range(len(members))).difference(shown)):
            listing.skipped[members[position].name] = HIDDEN
        grouped = [
            (
                sample.key,
                {
                    field: members[shown[at]]._replace(name=name)
                    for field, (name, at) in sample.members.items()
                },
            )
            for sample in samples
        ]
        formats = {
            m.name: f for _, fields in grouped for m in fields.values() if (f := roles.format_of(m.name))
        }
        if any(format.kind == "audio" for format in formats.values()):
            for _, fields in grouped:
                if len(fields) == 1 and roles.is_cover(name := next(iter(fields.values())).name):
                    listing.skipped[name] = "the cover of an album"
                    formats.pop(name, None)
        rows: list[tuple[str, str, dict[str, Any]]] = []
        strays: list[tuple[str, str]] = []
        usual: set[str] = set()
        for key, fields in grouped:
            if any(member.name in formats for member in fields.values()):
                items, labels = self._add_sample(fields, formats, listing)
                rows += [(key, field, labels) for field in items]
                usual.update(fields)
            else:
                strays += [(field, m.name) for field, m in fields.items() if m.name not in listing.skipped]
        for field, name in strays:
            if not roles.is_text(name):
                listing.unserved[name] = _UNKNOWN
            elif (
                roles.is_label(name) and not roles.is_note(name) and (field in usual or roles.is_class(name))
            ):
                listing.unserved[name] = "is the label of a sample that has no item"
            else:
                listing.skipped[name] = "neither an item nor the label of one"
        for column in dict.fromkeys(name for _, _, labels in rows for name in labels):
            listing.labels[column] = [labels.get(column) for _, _, labels in rows]
        if len(rows) > len({row[0] for row in rows}) or len({format.kind for format in formats.values()}) > 1:
            listing.labels |= {SAMPLE: tuple(row[0] for row in rows), FIELD: tuple(row[1] for row in rows)}
        return listing

    def _add_sample(
        self, fields: dict[str, Member], formats: dict[str, Format], listing: Listing
    ) -> tuple[list[str], dict[str, Any]]:
        """List a sample's items. Return their fields, and its labels."""
        items, labels, entries = [], {}, {}
        for field, member in fields.items():
            if member.obstacle:
                listing.unserved[member.name] = member.obstacle
            elif member.name in formats:
                inner_names, entries[field] = self._arrays_in(member, formats[member.name], listing)
                for inner in inner_names:
                    listing.names.append(member.name + inner)
                    listing.hints[member.name + inner] = f"{len(member.name)} {member.place}"
                    items.append(field + inner)
            elif roles.is_label(member.name):
                content = member.read()
                try:
                    value = roles.label_in(member.name, content)
                except ValueError:
                    listing.unserved[member.name] = "is a label that is not UTF-8 text or valid JSON"
                    continue
                if isinstance(value, dict):
                    entries[field] = value
                else:
                    labels[field] = value
            elif roles.is_text(member.name):
                listing.skipped[member.name] = "neither an item nor the label of one"
            else:
                listing.unserved[member.name] = _UNKNOWN
        for field in sorted(entries, key=lambda field: (len(field), field)):
            for name, value in entries[field].items():
                is_taken = name in labels or name in (SAMPLE, FIELD)
                labels[f"{field}.{name}" if is_taken else name] = value
        return items, labels

    def _arrays_in(
        self, member: Member, format: Format, listing: Listing
    ) -> tuple[list[str], dict[str, Any]]:
        """Return what each item adds to its member's name, and the labels that the member holds."""
        if format.holds_many:
            with despite_damage():
                blob = self.member(member.place, f"{self.blob.path}/{member.name}")
                if isinstance(opened := open_in(format, OneFile(blob), blob.path), Container):
                    inner = opened.listing()
                    for ours, its in ((listing.skipped, inner.skipped), (listing.unserved, inner.unserved)):
                        ours.update({f"{member.name}/{name}".rstrip("/"): why for name, why in its.items()})
                    labels = {
                        k: v[0] for k, v in inner.labels.items() if inner.names and k not in (SAMPLE, FIELD)
                    }
                    return [array and f"/{array}" for array in inner.names], labels
        return [""], {}
