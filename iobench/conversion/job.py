"""One conversion from start to end: survey, plan, write, finish, read back, publish."""

import dataclasses
import json
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.conversion import planning
from iobench.conversion.checking import check_container, check_result, merged
from iobench.conversion.comparing import compare_sidecars
from iobench.conversion.destination import check_place, check_room, is_free, measure
from iobench.conversion.finishing import Written, finish
from iobench.conversion.losses import losses_foreseen
from iobench.conversion.outcomes import BadItemError, Conversion, Progress, VerificationError, no_progress
from iobench.conversion.plan import Plan
from iobench.conversion.settings import Settings
from iobench.conversion.staging import Staging
from iobench.conversion.survey import Survey, survey_items
from iobench.conversion.workers import Workers
from iobench.conversion.writing import WriteTask, write_blocks
from iobench.errors import Error, blame
from iobench.sources.converted import ConvertedCatalog, is_listed
from iobench.sources.options import SourceOptions
from iobench.sources.source import Source
from iobench.version import __version__

_SURVEY_ITEMS_RANGE = (16, 512)


def _without_paths(source: Source, position: int, error: str) -> tuple[str, str]:
    """Return an item's key and its error. Results are passed on, so they do not say where the source lay."""
    key, path = source.catalog.keys[position], source.catalog.origin(position).path
    reason = error.removeprefix(f"{source.catalog.where(position)}: ").removeprefix(f"{path}: ")
    return key, f"{key}: {reason.replace(path, os.path.basename(path))}"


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

    def __post_init__(self) -> None:
        self._arrays = self.source.whole_arrays()
        self._staging = Staging(self.destination, self.settings.target.suffix)
        self._notes: list[str] = []
        request = {**dataclasses.asdict(self.settings), **dataclasses.asdict(self.source.options)}
        self._request = json.loads(json.dumps({**request, "root": None}))  # data may move

    def run(self) -> Conversion:
        started_s = time.perf_counter()
        check_place(self.source.path, self.destination)
        try:
            self._stamp = planning.source_stamp(self._arrays)
            header = None if is_free(self.destination) else self._earlier_result()
            with self._staging.locked():
                try:
                    if header is None and is_free(self.destination):
                        header = self._convert()
                    else:
                        header = header or self._earlier_result()
                        self._staging.clear()
                finally:
                    self.workers.abandon()  # while the lock is still held
            size_bytes, files = measure(self.destination)
        except BadItemError as error:
            raise Error(f"{error}\nMend or remove it, or add --skip-bad to leave it out.") from error
        except Exception as error:
            failure = blame(self.destination, error)
            if failure is not error and self._staging.folder.exists():
                raise Error(f"{failure}\nThe same command resumes the conversion.") from error
            raise failure from failure.__cause__
        return Conversion(
            self.destination,
            header["items"],
            size_bytes,
            files,
            time.perf_counter() - started_s,
            header["layout"],
            self._notes,
            header["skipped"],
            header["largest_error"],
            header["clipped_values"],
        )

    def _note(self, *notes: str | None) -> None:
        for note in filter(None, notes):
            self._notes.append(note)
            if self.full_bytes is None:  # a trial's notes are not about the user's result
                logging.getLogger("iobench").info("%s", note)

    def _earlier_result(self) -> dict[str, Any]:
        """Running a finished conversion again only checks it."""
        try:
            result = Source.open(self.destination, SourceOptions()).catalog
        except Error:
            result = None
        header = result.manifest.header if isinstance(result, ConvertedCatalog) else {}
        if not isinstance(result, ConvertedCatalog) or (header["request"], header["source"]) != (
            self._request,
            self._stamp,
        ):
            what = "a conversion of another source, or with other options" if header else "something else"
            raise Error(f"{self.destination}: already holds {what}; remove it or choose another destination")
        problems = merged(check_result(result, self.workers, self.progress)) | check_container(result)
        result.close()
        if problems := problems | compare_sidecars(self._arrays, result):
            raise VerificationError(self.destination, problems)
        self._note("It was converted already, and still matches its checksums.")
        return header

    def _convert(self) -> dict[str, Any]:
        source, staging, journal = self._arrays, self._staging, self._staging.journal
        request = {**self._request, "iobench version": __version__}  # another one may plan other tasks
        self._note(staging.begin(request, self._stamp, self.restart))
        survey, parts = self._survey()
        plan = planning.make_plan(
            source, survey, self.settings, self.destination, by_rows=self.source.options.rows
        )
        plan.full_bytes = self.full_bytes
        if journal.get("codec") is None:
            journal.put("codec", planning.try_codecs(source, plan))
        plan.codec, size_ratio = journal.get("codec")
        sidecars = {} if plan.is_bare else planning.sidecar_files(source, self.settings.target)
        self._note(*losses_foreseen(source, plan, parts, len(sidecars)))
        used_bytes, used_files = measure(str(staging.folder))
        needed_bytes = plan.total_bytes * size_ratio * self.settings.target.space_factor
        check_room(self.destination, needed_bytes - used_bytes, plan.file_count() - used_files)

        written = Written.join(journal.get(f"write-{number}") for number in range(self._write(plan)))
        bad = {position: error for part in parts for position, error in part["bad"]}
        bad.update({int(survey.positions[item]): error for item, error in written.bad.items()})
        if bad and (not self.skip_bad or len(bad) == source.count):
            raise (Error if self.skip_bad else BadItemError)(next(iter(bad.values())))
        header = {
            "iobench": __version__,
            "request": self._request,
            "source": self._stamp,
            "pattern": source.options.pattern,
            "listed": is_listed(source.path, source.catalog),
            "renamed": plan.renames or source.catalog.renamed,
            "items": source.count - len(bad),
            "layout": plan.describe(),
            "skipped": dict(_without_paths(source, *entry) for entry in sorted(bad.items())),
            **dataclasses.asdict(written.loss),
        }
        self.progress("finishing", 0, 1)
        result = finish(
            plan, written, staging.site, header, source.catalog.labels.take(survey.positions), sidecars
        )
        self._read_back(result)
        if planning.source_stamp(source) != self._stamp:
            raise Error(f"{source.path}: changed during the conversion; run the command again")
        staging.publish()
        return header

    def _survey(self) -> tuple[Survey, list[dict[str, Any]]]:
        source, journal = self._arrays, self._staging.journal
        step = int(np.clip(source.count // 64, *_SURVEY_ITEMS_RANGE))
        firsts = range(0, source.count, step)
        missing = [first for first in firsts if journal.get(f"survey-{first}") is None]
        positions, changes = range(source.count), self.settings.changes
        tasks = (
            (first, (source.take(positions[first : first + step]), first, changes, self.skip_bad))
            for first in missing
        )
        surveyed = self.workers.run(survey_items, tasks)
        for done, (first, part) in enumerate(surveyed, len(firsts) - len(missing) + 1):
            journal.put(f"survey-{first}", part)
            self.progress("reading headers", min(done * step, source.count), source.count)
        parts: list[dict[str, Any]] = []

        def records() -> Iterator[dict[str, Any]]:
            for first in firsts:
                part = journal.get(f"survey-{first}")
                yield part
                parts.append({**part, "rows": None})

        survey = Survey.join(records())
        if not len(survey):
            raise Error(f"{source.path}: none of its items can be read; the first: {parts[0]['bad'][0][1]}")
        return survey, parts

    def _write(self, plan: Plan) -> int:
        """Run the tasks that the journal lacks, and return how many there are in all."""
        journal, count, done_bytes = self._staging.journal, 0, 0

        def tasks() -> Iterator[tuple[tuple[int, int], tuple[WriteTask]]]:
            nonlocal count, done_bytes
            for number, blocks in enumerate(plan.tasks()):
                count, size_bytes = number + 1, sum(block.size_bytes for block in blocks)
                if journal.get(f"write-{number}") is not None:
                    done_bytes += size_bytes
                    continue
                items = np.unique(np.concatenate([block.items for block in blocks]))
                source = self._arrays.take(plan.survey.positions[items])
                infos = list(map(plan.survey.info, items.tolist()))
                task = WriteTask(
                    source, items, infos, blocks, self._staging.site, self.settings, self.skip_bad
                )
                yield (number, size_bytes), (task,)

        self.progress("writing", 0, plan.total_bytes)
        for (number, size_bytes), record in self.workers.run(write_blocks, tasks(), plan.total_bytes):
            journal.put(f"write-{number}", record)
            done_bytes += size_bytes
            self.progress("writing", done_bytes, plan.total_bytes)
        return count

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
