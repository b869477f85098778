"""The parent's end of the trial server: sends orders, and ends a visit that overruns."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from typing import IO, Any, cast

from iobench.harness.entries import Arena, Entry, Order, Timing


class Referee:
    """Start it early: the server imports torch while the parent converts its samples."""

    def __init__(self) -> None:
        self._arena: Arena | None = None
        self._start()

    def _start(self) -> None:
        self._is_briefed = False
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", "iobench.harness.server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # one signal then ends it with its children and their workers
        )

    def _kill(self) -> None:
        if self._server.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL) if hasattr(os, "killpg") else self._server.kill()

    def close(self) -> None:
        self._kill()
        with contextlib.suppress(OSError):
            self._server.communicate()

    def _send(self, message: Any) -> None:
        orders = cast(IO[bytes], self._server.stdin)
        pickle.dump(message, orders)
        orders.flush()

    def brief(self, arena: Arena) -> None:
        self._arena = arena

    def enter(self, name: str, entry: Entry) -> None:
        assert self._arena
        self._arena.entries[name] = entry
        if self._is_briefed:
            self._send({name: entry})

    def visit(self, order: Order, timeout_s: float) -> dict[str, Timing] | str:
        """Return the timings by cache state, or why there are none."""
        timer = threading.Timer(timeout_s, self._kill)
        timer.daemon = True
        timer.start()
        try:
            if not self._is_briefed:
                self._send(self._arena)
                self._is_briefed = True
            self._send(order)
            return pickle.load(cast(IO[bytes], self._server.stdout))  # type: ignore[no-any-return]
        except (EOFError, OSError, pickle.UnpicklingError):
            timed_out = timer.finished.wait(0.1)
            self.close()
            self._start()
            return (
                f"did not finish a trial in {timeout_s:.0f} s" if timed_out else "crashed the trial process"
            )
        finally:
            timer.cancel()
