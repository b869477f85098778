"""fsspec's real drivers: sftp and ftp against real servers, gs:// and hf:// against imitations."""

import asyncio
import gzip
import json
import multiprocessing
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pytest
import torch

import iobench
from iobench.storage.remote.file_system import locate

pytestmark = pytest.mark.slow


@pytest.fixture
def sftp(tmp_path, impatient):
    asyncssh, _ = pytest.importorskip("asyncssh"), pytest.importorskip("paramiko")

    class Login(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, user, password):
            return password == "word"

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Login,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(tmp_path)),
        )

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    server = asyncio.run_coroutine_threadsafe(listen(), loop).result()
    yield f"sftp://ann:word@127.0.0.1:{server.get_port()}", {"look_for_keys": False, "allow_agent": False}
    loop.call_soon_threadsafe(server.close)


@pytest.fixture
def ftp(tmp_path, impatient):
    pytest.importorskip("pyftpdlib")
    from pyftpdlib import authorizers, handlers, ioloop, servers

    class Users(authorizers.DummyAuthorizer):
        def has_perm(self, username, perm, path=None):
            return not (perm == "l" and path.endswith("private"))

    class Handler(handlers.FTPHandler):
        authorizer, auth_failed_timeout = Users(), 0.001

    Handler.authorizer.add_user("ann", "word", str(tmp_path))
    server, done = servers.FTPServer(("127.0.0.1", 0), Handler, ioloop.IOLoop()), threading.Event()

    def serve():
        while not done.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    threading.Thread(target=serve, daemon=True).start()
    yield f"ftp://ann:word@127.0.0.1:{server.address[1]}", {}
    done.set()


@pytest.fixture(params=["sftp", "ftp"])
def file_server(request):
    return request.getfixturevalue(request.param)


def assert_reads(reader):
    requests = [(item, np.s_[at : at + 2]) for item in range(4) for at in range(7)]
    requests += [(3, np.s_[at : at + 2]) for at in range(10_000, 300_000, 30_000)]
    assert [found[0] for found in reader.read_batch(requests)] == [item + at.start for item, at in requests]
    np.testing.assert_array_equal(reader.read(3), 3 + np.arange(300_000))


def test_threads_and_forked_workers_read_a_file_server(file_server, arrays):
    url, options = file_server
    assert_reads(iobench.open(f"{url}/arrays", storage_options=options))
    dataset = iobench.Dataset(url, 4, seed=0, storage_options=options)
    wanted = dataset[list(range(4))]
    if "fork" in multiprocessing.get_all_start_methods():
        loader = torch.utils.data.DataLoader(
            dataset, 2, num_workers=2, multiprocessing_context="fork", timeout=60
        )
        assert torch.equal(torch.cat(list(loader)), wanted)
    assert torch.equal(dataset[list(range(4))], wanted)


def test_a_file_server_notices_a_change_a_wrong_login_and_a_wrong_port(
    file_server, arrays, closed_port, clock
):
    url, options = file_server
    reader = iobench.open(f"{url}/arrays/3.npy", storage_options=options)
    reader.read(0)
    np.save(arrays / "3.npy", np.ones(200_000, np.float32))
    assert reader.read(0).shape == (200_000,)
    for wrong, message in [
        (url.replace("word", "SECRET"), "check the credentials"),
        (f"{url.rpartition(':')[0]}:{closed_port}", "check the address"),
        (f"{url}/absent", "no such file"),
    ]:
        with pytest.raises(iobench.Error, match=message) as caught:
            iobench.open(f"{wrong}/arrays", storage_options=options)
        assert "SECRET" not in str(caught.value)
    assert clock.now_s < 3


def test_a_lost_session_is_made_again(file_server, arrays):
    url, options = file_server
    store, path = locate(f"{url}/arrays/3.npy", options)
    blob = store.open(path)
    store.driver(path).ask(
        path,
        lambda driver: (driver.ftp if url.startswith("ftp") else driver.client._transport).sock.shutdown(2),
    )
    assert blob.read(2_000_000, 99) == (arrays / "3.npy").read_bytes()[2_000_000:2_000_099]


def test_a_forbidden_folder_on_ftp_is_not_empty(ftp, arrays):
    (arrays / "private").mkdir()
    with pytest.raises(iobench.UnavailableError, match="private"):
        iobench.open(f"{ftp[0]}/arrays")


def test_sftp_follows_links_as_the_disk_does(sftp, arrays, tmp_path):
    url, options = sftp
    (folder := tmp_path / "linked").mkdir()
    for name, target in {"a.npy": "../arrays/1.npy", "all": "../arrays", "loop": "."}.items():
        (folder / name).symlink_to(target)
    reader = iobench.open(f"{url}/linked", storage_options=options)
    assert reader.keys == iobench.open(folder).keys
    assert reader.read("a.npy")[0] == 1


def as_json(answer):
    return 200, {"Content-Type": "application/json"}, json.dumps(answer).encode()


@pytest.fixture
def google(web, arrays, monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # that asks Google itself
    pytest.importorskip("gcsfs")
    web.put(arrays)
    download = web.answer

    def entry(path):
        status, encoding = path.stat(), {"contentEncoding": "gzip"} if path.suffix == ".bin" else {}
        return {"name": f"data/{path.name}", "size": status.st_size, "etag": status.st_mtime_ns, **encoding}

    def answer(request, body):
        url = urlsplit(request.path)
        name, query = unquote(url.path.partition("/o/")[2]), parse_qs(url.query)
        path = arrays.parent / name.replace("data", "arrays")
        if "alt" in query and path.suffix == ".bin":
            return 200, {"Content-Encoding": "gzip"}, path.read_bytes()
        if "alt" in query:
            request.path = f"/{name}"
            return download(request, body)
        if name:
            return as_json(entry(path)) if path.is_file() else (404, {}, b"")
        entries = map(entry, arrays.iterdir())
        return as_json({"items": [one for one in entries if one["name"].startswith(query["prefix"][0])]})

    web.answer = answer
    return {"token": "anon", "project": "none", "endpoint_url": web.address}


def test_a_small_object_at_google_costs_two_requests(google, web, arrays):
    reader = iobench.open("gs://bucket/data", storage_options=google)
    web.log.clear()
    assert reader.read(1)[0] == 1
    assert len(web.log) == 2
    assert_reads(reader)
    np.save(arrays / "3.npy", np.ones(200_000, np.float32))
    assert reader.read(3).shape == (200_000,)


def test_google_inflates_and_refuses(google, web, arrays, clock):
    values = np.arange(900_000).astype(np.uint8)
    (arrays / "a.bin").write_bytes(gzip.compress(values))
    reader = iobench.open("gs://bucket/data/a.bin", dtype="uint8", storage_options=google)
    for _ in range(2):
        np.testing.assert_array_equal(reader.read(0), values)
    web.fault = lambda method, path: 403
    with pytest.raises(iobench.UnavailableError, match="check the credentials"):
        reader.read(0)
    assert clock.now_s == 0


@pytest.mark.parametrize("repository", ["ann/set", "ann/set@main"])
def test_a_hubs_repository_is_read_with_few_requests_and_its_token_stays_there(repository, new_web, arrays):
    pytest.importorskip("huggingface_hub")
    hub, files = new_web(), new_web()
    url = files.put(arrays)
    folder = {"type": "directory", "path": "data", "oid": "0"}
    entries = [
        {"type": "file", "path": f"data/{p.name}", "size": p.stat().st_size, "oid": "0"}
        for p in arrays.iterdir()
    ]

    def answer(request, body):
        path = unquote(urlsplit(request.path).path).rstrip("/")
        if name := path.partition("/datasets/ann/set/resolve/main/data")[2]:
            return 302, {"Location": url + name}, b""
        if "/paths-info/" in path:
            asked = unquote(body.decode())
            return as_json(
                [one for one in (folder, *entries) if one["path"] in parse_qs(asked).get("paths", [])]
            )
        answers = {"": {"id": "ann/set"}, "/revision/main": {"id": "ann/set"}}
        answers |= {"/tree/main": [folder], "/tree/main/data": entries}
        found = answers.get(path.removeprefix("/api/datasets/ann/set"))
        return as_json(found) if found else (404, {"X-Error-Code": "EntryNotFound"}, b"")

    hub.answer, options = answer, {"endpoint": hub.address, "token": "SECRET"}
    for inner in ("", "/data"):
        reader = iobench.open(f"hf://datasets/{repository}{inner}", storage_options=options)
        assert all("/datasets/ann/set/" in f"{urlsplit(path).path}/" for _, path in hub.log)
        assert_reads(reader)
        hub.log.clear()
        reader.read(3)
        assert not hub.log
    assert all("SECRET" in headers["authorization"] for headers in hub.headers)
    assert not any("authorization" in headers for headers in files.headers)
