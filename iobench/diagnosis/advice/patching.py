"""A profile's fixes, spelt as changes to the user's source. None of their code is run."""

import ast
import copy
import os.path
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from iobench.diagnosis.advice import patch_helpers as helpers
from iobench.diagnosis.advice.source_edits import CannotEdit, Source, argument, only, unpacked
from iobench.results.profile import Call, Draft, LoaderFacts, LoaderSetup

_KEYWORDS = {
    "workers": "num_workers",
    "persistent": "persistent_workers",
    "prefetch": "prefetch_factor",
    "pins": "pin_memory",
}
_POSITIONS = (
    *("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn"),
    *("pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
)
_NEED_WORKERS = ("persistent_workers", "prefetch_factor", "timeout", "multiprocessing_context")


class Spelling(NamedTuple):
    code: str
    """The user's own changed lines where they could be edited, and otherwise a generic snippet."""
    shell: str
    """The user's own knob, such as `--workers 8`."""
    is_patched: bool
    """Whether the diff carries out all of the fix."""


def spell(facts: LoaderFacts, before: LoaderSetup, after: LoaderSetup, cache_folder: str) -> Spelling:
    """Spell the fix that leads from `before` to `after`, in source that has the fixes up to `before`."""
    fields = _changed(before, after)
    earlier, patch = (_Patch(facts, setup, cache_folder) for setup in (before, after))
    missed = [field for field in fields if field in patch.missed]
    lines = []
    for path, source in patch.sources.items():
        old = earlier.sources.get(path) or Source(path)
        lines += [code for code in source.imports if code not in old.imports]
        lines.append(source.changed_since(old))
        if set(source.helpers) - set(old.helpers):
            lines.append("# --patch FILE also writes the helper that this calls")
    lines += _snippets(facts, after, missed, cache_folder)
    knobs = [_shell(facts, field, getattr(after, field)) for field in fields if field in _KEYWORDS]
    return Spelling("\n".join(filter(None, lines)), " ".join(filter(None, knobs)), not missed)


def unified_diff(facts: LoaderFacts, after: LoaderSetup, cache_folder: str, root: str) -> str:
    """Return what `git apply` takes in `root`, for the files below it.

    Write it as `diff.encode(errors="surrogateescape")`, which keeps each file's encoding and line ends.
    """
    return "".join(source.diff(root) for source in _Patch(facts, after, cache_folder).sources.values())


def _changed(before: LoaderSetup, after: LoaderSetup) -> list[str]:
    fields = [field for field in LoaderSetup.model_fields if getattr(before, field) != getattr(after, field)]
    needless = () if after.workers else ("persistent", "prefetch", "one_thread")
    return [field for field in fields if field not in needless]


class _Maker(NamedTuple):
    """The call that makes the loader, or holds its settings."""

    call: ast.Call
    positions: tuple[str, ...] = ()
    takes_more: bool = False
    """Whether it is known to take settings that it is not given today."""
    prefix: str = ""

    def key(self, keyword: str) -> str:
        if keyword == "num_workers" and argument(self.call, "workers"):
            return "workers"
        return self.prefix + keyword

    def value(self, keyword: str) -> ast.expr | None:
        return argument(self.call, self.key(keyword), self.positions)

    def set(self, source: Source, values: Mapping[str, str | None]) -> None:
        is_starred = any(isinstance(value, ast.Starred) for value in self.call.args)
        for keyword, value in values.items():
            is_new = value is not None and self.value(keyword) is None
            if is_new and (not self.takes_more or (is_starred and keyword in _POSITIONS)):
                raise CannotEdit(f"it may not take {keyword}, or may get it by position")
        source.set_arguments(
            self.call, {self.key(key): value for key, value in values.items()}, self.positions
        )


def _is_torch_loader(source: Source, callee: ast.expr) -> bool:
    """Whether it is DataLoader, an alias of it, or a subclass with no __init__."""
    match source.origin(callee):
        case ast.ClassDef(bases=[base], body=body):
            has_init = any(isinstance(each, ast.FunctionDef) and each.name == "__init__" for each in body)
            return not has_init and base.lineno < callee.lineno and _is_torch_loader(source, base)
        case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr="__init__"):
            owners = [
                c for c in source.nodes(ast.ClassDef) if c.lineno <= callee.lineno <= (c.end_lineno or 0)
            ]
            return any(len(c.bases) == 1 and _is_torch_loader(source, c.bases[0]) for c in owners[-1:])
        case ast.expr() as origin:
            name = source.imported(origin)
            if isinstance(origin, ast.Name) and not name and not source.bindings(origin):
                return origin.id == "DataLoader"  # from a star import
            return name.startswith("torch.utils.data.") and name.endswith(".DataLoader")
    return False


def _passes_settings_on(source: Source, callee: ast.expr) -> bool:
    origin = source.origin(callee)
    if not isinstance(origin, ast.ClassDef):
        return source.imported(callee).endswith("DataLoader")
    inits = [each for each in origin.body if isinstance(each, ast.FunctionDef) and each.name == "__init__"]
    takes_any = all(init.args.kwarg for init in inits)
    return takes_any and any(_is_torch_loader(source, base) for base in origin.bases)


def _maker(source: Source, facts: LoaderFacts) -> _Maker:
    if facts.trainer == "transformers":
        calls = [c for c in source.nodes(ast.Call) if source.imported(c.func).endswith("TrainingArguments")]
        return _Maker(only(calls), takes_more=True, prefix="dataloader_")
    if facts.trainer == "nnunetv2":
        raise CannotEdit("nnU-Net reads its environment")
    calls = source.calls_at(facts.line)
    if found := [call for call in calls if _is_torch_loader(source, call.func)]:
        return _Maker(only(found), _POSITIONS, takes_more=True)
    if found := [call for call in calls if _passes_settings_on(source, call.func)]:
        call = only(found)
        return _Maker(call, takes_more=len(call.args) <= 1)
    return _Maker(
        only([call for call in calls if argument(call, "num_workers") or argument(call, "workers")])
    )


def _calls_of(source: Source, callee: Call) -> list[ast.Call]:
    """Return the calls of a function at its line: by its name, or else those through a variable."""
    name, package = callee.name.rpartition(".")[2], callee.module.partition(".")[0]
    named, unknown = [], []
    for call in source.calls_at(callee.line):
        origin = source.origin(call.func)
        if isinstance(origin, ast.expr) and (dotted := source.imported(origin)):
            parts = dotted.split(".")
            if parts[-1] == name and (package in ("", *parts) or dotted.startswith(".")):
                named.append(call)
        elif isinstance(origin, ast.FunctionDef | ast.ClassDef):
            if origin.name == name:
                named.append(call)
        elif ast.unparse(call.func).rpartition(".")[2] == name:
            named.append(call)
        elif isinstance(origin, ast.arg) or ast.unparse(origin).rpartition(".")[0] == "self":
            unknown.append(call)
    return named or unknown


class _Patch:
    """The user's files, with each edit from today's setup to `after` that could be made."""

    def __init__(self, facts: LoaderFacts, after: LoaderSetup, cache_folder: str) -> None:
        self._facts, self._after = facts, after
        self.sources: dict[str, Source] = {}
        self.missed = set(_changed(facts.setup, after))
        self._try("one_thread", facts.file, self._limit_threads)
        for field in _KEYWORDS:
            self._try(field, facts.file, partial(self._set, field))
        self._try("whole_batches", facts.file, self._fetch_whole_batches)
        if taken := facts.taken:
            self._try("keeps_iterator", taken.file, partial(self._keep_iterator, taken))
            self._try("on_thread", taken.file, partial(self._load_on_thread, taken))
        if cached := after.cached:
            self._try("cached", cached.file, partial(self._cache, cached, cache_folder))
        if draft := after.draft:
            self._try("draft", draft.file, partial(self._draft, draft))
            self._try("draft", facts.file, partial(self._draft_image_folder, draft))

    def _try(self, field: str, file: str, edit: Callable[[Source], None]) -> None:
        """Make the whole of an edit or none of it. Only a setting is ever turned off."""
        if field not in self.missed or not (field in _KEYWORDS or getattr(self._after, field)):
            return
        path = os.path.realpath(file)  # noqa: TID251
        with suppress(CannotEdit):
            source = copy.copy(self.sources.get(path) or Source(path))
            edit(source)
            self.sources[path] = source
            self.missed.remove(field)

    def _set(self, field: str, source: Source) -> None:
        maker, keyword, today = _maker(source, self._facts), _KEYWORDS[field], self._facts.setup
        old = maker.value(keyword)
        if field == "workers" and isinstance(old, ast.Constant) and old.value != today.workers:
            raise CannotEdit("the number of workers is not the one that was profiled")
        if field in ("persistent", "prefetch") and "workers" in self.missed:
            raise CannotEdit("it was measured with other workers")
        values: dict[str, str | None] = {keyword: repr(getattr(self._after, field))}
        if field == "workers" and not self._after.workers:
            # Taken out, as the values that torch allows without workers differ between its versions.
            values |= dict.fromkeys(_NEED_WORKERS)
            if maker.value("timeout"):
                values["timeout"] = "0"
            if today.persistent and not maker.positions:  # another package may default to True
                values["persistent_workers"] = "False"
        maker.set(source, values)

    def _limit_threads(self, source: Source) -> None:
        maker = _maker(source, self._facts)
        if not maker.positions:
            raise CannotEdit("it may have a worker_init_fn of its own")
        own = ""
        if old := maker.value("worker_init_fn"):
            own = source.segment(old)
        elif mappings := unpacked(maker.call):
            if not all(isinstance(mapping, ast.Name | ast.Attribute) for mapping in mappings):
                raise CannotEdit("its settings would be worked out twice")
            own = " or ".join(f'{source.segment(mapping)}.get("worker_init_fn")' for mapping in mappings)
        maker.set(source, {"worker_init_fn": f"_OneThread({own})"})
        source.add_helper(helpers.ONE_THREAD)

    def _fetch_whole_batches(self, source: Source) -> None:
        maker = _maker(source, self._facts)
        origin = source.origin(maker.call.func)
        is_plain = maker.positions and isinstance(origin, ast.expr) and source.imported(origin)
        if not is_plain or maker.value("collate_fn"):
            raise CannotEdit("it has a class or a collate_fn of its own")
        # The new loader has other values for these attributes. Only `sampler.set_epoch` still works.
        kept = {node.value for node in source.nodes(ast.Attribute) if node.attr == "set_epoch"}
        for node in source.nodes(ast.Attribute):
            is_read = node.attr in ("batch_size", "batch_sampler", "drop_last")
            is_read |= node.attr == "sampler" and node not in kept
            if is_read and (source.origin(node.value) is maker.call or "loader" in ast.unparse(node).lower()):
                raise CannotEdit(f"the script reads the loader's {node.attr}")
        source.wrap(maker.call, "_whole_batches(")
        source.add_helper(helpers.WHOLE_BATCHES)

    def _keep_iterator(self, taken: Call, source: Source) -> None:
        found = []
        for call in source.calls_at(taken.line):
            match call:
                case ast.Call(ast.Name("next"), [ast.Call(ast.Name("iter"), [loader])]):
                    if isinstance(loader, ast.Name | ast.Attribute | ast.Subscript):
                        found.append((*source.span(call), f"_next_batch({source.segment(loader)})"))
        source.replace(only(found))
        source.add_helper(helpers.NEXT_BATCH)

    def _load_on_thread(self, taken: Call, source: Source) -> None:
        source.add_helper(helpers.ON_THREAD)
        calls = [call for call in source.calls_at(taken.line) if ast.unparse(call.func) == "_next_batch"]
        if not calls and self._facts.kind in ("DataLoader", "iterable"):
            line = source.line_now(taken.line)
            loop = only([f for f in source.nodes(ast.For) if f.lineno <= line <= (f.iter.end_lineno or 0)])
            if not _may_be_loader(source, loop.iter):
                raise CannotEdit("the loop is over something else")
            source.wrap(loop.iter, "_on_thread(")  # around tqdm, which keeps its total
            return
        call = only(calls or _calls_of(source, taken))
        start, end = source.span(call.func)
        if source.span(call)[0] != start or source.text[end] != "(":
            raise CannotEdit("the call is laid out unusually")
        comma = ""
        if call.args or call.keywords:
            comma = "," if source.text[end + 1].isspace() else ", "
        source.replace((start, start, "_one_ahead("), (end, end + 1, comma))
        source.add_helper(helpers.ONE_AHEAD)

    def _cache(self, cached: Call, cache_folder: str, source: Source) -> None:
        source.wrap(only(_calls_of(source, cached)).func, "iobench.cached(", f", {cache_folder!a})")
        source.add_import("import iobench")

    def _draft(self, draft: Draft, source: Source) -> None:
        source.wrap(only(_calls_of(source, draft)), "_drafted(", f", {draft.side})")
        source.add_helper(helpers.DRAFTED)

    def _draft_image_folder(self, draft: Draft, source: Source) -> None:
        dataset = _maker(source, self._facts).value("dataset")
        call = dataset and source.origin(dataset)
        is_folder = isinstance(call, ast.Call) and source.imported(call.func).endswith(".ImageFolder")
        if not (isinstance(call, ast.Call) and is_folder and _is_image_folders(draft)) or len(call.args) > 3:
            raise CannotEdit("the pictures are opened elsewhere")
        source.set_arguments(call, {"loader": "_load_drafted"})
        source.add_helper(helpers.LOAD_DRAFTED.format(side=draft.side))


def _is_image_folders(draft: Draft) -> bool:
    return draft.file.endswith(os.path.join("torchvision", "datasets", "folder.py"))


def _may_be_loader(source: Source, node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
    name = (source.imported(node.func) or ast.unparse(node.func)).rpartition(".")[2]
    if name in ("enumerate", "iter", "tqdm") and node.args:
        return _may_be_loader(source, node.args[0])
    return _is_torch_loader(source, node.func)


def _shell(facts: LoaderFacts, field: str, value: int) -> str:
    """Return the user's own option or variable for a setting, if they have one."""
    if facts.trainer == "nnunetv2":
        return f"export nnUNet_n_proc_DA={value}" if field == "workers" else ""
    if facts.trainer == "transformers" and (flag := facts.flags.get(f"dataloader_{_KEYWORDS[field]}")):
        return f"{flag} {value}"
    with suppress(CannotEdit):
        source = Source(facts.file)
        maker = _maker(source, facts)
        stays = [maker.value(keyword) for keyword in _NEED_WORKERS]
        if field == "workers" and not value and any(isinstance(n, ast.Constant) and n.value for n in stays):
            return ""  # the script would fail with no workers
        if node := maker.value(_KEYWORDS[field]):
            return _knob(source, node, facts.flags, value)
    return ""


def _knob(source: Source, node: ast.expr, flags: Mapping[str, str], value: int) -> str:
    origin = source.origin(node)
    if isinstance(origin, ast.Call) and ast.unparse(origin.func) == "int" and origin.args:
        origin = source.origin(origin.args[0])
    match origin:
        case ast.Call(owner, [ast.Constant(str(name)), *_]) | ast.Subscript(owner, ast.Constant(str(name))):
            if source.imported(owner) in ("os.environ", "os.environ.get", "os.getenv"):
                return "" if isinstance(value, bool) else f"{name}={value}"
        case ast.Attribute(attr=name) | ast.arg(arg=name):
            pass
        case _:
            return ""
    if name not in flags:
        return ""
    if not isinstance(value, bool):
        return f"{flags[name]} {value}"
    for call in source.nodes(ast.Call):  # only its action says what a switch does
        action = argument(call, "action")
        is_switch = isinstance(action, ast.Constant) and action.value == f"store_{str(value).lower()}"
        if is_switch and any(isinstance(arg, ast.Constant) and arg.value == flags[name] for arg in call.args):
            return flags[name]
    return ""


def _snippets(facts: LoaderFacts, after: LoaderSetup, fields: list[str], cache_folder: str) -> list[str]:
    """Return generic code for what could not be edited."""
    lines = []
    settings = [f"{_KEYWORDS[field]}={getattr(after, field)}" for field in fields if field in _KEYWORDS]
    if "workers" in fields and not after.workers and facts.setup.persistent:
        settings.append("persistent_workers=False")
    if settings and facts.trainer == "transformers":
        lines.append(f"TrainingArguments(..., {', '.join(f'dataloader_{each}' for each in settings)})")
    elif settings and facts.trainer != "nnunetv2":
        lines.append(f"DataLoader(..., {', '.join(settings)})")
    if facts.kind in ("DataLoader", "iterable") and not after.keeps_iterator:
        on_thread = [helpers.ON_THREAD, "for batch in _on_thread(loader): ..."]
    else:
        name = facts.taken.name.rpartition(".")[2] if facts.taken else "get_batch"
        call = "_next_batch, loader" if after.keeps_iterator else f"{name}, ..."
        on_thread = [helpers.ON_THREAD, helpers.ONE_AHEAD, f"batch = _one_ahead({call})"]
    generic = {
        "one_thread": [
            helpers.ONE_THREAD,
            "DataLoader(..., worker_init_fn=_OneThread())  # pass it your own",
        ],
        "whole_batches": [helpers.WHOLE_BATCHES, "loader = _whole_batches(DataLoader(...))"],
        "keeps_iterator": [helpers.NEXT_BATCH, "batch = _next_batch(loader)  # for next(iter(loader))"],
        "on_thread": on_thread,
        "reads_ahead": ["iobench.Loader(...)  # with the arguments of your DataLoader"],
    }
    if after.cached:
        name = after.cached.name.rpartition(".")[2]
        generic["cached"] = [f"import iobench\n{name} = iobench.cached({name}, {cache_folder!a})"]
    if (draft := after.draft) and _is_image_folders(draft):
        generic["draft"] = [
            helpers.LOAD_DRAFTED.format(side=draft.side),
            "ImageFolder(..., loader=_load_drafted)",
        ]
    elif draft:
        place = f"{os.path.basename(draft.file)}:{draft.line}"
        generic["draft"] = [f"image.draft(None, ({draft.side}, {draft.side}))  # after Image.open at {place}"]
    return lines + [
        "\n\n".join(generic[field]) for field in fields if field in generic and getattr(after, field)
    ]
