"""Find out why training data loads slowly, fix it, and read it fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from iobench.core.errors import DamagedError, DataWarning, Error, TruncatedWarning, UnavailableError
from iobench.core.version import __version__

if TYPE_CHECKING:
    from iobench.conversion import convert, verify
    from iobench.core.crops import CenterCrop
    from iobench.core.items import Info
    from iobench.core.resizing import ResizedCrop
    from iobench.diagnosis.profile import profile
    from iobench.diagnosis.run import run
    from iobench.probe.caching import cached
    from iobench.reading.reader import Reader, array, open
    from iobench.stalls import watch
    from iobench.training.collation import collate, pad_collate
    from iobench.training.dataset import Dataset
    from iobench.training.loader import Loader

__all__ = [
    "CenterCrop",
    "DamagedError",
    "DataWarning",
    "Dataset",
    "Error",
    "Info",
    "Loader",
    "Reader",
    "ResizedCrop",
    "TruncatedWarning",
    "UnavailableError",
    "__version__",
    "array",
    "cached",
    "collate",
    "convert",
    "open",
    "pad_collate",
    "profile",
    "run",
    "verify",
    "watch",
]

# Loaded on first use, so that `import iobench` costs neither numpy nor torch.
_HOMES = {
    "CenterCrop": "core.crops",
    "Dataset": "training.dataset",
    "Info": "core.items",
    "Loader": "training.loader",
    "Reader": "reading.reader",
    "ResizedCrop": "core.resizing",
    "array": "reading.reader",
    "cached": "probe.caching",
    "collate": "training.collation",
    "convert": "conversion",
    "open": "reading.reader",
    "pad_collate": "training.collation",
    "profile": "diagnosis.profile",
    "run": "diagnosis.run",
    "verify": "conversion",
    "watch": "stalls",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'iobench' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"iobench.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
