"""Labels from the names of folders: splits, and classes as torchvision's ImageFolder numbers them."""

import re

import numpy as np

from iobench.formats import registry
from iobench.formats.base import FIELD, IMAGES
from iobench.sources.file_catalog import FileCatalog

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_PROBES = 16


def _split_of(file: str) -> str:
    """`datasets` saves `train/data-0.arrow`, and the Hub holds `data/train-0.parquet`."""
    *folders, name = file.split("/")
    return next((part for part in (*folders, re.split(r"[-_.]", name)[0]) if part.lower() in _SPLITS), "")


def add_splits(catalog: FileCatalog) -> None:
    """Add `split` where shards are named after several."""
    if "split" in catalog.labels or not all(format.is_shard for format in catalog.formats):
        return
    splits = {file: _split_of(file) for file in set(catalog.files)}
    if len(names := sorted(set(splits.values()))) > 1 and all(names):
        catalog.labels["split"] = np.array([splits[file] for file in catalog.files], np.dtypes.StringDType())


def add_classes(catalog: FileCatalog) -> None:
    """Add `label` and `class`, and `split` where the classes lie in folders such as `train`."""
    paths = catalog.keys if catalog.names is None else catalog.names
    formats = (registry.by_any_suffix(paths.at(at)) for at in range(0, len(paths), len(paths) // _PROBES + 1))
    if (
        not len(paths)
        or not all(format and format.kind == IMAGES for format in formats)
        or FIELD in catalog.labels
    ):
        return
    numbers: dict[str, int] = {}
    places = np.fromiter(
        (numbers.setdefault(path.rpartition("/")[0], len(numbers)) for path in paths), np.int64
    )
    folders, columns = [folder.split("/") if folder else [] for folder in numbers], {}
    while all(folders):
        names = np.array([folder.pop(0) for folder in folders], object)
        if all(name.lower() in _SPLITS for name in names):
            columns["split"] = names
        elif len(set(names)) > 1:
            columns |= {"label": np.unique(names, return_inverse=True)[1], "class": names}
            break
    for name, column in columns.items():
        if column.dtype == object:
            column = np.array(
                [text.encode(errors="replace").decode() for text in column], np.dtypes.StringDType()
            )
        if name not in catalog.labels:
            catalog.labels[name] = column[places]
