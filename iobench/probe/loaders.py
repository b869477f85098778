"""A script's DataLoaders: what each is, when it is waited for, and which settings are in force for it."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable, Iterator

from .channel import LOADER_VARIABLE, channel, emit, now
from .feeds import Ahead, Feed, feeds
from .places import calling_site, module_of, outwards, waits_for_feed
from .replacing import call_in, served_call
from .settings import Settings
from .variants import (
    Indices,
    batches_ahead,
    has_default_collate,
    is_iterable,
    need_other_loaders,
    remainder_of,
    setup_of,
    variant_of,
)

sites: dict[int, dict[str, Any]] = {}
"""Where each dataset got its first loader. Lightning and Accelerate make further ones."""
passes: weakref.WeakSet[Pass] = weakref.WeakSet()
_HELD_BY_WORKERS = ("collate_fn", "worker_init_fn")
"""An iterator keeps those that its loader had when the epoch began."""
_TORCHS_STATE = ("_iterator", "_IterableDataset_len_called")


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # a sampler may know its length only once it has run
        return None


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"


def facts_of(loader: Any) -> dict[str, Any]:
    import multiprocessing

    data, dataset = sys.modules["torch.utils.data"], loader.dataset
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    is_in_order = isinstance(sampler, data.SequentialSampler) or getattr(sampler, "shuffle", True) is False
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    return {
        "kind": "DataLoader",
        "dataset": type(dataset).__name__,
        **(sites.get(id(dataset)) or calling_site()),
        "is_iterable": is_iterable(loader),
        "is_shuffled": not is_in_order and not is_iterable(loader),
        "samples": _length(dataset),
        "batch_size": batch_size if type(batch_size) is int else None,
        "start_method": method or multiprocessing.get_all_start_methods()[0],
        "pins": bool(loader.pin_memory),
        "setup": {**setup_of(loader), "reads_ahead": type(loader).__module__.startswith("iobench.")},
    }


def _script_line(caller: FrameType) -> tuple[str, int] | None:
    """Return the line at the script's top level from which the loop was entered."""
    for frame in outwards(caller):
        if module_of(frame) == "__main__" and frame.f_code.co_name == "<module>":
            return os.path.abspath(frame.f_code.co_filename), frame.f_lineno
    return None


class LoaderFeed(Feed):
    """A loader that is made anew for each epoch stays the same feed."""

    def __init__(self, facts: dict[str, Any]) -> None:
        super().__init__(facts)
        self.loader: Callable[[], Any] = lambda: None
        self.current: Callable[[], Pass | None] = lambda: None
        self.own_iter: Callable[[Any], Any] = iter
        self.kept: Iterator[Any] | None = None
        self._persistent: Any = None
        """The variant whose workers go on from epoch to epoch."""
        self._epoch_settings = Settings()
        self._attributes: dict[str, Any] = {}
        """The loader's, when its latest epoch began."""
        self._changed: set[tuple[str, str]] = set()

    @classmethod
    def of(cls, loader: Any, caller: FrameType) -> LoaderFeed:
        facts = facts_of(loader)
        feed = feeds.find(facts)
        if not isinstance(feed, cls):
            site = calling_site(caller)
            taken = {"file": site["file"], "line": site["line"], "module": "", "name": "DataLoader"}
            details = {
                "batches": _length(loader) if channel.folder else None,
                "taken": taken,
                "main": _script_line(caller),
            }
            feed = feeds.add(cls(facts), details)
        if feed.loader() is not loader:
            feed.loader, feed._attributes = weakref.ref(loader), {}
            feed.restart()
        return feed

    def variant(self, loader: Any) -> Any:
        if not self.setup["persistent"]:
            return variant_of(loader, self.setup)
        if self._persistent is None:
            self._persistent = variant_of(loader, self.setup)
        elif not self.today["persistent"]:
            # A new iterator would draw a seed for its workers, and the shuffling draws after it.
            torch = sys.modules["torch"]
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        return self._persistent

    def restart(self) -> None:
        """Let go of the workers and the iterator that outlast an epoch."""
        self._persistent = self.kept = None

    def start_workers(self, loader: Any) -> Any:
        """An environment variable tells each worker its feed, whether it is forked or spawned."""
        served_call.serve(call_in(self.setup), feeds.cache_folder)
        os.environ[LOADER_VARIABLE] = json.dumps([self.number, call_in(self.setup), feeds.cache_folder])
        try:
            return self.own_iter(loader)
        finally:
            os.environ.pop(LOADER_VARIABLE, None)

    def use(self, setup: dict[str, Any]) -> None:
        super().use(setup)
        self.restart()

    def note_change(self, name: str, when: str) -> None:
        """The loop has changed something that workers which are running do not see."""
        if (name, when) not in self._changed:
            self._changed.add((name, when))
            emit("changed", self.number, name, when)

    def follow_changes(self, loader: Any) -> None:
        """Call before each epoch, as a new iterator of torch's would see all that the loop has changed."""
        before = self._attributes
        self._attributes = {name: value for name, value in vars(loader).items() if name not in _TORCHS_STATE}
        assigned = [name for name, value in self._attributes.items() if before.get(name, value) is not value]
        if self.setup["whole_batches"] and not has_default_collate(loader):
            self.give_up("the loop set collate_fn, which one lookup for the whole batch would leave out")
        if "worker_init_fn" in assigned and bool(self.setup["workers"]) != bool(self.today["workers"]):
            self.give_up("the loop set worker_init_fn, which runs only where there are workers")
        made_persistent = self.setup["persistent"] and not self.today["persistent"]
        if not (channel.folder or made_persistent or self.setup["keeps_iterator"]):
            return
        changed = self._epoch_settings.changed() or next((n for n in assigned if n in _HELD_BY_WORKERS), "")
        if changed:
            self.note_change(changed, "epoch")
        if (changed or assigned) and (self.kept or not self.today["persistent"]):
            self.restart()
        if self.kept is None:
            owners = [loader.dataset, *(getattr(loader, name, None) for name in _HELD_BY_WORKERS)]
            if self.setup["keeps_iterator"]:  # which does not go back to the sampler either
                owners.append(loader._index_sampler)
            self._epoch_settings = Settings(*owners)


class Pass:
    """One of the script's iterators over a loader.

    To change the setup in mid-epoch, an iterator with the new one takes over the indices that are left.
    """

    def __init__(
        self, feed: LoaderFeed, loader: Any, iterator: Any, setup: dict[str, Any], advance: Any
    ) -> None:
        self.feed, self.loader, self.setup, self._advance = feed, loader, setup, advance
        self._own, self._inner = weakref.ref(iterator), None
        self._rest: Iterator[Any] | None = None
        self._ahead = Ahead()
        self._version, self._is_fresh = feed.version, True
        self._functions = {name: getattr(loader, name, None) for name in _HELD_BY_WORKERS}
        is_watched = channel.folder or batches_ahead(setup) != batches_ahead(feed.today)
        self._settings = Settings(loader.dataset, loader.collate_fn) if is_watched else None
        self._changes_itself = False
        self.thread = threading.get_ident()
        feed.current = weakref.ref(self)
        passes.add(self)

    @property
    def iterator(self) -> Any:
        return self._own() if self._inner is None else self._inner

    @property
    def can_swap(self) -> bool:
        is_torchs = type(self.iterator).__module__ == "torch.utils.data.dataloader"
        return is_torchs and hasattr(self.iterator, "_sampler_iter") and not is_iterable(self.loader)

    def look_ahead(self, count: int) -> list[Any]:
        """Return the indices of the batches that will be asked for next."""
        rest = self._detach()
        coming = list(itertools.islice(rest, count))
        self._rest = itertools.chain(coming, rest)
        return coming

    def _detach(self) -> Iterator[Any]:
        """From here on the iterator only hands out what it has asked for already."""
        if self._rest is None:
            self._rest, self.iterator._sampler_iter = remainder_of(self.iterator._sampler_iter), iter(())
        return self._rest

    @waits_for_feed
    def take(self) -> Any:
        feed = self.feed
        feeds.reach_boundary()
        self.thread = threading.get_ident()
        waited_s = self._ahead.wait()
        self._follow_changes()
        if self._version != feed.version and feed.swaps_at_once and not self._ahead.is_running:
            self._version = feed.version
            if self.can_swap:
                self._detach()
            else:
                self.setup, self._is_fresh = {**self.setup, "on_thread": feed.setup["on_thread"]}, True
        asked_s = now() - waited_s
        try:
            is_ahead = self.setup["on_thread"] and (self._version == feed.version or not feed.swaps_at_once)
            batch = self._ahead.next(self._fetch, goes_on=is_ahead)
        except StopIteration:
            feed.note("end", asked_s, self._version)
            raise
        version = self._version if self._rest is None else -1
        feed.note("first" if self._is_fresh else "batch", asked_s, version)
        self._is_fresh = False
        return batch

    @property
    def _indices(self) -> Indices | None:
        """None while the iterator is the script's own, and for a stream."""
        indices = getattr(self.iterator, "_index_sampler", None)
        return indices if isinstance(indices, Indices) else None

    def _follow_changes(self) -> None:
        """Go back to today's loader if it would see a change sooner or later than this one."""
        today, indices = self.feed.today, self._indices
        if self._settings is None:
            return
        in_workers_either_way = today["workers"] and self.setup["workers"]
        name = "" if in_workers_either_way else self._settings.changed()
        if self._changes_itself and self._ahead.is_running:  # the thread may have made the change
            name = ""
        if name and not today["workers"]:
            self.feed.note_change(name, "step")
        if indices is not None and indices.changed() and batches_ahead(self.setup) != batches_ahead(today):
            self._go_back(f"the loop changed the sampler's {indices.changed()} during an epoch")
        elif name and today["workers"]:
            self._go_back(f"the loop changed {name} during an epoch, which your workers would not see")
        elif name and (self.setup["workers"] or self._ahead.is_running):
            self._go_back(f"the loop changed {name}, which a batch that is loaded ahead misses")

    def _go_back(self, reason: str) -> None:
        """Throw away the batches that were loaded ahead, and go on as today's loader would."""
        feed, indices = self.feed, self._indices
        if indices is None:  # only in a trial, as `apply` leaves such a stream alone
            feed.give_up(f"{reason}; a stream cannot be taken over before its epoch ends")
            self.setup, self._settings = {**self.setup, "on_thread": False}, None
            return
        if self._ahead.discard():
            indices.take_back()
        rest = None
        if indices.changed():
            rest = indices.drawn_again(batches_ahead(feed.today))
            if rest is None:
                reason += f"; the next {len(indices.pending)} batches were drawn before that"
        feed.give_up(reason)
        with contextlib.ExitStack() as stack:
            if self._settings and feed.today["workers"]:  # they would have copied the dataset at the start
                stack.enter_context(self._settings.as_at_first())
            self._go_on(rest or indices.unused())

    def _fetch(self) -> Any:
        indices = self._indices
        if call_in(self.setup):  # a validation loader may have been started meanwhile
            served_call.serve(call_in(self.setup), feeds.cache_folder)
        try:
            batch = self._advance(self.iterator)
        except StopIteration:
            if self._rest is None:
                raise
            self._go_on(self._rest)
        except Exception as error:
            # Other settings must not cost the script a batch. If the dataset is at fault, it fails again.
            if indices is None or not need_other_loaders(self.setup, self.feed.today):
                raise
            self.feed.give_up(_reason(error))
            self._go_on(indices.unused())
        else:
            if indices is not None:
                indices.hand_out()
            if self._settings and not self.setup["workers"] and threading.get_ident() == self.thread:
                self._changes_itself |= bool(self._settings.changed())
            return batch
        return self._fetch()

    def _go_on(self, rest: Iterator[Any]) -> None:
        feed = self.feed
        self.setup, self._version, self._rest, self._is_fresh = feed.setup, feed.version, None, True
        loader = copy.copy(self.loader)
        # With a generator of its own, so that the script's random numbers stay as they would have been.
        seed = self.iterator._base_seed + self.iterator._num_yielded + 1
        vars(loader).update(self._functions, generator=sys.modules["torch"].Generator().manual_seed(seed))
        variant = variant_of(loader, {**self.setup, "persistent": False}, rest)
        try:
            self._inner = feed.start_workers(variant)
        except Exception as error:
            if not need_other_loaders(self.setup, feed.today):
                raise
            feed.give_up(_reason(error))
            self._go_on(variant._index_sampler.unused())


class _Endless:
    """What `iter(loader)` gives a loop that takes one batch from each iterator."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start, self._iterator = start, start()

    def __iter__(self) -> _Endless:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._iterator)
        except StopIteration:
            self._iterator = self._start()
            return next(self._iterator)


@waits_for_feed
def begin(loader: Any, own_iter: Callable[[Any], Any], advance: Any, caller: FrameType) -> Any:
    """Stand in for `iter(loader)`."""
    feeds.reach_boundary()
    feed = LoaderFeed.of(loader, caller)
    feed.own_iter = own_iter
    feed.follow_changes(loader)
    asked_s = now()
    if feed.setup["keeps_iterator"] and calling_site(caller)["line"] == feed.details["taken"]["line"]:
        feed.kept = feed.kept or _Endless(lambda: _start(feed, loader, advance))
        iterator = feed.kept
    else:
        iterator = _start(feed, loader, advance)
    feed.note("start", asked_s, feed.version)
    return iterator


def _start(feed: LoaderFeed, loader: Any, advance: Any) -> Any:
    is_changed = need_other_loaders(feed.setup, feed.today)
    used = feed.variant(loader) if is_changed else loader
    try:
        iterator = feed.start_workers(used)
    except Exception as error:
        if not is_changed:
            raise
        feed.give_up(_reason(error))
        return _start(feed, loader, advance)
    iterator._iobench_pass = Pass(feed, loader, iterator, feed.setup, advance)
    return iterator
