"""How a source is described: the same options for every function and command."""

import dataclasses
import json
import operator
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np

from iobench.core.errors import UsageError
from iobench.core.hints import option_name
from iobench.core.items import Shape
from iobench.core.urls import public
from iobench.formats.npy.reader import RawFormat
from iobench.sources.kinds import parse_kinds
from iobench.storage.remote.file_system import StorageOptions

PathLike: TypeAlias = str | os.PathLike[str]


class SourceArguments(TypedDict, total=False):
    pattern: str | None
    root: PathLike | None
    column: str | int | None
    rows: bool
    dtype: Any
    shape: str | int | Sequence[int] | None
    offset: int
    order: str
    unpack: bool | None
    kinds: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    split: str | None
    segments: str | None
    storage_options: Mapping[str, Any] | str | None


@dataclass(frozen=True)
class SourceOptions:
    pattern: str | None = None
    root: str | None = None
    column: str | None = None
    rows: bool = False
    dtype: str | None = None
    shape: Shape | None = None
    offset: int = 0
    order: Literal["C", "F"] = "C"
    unpack: bool | None = None
    storage_options: StorageOptions | None = None
    kinds: str | None = None
    exclude: tuple[str, ...] | None = None
    split: str | None = None
    segments: str | None = None

    @classmethod
    def parse(cls, arguments: SourceArguments) -> "SourceOptions":
        given: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := given.keys() - names:
            raise UsageError(f"unknown option {min(unknown)!r}; the source options are {', '.join(names)}")
        for name, parse in _PARSERS.items():
            try:
                if name in given:
                    given[name] = parse(given[name])
            except (TypeError, ValueError):
                shown = "" if name == "storage_options" else f" {given[name]!r}"
                raise UsageError(f"{name}{shown} is not valid; {_EXAMPLES[name]}") from None
        options = cls(**given)
        if options.dtype is None and (options.shape or options.offset or options.order != "C"):
            raise UsageError(
                f"{option_name('shape')}, {option_name('offset')} and {option_name('order')} describe a "
                f"headerless memmap, which needs its {option_name('dtype')} too"
            )
        return options

    def given(self) -> dict[str, Any]:
        """Return those that may be shown and stored."""
        shown = dataclasses.replace(self, root=self.root and public(self.root), storage_options=None)
        return {
            f.name: value for f in dataclasses.fields(self) if (value := getattr(shown, f.name)) != f.default
        }

    def flags(self) -> list[str]:
        words = []
        for name, value in self.given().items():
            if isinstance(value, bool):
                words.append(f"--{name}" if value else f"--no-{name}")
                continue
            if name == "shape":
                value = ",".join(map(str, value))
            for text in value if name == "exclude" else [str(value)]:
                words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
        return words

    def raw_format(self) -> RawFormat | None:
        if self.dtype is None:
            return None
        return RawFormat(np.dtype(self.dtype), self.shape or (-1,), self.offset, self.order)


def _dtype(value: Any) -> str:
    dtype = np.dtype(value)
    if dtype.kind not in "biufc":
        raise ValueError
    return str(dtype.name if dtype.isnative else dtype.str)


def _shape(value: Any) -> Shape:
    if isinstance(value, str):
        value = [int(word) for word in re.split(r"[,x\s]+", value.strip("()[], "))]
    shape = tuple(map(operator.index, value if np.ndim(value) else [value]))
    if shape.count(-1) > 1 or any(size < 1 and size != -1 for size in shape):
        raise ValueError
    return shape


def _offset(value: Any) -> int:
    if operator.index(value) < 0:
        raise ValueError
    return int(value)


def _order(value: Any) -> str:
    return "CF"[("C", "F").index(str(value).upper())]


def _globs(value: Any) -> tuple[str, ...] | None:
    globs: Any = [value] if isinstance(value, str | os.PathLike) else value
    return tuple(os.fspath(glob) for glob in globs) or None


_PARSERS: dict[str, Any] = {
    "pattern": os.fspath,
    "root": lambda value: os.path.expanduser(os.fspath(value)),
    "column": str,
    "unpack": bool,
    "kinds": parse_kinds,
    "exclude": _globs,
    "split": str,
    "segments": str,
    "dtype": _dtype,
    "shape": _shape,
    "offset": _offset,
    "order": _order,
    "storage_options": lambda value: StorageOptions(
        **(json.loads(value) if isinstance(value, str) else value)
    ),
}
_EXAMPLES = {
    "pattern": "give a glob such as '*.wav'",
    "exclude": "give a glob such as 'mean.npy', or a list of them",
    "root": "give a folder",
    "kinds": "give one or more of audio, images, tar, zip, parquet, arrow, torch, or any format or suffix",
    "dtype": "give a numpy number type such as uint16, float32 or '>i2'",
    "shape": "give sizes such as 1000,80, with at most one -1",
    "offset": "give a count of bytes",
    "order": "give C or F",
    "storage_options": """give a dict, or a JSON object such as '{"anon": true}'""",
}
