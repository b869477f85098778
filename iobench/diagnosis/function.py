"""`iobench run --baseline module:function`: a profile of that function on the dataset's items."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from iobench.core.errors import Error
from iobench.diagnosis.contenders.preparation import describe_workload
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.profile import Options, profile_object
from iobench.diagnosis.scheduling import Budget
from iobench.reading.source import Source
from iobench.report.display import ProfileReport
from iobench.results.profile import ProfileFix
from iobench.system.signals import scratch_folder

_SCRIPT = (
    "import functools\nfrom iobench.diagnosis.function import load\nloader = functools.partial(load, {!r})\n"
)
_LEAST_BATCHES = 200
"""Of an epoch, so that a fix can be timed within one. A small dataset's items then come several times."""


def load(path: str) -> Any:
    """Called in the profiled process."""
    from iobench.diagnosis.contenders.baselines import Function

    name, source, workload = pickle.loads(Path(path).read_bytes())
    length = max(workload.epoch_samples, _LEAST_BATCHES * workload.batch_size)
    return Function(name, source, length).loader(workload.batch_size, workload.workers)


def _spelt_for(name: str, result: ProfileReport) -> Iterator[ProfileFix]:
    """The line that calls the function is ours, so a cache around that call needs other code."""
    call, (module, function) = result.advised and result.advised.cached, name.split(":")
    is_around_function = call and Path(call.file).is_relative_to(Path(__file__).parent)
    code = f"import iobench, {module}\nload = iobench.cached({module}.{function}, {result.cache_folder!r})"
    for fix in result.verdict.steps:
        yield (
            fix.model_copy(update={"command": code}) if is_around_function and fix.action == "cache" else fix
        )


def profile_function(name: str, source: Source, flags: Flags, budget: Budget, evict: bool) -> ProfileReport:
    samples, _, workload, _ = describe_workload(source, flags, budget.seconds)
    # The function is given a sample's first item, and finds the others itself.
    firsts = samples.source
    if samples.fields > 1:
        firsts = firsts.take(range(0, firsts.count, samples.fields))
    data = source.fs.local_path(source.path) if evict else None
    options = Options.parse(budget.seconds, flags.step_time_s, data, budget.progress)
    with scratch_folder("iobench-", None) as folder:
        Path(folder, "loader.pickle").write_bytes(pickle.dumps((name, firsts, workload)))
        Path(folder, "iobench_baseline.py").write_text(_SCRIPT.format(f"{folder}/loader.pickle"), "utf-8")
        try:
            result = profile_object(f"{folder}/iobench_baseline.py", "loader", options)
        except Error as error:
            raise Error(f"the baseline {name} cannot be run: {error}") from error
    verdict = result.verdict.model_copy(update={"steps": list(_spelt_for(name, result))})
    return result.model_copy(update={"subject": name, "verdict": verdict})
