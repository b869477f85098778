"""Encodings, redirects, settings and odd keys: the file's own bytes, or an error that says why not."""

import gzip
import os
import zlib

import numpy as np
import pytest

import iobench
from iobench.storage.base import as_file
from iobench.storage.remote import replies
from iobench.storage.remote.file_system import locate

VALUES = np.random.default_rng(0).integers(0, 9, 3_000_000, np.uint8)
PACKED = gzip.compress(VALUES, 1)
WAYS = pytest.mark.parametrize(
    "options", [{}, {"s3": {"default_block_size": 2**23}, "http": {"ssl": False}}], ids=["direct", "driver"]
)


def assert_holds_values(url, options):
    reader = iobench.open(url, dtype="uint8", storage_options=options)
    np.testing.assert_array_equal(reader.read(0, np.s_[-9:]), VALUES[-9:])
    np.testing.assert_array_equal(reader.read(0), VALUES)


@WAYS
@pytest.mark.parametrize(("encoding", "has_ranges"), [("gzip", True), ("gzip", False), ("deflate", True)])
def test_a_content_encoding_is_undone(encoding, has_ranges, options, web, tmp_path):
    (tmp_path / "a.bin").write_bytes(PACKED if encoding == "gzip" else zlib.compress(VALUES, 1))
    web.stated, web.has_ranges = {"Content-Encoding": encoding}, has_ranges
    assert_holds_values(f"{web.put(tmp_path)}/a.bin", options)


@WAYS
@pytest.mark.slow
def test_an_objects_content_encoding_is_undone(options, bucket):
    bucket.direct.pipe_file(f"{bucket.url}/set/a.bin", PACKED, ContentEncoding="gzip")
    assert_holds_values(f"{bucket.url}/set", options)


@pytest.mark.parametrize(
    ("name", "encoding", "sent", "has_ranges"),
    [
        ("a.gz", "x-gzip", PACKED, True),
        ("a.gz", "gzip", gzip.compress(PACKED, 1), False),
        ("a.bin", "utf-8", PACKED, True),
    ],
    ids=["as its name says", "twice", "no compression"],
)
def test_a_files_own_compression_stays(name, encoding, sent, has_ranges, web, tmp_path):
    (tmp_path / name).write_bytes(sent)
    web.stated, web.has_ranges = {"Content-Encoding": encoding}, has_ranges
    store, path = locate(f"{web.put(tmp_path)}/{name}")
    assert as_file(store.open(path)).read() == PACKED


@pytest.mark.parametrize(
    ("encoding", "sent", "message"),
    [("br", b"abc", "Content-Encoding br"), ("gzip", b"abc", "is not gzip"), ("gzip", PACKED, "the limit")],
    ids=["unknown", "untrue", "too large"],
)
def test_an_encoding_that_cannot_be_undone_is_refused(encoding, sent, message, web, tmp_path, monkeypatch):
    monkeypatch.setattr(replies, "MOST_UNRANGED_BYTES", 2_000_000)
    (tmp_path / "a.bin").write_bytes(sent)
    web.stated = {"Content-Encoding": encoding}
    with pytest.raises(iobench.UnavailableError, match=message):
        iobench.open(f"{web.put(tmp_path)}/a.bin", dtype="uint8").read(0)


def test_a_part_that_is_sent_with_status_200_is_not_the_whole_file(web, tmp_path):
    VALUES.tofile(tmp_path / "a.bin")
    answer = web.answer
    web.answer = lambda *request: (200, *found[1:]) if (found := answer(*request))[0] == 206 else found
    assert_holds_values(f"{web.put(tmp_path)}/a.bin", {})


def test_a_redirect_is_remembered_until_its_signature_expires(new_web, arrays):
    hub, files = new_web(), new_web()
    target, files.signature = f"{files.put(arrays)}/3.npy", "first"

    def redirect(method, path):
        return (302, {"Location": f"{target}?{files.signature}"}, b"") if path == "/a.npy" else 404

    hub.fault = redirect
    reader = iobench.open(f"{hub.address}/a.npy")
    reader.read(0, np.s_[:1])
    for files.signature, redirects in (("first", 0), ("second", 1)):
        hub.log.clear()
        for start in range(100_000, 300_000, 40_000):
            assert reader.read(0, np.s_[start : start + 1])[0] == 3 + start
        assert len(hub.log) == redirects
    target = target.replace("3.npy", "1.npy")
    assert iobench.open(f"{hub.address}/a.npy").read(0)[0] == 1


def test_a_folders_page_may_be_compressed_and_behind_a_redirect(web, arrays):
    page = gzip.compress(b"<a href=0.npy>0</a> <a class='x' href='/pages/1.npy'>1</a>")
    answers = {
        "/data/": (301, {"Location": "/pages/"}, b""),
        "/pages/": (200, {"Content-Type": "text/html", "Content-Encoding": "gzip"}, page),
    }
    web.fault = lambda method, path: answers.get(path)
    assert list(iobench.open(web.put(arrays)).keys) == ["0.npy", "1.npy"]


@WAYS
def test_plain_http_is_put_to_a_proxy_without_a_tunnel(options, web, arrays, monkeypatch):
    web.put(arrays)
    monkeypatch.setenv("http_proxy", web.address.replace("://", "://ann:word@"))
    assert iobench.open("http://files.test/data/2.npy", storage_options=options).read(0)[0] == 2
    assert all(method == "GET" and path.startswith("http://files.test/") for method, path in web.log)
    assert {headers["proxy-authorization"] for headers in web.headers} == {"Basic YW5uOndvcmQ="}


@pytest.mark.parametrize(
    ("options", "settings", "is_direct"),
    [
        ({"client_kwargs": {"region_name": "us-east-1"}}, "", True),
        ({"anon": False, "config_kwargs": {"max_pool_connections": 50}}, "retry_mode = standard", True),
        ({"config_kwargs": {"read_timeout": 100}}, "", False),
        ({"client_kwargs": {"verify": False}}, "", False),
        ({"requester_pays": True}, "", False),
        ({}, "s3 =\n  addressing_style = path", False),
    ],
)
@pytest.mark.slow
def test_only_settings_that_we_honour_bypass_s3fs(options, settings, is_direct, bucket, arrays, monkeypatch):
    (config := arrays.parent / "config").write_text(f"[default]\n{settings}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    assert iobench.open(f"{bucket.put(arrays)}/1.npy", storage_options=options).read(0)[0] == 1
    reads = [headers for headers in bucket.headers if "range" in headers]
    assert {"user-agent" not in headers for headers in reads} == {is_direct}
    assert {"x-amz-request-payer" in headers for headers in reads} == {"requester_pays" in options}


@pytest.mark.skipif("IOBENCH_MINIO" in os.environ, reason="MinIO stores no such keys")
def test_keys_with_empty_parts_are_items_or_refused(bucket, arrays):
    def put(*keys):
        for key in keys:
            body = (arrays / "1.npy").read_bytes()
            bucket.direct.call_s3("put_object", Bucket=bucket.url[5:], Key=key, Body=body)

    keys = ["a.npy", "x///c.npy", "x//b.npy", "x//y/d.npy", "x//y//e.npy"]
    put(*(f"deep/{key}" for key in keys))
    reader = iobench.open(f"{bucket.url}/deep")
    assert sorted(reader.keys) == sorted(keys)
    assert [reader.read(key)[0] for key in keys] == [1] * len(keys)
    store, path = locate(f"{bucket.url}/deep")
    assert sorted(name for name, _ in store.entries(f"{path}/x")) == ["//c.npy", "/b.npy", "/y"]
    for folder, key, message in [
        ("dot", "./b.npy", "as a folder's name"),
        ("both", "a.npy/b.npy", "both an object and a folder"),
        ("flat", "/b.npy", "directly below"),
    ]:
        put(f"{folder}/a.npy", f"{folder}/{key}")
        with pytest.raises(iobench.Error, match=message):
            iobench.open(f"{bucket.url}/{folder}")
