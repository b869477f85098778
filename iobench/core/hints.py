"""How a message names an option: `pattern=` for Python, and `--pattern GLOB` for the command line."""

import contextlib
import functools
import shlex
from collections.abc import Callable, Iterator
from typing import Any

_PLACEHOLDERS = {
    "pattern": "GLOB",
    "exclude": "GLOB",
    "column": "NAME",
    "split": "NAME",
    "segments": "COLUMNS",
    "kinds": "KIND",
    "root": "DIR",
    "sample_rate": "HZ",
}
_flag_users: list[None] = []
"""An entry for each open `spelled_as_flags`. Tasks on a dask worker's threads end in any order."""


def option_name(name: str) -> str:
    return f"--{name.replace('_', '-')}" if _flag_users else name


def option(name: str, value: str | bool | None = None) -> str:
    """Return what the user types to set an option, with its value if that is known."""
    if not _flag_users:
        return f"{name}=" if value is None else f"{name}={value!r}"
    if isinstance(value, bool):
        return option_name(name if value else f"no-{name}")
    return f"{option_name(name)} {_PLACEHOLDERS[name] if value is None else shlex.quote(value)}"


@contextlib.contextmanager
def spelled_as_flags() -> Iterator[None]:
    """This holds for the whole process, as any thread may write a message."""
    _flag_users.append(None)
    try:
        yield
    finally:
        _flag_users.pop()


def with_same_spelling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function for another process, where it names options as this process does."""
    return functools.partial(_call_with_flags, function) if _flag_users else function


def _call_with_flags(function: Callable[..., Any], *arguments: Any) -> Any:
    with spelled_as_flags():
        return function(*arguments)
