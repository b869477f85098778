"""The one policy for asking again: an outage is ridden out, and a wrong address fails at once."""

import email.utils
import itertools
import logging
import math
import random
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from iobench.core.errors import OutageError, UnavailableError
from iobench.core.urls import public, redacted
from iobench.storage.overlap import is_given_up

T = TypeVar("T")
MOST_WAIT_S = 600
RETRIED_STATUSES = frozenset({408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524})
_PAUSES_S = (0, 0.05, 0.15, 0.5, 1.5, 4, 10, 20)
_FEW_ATTEMPTS, _FEW_ATTEMPTS_S = 5, 30
_UNSAID_S, _SAY_AGAIN_S, _GIVEN_UP_S = 1, 60, 60
_NAP_S = 0.1


class RefusedError(UnavailableError):
    """The server will not say whether there is such a file."""


class PassingError(Exception):
    """Another attempt may succeed. By itself, it is worth only a few."""


class UnreachedError(PassingError):
    """No answer came. That is an outage if the server has answered before, and else a wrong address."""


class BusyError(PassingError):
    """The server is there, but cannot serve now."""

    def __init__(self, reason: str, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


def http_seconds(date: str) -> float:
    parsed = email.utils.parsedate_tz(date)
    return email.utils.mktime_tz(parsed) if parsed else 0


def busy(status: int, headers: Mapping[str, str]) -> BusyError:
    """`Retry-After` is a number of seconds, or a date by the server's clock."""
    after = headers.get("retry-after", "")
    try:
        after_s = float(after)
    except ValueError:
        after_s = http_seconds(after) - (http_seconds(headers.get("date", "")) or time.time())
    return BusyError(f"status {status}", after_s if after_s > 0 else 0)


def _check_is_wanted(url: str) -> None:
    if is_given_up():
        raise OutageError(f"{public(url)}: the read was interrupted")


def _pause(url: str, pause_s: float) -> None:
    until_s = time.monotonic() + pause_s
    while (left_s := until_s - time.monotonic()) > 0:
        time.sleep(min(left_s, _NAP_S))
        _check_is_wanted(url)


class Patience:
    """What is known of one server's health. All threads that ask it share this."""

    def __init__(self) -> None:
        self.has_answered = False
        self._quiet_until_s = self._said_s = self._given_up_s = -math.inf

    def persistently(self, url: str, attempt: Callable[[int], T]) -> T:
        started_s = time.monotonic()
        for number in itertools.count():
            if (quiet_s := self._quiet_until_s - time.monotonic()) > 0:
                _pause(url, quiet_s + random.SystemRandom().uniform(0, min(quiet_s / 4, _PAUSES_S[-1])))
            try:
                result = attempt(number)
                break
            except (FileNotFoundError, RefusedError):
                self.has_answered = True
                raise
            except PassingError as error:
                failure = error
            _check_is_wanted(url)
            _pause(url, self._next_pause_s(url, failure, number, started_s))
        self.has_answered, self._given_up_s = True, -math.inf
        return result

    def _next_pause_s(self, url: str, failure: PassingError, number: int, started_s: float) -> float:
        """Raise where another attempt is of no use."""
        now_s, what = time.monotonic(), redacted(f"{public(url)}: {failure}")
        waited_s, asked_s = now_s - started_s, 0.0
        if isinstance(failure, BusyError):
            self.has_answered, asked_s = True, failure.retry_after_s
        if asked_s > MOST_WAIT_S:
            raise OutageError(f"{what}; the server asks to be left alone for {asked_s / 60:.0f} minutes")
        self._quiet_until_s = max(self._quiet_until_s, now_s + asked_s)
        # The program's own generator is left alone, and workers that share its seed do not move in step.
        pause_s = _PAUSES_S[min(number, len(_PAUSES_S) - 1)] * random.SystemRandom().uniform(0.5, 1)
        is_outage = self.has_answered and isinstance(failure, BusyError | UnreachedError)
        if not is_outage or now_s < self._given_up_s + _GIVEN_UP_S:  # we just gave up on an outage
            if number + 1 < _FEW_ATTEMPTS and waited_s < _FEW_ATTEMPTS_S:
                return pause_s
            raise OutageError(what if self.has_answered else f"{what}; check the address, and any proxy")
        if waited_s >= MOST_WAIT_S:
            self._given_up_s = now_s
            raise OutageError(f"{what}, still after {waited_s / 60:.0f} minutes of trying")
        if waited_s + max(pause_s, asked_s) >= _UNSAID_S and now_s >= self._said_s + _SAY_AGAIN_S:
            self._said_s = now_s
            logging.getLogger("iobench").warning(
                "%s; waiting, and retrying for up to %d minutes", what, MOST_WAIT_S // 60
            )
        return pause_s
