"""From a sampled stack to a line of the user's, the call on it, and the kind of work that it does.

The work is told by the library that was called and the files that were opened, never by the user's names.
"""

import ast
import builtins
import functools
import itertools
import linecache
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from iobench.diagnosis.profiling.events import FileEvent, Place, Sample, Stack
from iobench.probe.places import DRAINING, PROBE
from iobench.results.profile import Work

StepKind = Literal["model", "device", "host", "saving", "sleep", "ranks"]

_PLUMBING = {"torch", PROBE, "iobench", "__main__", "__mp_main__", "", *sys.stdlib_module_names}
_ONE_OFF = ("importlib._bootstrap", "_frozen_importlib", "numba.core.compiler", "torch._dynamo.convert_frame")
_READING = (
    *("soundfile", "audioread", "av", "wave", "pydub", "decord", "torchcodec", "tifffile", "imageio"),
    *("h5py", "zarr", "numcodecs", "blosc2", "nibabel", "pydicom", "pyarrow", "lmdb", "safetensors"),
    *("gzip", "bz2", "lzma", "tarfile", "zipfile", "json", "csv", "pandas.io", "scipy.io", "torchvision.io"),
    *("numpy.memmap", "numpy.core.memmap", "numpy._core.memmap", "iobench.reading", "fsspec", "urllib3"),
    *("http.client", "botocore", "torchaudio._backend", "torchaudio.backend"),
)
# Compiled functions leave no frame, so only the name that their library gave them shows.
_COMPILED_READERS = {
    *("read", "readinto", "readline", "readlines", "pread", "fromfile", "imread", "imdecode"),
    *("decompress", "load", "loads"),
}
_RESAMPLING = ("soxr", "resampy", "samplerate", "julius")
_HANDING_OVER = ("multiprocessing.reduction", "multiprocessing.resource_sharer", "torch.multiprocessing")
_SAVING = ("logging", "tqdm", "tensorboard", "torch.utils.tensorboard", "tensorboardX", "wandb", "mlflow")
_MODEL = ("torch.nn.modules.module", "torch.autograd", "torch.optim", "torch.amp", "keras", "tensorflow")
_STARTING = ("_MultiProcessingDataLoaderIter.__init__", "_MultiProcessingDataLoaderIter._shutdown_workers")
_MOST_NAME_LENGTH, _LEAST_REPEATS = 48, 8


class Line(NamedTuple):
    file: str
    line: int
    name: str


class Finding(NamedTuple):
    line: Line | None
    """None for what torch does around the dataset."""
    work: Work
    same_file: str = ""
    """The file that the line reads for every sample."""
    builds: bool = False
    """Whether the line makes an object, which could be made once."""
    is_member: bool = False
    """Whether it is a member of a list of transforms."""


def _is_in(places: Iterable[Place], modules: Sequence[str]) -> bool:
    return any(f"{place.module}.".startswith(f"{module}.") for place in places for module in modules)


def _spelling(node: ast.expr) -> str:
    match node:
        case ast.Attribute(value, name):
            return f"{_spelling(value)}.{name}"
        case ast.Call(function):
            return f"{_spelling(function)}()"
        case ast.Subscript(value):
            return f"{_spelling(value)}[...]"
        case ast.Name(name):
            return name
    return "(...)"


@functools.cache
def _calls(file: str) -> list[ast.Call]:
    try:
        return [
            node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if type(node) is ast.Call
        ]
    except (SyntaxError, ValueError):
        return []


@functools.cache
def _called_at(place: Place) -> list[str]:
    """Return what may be called here, as the user spelt it. Before Python 3.11 only the line is known."""
    if place.end_column is None:
        calls = [call for call in _calls(place.file) if place.line in (call.lineno, call.func.end_lineno)]
    else:
        end = place.end_line, place.end_column
        calls = [call for call in _calls(place.file) if (call.end_lineno, call.end_col_offset) == end]
    return [_spelling(call.func) for call in calls]


def _library_name(below: Sequence[Place]) -> str:
    """Return the outermost public function. A transform goes by its class."""
    for place in below:
        *owners, name = place.name.split(".")
        if place.module == PROBE or "<locals>" in owners or name.startswith("<"):
            continue
        if owners and name in ("__call__", "forward", "__init__"):
            return owners[-1]
        if not name.startswith("_") or (owners and name.endswith("__")):
            return place.name if owners and not name.endswith("__") else f"{place.package}.{place.name}"
    return ""


def _name(place: Place, below: Sequence[Place]) -> str:
    """Name the call on a line, as the user spelt it where the stack confirms that."""
    spelt = [name for name in _called_at(place) if not hasattr(builtins, name)]
    inner = {word for each in below for word in each.name.split(".")}
    confirmed = next((name for name in spelt if name.rpartition(".")[2] in inner), "")
    is_model = _is_in(below[:1], _MODEL) and len(spelt) == 1
    if confirmed:
        name = confirmed
    elif not is_model and (in_library := _library_name(below)):
        name = in_library
    elif len(spelt) == 1:
        name = spelt[0]
    else:
        name = linecache.getline(place.file, place.line).partition("  #")[0].strip() or place.name
    return name if len(name) <= _MOST_NAME_LENGTH else f"{name[: _MOST_NAME_LENGTH - 3]}..."


def _split(places: Sequence[Place], spine: set[Place]) -> tuple[Place | None, Sequence[Place]]:
    """Return the user's innermost line, and what it calls.

    A dataset or a trainer that comes from a library is looked into like the user's own.
    """
    depths = [depth for depth, place in enumerate(places) if place.is_own]
    if not depths or places[depths[-1]] in spine:
        start = depths[-1] + 1 if depths else 0
        outer = next((place for place in places[start:] if place.package not in _PLUMBING), None)
        if outer and (not depths or outer.package in {place.package for place in spine}):
            outside = itertools.takewhile(lambda place: place.function != "__torch_function__", places)
            depths = [
                depth for depth, place in enumerate(outside) if place.package == outer.package
            ] or depths
    return (places[depths[-1]], places[depths[-1] + 1 :]) if depths else (None, places)


def loading_part(places: Sequence[Place]) -> Sequence[Place]:
    """Leave out the loop above a DataLoader."""
    inside = (depth for depth, place in enumerate(places) if place.module.startswith("torch.utils.data"))
    return places[next(inside, 0) :]


def is_one_off(stack: Stack) -> bool:
    return _is_in(stack.places, _ONE_OFF)


def _torchs_work(places: Sequence[Place]) -> Work | None:
    torchs = [place for place in places if place.module.startswith("torch.utils.data")]
    fetch = next((place for place in torchs if place.function == "fetch"), None)
    if fetch:
        return "collate" if "collate_fn" in linecache.getline(fetch.file, fetch.line) else None
    if any(place.function == "_next_index" for place in torchs):
        return "sampler"
    if _is_in(places, _HANDING_OVER) or any(place.module.endswith("pin_memory") for place in torchs):
        return "hand-over"
    if any(place.name in _STARTING or place.function == "_worker_loop" for place in torchs):
        return "start"
    return None


class Lines:
    """What the script's lines do, given the files that were opened from them."""

    def __init__(self, files: Iterable[FileEvent], spine: set[Place], *, children_compute: bool) -> None:
        self._spine, self._children_compute = spine, children_compute
        self._paths: dict[str, dict[Place, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        self._openers: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for event in files:
            if place := _split(event.stack.places, spine)[0]:
                self._paths[event.kind][place][event.path] += 1
            opener = event.stack.places[-1]
            if opener != place and opener.package not in sys.stdlib_module_names:
                self._openers[event.kind].add((opener.module, opener.name))
        self.finding = functools.cache(self._finding)
        self.step_line = functools.cache(self._step_line)

    def _does(self, kind: str, place: Place | None, below: Sequence[Place]) -> bool:
        """Whether it is inside the library's function that opened a file, or else at the call that did."""
        if any((inner.module, inner.name) in self._openers[kind] for inner in below):
            return True
        is_direct = all(inner.package in sys.stdlib_module_names for inner in below)
        return is_direct and place in self._paths[kind]

    def _work(self, place: Place | None, below: Sequence[Place]) -> Work:
        if self._does("list", place, below) or _is_in(below, ["glob"]):
            return "list"
        if _is_in(below, _RESAMPLING) or any(p.function.startswith("resample") for p in below):
            return "resample"
        if _is_in(below, ["PIL"]):  # each of its operations starts with `load`, which decodes only once
            is_decoding = any(
                p.module.endswith(("ImageFile", "Plugin")) or p.function == "open" for p in below
            )
            return "decode" if is_decoding else "transform"
        if _is_in(below, ["subprocess"]):
            return "decode" if self._children_compute else "idle"
        compiled = {name.rpartition(".")[2] for name in _called_at(place)} if place and not below else set()
        if compiled == {"sleep"}:  # also while it waits for a core afterwards
            return "idle"
        if compiled & _COMPILED_READERS or _is_in(below, _READING) or self._does("read", place, below):
            return "decode"
        return "transform"

    def _same_file(self, place: Place) -> str:
        """Return the file that the last `open` before this line always opens."""
        function = place.file, place.first_line
        earlier = [
            p for p in self._paths["read"] if (p.file, p.first_line) == function and p.line <= place.line
        ]
        if not earlier:
            return ""
        paths = self._paths["read"][place if place in earlier else max(earlier, key=lambda p: p.line)]
        return next(iter(paths)) if len(paths) == 1 and paths.total() >= _LEAST_REPEATS else ""

    def _finding(self, stack: Stack) -> Finding:
        places = loading_part(stack.places)
        place, below = _split(places, self._spine)
        work = _torchs_work(places) or self._work(place, below)
        if place is None:
            name = stack.member or _library_name([p for p in below if p.module.endswith(".dataset")])
            line = Line("", 0, name) if name and work == "transform" else None
            return Finding(line, work, is_member=bool(stack.member))
        line = Line(place.file, place.line, stack.member or _name(place, below))
        same_file = self._same_file(place) if work == "decode" else ""
        builds = work == "transform" and any(p.function in ("__init__", "from_pretrained") for p in below[:1])
        return Finding(line, work, same_file, builds, bool(stack.member))

    def of(self, sample: Sample) -> Finding:
        finding = self.finding(sample.stack)
        if sample.state in ("R", "L") or finding.work in ("sampler", "hand-over", "start"):
            return finding
        if _is_in(sample.stack.places, ["subprocess"]):
            return finding
        is_storage = sample.state == "D" or finding.work in ("decode", "list")
        return finding._replace(work="wait" if is_storage else "idle")

    def reads(self, stack: Stack) -> bool:
        """Whether a line of the loop's body loads data."""
        is_saving = self.step_line(stack)[1] == "saving"
        return not is_saving and self.finding(stack).work in ("decode", "list")

    def _step_line(self, stack: Stack) -> tuple[Line | None, StepKind]:
        if any(place.module == DRAINING for place in stack.places):
            return None, "device"
        place, below = _split(stack.places, self._spine)
        if place is None:
            return None, "host"
        line = Line(place.file, place.line, _name(place, below))
        is_writing = any(inner.function.startswith(("save", "dump", "write", "_save")) for inner in below)
        if is_writing or self._does("write", place, below) or _is_in(stack.places, _SAVING):
            return line, "saving"
        if _is_in(below[:2], ["torch.distributed"]):
            return line, "ranks"
        if not below and line.name in ("time.sleep", "sleep"):
            return line, "sleep"
        is_model = _is_in(below, _MODEL) or any(place.function == "_call_impl" for place in stack.places)
        return line, "model" if is_model and not _is_in(below, ["traceback"]) else "host"
