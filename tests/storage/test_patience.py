"""Outages are ridden out and wrong addresses are not, on a clock that moves only while someone sleeps."""

import itertools
import pickle
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import iobench
from iobench.storage.overlap import is_given_up, overlap
from iobench.storage.remote import driver, file_system, patience, response

BY_DRIVER = {"s3": {"default_block_size": 2**23}, "http": {"ssl": False}}


@pytest.fixture(
    params=[
        "web-direct",
        "web-driver",
        *(pytest.param(f"bucket-{way}", marks=pytest.mark.slow) for way in ("direct", "driver")),
    ]
)
def served(request, arrays):
    """A server, and a function that opens a small file on it."""
    name, way = request.param.split("-")
    url = (server := request.getfixturevalue(name)).put(arrays)
    return server, lambda: iobench.open(f"{url}/1.npy", storage_options=BY_DRIVER if way == "driver" else {})


@pytest.mark.parametrize("fault", [503, "drop"])
def test_minutes_of_outage_are_ridden_out_with_few_requests_and_a_line(fault, served, clock, caplog):
    server, open_file = served
    reader, state = open_file(), random.getstate()
    reader.close()
    server.log.clear()
    server.fault = lambda method, path: fault if clock.now_s < 300 else None
    assert reader.read(0)[0] == 1
    assert clock.now_s < 330 and len(server.log) < 90
    assert 1 <= caplog.text.count("retrying for up to 10 minutes") <= 5
    assert random.getstate() == state


def test_retry_after_is_obeyed_from_the_first_request_on(served, clock):
    (server, open_file), asked_s = served, []

    def throttle(method, path):
        asked_s.append(clock.now_s)
        return (429, {"Retry-After": "90"}, b"") if clock.now_s < 90 else None

    server.fault = throttle
    assert open_file().read(0)[0] == 1
    assert asked_s[0] == 0 and 90 <= asked_s[1] < 120


def test_retry_after_may_be_a_date_or_nonsense():
    date = "Mon, 01 Jan 2024 00:0{}:00 GMT".format
    assert patience.busy(503, {"retry-after": date(3), "date": date(1)}).retry_after_s == 120
    assert [patience.busy(503, {"retry-after": text}).retry_after_s for text in ("x", "-1", "nan")] == [0] * 3


def test_an_outage_ends_in_an_error_which_the_next_request_does_not_wait_for(web, arrays, clock):
    url, web.fault = web.put(arrays), lambda method, path: 500
    for _ in range(2):
        with pytest.raises(iobench.UnavailableError, match="status 500"):
            iobench.open(f"{url}/1.npy")
        assert 600 <= clock.now_s < 630


def test_a_wait_that_is_longer_than_our_patience_is_not_begun(web, arrays, clock):
    web.fault = lambda method, path: (429, {"Retry-After": "3600"}, b"")
    with pytest.raises(iobench.UnavailableError, match="left alone for 60 minutes"):
        iobench.open(f"{web.put(arrays)}/1.npy")
    assert clock.now_s == 0


@pytest.mark.parametrize(
    "options", [{}, pytest.param(BY_DRIVER, marks=pytest.mark.slow)], ids=["direct", "driver"]
)
def test_a_wrong_address_fails_at_once(options, bucket, web, arrays, closed_port, clock, monkeypatch):
    web.put(arrays)
    web.signature = "needed"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed_port}")
    for place in (f"http://127.0.0.1:{closed_port}", "http://no-such-host.test", web.address, "s3://data"):
        clock.now_s = 0
        with pytest.raises(iobench.UnavailableError, match=r"check the address|status 403"):
            iobench.open(f"{place}/a.npy", storage_options=options)
        assert clock.now_s < 3


def test_a_worker_that_starts_in_an_outage_knows_that_the_address_is_right(web, arrays, clock):
    sent = pickle.dumps(iobench.open(web.put(arrays)))
    file_system._client.cache_clear()
    web.fault = lambda method, path: "drop" if clock.now_s < 100 else None
    assert pickle.loads(sent).read(2)[0] == 2


def test_a_body_that_trickles_is_asked_for_again(served, arrays, monkeypatch):
    server, open_file = served
    (reader := open_file()).close()
    np.save(arrays / "1.npy", np.ones(10_000))
    server.put(arrays)
    ticks, faults = itertools.count(), ["trickle"]
    monkeypatch.setattr(response, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 4))
    monkeypatch.setattr(driver, "_DEADLINES_S", (0.05, 60))
    monkeypatch.setattr(driver, "_SLOWEST_BYTES_PER_S", 1e12)
    server.log.clear()
    server.fault = lambda method, path: faults.pop() if faults else None
    assert reader.read(0)[0] == 1
    assert len(server.log) >= 2


def test_ctrl_c_does_not_wait_for_the_retries_of_other_threads(clock):
    main, is_waiting, seen = threading.get_ident(), threading.Event(), []

    def attempt(number):
        is_waiting.set()
        clock.now_s = 0  # so that patience never runs out
        raise patience.BusyError("down")

    def read(item):
        if threading.get_ident() == main:
            is_waiting.wait(60)
            raise KeyboardInterrupt
        try:
            patience.Patience().persistently("http://a.test/x", attempt)
        except iobench.UnavailableError as error:
            seen.append(str(error))
            raise

    with pytest.raises(KeyboardInterrupt):
        overlap(read, [0, 1])
    assert seen == ["http://a.test/x: the read was interrupted"]
    assert not is_given_up()
