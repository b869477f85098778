"""The errors that users can cause. Each names the file and the cause."""


class Error(Exception):
    """The root of every error that iobench raises on purpose."""


class UsageError(Error, ValueError):
    """An argument that is wrong whatever the data holds. The command exits with status 2."""


class IndexingError(Error, IndexError):
    """A position or region that the data does not have."""


class MissingKeyError(Error, KeyError):
    """A key that names no item."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would quote the whole message


class TruncatedWarning(Error, UserWarning):
    """A wav or Ogg file ends early, and reads as the frames that it holds.

    `warnings.simplefilter("error", iobench.TruncatedWarning)` turns it into an `iobench.Error`.
    """


def blame(what: str, cause: Exception) -> Error:
    """Return `cause` as an `Error` that names `what`. Libraries raise nearly anything for a corrupt file."""
    if isinstance(cause, Error):
        return cause
    reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
    error = Error(f"{what}: {reason}")
    error.__cause__ = cause
    return error
