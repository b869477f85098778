"""Saying at which of the user's lines a process is stuck."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterable
from typing import IO

import psutil

from iobench.diagnosis.profiling.places import is_own

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)
_MOST_ASKED = 8


def stuck_at(processes: Iterable[psutil.Process], stacks: IO[str]) -> str:
    """Have `faulthandler` write each one's stacks to a file. SIGURG is ignored by any other process."""
    places = []
    for process in list(processes)[:_MOST_ASKED]:
        start = stacks.seek(0, os.SEEK_END)
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGURG)
            time.sleep(0.05)
        stacks.seek(start)
        frames = _FRAME.findall(stacks.read())
        places += [
            f"{os.path.basename(file)}:{line} in {name}" for file, line, name in frames if is_own(file)
        ][:1]
    return f"; it was at {' and '.join(list(dict.fromkeys(places))[:3])}" if places else ""
