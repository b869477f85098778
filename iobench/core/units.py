"""Sizes and durations, as people type and read them."""

import humanfriendly

from iobench.core.errors import UsageError


def parse_bytes(size: str | int) -> int:
    """Read `64G`, `1.5 GiB` or a plain count of bytes."""
    try:
        size_bytes = humanfriendly.parse_size(size) if isinstance(size, str) else int(size)
    except humanfriendly.InvalidSize:
        size_bytes = 0
    if size_bytes <= 0:
        raise UsageError(f"{size!r} is not a size; write it like 500M or 64G")
    return size_bytes


def parse_seconds(duration: str | float) -> float:
    """Read `0.3s`, `250ms`, `2min` or a plain count of seconds."""
    try:
        seconds = humanfriendly.parse_timespan(duration) if isinstance(duration, str) else float(duration)
    except humanfriendly.InvalidTimespan:
        seconds = 0
    if not 0 < seconds < float("inf"):
        raise UsageError(f"{duration!r} is not a duration; write it like 0.3s, 250ms or 2min")
    return seconds


def format_bytes(size_bytes: float) -> str:
    return humanfriendly.format_size(int(float(f"{size_bytes:.3g}")))


def format_seconds(seconds: float) -> str:
    """Keep two or three digits, which is all that a noisy measurement has."""
    for unit, unit_s, from_s in (("h", 3600, 5400), ("min", 60, 100), ("s", 1, 1), ("ms", 1e-3, 1e-3)):
        if seconds >= from_s:
            return f"{format_number(seconds / unit_s)} {unit}"
    return f"{format_number(seconds * 1e6)} us"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 10 else f"{value:.2g}"
