"""`iobench apply`: a whole training with a profile's measured fixes in force."""

import json
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import NoReturn

from iobench.core.errors import blame
from iobench.diagnosis.advice.fixes import in_words
from iobench.diagnosis.profiling import launch
from iobench.probe.channel import APPLY_VARIABLE
from iobench.results.profile import Profile


def _environment(result: Profile) -> dict[str, str]:
    if result.advised is None:
        return dict(os.environ)
    facts = result.loader
    place = f"{os.path.basename(facts.file)}:{facts.line}"
    plan = {
        "loader": facts.model_dump(exclude={"flags": True, "setup": {"contender"}}),
        "setup": result.advised.model_dump(),
        "cache_folder": result.cache_folder,
        "sources": result.sources,
        "description": f"using {in_words(facts.setup, result.advised)} at {place}",
    }
    return launch.environment({APPLY_VARIABLE: json.dumps(plan)})


def apply(result: Profile, words: Sequence[str]) -> NoReturn:
    """Become the command, so that its signals, its output and its exit status are its own."""
    variables = _environment(result)
    try:
        if os.name == "nt":  # where `exec` returns to the shell at once
            signal.signal(signal.SIGINT, lambda *_: None)
            raise SystemExit(subprocess.call(words, env=variables))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(words[0], list(words), variables)
    except OSError as error:
        raise blame(words[0], error) from error
