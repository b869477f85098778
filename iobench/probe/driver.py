"""A training loop for a Dataset or a loader that comes without one. Its step is a sleep.

python -m _iobench.probe.driver MODULE NAME SECONDS
"""

from __future__ import annotations

import importlib
import operator
import os
import sys
import time
import traceback
from typing import Any, Iterator

from . import hooks, loaders
from .channel import channel, emit, now

_ASSUMED_BATCH_SIZE = 32


class Unusable(Exception):
    """The user has named something that gives no batches."""


def drive(loader: Any, step_s: float) -> None:
    while True:
        is_empty = True
        for _ in loader:
            is_empty = False
            hooks.listener[0].step(now())
            time.sleep(step_s)
        if is_empty:
            return


def _imported(module: str, name: str) -> Any:
    folder, module = os.path.split(module[:-3]) if module.endswith(".py") else ("", module)
    sys.path.insert(0, os.path.abspath(folder))
    sys.argv[1:] = []
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise Unusable(f"there is no module {module} here") from None
    try:
        return operator.attrgetter(name)(found)
    except AttributeError:
        raise Unusable(f"the module {module} has no attribute {name}") from None


def stack_or_list(samples: list[Any]) -> Any:
    try:
        return sys.modules["torch.utils.data"].default_collate(samples)
    except (RuntimeError, TypeError):  # ragged or not numeric
        return samples


def _as_loader(subject: Any, site: dict[str, Any]) -> Any:
    from torch.utils import data

    class Batches(data.IterableDataset):  # type: ignore[type-arg]
        def __iter__(self) -> Iterator[Any]:
            yield from subject

    is_dataset = isinstance(subject, data.Dataset) or all(
        hasattr(subject, n) for n in ("__getitem__", "__len__")
    )
    can_serve = is_dataset or hasattr(subject, "__iter__")
    if isinstance(subject, data.dataloader._BaseDataLoaderIter):
        raise Unusable("give the DataLoader itself: profiling its iterator would use up its batches")
    if callable(subject) and (isinstance(subject, type) or not can_serve):
        return _as_loader(subject(), site)
    if isinstance(subject, (str, bytes, dict)) or not can_serve:
        hint = "; for a folder use iobench.run" if isinstance(subject, str) else ""
        raise Unusable(
            f"cannot profile a {type(subject).__name__}: it is no Dataset, loader or iterable{hint}"
        )
    if isinstance(subject, data.DataLoader):
        loaders.sites.setdefault(id(subject.dataset), site)
        return subject
    if is_dataset:
        is_shuffled = not isinstance(subject, data.IterableDataset) and len(subject) > 0
        loader = data.DataLoader(subject, _ASSUMED_BATCH_SIZE, is_shuffled, collate_fn=stack_or_list)
    else:
        loader = data.DataLoader(Batches(), batch_size=None, collate_fn=lambda batch: batch)
    kind = "dataset" if is_dataset else "iterable"
    loaders.sites[id(loader.dataset)] = {**site, "kind": kind, "dataset": type(subject).__name__}
    return loader


def drive_subject(subject: Any, site: dict[str, Any], step_s: float) -> None:
    try:
        drive(_as_loader(subject, site), step_s)
    except Unusable as error:
        emit("error", str(error), True)
    except Exception as error:
        traceback.print_exc()
        emit("error", f"the loader failed: {type(error).__name__}: {error}", False)
    finally:
        channel.flush()


if __name__ == "__main__":
    _module, _name, _seconds = sys.argv[1:]
    drive_subject(lambda: _imported(_module, _name), {"file": "", "line": 0, "trainer": ""}, float(_seconds))
