"""The dataset at other sizes: a part of it, or real copies. Links and sparse files would share pages."""

import dataclasses
import math
import os
import shutil
import time

from iobench.diagnosis.contenders.samples import part_of, samples_of
from iobench.reading.source import Source
from iobench.storage.base import as_file, walk_files
from iobench.storage.eviction import evict
from iobench.storage.local import LOCAL

_TIMED_S = 0.5


def copy_files(source: Source, folder: str) -> float:
    """Copy the files behind a source's items to the disk. Return how long that takes one at a time."""
    source, fs = source.whole_arrays(), source.fs
    with fs.remembering():
        paths = sorted(set(source.files()))
    origins = (source.catalog.origin(position).path for position in range(source.count))
    root = os.path.dirname(os.path.commonprefix([*paths, *origins]))  # noqa: RUF071 (keeps ://)

    def copy(path: str) -> None:
        os.makedirs(os.path.dirname(target := folder + path.removeprefix(root.rstrip("/"))), exist_ok=True)
        if local_path := fs.local_path(path):
            shutil.copyfile(local_path, target)
            return
        with open(target, "wb") as stream:
            shutil.copyfileobj(as_file(fs.open(path)), stream, 2**24)

    started_s, timed = time.perf_counter(), 0
    while timed < len(paths) and (timed < 2 or time.perf_counter() - started_s < _TIMED_S):
        copy(paths[timed])
        timed += 1
    each_s = (time.perf_counter() - started_s) / timed
    fs.concurrency(source.path, "copying").each(copy, paths[timed:])
    evict(walk_files(LOCAL, folder))
    return each_s * len(paths)


def open_copies(source: Source, folder: str) -> Source:
    options = source.options
    return Source.open(
        folder,
        dataclasses.replace(
            options,
            pattern=options.dtype and "*",
            root=None,
            column=None if source.catalog.listing else options.column,
            storage_options=None,
        ),
    )


def grown(source: Source, fields: int, factor: float, folder: str) -> Source:
    if factor > 1:
        for number in range(copies := math.ceil(factor)):
            copy_files(source, f"{folder}/{number:04}")
        source, factor = samples_of(open_copies(source, folder)).source, factor / copies
    return part_of(source, fields, factor)
