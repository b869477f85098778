"""Taking paths, the user's name and the host's name out of text that is to be shared."""

import contextlib
import getpass
import os
import re
import shlex
import socket
from collections.abc import Sequence

from iobench.results import Fix, Stored

# A folder's name may hold spaces: further words belong to the path if a separator follows soon.
_PATH = re.compile(
    r"""(?<![\w.*)\]>])(?:~\w*/|/|[A-Za-z]:\\|\\\\)[^\s'"]+"""
    r"""(?:(?: [^\s/\\:'"]+){1,3}[/\\][^\s'"]*)*(?<![:,.;)])"""
)
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*["]""")
_HOME = re.compile(r"[/\\](?:home|Users)[/\\]+([\w.-]+)")
_URL = re.compile(r"\b\w+://[^\s'\"]+")


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return command.split()


def _own_names() -> set[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    with contextlib.suppress(KeyError, OSError):
        names.add(getpass.getuser())
    return names


class Anonymiser:
    def __init__(self, result: Stored, dataset: str, fixes: Sequence[Fix]) -> None:
        # Paths that are known are replaced whole, whatever characters they hold.
        self._paths = {dataset: "DATASET"} if dataset.strip("/") else {}
        for fix in fixes:
            words = _words(fix.command) if fix.is_shell else []
            for before, word in zip(["", *words], words):
                if os.path.isabs(word):
                    suffix = re.search(r"\.(zarr|h5|npy)$", word)
                    stand_in = "ROOT" if before == "--root" else f"DESTINATION{suffix[0] if suffix else ''}"
                    self._paths.setdefault(word, stand_in)
        names = _own_names() | set(_HOME.findall(result.to_json()))
        # A user called iobench, or root, must not garble the command or its flags.
        words = sorted(filter(None, names - {"iobench"}), key=len, reverse=True)
        self._names = re.compile(rf"(?<![^\W_])(?<!--)(?:{'|'.join(map(re.escape, words))})(?![^\W_]|=)")

    def prose(self, text: str) -> str:
        for path in sorted(self._paths, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(path)}(?![\w-])", self._paths[path], text)
        text = _URL.sub("URL", text.replace("/dev/shm", "shared memory"))
        return self._names.sub("NAME", _PATH.sub("PATH", text))

    def shell(self, command: str) -> str:
        words = (self._paths.get(word) or self.prose(word) for word in _words(command))
        return " ".join(word if word == "&&" else shlex.quote(word) for word in words)

    def python(self, code: str) -> str:
        known = {repr(path): repr(stand_in) for path, stand_in in self._paths.items()}

        def replace(string: re.Match[str]) -> str:
            return known.get(string[0]) or ("'PATH'" if _PATH.match(string[0][1:]) else string[0])

        return self.prose(_STRING.sub(replace, code))
