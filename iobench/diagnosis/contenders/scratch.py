"""Where trial conversions go, and where a full one would."""

import itertools
import os
import tempfile
from pathlib import Path

from iobench.core.errors import Error
from iobench.sources.conventions import item_id
from iobench.system.limits import is_in_memory


def _is_inside(path: str, folder: str) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def _is_writable(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def same_disk(first: str, second: str) -> bool:
    return os.stat(first).st_dev == os.stat(second).st_dev


def choose_scratch(dataset: str, data_file: str, asked: str | None) -> str | None:
    """Prefer the data's own file system, where a conversion would end up. Never go inside the dataset."""
    if asked:
        if _is_inside(asked, dataset):
            raise Error(f"{asked}: the scratch folder must lie outside the dataset {dataset}")
        if not os.path.exists(asked):
            raise Error(f"{asked}: the scratch folder does not exist")
        if not _is_writable(asked):
            raise Error(f"{asked}: is not a folder that can be written")
        return os.path.abspath(asked)
    places = (tempfile.gettempdir(), os.path.dirname(dataset), os.getcwd(), os.path.expanduser("~"))
    usable = [place for place in places if _is_writable(place) and not _is_inside(place, dataset)]
    beside = [place for place in usable if same_disk(place, data_file)]
    return next(iter(beside or [place for place in usable if not is_in_memory(place)]), None)


def destination_for(dataset: str, scratch: str, suffix: str) -> str:
    """Return a free name: beside the dataset if that is on the disk that was measured."""
    parent, name = os.path.split(dataset)
    if not (_is_writable(parent) and os.stat(parent).st_mode & 0o222 and same_disk(parent, scratch)):
        here = os.getcwd()
        is_fit = _is_writable(here) and same_disk(here, scratch) and not _is_inside(here, dataset)
        parent = here if is_fit and scratch == tempfile.gettempdir() else scratch
    stem = item_id(name) if os.path.isdir(dataset) else os.path.splitext(item_id(name))[0]
    names = (f"{stem}{f'-{number}' * (number > 1)}{suffix}" for number in itertools.count(1))
    return next(path for name in names if not os.path.lexists(path := os.path.join(parent, name)))
