"""The `iobench` command. Each module parses one subcommand, calls the library and prints."""

import os
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

from iobench.cli import apply, compare, convert, demo, inspect, profile, report, run, synth, verify
from iobench.cli.console import say
from iobench.cli.outputs import OptionalFiles
from iobench.core.errors import Error, UsageError
from iobench.core.hints import spelled_as_flags
from iobench.core.version import __version__

_INTERRUPTED = 128 + signal.SIGINT

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_PARSERS = {
    profile: profile.ScriptCommand,
    apply: apply.ResultAndCommand,
    **dict.fromkeys((run, report, demo), OptionalFiles),
}
for module in (profile, apply, run, inspect, convert, verify, report, compare, synth, demo):
    app.command(module.__name__.rpartition(".")[2], cls=_PARSERS.get(module))(module.command)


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


def _run() -> int | str | None:
    from iobench.system.signals import exiting_on_signals

    try:
        with exiting_on_signals(), spelled_as_flags():
            app(prog_name="iobench")
    except SystemExit as leaving:
        sys.stdout.flush()  # a failure here can still be reported; at exit it would be a traceback
        return leaving.code
    return 0


def main() -> None:
    warnings.showwarning = _show_warning
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = _run()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except Error as error:
        problem, *advice = error.lines
        for line in (f"iobench: {problem}", *advice):
            say(line)
        status = 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            say(f"iobench: {error}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what is left in the buffer has nowhere to go
        status = 1
    if status == _INTERRUPTED:
        say("iobench: interrupted")
    sys.exit(status)
