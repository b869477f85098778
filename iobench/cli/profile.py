import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from iobench.cli import flags
from iobench.cli.console import say
from iobench.cli.flags import text
from iobench.cli.outputs import OUTPUT_FLAGS, STDOUT, OptionalFiles, Outputs, check_writable
from iobench.core.errors import Error, UsageError, blame

if TYPE_CHECKING:
    from iobench.report.display import ProfileReport

_OBJECT = re.compile(r"([\w.]+|.+\.py):([\w.]+)")
_WITH_VALUE = ("--budget", "--startup", "--step-time", "--data", "--patch", *OUTPUT_FLAGS)


class ScriptCommand(OptionalFiles):
    """All that follows the script is the script's. A script is never taken for a file to write."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, rest = [], list(args)
        while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--"):
            own.append(word := rest.pop(0))
            if word in OUTPUT_FLAGS and (
                len(rest) < 2
                or rest[0].endswith((".py", ".sh"))
                or shutil.which(rest[0])
                or _OBJECT.fullmatch(rest[0])
                or re.match("-.", rest[0])
            ):
                own[-1] = f"{word}={STDOUT}"
            elif word in _WITH_VALUE and rest:
                own.append(rest.pop(0))
        if rest and _OBJECT.fullmatch(rest[0]):
            return super().parse_args(ctx, [*own, *rest])
        return TyperCommand.parse_args(self, ctx, [*own, "--", *rest[rest[:1] == ["--"] :]])


def _name(words: list[str]) -> str:
    """Return the script, and none of its arguments, which may hold a secret."""
    if "-m" in words[:-1]:
        return " ".join(words[words.index("-m") :][:2])
    return next((word for word in words if word.endswith((".py", ".sh"))), words[0])


def _progress() -> Callable[[str, float, float], None]:
    """A bar would fight with the script's own output."""
    told = set()

    def tell(activity: str, done_s: float, total_s: float) -> None:
        if activity not in told:
            told.add(activity)
            say(f"iobench: {activity} ...")

    return tell


def _write_patch(result: "ProfileReport", path: str) -> None:
    from iobench.diagnosis.advice.patching import spell, unified_diff

    facts, advised, diff = result.loader, result.advised, ""
    if advised:
        diff = unified_diff(facts, advised, result.cache_folder, os.getcwd())
    try:
        Path(path).write_bytes(diff.encode(errors="surrogateescape"))
    except OSError as error:
        raise blame(path, error) from error
    if not advised:
        say(f"iobench: no fix was measured, so {path} is empty")
    elif not diff:
        say(
            f"iobench: {path} is empty, as no line in this folder could safely be edited; use `iobench apply`"
        )
    elif not spell(facts, facts.setup, advised, result.cache_folder).is_patched:
        say(f"iobench: {path} holds only a part of the fixes; `iobench apply` has them all")


def command(
    script: Annotated[list[str], typer.Argument(metavar="COMMAND... | module:object", show_default=False)],
    budget: flags.Budget = "60s",
    startup: Annotated[str, text("How long the script may take to its first step.", "TIME")] = "15min",
    step_time: Annotated[str | None, text("A step's length, in place of the script's own.", "TIME")] = None,
    data: Annotated[str | None, text("The files below it may be evicted, for cold reads.", "PATH")] = None,
    patch: Annotated[str | None, text("Write the measured fixes as a diff, for git apply.", "FILE")] = None,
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
    """Find out why your own trainer is slow, with no change to your code."""
    outputs = Outputs.take(dict(locals()), name := _name(script))
    from iobench.diagnosis.profile import Options, profile_command, profile_object
    from iobench.diagnosis.profiling.launch import resolved

    if patch:
        if patch.endswith((".py", ".sh")) or os.path.realpath(patch) in map(
            os.path.realpath, outputs.paths.values()
        ):
            raise UsageError(f"{patch}: --patch needs a file of its own, such as fix.patch")
        check_writable(patch)
    options = Options.parse(budget, step_time, data, _progress(), startup)
    if found := _OBJECT.fullmatch(script[0]):
        if script[1:]:
            raise UsageError(f"{script[0]} takes no arguments, but {script[1]} follows it")
        result = profile_object(found[1], found[2], options)
    elif "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise UsageError("put iobench first, so that it sees all ranks: iobench profile torchrun ...")
    else:
        words = resolved(script)
        say(
            f"iobench really runs {name}: it writes its logs and checkpoints as usual, until iobench ends it."
        )
        misplaced = next((word for word in script if word in _WITH_VALUE and word != "--data"), None)
        hint = f"If {misplaced} was meant for iobench, put it before the script."
        try:
            result = profile_command(words, name, options)
        except Error as error:
            if misplaced:
                error.advising(hint)
            raise
        if misplaced:
            say(hint)
    try:
        if patch:
            _write_patch(result, patch)
    finally:
        outputs.write(result)
