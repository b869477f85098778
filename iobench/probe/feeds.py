"""What the training thread takes its batches from, and the setup that is in force for each."""

from __future__ import annotations

import sys
import threading
from typing import Any, Callable, Mapping, TypeVar

from .channel import emit, now
from .places import waits_for_feed
from .replacing import replace
from .settings import Settings

IDENTITY = ("kind", "file", "line", "dataset", "samples", "batch_size")
PLAIN_SETUP = {"workers": 0, "on_thread": False, "cached": None, "draft": None}
AnyFeed = TypeVar("AnyFeed", bound="Feed")


class Feed:
    def __init__(self, facts: dict[str, Any]) -> None:
        self.facts, self.number = facts, 0
        self.details: dict[str, Any] = {}
        self.today = self.setup = facts.get("setup", PLAIN_SETUP)
        self.version = 0
        """The number of the task that put the setup in force."""
        self.swaps_at_once = True
        """Whether a new setup takes over in mid-epoch."""

    def use(self, setup: dict[str, Any]) -> None:
        self.setup = setup

    def give_up(self, reason: str) -> None:
        feeds.on_failure(self, reason)
        self.use(self.today)

    def note(self, kind: str, asked_s: float, version: int) -> None:
        torch = sys.modules.get("torch")
        has_gradients = torch.is_grad_enabled() if torch else True
        emit("take", asked_s, now(), self.number, kind, version, threading.get_ident(), has_gradients)


class Feeds:
    """All of a process. `iobench profile` and `iobench apply` each set the callbacks that they need."""

    def __init__(self) -> None:
        self.all: list[Feed] = []
        self.cache_folder = ""
        self.reach_boundary: Callable[[], None] = lambda: None
        """Called between two batches, where the script may be paused or ended."""
        self.on_new: Callable[[Feed], None] = lambda feed: None
        self.on_failure: Callable[[Feed, str], None] = lambda feed, reason: None

    def find(self, facts: Mapping[str, Any]) -> Feed | None:
        for feed in self.all:
            is_same = all(feed.facts.get(name) == facts.get(name) for name in IDENTITY)
            if is_same and feed.today == facts.get("setup", PLAIN_SETUP):
                return feed
        return None

    def add(self, feed: AnyFeed, details: dict[str, Any]) -> AnyFeed:
        feed.number, feed.details = len(self.all), details
        self.all.append(feed)
        self.on_new(feed)
        return feed


feeds = Feeds()


class Ahead:
    """Makes the next call on a thread while the step runs."""

    def __init__(self) -> None:
        self._pool: Any = None
        self._coming: Any = None

    @property
    def is_running(self) -> bool:
        return self._coming is not None

    def wait(self) -> float:
        """Let the call that is under way end, and return the seconds that this took."""
        began_s = now()
        if self._coming is not None:
            self._coming.exception()
        return now() - began_s

    def discard(self) -> bool:
        """Return whether a batch was thrown away."""
        coming, self._coming = self._coming, None
        return coming is not None and coming.exception() is None

    def next(self, fetch: Callable[[], Any], *, goes_on: bool) -> Any:
        coming, self._coming = self._coming, None
        batch = coming.result() if coming else fetch()
        if goes_on:
            from concurrent.futures import ThreadPoolExecutor

            self._pool = self._pool or ThreadPoolExecutor(1)
            self._coming = self._pool.submit(fetch)
        return batch


def comparable(arguments: list[Any]) -> list[Any]:
    """Plain values are compared by value, and all others by identity."""
    from .cache_values import is_plain

    return [value if is_plain(value) else id(value) for value in arguments]


class FunctionFeed(Feed):
    """A function such as `get_batch`, for the calls from one line."""

    def __init__(self, facts: dict[str, Any], function: Any, call: Mapping[str, Any]) -> None:
        super().__init__(facts)
        self._ahead, self._version = Ahead(), 0
        self._inputs: list[Any] = []
        self._settings = Settings()
        replace(function, call, self.take)

    @waits_for_feed
    def take(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        feeds.reach_boundary()
        asked_s, is_fresh, self._version = now(), self._version != self.version, self.version
        if self.setup["on_thread"] or self._ahead.is_running:
            inputs = comparable([*arguments, *options.values()])
            if inputs != self._inputs or self._settings.changed():  # the batch that was loaded ahead is stale
                self._ahead.discard()
                self._inputs, self._settings = inputs, Settings(function, arguments, options)
        batch = self._ahead.next(lambda: function(*arguments, **options), goes_on=self.setup["on_thread"])
        self.note("first" if is_fresh else "batch", asked_s, self.version)
        return batch


def function_facts(call: Mapping[str, Any]) -> dict[str, Any]:
    kind = "augmenter" if call["module"].startswith("batchgenerators") else "function"
    return {"kind": kind, "file": call["file"], "line": call["line"], "dataset": call["name"]}
