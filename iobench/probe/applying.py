"""Keeping a profile's fixes in force for a whole training. Nothing is sampled or timed."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from .feeds import Feed, FunctionFeed, feeds, function_facts
from .replacing import find
from .variants import shifts_changes


def _say(text: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        sys.stderr.write(f"iobench: {text}\n")


def _differences(facts: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    names = ("dataset", "batch_size", "is_iterable", "is_shuffled", "start_method", "setup")
    return [name for name in names if name in facts and facts[name] != wanted[name]]


class Applying:
    def __init__(self, plan: dict[str, Any]) -> None:
        self.flags: dict[str, str] = {}
        self._plan, self._process = plan, os.getpid()
        self._steps, self._has_met = 0, False
        feeds.cache_folder = plan["cache_folder"]
        feeds.on_new = self._meet
        feeds.on_failure = lambda feed, reason: _say(f"back to your own settings: {reason}")
        atexit.register(self._report_miss)

    def _meet(self, feed: Feed) -> None:
        facts, wanted = feed.facts, self._plan["loader"]
        if any(facts[name] != wanted[name] for name in ("kind", "file", "line")):
            return
        if not (differences := _differences(facts, wanted)):
            if facts.get("samples") == wanted["samples"] and self._is_same_code():
                self._has_met = True
                self._use(feed, self._plan["setup"])
        elif not self._has_met:
            self._plan["differences"] = differences

    def _use(self, feed: Feed, setup: dict[str, Any]) -> None:
        # A stream has no indices from which the script's own loader could take over in mid-epoch.
        if feed.facts.get("is_iterable") and shifts_changes(feed.today, setup):
            _say(
                "nothing is changed, as the fix could not follow a change to your IterableDataset during an "
                "epoch. If your loop makes none, edit the script, or let iobench profile --patch do it"
            )
        else:
            feed.use(setup)
            _say(self._plan["description"])

    def _is_same_code(self) -> bool:
        """The checks that a fix leaves the samples alone were made on the code as it was."""
        import hashlib

        for path, digest in self._plan["sources"].items():
            try:
                with open(path, "rb") as file:
                    is_same = hashlib.sha256(file.read()).hexdigest() == digest
            except OSError:
                is_same = False
            if not is_same:
                self._plan["differences"] = [os.path.basename(path)]
                return False
        return True

    def before_step(self) -> None:
        pass

    def step(self, began_s: float) -> None:
        self._steps += 1
        wanted = self._plan["loader"]
        if self._steps == 1 and wanted["kind"] == "function" and (function := find(call := wanted["taken"])):
            feeds.add(FunctionFeed(function_facts(call), function, call), {"taken": call})
        if self._steps == 2:
            self._report_miss(is_final=False)

    def _report_miss(self, is_final: bool = True) -> None:
        """A loader that has not been seen at all is reported only at the end: it may be validation's."""
        differences = self._plan.get("differences")
        if self._has_met or not self._steps or os.getpid() != self._process or not (is_final or differences):
            return
        self._has_met = True
        cause = f" ({', '.join(differences)} differs)" if differences else ""
        _say(f"the loader is not the one that was profiled{cause}, so nothing is changed; profile it again")
