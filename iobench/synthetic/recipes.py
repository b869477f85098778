"""A built-in name or a TOML file becomes a kind with checked settings."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from iobench.core.errors import UsageError, blame
from iobench.core.units import parse_bytes
from iobench.synthetic.ct import Ct
from iobench.synthetic.kind import Kind
from iobench.synthetic.mel import Mel
from iobench.synthetic.speech import Speech
from iobench.synthetic.tokens import Tokens

KINDS: Mapping[str, type[Kind]] = {"speech": Speech, "ct": Ct, "mel": Mel, "tokens": Tokens}


@dataclass(frozen=True)
class Recipe:
    kind: Kind
    count: int


def load_recipe(
    recipe: str | os.PathLike[str], size: str | int | None, count: int | None, overrides: Mapping[str, object]
) -> Recipe:
    """Read a recipe. `size`, `count` and `overrides` win over what it says."""
    name = os.fspath(recipe)
    settings: dict[str, Any] = {"kind": name} if name in KINDS else _read(name)
    kind_name, own_size, own_count = (settings.pop(key, None) for key in ("kind", "size", "count"))
    if not isinstance(kind_name, str) or kind_name not in KINDS:
        raise UsageError(f"{name}: kind must be one of {', '.join(KINDS)}")
    kind = _configure(name, KINDS[kind_name], {**settings, **overrides})
    if size is None and count is None:
        return Recipe(kind, _count(name, kind, own_size, own_count))
    return Recipe(kind, _count(name, kind, size, count))


def _read(path: str) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise UsageError(f"{path}: no such recipe; give one of {', '.join(KINDS)}, or a TOML file")
    try:
        return tomllib.loads(Path(path).read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise blame(path, error) from error


def _configure(name: str, kind: type[Kind], settings: Mapping[str, object]) -> Kind:
    if unknown := sorted(settings.keys() - kind.model_fields.keys()):
        raise UsageError(f"{name}: no setting {unknown[0]!r}; there are {', '.join(kind.model_fields)}")
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        setting = [f"{key}={settings[str(key)]!r}" for key in first["loc"][:1]]
        raise UsageError(": ".join([name, *setting, first["msg"].removeprefix("Value error, ")])) from None


def _count(name: str, kind: Kind, size: object, count: object) -> int:
    if size is not None and count is not None:
        raise UsageError(f"{name}: give a size or a count, not both")
    if size is not None:
        return max(1, round(parse_bytes(size if isinstance(size, int) else str(size)) / kind.item_bytes()))
    if count is None:
        return kind.default_count
    if not isinstance(count, int) or count < 1:
        raise UsageError(f"{name}: the count must be a whole number from 1, not {count!r}")
    return count
