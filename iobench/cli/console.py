"""Printing. Results go to stdout, progress and messages to stderr, and control characters to neither."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from iobench.core.stages import ByteStage
from iobench.report.escaping import printable


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float, float], None]]:
    """Yield a function of an activity, the work done and the total. Piped, it prints each stage."""
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    from iobench.core.units import format_bytes

    console = Console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False, table_column=Column(ratio=3, no_wrap=True)),
        progress.BarColumn(None, table_column=Column(ratio=1)),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[rate]}"),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        expand=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", rate="")
    stages: set[str] = set()
    last_done = 0.0

    def update(activity: str, done: float, total: float) -> None:
        nonlocal last_done
        stage = activity.partition(":")[0]
        if stage not in stages and not console.is_terminal:
            say(f"{stage} ...")
        if done < last_done:
            bar.reset(task)
        stages.add(stage)
        last_done = done
        speed = bar.tasks[0].speed if isinstance(activity, ByteStage) else None
        rate = f"{format_bytes(speed)}/s" if speed else ""
        bar.update(task, description=printable(activity), completed=done, total=total, rate=rate)

    with bar:
        yield update
