"""One conversion from start to end: lock, fingerprint, plan, write, finish, read back, confirm, publish."""

import dataclasses
import json
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from iobench.conversion.array_output import ArrayOutput, survey_all
from iobench.conversion.array_result import ArrayResult
from iobench.conversion.audience import OWNER, Audience, readers_of_source
from iobench.conversion.bucket import BucketStaging
from iobench.conversion.destination import check_place, is_one_tar
from iobench.conversion.fingerprint import Fingerprint, change_in_listing
from iobench.conversion.outcomes import BadItemError, Conversion, Progress, VerificationError, no_progress
from iobench.conversion.output import Output, Result, Summary, Task, merged
from iobench.conversion.plan import Plan
from iobench.conversion.settings import Settings
from iobench.conversion.staging import FINGERPRINT, SURVEYED, WRITTEN, Staging
from iobench.conversion.tar_output import TarOutput
from iobench.conversion.tar_result import TarResult
from iobench.conversion.tree_output import TreeOutput
from iobench.conversion.tree_result import TreeResult
from iobench.core.errors import Error, blame
from iobench.core.retries import retried
from iobench.core.stages import REREADING, WRITING
from iobench.core.urls import base_name
from iobench.core.version import __version__
from iobench.formats.targets import TREE_TARGET
from iobench.reading.source import Source
from iobench.sources.converted import is_listed
from iobench.sources.manifest import Header
from iobench.storage.base import FileSystem, measure_tree
from iobench.storage.local import LOCAL
from iobench.storage.remote.file_system import UrlFileSystem
from iobench.system.workers import Workers

_PLANNED_AS_IN = "0.1.0"
"""The last release that changed how work is split into tasks. Older unfinished work is not resumed."""


def _request(source: Source, settings: Settings) -> dict[str, Any]:
    """Return, as plain JSON, the options by which two conversions count as the same."""
    request = {**dataclasses.asdict(settings), **vars(source.options)}
    del request["storage_options"], request["clip"]
    request["quality"] = settings.shrinking and settings.shrinking.quality
    for name in ("unpack", "kinds", "exclude", "split", "segments", "resize", "quality"):
        if not request[name]:
            del request[name]  # results that predate the option must still match
    request["root"] = None  # the data may move
    return dict(json.loads(json.dumps(request)))


def _without_paths(source: Source, position: int, error: str) -> tuple[str, str]:
    """Return an item's key and its error. Results get shared, so they do not reveal the source's path."""
    key, path = source.catalog.keys[position], source.catalog.origin(position).path
    reason = error.removeprefix(f"{source.catalog.where(position)}: ").removeprefix(f"{path}: ")
    return key, f"{key}: {reason.replace(path, base_name(path))}"


def _journal_key(task_number: int) -> str:
    return f"{WRITTEN}{task_number}"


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
    """For a trial on a sample: the size of the whole dataset, whose layout the sample gets."""
    fs: FileSystem = LOCAL
    """Of the destination."""
    audience: Audience | None = None
    """Who may read the original, if the source is a copy of that."""
    output: Output[Any] = dataclasses.field(init=False, repr=False)
    """Set once the conversion is planned."""
    reads_twice: bool = dataclasses.field(init=False, default=False)
    """Set then too: whether the source may have changed unseen, and so is read again at the end."""

    def __post_init__(self) -> None:
        self.source = self.source.as_stored()
        self._arrays = self.source.whole_arrays()
        self._staging = (
            BucketStaging(self.fs, self.destination)
            if isinstance(self.fs, UrlFileSystem)
            else Staging(self.destination, self.settings.target.suffix)
        )
        self._journal = self._staging.journal
        self._request = _request(self.source, self.settings)
        self._is_trial = self.full_bytes is not None
        self._notes: list[str] = []
        self._losses: list[str] = []

    def run(self) -> Conversion:
        started_s = time.perf_counter()
        check_place(self.source, self.destination)
        try:
            result = None if self._staging.is_free() else self._earlier_result()
            is_new = result is None
            if is_new or self._staging.exists():
                result = self._run_locked(result)
            assert result is not None
            size_bytes, files = measure_tree(self.fs, self.destination)
        except BadItemError as error:
            raise Error(str(error)).advising(
                "Mend or remove it, or add --skip-bad to leave it out."
            ) from error
        except Exception as error:
            failure = blame(self.destination, error)
            if failure is not error and self._staging.exists():
                raise Error(str(failure)).advising("The same command resumes the conversion.") from error
            raise failure from failure.__cause__
        header = result.header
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
            result.is_packed,
            header.mean_distance,
            is_new,
        )

    def _run_locked(self, result: Result | None) -> Result:
        with self._staging.locked() as is_locked:
            try:
                if result is None and self._staging.is_free():
                    if not is_locked:
                        self._note("This file system cannot lock, so nothing keeps a second conversion out.")
                    if not self.fs.is_remote:
                        self._staging.keep_to(self._readers())
                    return self._convert()
                # The result is there already, and only a staging folder is left to remove.
                result = result or self._earlier_result()
                self._staging.clear()
                return result
            finally:
                self._staging.end_lease()
                self.workers.abandon()  # while the lock is still held

    def _convert(self) -> Result:
        journal = self._journal
        fingerprint = retried(Fingerprint.of, self._arrays)
        request = {**self._request, "iobench version": _PLANNED_AS_IN}
        self._note(self._staging.begin(request, fingerprint.contents, self.restart))
        earlier = journal.get(FINGERPRINT)
        is_unchanged = earlier is not None and Fingerprint(**earlier).vouches_for(fingerprint)
        if not is_unchanged:
            journal.forget_all(SURVEYED)

        output = self.output = self._plan()
        self.reads_twice = not fingerprint.is_settled and output.could_be_mapped()
        if journal.get(output.plan_key) != output.digest:
            self._staging.discard_tasks()
            journal.put(output.plan_key, output.digest)
        self._losses = output.losses
        self._note(*output.losses, *output.remarks)
        self._staging.check_room(output.needed_bytes, output.file_count)
        if not is_unchanged:
            self._forget_outdated_tasks()
            journal.put(FINGERPRINT, dataclasses.asdict(fingerprint))

        task_count = self._write()
        summary = output.collect(journal.get(_journal_key(number)) for number in range(task_count))
        header = self._header(summary, fingerprint)
        self._losses = [*self._losses, *summary.losses]
        self._note(*summary.losses, *summary.remarks)
        self.progress("finishing", 0, 1)
        result = output.finish(header)
        self._read_back(result)
        list_note = None
        if not self._is_trial:
            self._confirm_source(fingerprint, result)
            list_note = output.write_list(self.destination)
        self._staging.publish()
        self._note(list_note)
        return result

    def _plan(self) -> Output[Any]:
        settings, staging = self.settings, self._staging
        if settings.target is TREE_TARGET:
            return TreeOutput(self._arrays, settings, staging, self.skip_bad, is_trial=self._is_trial)
        if settings.target.keeps_bytes:
            is_one = is_one_tar(self.destination, settings.target)
            return TarOutput(
                self._arrays, settings.shrinking, staging, self.skip_bad, self.full_bytes, is_one_tar=is_one
            )
        survey = survey_all(
            self.source, settings.changes, self.skip_bad, self._journal, self.workers, self.progress
        )
        plan = Plan(survey, settings, self.destination, self.full_bytes)
        return ArrayOutput(self._arrays, survey, plan, staging, self.skip_bad)

    def _is_written(self, task: Task[Any]) -> bool:
        return self._journal.get(_journal_key(task.number)) is not None

    def _write(self) -> int:
        """Run the tasks that the journal lacks, and return how many there are in all."""
        count, done_bytes, total_bytes = 0, 0, self.output.total_bytes

        def missing() -> Iterator[Task[Any]]:
            nonlocal count, done_bytes
            for task in self.output.tasks():
                count += 1
                if self._is_written(task):
                    done_bytes += task.size_bytes
                else:
                    yield task

        self.progress(WRITING, 0, total_bytes)
        for task, record in self.output.write(missing(), self.workers):
            self._journal.put(_journal_key(task.number), record)
            done_bytes += task.size_bytes
            self.progress(WRITING, done_bytes, total_bytes)
        return count

    def _forget_outdated_tasks(self) -> bool:
        """Read the source of each finished task again. Return whether any of it has changed."""
        if not self._journal.has_any(WRITTEN):
            return False
        output, done_bytes, has_changed = self.output, 0, False
        for task, checksums in output.reread(filter(self._is_written, output.tasks()), self.workers):
            key = _journal_key(task.number)
            if checksums != output.checksums_in(self._journal.get(key)):
                self._journal.forget(key)
                has_changed = True
            done_bytes += task.size_bytes
            self.progress(REREADING, done_bytes, output.total_bytes)
        return has_changed

    def _header(self, summary: Summary, fingerprint: Fingerprint) -> Header:
        source, bad = self._arrays, summary.bad
        if bad and not self.skip_bad:
            raise BadItemError(next(iter(bad.values())))
        if bad and len(bad) == source.count:
            raise Error(next(iter(bad.values())))
        return Header(
            iobench=__version__,
            request=self._request,
            source=fingerprint.contents,
            pattern=source.options.pattern,
            listed=is_listed(source.path, source.catalog),
            renamed=summary.is_renamed,
            items=source.count - len(bad),
            layout=summary.layout,
            skipped=dict(_without_paths(source, *entry) for entry in sorted(bad.items())),
            format=self.settings.target.format_name,
            data_bytes=summary.data_bytes,
            **dataclasses.asdict(summary.loss),
        )

    def _read_back(self, result: Result) -> None:
        problems = result.read_back(self.workers, self.progress)
        for task_number in problems:
            self._journal.forget(_journal_key(task_number))
        if problems:
            error = VerificationError(self.destination, merged(problems))
            raise Error(str(error)).advising(
                "What was written did not read back; the same command writes those parts again."
            )

    def _confirm_source(self, before: Fingerprint, result: Result) -> None:
        """Refuse to publish a result whose source changed while it was written."""
        source = self._arrays
        if result.compare_sidecars(source) or self._has_changed_since(before):
            self._journal.forget(FINGERPRINT)
            raise Error(f"{source.path}: changed during the conversion; run the command again")
        if change := change_in_listing(source):
            raise Error(
                f"{source.path}: changed during the conversion ({change}); run the command again once it is "
                "complete, or convert a list of its files"
            )

    def _has_changed_since(self, before: Fingerprint) -> bool:
        now = retried(Fingerprint.of, self._arrays)
        if now.contents != before.contents:
            return True
        # Sizes and times stay the same if a file is swapped for a look-alike, or written through mmap.
        if now.identity != before.identity or self.reads_twice:
            return self._forget_outdated_tasks()
        return False

    def _earlier_result(self) -> Result:
        """Running a finished conversion again only checks it: by value, as names and times prove nothing."""
        kind = TarResult if self.settings.target.keeps_bytes else ArrayResult
        result = TreeResult.of(self.fs, self.destination) or kind.open(self.fs, self.destination)
        if result is None:
            raise self._refusal("something else")
        if result.header.request != self._request:
            raise self._refusal("a conversion with other options")
        if problems := result.check(self.workers, self.progress):
            raise VerificationError(self.destination, problems)
        if (left_out := result.header.skipped) and not self.skip_bad:
            raise self._refusal(f"a conversion that left out {next(iter(left_out))} with --skip-bad")
        problems = result.compare(self.source, self.workers, self.progress)
        for name, reason in (problems or result.compare_names(self._arrays)).items():
            raise self._refusal(f"a conversion of another source, or of this one as it was ({name} {reason})")
        self._note("It was converted already, and still matches its checksums and the source.")
        return result

    def _refusal(self, what: str) -> Error:
        return Error(f"{self.destination}: already holds {what}; remove it or choose another destination")

    def _readers(self) -> Audience:
        if self._is_trial:
            return OWNER
        return self.audience or readers_of_source(self._arrays, self.settings.target)

    def _note(self, *notes: str | None) -> None:
        for note in filter(None, notes):
            self._notes.append(note)
            if not self._is_trial:  # a trial's notes are not about the user's result
                logging.getLogger("iobench").info("%s", note)
