"""A conversion to arrays, from the survey of the source to the finished result."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from iobench.conversion.array_result import ArrayResult
from iobench.conversion.codec_trial import try_codecs
from iobench.conversion.destination import room_needed
from iobench.conversion.finishing import Written, finish
from iobench.conversion.losses import lost_metadata, remarks
from iobench.conversion.outcomes import BadItemError, Progress
from iobench.conversion.output import Output, Record, Summary, Task
from iobench.conversion.plan import Block, Plan
from iobench.conversion.relisting import write_list
from iobench.conversion.settings import Changes
from iobench.conversion.sidecars import sidecar_files
from iobench.conversion.staging import SURVEYED, Journal, Staging
from iobench.conversion.writing import WriteTask, source_checksums, write_blocks
from iobench.core.errors import DamagedError
from iobench.formats.checksums import checksum
from iobench.reading.source import Source
from iobench.sources.manifest import Header, text_column
from iobench.sources.options import SourceOptions
from iobench.survey.headers import Headers, read_headers
from iobench.survey.summary import Survey
from iobench.system.workers import Workers

_SURVEY_ITEMS_RANGE = (64, 512)
_ArrayTask = Task[list[Block]]


def survey_all(
    source: Source, changes: Changes, skip_bad: bool, journal: Journal, workers: Workers, progress: Progress
) -> Survey:
    """Read the header of every item, except those that the journal has already."""
    arrays = changes.applied_to(source.whole_arrays())
    count = arrays.count
    step = int(np.clip(count // 64, *_SURVEY_ITEMS_RANGE))
    parts = {f"{SURVEYED}{first}": range(count)[first : first + step] for first in range(0, count, step)}
    missing = {name: part for name, part in parts.items() if journal.get(name) is None}
    tolerated = (DamagedError,) if skip_bad else ()
    tasks = ((name, (arrays.take(part), part, tolerated)) for name, part in missing.items())
    done = len(parts) - len(missing)
    try:
        for name, headers in workers.run(read_headers, tasks):
            journal.put(name, headers)
            done += 1
            progress("reading headers", min(done * step, count), count)
    except DamagedError as error:
        raise BadItemError(str(error)) from error
    return Survey.join(source, (Headers(*journal.get(name)) for name in parts))


class ArrayOutput(Output[list[Block]]):
    plan_key = "headers"

    def __init__(self, source: Source, survey: Survey, plan: Plan, staging: Staging, skip_bad: bool) -> None:
        self._source, self._plan, self._staging, self._skip_bad = source, plan, staging, skip_bad
        self.digest = survey.digest()
        if plan.has_other_names:
            self.digest.append(checksum(text_column(plan.array_names)))
        if staging.journal.get("codec") is None:
            staging.journal.put("codec", try_codecs(source, plan))
        plan.codec, size_ratio = staging.journal.get("codec")
        self._sidecars = {} if plan.is_bare else sidecar_files(source, plan.settings.target)
        self.losses = list(lost_metadata(plan))
        self.remarks = remarks(plan, len(self._sidecars))
        self.total_bytes, self.file_count = plan.total_bytes, plan.file_count()
        self.needed_bytes = room_needed(plan.settings.target, plan.total_bytes * size_ratio)

    def tasks(self) -> Iterator[_ArrayTask]:
        for number, blocks in enumerate(self._plan.tasks()):
            yield Task(number, sum(block.size_bytes for block in blocks), blocks)

    def _for_worker(self, task: _ArrayTask) -> tuple[_ArrayTask, tuple[WriteTask]]:
        plan, staging = self._plan, self._staging
        items = np.unique(np.concatenate([block.items for block in task.part]))
        source = self._source.take(plan.survey.positions[items])
        infos = list(map(plan.survey.info, items.tolist()))
        work = WriteTask(
            source, items, infos, task.part, staging.folder, plan.settings, self._skip_bad, staging.lease
        )
        return task, (work,)

    def reread(self, tasks: Iterable[_ArrayTask], workers: Workers) -> Iterator[tuple[_ArrayTask, list[Any]]]:
        return workers.run(source_checksums, map(self._for_worker, tasks))

    def checksums_in(self, record: Record) -> list[Any]:
        return [check[-1] for check in record["checks"]]

    def write(self, tasks: Iterable[_ArrayTask], workers: Workers) -> Iterator[tuple[_ArrayTask, Record]]:
        return workers.run(write_blocks, map(self._for_worker, tasks), self.total_bytes)

    def collect(self, records: Iterable[Record]) -> Summary:
        plan, survey = self._plan, self._plan.survey
        written = self._written = Written.join(records)
        return Summary(
            layout=plan.describe(),
            data_bytes=plan.total_bytes - int(plan.sizes_bytes[list(written.bad)].sum()),
            bad=survey.errors | {int(survey.positions[item]): error for item, error in written.bad.items()},
            is_renamed=plan.renames or self._source.catalog.renamed,
            loss=written.loss,
        )

    def finish(self, header: Header) -> ArrayResult:
        folder = self._staging.folder
        catalog = finish(self._plan, self._written, folder, header, self._sidecars)
        return ArrayResult(Source(folder.result, SourceOptions(unpack=False), catalog), catalog)

    def could_be_mapped(self) -> bool:
        """Programs map uncompressed arrays, and not audio."""
        survey = self._plan.survey
        positions = survey.positions[survey.facts["seekable"] & (survey.facts["sample_rate"] == 0)]
        return any(self._source.array(position).codec is None for position in positions.tolist())

    def write_list(self, destination: str) -> str | None:
        return write_list(self._plan, set(self._written.bad), self._staging.folder, destination)
