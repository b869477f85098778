"""How people turn a cell into an array without iobench."""

from typing import Any

import numpy as np

from iobench.formats.bundles.baselines import decoded
from iobench.formats.tables import columns


def cell_as_array(column: Any, row: int) -> Any:
    cell = column[row]
    if columns.is_bytes(cell.type):
        data = cell.as_py()
        return decoded(columns.format_of_cell(data).suffixes[0], data)
    values, shape = cell.values, [len(cell)]
    while hasattr(values, "flatten"):
        shape.append(len(values[0]) if len(values) else 0)
        values = values.flatten()
    return np.asarray(values).reshape(shape)
