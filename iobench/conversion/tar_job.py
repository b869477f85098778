"""A conversion to tar shards, and its checks. They compare bytes, where all others compare values."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from iobench.conversion.comparing import MENDED, compare_labels
from iobench.conversion.destination import is_one_tar
from iobench.conversion.fingerprint import Fingerprint
from iobench.conversion.job import Job, without_paths
from iobench.conversion.losses import other_files
from iobench.conversion.outcomes import Progress, VerificationError
from iobench.conversion.settings import Settings
from iobench.conversion.sharding import Original, originals, plan_shards, write_shard
from iobench.core.errors import DamagedError, Error, OutageError, blame
from iobench.core.retries import retried
from iobench.core.urls import join
from iobench.core.version import __version__
from iobench.formats.bundles.tar import add_member, end_tar
from iobench.formats.checksums import checksum, file_checksum
from iobench.reading.source import Source
from iobench.sources import manifest
from iobench.sources.converted import is_listed
from iobench.sources.manifest import SHARD_INDEX, SHARD_MEMBER, Header, Manifest, text_column
from iobench.sources.options import SourceOptions
from iobench.sources.shards import added_to_shards, indexed, shard_index, shard_paths
from iobench.storage.base import FileSystem
from iobench.system.workers import Workers

LAYOUT = "tar, packed"
_TASK_ITEMS = 512


def _checksums(items: Source) -> list[int | str]:
    """A task: of each item's file, or why there is none."""
    files = originals(items, checks_headers=False)
    return [file.checksum() if isinstance(file, Original) else f"cannot be read: {file}" for file in files]


def _check_shard(
    items: Source, name: str, checksum: int, size_bytes: int | None, members: list[int]
) -> dict[str, str]:
    """A task: return what is wrong, by shard and item."""
    try:
        if file_checksum(join(items.path, name), items.fs, size_bytes) == checksum:
            return {}
    except OutageError:
        raise
    except (EOFError, OSError, Error) as error:
        return {f"file {name}": str(blame("cannot be read", error))}
    problems = {f"file {name}": "does not match its checksum"}
    for position, expected in enumerate(members):
        try:
            is_whole = _checksums(items.take([position])) == [expected]
        except Error:
            is_whole = False
        problems |= {} if is_whole else {items.catalog.keys.at(position): "does not match its checksum"}
    return problems


def check_shards(
    fs: FileSystem, path: str, index: Manifest, workers: Workers, progress: Progress
) -> dict[str, str]:
    folder, names = shard_paths(path, index)
    result = Source(folder, SourceOptions(), indexed(fs, path, index))
    shards, members = index.column("shard"), index.column("checksum")
    order, total_bytes = np.argsort(shards, kind="stable"), index.header.data_bytes
    parts = np.split(order, shards[order].searchsorted(np.arange(1, len(names))))
    before_index = None if folder == path else total_bytes
    tasks = (
        (name, (result.take(part), name, checksum, before_index, members[part].tolist()))
        for name, checksum, part in zip(names, index.column("file_hash").tolist(), parts)
    )
    problems: dict[str, str] = {}
    for done, (_, found) in enumerate(workers.run(_check_shard, tasks, total_bytes), 1):
        problems |= found
        progress("verifying", total_bytes * done / len(names), total_bytes)
    return problems


def compare_shards(source: Source, index: Manifest, workers: Workers, progress: Progress) -> dict[str, str]:
    keys, stored, labels = source.catalog.keys, index.strings("keys"), index.labels()
    kept = np.flatnonzero([key not in index.header.skipped for key in keys])
    if stored != [keys.at(position) for position in kept.tolist()]:
        problems = {
            key: "is missing" for key in keys if key not in stored and key not in index.header.skipped
        }
        problems |= {key: "is not in the source" for key in stored if key not in keys}
        return problems or {"the order of the items": "differs"}
    problems = compare_labels(source.catalog.labels.take(kept), labels, index.header.version)
    left_out = source.take(np.setdiff1d(np.arange(len(keys)), kept))
    for key, file in zip(left_out.catalog.keys, originals(left_out, checks_headers=True)):
        if isinstance(file, Original):
            problems[key] = MENDED
    expected = index.column("checksum").tolist()
    tasks = ((at, (source.take(kept[at : at + _TASK_ITEMS]),)) for at in range(0, len(kept), _TASK_ITEMS))
    for done, (first, checksums) in enumerate(workers.run(_checksums, tasks), 1):
        for item, found in enumerate(checksums, first):
            if found != expected[item]:
                problems[stored.at(item)] = found if isinstance(found, str) else "differs"
        progress("comparing", min(done * _TASK_ITEMS, len(kept)), len(kept))
    return problems


def _could_be_mapped(source: Source) -> bool:
    """Going by the first item, as a tar conversion surveys none."""
    with contextlib.suppress(DamagedError):
        array = source.array(0)
        return array.seekable and not (array.info.sample_rate or array.codec)
    return True


class TarJob(Job):
    def _earlier_result(self) -> Header:
        if (index := shard_index(self.fs, self.destination)) is None:
            raise self._refusal("something else")
        if added := added_to_shards(self.fs, self.destination, index):
            raise VerificationError(self.destination, added)
        if index.header.request != self._request:
            raise self._refusal("a conversion with other options")
        if (left_out := index.header.skipped) and not self.skip_bad:
            raise self._refusal(f"a conversion that left out {next(iter(left_out))} with --skip-bad")
        if problems := check_shards(self.fs, self.destination, index, self.workers, self.progress):
            raise VerificationError(self.destination, problems)
        for name, reason in compare_shards(self._arrays, index, self.workers, self.progress).items():
            raise self._refusal(f"a conversion of another source, or of this one as it was ({name} {reason})")
        self._note("It was converted already, and still matches its checksums and the source.")
        return index.header

    def _convert(self) -> Header:
        source, staging, journal = self._arrays, self._staging, self._staging.journal
        fingerprint = retried(Fingerprint.of, source)
        shards, size_bytes = plan_shards(source, self.full_bytes)
        names = [f"shard-{number:06}.tar" for number in range(len(shards))]
        if is_one_tar(self.destination, self.settings.target):
            shards, names = [[position for shard in shards for position in shard]], [""]
        self._begin(fingerprint)
        self._keep_tasks_of("shards", [checksum(np.array(shard, np.int64)) for shard in shards])
        earlier = journal.get("stamp")
        if not (earlier and Fingerprint(**earlier).vouches_for(fingerprint)):
            self._forget_changed(shards)
            journal.put("stamp", dataclasses.asdict(fingerprint))
        self._note(*other_files(source, 0))
        staging.check_room(size_bytes, len(shards))

        def tasks() -> Iterator[tuple[int, tuple[Any, ...]]]:
            for number, (name, positions) in enumerate(zip(names, shards)):
                if journal.get(f"write-{number}") is None:
                    yield number, (source.take(positions), name, staging.folder, staging.lease, self.skip_bad)

        self.progress("writing", 0, size_bytes)
        for done, (number, record) in enumerate(self.workers.run(write_shard, tasks(), size_bytes), 1):
            journal.put(f"write-{number}", record)
            self.progress("writing", size_bytes * done / len(shards), size_bytes)
        index = self._write_index(shards, names, fingerprint)
        if problems := check_shards(self.fs, staging.folder.result, index, self.workers, self.progress):
            journal.forget_all("write-")
            raise Error(
                f"{VerificationError(self.destination, problems)}\nWhat was written did not read back."
            )
        if not self._is_trial:
            self._confirm_source(
                fingerprint, lambda: _could_be_mapped(source), lambda: self._forget_changed(shards)
            )
        staging.publish()
        return index.header

    def _forget_changed(self, shards: list[list[int]]) -> bool:
        """Read the source of each finished shard again. Say whether any now has other bytes."""
        journal, found = self._staging.journal, False
        names = ((f"write-{number}", positions) for number, positions in enumerate(shards))
        tasks = ((name, (self._arrays.take(positions),)) for name, positions in names if journal.get(name))
        for name, checksums in self.workers.run(_checksums, tasks):
            if checksums != [row[-1] for row in journal.get(name)["rows"]]:
                journal.forget(name)
                found = True
        return found

    def _write_index(self, shards: list[list[int]], names: list[str], fingerprint: Fingerprint) -> Manifest:
        source, folder = self._arrays, self._staging.folder
        records = [self._staging.journal.get(f"write-{number}") for number in range(len(shards))]
        rows: list[Any] = [None] * source.count
        bad = {}
        for number, (positions, record) in enumerate(zip(shards, records)):
            for position, row in zip(positions, record.pop("rows")):
                if isinstance(row, str):
                    bad[position] = row
                else:
                    rows[position] = (number, *row)
        if bad and (len(bad) == source.count or not self.skip_bad):
            raise Error(next(iter(bad.values())))
        kept = np.delete(np.arange(source.count), list(bad))
        numbers, members, places, checksums = zip(*filter(None, rows))
        header = Header(
            iobench=__version__,
            request=self._request,
            source=fingerprint.contents,
            pattern=source.options.pattern,
            listed=is_listed(source.path, source.catalog),
            renamed=False,
            items=len(kept),
            layout=LAYOUT,
            skipped=dict(without_paths(source, *entry) for entry in sorted(bad.items())),
            largest_error=0,
            clipped_values=0,
            format=self.settings.target.format_name,
            data_bytes=sum(record["size_bytes"] for record in records),
        )
        columns = {
            "keys": text_column(map(source.catalog.keys.at, kept.tolist())),
            "shard": np.array(numbers, np.int32),
            "names": text_column(members),
            "places": text_column(places),
            "checksum": np.array(checksums, np.uint64),
            "file_names": text_column(names),
            "file_hash": np.array([record["checksum"] for record in records], np.uint64),
        }
        columns = manifest.seal(header, columns, source.catalog, kept)
        np.savez(archive := io.BytesIO(), **columns)  # type: ignore[arg-type]
        if names == [""]:
            with open(path := folder.result, "r+b") as stream:
                stream.truncate(stream.seek(header.data_bytes))
                add_member(stream, SHARD_MEMBER, archive.tell(), [archive.getvalue()])
                end_tar(stream)
        else:
            with (
                folder.creating(path := folder.path(SHARD_INDEX)) as temporary,
                open(temporary, "wb") as file,
            ):
                file.write(archive.getbuffer())
        folder.make_durable([path])
        index = shard_index(self.fs, folder.result)
        assert index is not None
        return index


def job_for(settings: Settings) -> type[Job]:
    return TarJob if settings.target.keeps_bytes else Job
