"""The `iobench` command. Each module parses one subcommand, calls the library and prints."""

import sys
import warnings
from typing import Annotated, Any

import typer

from iobench.cli import convert, run, verify
from iobench.cli.console import say
from iobench.errors import Error, UsageError
from iobench.version import __version__

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for module in (run, convert, verify):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"iobench {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find out why training data loads slowly, and fix it."""


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    say(f"warning: {message}")


def main() -> None:
    from iobench.system.signals import exiting_on_sigterm

    warnings.showwarning = _show_warning
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with exiting_on_sigterm():
            app(prog_name="iobench")
    except Error as error:
        say(f"iobench: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
