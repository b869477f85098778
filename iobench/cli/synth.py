import shlex
from typing import Annotated

import typer

from iobench.cli.console import progress_bar, show
from iobench.cli.flags import text
from iobench.report.escaping import printable_shell


def command(
    recipe: Annotated[str, typer.Argument(help="speech, ct, mel, tokens, or a TOML recipe.")],
    folder: Annotated[str, typer.Argument(help="A new or empty folder.")],
    size: Annotated[str | None, text("About how large, such as 10G.", "SIZE")] = None,
    count: Annotated[int | None, text("How many clips, cases, utterances or tokens.", "N")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same data.", metavar="N")] = 0,
) -> None:
    """Write a seeded stand-in dataset."""
    from iobench.core.units import format_bytes, format_count
    from iobench.synthetic import synthesize

    with progress_bar() as progress:
        made = synthesize(
            recipe,
            folder,
            size=size,
            count=count,
            seed=seed,
            progress=lambda *done: progress("making", *done),
        )
    show(f"Wrote {format_bytes(made.size_bytes)} in {format_count(made.files, 'file')} to {folder}. Try:")
    path = f"./{folder}" if folder.startswith("-") else folder
    show(printable_shell(shlex.join(["iobench", "run", path, *made.run_flags])))
