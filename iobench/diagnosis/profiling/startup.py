"""Waiting for the trainer's first step, and saying why if it never comes."""

import contextlib
import os
from collections.abc import Callable

import psutil

from iobench.core.errors import Error, UsageError
from iobench.core.units import format_seconds
from iobench.diagnosis.profiling.events import Process, is_running
from iobench.diagnosis.profiling.launch import STARTUP
from iobench.diagnosis.profiling.trainer import Finished, Trainer
from iobench.probe.channel import FOLDER_VARIABLE, now

_LOOK_S, _TELL_S = 2, 30
_WITHOUT_STEPS_SHARE = 0.3
_INSIDE = (
    "If the trainer runs in a container, on another machine or as a queued job, put `iobench profile` "
    "in front of its `python` there."
)


def _loads_framework(process: psutil.Process) -> bool:
    paths = (mapping.path for mapping in process.memory_maps()) if psutil.LINUX else ()
    return any(os.path.basename(path).startswith(("libtorch", "libtensorflow")) for path in paths)


def _why_unreached(process: psutil.Process) -> str:
    variables = process.environ()
    if FOLDER_VARIABLE not in variables:
        return f"its environment was cleared. {_INSIDE}"
    if STARTUP not in variables.get("PYTHONPATH", ""):
        return "the command replaces PYTHONPATH. Add to it instead, as in PYTHONPATH=src:$PYTHONPATH."
    return "its Python ignores PYTHONPATH. Start it without -I, -E and -S."


def _refuse_unreached(trainer: Trainer) -> None:
    if os.path.exists(os.path.join(trainer.folder, "too-old")) and not trainer.events.processes:
        raise Error("the command's Python is too old: iobench needs 3.8 or later there")
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(trainer.launched.pid)
        for process in (root, *root.children(recursive=True)):
            is_unknown = process.pid not in trainer.events.processes
            if is_unknown and process.ppid() not in trainer.events.processes and _loads_framework(process):
                trainer.events.read()
                if process.pid not in trainer.events.processes:
                    raise Error(f"iobench cannot reach the trainer: {_why_unreached(process)}")


def _line_of(process: Process) -> str:
    places = process.where.stack.places if process.where else ()
    own = [place for place in places if place.is_own]
    return f"{os.path.basename(own[-1].file)}:{own[-1].line} in {own[-1].function}" if own else ""


def _whereabouts(trainer: Trainer) -> str:
    trainer.order(asks_where=True)
    with contextlib.suppress(Finished):
        trainer.wait(lambda: False, 1)
    lines = (_line_of(process) for process in trainer.events.processes.values() if is_running(process.handle))
    found = list(dict.fromkeys(filter(None, lines)))
    return f"; it was at {', and '.join(found[:3])}" if found else ""


def failure(trainer: Trainer) -> Error:
    """Say why a command that has ended gave nothing to go by."""
    for text, is_of_usage in trainer.events.errors:
        return UsageError(text) if is_of_usage else Error(text)
    if status := trainer.launched.poll():
        return Error(f"the script failed with exit code {status}")
    if not trainer.events.processes:
        return Error(
            "the command ended, and none of its processes loaded iobench's probe. Python does so unless it "
            "runs with -I, -E or -S, or PYTHONPATH is replaced."
        ).advising(_INSIDE)
    if not trainer.ranks():
        return Error("the script ended without taking a batch or making a backward pass")
    return Error("the script ended after too few steps to tell anything; give it more to do")


def await_training(trainer: Trainer, limit_s: float, say: Callable[[str], None]) -> None:
    """Batches that no backward pass follows may be a check before training, so they get some time first."""
    began_s = told_s = now()

    def has_begun() -> bool:
        for process in trainer.ranks():
            batches = (take for take in process.takes if take.gives_batch)
            if first := next(batches, None):
                trainer.order(samples=True)
            if process.steps or (
                first and now() - first.got_s > _WITHOUT_STEPS_SHARE * trainer.budget.seconds
            ):
                return True
        return False

    trainer.budget.report("waiting for the first step")
    while not trainer.wait(has_begun, min(_LOOK_S, limit_s)):
        _refuse_unreached(trainer)
        waited = format_seconds(now() - began_s)
        if now() - began_s > limit_s:
            error = Error(
                f"the script made no training step in {waited}{_whereabouts(trainer)}. "
                f"If it needs longer, give --startup."
            )
            raise error if trainer.events.processes else error.advising(_INSIDE)
        if now() - told_s > _TELL_S:
            told_s = now()
            say(f"iobench: no training step after {waited}; waiting up to {format_seconds(limit_s)}")
    trainer.budget.start()
    trainer.order(samples=True)
