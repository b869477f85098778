"""Names come from anyone's disk, so they must stay text wherever they are shown."""

import os
import re

# Control characters, line separators, overrides of the writing direction, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_python(code: str) -> str:
    return "\n".join(map(printable, code.split("\n")))


def printable_shell(line: str) -> str:
    """Keep a line of `shlex.join` runnable: it has such characters only inside single quotes."""
    return _UNPRINTABLE.sub(
        lambda found: "'$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(found[0])) + "''", line
    )
