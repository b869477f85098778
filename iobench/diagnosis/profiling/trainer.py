"""The running trainer, as iobench sees it: orders go in, and events come out."""

import json
import os
import time
from collections.abc import Callable
from typing import Any

from iobench.diagnosis.profiling.events import Events, Process, is_running
from iobench.diagnosis.profiling.launch import Launched
from iobench.diagnosis.scheduling import Budget
from iobench.probe.channel import ORDERS, now

_POLL_S = 0.05


class Finished(Exception):
    """The command has ended by itself."""


class Trainer:
    def __init__(self, folder: str, launch: Callable[[str], Launched], budget: Budget) -> None:
        self.folder, self.events, self.budget = folder, Events(folder), budget
        self._orders: dict[str, Any] = {"iobench": os.getpid(), "tasks": []}
        self.order()
        self.launched = launch(folder)

    def order(self, **orders: Any) -> None:
        if orders and orders.items() <= self._orders.items():
            return None
        self._orders.update(orders)
        path = os.path.join(self.folder, ORDERS)
        with open(f"{path}.new", "w") as file:
            json.dump(self._orders, file)
        while True:
            try:
                return os.replace(f"{path}.new", path)
            except PermissionError:  # on Windows, while a probe reads it
                time.sleep(0.01)

    def assign(self, kind: str, **fields: Any) -> int:
        """Have the training thread do something between two batches. Return the task's number."""
        self.order(tasks=[*self._orders["tasks"], {"kind": kind, **fields}])
        return len(self._orders["tasks"])

    def ask(self, kind: str, timeout_s: float, **fields: Any) -> dict[str, Any]:
        """Assign a task that runs in a fork, and return its answer, or else a `failure`."""
        task = self.assign(kind, timeout_s=timeout_s, **fields)
        self.wait(lambda: task in self.events.answers, max(0, self.budget.left_s) + timeout_s)
        return self.events.answers.get(task, {"failure": "the script took no batch meanwhile"})

    def wait(self, until: Callable[[], object], timeout_s: float) -> bool:
        deadline_s = now() + timeout_s
        while True:
            has_ended = self.launched.poll() is not None and not any(
                is_running(p.handle) for p in self.ranks()
            )
            self.events.read()
            if until():
                return True
            if has_ended:
                raise Finished
            if now() > deadline_s:
                return False
            time.sleep(_POLL_S)

    def ranks(self) -> list[Process]:
        """The processes that train. If none has made a backward pass, those that take batches."""
        found = [process for process in self.events.processes.values() if process.thread is not None]
        found = [process for process in found if process.steps] or found
        return sorted([p for p in found if is_running(p.handle)] or found, key=lambda process: process.rank)
