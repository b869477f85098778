"""What a dataset is like, from the headers of a random part of it."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from iobench.conversion.settings import Settings
from iobench.conversion.trial import Glance
from iobench.formats.base import StoredArray
from iobench.items import Info
from iobench.sources.files import FileCatalog
from iobench.sources.source import Source

GLANCE_ITEMS = 4000
_COUNTED_FILES = 20_000


@dataclass
class Overview:
    glance: Glance
    formats: dict[str, int]
    size_bytes: int
    is_exact: bool
    """Whether every item was seen."""

    @classmethod
    def of(cls, source: Source, most_items: int, most_s: float) -> "Overview":
        glance = Glance.of(source, Settings("npy"), most_items, most_s)
        arrays = source.whole_arrays()
        catalog = arrays.catalog
        if isinstance(catalog, FileCatalog):
            counts = np.bincount(catalog.format_numbers, minlength=len(catalog.formats)).tolist()
            formats = Counter[str]()
            for format, count in zip(catalog.formats, counts):
                formats[format.name] += count
        else:
            formats = Counter({catalog.origin(0).format.name: arrays.count})
        return cls(glance, dict((+formats).most_common()), _size_on_disk(glance), glance.scale == 1)

    def infos(self) -> list[Info]:
        """The items that were seen, as a reader returns them."""
        survey, rows = self.glance.survey, self.glance.source.options.rows
        infos = (survey.info(item) for item in range(len(survey)))
        return [info._replace(shape=info.shape[rows:]) for info in infos]

    def typical(self) -> tuple[Info, StoredArray]:
        """The item of median size, and its whole array."""
        survey = self.glance.survey
        item = int(np.argsort(survey.sizes_bytes())[len(survey) // 2])
        return self.infos()[item], self.glance.source.whole_arrays().array(int(survey.positions[item]))


def _bytes_in(files: Iterator[str]) -> float:
    sizes = [
        os.path.getsize(file) for file in set(itertools.islice(files, _COUNTED_FILES)) if os.path.exists(file)
    ]
    return sum(sizes) * (1 + sum(1 for _ in files) / max(1, len(sizes)))


def _size_on_disk(glance: Glance) -> int:
    """Count each file once: all of them where there are few, and otherwise those seen, scaled up."""
    arrays = glance.source.whole_arrays()
    catalog = arrays.catalog
    paths = {catalog.origin(position).path: position for position in glance.survey.positions.tolist()}
    if isinstance(catalog, FileCatalog):
        file_count = len(set(catalog.files)) if catalog.files is not catalog.keys else arrays.count
    else:
        file_count = len(paths) if len(paths) == 1 else len(catalog.array_names)  # type: ignore[attr-defined]
    if glance.scale == 1:
        file_count = len(paths)
    return math.ceil(_bytes_in(arrays.files(paths.values())) * file_count / len(paths))
