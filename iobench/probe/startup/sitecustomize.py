"""Python runs this in each process of a command under `iobench profile` or `iobench apply`.

It loads the probe, and then the installation's own `sitecustomize`, which it has hidden. The trainer may have
no iobench, or another version, so ours goes by the name `_iobench`, and its `__init__.py` is not run.
"""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if sys.version_info < (3, 8):  # noqa: UP036
        if "IOBENCH_PROBE" in os.environ:
            open(os.path.join(os.environ["IOBENCH_PROBE"], "too-old"), "w").close()
        return
    import importlib.machinery
    import importlib.util

    ours = sys.modules.pop(__name__)
    try:
        spec = importlib.machinery.ModuleSpec("_iobench", None, is_package=True)
        spec.submodule_search_locations = [os.path.dirname(os.path.dirname(here))]
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        importlib.import_module("_iobench.probe.starting").start_from_environment()
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


_start()
