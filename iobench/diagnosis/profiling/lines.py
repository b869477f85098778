"""From sampled stacks to costs by the user's own lines."""

import ast
import functools
import itertools
import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import NamedTuple

from iobench.diagnosis.profiling.places import Site, is_own, package_of
from iobench.diagnosis.profiling.sampling import Place, Stack, Time
from iobench.results.profile import Cost, Work

_ONE_OFF_MODULES = ("importlib._bootstrap", "_frozen_importlib", "numba.core.compiler", "torch._dynamo")
_READING_PACKAGES = {
    *("soundfile", "audioread", "av", "wave", "pydub", "decord", "torchcodec", "tifffile", "imageio"),
    *("h5py", "zarr", "numcodecs", "blosc2", "nibabel", "pydicom", "pyarrow", "lmdb", "safetensors"),
    *("gzip", "bz2", "lzma", "tarfile", "zipfile", "json", "csv"),
}
_READING_NAME = re.compile(r"(?i)(^|[._])(im)?(load|loads|read|decode|open|fromfile|readlines?)($|_|image)")
_RESAMPLING_PACKAGES = ("soxr", "resampy", "samplerate", "julius")
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "<module>")
_MOST_NAME_LENGTH = 48


class _Line(NamedTuple):
    file: str
    line: int
    name: str


def _position(place: Place) -> tuple[int | None, ...]:
    return next(itertools.islice(place.code.co_positions(), max(0, place.instruction) // 2, None))


@functools.cache
def _calls(file: str) -> dict[tuple[int | None, ...], str]:
    """Return what each call in a file calls, by the line and column at which it ends."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError):
        return {}
    return {(n.end_lineno, n.end_col_offset): _called(n.func) for n in nodes if isinstance(n, ast.Call)}


def _called(node: ast.expr) -> str:
    match node:
        case ast.Attribute(value, name):
            return f"{_called(value)}.{name}"
        case ast.Call(function):
            return f"{_called(function)}()"
        case ast.Subscript(value):
            return f"{_called(value)}[...]"
        case ast.Name(name):
            return name
    return "(...)"


@functools.cache
def _source(place: Place) -> tuple[int, str]:
    """Return a place's line, and what it calls as the user spelt it, or else the line's text."""
    file, (line, end_line, _, end_column) = place.code.co_filename, _position(place)
    line = line or place.code.co_firstlineno
    text = (
        _calls(file).get((end_line, end_column)) or linecache.getline(file, line).partition("  #")[0].strip()
    )
    return line, text if len(text) <= _MOST_NAME_LENGTH else f"{text[: _MOST_NAME_LENGTH - 3]}..."


def _function(code: CodeType) -> str:
    """A transform goes by its class, and a comprehension by the function around it."""
    if code.co_name == "<lambda>":
        return "lambda"
    parts = [part for part in code.co_qualname.split(".") if not part.startswith("<")] or ["<module>"]
    return parts[-2] if parts[-1] in ("__call__", "forward") and len(parts) > 1 else parts[-1]


def _shared_helpers(stacks: Sequence[Sequence[Place]]) -> set[CodeType]:
    """A function that several of the user's lines call counts towards those lines, as a library does."""
    callers = defaultdict(set)
    for own in stacks:
        for caller, called in itertools.pairwise(own):
            if called.code is not caller.code and called.code.co_name not in _ENTRIES:
                callers[called.code].add((caller.code, _source(caller)[0]))
    return {code for code, lines in callers.items() if len(lines) > 1}


def _work(place: Place | None, below: Sequence[Place], is_collating: bool) -> Work:
    names = [inner.code.co_name for inner in below] + ([_source(place)[1]] if place else [])
    names += [place.code.co_name] if place and not below else []
    packages = {package_of(inner.module) for inner in below}
    is_image = "PIL" in packages
    if packages.intersection(_RESAMPLING_PACKAGES) or (not is_image and any("resampl" in n for n in names)):
        return "resample"
    if is_image:  # every operation of Pillow's starts with `load`, which decodes only the first time
        return (
            "decode"
            if any(inner.module.endswith(("ImageFile", "Plugin")) for inner in below)
            else "transform"
        )
    if packages & _READING_PACKAGES or any(map(_READING_NAME.search, names)):
        return "decode"
    return "collate" if is_collating else "transform"


def _unowned(stack: Stack, is_collating: bool, site: Site) -> _Line:
    """Name what torch does around the dataset, at the line that made the loader."""
    modules = [place.module for place in stack.places]
    if is_collating:
        return _Line(site.file, site.line, "collation")
    if any(module.endswith(".sampler") for module in modules):
        return _Line(site.file, site.line, "sampler")
    inner = next((p for p in stack.places if package_of(p.module) not in ("torch", "iobench")), None)
    is_ours = any(module.startswith("iobench.training") for module in modules)
    name = "iobench.Dataset" if is_ours else _function(inner.code) if inner else "the DataLoader itself"
    return _Line(site.file, site.line, stack.member or name)


def _own_places(stack: Stack, package: str) -> list[Place]:
    """A dataset that comes from a library, such as `ImageFolder`, is looked into like the user's own."""
    own = [place for place in stack.places if is_own(place.code.co_filename)]
    return own or [p for p in stack.places if package_of(p.module) == package not in ("torch", "iobench")]


def is_one_off(stack: Stack) -> bool:
    return any(place.module.startswith(_ONE_OFF_MODULES) for place in stack.places)


def costs(
    times: Mapping[Stack, Time], is_collating: Callable[[Stack], bool], package: str, site: Site, scale: float
) -> list[Cost]:
    """`scale` turns sampled seconds into seconds for one batch. The shares are left to the caller."""
    owned = {stack: _own_places(stack, package) for stack in times}
    helpers = _shared_helpers(list(owned.values()))
    lines: dict[object, dict[_Line, float]] = defaultdict(lambda: defaultdict(float))
    works: dict[object, dict[Work, float]] = defaultdict(lambda: defaultdict(float))
    for stack, time in times.items():
        own = owned[stack][:1] + list(itertools.takewhile(lambda p: p.code not in helpers, owned[stack][1:]))
        place, below = (
            (own[-1], stack.places[stack.places.index(own[-1]) + 1 :]) if own else (None, stack.places)
        )
        if place:
            number, text = _source(place)
            function = _function(place.code)
            name = stack.member or (
                text if function in _ENTRIES else f"{function}: {text}" if text else function
            )
            line = _Line(place.code.co_filename, number, name or function)
        else:
            line = _unowned(stack, is_collating(stack), site)
        key = stack.member or (line[:2] if place else line)
        work, waiting_s = _work(place, below, is_collating(stack)), min(time.waiting_s, time.seconds)
        storage_s = waiting_s if work == "decode" else min(time.disk_s, waiting_s)
        lines[key][line] += time.seconds
        works[key]["wait"] += storage_s
        works[key]["idle"] += waiting_s - storage_s
        works[key][work] += time.seconds - waiting_s
    return [
        Cost.of(*max(line, key=line.__getitem__), {work: s * scale for work, s in works[key].items() if s})
        for key, line in lines.items()
    ]
