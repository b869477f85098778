"""Starting the probe in a process, and again in each of its forks."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from . import hooks, side
from .channel import APPLY_VARIABLE, FOLDER_VARIABLE, LOADER_VARIABLE, channel
from .feeds import feeds
from .places import is_probe


def _start_session(is_fork: bool = True) -> None:
    from .session import Session

    channel.forget()
    if side.is_inside:
        return
    flags = hooks.listener[0].flags if hooks.listener else {}
    worker_of = os.environ.get(LOADER_VARIABLE)
    session = Session(json.loads(worker_of)[0] if worker_of else None)
    session.flags, hooks.listener[:], feeds.all = flags, [session], []
    session.start(is_fork=is_fork)


def _serve_in_spawned_worker() -> None:
    """Such a worker inherits nothing, and has the function only once it has unpickled its dataset."""
    _, call, folder = json.loads(os.environ.get(LOADER_VARIABLE, "[0, null, null]"))
    if call:
        hooks.before_fetch.append(lambda: _serve(call, folder))


def _serve(call: dict[str, Any], folder: str) -> None:
    from .replacing import served_call

    served_call.serve(call, folder)


def _hide_probe_in_tracebacks() -> None:
    show = sys.excepthook

    def show_without_probe(kind: Any, error: BaseException, traceback: Any) -> None:
        entry = traceback
        while entry:
            while entry.tb_next and is_probe(entry.tb_next.tb_frame):
                entry.tb_next = entry.tb_next.tb_next
            entry = entry.tb_next
        show(kind, error, traceback)

    sys.excepthook = show_without_probe


def start_profiling(folder: str) -> None:
    channel.connect(folder)
    _start_session(is_fork=False)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_start_session)
    hooks.install()


def start_from_environment() -> None:
    # A job that was queued, or runs on another machine, inherits the variable but has no such folder.
    if os.path.isdir(os.environ.get(FOLDER_VARIABLE, "")):
        start_profiling(os.environ[FOLDER_VARIABLE])
    elif APPLY_VARIABLE in os.environ:
        from .applying import Applying

        hooks.listener[:] = [Applying(json.loads(os.environ[APPLY_VARIABLE]))]
        hooks.install()
    else:
        return
    _serve_in_spawned_worker()
    _hide_probe_in_tracebacks()
