"""Our head of a response against http.client's own."""

import contextlib
import functools
import http.client
import socket
import threading
import time

import pytest

from iobench.storage.remote.response import Response

OURS = functools.partial(Response, timeout_s=60)


def send_and_close(server, *parts, pause_s=0):
    with server, contextlib.suppress(OSError):
        for part in parts:
            server.sendall(part)
            time.sleep(pause_s)


def begun(kind, sent):
    server, client = socket.socketpair()
    with server, client:
        server.settimeout(5)
        threading.Thread(target=send_and_close, args=(server.dup(), sent)).start()
        response = kind(client)
    response.begin()
    return response


@pytest.mark.parametrize(
    "sent",
    [
        b"HTTP/1.1 206 Partial\r\nETag: a:b\r\nCONTENT-LENGTH:  3 \r\n\r\nabcnext",
        b"HTTP/1.1 200\nContent-Length: 3\nConnection: Close\n\nabc",
        b"HTTP/1.0 200 OK\r\nContent-Length: 3\r\n\r\nabc",
        b"HTTP/1.1 200 OK\r\n\r\nabc",
        b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\nabc",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 None\r\n\r\nnext",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n",
    ],
)
def test_a_response_reads_as_in_http_client(sent):
    ours, theirs = begun(OURS, sent), begun(http.client.HTTPResponse, sent)
    assert ours.fields == {name.lower(): value.strip() for name, value in theirs.getheaders()}
    assert (ours.status, ours.will_close, ours.read()) == (theirs.status, theirs.will_close, theirs.read())


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"SSH-2.0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Le",
        b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 999 + b"\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc",
    ],
    ids=range(5),
)
def test_what_is_cut_or_not_http_fails(sent):
    with pytest.raises(http.client.HTTPException):
        begun(OURS, sent).read()


def test_the_sockets_short_time_out_holds_only_until_the_first_byte():
    server, client = socket.socketpair()
    with client:
        client.settimeout(0.01)
        with pytest.raises(TimeoutError):
            OURS(client).begin()
        server.sendall(b"HTTP/1.1 200 OK\r\n")
        rest = (server, b"Content-Length: 3\r\n", b"\r\na", b"bc")
        threading.Thread(target=send_and_close, args=rest, kwargs={"pause_s": 0.05}).start()
        (response := OURS(client)).begin()
        assert response.read() == b"abc"
