"""Another commit of iobench, imported beside this one so that the two can be interleaved."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

_NAME = "iobench_before"


def load(revision, folder):
    """Return the commit's package, and a function that closes what it keeps open."""
    repository = Path(__file__).parent.parent
    archive = subprocess.run(
        ["git", "archive", f"--prefix={_NAME}/", f"{revision}:iobench"],
        cwd=repository,
        check=True,
        stdout=subprocess.PIPE,
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    for module in (folder / _NAME).rglob("*.py"):
        module.write_text(
            re.sub(r'(from |import |import_module\(f?")iobench\b', rf"\1{_NAME}", module.read_text())
        )
    sys.path.append(str(folder))
    home = next((folder / _NAME).glob("*/pools.py")).parent.name
    pools = importlib.import_module(f"{_NAME}.{home}.pools")
    return importlib.import_module(_NAME), lambda: (pools.DESCRIPTORS.empty(), pools.LIBRARY_HANDLES.empty())
