import functools
import importlib
import operator
import os
import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from iobench.cli import flags
from iobench.cli.console import progress_bar, say
from iobench.cli.flags import text
from iobench.cli.outputs import OUTPUT_FLAGS, STDOUT, OptionalFiles, Outputs
from iobench.core.errors import Error, UsageError

_OBJECT = re.compile(r"([\w.]+|.+\.py):([\w.]+)")
_WITH_VALUE = ("--budget", "--step-time", "--data", *OUTPUT_FLAGS)


class ScriptCommand(OptionalFiles):
    """All that follows the script is the script's. A script is never taken for a file to write."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, rest = [], list(args)
        while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--"):
            own.append(word := rest.pop(0))
            if word in OUTPUT_FLAGS and (
                len(rest) < 2
                or rest[0].endswith(".py")
                or _OBJECT.fullmatch(rest[0])
                or re.match("-.", rest[0])
            ):
                own[-1] = f"{word}={STDOUT}"
            elif word in _WITH_VALUE and rest:
                own.append(rest.pop(0))
        if rest and _OBJECT.fullmatch(rest[0]):
            return super().parse_args(ctx, [*own, *rest])
        return TyperCommand.parse_args(self, ctx, [*own, "--", *rest[rest[:1] == ["--"] :]])


def _imported(module: str, name: str) -> Any:
    folder, module = os.path.split(module.removesuffix(".py")) if module.endswith(".py") else ("", module)
    sys.path.insert(0, os.path.abspath(folder))
    sys.argv[1:] = []
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise UsageError(f"there is no module {module} here") from None
    try:
        return operator.attrgetter(name)(found)
    except AttributeError:
        raise UsageError(f"the module {module} has no attribute {name}") from None


def command(
    script: Annotated[
        list[str],
        typer.Argument(metavar="train.py ARGS | -m MODULE ARGS | module:object", show_default=False),
    ],
    budget: flags.Budget = "60s",
    step_time: Annotated[str | None, text("A step's length, in place of the script's own.", "TIME")] = None,
    data: Annotated[str | None, text("The files below it may be evicted, for cold reads.", "PATH")] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Add every line, and the machine.")
    ] = False,
    json: flags.Json = None,
    html: flags.Html = None,
    markdown: flags.Markdown = None,
    csv: Annotated[
        str | None, text("Write the lines' costs. Without FILE, these four print.", "[FILE]")
    ] = None,
) -> None:
    """Find out why your own loader is slow, with no change to your code."""
    outputs = Outputs.take(dict(locals()), script[0])
    from iobench.core.units import parse_seconds
    from iobench.diagnosis.profile import profile_object, profile_script
    from iobench.diagnosis.profiling.script import (
        follow_first_rank,
        is_one_of_several_ranks,
        python_arguments,
    )

    if found := _OBJECT.fullmatch(script[0]):
        if script[1:]:
            raise UsageError(f"{script[0]} takes no arguments, but {script[1]} follows it")
        with progress_bar() as progress:
            subject = functools.partial(_imported, *found.groups())
            result = profile_object(subject, script[0], step_time, data, budget, progress)
    else:
        arguments = python_arguments(script)
        if is_one_of_several_ranks() and os.environ.get("LOCAL_RANK") != "0":
            raise typer.Exit(follow_first_rank(arguments, parse_seconds(budget)))
        say(
            f"iobench really runs {' '.join(script[: 1 + (script[0] == '-m')])}: it writes its logs and "
            "checkpoints as usual, until iobench ends it."
        )
        misplaced = next((word for word in script if word in _WITH_VALUE and word != "--data"), None)
        hint = f"If {misplaced} was meant for iobench, put it before the script."
        try:
            result = profile_script(arguments, step_time, data, budget, progress_bar)
        except Error as error:
            if misplaced:
                raise Error(f"{error}\n{hint}") from None
            raise
        if misplaced:
            say(hint)
    outputs.write(result)
