"""What the training thread does for iobench between two batches."""

from __future__ import annotations

import functools
import sys
from typing import Any

from .channel import emit, now
from .feeds import FunctionFeed, feeds, function_facts
from .places import QUEUE_PACKAGES, package_of
from .replacing import function_with

_DISCOVERY_FROM, _LEAST_STEPS, _MOST_STEPS, _DISCOVERY_S = 2, 3, 40, 0.5


class Tasks:
    def __init__(self) -> None:
        self._done = 0
        self._discovery: Any = None
        self._began_s = 0.0
        self._feed_codes: set[Any] = set()

    def after_step(self, step: int) -> None:
        if step == _DISCOVERY_FROM:
            if sys.getprofile() is not None:  # the script profiles itself
                emit("sources", now(), [])
                return
            from .discovery import Discovery

            self._discovery, self._began_s = Discovery(), now()
            sys.setprofile(self._discovery)
        elif self._discovery:
            self._discovery.step = steps = step - _DISCOVERY_FROM
            if steps >= _MOST_STEPS or (steps >= _LEAST_STEPS and now() - self._began_s > _DISCOVERY_S):
                sys.setprofile(None)
                self._wrap(self._discovery.found())
                self._discovery = None

    def _wrap(self, sources: list[Any]) -> None:
        for source in sources:
            facts, call = source.facts, source.facts["taken"]
            self._feed_codes.add(source.code)
            is_shared = package_of(call["module"]) in QUEUE_PACKAGES
            can_wrap = not (facts["uses_loader"] or facts["is_generator"] or is_shared)
            if can_wrap and (function := function_with(source.code)):
                call["name"] = function.__qualname__
                feed = FunctionFeed(function_facts(call), function, call)
                facts["feed"] = feeds.add(feed, {"taken": call}).number
        emit("sources", now(), [source.facts for source in sources])

    def carry_out(self, tasks: list[dict[str, Any]], *, is_first_rank: bool) -> None:
        """A task may itself reach a boundary, so each counts as done when it begins."""
        while self._done < len(tasks):
            task, self._done = tasks[self._done], self._done + 1
            if task.get("on_all_ranks") or is_first_rank:
                getattr(self, f"_{task['kind']}")(self._done, task)
            emit("done", self._done, now())

    def _feed(self, task: dict[str, Any]) -> Any:
        """Another rank may have met its loaders in another order."""
        wanted = task["feed"]
        same = (f for f in feeds.all if all(f.facts.get(name) == wanted.get(name) for name in wanted))
        return next(same, None)

    def _use(self, number: int, task: dict[str, Any]) -> None:
        if feed := self._feed(task):
            feeds.cache_folder = task["cache_folder"]
            feed.version, feed.swaps_at_once = number, task["at_once"]
            feed.use(task["setup"])

    def _drain(self, number: int, task: dict[str, Any]) -> None:
        from .devices import Draining

        if task["where"]:
            sys.setprofile(Draining(self._feed_codes, everywhere=task["where"] == "everywhere"))
        else:
            sys.setprofile(None)

    def _drive(self, number: int, task: dict[str, Any]) -> None:
        """Leave the script's loop for good, and iterate its loader with the step time that was given."""
        from .driver import drive

        emit("done", number, now())
        drive(self._feed(task).loader(), task["step_s"])

    def _aside(self, number: int, task: dict[str, Any], work: Any, *arguments: Any) -> None:
        from .side import run_aside

        feed = self._feed(task)
        if feed is None or (loader := feed.loader()) is None:
            emit("answer", number, {"failure": "the loader no longer exists"})
        else:
            run_aside(number, functools.partial(work, loader, feed.own_iter, *arguments), task["timeout_s"])

    def _inspect(self, number: int, task: dict[str, Any]) -> None:
        from .inspection import inspect

        self._aside(number, task, inspect, task["seconds"], task["cache_folder"], task["data"])

    def _compare(self, number: int, task: dict[str, Any]) -> None:
        from .comparing import digests

        self._aside(number, task, digests, task["setups"], task["samples"])

    def _fill(self, number: int, task: dict[str, Any]) -> None:
        """Fill the cache for the batches that come next, or for a whole epoch, and then use it."""
        from .comparing import fill

        feed = self._feed(task)
        current, loader = feed and feed.current(), feed and feed.loader()
        if task["at_once"] and current and current.can_swap:
            indices = current.look_ahead(task["batches"])
        else:
            indices = getattr(loader, "_index_sampler", None)  # which only the fork draws from
        self._aside(number, task, fill, task["filling"], indices, task["cache_folder"], task["seconds"])
        self._use(number, task)
