"""Nothing that looks like data is passed over, unless the user has left it out."""

from iobench.core.errors import Error
from iobench.core.hints import option
from iobench.sources.catalog import Skipped
from iobench.sources.options import SourceOptions
from iobench.sources.patterns import is_wanted

_NAMED = 3


def unserved(skipped: Skipped, options: SourceOptions) -> dict[str, str]:
    """Return what cannot be served and has not been left out, each with the reason."""
    wanted = is_wanted(options)
    return {key: reason for key, reason in skipped.unserved.items() if wanted(key)}


def refusal(left: dict[str, str]) -> str:
    """Say why these keys cannot be served, and how to leave them out."""
    first, reason = next(iter(left.items()))
    alike = [key for key in left if left[key] == reason]
    named = ", ".join(alike[:_NAMED])
    if len(alike) > _NAMED:
        named += f" and {len(alike) - _NAMED:,} more"
    if len(left) > len(alike):
        reason += f" ({len(left) - len(alike):,} more cannot be read for other reasons)"
    exclude = option("exclude", glob_for(alike) or first)
    return f"{named}: {reason}; to read the rest, leave it out with {exclude}"


def refuse_unserved(path: str, skipped: Skipped, options: SourceOptions) -> None:
    if left := unserved(skipped, options):
        raise Error(f"{path}: {refusal(left)}")


def glob_for(keys: list[str]) -> str | None:
    """Return a glob for keys that share their last part or their suffix."""
    if len(keys) == 1:
        return None
    if len(names := {key.rpartition("/")[2] for key in keys}) == 1:
        return names.pop()
    suffixes = {name.rpartition(".")[2] if "." in name else None for name in names}
    return f"*.{suffixes.pop()}" if len(suffixes) == 1 and None not in suffixes else None
