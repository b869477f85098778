"""Converting into a bucket, and the commands on one."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr

import iobench
from iobench.core.crops import Crop
from iobench.diagnosis.advice.forecast import Setup
from iobench.diagnosis.contenders.preparation import prepare
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.measuring import Measuring
from iobench.diagnosis.scheduling import Budget
from iobench.diagnosis.trials.process import TrialProcess
from iobench.reading.reader import source_of

SECRET = "dummy-secret-0123"


def command(*words):
    return subprocess.run([sys.executable, "-m", "iobench", *map(str, words)], capture_output=True, text=True)


@pytest.fixture
def volumes(tmp_path, rng):
    (folder := tmp_path / "volumes").mkdir()
    for number in range(3):
        np.save(folder / f"{number}.npy", rng.random((20, 30, 40), np.float32))
    return folder


@pytest.mark.parametrize(("to", "name"), [("zarr", ""), ("zarr2", ""), ("zarr", "0.npy")])
@pytest.mark.slow
def test_zarr_goes_straight_into_a_bucket_as_it_would_onto_a_disk(to, name, bucket, volumes, tmp_path):
    url, options = (
        f"{bucket.url}/out.zarr",
        dict(jobs=1, storage_options={"secret": SECRET, "key": "dummy-key"}),
    )
    done = iobench.convert(volumes / name, url, to, **options)
    puts = [path for method, path in bucket.log if method == "PUT" and "iobench-partial" not in path]
    assert "iobench" in puts[-1] or puts[-1].count("/") == 3
    local = iobench.convert(volumes / name, tmp_path / "out.zarr", to, jobs=1)
    assert (done.files, done.size_bytes) == (local.files, local.size_bytes)
    for stored in bucket.names():
        assert bucket.direct.cat_file(f"{bucket.url}/{stored}") == (tmp_path / stored).read_bytes()
    np.testing.assert_array_equal(
        zarr.open_array(url, path="" if name else "0")[...], np.load(volumes / "0.npy")
    )
    iobench.verify(volumes / name, url, **options)
    assert "already" in iobench.convert(volumes / name, url, to, **options).notes[0]


def test_an_unfinished_conversion_does_not_open_and_resumes(bucket, volumes, monkeypatch):
    monkeypatch.setattr("iobench.conversion.plan._TASK_BYTES", 1)
    url = f"{bucket.url}/all/out.zarr"
    for last in ("write-1", "iobench/header_checksum"):
        has_failed = []

        def fault(method, path, last=last, has_failed=has_failed):
            has_failed += [True] * (method == "PUT" and last in path)
            return 403 if has_failed else None

        bucket.fault = fault
        with pytest.raises(iobench.Error):
            iobench.convert(volumes, url, jobs=1)
        bucket.fault = lambda method, path: None
        for path in (url, f"{bucket.url}/all"):
            with pytest.raises(iobench.Error, match="unfinished conversion"):
                iobench.open(path)
    bucket.log.clear()
    assert "Resumed unfinished work." in iobench.convert(volumes, url, jobs=1).notes
    assert not [path for method, path in bucket.log if method == "PUT" and ".npy/c/" in path]
    assert not [name for name in bucket.names() if "partial" in name]
    iobench.verify(volumes, url, jobs=1)


@pytest.mark.slow
def test_what_killed_workers_have_left_is_removed(bucket, volumes, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    name, url = bucket.url.removeprefix("s3://"), f"{bucket.url}/out"

    def die(source, name, shrinking, site, *arguments):
        unfinished.append(site.creating(site.path(name)))
        Path(unfinished[0].__enter__()).write_bytes(b"half a shard")
        raise KeyboardInterrupt

    unfinished = []
    for key in ("out/shard-000000.tar", "outside"):
        bucket.direct.call_s3("create_multipart_upload", Bucket=name, Key=key)
    monkeypatch.setattr("iobench.conversion.tar_output.write_shard", die)
    with pytest.raises(KeyboardInterrupt):
        iobench.convert(volumes, url, "tar", jobs=1)
    assert unfinished and not list(temporary.iterdir()) and not bucket.names()
    left = {upload["Key"] for upload in bucket.direct.list_multipart_uploads(name)}
    # MinIO lists uploads only for a whole key, or for the whole bucket, which is not ours to ask for.
    assert left - ({"out/shard-000000.tar"} if "IOBENCH_MINIO" in os.environ else set()) == {"outside"}


def test_what_lies_in_a_bucket_is_never_written_over(bucket, volumes):
    url, before = bucket.put(volumes), bucket.names()
    for source, destination, options, message in [
        (volumes, url, {"restart": True}, "already holds something else"),
        (url, f"{url}/inner.zarr", {}, "overlaps the source"),
        (url, f"{bucket.url}/out.h5", {}, "only zarr"),
    ]:
        with pytest.raises(iobench.Error, match=message):
            iobench.convert(source, destination, jobs=1, **options)
    assert iobench.convert(url, f"{bucket.url}/out.zarr", dry_run=True).items == 3
    assert bucket.names() == before


@pytest.mark.slow
def test_a_result_that_is_replaced_is_not_read_by_the_old_index(bucket, clips):
    iobench.convert(clips, url := f"{bucket.url}/out.zarr", jobs=1)
    reader = iobench.open(url)
    reader.read(0)
    bucket.direct.rm(url, recursive=True)
    iobench.convert(clips, url, pattern="id[12]", jobs=1)
    with pytest.raises(iobench.UnavailableError, match="replaced"):
        reader.read(0)


@pytest.mark.slow
def test_dask_converts_checks_and_measures_a_bucket(bucket, clips, tmp_path):
    distributed = pytest.importorskip("distributed")
    source, url = bucket.put(clips), f"{bucket.url}/out.zarr"
    settings = dict(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, processes=False
    )
    with distributed.LocalCluster(protocol="tcp://", scheduler_port=0, **settings) as cluster:
        address = cluster.scheduler_address
        iobench.convert(source, url, executor=address)
        assert "matches the source" in command("verify", source, url, "--scheduler", address).stdout
        assert "none is broken" in command("inspect", url, "--check", "--scheduler", address).stdout
        before, result = bucket.names(), tmp_path / "result.json"
        bucket.log.clear()
        options = json.dumps({"key": "dummy-key", "secret": SECRET})
        flags = ["--scheduler", address, "--scratch", f"{bucket.url}/scratch", "--storage-options", options]
        ran = command("run", source, "--budget", "30s", "--crop", "0.25s", "--json", result, *flags)
    assert ran.returncode == 0, ran.stderr
    assert SECRET not in ran.stdout + ran.stderr + result.read_text()
    written = [path for method, path in bucket.log if method == "PUT"]
    assert written and all("/scratch/" in path for path in written) and bucket.names() == before
    stored, text = json.loads(result.read_text()), " ".join(ran.stdout.split())
    assert not [contender for contender in stored["contenders"] if contender["dropped"]]
    assert [point["nodes"] for point in stored["scaling"]] == [1, 2]
    assert {"soundfile", "iobench"} <= {trial["contender"] for trial in stored["trials"]}
    for trial in stored["trials"]:
        if trial["contender"] in ("soundfile", "iobench"):
            assert (trial["cache"], trial["cache_check"]) == ("cold", "verified")
            assert 1 <= trial["requests_per_sample"] < 4 and trial["disk_bytes_per_sample"] >= 4000
    assert all(
        words in text for words in ("has a latency of", "an epoch. With iobench's reader", "on 2 nodes")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("to", "name"), [("zarr", "all.zarr"), ("hdf5", "all.h5")])
def test_a_library_whose_first_trial_has_workers_reads_a_bucket(to, name, bucket, volumes, tmp_path):
    """That trial checks the output, and so has opened the arrays before it forks."""
    (folder := tmp_path / "converted").mkdir()
    iobench.convert(volumes, folder / name, to, jobs=1)
    source = source_of(f"{bucket.put(folder)}/{name}", {})
    with (
        contextlib.closing(TrialProcess()) as process,
        contextlib.closing(prepare(source, Flags(Crop.parse("8,8,8"), batch_size=1), 60)) as contenders,
    ):
        contenders.add_readers()
        measuring = Measuring(contenders, process, Budget(60), evicts=True)
        measuring.run(Setup(contenders.workload.baseline, 2), 0)
    assert not measuring.caveats
    assert [trial.contender for trial in measuring.measurements().trials] == [contenders.workload.baseline]


def test_an_outage_ends_a_check_instead_of_calling_everything_broken(bucket, clips):
    from iobench.survey.checking import broken_items

    source, count = iobench.open(bucket.put(clips))._source, itertools.count()
    bucket.fault = lambda method, path: 503 if next(count) > 3 else None
    with pytest.raises(iobench.UnavailableError, match="status 503"):
        list(broken_items(source, 1))


@pytest.mark.slow
def test_shards_tables_tensors_and_images_read_from_a_bucket_and_are_packed_into_one(bucket, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import safetensors.torch
    import torch
    from PIL import Image

    (folder := tmp_path / "all").mkdir()
    values = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    for name in ("a.png", "b.jpg", "c.tif"):
        Image.fromarray(values).save(folder / name)
    for archive in [shutil.make_archive(tmp_path / "d", kind, folder) for kind in ("tar", "zip")]:
        shutil.move(archive, folder)
    table = pa.table(
        {"image": [(folder / name).read_bytes() for name in ("a.png", "b.jpg")], "label": [3, 4]}
    )
    pq.write_table(table, folder / "e.parquet")
    with pa.ipc.new_stream(folder / "f.arrow", table.schema) as writer:
        writer.write_table(table)
    torch.save(torch.from_numpy(values), folder / "g.pt")
    safetensors.torch.save_file({"x": torch.from_numpy(values)}, folder / "h.safetensors")
    url, kinds = bucket.put(folder), "images,tar,zip,parquet,arrow,torch,safetensors"
    iobench.convert(url, packed := f"{bucket.url}/packed", "tar", kinds=kinds, jobs=1)
    iobench.verify(url, packed, jobs=1)
    local = iobench.open(folder, kinds=kinds)
    requests = [(key, np.s_[1:, 150:]) for key in local.keys]
    assert len(requests) == 15
    for reader in (iobench.open(url, kinds=kinds), iobench.open(packed)):
        for found, expected in zip(reader.read_batch(requests), local.read_batch(requests)):
            np.testing.assert_array_equal(found, expected, strict=True)
