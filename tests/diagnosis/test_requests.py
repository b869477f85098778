import itertools

import numpy as np
import pytest
import zarr

import iobench
from iobench.core.crops import Crop
from iobench.core.items import Info
from iobench.diagnosis.contenders.requests import Cells, Footprint, box_of
from iobench.diagnosis.contenders.workload import assumed_crop
from iobench.reading.reader import source_of
from iobench.survey.sampling import take_sample
from iobench.survey.summary import Survey


def test_cold_requests_share_no_chunk(tmp_path, rng):
    zarr.create_array(tmp_path / "a.zarr", shape=(100, 300, 300), dtype="f4", chunks=(8, 16, 16))
    source, crop = source_of(tmp_path / "a.zarr", {}), Crop((20, 50, 40))
    cells = Cells.of(source, crop)
    for _ in range(20):
        touched = []
        for request in cells.draw(len(cells), rng):
            box = zip(box_of(request, crop, source.array(0)), (8, 16, 16))
            touched += itertools.product(*(range(a.start // side, -(-a.stop // side)) for a, side in box))
        assert len(touched) == len(set(touched))
    assert len(cells) >= 20


def test_cold_requests_start_anywhere_as_in_training(tmp_path, rng):
    zarr.create_array(tmp_path / "a.zarr", shape=(512,) * 3, dtype="f4", chunks=(32, 64, 64))
    source, crop = source_of(tmp_path / "a.zarr", {}), Crop((96, 128, 128))
    cells = Cells.of(source, crop)
    requests = [request for _ in range(500) for request in cells.draw(len(cells), rng)]
    starts = np.array([[axis.start for axis in box_of(r, crop, source.array(0))] for r in requests])
    for axis, (room, chunk) in enumerate([(417, 32), (385, 64), (385, 64)]):
        shares = np.histogram(starts[:, axis], 10, (0, room))[0] / len(starts)
        assert np.abs(shares - 0.1).max() < 0.04
        assert np.mean(starts[:, axis] % chunk == 0) < 0.08


def test_a_cut_sample_leaves_its_crops_room_to_move(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(400, 1024, 1024), dtype="f4")
    survey = Survey.at_random(source_of(tmp_path / "a.zarr", {}), 1, 10)
    sample, _ = take_sample(survey, 10**8, Crop((96, 128, 128)))
    assert sample.array(0).info.shape == (128, 1024, 1024)


def test_cold_rows_lie_further_apart_than_the_kernel_reads_ahead(tmp_path, rng):
    np.save(tmp_path / "a.npy", np.zeros((4000, 1024), np.float32))
    cells = Cells.of(source_of(tmp_path / "a.npy", {"rows": True}), Crop())
    rows = sorted(request.position for request in cells.draw(10**6, rng))
    assert len(rows) > 10
    assert min(np.diff(rows)) * 4096 >= 2**20


def test_only_the_chunk_files_that_are_read_are_evicted(tmp_path, rng):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((300, 4)), chunks=(1, 4))
    source = source_of(iobench.open(tmp_path / "a.zarr", rows=True), {})
    requests = Cells.of(source, Crop()).draw(3, rng)
    assert Footprint(source, Crop()).files(requests) == sorted(
        f"{tmp_path}/a.zarr/c/{r.position}/0" for r in requests
    )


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
