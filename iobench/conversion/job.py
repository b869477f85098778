"""One conversion from start to end: survey, plan, write, finish, read back, publish."""

import dataclasses
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.conversion import planning
from iobench.conversion.checking import check_result, merged
from iobench.conversion.finishing import Written, finish
from iobench.conversion.outcomes import BadItemError, Conversion, Progress, VerificationError, no_progress
from iobench.conversion.plan import Plan
from iobench.conversion.settings import Settings
from iobench.conversion.staging import Staging
from iobench.conversion.survey import Survey, survey_items
from iobench.conversion.workers import Workers
from iobench.conversion.writing import WriteTask, write_blocks
from iobench.errors import Error, blame
from iobench.sources.converted import ConvertedCatalog
from iobench.sources.options import SourceOptions
from iobench.sources.source import Source
from iobench.system.cache import files_below
from iobench.system.limits import free_inodes
from iobench.units import format_bytes
from iobench.version import __version__

_SURVEY_ITEMS_RANGE = (16, 512)
_SPARE_SHARE = 1.02


def check_destination(source: Source, destination: str) -> None:
    real_source, real_destination = os.path.realpath(source.path), os.path.realpath(destination)
    if os.path.join(real_destination, "").startswith(os.path.join(real_source, "")) or real_source.startswith(
        os.path.join(real_destination, "")
    ):
        raise Error(
            f"{destination}: overlaps the source {source.path}, which is never written; choose another place"
        )


def is_free(destination: str) -> bool:
    return not os.path.lexists(destination) or (os.path.isdir(destination) and not os.listdir(destination))


def check_room(destination: str, size_bytes: float, files: int) -> None:
    folder = os.path.dirname(destination)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    free_bytes, inodes = shutil.disk_usage(folder).free, free_inodes(folder)
    if size_bytes * _SPARE_SHARE > free_bytes:
        raise Error(
            f"{destination}: needs about {format_bytes(size_bytes)} of space, and {format_bytes(free_bytes)} is free"
        )
    if inodes is not None and files > inodes:
        raise Error(
            f"{destination}: needs {files:,} more files, and the file system has {inodes:,} inodes free"
        )


def measure(path: str) -> tuple[int, int]:
    sizes = [os.path.getsize(file) for file in files_below(path)]
    return sum(sizes), len(sizes)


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
        self._request = json.loads(json.dumps({**request, "root": None, "iobench version": __version__}))

    def run(self) -> Conversion:
        started_s = time.perf_counter()
        check_destination(self.source, self.destination)
        try:
            self._stamp = planning.source_stamp(self._arrays)
            header = None if is_free(self.destination) else self._earlier_result()
            with self._staging.locked():
                if header is None and is_free(self.destination):
                    header = self._convert()
                else:
                    header = header or self._earlier_result()
                    self._staging.clear()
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
        if problems := check_result(result, self.workers, self.progress):
            raise VerificationError(self.destination, merged(problems))
        self._note("It was converted already, and still matches its checksums.")
        return header

    def _convert(self) -> dict[str, Any]:
        source, staging, journal = self._arrays, self._staging, self._staging.journal
        self._note(staging.begin(self._request, self._stamp, self.restart))
        survey, parts = self._survey()
        plan = planning.make_plan(
            source, survey, self.settings, self.destination, by_rows=self.source.options.rows
        )
        plan.full_bytes = self.full_bytes
        if journal.get("codec") is None:
            journal.put("codec", planning.try_codecs(source, plan))
        plan.codec, size_ratio = journal.get("codec")
        sidecars = {} if plan.is_bare else planning.sidecar_files(source, self.settings)
        self._note(*planning.losses_foreseen(source, plan, parts, len(sidecars)))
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
            "renamed": plan.renames or source.catalog.renamed,
            "items": source.count - len(bad),
            "layout": plan.describe(),
            "skipped": {source.catalog.keys[position]: error for position, error in sorted(bad.items())},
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
        tasks = (
            (
                first,
                (
                    source.take(range(first, min(first + step, source.count))),
                    first,
                    self.settings.changes,
                    self.skip_bad,
                ),
            )
            for first in missing
        )
        for done, (first, part) in enumerate(
            self.workers.run(survey_items, tasks), len(firsts) - len(missing) + 1
        ):
            journal.put(f"survey-{first}", part)
            self.progress("reading headers", min(done * step, source.count), source.count)
        parts = []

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
