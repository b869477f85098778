"""Python runs this in each process of a profiled script. It calls the agent once a loader's module is loaded.

Nothing else is imported early, as scripts set thread counts and devices before their own imports.
"""

import importlib.util
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(__file__)


def _call_agent(module: Any) -> None:
    path = sys.path[:]
    sys.path.append(os.path.normpath(f"{_FOLDER}/../../../.."))  # for a clone that is not installed
    try:
        from iobench.diagnosis.profiling import agent
    except (ImportError, SyntaxError):  # the script has started another installation's Python
        return
    finally:
        sys.path[:] = path
    agent.hook(module)


class _AfterImport:
    def __init__(self) -> None:
        self.awaited = set(os.environ.get("IOBENCH_PROFILE_MODULES", "").split())

    def find_spec(self, name: str, *where: object) -> Any:
        if name not in self.awaited:
            return None
        self.awaited.remove(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.awaited.add(name)  # a search need not be followed by an import
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: Any) -> None:
                execute(module)
                _call_agent(module)

            spec.loader.exec_module = execute_and_hook
        return spec


def _run_the_installations_own() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _AfterImport())
_run_the_installations_own()
