"""Safeguards whose loss would go unnoticed on sound data and a warm disk."""

import csv
import errno
import io
import json
import operator
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

import iobench
from iobench.core.crops import Crop
from iobench.diagnosis.contenders.preparation import prepare
from iobench.diagnosis.contenders.workload import Flags
from iobench.formats.base import PlannedArray
from iobench.reading import executor
from iobench.reading.reader import source_of
from iobench.report.display import Report
from iobench.storage.local import LOCAL
from iobench.storage.plans import ReadPlan

STORED_RESULT = Path(__file__).parent / "report/schema-1-ct.json"


def test_a_shard_index_that_points_at_another_chunk_fails_its_checksum(tmp_path):
    values = np.arange(40, dtype="u1")
    zarr.create_array(path := tmp_path / "a.zarr", data=values, chunks=(20,), shards=(40,), compressors=None)
    data = (path / "c/0").read_bytes()
    chunks, first, second, checksum = data[:-36], data[-36:-20], data[-20:-4], data[-4:]
    (path / "c/0").write_bytes(chunks + second + first + checksum)
    with pytest.raises(iobench.DamagedError, match="checksum"):
        iobench.open(path).read(0)


def test_a_damaged_item_does_not_get_an_unavailable_one_of_its_batch_skipped(tmp_path, monkeypatch):
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.arange(5))
    dataset, real_open = iobench.Dataset(tmp_path, on_error="skip", seed=0), os.open
    (tmp_path / "1.npy").unlink()

    def failing_open(path, *arguments, **options):
        if str(path).endswith("2.npy"):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", failing_open)
    with pytest.raises(iobench.UnavailableError, match=r"2\.npy"):
        dataset[[1, 2]]


def test_heavy_reads_on_threads_ask_for_all_of_their_ranges_first(monkeypatch):
    log = []

    class Plan(ReadPlan):
        def fetch(self):
            log.append("ask")

    class Heavy(PlannedArray):
        threads_from_bytes = 1

        def plan(self, box):
            return Plan((), lambda fetched, out: log.append("wait"))

    monkeypatch.setattr(executor, "thread_count", lambda: 2)
    reads = [(n, Heavy(), (slice(0, 1),), np.empty(1)) for n in range(4)]
    executor.fill(reads, lambda _, error: error, SimpleNamespace(map=operator.call))
    assert log == ["ask"] * 4 + ["wait"] * 4


@pytest.mark.parametrize(("starts", "sizes"), [([7], 5), ([90, 7], [3, 5]), (range(0, 100, 10), 5)])
def test_fetching_cold_ranges_of_a_local_file_tells_the_kernel(starts, sizes, tmp_path, monkeypatch):
    hints = []
    monkeypatch.setattr("iobench.storage.local.will_need", lambda _, *part: hints.append(part))
    monkeypatch.setattr("iobench.storage.local.is_cached", lambda *_: False)
    (tmp_path / "a").write_bytes(bytes(100))
    LOCAL.open(str(tmp_path / "a")).fetch(starts, sizes)
    assert sorted(hints) == sorted(zip(starts, np.broadcast_to(sizes, len(starts))))


def test_steady_reads_the_whole_dataset_and_not_the_sample(clips):
    contenders = prepare(source_of(clips, {}), Flags(crop=Crop.parse("0.25s")), 60)
    contenders.sample = contenders.sample.take([0, 1])
    contenders.add_readers()
    for name in ("soundfile", "iobench"):
        entrant = contenders.entrants[name]
        assert entrant.form.warm_part().source.count == 2
        code = entrant.code(5, None).replace("{workers}", "")
        exec(code, names := {"data": entrant.form.whole_part(contenders.source)})
        assert sum(map(len, names["loader"])) == 12


def test_markdown_holds_no_url():
    result = json.loads(STORED_RESULT.read_text())
    result["verdict"]["reason"] = "s3://patients?token=hunter2 is slow"
    markdown = Report.model_validate(result).to_markdown()
    assert "URL is slow" in markdown
    assert "patients" not in markdown


@pytest.mark.parametrize("name", ["+1+1", "-1+1", "@SUM(1)", " =1+1"])
def test_csv_escapes_every_start_of_a_formula(name):
    result = json.loads(STORED_RESULT.read_text().replace('"numpy"', json.dumps(name)))
    rows = csv.DictReader(io.StringIO(Report.model_validate(result).to_csv()))
    assert next(rows)["contender"] == f"'{name}"
