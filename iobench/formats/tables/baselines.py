"""How people turn a cell into an array without iobench."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from iobench.core.items import Array, Box
from iobench.formats.bundles.baselines import decoded
from iobench.formats.tables import cells, columns
from iobench.formats.tables.spans import layout
from iobench.storage.base import as_file
from iobench.storage.local import LOCAL

Table: TypeAlias = tuple[columns.Columns, dict[str, Any]]


@dataclass
class _Resampled:
    samples: Array
    sample_rate: int
    seeks = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.shape

    def __getitem__(self, box: Box) -> Array:
        return self.samples[box]


def _as_feature_says(audio: Any, feature: dict[str, Any]) -> _Resampled:
    import soxr

    samples, rate = audio[:, :], feature.get("sampling_rate") or audio.sample_rate
    if feature.get("num_channels") == 1:
        samples = samples.mean(axis=0, keepdims=True)
    if rate != audio.sample_rate:
        frames = -(-samples.shape[1] * rate // audio.sample_rate)
        padded = np.pad(samples, ((0, 0), (0, audio.sample_rate // rate + 1)))
        samples = soxr.resample(padded.T, audio.sample_rate, rate).T[:, :frames]
    return _Resampled(samples, rate)


def _file_as_array(data: bytes, feature: dict[str, Any]) -> Any:
    feature = feature if feature.get("decode", True) else {}
    if mode := feature.get("mode"):
        data = cells.in_mode(data, mode)
    array = decoded(cells.format_of_cell(data, feature).suffixes[0], data)
    return _as_feature_says(array, feature) if feature.get("_type") == "Audio" else array


def needed(chosen: columns.Columns) -> list[str]:
    return [name for name in (chosen.items, chosen.file_paths) if name]


def as_table(chosen: columns.Columns, batches: list[dict[str, Any]]) -> Table:
    return chosen, {
        name: columns.arrow().chunked_array([batch[name] for batch in batches]) for name in needed(chosen)
    }


def cell_as_array(loaded: Table, row: int) -> Any:
    chosen, table = loaded
    cell = table[chosen.items][row]
    if chosen.holds_files:
        data = cell.as_py() or as_file(LOCAL.open(table[chosen.file_paths or ""][row].as_py())).read()
        return _file_as_array(data, chosen.feature(chosen.items))
    values = getattr(cell, "value", cell).values
    shape = [len(values)]
    while columns.is_list(values.type):
        values = getattr(values, "storage", values)
        shape.append(len(values[0]) if len(values) else 0)
        values = values.flatten()
    shape, axes = layout(shape, chosen.tensor)
    return values.to_numpy(False).reshape(shape).transpose(axes)
