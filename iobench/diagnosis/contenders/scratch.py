"""Where trial conversions go, and where a full one would."""

import contextlib
import itertools
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from iobench.core.errors import Error
from iobench.core.urls import is_url
from iobench.sources.conventions import item_id
from iobench.storage.base import FileSystem
from iobench.storage.local import LOCAL
from iobench.storage.remote.file_system import UrlFileSystem
from iobench.system.limits import is_in_memory
from iobench.system.signals import scratch_folder

_PREFIX = "iobench-scratch-"


def _is_inside(path: str, folder: str) -> bool:
    if is_url(path) or is_url(folder):
        return f"{path}/".startswith(f"{folder}/")
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def _is_writable(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def same_disk(first: str, second: str) -> bool:
    if is_url(first) or is_url(second):
        return is_url(first) and is_url(second)
    return os.stat(first).st_dev == os.stat(second).st_dev


def choose_scratch(dataset: str, data_file: str, asked: str | None) -> str | None:
    """Prefer the data's own file system, where a conversion would end up. Never go inside the dataset."""
    if asked:
        if _is_inside(asked, dataset):
            raise Error(f"{asked}: the scratch folder must lie outside the dataset {dataset}")
        if is_url(asked):
            return asked
        if not os.path.exists(asked):
            raise Error(f"{asked}: the scratch folder does not exist")
        if not _is_writable(asked):
            raise Error(f"{asked}: is not a folder that can be written")
        return os.path.abspath(asked)
    places = (tempfile.gettempdir(), os.path.dirname(dataset), os.getcwd(), os.path.expanduser("~"))
    usable = [place for place in places if _is_writable(place) and not _is_inside(place, dataset)]
    beside = [place for place in usable if same_disk(place, data_file)]
    return next(iter(beside or [place for place in usable if not is_in_memory(place)]), None)


def nearer_place(dataset: str, data_file: str) -> str | None:
    """Return a folder for a local copy, on another disk than the data."""
    places = (tempfile.gettempdir(), "/var/tmp", os.getcwd())
    usable = (place for place in places if _is_writable(place) and not _is_inside(place, dataset))
    return next((place for place in usable if not (same_disk(place, data_file) or is_in_memory(place))), None)


@contextlib.contextmanager
def scratch_in(fs: FileSystem, place: str) -> Iterator[str]:
    if not isinstance(fs, UrlFileSystem):
        with scratch_folder(_PREFIX, place) as folder:
            yield folder
        return
    fs.driver(folder := f"{place}/{_PREFIX}{uuid.uuid4().hex[:8]}")
    try:
        yield folder
    finally:
        fs.remove(fs.files_in(folder))


def destination_for(dataset: str, scratch: str, suffix: str, fs: FileSystem = LOCAL) -> str:
    """Return a free name: beside the dataset if that is on the disk that was measured."""
    parent, name = os.path.split(dataset)
    if is_url(scratch):
        parent = scratch
    elif not (_is_writable(parent) and os.stat(parent).st_mode & 0o222 and same_disk(parent, scratch)):
        here = os.getcwd()
        is_fit = _is_writable(here) and same_disk(here, scratch) and not _is_inside(here, dataset)
        parent = here if is_fit and scratch == tempfile.gettempdir() else scratch
    stem = item_id(name) if os.path.isdir(dataset) else os.path.splitext(item_id(name))[0]
    names = itertools.chain([stem + suffix], (f"{stem}-{number}{suffix}" for number in itertools.count(2)))
    paths = (os.path.join(parent, name) for name in names)
    return next(path for path in paths if not (fs.find(path) or fs.is_link(path)))
