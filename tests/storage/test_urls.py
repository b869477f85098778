"""Reading by URL: the same samples as from the disk, whatever the server does, or else an error."""

import itertools
import logging
import multiprocessing
import os
import pickle
import random
import sys
import traceback

import fsspec
import numpy as np
import pytest
import torch
import zarr

import iobench
from iobench.core.urls import redacted, without_signatures
from iobench.storage.remote import replies

SIGNATURE = "X-Amz-Signature=0123abcd"


def requests_for(reader):
    shapes = [reader.info(item).shape for item in range(len(reader))]
    crops = [(item, (..., slice(shape[-1] // 3, shape[-1] // 2 + 1))) for item, shape in enumerate(shapes)]
    return [*crops, *((item, None) for item in range(len(reader)))]


def assert_same(url, folder, **options):
    local, remote = iobench.open(folder), iobench.open(url, **options)
    assert remote.keys == local.keys
    requests = requests_for(local)
    for _ in range(2):  # a first visit and a later one
        for request, found, wanted in zip(requests, remote.read_batch(requests), local.read_batch(requests)):
            np.testing.assert_array_equal(found, wanted, local.keys[request[0]], strict=True)


def is_read(method, path):
    return method == "GET" and "list-type" not in path


@pytest.fixture(params=["bucket", "web"])
def server(request):
    return request.getfixturevalue(request.param)


def test_every_format_reads_as_from_the_disk_through_503s_and_cut_bodies(server, every_format):
    url, rng = server.put(every_format), random.Random(0)
    faults = [503, "cut", "drop", *[None] * 27]
    server.fault = lambda method, path: rng.choice(faults) if is_read(method, path) else None
    assert_same(url, every_format)


def test_any_other_driver_of_fsspec_serves_too(every_format):
    memory = fsspec.filesystem("memory")
    memory.put(str(every_format), "/every", recursive=True)
    assert_same("memory://every", every_format)
    memory.rm("/every", recursive=True)


def test_options_that_only_the_driver_knows_are_honoured(bucket, clips):
    assert_same(bucket.put(clips), clips, storage_options={"default_block_size": 2**23})


def test_a_server_without_ranges_or_pages_serves_files_lists_and_stores(web, every_format, monkeypatch):
    url, web.has_ranges, web.has_pages = web.put(every_format), False, False
    for name in ("long.flac", "v2.zarr", "x.h5"):
        assert_same(f"{url}/{name}", every_format / name)
    monkeypatch.setattr(replies, "MOST_UNRANGED_BYTES", 1000)
    with pytest.raises(iobench.UnavailableError, match="sends no ranges"):
        iobench.open(f"{url}/long.wav")


def test_opening_costs_listings_and_a_small_clip_one_request(bucket, clips):
    reader = iobench.open(bucket.put(clips))
    assert not [path for _, path in bucket.log if ".wav" in path]
    assert len(bucket.log) < 10
    bucket.log.clear()
    reader.read_batch([(item, np.s_[:, :100]) for item in range(12)])
    assert len(bucket.log) == 12


def test_a_list_may_mix_urls_and_paths_or_have_a_url_as_its_root(bucket, clips, tmp_path):
    url, wanted = bucket.put(clips), iobench.open(clips)
    (tmp_path / "mixed.csv").write_text(f"path,label\n{url}/id0/01.wav,1\nclips/id1/05.wav,2\n")
    (tmp_path / "rooted.txt").write_text("id0/01.wav\nid1/05.wav\n")
    bucket.direct.put_file(str(tmp_path / "rooted.txt"), f"{url}/list.txt")
    for reader in (
        iobench.open(tmp_path / "mixed.csv"),
        iobench.open(tmp_path / "rooted.txt", root=url + "/"),
        pickle.loads(pickle.dumps(iobench.open(f"{url}/list.txt"))),
    ):
        for item, number in enumerate((1, 5)):
            np.testing.assert_array_equal(reader.read(item), wanted.read(number))


def test_rows_and_lazy_arrays(bucket, every_format):
    url, values = bucket.put(every_format), np.load(every_format / "c.npy")
    np.testing.assert_array_equal(iobench.array(f"{url}/x.h5/flat")[[5, 1], 3:9], values[[5, 1], 3:9])
    rows = iobench.open(f"{url}/c.npy", dtype="int16", offset=128, shape=(-1, 200), rows=True)
    chosen = [1599, 3, 700, 3, 4]
    np.testing.assert_array_equal(
        rows.read_batch([(n, None) for n in chosen]), values.reshape(-1, 200)[chosen]
    )


@pytest.mark.parametrize("fault", [403, pytest.param(503, marks=pytest.mark.slow), 404])
def test_a_refusal_or_an_outage_is_never_a_fill_value_or_a_skipped_item(fault, bucket, every_format):
    """Each item loses its storage at every point of its read in turn. The 404 is of the whole bucket."""
    local, remote = iobench.open(every_format), iobench.open(bucket.put(every_format))
    keys = ["long.flac", "long.aiff", "x.h5/lzf", "group.zarr/sparse", "library.zarr", "stored.npz/x"]
    for key in keys if fault == 503 else keys[3:4]:
        for good in itertools.count():
            count = itertools.count()
            bucket.fault = lambda method, path, count=count, good=good: fault if next(count) >= good else None
            remote.close()
            try:
                found = iobench.Dataset(remote, keys=[key], on_error="skip")[0]
            except iobench.UnavailableError:
                continue
            np.testing.assert_array_equal(found, local.read(key))
            assert good
            break


def test_a_folder_that_cannot_be_listed_is_not_empty(bucket, clips):
    url = bucket.put(clips)
    bucket.fault = lambda method, path: 403 if "list-type" in path and "delimiter=%2F" not in path else None
    with pytest.raises(iobench.UnavailableError):
        iobench.open(url)


def test_a_straggler_is_asked_for_again(web, clips):
    reader, count = iobench.open(web.put(clips)), itertools.count()
    reader.read_batch([(item, None) for item in range(12)])
    web.fault = lambda method, path: "stall" if next(count) == 0 else None
    web.log.clear()
    np.testing.assert_array_equal(reader.read(3), iobench.open(clips).read(3))
    assert len(web.log) >= 2


@pytest.mark.parametrize("options", [{}, {"default_block_size": 2**23}], ids=["direct", "driver"])
def test_an_object_that_is_replaced_in_mid_read_never_gives_mixed_bytes(options, bucket, tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros((5, 2**20), np.uint8))
    reader, count = iobench.open(bucket.put(tmp_path), storage_options=options), itertools.count()
    reader.info(0)
    np.save(path, np.ones((5, 2**20), np.uint8))
    bucket.fault = lambda method, path: bucket.put(tmp_path) and None if next(count) == 1 else None
    assert np.ptp(reader.read(0)) == 0
    assert reader.read(0).all()


def test_new_chunks_are_not_read_by_an_old_layout(bucket, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(8, dtype="i4"), compressors=None)
    reader = iobench.open(bucket.put(tmp_path))
    reader.read(0)
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(8, dtype="f4"), compressors=None, overwrite=True)
    bucket.put(tmp_path)
    np.testing.assert_array_equal(reader.read(0), np.arange(8, dtype="f4"), strict=True)


@pytest.mark.parametrize("options", [{}, {"default_block_size": 2**23}], ids=["direct", "driver"])
def test_workers_read_after_their_parent_has(options, bucket, clips):
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("no fork")
    dataset = iobench.Dataset(bucket.put(clips), 400, seed=0, storage_options=options)
    wanted = dataset[list(range(12))]
    loader = torch.utils.data.DataLoader(
        dataset, 6, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(torch.cat(list(loader)), wanted)


def test_signed_urls_are_used_and_never_shown_or_stored(web, clips, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    url, web.signature = web.put(clips), SIGNATURE
    rows = [f"{url}/id0/0{n}.wav?{SIGNATURE},{url}/page?{SIGNATURE}" for n in range(4)]
    (tmp_path / "list.csv").write_text("\n".join(["path,page", *rows]))
    reader = iobench.open(tmp_path / "list.csv")
    np.testing.assert_array_equal(reader.read(2), iobench.open(clips).read(2))
    assert_same(f"{url}?{SIGNATURE}", clips)
    done = iobench.convert(reader, tmp_path / "out", "wav", jobs=1)
    (clips / "id0/03.wav").unlink()
    shown = [repr(reader), repr(done), *reader.keys, *reader.labels["page"]]
    for fail in (lambda: reader.read(3), lambda: iobench.open(f"{url}/gone.wav?{SIGNATURE}")):
        with pytest.raises(iobench.Error) as caught:
            fail()
        shown += traceback.format_exception(caught.value)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert b"0123abcd" not in stored + "".join([*shown, caplog.text]).encode()


def test_urls_that_differ_only_in_their_query_stay_apart(web, clips, tmp_path):
    url, answer = web.put(clips), web.answer

    def by_query(request, body):
        request.path = f"/data/id0/0{request.path[-1]}.wav"
        return answer(request, body)

    web.answer = by_query
    (tmp_path / "list.txt").write_text(f"{url}/get.wav?id=1\n{url}/get.wav?id=2\n")
    assert [iobench.open(tmp_path / "list.txt").info(item).shape[1] for item in (0, 1)] == [4800, 5600]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("https://a.test/x.wav?sig=1&b=2: is cut", "https://a.test/x.wav: is cut"),
        ("see ftp://ann:word@a.test/x.", "see ftp://a.test/x."),
        ("'https://token@a.test/x?y=1'", "'https://a.test/x'"),
        ("abfs://box@a.test/why?.wav", "abfs://box@a.test/why?.wav"),
    ],
)
def test_what_is_taken_out_of_a_url(text, wanted):
    assert redacted(text) == wanted
    assert without_signatures("https://a.test/watch?v=1") == "https://a.test/watch?v=1"


def test_wrong_urls_and_options_say_what_is_wrong(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "gs", raising=False)  # from an earlier test
    for url, options, message in [
        ("gs://bucket/clips", None, "pip install gcsfs"),
        ("nope://bucket/clips", None, "Protocol not known"),
        (f"simplecache::{bucket.url}/a", None, "chained URLs"),
        (f"{bucket.url}/absent", None, "no such file or folder"),
        (f"{bucket.url}-absent/a", None, "no such bucket"),
        (bucket.url, "{secret", "^storage_options is not valid"),
    ]:
        with pytest.raises(iobench.Error, match=message):
            iobench.open(url, storage_options=options)


@pytest.mark.parametrize("ending", ["\n", "\r"])
def test_a_token_with_a_line_break_is_refused_and_not_shown(ending, bucket, clips):
    url = bucket.put(clips)
    web = f"{os.environ['AWS_ENDPOINT_URL']}/{url.removeprefix('s3://')}/a.wav"
    token = f"SECRET{ending}"
    ways = {url: {"key": "dummy", "secret": "dummy", "token": token}, web: {"headers": {"X-Key": token}}}
    for source, options in ways.items():
        with pytest.raises(iobench.UnavailableError, match="line break") as caught:
            iobench.open(source, storage_options=options).read(0)
        assert "SECRET" not in "".join(traceback.format_exception(caught.value))
