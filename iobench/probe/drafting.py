"""Finding large JPEGs that Pillow shrinks, which it could decode at a reduced scale instead."""

from __future__ import annotations

import contextlib
import dis
import math
import os
import statistics
import sys
from types import CodeType, FrameType, FunctionType
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from .caching import digest_of, size_of
from .discovery import arrays_in
from .places import is_own, is_probe, module_of, outwards, package_of
from .randomness import seed_all
from .replacing import drafted, served_call

_IN_PIXELS = (
    *("size", "width", "height", "get_size", "get_image_size", "get_dimensions"),
    *("crop", "resized_crop", "center_crop", "paste", "expand", "Draw", "getpixel", "getbbox"),
)
_FUNCTIONS = (FunctionType, staticmethod, classmethod)
_SPARE_FACTORS = (1, 1.5, 2, 3, 4)
_MOST_DISTANCE = 1.5
"""The mean, out of 255."""
_BILINEAR = 2  # whose name has moved between Pillow's versions
_SLACK = 0.02
"""Of a picture's side."""


class _Step(NamedTuple):
    """One thing that was done to a picture."""

    name: str
    size: tuple[int, int]
    box: tuple[float, ...]
    result: tuple[int, int]


class _Trace:
    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.opened: list[Any] = []
        self.sites: set[tuple[str, int]] = set()
        self.batch: Any = None
        self._depth = 0

    def watching(self, name: str, method: Any) -> Any:
        def watched(image: Any, *arguments: Any, **options: Any) -> Any:
            self._depth += 1
            try:
                result = method(image, *arguments, **options)
            finally:
                self._depth -= 1
            position = {"crop": 0, "resize": 2}.get(name, len(arguments))
            box = arguments[position] if position < len(arguments) else options.get("box")
            if not self._depth:
                self.steps.append(_Step(name, image.size, tuple(box or (0, 0, *image.size)), result.size))
            return result

        return watched

    def opening(self, begin: Any) -> Any:
        def opened(image: Any, *arguments: Any, **options: Any) -> None:
            begin(image, *arguments, **options)
            callers = (f for f in outwards(sys._getframe()) if not is_probe(f))
            caller = next(f for f in callers if package_of(module_of(f)) != "PIL")
            self.opened.append((image.format, image.size))
            if image.format in ("JPEG", "MPO"):
                self.sites.add((os.path.abspath(caller.f_code.co_filename), caller.f_lineno))
                image.fp.seek(0)
                self.opened[-1] += (image.fp.read(),)

        return opened


def _traced(load: Callable[[], Any]) -> _Trace:
    trace, image, file = _Trace(), sys.modules["PIL.Image"].Image, sys.modules["PIL.ImageFile"].ImageFile
    with contextlib.ExitStack() as undoing:
        for owner, name in ((image, "crop"), (image, "resize"), (image, "filter"), (file, "__init__")):
            own = getattr(owner, name)
            setattr(owner, name, trace.opening(own) if owner is file else trace.watching(name, own))
            undoing.callback(setattr, owner, name, own)
        seed_all()
        trace.batch = load()
    return trace


def _shrunk_part(trace: _Trace) -> tuple[tuple[float, ...], tuple[int, int]] | None:
    """Return the box of a sample's one JPEG that is resized first, and to what."""
    if len(trace.opened) != 1 or not trace.sites:
        return None
    left = top = 0.0
    for name, _, (x0, y0, x1, y1), result in trace.steps:
        if name == "resize":
            return (left + x0, top + y0, left + x1, top + y1), result
        left, top = left + x0, top + y0
    return None


def _distances(trace: _Trace, sides: list[int]) -> Iterator[tuple[bool, float]]:
    """For each side: whether a draft is smaller, and how far that moves the resized pixels."""
    import io

    from PIL import Image, ImageChops, ImageStat

    (box, result), (_, size, data) = _shrunk_part(trace), trace.opened[0]  # type: ignore[misc]
    if box[2] > size[0] or box[3] > size[1]:  # it was turned
        box, result = (box[1], box[0], box[3], box[2]), result[::-1]
    made: dict[int, Any] = {}
    for side in (max(size), *sides):
        image = drafted(Image.open(io.BytesIO(data)), side)
        scale = round(size[0] / image.width)
        if scale not in made:
            part = [min(max(0, at / scale), limit) for at, limit in zip(box, image.size * 2)]
            made[scale] = image.convert("RGB").resize(result, _BILINEAR, part)
        if side in sides:
            yield scale > 1, statistics.mean(ImageStat.Stat(ImageChops.difference(made[1], made[scale])).mean)


def _all_but_pictures(value: Any, largest: int) -> Any:
    if isinstance(value, (list, tuple, dict)):
        parts = value.values() if isinstance(value, dict) else value
        return [_all_but_pictures(part, largest) for part in parts]
    shape = tuple(getattr(value, "shape", ()))
    is_picture = len(shape) >= 3 and (3 in (shape[-3], shape[-1]) or size_of(value) == largest)
    return shape if is_picture else value


def _is_scale_free(full: _Trace, draft: _Trace, *, draws: bool) -> bool:
    """Whether a sample has the same labels, and the same part of its picture or one drawn alike."""
    if [step.name for step in full.steps] != [step.name for step in draft.steps]:
        return False
    for before, after in zip(full.steps, draft.steps):
        if before.size == after.size:
            continue
        if before.name == "filter" or (
            before.name == "resize" and math.dist(before.result, after.result) > 2
        ):
            return False
        old, new = ([at / side for at, side in zip(step.box, step.size * 2)] for step in (before, after))
        extents = [abs(old[end] - old[end - 2] - new[end] + new[end - 2]) for end in (2, 3)]
        places = [] if draws and min(new) >= 0 and max(new) <= 1 else [abs(a - b) for a, b in zip(old, new)]
        if max(extents + places) > _SLACK:
            return False
    largest = max(map(size_of, arrays_in(full.batch)), default=0)
    return len({digest_of(_all_but_pictures(trace.batch, largest)) for trace in (full, draft)}) == 1


def draftable(loads: Sequence[Callable[[], Any]], *, draws: bool) -> dict[str, Any]:
    """Each of `loads` loads one sample. Return the line that opens its JPEG, and the least side to decode."""
    if "PIL.JpegImagePlugin" not in sys.modules:
        return {}
    traces = {}
    for load in loads:
        trace = _traced(load)
        if _shrunk_part(trace):
            traces[load] = trace
        elif trace.sites or not trace.opened:
            return {}
    if len(sites := {site for trace in traces.values() for site in trace.sites}) != 1:
        return {}
    needs = []
    for trace in traces.values():
        (x0, y0, x1, y1), (width, height) = _shrunk_part(trace)  # type: ignore[misc]
        needs.append(min(trace.opened[0][1]) * max(width / (x1 - x0), height / (y1 - y0)))
    sides = [math.ceil(statistics.median(needs) * factor / 32) * 32 for factor in _SPARE_FACTORS]
    if statistics.median(min(trace.opened[0][1]) for trace in traces.values()) < 2 * sides[0]:
        return {}
    for side, found in zip(sides, zip(*(_distances(trace, sides) for trace in traces.values()))):
        are_smaller, distances = zip(*found)
        if 2 * sum(are_smaller) < len(are_smaller):
            return {}
        if (distance := statistics.mean(distances)) <= _MOST_DISTANCE:
            ((file, line),) = sites
            draft = {"file": file, "line": line, "module": "PIL.Image", "name": "open"}
            draft.update(side=side, distance=distance)
            return {"draftable": {**draft, "objection": _objection(draft, traces, draws)}}
    return {}


def _codes_reached(function_codes: set[CodeType], namespaces: list[Any]) -> set[CodeType]:
    """Add the user's functions that these name, as a rare sample may run them."""
    reached, pending = set(), list(function_codes)
    while pending:
        if (code := pending.pop()) not in reached and is_own(code.co_filename):
            reached.add(code)
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            named = (space.get(name) for space in namespaces for name in code.co_names)
            functions = (getattr(value, "__func__", value) for value in named if type(value) in _FUNCTIONS)
            pending += [function.__code__ for function in functions if type(function) is FunctionType]
    return reached


def _counting_pixels(load: Callable[[], Any]) -> str:
    """Return where the user's code may count in pixels. The few samples that were tried cannot show that."""
    codes: set[CodeType] = set()
    namespaces: dict[int, Any] = {}

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and is_own(frame.f_code.co_filename):
            codes.add(frame.f_code)
            namespaces[id(frame.f_globals)] = frame.f_globals
            namespaces.update({id(kind): vars(kind) for kind in type(frame.f_locals.get("self")).__mro__})

    sys.setprofile(note)
    try:
        load()
    finally:
        sys.setprofile(None)
    for code in sorted(
        _codes_reached(codes, list(namespaces.values())), key=lambda code: code.co_firstlineno
    ):
        instructions = list(dis.get_instructions(code))
        for owner, use in zip(instructions, instructions[1:]):
            is_named = use.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and use.argval in _IN_PIXELS
            if is_named and owner.argval != "self":
                return f"{code.co_name} ({os.path.basename(code.co_filename)}) uses `{use.argval}`"
    return ""


def _objection(draft: dict[str, Any], traces: dict[Any, _Trace], draws: bool) -> str:
    advice = "A draft has fewer pixels, so give crops, boxes and points as shares of the picture."
    if place := _counting_pixels(next(iter(traces))):
        return f"{place}, and so may count in pixels. {advice}"
    return "" if _keeps_samples(draft, traces, draws) else f"A crop or a label is counted in pixels. {advice}"


def _keeps_samples(draft: dict[str, Any], traces: dict[Any, _Trace], draws: bool) -> bool:
    served_call.serve(draft, "")
    try:
        return all(_is_scale_free(full, _traced(load), draws=draws) for load, full in traces.items())
    except Exception:
        return False
    finally:
        served_call.serve(None, "")
