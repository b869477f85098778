import os
import tempfile

from iobench.cli import flags
from iobench.cli.console import progress_bar, say
from iobench.cli.outputs import Outputs

_CLIPS = 400


def _place_on_disk() -> str | None:
    """Nothing can be cold in a temporary folder that lies in memory."""
    from iobench.system.limits import is_in_memory

    places = (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~"), os.curdir)
    return next((p for p in places if os.access(p, os.W_OK | os.X_OK) and not is_in_memory(p)), None)


def command(
    budget: flags.Budget = "25s",
    verbose: flags.Verbose = False,
    json: flags.Json = None,
    html: flags.Html = None,
    markdown: flags.Markdown = None,
    csv: flags.Csv = None,
) -> None:
    """Make a small stand-in dataset, run on it, and remove it."""
    outputs = Outputs.take(dict(locals()))
    from iobench.core.units import parse_seconds
    from iobench.diagnosis.run import run
    from iobench.synthetic import synthesize
    from iobench.system.signals import scratch_folder

    budget_s = parse_seconds(budget)
    with (
        scratch_folder("iobench-demo-", _place_on_disk()) as folder,
        progress_bar() as progress,
    ):
        clips = os.path.join(folder, "speech")
        synthesize(
            "speech", clips, count=_CLIPS, progress=lambda *done: progress("making speech clips", *done)
        )
        report = run(clips, "2s", budget=budget_s, scratch=folder, progress=progress)
    outputs.write(report)
    say("")
    say("The paths above were temporary, and have been removed. For your own data:")
    say("iobench run PATH --crop 2s")
