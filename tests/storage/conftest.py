"""Servers on loopback: S3 (moto's, or MinIO if IOBENCH_MINIO names its program), and a web server."""

import contextlib
import http.client
import http.server
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import numpy as np
import pytest

from iobench.storage.remote import file_system, patience

KEY, SECRET = "dummy-key", "dummy-secret-0123"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.log.append((self.command, self.path))
        server.headers.append({name.lower(): value for name, value in self.headers.items()})
        fault = server.fault(self.command, self.path)
        if fault == "stall":
            server.closing.wait(60)
        if fault in ("drop", "stall"):
            self.close_connection = True
            return
        if isinstance(fault, int):
            code = {403: "AccessDenied", 404: "NoSuchBucket"}.get(fault, "SlowDown")
            status, headers, body = fault, {}, f"<Error><Code>{code}</Code></Error>".encode()
        elif isinstance(fault, tuple):
            status, headers, body = fault
        else:
            status, headers, body = server.answer(self, body)
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = fault in ("cut", "trickle")
        if fault == "trickle":
            for at in range(len(body)):
                if server.closing.wait(0.01):
                    break
                self.wfile.write(body[at : at + 1])
            return
        self.wfile.write(
            b"" if self.command == "HEAD" else body[: len(body) // 2] if fault == "cut" else body
        )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond


class Server(http.server.ThreadingHTTPServer):
    """`fault(method, path)` may return a status, a whole answer, "cut", "drop", "stall" or "trickle"."""

    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.headers = []
        self.log, self.fault, self.closing = [], lambda method, path: None, threading.Event()
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        pass  # a client has given up on a request

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Web(Server):
    has_ranges = has_pages = True
    signature = ""
    stated = ()
    """Further headers of each file."""

    def put(self, folder):
        self.folder = Path(folder)
        return f"{self.address}/data"

    def answer(self, request, body):
        url = urlsplit(request.path)
        path = self.folder / unquote(url.path).removeprefix("/data").lstrip("/")
        if self.signature not in url.query:
            return 403, {}, b""
        if not url.path.startswith("/data"):
            return 404, {}, b""
        if path.is_dir() and self.has_pages:
            links = "".join(f'<a href="{quote(p.name)}{"/" * p.is_dir()}">x</a>' for p in path.iterdir())
            return 200, {"Content-Type": "text/html"}, f'<a href="../">up</a>{links}'.encode()
        if not path.is_file():
            return 404, {}, b""
        data, headers = path.read_bytes(), {"ETag": str(path.stat().st_mtime_ns), **dict(self.stated)}
        if not self.has_ranges or "Range" not in request.headers:
            return 200, headers, data
        first, last = request.headers["Range"].removeprefix("bytes=").split("-")
        part = range(len(data))[slice(int(first), int(last) + 1) if first else slice(-int(last), None)]
        if not part:
            return 416, {}, b""
        headers["Content-Range"] = f"bytes {part[0]}-{part[-1]}/{len(data)}"
        return 206, headers, data[part.start : part.stop]


class Bucket(Server):
    """A new bucket, behind a proxy that can fail."""

    def __init__(self, port, tls=None):
        import s3fs

        super().__init__(tls)
        self._port, self.url = port, f"s3://b{uuid.uuid4().hex[:12]}"
        self.direct = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False)
        self.direct.mkdir(self.url)

    def put(self, folder):
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        self.direct.pipe({f"{self.url}/data/{path.relative_to(folder)}": path.read_bytes() for path in files})
        return f"{self.url}/data"

    def names(self):
        return sorted(name.partition("/")[2] for name in self.direct.find(self.url))

    def answer(self, request, body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        connection.request(request.command, request.path, body or None, dict(request.headers))
        response = connection.getresponse()
        dropped = ("connection", "transfer-encoding", *["content-length"] * (request.command != "HEAD"))
        headers = {
            name.title(): value for name, value in response.getheaders() if name.lower() not in dropped
        }
        answer = response.status, headers, response.read()
        connection.close()
        return answer


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    pytest.importorskip("s3fs")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    if minio := os.environ.get("IOBENCH_MINIO"):
        folder = tmp_path_factory.mktemp("minio")
        command = [
            minio,
            "server",
            "--quiet",
            "--address",
            f"127.0.0.1:{port}",
            "-S",
            folder / "c",
            folder / "d",
        ]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = dict(MINIO_ROOT_USER=KEY, MINIO_ROOT_PASSWORD=SECRET, MINIO_UPDATE="off", MINIO_BROWSER="off")
    with subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        for _ in range(600):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)) or server.poll() is not None:
                    break
            time.sleep(0.1)
        yield port
        server.kill()


class Clock:
    """Stands in for the module `time`. It moves only while someone sleeps."""

    time = staticmethod(time.time)

    def __init__(self):
        self.now_s = 0.0

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds + 1e-9


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(patience, "time", fake := Clock())
    file_system._client.cache_clear()  # these remember times, and who has answered
    return fake


@pytest.fixture
def impatient(monkeypatch, clock):
    look_up = socket.getaddrinfo

    def on_loopback(name, *arguments, **options):
        if name not in ("127.0.0.1", b"127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return look_up(name, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def bucket(s3_port, monkeypatch, impatient):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = dict(ACCESS_KEY_ID=KEY, SECRET_ACCESS_KEY=SECRET, DEFAULT_REGION="us-east-1")
    for name, value in {**settings, "EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with Bucket(s3_port) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.address)
        pytest.importorskip(
            "s3fs"
        ).S3FileSystem.clear_instance_cache()  # those have an earlier test's address
        yield server


@pytest.fixture
def new_web(impatient):
    with contextlib.ExitStack() as stack:
        yield lambda tls=None: stack.enter_context(Web(tls))


@pytest.fixture
def new_bucket(bucket, s3_port):
    with contextlib.ExitStack() as stack:
        yield lambda tls=None: stack.enter_context(Bucket(s3_port, tls))


@pytest.fixture
def web(new_web):
    return new_web()


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def arrays(tmp_path):
    """A folder of `0.npy` to `3.npy`, each counting up from its number. The last takes several requests."""
    (folder := tmp_path / "arrays").mkdir()
    for number, length in enumerate((9, 9, 9, 300_000)):
        np.save(folder / f"{number}.npy", number + np.arange(length))
    return folder


@pytest.fixture(scope="session")
def every_format(tmp_path_factory):
    """A folder with an item of each kind. Some are larger than what opening an object fetches."""
    import blosc2
    import h5py
    import nibabel
    import soundfile
    import zarr

    folder, rng = tmp_path_factory.mktemp("formats"), np.random.default_rng(0)
    values, sound = (
        rng.integers(-9000, 9000, (8, 200, 200), np.int16),
        rng.integers(-9000, 9000, 400_000, np.int16),
    )
    (folder / "a b+c").mkdir()
    for name in ("long.wav", "long.flac", "long.aiff"):
        soundfile.write(folder / name, sound, 16000)
    for name in ("é 1%.wav", "2.flac", "3.mp3", "4.ogg"):
        soundfile.write(folder / "a b+c" / name, sound[:9000], 16000)
    np.save(folder / "c.npy", values)
    np.save(folder / "f.npy", np.asfortranarray(values))
    np.savez(folder / "stored.npz", x=values)
    np.savez_compressed(folder / "deflated.npz", x=values[:2])
    with h5py.File(folder / "x.h5", "w") as file:
        file["flat"] = values
        file.create_dataset("gzip", data=values, chunks=(4, 50, 50), compression="gzip")
        file.create_dataset("lzf", data=values[:2], compression="lzf")
    group = zarr.create_group(folder / "group.zarr")
    group.create_array("chunks", data=values, chunks=(8, 100, 100))
    group.create_array("in/shards", data=values, chunks=(4, 50, 50), shards=(8, 100, 200))
    group.create_array("sparse", shape=(8, 8), dtype="i2", chunks=(8, 4), fill_value=7)[:, :4] = 1
    zarr.create_array(folder / "v2.zarr", data=values, chunks=(8, 200, 100), zarr_format=2)
    transposed = [zarr.codecs.TransposeCodec(order=(2, 1, 0))]
    zarr.create_array(folder / "library.zarr", data=values[:2], chunks=(2, 200, 100), filters=transposed)
    blosc2.asarray(values, urlpath=str(folder / "x.b2nd"))
    for name in ("x.nii", "x.nii.gz"):
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / name)
    return folder
