"""One conversion from start to end: survey, plan, write, finish, read back, publish."""

import dataclasses
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from iobench.conversion.audience import OWNER, Audience, readers_of
from iobench.conversion.bucket import BucketStaging
from iobench.conversion.codec_trial import try_codecs
from iobench.conversion.comparing import compare, compare_names
from iobench.conversion.destination import check_place, room_needed
from iobench.conversion.fingerprint import Fingerprint, change_in_listing
from iobench.conversion.finishing import Written, finish
from iobench.conversion.losses import lost_metadata, remarks
from iobench.conversion.outcomes import BadItemError, Conversion, Progress, VerificationError, no_progress
from iobench.conversion.plan import Block, Plan
from iobench.conversion.read_back import check_container, check_result, merged
from iobench.conversion.relisting import write_list
from iobench.conversion.settings import Settings
from iobench.conversion.sidecars import compare_sidecars, sidecar_files
from iobench.conversion.staging import Staging
from iobench.conversion.writing import WriteTask, source_checksums, write_blocks
from iobench.core.errors import DamagedError, Error, UnavailableError, blame
from iobench.core.retries import retried
from iobench.core.urls import base_name, join, parent
from iobench.core.version import __version__
from iobench.formats.checksums import checksum
from iobench.reading.source import Source
from iobench.sources import lists
from iobench.sources.converted import ConvertedCatalog, is_listed
from iobench.sources.manifest import SHARD_INDEX, Header, text_column
from iobench.sources.options import SourceOptions
from iobench.storage.base import FileSystem
from iobench.storage.local import LOCAL
from iobench.storage.remote.file_system import UrlFileSystem
from iobench.survey.headers import Headers, read_headers
from iobench.survey.summary import Survey
from iobench.system.workers import Workers

_SURVEY_ITEMS_RANGE = (64, 512)
_LABEL_ENDINGS = (*lists.SUFFIXES, ".parquet", SHARD_INDEX)
_PLANNED_AS_IN = "0.1.0"
"""The release that last changed how the same request and arrays are cut into tasks."""


def without_paths(source: Source, position: int, error: str) -> tuple[str, str]:
    """Return an item's key and its error. Results are passed on, so they do not say where the source lay."""
    key, path = source.catalog.keys[position], source.catalog.origin(position).path
    reason = error.removeprefix(f"{source.catalog.where(position)}: ").removeprefix(f"{path}: ")
    return key, f"{key}: {reason.replace(path, base_name(path))}"


def _files_of_labels(source: Source) -> Iterator[str]:
    """Yield the files that keys and labels may have come from, besides those of the items."""
    fs, catalog = source.fs, source.catalog
    if isinstance(catalog, ConvertedCatalog):
        yield catalog.stored.sidecar or catalog.stored.path
    elif fs.is_remote or not catalog.labels:
        return
    elif fs.is_folder(source.path):
        yield from (file for file in fs.walk(source.path) if file.lower().endswith(_LABEL_ENDINGS))
    elif catalog.listing and catalog.listing.is_kaldi:
        yield from (join(parent(source.path), name) for name, _ in fs.entries(parent(source.path)))


def _could_be_mapped(source: Source, plan: Plan) -> bool:
    """Programs map uncompressed arrays, and not audio."""
    facts = plan.survey.facts
    positions = plan.survey.positions[facts["seekable"] & (facts["sample_rate"] == 0)]
    return any(source.array(position).codec is None for position in positions.tolist())


@dataclass
class Job:
    source: Source
    destination: str
    settings: Settings
    workers: Workers
    skip_bad: bool = False
    restart: bool = False
    progress: Progress = no_progress
    full_bytes: int | None = None
    fs: FileSystem = LOCAL
    """Of the destination."""
    audience: Audience | None = None
    """Who may read the original, if the source is a copy of that."""

    def __post_init__(self) -> None:
        self.source = self.source.as_stored()
        self._arrays = self.source.whole_arrays()
        self._staging = (
            BucketStaging(self.fs, self.destination)
            if isinstance(self.fs, UrlFileSystem)
            else Staging(self.destination, self.settings.target.suffix)
        )
        self._notes: list[str] = []
        self._losses: list[str] = []
        request = {**dataclasses.asdict(self.settings), **vars(self.source.options)}
        del request["storage_options"], request["clip"]
        for name in ("unpack", "kinds", "exclude", "split", "segments"):
            if not request[name]:
                del request[name]  # as in the results from before there was such an option
        self._request = json.loads(json.dumps({**request, "root": None}))  # data may move

    def run(self) -> Conversion:
        started_s = time.perf_counter()
        check_place(self.source, self.destination)
        try:
            header = None if self._staging.is_free() else self._earlier_result()
            if header is None or self._staging.exists():
                header = self._run_locked(header)
            size_bytes, files = self.fs.measure(self.destination)
        except BadItemError as error:
            raise Error(f"{error}\nMend or remove it, or add --skip-bad to leave it out.") from error
        except Exception as error:
            failure = blame(self.destination, error)
            if failure is not error and self._staging.exists():
                raise Error(f"{failure}\nThe same command resumes the conversion.") from error
            raise failure from failure.__cause__
        return Conversion(
            self.destination,
            header.items,
            size_bytes,
            files,
            time.perf_counter() - started_s,
            header.layout,
            self._notes,
            header.skipped,
            header.largest_error,
            header.clipped_values,
            self._losses,
        )

    def _run_locked(self, header: Header | None) -> Header:
        with self._staging.locked() as is_locked:
            try:
                if header is None and self._staging.is_free():
                    if not is_locked:
                        self._note("This file system cannot lock, so nothing keeps a second conversion out.")
                    if not self.fs.is_remote:
                        self._staging.keep_to(self._readers())
                    return self._convert()
                header = header or self._earlier_result()
                self._staging.clear()
                return header
            finally:
                self._staging.end_lease()
                self.workers.abandon()  # while the lock is still held

    def _readers(self) -> Audience:
        if self._is_trial:
            return OWNER
        source = self._arrays
        copied = sidecar_files(source, self.settings.target).values()
        files = itertools.chain(source.files(), copied, _files_of_labels(source))
        return self.audience or readers_of(source.fs, source.path, files)

    def _begin(self, fingerprint: Fingerprint) -> None:
        request = {**self._request, "iobench version": _PLANNED_AS_IN}
        self._note(self._staging.begin(request, fingerprint.contents, self.restart))

    @property
    def _is_trial(self) -> bool:
        return self.full_bytes is not None

    def _note(self, *notes: str | None) -> None:
        for note in filter(None, notes):
            self._notes.append(note)
            if not self._is_trial:  # a trial's notes are not about the user's result
                logging.getLogger("iobench").info("%s", note)

    def _refusal(self, what: str) -> Error:
        return Error(f"{self.destination}: already holds {what}; remove it or choose another destination")

    def _earlier_result(self) -> Header:
        """Running a finished conversion again only checks it: by value, as names and times prove nothing."""
        try:
            stored = Source.open(self.destination, SourceOptions(unpack=False), self.fs)
        except UnavailableError:
            raise
        except Error:
            raise self._refusal("something else") from None
        result = stored.catalog
        if not isinstance(result, ConvertedCatalog) or not result.is_whole:
            raise self._refusal("something else")
        header = result.manifest.header
        if header.request != self._request:
            raise self._refusal("a conversion with other options")
        if problems := merged(check_result(result, self.workers, self.progress)) | check_container(result):
            raise VerificationError(self.destination, problems)
        if (left_out := header.skipped) and not self.skip_bad:
            raise self._refusal(f"a conversion that left out {next(iter(left_out))} with --skip-bad")
        problems = compare(self.source, stored, self.settings.changes, left_out, self.workers, self.progress)
        stored.close()
        problems |= compare_sidecars(self._arrays, result)
        for name, reason in (problems or compare_names(self._arrays, result)).items():
            raise self._refusal(f"a conversion of another source, or of this one as it was ({name} {reason})")
        self._note("It was converted already, and still matches its checksums and the source.")
        return header

    def _convert(self) -> Header:
        source, staging, journal = self._arrays, self._staging, self._staging.journal
        fingerprint = retried(Fingerprint.of, source)
        self._begin(fingerprint)
        earlier = journal.get("stamp")
        is_vouched_for = earlier is not None and Fingerprint(**earlier).vouches_for(fingerprint)
        if not is_vouched_for:
            journal.forget_all("described-")
        survey = self._survey()
        plan = self.plan = Plan(survey, self.settings, self.destination)
        plan.full_bytes = self.full_bytes
        digest = survey.digest()
        if plan.has_other_names:
            digest.append(checksum(text_column(plan.array_names)))
        self._keep_tasks_of("headers", digest)
        sidecars = self._prepare(plan)
        if not is_vouched_for:
            self._forget_outdated(plan)
            journal.put("stamp", dataclasses.asdict(fingerprint))

        written = Written.join(journal.get(f"write-{number}") for number in range(self._write(plan)))
        header = self._header(plan, written, fingerprint)
        self.progress("finishing", 0, 1)
        result = finish(plan, written, staging.folder, header, sidecars)
        self._read_back(result)
        listed = None
        if not self._is_trial:
            self._confirm_source(
                fingerprint,
                lambda: _could_be_mapped(source, plan),
                lambda: self._forget_outdated(plan),
                has_changed=bool(compare_sidecars(source, result)),
            )
            listed = write_list(plan, set(written.bad), staging.folder, self.destination)
        staging.publish()
        self._note(listed)
        return header

    def _keep_tasks_of(self, name: str, digest: list[int]) -> None:
        """Discard the finished tasks if they belong to another plan."""
        if self._staging.journal.get(name) != digest:
            self._staging.discard_tasks()
            self._staging.journal.put(name, digest)

    def _header(self, plan: Plan, written: Written, fingerprint: Fingerprint) -> Header:
        source, survey = self._arrays, plan.survey
        bad = survey.errors | {int(survey.positions[item]): error for item, error in written.bad.items()}
        if bad and (not self.skip_bad or len(bad) == source.count):
            raise (Error if self.skip_bad else BadItemError)(next(iter(bad.values())))
        return Header(
            iobench=__version__,
            request=self._request,
            source=fingerprint.contents,
            pattern=source.options.pattern,
            listed=is_listed(source.path, source.catalog),
            renamed=plan.renames or source.catalog.renamed,
            items=source.count - len(bad),
            layout=plan.describe(),
            skipped=dict(without_paths(source, *entry) for entry in sorted(bad.items())),
            format=self.settings.target.format_name,
            data_bytes=plan.total_bytes - int(plan.sizes_bytes[list(written.bad)].sum()),
            **dataclasses.asdict(written.loss),
        )

    def _prepare(self, plan: Plan) -> dict[str, str]:
        """Choose the codec, say what will be lost and check the room. Return the files to copy."""
        source, journal = self._arrays, self._staging.journal
        if journal.get("codec") is None:
            journal.put("codec", try_codecs(source, plan))
        plan.codec, size_ratio = journal.get("codec")
        sidecars = {} if plan.is_bare else sidecar_files(source, self.settings.target)
        self._losses = list(lost_metadata(plan))
        self._note(*self._losses, *remarks(plan, len(sidecars)))
        needed_bytes = room_needed(self.settings.target, plan.total_bytes * size_ratio)
        self._staging.check_room(needed_bytes, plan.file_count())
        return sidecars

    def _confirm_source(
        self,
        fingerprint: Fingerprint,
        could_be_mapped: Callable[[], bool],
        reads_otherwise: Callable[[], bool],
        *,
        has_changed: bool = False,
    ) -> None:
        """The result has to hold the source as it is now."""
        source, now = self._arrays, retried(Fingerprint.of, self._arrays)
        # With the same inodes, only a write through a mapping can have gone unnoticed.
        is_suspect = now.identity != fingerprint.identity or (
            not fingerprint.is_settled and could_be_mapped()
        )
        if has_changed or now.contents != fingerprint.contents or (is_suspect and reads_otherwise()):
            self._staging.journal.forget("stamp")
            raise Error(f"{source.path}: changed during the conversion; run the command again")
        if change := change_in_listing(source):
            raise Error(
                f"{source.path}: changed during the conversion ({change}); run the command again once it is "
                "complete, or convert a list of its files"
            )

    def _survey(self) -> Survey:
        source, journal = self.settings.changes.applied_to(self._arrays), self._staging.journal
        step = int(np.clip(source.count // 64, *_SURVEY_ITEMS_RANGE))
        parts = {
            f"described-{first}": range(source.count)[first : first + step]
            for first in range(0, source.count, step)
        }
        missing = {name: part for name, part in parts.items() if journal.get(name) is None}
        tolerated = (DamagedError,) if self.skip_bad else ()
        tasks = ((name, (source.take(part), part, tolerated)) for name, part in missing.items())
        try:
            for done, (name, headers) in enumerate(
                self.workers.run(read_headers, tasks), len(parts) - len(missing) + 1
            ):
                journal.put(name, headers)
                self.progress("reading headers", min(done * step, source.count), source.count)
        except DamagedError as error:
            raise BadItemError(str(error)) from error
        return Survey.join(self.source, (Headers(*journal.get(name)) for name in parts))

    def _task(self, plan: Plan, blocks: list[Block]) -> WriteTask:
        items = np.unique(np.concatenate([block.items for block in blocks]))
        source, staging = self._arrays.take(plan.survey.positions[items]), self._staging
        infos = list(map(plan.survey.info, items.tolist()))
        return WriteTask(
            source, items, infos, blocks, staging.folder, self.settings, self.skip_bad, staging.lease
        )

    def _write(self, plan: Plan) -> int:
        """Run the tasks that the journal lacks, and return how many there are in all."""
        journal, count, done_bytes = self._staging.journal, 0, 0

        def tasks() -> Iterator[tuple[tuple[int, int], tuple[WriteTask]]]:
            nonlocal count, done_bytes
            for number, blocks in enumerate(plan.tasks()):
                count, size_bytes = number + 1, sum(block.size_bytes for block in blocks)
                if journal.get(f"write-{number}") is None:
                    yield (number, size_bytes), (self._task(plan, blocks),)
                else:
                    done_bytes += size_bytes

        self.progress("writing", 0, plan.total_bytes)
        for (number, size_bytes), record in self.workers.run(write_blocks, tasks(), plan.total_bytes):
            journal.put(f"write-{number}", record)
            done_bytes += size_bytes
            self.progress("writing", done_bytes, plan.total_bytes)
        return count

    def _forget_outdated(self, plan: Plan) -> bool:
        """Read the source of each finished task again. Say whether any now has other values."""
        journal, done_bytes, found = self._staging.journal, 0, False
        tasks = (
            ((f"write-{number}", sum(block.size_bytes for block in blocks)), (self._task(plan, blocks),))
            for number, blocks in enumerate(plan.tasks() if journal.has_any("write-") else ())
            if journal.get(f"write-{number}") is not None
        )
        for (name, size_bytes), checksums in self.workers.run(source_checksums, tasks):
            if checksums != [check[3] for check in journal.get(name)["checks"]]:
                journal.forget(name)
                found = True
            done_bytes += size_bytes
            self.progress("rereading the source", done_bytes, plan.total_bytes)
        return found

    def _read_back(self, result: ConvertedCatalog) -> None:
        problems = check_result(result, self.workers, self.progress)
        result.close()
        for task in problems:
            self._staging.journal.forget(f"write-{task}")
        if problems:
            error = VerificationError(self.destination, merged(problems))
            raise Error(
                f"{error}\nWhat was written did not read back; the same command writes those parts again."
            )
