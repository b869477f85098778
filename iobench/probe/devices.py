"""Telling a busy CUDA device from a slow line, by waiting for the device at chosen places.

The host runs ahead of the device, so its time collects at whichever line synchronises.
"""

from __future__ import annotations

import contextlib
import os
import sys
from types import FrameType
from typing import Any

from ..stalls import Clock
from .places import is_own, waiting_codes

_BLOCKING = ("item", "cpu", "tolist", "to", "cuda", "numpy", "copy_", "__bool__", "__float__")


def debug_switches() -> list[str]:
    """Return those that are on, as the user would have typed them."""
    torch = sys.modules.get("torch")
    switches = {
        "torch.autograd.set_detect_anomaly(True)": torch and torch.is_anomaly_enabled(),
        "CUDA_LAUNCH_BLOCKING=1": os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
        "TORCH_DISTRIBUTED_DEBUG=DETAIL": os.environ.get("TORCH_DISTRIBUTED_DEBUG") == "DETAIL",
    }
    return [switch for switch, is_on in switches.items() if is_on]


class Draining:
    """A profile function. Samples inside `Clock.drain` are the device's time."""

    def __init__(self, feed_codes: set[Any], *, everywhere: bool) -> None:
        self._feed_codes, self._everywhere = feed_codes, everywhere
        self._devices: list[int | None] = [None]
        with contextlib.suppress(AssertionError, AttributeError, RuntimeError):  # the allocator may not tell
            self._devices = [*Clock.devices_in_use()] or [None]

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "call":
            caller = frame.f_back
            is_users = caller is not None and is_own(caller.f_code.co_filename)
            is_feed = frame.f_code in self._feed_codes or frame.f_code in waiting_codes
            if is_feed or (self._everywhere and is_users):
                Clock.drain(self._devices)
        elif event == "c_call" and self._everywhere:
            may_block = getattr(value, "__name__", "") in _BLOCKING
            if may_block or is_own(frame.f_code.co_filename):
                Clock.drain(self._devices)
