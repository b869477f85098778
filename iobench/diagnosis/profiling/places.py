"""Telling the user's own code from libraries."""

import functools
import os
import sys
import sysconfig
import traceback
from typing import NamedTuple

import iobench

_NOT_OWN = (f"{sysconfig.get_path('stdlib')}/", f"{os.path.dirname(iobench.__file__)}/", "<frozen")
# A console script such as nnUNetv2_train only calls its package.
_SCRIPTS = f"{sysconfig.get_path('scripts')}/"
_LOADING_PACKAGES = ("torch", "iobench", "batchgenerators", "functools", "threading")


class Site(NamedTuple):
    file: str = ""
    line: int = 0
    package: str = ""
    """The trainer that stands between the user's line and the loader."""


@functools.cache
def is_own(file: str) -> bool:
    return not file.startswith((*_NOT_OWN, _SCRIPTS)) and "-packages/" not in file


def package_of(module: str) -> str:
    return module.partition(".")[0]


def calling_site() -> Site:
    """Return the user's innermost line on this stack or, with none, their trainer's."""
    callers = [
        Site(frame.f_code.co_filename, line, package)
        for frame, line in traceback.walk_stack(sys._getframe())
        if (package := package_of(frame.f_globals.get("__name__", ""))) not in _LOADING_PACKAGES
    ]
    own = next((site for site in callers if is_own(site.file)), None)
    if own is None or not callers:
        return callers[0] if callers else Site()
    return callers[0] if callers[0].package == "nnunetv2" else own._replace(package=callers[0].package)
