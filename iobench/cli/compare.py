from typing import Annotated

import typer

from iobench.cli.console import say
from iobench.cli.flags import text
from iobench.core.errors import Error, UsageError


def command(
    before: Annotated[str, typer.Argument(help="The earlier result.")],
    after: Annotated[str, typer.Argument(help="The later result.")],
    fail_below: Annotated[
        float | None, text("Exit 1 if a trial fell below this share of its speed, such as 0.8.", "RATIO")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List the unchanged trials too.")] = False,
) -> None:
    """Show what changed between two results, beyond the noise."""
    if fail_below is not None and not 0 < fail_below <= 1:
        raise UsageError(f"--fail-below is a ratio above 0 and up to 1, such as 0.8, not {fail_below:g}")
    from iobench.report.comparison import compare
    from iobench.report.display import load

    comparison = compare(load(before), load(after))
    for warning in comparison.warnings:
        say(f"warning: {warning}")
    print(comparison.text(verbose=verbose), flush=True)
    if fail_below is not None and (failures := comparison.failures(fail_below)):
        raise Error(f"{after}: {'; '.join(failures)}")
