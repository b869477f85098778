"""The phrases that all reports share. Each renderer escapes them in its own way."""

from collections.abc import Sequence
from typing import NamedTuple

from iobench.core.units import format_bytes, format_count, format_number
from iobench.report.escaping import printable_python, printable_shell
from iobench.results import Fix, Machine


class Snippet(NamedTuple):
    language: str
    text: str


def workers(number: int) -> str:
    return format_count(number, "worker") if number else "no workers"


def setup(contender: str, number: int, mark: str = "") -> str:
    text = f"{contender}, {workers(number)}"
    return f"{mark}: {text}" if mark else text


def shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def gain(fix: Fix) -> str:
    if fix.is_least:
        return f"at least {format_number(fix.speedup)}x"
    if fix.basis == "at_most":
        text = f"at most {format_number(fix.total_speedup)}x"
        return f"{text} in all" if fix.total_speedup > 1.000001 * fix.speedup else text
    ends = format_number(fix.low), format_number(fix.high)
    if ends[0] == ends[1]:
        return f"{format_number(fix.speedup)}x ({fix.basis})"
    return f"{format_number(fix.speedup)}x ({ends[0]}-{ends[1]}, {fix.basis})"


def snippets(fix: Fix) -> list[Snippet]:
    shell, python = (fix.command, fix.code) if fix.is_shell else ("", fix.command)
    found = Snippet("sh", printable_shell(shell)), Snippet("python", printable_python(python))
    return [snippet for snippet in found if snippet.text]


def machine_facts(host: Machine) -> list[tuple[str, str]]:
    machine = (
        f"{host.system}, {host.processor}, {format_count(host.cpus, 'CPU')}, "
        f"{format_bytes(host.cache_memory_bytes)} of memory for caching, {host.file_system}"
    )
    versions = ", ".join(f"{name} {version}" for name, version in host.versions.items())
    return [("Machine", machine), ("Versions", versions)]
