"""The parent's end of the trial server: asks for trials, and ends one that overruns."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from typing import IO, cast

from iobench.diagnosis.trials.interface import Data, Failure, Timing, TrialSettings


class TrialProcess:
    """Start it early: the server imports torch while the parent converts its samples."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._sent: dict[int, Data] = {}
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", "iobench.diagnosis.trials.server"],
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

    def measure(self, data: Data, settings: TrialSettings, timeout_s: float) -> Timing | Failure:
        timer = threading.Timer(timeout_s, self._kill)
        timer.daemon = True
        timer.start()
        try:
            inbox = cast(IO[bytes], self._server.stdin)
            pickle.dump((id(data), None if id(data) in self._sent else data, settings), inbox)
            inbox.flush()
            self._sent[id(data)] = data
            return pickle.load(cast(IO[bytes], self._server.stdout))  # type: ignore[no-any-return]
        except (EOFError, OSError, pickle.UnpicklingError):
            timed_out = timer.finished.wait(0.1)
            self.close()
            self._start()
            if timed_out:
                return Failure(f"did not finish a trial in {timeout_s:.0f} s", is_late=True)
            return Failure("crashed the trial process")
        finally:
            timer.cancel()
