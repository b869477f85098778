"""The public functions: they check their arguments and hand over."""

import os
from concurrent.futures import Executor
from typing import Any, Unpack

from iobench.conversion.array_result import ArrayResult
from iobench.conversion.comparing import compare
from iobench.conversion.destination import check_name, suggested_target
from iobench.conversion.estimate import estimate
from iobench.conversion.job import Job
from iobench.conversion.outcomes import Conversion, Progress, Verification, VerificationError, no_progress
from iobench.conversion.settings import Changes, Settings, dtype_name
from iobench.conversion.streams import readable
from iobench.conversion.tar_result import TarResult
from iobench.conversion.tree_result import TreeResult
from iobench.core.crops import Crop, CropLike
from iobench.core.errors import Error, blame
from iobench.core.resizing import SizeLike, parse_size
from iobench.core.texts import column_kind
from iobench.formats.targets import target_name
from iobench.reading.reader import Reader, source_of
from iobench.reading.source import Source
from iobench.sources.options import PathLike, SourceArguments, SourceOptions
from iobench.storage.remote.file_system import UrlFileSystem, locate
from iobench.system.workers import Workers


def convert(
    src: PathLike | Reader,
    dst: PathLike,
    to: str | None = None,
    *,
    crop: CropLike = None,
    cast: Any = None,
    clip: bool = False,
    sample_rate: int | None = None,
    mono: bool = False,
    resize: SizeLike | None = None,
    quality: int | None = None,
    chunks: CropLike = None,
    shards: CropLike = None,
    codec: str | None = None,
    pack: bool | None = None,
    jobs: int | None = None,
    executor: Executor | str | None = None,
    skip_bad: bool = False,
    restart: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Unpack[SourceArguments],
) -> Conversion:
    """Convert a dataset. The result appears at `dst` only once it is complete and has been read back.

    `to` defaults to the format that `dst`'s suffix names, and otherwise to zarr, or with `resize` to images.
    `executor` is any `concurrent.futures.Executor`, or the address of a dask scheduler.
    docs/convert.md has the rest.
    """
    fs, destination = locate(dst, SourceOptions.parse(options).storage_options)
    if isinstance(fs, UrlFileSystem):
        fs.driver(destination)
    elif os.path.isdir(destination):  # noqa: TID251
        destination = fs.real_path(destination)
    settings = Settings(
        target_name(to) if to else suggested_target(destination, is_resized=resize is not None),
        Crop.parse(crop),
        Changes(dtype_name(cast), sample_rate, mono),
        None if chunks is None else Crop.parse(chunks),
        None if shards is None else Crop.parse(shards),
        codec and codec.lower(),
        pack,
        clip,
        None if resize is None else parse_size(resize),
        quality,
    )
    check_name(destination, settings.target)
    workers, report = Workers(jobs, executor), progress or no_progress
    with readable(src, options, destination, report) as (source, audience):
        if dry_run:
            return estimate(source, fs, destination, settings, workers.jobs, skip_bad)
        with workers:
            job = Job(
                source, destination, settings, workers, skip_bad, restart, report, fs=fs, audience=audience
            )
            return job.run()


def verify(
    src: PathLike | Reader,
    dst: PathLike | None = None,
    *,
    jobs: int | None = None,
    executor: Executor | str | None = None,
    progress: Progress | None = None,
    **options: Unpack[SourceArguments],
) -> Verification:
    """Compare `dst` with `src`. Given one path, check that result against its stored checksums.

    Raises an `iobench.Error` whose `problems` names each item that differs.
    """
    report = progress or no_progress
    access = SourceOptions.parse({"storage_options": options.get("storage_options")})
    checked = src if dst is None else dst
    stored = source_of(checked, {}) if isinstance(checked, Reader) else Source.servable_part(checked, access)
    stored = stored.as_stored().whole_arrays()
    fs, path = stored.fs, stored.path
    result = ArrayResult.of(stored) or TarResult.of(fs, path) or TreeResult.of(fs, path)
    if result is None and dst is None:
        raise Error(
            f"{stored.path}: has no stored checksums, as iobench did not write it; give its source too"
        )
    request, left_out = (result.header.request, result.header.skipped) if result else ({}, {})
    notes = [f"Left out as corrupt when it was converted: {key}" for key in left_out]
    problems = {}
    with Workers(jobs, executor) as workers:
        if result:
            try:
                problems = stored.skipped.unserved | result.check(workers, report)
            except Exception as error:
                raise blame(stored.path, error) from error
        if dst is not None:
            described = options if isinstance(src, Reader) else _described_as_before(options, request)
            with readable(src, described, stored.path, report) as (source, _):
                if result:
                    problems |= result.compare(source, workers, report)
                else:
                    problems |= compare(source, stored, Changes(), {}, workers, report)
                notes += [
                    f"The label {name} is stored as text or numbers; convert again to keep its type."
                    for name, labels in source.catalog.labels.items()
                    if column_kind(labels) != column_kind(stored.catalog.labels.get(name, labels))
                ]
    if problems:
        raise VerificationError(stored.path, problems)
    return Verification(stored.count, result.header.data_bytes if result else 0, notes)


def _described_as_before(options: SourceArguments, request: dict[str, Any]) -> Any:
    """The source options of the conversion apply unless others are given."""
    earlier = {name: request[name] for name in SourceArguments.__annotations__ if name in request}
    given = SourceOptions.parse(options)
    return {**earlier, **given.given(), "root": given.root, "storage_options": given.storage_options}
