"""The parts of the data that trials get."""

import numpy as np
import pytest
import zarr

from iobench.core.crops import Crop
from iobench.core.items import Info
from iobench.diagnosis.contenders import forms, preparation
from iobench.diagnosis.contenders.workload import Flags, assumed_crop
from iobench.reading.reader import source_of
from iobench.survey.sampling import take_sample
from iobench.survey.summary import Survey


@pytest.fixture
def original(monkeypatch):
    def form_of(path, sample_bytes, **options):
        monkeypatch.setattr(preparation, "SAMPLE_BYTES", sample_bytes)
        contenders = preparation.prepare(source_of(path, options), Flags(), 60)
        contenders.add_readers()
        return contenders.entrants["iobench"].form

    return form_of


@pytest.fixture
def arrays(tmp_path):
    for number in range(40):
        np.save(tmp_path / f"{number}.npy", np.zeros(250, "f4"))
    return tmp_path


def test_cold_trials_evict_other_files_than_the_warm_sample(original, arrays):
    form = original(arrays, 10_000)
    part, files = form.cold_part(12, 0)
    assert (len(set(part.source.catalog.keys)), len(files)) == (12, 12)
    assert set(files).isdisjoint(form.files(form.sample))
    assert form.most_cold_samples(1000) == 30


def test_a_cold_epoch_reads_only_a_part_of_one_large_array(original, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((4000, 256), np.float32))
    assert original(tmp_path / "a.npy", 10**8, rows=True).most_cold_samples(2**17) == 9


def test_a_sample_keeps_no_more_headers_than_its_dataset_could(original, arrays, monkeypatch):
    assert original(arrays, 10_000).warm_part().source.count == 10
    monkeypatch.setattr(forms, "MAX_DESCRIBED", 30)
    part = original(arrays, 10_000).warm_part()
    assert (part.source.count, part.keeps_headers) == (60, False)


def test_a_shortened_sample_leaves_its_crops_room_to_move(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(400, 1024, 1024), dtype="f4")
    survey = Survey.at_random(source_of(tmp_path / "a.zarr", {}), 1, 10)
    sample, _ = take_sample(survey, 10**8, Crop((96, 128, 128)))
    assert sample.array(0).info.shape == (128, 1024, 1024)


def test_only_the_chunk_files_of_the_sample_are_evicted(original, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((300, 4)), chunks=(1, 4))
    files = original(tmp_path / "a.zarr", 3 * 32, rows=True).cold_part(2, 0)[1]
    assert files == [f"{tmp_path}/a.zarr/c/{row}/0" for row in range(148, 151)]


@pytest.mark.parametrize(
    ("shape", "dtype", "rate", "crop"),
    [
        ((1, 160_000), "f4", 16000, "2s"),
        ((1, 8000), "f4", 16000, ":"),
        ((1, 192, 512, 512), "f4", None, "96,128,128"),
        ((40, 512, 512), "f4", None, "40,128,128"),
        ((800, 80), "f4", None, ":"),
        ((10**9,), "u2", None, "1024"),
        ((10**6, 80), "f4", None, "200,:"),
        ((10**6, 1024), "f4", None, "1,:"),
    ],
)
def test_the_assumed_crop_suits_the_data(shape, dtype, rate, crop):
    info = Info(shape, np.dtype(dtype), rate)
    assert str(assumed_crop([info], info, 10)) == crop


def test_a_trial_inherits_nothing_that_earlier_reads_showed_of_the_latency(original, arrays, monkeypatch):
    part = original(arrays, 10_000).warm_part()
    monkeypatch.setattr(forms.DESCRIPTORS, "capacity", forms.DESCRIPTORS.capacity)
    before = part.source.fs.concurrency(part.source.path, "data")
    part.enter()
    assert part.source.fs.concurrency(part.source.path, "data") is not before
