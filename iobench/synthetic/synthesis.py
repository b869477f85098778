"""`synthesize`: check the destination, write the items, and leave nothing half made."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from iobench.core.errors import Error, UsageError, blame
from iobench.core.units import format_bytes
from iobench.synthetic.recipes import Recipe, load_recipe

# The size is an estimate, and files fill whole blocks.
_SPACE_MARGIN = 1.05


@dataclass(frozen=True)
class Synthesis:
    files: int
    size_bytes: int
    run_flags: list[str]
    """The flags of `iobench run` that suit the data. They need quoting for a shell."""


def synthesize(
    recipe: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    size: str | int | None = None,
    count: int | None = None,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
    **settings: object,
) -> Synthesis:
    """Write a stand-in dataset into `folder`, which must be new or empty.

    `recipe` is `speech`, `ct`, `mel`, `tokens` or the path of a TOML recipe, and `settings` override its own.
    Give the `count` of items (clips, cases, utterances or tokens) or an approximate `size`, like "10G".
    `progress(done, count)` is called as items are finished. The same seed gives the same data, and a smaller
    dataset is the start of a larger one. After an error or an interrupt, what was written is removed.
    """
    plan = load_recipe(recipe, size, count, settings)
    if seed < 0:
        raise UsageError(f"the seed must not be negative, as {seed} is")
    destination = Path(folder)
    try:
        _check_destination(destination, plan.count * plan.kind.item_bytes() * _SPACE_MARGIN)
        _write(plan, destination, seed, progress)
        sizes = [path.stat().st_size for path in destination.rglob("*.*")]
    except OSError as error:
        raise blame(str(destination), error) from error
    return Synthesis(len(sizes), sum(sizes), plan.kind.run_flags())


def _check_destination(folder: Path, needed_bytes: float) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Error(f"{folder}: exists and is not an empty folder")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free_bytes = shutil.disk_usage(nearest).free
    if needed_bytes > free_bytes:
        raise Error(
            f"{folder}: the data needs {format_bytes(needed_bytes)} and {format_bytes(free_bytes)} is free"
        )


def _write(plan: Recipe, folder: Path, seed: int, progress: Callable[[int, int], None] | None) -> None:
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for done in plan.kind.write(folder, plan.count, np.random.default_rng(seed)):
            if progress:
                progress(done, plan.count)
    except BaseException:
        # Half a dataset would pass for a whole one, and would block the next attempt.
        with suppress(OSError):
            for path in list(folder.iterdir()):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            if not existed:
                folder.rmdir()
        raise
