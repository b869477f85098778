"""Labels from the folders that images lie in, numbered as torchvision's ImageFolder numbers them."""

import numpy as np

from iobench.formats import registry
from iobench.formats.base import FIELD, IMAGES
from iobench.sources.file_catalog import FileCatalog

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_PROBES = 16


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
