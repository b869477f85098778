"""`iobench run --baseline module:function`: a profile of that function on the dataset's items."""

import pickle
from pathlib import Path
from typing import Any

from iobench.core.errors import Error
from iobench.diagnosis.contenders.preparation import describe_workload
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.profile import Options, profile_object
from iobench.diagnosis.scheduling import Budget
from iobench.reading.source import Source
from iobench.report.display import ProfileReport
from iobench.system.signals import scratch_folder

_SCRIPT = "from iobench.diagnosis.function import load\n\nloader = lambda: load({!r})\n"


def load(path: str) -> Any:
    """Called in the profiled process."""
    from iobench.diagnosis.contenders.baselines import Function

    name, source, workload = pickle.loads(Path(path).read_bytes())
    return Function(name, source, workload.epoch_samples).loader(workload.batch_size, workload.workers)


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
    return result.model_copy(update={"subject": name})
