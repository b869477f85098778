"""The errors that users can cause. Each names the file and the cause."""

import errno
import importlib
from types import ModuleType
from typing import Self

from iobench.core.urls import redacted

# The storage has answered, and what was asked for is not there.
_FINAL_ANSWERS = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL}
_WORTH_RETRYING = {errno.ESTALE, errno.EIO, errno.EAGAIN, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE}


class Error(Exception):
    """The root of every error that iobench raises on purpose."""

    advice: tuple[str, ...] = ()

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redacted(text) if isinstance(text, str) else text for text in arguments))

    def advising(self, sentence: str) -> Self:
        """Add what to do about it, which gets a line of its own."""
        self.advice = (*self.advice, sentence)
        return self

    @property
    def lines(self) -> list[str]:
        """A line break inside the first is a part of a name."""
        return [Exception.__str__(self), *self.advice]

    def __str__(self) -> str:
        return "\n".join(self.lines)


class UsageError(Error, ValueError):
    """An argument that is wrong whatever the data holds. The command exits with status 2."""


class IndexingError(Error, IndexError):
    """A position or region that the data does not have."""


class MissingKeyError(Error, KeyError):
    """A key that names no item."""


class DamagedError(Error):
    """The bytes arrived and are wrong, or the file is gone. Only such an item may be skipped."""


class NothingToReadError(Error):
    """A source has no item that iobench can read."""


class UnavailableError(Error):
    """The bytes did not arrive, which says nothing against the item."""


class OutageError(UnavailableError):
    """A server has not answered for all retries, so trying the next item is no use."""


class TransientError(UnavailableError):
    """Opening the file again may help."""


class FileChangedError(TransientError):
    """What was learnt from a file's header no longer holds."""


class DataWarning(Error, UserWarning):
    """A warning about data. `warnings.simplefilter` can raise it, and it is then an `iobench.Error`."""


class TruncatedWarning(DataWarning):
    """An audio file ends early, and reads as the frames that it holds, as with soundfile."""


def kind_of(cause: BaseException | None) -> type[Error]:
    """Libraries raise nearly anything for a corrupt file, so all but the machine's failures is damage."""
    while cause is not None:
        if isinstance(cause, UnavailableError):
            return type(cause)
        if isinstance(cause, OSError) and (cause.errno or 0) > 0 and cause.errno not in _FINAL_ANSWERS:
            return TransientError if cause.errno in _WORTH_RETRYING else UnavailableError
        if isinstance(cause, ImportError | MemoryError | PermissionError | TimeoutError | ConnectionError):
            return UnavailableError
        cause = cause.__cause__
    return DamagedError


def blame(what: str, cause: Exception) -> Error:
    """Return `cause` as an `Error` of its kind that names `what`."""
    if isinstance(cause, Error):
        return cause
    reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
    error = kind_of(cause)(f"{what}: {reason}")
    error.__cause__ = cause
    return error


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(
            f"this needs {module}; install the '{extra}' extra: pip install 'iobench-ml[{extra}]' "
            f"(in a clone, pip install '.[{extra}]')"
        ) from None
