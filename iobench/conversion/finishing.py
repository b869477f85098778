"""Making a staged result whole: its metadata, its sidecars and its manifest."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from iobench.conversion.casting import Loss
from iobench.conversion.plan import Plan
from iobench.core.items import Array
from iobench.formats import registry
from iobench.formats.staging_folder import StagingFolder
from iobench.formats.writing import ContainerTarget
from iobench.sources import manifest
from iobench.sources.converted import ConvertedCatalog, ResultArrays
from iobench.sources.ids import file_stem
from iobench.sources.keys import Strings
from iobench.storage.base import as_file
from iobench.survey.summary import pad_rows, stack_padded

_METADATA_TASK = 2**31 - 1
"""Stands for the task of the files that `finish` itself writes."""


@dataclass
class Written:
    """What all the write tasks reported, in arrays."""

    checks: dict[str, Array]
    files: list[tuple[int, int, str, int]]
    """Task, array, name and checksum."""
    bad: dict[int, str] = field(default_factory=dict)
    loss: Loss = field(default_factory=Loss)

    @classmethod
    def join(cls, records: Iterable[dict[str, Any]]) -> "Written":
        written = cls({}, [])
        numbers, starts, stops = [np.empty((0, 3), np.uint64)], [pad_rows([], 0)], [pad_rows([], 1)]
        for task, record in enumerate(records):
            checks = record["checks"]
            numbers.append(
                np.array([(task, check[0], check[3]) for check in checks], np.uint64).reshape(-1, 3)
            )
            starts.append(pad_rows([check[1] for check in checks], 0))
            stops.append(pad_rows([check[2] for check in checks], 1))
            written.files += [(task, array, name, digest) for array, name, digest in record["files"]]
            written.bad.update(record["bad"])
            error, clipped = record["loss"]
            written.loss = Loss(max(written.loss.largest_error, error), written.loss.clipped_values + clipped)
        tasks, items, hashes = np.concatenate(numbers).T
        written.checks = {
            "task": tasks.astype(np.int32),
            "item": items.astype(np.int64),
            "start": stack_padded(starts, 0),
            "stop": stack_padded(stops, 1),
            "hash": hashes,
        }
        return written


def finish(
    plan: Plan, written: Written, folder: StagingFolder, header: manifest.Header, sidecars: dict[str, str]
) -> ConvertedCatalog:
    """Complete the result, and open it. `sidecars` maps names in the result to the files to copy there."""
    target, survey = plan.settings.target, plan.survey
    kept = np.setdiff1d(np.arange(len(survey)), list(written.bad))
    arrays, firsts, array_numbers = np.unique(
        plan.array_numbers[kept], return_index=True, return_inverse=True
    )
    dropped = set(np.setdiff1d(plan.array_numbers, arrays).tolist())
    for number in dropped:
        folder.remove(folder.path(plan.array_names.at(number)))
    groups = dict(plan.groups)
    if groups and not plan.is_dataset:  # xarray would show this among the dataset's own attributes
        groups[""] = {**groups[""], manifest.GROUP: manifest.VERSION}
    extra = []
    if isinstance(target, ContainerTarget):
        extra = target.describe(folder, map(plan.array, arrays.tolist()), groups)
    for name, original in sidecars.items():
        with folder.creating(folder.path(name)) as temporary, open(temporary, "wb") as copy:
            shutil.copyfileobj(as_file(survey.source.fs.open(original)), copy)
        extra.append(folder.path(name))
    files = [(task, name, digest) for task, number, name, digest in written.files if number not in dropped]
    files += [(_METADATA_TASK, path[len(folder.result) + 1 :], folder.checksum(path)) for path in extra]

    keys, former = plan.source_keys.take(kept), {}
    if plan.renames:
        former["former_keys"] = manifest.text_column(keys)
        keys = Strings.of(file_stem(key) + target.suffix for key in keys)
    is_kept = np.isin(written.checks["item"], kept)
    checks = {f"check_{name}": column[is_kept] for name, column in written.checks.items()}
    columns = {
        "keys": manifest.text_column(keys),
        **former,
        "array_names": manifest.text_column(plan.array_names.take(arrays)),
        "array_dtypes": manifest.text_column(survey.dtype(item).name for item in kept[firsts].tolist()),
        "array": array_numbers.astype(np.int32),
        "start": plan.starts[kept],
        "shape": survey.shapes[kept],
        **{name: survey.facts[name][kept] for name in ("ndim", "sample_rate", "pcm_bits")},
        "attrs": manifest.text_column(survey.attrs.take(kept)),
        **checks,
        "check_item": kept.searchsorted(checks["check_item"]),
        "file_task": np.array([task for task, _, _ in files], np.int32),
        "file_names": manifest.text_column(name for _, name, _ in files),
        "file_hash": np.array([digest for _, _, digest in files], np.uint64),
    }
    if groups:
        columns["groups"] = manifest.text_column([json.dumps(plan.groups)])
    columns = manifest.seal(header, columns, survey.arrays.catalog, survey.positions[kept])

    sidecar = None
    if isinstance(target, ContainerTarget) and not plan.is_bare:
        extra += target.embed(folder, manifest.GROUP, manifest.VERSION, columns)
    else:
        # A trainer may refuse a folder with any other file in it.
        is_beside = plan.keeps_files or (plan.is_bare and not target.is_container)
        sidecar = f"{folder.result}.{manifest.SIDECAR}" if is_beside else folder.path(manifest.SIDECAR)
        with folder.creating(sidecar) as temporary, open(temporary, "wb") as stream:
            np.savez(stream, **columns)  # type: ignore[arg-type]
        extra.append(sidecar)
    folder.make_durable(extra)
    return ConvertedCatalog(
        ResultArrays(folder.fs, folder.result, registry.by_name(target.format_name), sidecar)
    )
