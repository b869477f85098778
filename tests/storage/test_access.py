"""Requests stay inside what was named, and credentials with the server that they were given for."""

import pickle

import pytest

import iobench
from iobench.storage.remote.access import Access, StorageOptions
from iobench.storage.remote.file_system import locate

TOKEN = {"headers": {"Authorization": "Bearer SECRET", "X-Key": "SECRET", "Cookie": "a=SECRET"}}
FOR_DRIVER = {"cookies": {"a": "SECRET"}, "client_kwargs": {"headers": {"X-Key": "SECRET"}}, "ssl": False}


def got_secret(server):
    assert server.log
    return {"SECRET" in repr(headers) for headers in server.headers}


def test_a_store_asks_no_other_host_or_bucket(new_web, arrays):
    own, other = new_web(), new_web()
    store, path = locate(own.put(arrays), TOKEN)
    elsewhere = f"{other.put(arrays)}/0.npy"
    for one in (store, pickle.loads(pickle.dumps(store))):
        assert one.is_file(f"{path}/0.npy") and not one.is_optional_file(elsewhere)
        for url in (elsewhere, f"{own.address}.iobench-index", "s3://other/a.npy"):
            with pytest.raises(iobench.UnavailableError, match="outside the location"):
                one.open(url)
    assert not other.log


def test_a_buckets_root_opens_and_dots_do_not_leave_it(bucket, arrays):
    bucket.put(arrays)
    assert len(iobench.open(bucket.url)) == 4
    assert iobench.open(f"{bucket.url}/lists/../../data/2.npy").read(0)[0] == 2
    assert {path.partition("?")[0].split("/")[1] for _, path in bucket.log} == {bucket.url[5:]}


@pytest.mark.slow
def test_rights_that_cover_only_a_prefix_are_enough(bucket, arrays):
    url = bucket.put(arrays)
    bucket.fault = lambda method, path: None if "/data/" in path or "prefix=data%2F" in path else 403
    assert iobench.open(url).read(2)[0] == 2


@pytest.mark.parametrize("options", [TOKEN, FOR_DRIVER], ids=["direct", "driver"])
def test_credentials_follow_a_redirect_only_within_their_server(options, new_web, arrays):
    own, other = new_web(), new_web()
    steps = {"/a.npy": "/b.npy", "/b.npy": f"{other.put(arrays)}/3.npy"}
    own.fault = lambda method, path: (302, {"Location": steps[path]}, b"") if path in steps else 404
    url = own.address.replace("://", "://ann:word@")
    assert iobench.open(f"{url}/a.npy", storage_options=options).read(0)[-1] == 300_002
    store, path = locate(f"{own.address}/a.npy", options)
    file_system, url = store.for_library(path)  # as `run` reads for its baseline
    assert file_system.cat_file(url, 0, 6) == b"\x93NUMPY"
    assert got_secret(own) == {True} and got_secret(other) == {False}
    assert not any("authorization" in headers for headers in other.headers)


def test_a_sessions_token_does_not_follow_a_buckets_redirect(bucket, web, arrays):
    target = f"{web.put(arrays)}/1.npy"
    bucket.fault = lambda method, path: (307, {"Location": target}, b"") if path.endswith("/a.npy") else None
    options = {"key": "dummy-key", "secret": "dummy", "token": "SECRET"}
    assert iobench.open(f"{bucket.url}/a.npy", storage_options=options).read(0)[0] == 1
    assert got_secret(bucket) == {True} and got_secret(web) == {False}


def test_a_login_in_a_url_serves_for_the_files_beside_it(web, arrays):
    store, path = locate(f"{web.put(arrays)}/0.npy".replace("://", "://ann:word@"))
    assert store.is_file(path.replace("0.npy", "1.npy"))
    assert web.headers[0]["authorization"] == "Basic YW5uOndvcmQ="


def test_a_list_on_one_host_does_not_hand_its_headers_to_another(new_web, arrays):
    own, other = new_web(), new_web()
    (arrays / "list.txt").write_text(f"{own.put(arrays)}/0.npy\n{other.put(arrays)}/1.npy\n")
    reader = iobench.open(f"{own.put(arrays)}/list.txt", storage_options=TOKEN)
    assert [reader.read(item)[0] for item in (0, 1)] == [0, 1]
    assert got_secret(own) == {True} and got_secret(other) == {False}


def test_the_headers_for_a_root_do_not_go_to_the_other_hosts_of_its_list(new_web, arrays):
    own, other = new_web(), new_web()
    (listed := arrays / "list.txt").write_text(f"0.npy\n{other.put(arrays)}/1.npy\n")
    reader = iobench.open(listed, root=own.put(arrays), storage_options=TOKEN)
    assert [reader.read(item)[0] for item in (0, 1)] == [0, 1]
    assert got_secret(own) == {True} and got_secret(other) == {False}


def test_a_local_list_of_several_hosts_asks_which_gets_the_headers(new_web, arrays):
    own, other, listed = new_web(), new_web(), arrays / "list.txt"
    listed.write_text(f"{own.put(arrays)}/0.npy\n")
    assert iobench.open(listed, storage_options=TOKEN).read(0)[0] == 0
    listed.write_text(f"{own.put(arrays)}/0.npy\n{other.put(arrays)}/1.npy\n")
    with pytest.raises(iobench.Error, match="file them under its address"):
        iobench.open(listed, storage_options=TOKEN).read(1)
    reader = iobench.open(listed, storage_options={own.address: TOKEN})
    assert [reader.read(item)[0] for item in (0, 1)] == [0, 1]
    assert got_secret(own) == {True} and got_secret(other) == {False}


@pytest.mark.parametrize(
    ("options", "given", "listed", "is_sent"),
    [
        ({"key": "k"}, "s3://a", "s3://b", True),
        ({"anon": True}, "https://a.test", "s3://b", True),
        ({"s3": {"key": "k"}}, "gs://a", "s3://b", True),
        ({"ssl": False}, "https://a.test", "https://b.test", True),
        ({"token": "t"}, "hf://datasets/a/b", "gs://b", False),
        ({"password": "p"}, "sftp://a.test", "sftp://b.test", False),
        ({"password": "p"}, "sftp://a.test", "ftp://a.test", False),
        (TOKEN, "https://a.test", "http://a.test", False),
        ({"https": TOKEN}, "https://a.test", "https://a.test:8443", False),
    ],
)
def test_which_of_a_lists_addresses_get_the_options(options, given, listed, is_sent):
    assert bool(Access(StorageOptions(options), {given}, {listed}).options_for(listed)) == is_sent
