"""Where the probe meets torch, Keras and TensorFlow. Each is hooked once the script has imported it.

Nothing is imported early, as scripts set thread counts and devices before their own imports.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import sys
from typing import Any, Callable, Protocol

from . import loaders, side
from .channel import channel, emit, now
from .feeds import Feed, feeds
from .places import calling_site, waits_for_feed
from .replacing import served_call


class Listener(Protocol):
    flags: dict[str, str]

    def before_step(self) -> None: ...

    def step(self, began_s: float) -> None: ...


listener: list[Listener] = []
"""The one of this process. A fork gets another."""
before_fetch: list[Callable[[], None]] = []


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function by one that is given the original first."""

    def replace(hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def hooked(*arguments: Any, **options: Any) -> Any:
            if side.is_inside:
                return original(*arguments, **options)
            return hook(original, *arguments, **options)

        setattr(owner, name, hooked)

    return replace


def _hook_loader(loader_class: Any, iterator_class: Any) -> None:
    own_next = iterator_class.__next__

    @_around(loader_class, "__iter__")
    def begin(own_iter: Any, loader: Any) -> Any:
        is_inner = type(getattr(loader, "_index_sampler", None)).__name__ == "Requests"  # in iobench's Loader
        return own_iter(loader) if is_inner else loaders.begin(loader, own_iter, _advance, sys._getframe())

    def _advance(iterator: Any) -> Any:
        return own_next(iterator) if isinstance(iterator, iterator_class) else next(iterator)

    @_around(iterator_class, "__next__")
    def take(own: Any, iterator: Any) -> Any:
        one = iterator.__dict__.get("_iobench_pass")
        return own(iterator) if one is None else one.take()


def _hook_torch(torch: Any) -> None:
    loading = torch.utils.data.dataloader
    _hook_loader(loading.DataLoader, loading._BaseDataLoaderIter)

    @_around(loading.DataLoader, "__init__")
    def note_site(own: Any, loader: Any, *arguments: Any, **options: Any) -> None:
        own(loader, *arguments, **options)
        site = calling_site()
        if id(loader.dataset) not in loaders.sites or not site["trainer"]:
            loaders.sites[id(loader.dataset)] = site

    is_in_backward = False

    @_around(torch.autograd, "backward")
    def backward(own: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal is_in_backward
        if is_in_backward:  # checkpointing makes backward passes inside one
            return own(*arguments, **options)
        listener[0].before_step()
        began_s, is_in_backward = now(), True
        try:
            own(*arguments, **options)
        finally:
            is_in_backward = False
        return listener[0].step(began_s)

    fetching = torch.utils.data._utils.fetch
    for fetcher in (fetching._MapDatasetFetcher, fetching._IterableDatasetFetcher):
        _around(fetcher, "fetch")(_fetch)
    if channel.folder is None:
        return

    @_around(torch.nn.Module, "train")
    def train(own: Any, module: Any, mode: bool = True) -> Any:
        if sys._getframe(2).f_code.co_name != "train":  # a module passes the call on to its children
            emit("mode", now(), mode)
        return own(module, mode)


def _fetch(own: Any, fetcher: Any, indices: Any) -> Any:
    while before_fetch:
        before_fetch.pop()()
    batch = own(fetcher, indices)
    if channel.orders.get("samples") and getattr(listener[0], "loader", None) is not None:
        emit("fetch", now())
        channel.flush()  # a worker ends without notice
    return batch


def _hook_iobench(module: Any) -> None:
    _hook_loader(module.Loader, module.Iteration)


def _hook_keras(keras: Any) -> None:
    callbacks = keras.callbacks.CallbackList
    backend = keras.backend.backend()

    def around(name: str, note: Callable[[], object]) -> None:
        @_around(callbacks, name)
        def noted(own: Any, *arguments: Any, **options: Any) -> Any:
            note()
            return own(*arguments, **options)

    if backend != "torch":
        around("on_train_batch_begin", lambda: listener[0].before_step())
        around("on_train_batch_end", lambda: listener[0].step(now()))
    around("on_test_begin", lambda: emit("mode", now(), False))
    around("on_test_end", lambda: emit("mode", now(), True))
    if backend != "tensorflow" or channel.folder is None or int(keras.__version__.partition(".")[0]) < 3:
        return

    @_around(keras.Model, "make_train_function")
    def take_outside_the_graph(own: Any, model: Any, *arguments: Any, **options: Any) -> None:
        """Keras waits for tf.data inside its compiled step, unless it is given an iterator of Python's."""
        before = model.train_function
        own(model, *arguments, **options)
        if (compiled := model.train_function) is not before:
            model.train_function = lambda batches: compiled(itertools.chain([next(batches)], batches))


def _hook_tensorflow(module: Any) -> None:
    @_around(module.OwnedIterator, "__next__")
    @waits_for_feed
    def take(own: Any, iterator: Any) -> Any:
        is_fresh = "_iobench_feed" not in vars(iterator)
        if is_fresh:
            facts = {"kind": "keras", **calling_site(), "dataset": "tf.data"}
            iterator._iobench_feed = feeds.find(facts) or feeds.add(Feed(facts), {})
        try:
            feeds.reach_boundary()
        except SystemExit:
            import ctypes

            # Its destructor would wait for a thread that needs Python, while Python is ending.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(iterator))
            raise
        asked_s = now()
        batch = own(iterator)
        iterator._iobench_feed.note("first" if is_fresh else "batch", asked_s, 0)
        return batch


def _hook_argparse(argparse: Any) -> None:
    @_around(argparse.ArgumentParser, "parse_known_args")
    def note_flags(own: Any, parser: Any, *arguments: Any, **options: Any) -> Any:
        for action in parser._actions:
            if action.option_strings:
                listener[0].flags[action.dest] = max(action.option_strings, key=len)
        return own(parser, *arguments, **options)


_HOOKS = {
    "torch": _hook_torch,
    "iobench.training.loader": _hook_iobench,
    "keras": _hook_keras,
    "tensorflow.python.data.ops.iterator_ops": _hook_tensorflow,
    "argparse": _hook_argparse,
}


def _holds_served_call(name: str) -> bool:
    return served_call.awaited is not None and served_call.awaited[0]["module"] == name


def _hook(name: str, module: Any) -> None:
    try:
        if served_call.awaited and _holds_served_call(name):
            served_call.serve(*served_call.awaited)
        if name in _HOOKS:
            _HOOKS[name](module)
    except Exception as error:  # a version that is built otherwise still has to run
        sys.stderr.write(f"iobench: cannot follow this version of {name}: {error!r}\n")


class _AfterImport:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, *where: object) -> Any:
        if name in self._searching or name in sys.modules or not (name in _HOOKS or _holds_served_call(name)):
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: Any) -> None:
                execute(module)
                _hook(name, module)

            spec.loader.exec_module = execute_and_hook
        return spec


def install() -> None:
    for name in _HOOKS.keys() & sys.modules.keys():
        _hook(name, sys.modules[name])
    sys.meta_path.insert(0, _AfterImport())
