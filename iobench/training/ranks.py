"""Finding out whether the ranks of a process group are about to load the same samples.

They meet in the group's key-value store. A collective would hang where one rank validates alone.
"""

import contextlib
import json
import os
import time
from typing import Any, NamedTuple

import torch.distributed as distributed

# A node's first rank may be loading alone, so it waits briefly. Others wait as long as NCCL does.
FIRST_RANK_PATIENCE_S, PATIENCE_S = 20.0, 600.0
_POLL_S, _LEAVING_S = 0.01, 5.0
_MISSED = "missed"
_loaded_alone: set[str] = set()


class Place(NamedTuple):
    rank: int
    ranks: int


ALONE = Place(0, 1)


def own_place() -> Place:
    """Looked up late, as trainers start their process group after the loader is made."""
    if distributed.is_available() and distributed.is_initialized():
        return Place(distributed.get_rank(), distributed.get_world_size())
    return ALONE


def _store() -> Any:
    """Return `None` for a process group that has no store."""
    try:
        return distributed.distributed_c10d._get_default_store()
    except (RuntimeError, ValueError):
        return None


class Meeting(NamedTuple):
    key: str
    description: str
    is_complete: bool
    """Whether all ranks came."""
    are_alike: bool = False
    seed: int | None = None
    """The first rank's."""
    was_late: bool = False

    @property
    def is_known_to_be_alone(self) -> bool:
        return self.description in _loaded_alone

    def end(self, *, has_loaded_all: bool) -> None:
        """Mark an incomplete meeting as over, so that ranks which arrive later do not join it."""
        if not self.is_complete and not self.was_late:
            with contextlib.suppress(RuntimeError, AttributeError):  # the group may be gone
                _store().set(f"{self.key}/over", "1")
            if has_loaded_all:
                _loaded_alone.add(self.description)

    def is_first_or_same(self, topic: object, value: str) -> bool:
        """Compare a value with what another rank has said on a topic, without waiting for one to say it."""
        try:
            return bool(_store().compare_set(f"{self.key}/{topic}", "", value).decode() == value)
        except (RuntimeError, AttributeError):  # the rank that holds the store has finished
            return True


def meet(kind: str, description: str, seed: int, patience_s: float | None = None) -> Meeting:
    """Wait for the other ranks to start a loader of this kind. All that come get the same answer."""
    place, store = own_place(), _store()
    if store is None:
        return Meeting("", description, is_complete=True, are_alike=True)
    if patience_s is None:
        is_first = place.rank == 0 or os.environ.get("LOCAL_RANK") == "0"
        patience_s = FIRST_RANK_PATIENCE_S if is_first else PATIENCE_S
    series = f"iobench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{kind}"
    while True:
        key = f"{series}/{store.add(f'{series}/turn/{place.rank}', 1)}"
        if not store.check([f"{key}/over"]):
            break
    if store.check([f"{key}/answer"]):
        return Meeting(key, description, is_complete=False, was_late=True)
    if place.rank == 0:
        store.set(f"{key}/seed", str(seed))
    if store.compare_set(f"{key}/description", "", description).decode() != description:
        store.set(f"{key}/differ", "1")
    if store.add(f"{key}/arrived", 1) == place.ranks:
        found = [not store.check([f"{key}/differ"]), int(store.get(f"{key}/seed"))]
        store.compare_set(f"{key}/answer", "", json.dumps(found))
    _wait(store, f"{key}/answer", 0 if description in _loaded_alone else patience_s)
    answer = store.compare_set(f"{key}/answer", "", _MISSED).decode()
    if answer == _MISSED:
        return Meeting(key, description, is_complete=False)
    if store.add(f"{key}/left", 1) == place.ranks:
        with contextlib.suppress(RuntimeError):
            store.set(f"{key}/over", "1")
    elif place.rank == 0:  # it may hold the store, and a short script would take that with it
        _wait(store, f"{key}/over", _LEAVING_S)
    return Meeting(key, description, True, *json.loads(answer))


def _wait(store: Any, key: str, patience_s: float) -> None:
    """The store's own `wait` prints a trace when its time is up."""
    deadline_s = time.monotonic() + patience_s
    while not store.check([key]) and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
