"""The fingerprint of a function: its code, and all that the code refers to."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import importlib
import importlib.util
import io
import operator
import os
import sys
import sysconfig
from collections import deque
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable, NamedTuple

from .cache_values import ATOMS, attributes_of, digest_of, hash_of, is_a, module_of, name_of, plain_text

_MISSING = object()
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep, "<frozen")
_MUTATORS = {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "setdefault", "update"}
# What Python notes on a class, some of it only once the class has been used.
_CLASS_NOTES = {"__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "__firstlineno__"}
_CLASS_NOTES |= {"__annotations__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"}
_CLASS_NOTES |= {"__static_attributes__", "__annotate_func__", "__annotations_cache__"}
# Every call looks at what is watched, so larger containers are watched by their length alone.
_MAX_WATCHED_ITEMS = 256


class Wrapper:
    """A callable of ours, which counts as the function that it wraps."""

    __wrapped__: Callable[..., Any]


class _Code(NamedTuple):
    digest: str
    reads: list[tuple[str, ...]]  # a global or closure variable, then the attributes taken from it
    stores: set[str]
    mutates: bool
    imports: list[tuple[str, int]]
    names: set[str]


@functools.lru_cache(maxsize=4096)
def _read_code(code: CodeType) -> _Code:
    """Leaves out the file's name and line numbers, so that moving a function keeps its results."""
    reads: list[tuple[str, ...]] = []
    imports, stores, names = [], set(), set(code.co_names)
    mutates, in_chain = bool(names & _MUTATORS), False
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if in_chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            reads[-1] += (step.argval,)
            continue
        in_chain = step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
        if in_chain:
            reads.append((step.argval,))
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            stores.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.append((step.argval, steps[index - 2].argval))
        mutates = mutates or step.opname == "STORE_SUBSCR"
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _read_code(constant)
            constants.append(inner.digest)
            reads += inner.reads
            imports += inner.imports
            stores |= inner.stores
            names |= inner.names
            mutates = mutates or inner.mutates
        else:
            constants.append(digest_of(constant))
    signature = (code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames, code.co_freevars)
    text = repr((code.co_code, getattr(code, "co_exceptiontable", b""), code.co_names, signature, constants))
    return _Code(hash_of(text).hex(), sorted(set(reads)), stores, mutates, imports, names)


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY)


def _file_fingerprint(path: str | None) -> str:
    try:
        status = os.stat(path or "")
    except OSError:
        return ""
    return f"{status.st_size},{status.st_mtime_ns}"


def _library(module_name: str) -> str | None:
    """The name and version of a module's package, or None if the module is the user's own source."""
    top = module_name.partition(".")[0]
    if top in ("iobench", __name__.partition(".")[0]) or top in sys.builtin_module_names:
        return f"{top} {getattr(sys.modules.get(top), '__version__', '')}"
    path = getattr(sys.modules.get(module_name), "__file__", None)
    path = path or getattr(sys.modules.get(top), "__file__", None)
    if top == "__main__" or not isinstance(path, str):
        return None
    if not _is_installed(path):
        return f"{top} {_file_fingerprint(path)}" if path.endswith((".so", ".pyd")) else None
    return f"{top} {getattr(sys.modules.get(top), '__version__', None) or _file_fingerprint(path)}"


def find(module: str, qualname: str) -> Any:
    """What a loaded module has under a dotted name, or None."""
    try:
        return operator.attrgetter(qualname)(sys.modules[module])
    except (KeyError, AttributeError):
        return None


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _contents(container: Any) -> tuple[Any, ...]:
    if len(container) > _MAX_WATCHED_ITEMS:
        return (len(container),)
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _same_contents(now: tuple[Any, ...], then: tuple[Any, ...]) -> bool:
    if len(now) == len(then) == 1 and type(now[0]) is type(then[0]) is int:
        return now == then
    return len(now) == len(then) and all(map(operator.is_, now, then))


class _Watch:
    """A variable or container that went into a fingerprint, and may change while the program runs."""

    __slots__ = ("look", "own", "same", "seen")

    def __init__(self, look: Callable[[], Any], same: Callable[[Any, Any], bool], own: bool) -> None:
        self.look, self.same, self.own, self.seen = look, same, own, look()


class Fingerprint:
    """`digest` stands for the function as long as `holds()`. `paths` may name files that are bound to it."""

    def __init__(self, function: object) -> None:
        self.paths: list[str] = []
        self._watches: list[_Watch] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._parts = [sys.version]
        # A queue, since chains of helpers and objects can be deeper than Python's stack.
        self._waiting: deque[tuple[object, bool]] = deque([(function, False)])
        while self._waiting:
            self._add(*self._waiting.popleft())
        self.digest = hash_of("\0".join(self._parts)).hex()
        self._seen, self._parts = {}, []

    def holds(self) -> bool:
        return not self._watches or all(watch.same(watch.look(), watch.seen) for watch in self._watches)

    def accept_own_changes(self) -> None:
        """What the function itself writes to, such as a counter or a memo, is not one of its inputs."""
        for watch in self._watches:
            if watch.own:
                watch.seen = watch.look()

    def _watch(self, look: Callable[[], Any], own: bool = False, same: Any = operator.is_) -> Any:
        self._watches.append(_Watch(look, same, own))
        return self._watches[-1].seen

    def _attribute(self, owner: object, name: str, own: bool = False) -> Any:
        return self._watch(functools.partial(vars(owner).get, name, _MISSING), own)

    def _follow(self, label: str, values: Any, own: bool = False) -> None:
        values = list(values)
        self._parts.append(f"{label}/{len(values)}")
        self._waiting.extend((value, own) for value in values)

    def _bind(self, values: Any) -> None:
        for value in values:
            with contextlib.suppress(TypeError):
                plain_text(value, self.paths)

    def _add(self, value: Any, own: bool) -> None:
        while isinstance(value, Wrapper):
            value = value.__wrapped__
        if type(value) in ATOMS:
            self._parts.append(repr(value))
        elif isinstance(value, (tuple, frozenset)):
            self._add_container(value, own)
        elif id(value) in self._seen:
            self._parts.append(f"again {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._add_object(value, own)

    def _add_object(self, value: Any, own: bool) -> None:
        if isinstance(value, (list, dict, set, deque)):
            self._watch(functools.partial(_contents, value), own, _same_contents)
            self._add_container(value, own)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, functools.partial):
            self._bind((*value.args, *value.keywords.values()))
            self._follow("partial", (value.func, value.args, value.keywords))
        elif isinstance(value, MethodType):
            self._follow("method", (value.__func__, value.__self__))
        elif isinstance(value, (staticmethod, classmethod)):
            self._follow(type(value).__name__, (value.__func__,))
        elif isinstance(value, property):
            self._follow("property", (value.fget,))
        elif isinstance(value, ModuleType):
            version = _library(value.__name__) or _file_fingerprint(vars(value).get("__file__"))
            self._parts.append(f"{value.__name__} {version}")
        elif isinstance(value, type):
            self._add_class(value)
        elif (
            is_a(value, "numpy", "ndarray")
            or is_a(value, "torch", "Tensor")
            or is_a(value, "PIL.Image", "Image")
        ):
            self._parts.append(digest_of(value))
            if is_a(value, "numpy", "ndarray") and value.size <= _MAX_WATCHED_ITEMS:
                self._watch(value.tobytes, own, operator.eq)
        else:
            self._add_instance(value, own)

    def _add_container(self, value: Any, own: bool) -> None:
        items = value
        if isinstance(value, dict):
            items = (*value, *value.values())
        elif isinstance(value, (set, frozenset)):
            items = sorted(value, key=digest_of)
        self._follow(name_of(type(value)), items, own)

    def _add_class(self, kind: type) -> None:
        library = _library(kind.__module__)
        self._parts.append(f"class {name_of(kind)} {library}")
        if library is None:
            names = sorted(set(vars(kind)) - _CLASS_NOTES)
            self._follow(repr(names), (*kind.__bases__, *(self._attribute(kind, name) for name in names)))

    def _add_instance(self, value: Any, own: bool) -> None:
        if isinstance(value, (os.PathLike, enum.Enum)) or is_a(value, "numpy", "generic"):
            self._parts.append(digest_of(value))
        elif isinstance(value, io.IOBase) or is_a(value, "logging", "Logger") or value is os.environ:
            self._parts.append(name_of(type(value)))  # they differ from run to run
        elif (
            callable(value)
            and isinstance(getattr(value, "__name__", None), str)
            and not _is_users(type(value))
        ):
            # Compiled functions and their kin: ufuncs, lru_cache, numba. Their attributes are bookkeeping.
            inner = (getattr(value, "__wrapped__", None), getattr(value, "__self__", None))
            self._follow(f"{name_of(value)} {_library(module_of(value))}", inner)
        else:
            attributes = attributes_of(value)
            for name in attributes:
                if name in getattr(value, "__dict__", ()):
                    self._attribute(value, name, own)
                else:
                    self._watch(functools.partial(getattr, value, name, _MISSING), own)
            shown = "" if attributes else repr(value)
            label = "" if " at 0x" in shown else shown
            self._follow(f"{label}{list(attributes)}", (type(value), *attributes.values()), own)

    def _add_function(self, function: FunctionType) -> None:
        code = _read_code(function.__code__)
        library = _library(function.__globals__.get("__name__") or "__main__")
        self._parts.append(f"{name_of(function)} {library} {code.digest}")
        owner = _library(module_of(function))
        if library and owner and find(function.__module__, function.__qualname__) is function:
            self._parts.append(owner)
            return
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._watch(functools.partial(getattr, function, name))
        self._bind((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
        defaults = (function.__defaults__, function.__kwdefaults__, vars(function).get("__wrapped__"))
        self._follow("defaults", defaults, code.mutates)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        for name, *chain in code.reads:
            if name in cells:
                look = functools.partial(_cell_value, cells[name])
            elif library is None and name in function.__globals__:
                look = functools.partial(function.__globals__.get, name, _MISSING)
            else:
                continue
            self._add_read(name, self._watch(look, name in code.stores), chain, code)
        if "__class__" in cells:
            self._follow("super", (_cell_value(cells["__class__"]),))
        if library is None:
            for name, level in code.imports:
                self._add_import("." * level + name, function.__globals__.get("__package__"), code)

    def _add_read(self, name: str, value: Any, chain: list[str], code: _Code) -> None:
        """Of `args.size` or `helpers.resize`, only that attribute counts."""
        for attribute in chain:
            if isinstance(value, ModuleType) and _library(value.__name__):
                break
            if isinstance(value, type) or attribute not in getattr(value, "__dict__", ()):
                break
            value = self._attribute(value, attribute, attribute in code.stores)
        self._follow(name, (value,), code.mutates)

    def _add_import(self, name: str, package: str | None, code: _Code) -> None:
        """An import inside a function counts the same before and after it has run."""
        try:
            name = importlib.util.resolve_name(name, package)
            top = name.partition(".")[0]
            spec = importlib.util.find_spec(top)
            if spec is None or top in (*sys.builtin_module_names, "iobench") or spec.origin == "frozen":
                return
            if _is_installed(spec.origin or "".join(spec.submodule_search_locations or ())):
                self._parts.append(f"{name} {_file_fingerprint(spec.origin)}")
                return
            module = importlib.import_module(name)
        except (ImportError, ValueError):
            return
        modules = [module]
        for module in modules:
            for attribute in sorted(code.names):
                if attribute not in vars(module) and hasattr(module, "__path__"):
                    with contextlib.suppress(ImportError):
                        importlib.import_module(f"{module.__name__}.{attribute}")
                if attribute in vars(module):
                    value = self._attribute(module, attribute)
                    self._follow(attribute, (value,))
                    if (
                        isinstance(value, ModuleType)
                        and value not in modules
                        and not _library(value.__name__)
                    ):
                        modules.append(value)


def _is_users(kind: type) -> bool:
    call = find(kind.__module__, f"{kind.__qualname__}.__call__") or vars(kind).get("__call__")
    return isinstance(call, FunctionType) and _library(kind.__module__) is None
