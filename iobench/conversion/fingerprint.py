"""Telling whether a source is still the one that was converted."""

import itertools
import os
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from iobench.core.errors import DataWarning, blame
from iobench.core.units import format_count
from iobench.formats.checksums import checksum
from iobench.reading.source import Source
from iobench.sources.catalog import Catalog
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.manifest import stored_labels, text_column
from iobench.storage.base import Status
from iobench.system.limits import is_in_memory

# A write through mmap updates a file's time only if the page was clean. After this long, all pages are.
_WRITTEN_BACK_NS = 600 * 10**9
_FILES_AT_ONCE = 512


def _listing_digest(catalog: Catalog) -> bytes:
    columns = [text_column(catalog.keys), *(stored_labels(values)[0] for values in catalog.labels.values())]
    if isinstance(catalog, FileCatalog) and catalog.segments is not None:
        columns.append(catalog.segments)
    return b" ".join(b"%d" % checksum(column) for column in columns)


def change_in_listing(source: Source) -> str | None:
    """List the source again, and say how it differs."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        now = Source.open(source.path, source.options, source.fs).catalog
    if _listing_digest(now) == _listing_digest(source.catalog):
        return None
    if new := [key for key in now.keys if key not in source.catalog.keys]:
        return f"{format_count(len(new), 'item')} arrived, such as {new[0]}"
    return "its items or labels were edited"


def _statuses(source: Source) -> Iterator[tuple[str, Status | None]]:
    fs = source.fs

    def find(file: str) -> Status | None:
        try:
            return fs.find(file)
        except OSError as error:
            raise blame(file, error) from error

    with fs.remembering():
        if fs.is_remote and fs.is_folder(source.path):
            fs.list_below(source.path)
        files = source.files()
        while block := list(itertools.islice(files, _FILES_AT_ONCE)):
            yield from zip(block, fs.concurrency(source.path, "status").each(find, block))


@dataclass(frozen=True)
class Fingerprint:
    contents: str
    """Of the keys, the labels, and each file's size and time. Another source may have the same."""
    identity: str
    """Of each file's inode and time of change, which no tool can copy."""
    is_settled: bool
    """Whether every later write will change the fingerprint."""

    @classmethod
    def of(cls, source: Source) -> "Fingerprint":
        contents, identity = xxhash.xxh3_128(_listing_digest(source.catalog)), xxhash.xxh3_128()
        changed_ns, examples = 0, {}
        for file, status in _statuses(source):
            if status is None:
                contents.update(b"missing")  # the survey reports it
                continue
            contents.update(
                os.fsencode(f"{os.path.basename(file)} {status.size_bytes} {status.modified_ns}\n")
            )
            identity.update(b"%d %d\n" % (status.inode, status.changed_ns))
            changed_ns, examples[status.device] = max(changed_ns, status.changed_ns), file
        is_old = time.time_ns() - changed_ns > _WRITTEN_BACK_NS
        is_settled = is_old and not any(map(is_in_memory, examples.values()))
        return cls(contents.hexdigest(), identity.hexdigest(), is_settled)

    def vouches_for(self, later: "Fingerprint") -> bool:
        """Whether the source is certainly unchanged, so that it need not be read again."""
        return self.is_settled and (self.contents, self.identity) == (later.contents, later.identity)
