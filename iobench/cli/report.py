import os
from pathlib import Path
from typing import Annotated

import typer

from iobench.cli import flags
from iobench.cli.console import say
from iobench.cli.outputs import Outputs


def _default_page(result: str) -> str | None:
    """The page beside the result, unless that would fail or replace somebody else's file."""
    page = Path(result).with_suffix(".html")
    if not os.path.isfile(result) or not os.access(page.parent, os.W_OK):
        return None
    is_free = not page.exists() or b'<meta name="generator" content="iobench">' in page.read_bytes()
    return str(page) if is_free else None


def command(
    result: Annotated[str, typer.Argument(help="A file from run --json or profile --json.")],
    verbose: flags.Verbose = False,
    html: flags.Html = None,
    markdown: flags.Markdown = None,
    csv: flags.Csv = None,
) -> None:
    """Show a stored result, and write its HTML page."""
    arguments = dict(locals())
    from iobench.report.display import load

    report = load(result)
    is_plain = html is None and markdown is None and csv is None
    page = _default_page(result) if is_plain else None
    Outputs.take({**arguments, "html": page or html}, result).write(report)
    if is_plain:
        say(f"Wrote {page}" if page else "No page was written beside the result; give --html FILE.")
